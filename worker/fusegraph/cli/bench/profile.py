"""The scenario `profile`: where the device's time goes in a prefill, and in a step after it."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch.profiler import ProfilerActivity, profile

from fusegraph.cli.bench.local import describe_device, fetch, on_gpu
from fusegraph.cli.bench.measure import Result
from fusegraph.cli.bench.report import BenchReport
from fusegraph.cli.bench.scenarios import GREEDY
from fusegraph.cli.bench.searcher import Searcher
from fusegraph.cli.bench.searches import SearchLoad
from fusegraph.cli.bench.shapes import settings_for
from fusegraph.errors import FusegraphError, InvalidSettings

IDLE, OTHER = "between kernels", "other"
# By the names of our kernels, of cuBLAS's, and of torch's operations on a CPU. The first that matches counts.
PARTS = {
    "products": r"^_(one_row|few_rows)$|hopper_product|nvjet|gemm|gemv|cutlass|splitKreduce|^aten::(linear|mm|matmul)$",
    "attention": r"^_(ragged|split|merge|merge_few|balanced|join_parts|branching)$|hopper_attention|scaled_dot_product",
    "norms, RoPE and SiLU": r"^_(rms_norm|rope_and_store|general_rope_and_store|latent_rope_and_store|activate)$",
}


class ProfileSpan(NamedTuple):
    """One run of a kernel, as the profiler saw it."""

    name: str
    start: float  # in microseconds
    end: float


def charge(spans: Iterable[ProfileSpan]) -> Counter[str]:
    """Nanoseconds by name, which add up to the time from the first start to the last end.

    With dependent launch a kernel starts early and waits, so it is charged only from the end of the one before.
    """
    charged: Counter[str] = Counter()
    ordered = sorted(spans, key=lambda span: span.start)
    now = ordered[0].start
    for span in ordered:
        charged[IDLE] += round(1e3 * max(span.start - now, 0))
        charged[span.name] += round(1e3 * max(span.end - max(span.start, now), 0))
        now = max(now, span.end)
    return charged


def summary(charged: Counter[str], steps: int) -> Result:
    """The charged time by kernel and by part, in milliseconds a step."""
    kernels = {name: time / steps / 1e6 for name, time in charged.most_common()}
    parts = dict.fromkeys([*PARTS, OTHER, IDLE], 0.0)
    for name, time in kernels.items():
        matching = (part for part, pattern in PARTS.items() if re.search(pattern, name))
        parts[IDLE if name == IDLE else next(matching, OTHER)] += time
    return {"ms": sum(parts.values()), "parts": parts, "kernels": kernels}


class Profile:
    """Runs the scenario `profile` on an engine in this process."""

    def __init__(self, model: str, load: SearchLoad, overrides: list[str], scratch: Path) -> None:
        self._model, self._load, self._scratch = model, load, scratch
        if load.tokens < 2:
            raise InvalidSettings("profile needs 2 tokens or more: the first comes from the prefill.")
        self._settings = settings_for(model, [*load.limits, load.prefill_limit, *overrides], scratch)
        load.check(self._settings)

    def measure(self, report: BenchReport) -> None:
        load = self._load
        searcher = Searcher(load, self._settings, fetch(self._settings))
        with closing(searcher.engine):
            report.begin(self._model, **describe_device(self._settings))
            rows = []
            for context, batch in load.cells:
                self._run(searcher, searcher.prompts(batch, context), load.tokens)  # warms up, the profiler too
                prompts = searcher.prompts(batch, context)
                # After the first run the prompts are in the prefix cache, so the last two differ by the steps alone.
                prefill, cached, steps = (self._run(searcher, prompts, tokens) for tokens in (1, 1, load.tokens))
                steps.subtract(cached)
                phases = {"prefill": summary(prefill, 1), "step": summary(steps, load.tokens - 1)}
                rows.append({"context": context, "batch": batch, **phases})
                result = {"width": load.width, "tokens": load.tokens, "engine": searcher.describe(self._scratch)}
                report.add_search(load.name, result | {"rows": rows}, f"context {context} at batch {batch}")

    def _run(self, searcher: Searcher, prompts: Sequence[list[int]], tokens: int) -> Counter[str]:
        sampling = replace(GREEDY if self._load.greedy else self._load.sampling(), max_tokens=tokens)
        gpu = on_gpu(self._settings)
        with profile(activities=[ProfilerActivity.CUDA if gpu else ProfilerActivity.CPU]) as recorded:
            searcher.search(prompts, sampling)
        spans = [
            ProfileSpan(event.name, event.time_range.start, event.time_range.end)
            for event in recorded.events() or ()
            if (event.device_type.name == "CUDA" if gpu else event.cpu_parent is None)
        ]
        if not spans:
            raise FusegraphError("torch's profiler saw no kernel. On a GPU it needs CUPTI, and permission to use it.")
        return charge(spans)
