"""A server under a long mixed load, on a KV pool that is too small for it: does it stay up, and leak nothing?"""

import asyncio
import logging
import statistics
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

from fusegraph.cli.bench.local import describe_device, fetch, with_kv_for
from fusegraph.cli.bench.measure import Result
from fusegraph.cli.bench.report import BenchReport
from fusegraph.cli.bench.served import ServerProcess, serving
from fusegraph.cli.bench.shapes import recorded, settings_for
from fusegraph.cli.bench.soak_clients import ClientPool
from fusegraph.cli.bench.soak_load import SoakLoad

log = logging.getLogger(__name__)

GROWTH_MIB, GROWTH_SHARE = 16, 0.02  # memory counts as flat within the larger of the two
_SAMPLES = 40
_KV_TOKENS_A_REQUEST = 32  # less than most come to hold
_SETTLE_SECONDS = 30


class Soak:
    """Runs the scenario `soak` on a server of its own."""

    def __init__(self, model: str, load: SoakLoad, overrides: list[str], scratch: Path) -> None:
        self._model, self._load, self._scratch = model, load, scratch
        self._settings = settings_for(model, [*load.limits, *overrides], scratch)

    def measure(self, report: BenchReport) -> None:
        batch = self._settings.limits.max_batch_size or self._load.batch
        settings, files = self._settings, fetch(self._settings)
        if settings.memory.utilization_percent is None:
            settings = with_kv_for(settings, files, [(batch, _KV_TOKENS_A_REQUEST)])
        report.begin(self._model, **describe_device(settings), settings=recorded(settings, self._scratch))
        with serving(settings) as served:
            result = uvloop.run(_Run(self._load, served, report).result())
            result["exitStatus"] = served.stop()
            text = served.log.read_text("utf-8", "replace")
        result["traceback"] = text[at : at + 4000] if (at := text.find("Traceback")) >= 0 else None
        report.add_soak(result | {"checks": checks(result, speculates=settings.mtp is not None)})


class _Run:
    def __init__(self, load: SoakLoad, served: ServerProcess, report: BenchReport) -> None:
        self._load, self._served, self._report = load, served, report
        self._samples: list[dict[str, Any]] = []
        self._began = time.monotonic()

    async def result(self) -> Result:
        async with aiohttp.ClientSession(
            self._served.url,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None),
            headers={"Authorization": f"Bearer {self._served.key}", "Content-Type": "application/json"},
        ) as self._http:
            self._pool = ClientPool(self._load, self._http, self._sample)
            await self._pool.run()
            result = self._so_far()
            for client in self._pool.clients:
                if await self._ask("DELETE", f"/v1/sessions/{client.session}") is None:
                    break
            deadline = time.monotonic() + _SETTLE_SECONDS
            while (status := await self._ask("GET", "/status")) and not is_idle(status) and time.monotonic() < deadline:
                await asyncio.sleep(0.2)
        return result | {"status": status, "growth": growth(self._samples, self._load.requests)}

    async def _sample(self) -> None:
        ended = self._pool.tally.ended.total()
        if ended % max(self._load.requests // _SAMPLES, 1):
            return
        mib, status = self._served.resident_mib(), await self._ask("GET", "/status")
        if status is not None and status["memory"]["device"] != "CPU":
            mib["gpu"] = status["memory"]["usedMiB"]
        self._samples.append({"requests": ended, "seconds": time.monotonic() - self._began, "MiB": mib})
        log.info("soak: %d of %d requests", ended, self._load.requests)
        self._report.add_soak(self._so_far())

    def _so_far(self) -> Result:
        tally = self._pool.tally
        return {
            "requests": self._load.requests,
            "clients": self._load.clients,
            "seconds": time.monotonic() - self._began,
            "sent": dict(tally.sent),
            "ended": dict(tally.ended),
            "outputTokens": tally.tokens,
            "slowestSeconds": tally.slowest,
            "faults": tally.faults,
            "samples": self._samples,
        }

    async def _ask(self, method: str, path: str) -> Any:
        """Returns the server's JSON reply, or None if it does not answer, which the checks then show."""
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(_SETTLE_SECONDS), self._http.request(method, path) as response:
                return await response.json() if response.ok else None
        return None


def is_idle(status: dict[str, Any]) -> bool:
    held = *status["requests"].values(), status["sessions"]["open"], status["beam"]["running"]
    return not any(held) and status["kv"]["freeTokens"] == status["kv"]["totalTokens"]


def growth(samples: list[dict[str, Any]], requests: int) -> dict[str, dict[str, float]]:
    """Each memory's median in the second quarter of the run and in the last. The first one fills the caches."""

    def quarter(index: int) -> dict[str, float]:
        own = [each["MiB"] for each in samples if index * requests < 4 * each["requests"] <= (index + 1) * requests]
        names = dict.fromkeys(name for each in own for name in each)
        return {name: statistics.median(each[name] for each in own if name in each) for name in names}

    early, late = quarter(1), quarter(3)
    return {name: {"earlyMiB": mib, "lateMiB": late[name]} for name, mib in early.items() if name in late}


def checks(result: Result, speculates: bool) -> dict[str, bool]:
    """Whether each check holds. Some are on the load itself, since a soak that met no trouble shows nothing."""
    ended, status, grown = result["ended"], result["status"], result["growth"].values()
    flat = [each["lateMiB"] - each["earlyMiB"] <= max(GROWTH_MIB, GROWTH_SHARE * each["earlyMiB"]) for each in grown]
    return {
        "no 5xx": "5xx" not in ended,
        "no hang": "hung" not in ended and sum(ended.values()) == result["requests"],
        "every answer and refusal is right": "wrong" not in ended,
        "all pages are free at the end": bool(status) and is_idle(status),
        "memory is flat": bool(flat) and all(flat),
        "no traceback in the log": result["traceback"] is None,
        "SIGTERM ends it with status 0": result["exitStatus"] == 0,
        "requests were preempted": bool(status) and status["kv"]["preemptions"] > 0,
    } | ({"drafts were verified": bool(status) and status["mtp"]["drafted"] > 0} if speculates else {})
