"""The engine's loop: plan a step, launch it, and collect the one before."""

import gc
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from fusegraph.core.request import Capacity, Output, Request
from fusegraph.core.step_plan import Admission, Masks, StepPlan
from fusegraph.engine.adapters import AdapterRegistry, host_adapters_of
from fusegraph.engine.status import Reserved, graph_status, limit_status, load_status, memory_status
from fusegraph.engine.structured_output import GrammarMatchers
from fusegraph.errors import ModelFailed, PeerLost
from fusegraph.kernels import tuning
from fusegraph.runner.device import Platform
from fusegraph.runner.executor import Executor, OnEachRank
from fusegraph.runner.probe import gives_a_token
from fusegraph.runner.results import Launched
from fusegraph.runner.runner import Runner
from fusegraph.scheduler.beam_search import BeamSearchScheduler
from fusegraph.scheduler.scheduler import Scheduler
from fusegraph.scheduler.spec_decode import NoSpeculation, Speculation

T = TypeVar("T")

_PEER_WAIT_SECONDS = 0.001


class Engine:
    """Runs requests on one model: `submit` them, and call `step` for their outputs for as long as it is `busy`.

    `build_engine` makes one. Call it from one thread; other threads post their work to `mail`.
    """

    def __init__(
        self,
        capacity: Capacity,
        scheduler: Scheduler,
        searches: BeamSearchScheduler,
        runner: Runner,
        grammars: GrammarMatchers,
        platform: Platform,
        speculation: Speculation | NoSpeculation,
        reserved: Reserved,
        executor: Executor,
    ) -> None:
        self.capacity = capacity
        self.mail = executor.mail
        self.on_admit: Callable[[list[Admission]], None] = lambda admissions: None  # before their step is launched
        self._executor = executor
        self.scheduler = scheduler
        ranks = executor.spread(host_adapters_of, runner) if scheduler.adapters.count else None
        self.adapters = AdapterRegistry(ranks, reserved.ranks, scheduler, self.mail)
        self._searches = searches
        self._open_runner: Runner | None = runner  # it holds the device's memory, which `close` must let go of
        self._grammars = grammars
        self.device = platform.device
        self._ahead = 1 if platform.overlap else 0  # the steps that stay in flight while the next is planned
        self._speculation = speculation
        self._reserved = reserved
        self._in_flight: deque[Launched] = deque()

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        if self._has_work or self._grammars.compiling > 0 or self.mail or self.scheduler.host.busy:
            return True
        return any(connector.busy for connector in self.scheduler.connectors)

    @property
    def steps(self) -> int:
        """`mtp.steps`, as it is now."""
        return self._speculation.steps

    def spread(self, make: Callable[[Runner], T]) -> OnEachRank[T]:
        """Have each rank make an object from its own runner."""
        return self._executor.spread(make, self._runner)

    def check_model(self) -> None:
        """Raise `ModelFailed` if the model gives nothing but NaN. Call it before the first request."""
        if not self.spread(gives_a_token).own:
            overflow = "This model probably overflows in float16: set model.dtype to bfloat16."
            damage = "Its weights or its config.json are probably damaged: check them, or download them again."
            advice = overflow if self._runner.decoder.model.embedding.dtype == torch.float16 else damage
            raise ModelFailed(f"The model's logits are NaN or infinite for all test prompts. {advice}")

    def start_connectors(self) -> None:
        """Let the KV connectors meet their peers. Call it once the model can run, and before the first request."""
        for connector in self.scheduler.connectors:
            connector.start(self)

    def submit(self, request: Request) -> None:
        """Queue a request, or raise `RequestRejected`. Its outputs come from `step`."""
        self.capacity.check(request.prompt, request.sampling)
        request = self.adapters.resolve(request)
        search, lengths = request.sampling.beam, None
        if search is not None and search.catalog is not None:
            lengths = self._runner.catalogs.item_lengths(search.catalog)
        with self.scheduler.sessions.opening(request.session), self.scheduler.expecting(request):
            if search is not None:
                self._searches.submit(request, lengths)
            elif request.sampling.constrained:
                self._grammars.submit(request)
            else:
                self.scheduler.submit(request)

    def abort(self, request_id: int) -> None:
        """End a request, so that no more output comes for it. An id that has ended, or never began, is ignored."""
        self._grammars.drop(request_id)
        self._searches.abort(request_id)
        self.scheduler.abort(request_id)
        self._free_catalogs()

    def reset_session(self, name: str) -> None:
        """Drop a session's state, and all that only it has cached. Its open requests go on, but leave nothing."""
        self.scheduler.sessions.reset(name)
        self.scheduler.forget(name)

    def close_session(self, name: str) -> None:
        """Free a session's place. Its full pages stay in the prefix cache, unless it was reset."""
        self.scheduler.sessions.close(name)

    def add_catalog(self, version: int, trie: Path) -> None:
        """Copy a trie to the device, for searches that name this version. `core.beam_params` has its format."""
        self._runner.catalogs.add(version, trie)

    def drop_catalog(self, version: int) -> None:
        """Free a catalog's trie, once the searches that were already submitted with it have ended."""
        self._runner.catalogs.drop(version)
        self._free_catalogs()

    def step(self) -> list[Output]:
        """Launch the next step, if anything can run, and return the outputs that have become known.

        On a device that works beside the host, those are the outputs of the step before: one step stays in flight, so
        that the device does not wait for the next plan.
        """
        outputs = self._take_in()
        plan = self.scheduler.plan(*self._speculation.choose_steps(self.scheduler.decoding)) or StepPlan()
        self._speculation.fit(plan)
        outputs += self._abort_failed(self.scheduler.take_refused())
        self._searches.plan(plan)
        plan.adapted = bool(self.scheduler.adapters.in_batch())
        if launches := plan.has_sequences or bool(plan.picks):
            self._launch(plan, outputs)
        if len(self._in_flight) > (self._ahead if launches else 0):
            outputs += self._collect()
        elif not (launches or outputs) and self.busy:
            self.mail.wait(_PEER_WAIT_SECONDS)  # all that is left depends on another worker
        for connector in self.scheduler.connectors:
            outputs = connector.filter_outputs(outputs)
        self.adapters.free_unused()
        return outputs

    def set_steps(self, steps: int) -> None:
        """Change `mtp.steps`, from the next round on."""
        self._speculation.set_steps(steps)

    def status(self) -> dict[str, Any]:
        """The engine's part of `/status`, with what its executor and its KV connectors add."""
        status = {
            **memory_status(self._runner, self.scheduler, self._reserved, self.device),
            **graph_status(self._runner),
            **load_status(self.scheduler, self._searches, self._grammars.compiling, self._reserved),
            **limit_status(self.capacity),
            "kernels": tuning.describe(self.device),
            **self.adapters.status(),
            **self._executor.status(),
        }
        if mtp := self._speculation.status():
            status["mtp"] = mtp
        for connector in self.scheduler.connectors:
            status |= connector.status()
        return status

    def close(self) -> None:
        """Wait for the steps in flight, and give the memory back. Only `close` may be called afterwards."""
        if self._open_runner is None:
            return
        with suppress(PeerLost):  # the steps of a lost rank never end
            while self._in_flight:
                self._in_flight.popleft().wait()
        self._in_flight.clear()
        self._grammars.close()
        self.adapters.close()
        for connector in self.scheduler.connectors:
            connector.close()
        self._executor.close()
        self._open_runner = None
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    @property
    def _runner(self) -> Runner:
        if self._open_runner is None:
            raise RuntimeError("The engine is closed.")
        return self._open_runner

    @property
    def _has_work(self) -> bool:
        return bool(self._in_flight or self.scheduler.running or self.scheduler.queued)

    def _take_in(self) -> list[Output]:
        """Take in what has come since the last step: other threads' work, compiled grammars and loaded prompts."""
        if self.mail:
            self.mail.deliver()
        ready, outputs = self._grammars.compiled(idle=not self._has_work)
        for request in ready:
            self.scheduler.submit(request)
        return self._abort_failed(outputs + self._grammars.consume(self.scheduler.poll_connectors()))

    def _launch(self, plan: StepPlan, outputs: list[Output]) -> None:
        """Queue a step on the device. If it has to wait for the steps before, their outputs go into `outputs`."""
        grammars = self._grammars

        def round_masks() -> Masks | None:
            # A mask follows from the tokens and drafts of the step before. The device has this round's forward pass
            # queued behind that step, so it keeps working while the host waits and computes.
            while self._in_flight:
                outputs.extend(self._collect())
            return grammars.masks(plan.round_rows, plan.steps)

        self.on_admit(plan.admissions)
        grammars.admit(plan.admissions)
        chunk_masks = grammars.masks((chunk.row for chunk in plan.chunks), 0)
        launched = self._runner.launch(plan, chunk_masks, round_masks if grammars.among(plan.round_rows) else None)
        self._in_flight.append(launched)
        self.scheduler.launched(plan)

    def _collect(self) -> list[Output]:
        """Wait for the oldest step in flight, and return its outputs."""
        launched = self._in_flight.popleft()
        plan, result, outputs = launched.plan, launched.wait(), []
        self._speculation.observe(plan, result)
        if plan.has_sequences:
            outputs += self._grammars.advance(plan, result, self.scheduler.retire(result))
            self._abort_failed(outputs)
        if plan.picks:
            outputs += self._searches.retire(result)
            self._free_catalogs()
        return outputs

    def _abort_failed(self, outputs: list[Output]) -> list[Output]:
        """End the requests of the failures among these outputs, in all parts of the engine. Returns `outputs`."""
        for output in outputs:
            if output.error is not None:
                self.abort(output.id)
        return outputs

    def _free_catalogs(self) -> None:
        if self._runner.catalogs.any_dropped:
            self._runner.catalogs.free_dropped(self._searches.catalogs_in_use())
