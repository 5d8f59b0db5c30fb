"""The life of `fusegraph serve`: listen, start the engine, serve, drain."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import uvicorn
import uvloop
from starlette.types import ASGIApp

from fusegraph.core.progress import ProgressDisplay
from fusegraph.core.request import Progress
from fusegraph.core.settings import Settings
from fusegraph.core.topology import Address, Membership
from fusegraph.distributed.transport.sockets import listen
from fusegraph.errors import InvalidSettings
from fusegraph.server.app import create_app
from fusegraph.server.base_worker import BaseWorker
from fusegraph.server.http import HttpProtocol
from fusegraph.server.probes import create_probe_app
from fusegraph.server.reload import follow
from fusegraph.server.replicas.client import ReplicaClient
from fusegraph.server.replicas.discovery import Peers, parse_peers
from fusegraph.server.roles.role_worker import RoleWorker
from fusegraph.server.roles.whole_deployment import WholeDeployment
from fusegraph.server.startup_limit import StartupLimit, startup_seconds
from fusegraph.server.telemetry.request_log import RequestLog
from fusegraph.server.threads import SWITCH_SECONDS
from fusegraph.server.tls import Certificate
from fusegraph.server.worker import Worker

log = logging.getLogger(__name__)

Routine = Callable[[], Coroutine[Any, Any, None]]

_PROBE_PORT = "FUSEGRAPH_PROBE_PORT"
_KEEP_ALIVE_SECONDS = 75  # longer than clients and balancers keep theirs, or they reuse a connection as it closes
_FLUSH_SECONDS = 10  # for clients to read answers that are already complete


class _Http(uvicorn.Server):
    """An app on one listening socket."""

    def __init__(self, app: ASGIApp, listener: socket.socket, certificate: Certificate | None = None) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            http=HttpProtocol,
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_FLUSH_SECONDS,
        )
        config.load()
        config.ssl = None if certificate is None else certificate.context
        super().__init__(config)
        self.listener = listener
        self.url = f"{'http' if certificate is None else 'https'}://{Address(*listener.getsockname()[:2])}"

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would stop listening at the first signal, but the probes must answer while requests drain."""
        yield


@dataclass(frozen=True)
class _Launch:
    """What the command and its environment ask for, checked before the event loop starts."""

    settings: Settings
    membership: Membership | None
    reread: Callable[[], Settings] | None
    replicas: list[Address]
    listener: socket.socket
    probe_listener: socket.socket | None
    certificate: Certificate | None
    request_log: RequestLog


def serve(
    settings: Settings,
    host: str,
    port: int,
    reread: Callable[[], Settings] | None = None,
    peers: str = "",
    membership: Membership | None = None,
) -> None:
    """Serve until a signal, following `reread` for live fields. Raises `FusegraphError` if an engine fails.

    With a `membership` only its role runs here, and otherwise all.
    """
    with (
        listen(Address(host, port), "--host or --port") as listener,
        _listen_for_probes(host) as probe_listener,
        RequestLog() as request_log,
    ):
        takes_requests = membership is None or membership.role == "serve"
        launch = _Launch(
            settings,
            membership,
            reread,
            replicas=parse_peers(peers, listener.getsockname()[1]) if takes_requests else [],
            listener=listener,
            probe_listener=probe_listener,
            certificate=Certificate.from_environment(),
            request_log=request_log,
        )
        uvloop.run(_serve(launch))


def _listen_for_probes(host: str) -> AbstractContextManager[socket.socket | None]:
    if not (port := os.environ.get(_PROBE_PORT, "").strip()):
        return nullcontext()
    if not (port.isdecimal() and int(port) < 2**16):
        raise InvalidSettings(f"{_PROBE_PORT} is {port!r}, but must be a port from 0 to 65535.")
    return listen(Address(host, int(port)), _PROBE_PORT)


async def _serve(launch: _Launch) -> None:
    display = ProgressDisplay()
    limit = StartupLimit(startup_seconds(), display)
    worker, app, chores = _assemble(launch, limit)
    sites = [_Http(app, launch.listener, launch.certificate)]
    log.info("Listening on %s", sites[0].url)
    if launch.reread is not None:
        chores.append(partial(follow, worker, launch.reread))
    if launch.certificate is not None:
        chores.append(launch.certificate.follow)
    if launch.probe_listener is not None:
        # While TLS is rolled out, older replicas forward to this port. After a 503 they answer the request themselves.
        elsewhere = f"This port has only probes and metrics. Send requests to port {launch.listener.getsockname()[1]}."
        sites.append(_Http(create_probe_app(worker, elsewhere, status=503), launch.probe_listener))
        log.info("Probes and metrics are also on %s", sites[1].url)

    async def run() -> None:
        began = time.monotonic()
        with display:
            await limit.enforce(worker.start())
        gc.freeze()  # a wide search's reply sets off full collections, which would walk every imported module
        sys.setswitchinterval(SWITCH_SECONDS)
        log.info("Serving %s, ready in %.1f s", worker.describe(sites[0].url), time.monotonic() - began)
        tasks = [asyncio.create_task(chore()) for chore in chores]
        try:
            await worker.until_failure()
        finally:
            for task in tasks:
                task.cancel()

    await _live(worker, sites, run)


def _assemble(launch: _Launch, progress: Progress) -> tuple[BaseWorker, ASGIApp, list[Routine]]:
    """The worker for a role, its routes, and what runs in the background once it has started."""
    settings, membership = launch.settings, launch.membership
    if membership is not None and membership.role != "serve":
        role_worker = RoleWorker(settings, membership, progress)
        elsewhere = f"This is the {membership.role} role. Send requests to the serve role."
        return role_worker, create_probe_app(role_worker, elsewhere), []
    link = ReplicaClient(Peers(launch.replicas), launch.certificate) if launch.replicas else None
    worker: Worker
    if membership is None and len(settings.roles) > 1:
        worker = WholeDeployment(settings, progress, link)
    else:
        worker = Worker(settings, membership or Membership(), progress, link)
    chores: list[Routine] = [worker.expire_sessions, worker.keys.follow]
    return worker, create_app(worker, launch.request_log), chores


async def _live(worker: BaseWorker, sites: list[_Http], run: Routine) -> None:
    """Answer HTTP until `run` raises a failure. A signal starts the draining, and a second one cuts that short."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    listening = [asyncio.create_task(site.serve([site.listener])) for site in sites]
    running = asyncio.create_task(run())
    try:
        await _first(running, *listening, signal_arrived := asyncio.create_task(signals.get()))
        if signal_arrived.done():
            await _first(draining := asyncio.create_task(worker.drain()), asyncio.create_task(signals.get()))
            if not draining.cancel():  # left running, it would take the engine's stop for a failure
                draining.result()
        elif running.done():
            running.result()
    finally:
        running.cancel()
        await worker.stop()
        for site in sites:
            site.should_exit = True
        await asyncio.gather(*listening)


async def _first(*tasks: asyncio.Task[Any]) -> None:
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
