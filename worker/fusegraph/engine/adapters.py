"""An engine's LoRA adapters by name. A name stands for one version at a time, and a request keeps the one it got."""

import itertools
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fusegraph.core.mailbox import Mailbox
from fusegraph.core.request import Request
from fusegraph.errors import FusegraphError, InvalidSettings, ModelUnavailable, PeerLost, RequestRejected
from fusegraph.runner.adapters import HostAdapters
from fusegraph.runner.executor import OnEachRank
from fusegraph.runner.runner import Runner
from fusegraph.scheduler.scheduler import Scheduler


def host_adapters_of(runner: Runner) -> HostAdapters:
    return runner.adapters


class AdapterRegistry:
    """Loads, replaces and removes adapters while requests run. Call it from the engine's thread."""

    def __init__(
        self, ranks: OnEachRank[HostAdapters] | None, rank_count: int, scheduler: Scheduler, mail: Mailbox
    ) -> None:
        """`ranks` is None for an engine that has no slots."""
        self._ranks, self._rank_count, self._scheduler, self._mail = ranks, rank_count, scheduler, mail
        self._versions: dict[str, str] = {}  # by name
        self._held: dict[str, str] = {}  # each version in host memory, with the name that it came under
        self._latest: dict[str, int] = {}  # by name, the ticket of the last load that was asked for
        self._tickets = itertools.count()

    def load(self, name: str, folder: Path) -> Future[None]:
        """Add or replace an adapter. The future is resolved through the engine's mail; if with an error, the name
        keeps the version that it had."""
        done, ticket = Future[None](), next(self._tickets)
        if self._ranks is None:
            done.set_exception(InvalidSettings("This worker has no adapter slots. Start it with an adapters block."))
            return done
        self._latest[name] = ticket
        self._ranks(HostAdapters.begin, ticket, folder, self._rank_count)
        finish = partial(self._finish, name, ticket, done)
        self._ranks.own.reading[ticket].add_done_callback(lambda _: self._mail.post(finish))
        return done

    def load_now(self, name: str, folder: Path) -> None:
        """`load`, for a caller that is the engine's loop too."""
        done = self.load(name, folder)
        while not done.done():
            self._mail.wait(1)
            self._mail.deliver()
        done.result()

    def remove(self, name: str) -> None:
        """Its open requests go on to their end."""
        self._versions.pop(name, None)
        self._latest.pop(name, None)
        self.free_unused()

    def resolve(self, request: Request) -> Request:
        """The request with its adapter's present version in its caller. Raises `RequestRejected`.

        A request from a decode worker has its version already.
        """
        if request.adapter is None:
            if request.caller.adapter and request.caller.adapter not in self._held:
                raise RequestRejected("This worker does not have that version of the adapter.", "model")
            return request
        if request.adapter not in self._versions:
            raise RequestRejected(f"There is no adapter {request.adapter!r}.", "model", "model_not_found")
        return replace(request, caller=replace(request.caller, adapter=self._versions[request.adapter]))

    def free_unused(self) -> None:
        """Drop the versions that have neither a name nor an open request."""
        if len(self._held) > len(named := set(self._versions.values())):
            wanted = named.union(*self._scheduler.adapter_versions())
            if not wanted.issuperset(self._held):
                self._keep_only(wanted)

    def status(self) -> dict[str, Any]:
        if self._ranks is None:
            return {}
        running, waiting = (sorted({self._held[each] for each in own}) for own in self._scheduler.adapter_versions())
        return {"adapterUse": {"slots": self._scheduler.adapters.count, "running": running, "waiting": waiting}}

    def close(self) -> None:
        self._ranks = None

    def _finish(self, name: str, ticket: int, done: Future[None]) -> None:
        assert self._ranks is not None
        try:
            version, *others = self._ranks(HostAdapters.finish, ticket)
            if any(other != version for other in others):
                raise ModelUnavailable(f"The files of the adapter {name!r} changed while they were read.")
        except PeerLost:
            raise
        except FusegraphError as error:
            self._keep_only(set(self._held))  # some ranks may have read it
            done.set_exception(error)
            return
        self._held[version] = name
        if self._latest.get(name) == ticket:  # or it was removed or replaced meanwhile
            self._versions[name] = version
        self.free_unused()
        done.set_result(None)

    def _keep_only(self, versions: set[str]) -> None:
        assert self._ranks is not None
        self._held = {version: name for version, name in self._held.items() if version in versions}
        self._ranks(HostAdapters.keep_only, versions)
