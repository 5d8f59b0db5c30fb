"""The engine in this process, driven as `LLM` drives it: scheduling, sampling and detokenizing are all timed."""

import gc
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from fusegraph.cli.bench.scenarios import Job, Trace
from fusegraph.core.limits import GPU_DEFAULTS, MIB
from fusegraph.core.manifest import refuse_roles
from fusegraph.core.progress import ProgressDisplay
from fusegraph.core.request import Caller, ModelFiles, Request, Stage
from fusegraph.core.settings import Settings
from fusegraph.core.step_plan import PAGE_TOKENS
from fusegraph.engine.builder import build_engine
from fusegraph.engine.config import EngineConfig
from fusegraph.engine.download.fetch import fetch_model
from fusegraph.engine.engine import Engine
from fusegraph.engine.memory.costs import CostModel
from fusegraph.errors import FusegraphError
from fusegraph.models.registry import read_config
from fusegraph.text.output import Answer
from fusegraph.text.tokenizer import Tokenizer, load_tokenizer


class LocalTarget:
    """An engine in this process, as a benchmark's target."""

    def __init__(self, settings: Settings, files: ModelFiles, tokenizer: Tokenizer) -> None:
        self.settings, self._tokenizer = settings, tokenizer
        self.engine, self.startup_seconds = start_engine(settings, files)
        self.vocab_size = self.engine.capacity.vocab_size
        self.max_context_tokens: int | None = self.engine.capacity.max_context_tokens
        self._ids, self._caller = itertools.count(), Caller()

    def run(self, jobs: Sequence[Job], clients: int | None = None) -> list[Trace]:
        """Runs the jobs. With `clients`, that many are sent at first, and the next one whenever one ends."""
        engine, waiting = self.engine, iter(jobs)
        traces: dict[int, Trace] = {}
        answers: dict[int, Answer] = {}

        def send(count: int) -> None:
            for job in itertools.islice(waiting, count):
                id = next(self._ids)
                traces[id] = Trace(sent=time.perf_counter())
                answers[id] = Answer(self._tokenizer, continues=job.prompt)
                sampling = replace(job.sampling, max_tokens=job.output_tokens)
                engine.submit(Request(id, job.prompt, sampling, job.session, caller=self._caller))

        try:
            send(clients or len(jobs))
            while engine.busy:
                outputs = engine.step()
                for output in outputs:
                    answers[output.id].add(output)
                    if (error := answers[output.id].error) is not None:
                        raise error
                now = time.perf_counter()
                for output in outputs:
                    trace = traces[output.id]
                    trace.tokens += len(output.tokens)
                    trace.arrivals.append(now)
                    trace.totals.append(trace.tokens)
                send(sum(output.finish is not None for output in outputs))
        except FusegraphError:
            for id in traces:  # the next run must not inherit them
                engine.abort(id)
            while engine.busy:
                engine.step()
            raise
        return list(traces.values())

    def speculation(self) -> dict[str, Any] | None:
        status: dict[str, Any] | None = self.engine.status().get("mtp")
        return status

    def forget_requests(self) -> None:
        """Later runs find no earlier prompt cached, and draft from no earlier answer."""
        self._caller = self._caller.isolated()


def fetch(settings: Settings) -> ModelFiles:
    refuse_roles(settings, "bench without --url")
    with ProgressDisplay() as progress:
        return fetch_model(settings, progress)


def start_engine(settings: Settings, files: ModelFiles) -> tuple[Engine, dict[str, float]]:
    """Starts an engine, and returns it with the seconds that its stages took."""
    began = time.perf_counter()
    stages: dict[Stage, float] = {}
    with ProgressDisplay() as display:

        def report(stage: Stage, done: int, total: int) -> None:
            stages.setdefault(stage, time.perf_counter())
            display(stage, done, total)

        engine = build_engine(settings, files, report)
    ready = time.perf_counter()
    loaded = stages.get("Capturing", ready)
    return engine, {"load": loaded - began, "compileAndCapture": ready - loaded}


def with_kv_for(settings: Settings, files: ModelFiles, loads: Iterable[tuple[int, int]]) -> Settings:
    """Sizes the KV pool for the largest of `loads`, each (requests, tokens of each), unless the user chose a size."""
    # Recurrent states come on top of that size.
    pool = replace(CostModel(EngineConfig.read(settings, files, on_gpu(settings))).pool, recurrent=False)
    chunk = settings.limits.max_prefill_tokens or GPU_DEFAULTS.prefill
    # The scheduler admits a request only if that leaves a page for each running one, and block 0 is padding's.
    blocks = max(
        math.ceil((requests - 1) * pool.share_of(tokens + PAGE_TOKENS)) + pool.blocks_for(tokens + PAGE_TOKENS, chunk)
        for requests, tokens in loads
    )
    blocks = 1 + max(blocks, pool.blocks_for(settings.limits.max_context_tokens or 1, chunk))
    kv_mib = settings.memory.kv_cache_mib or math.ceil(blocks * pool.block_bytes / MIB)
    return settings.model_copy(update={"memory": settings.memory.model_copy(update={"kv_cache_mib": kv_mib})})


def tokenizer_for(settings: Settings, files: ModelFiles) -> Tokenizer:
    return load_tokenizer(files.target, read_config(files.target).vocab_size if settings.model.random_weights else None)


def on_gpu(settings: Settings) -> bool:
    return settings.gpu.count != 0 and torch.cuda.is_available()


def describe_device(settings: Settings) -> dict[str, str]:
    gpu = on_gpu(settings)
    return {
        "device": torch.cuda.get_device_name() if gpu else f"the CPU ({torch.get_num_threads()} threads)",
        "dtype": settings.model.dtype_on(gpu),
    }


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Hides existing objects from the garbage collector.

    A collection precedes each timed run, and over torch's own objects it would take longer than a short run.
    """
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()  # does nothing where CUDA was never used
