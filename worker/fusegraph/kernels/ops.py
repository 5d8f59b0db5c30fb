"""The table of operations that an engine is built with."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from importlib import import_module
from typing import Any

from torch import Tensor

from fusegraph.kernels import (
    attention,
    conv,
    delta,
    delta_beams,
    delta_norm,
    experts,
    gate,
    logprobs,
    ngram,
    norm,
    picks,
    products,
    rope,
    rounds,
    sampling,
    selection,
)
from fusegraph.kernels.delta_beams import Updates
from fusegraph.kernels.delta_spans import Tails
from fusegraph.kernels.picks import LaneTable
from fusegraph.kernels.rounds import Cursor, RowTable
from fusegraph.kernels.tables import SamplingTable


@dataclass(frozen=True, slots=True)
class Ops:
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    add_rms_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    gated_linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    project_and_store: Callable[
        [Tensor, Tensor, Tensor | None, Tensor, Tensor, Tensor, Tensor, rope.HeadNorms | None], Tensor
    ]
    partial_rope_and_store: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, rope.HeadNorms], Tensor]
    sigmoid_gate: Callable[[Tensor, Tensor], Tensor]
    route: Callable[[Tensor, int, bool], experts.Routes]
    mix_experts: Callable[[Tensor, experts.Routes, Tensor, Tensor, experts.Shared | None], Tensor]
    attend: Callable[[Tensor, Tensor, attention.KvView], Tensor]
    convolve: Callable[[Tensor, Tensor, Tensor, Tensor, attention.KvView], Tensor]
    convolve_beams: Callable[[Tensor, Tensor, Tensor, Tensor, attention.KvView, Tails], Tensor]
    delta_rule: Callable[[Tensor, delta.Gates, delta.Memory, attention.KvView], Tensor]
    delta_beams: Callable[[Tensor, delta.Gates, Tensor, Updates, attention.KvView, Tails], Tensor]
    gated_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    locate: Callable[[RowTable, Tensor], Cursor]
    read_window: Callable[[RowTable, Cursor, int], rounds.Window]
    commit: Callable[[RowTable, Tensor, Tensor, Tensor, Tensor], Tensor]
    sample: Callable[[Tensor, Tensor, Tensor, SamplingTable], Tensor]
    argmax: Callable[[Tensor], Tensor]
    draw: Callable[[Tensor, Tensor | None, Tensor, Tensor, Tensor], Tensor]
    report_logprobs: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]
    draft_ngrams: Callable[[Tensor, Tensor, Tensor, Tensor, int], None]
    read_roots: Callable[[LaneTable, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
    branch: Callable[[LaneTable, Tensor, int, int], picks.Survivors]
    best_continuations: Callable[[Tensor, Tensor, Tensor, Tensor, selection.SearchTable, int], Tensor]
    keep_candidates: Callable[[LaneTable, Tensor, Tensor, int], None]

    def map(self, change: Callable[[Callable[..., Any]], Callable[..., Any]]) -> "Ops":
        return Ops(**{field.name: change(getattr(self, field.name)) for field in fields(self)})


REFERENCE = Ops(
    rms_norm=norm.rms_norm,
    add_rms_norm=norm.add_rms_norm,
    linear=products.linear,
    gated_linear=products.gated_linear,
    project_and_store=rope.project_and_store,
    partial_rope_and_store=gate.partial_rope_and_store,
    sigmoid_gate=gate.sigmoid_gate,
    route=experts.route,
    mix_experts=experts.mix_experts,
    attend=attention.attend,
    convolve=conv.convolve,
    convolve_beams=conv.convolve_beams,
    delta_rule=delta.delta_rule,
    delta_beams=delta_beams.delta_beams,
    gated_norm=delta_norm.gated_norm,
    locate=rounds.locate,
    read_window=rounds.read_window,
    commit=rounds.commit,
    sample=sampling.sample,
    argmax=sampling.argmax,
    draw=sampling.draw,
    report_logprobs=logprobs.report_logprobs,
    draft_ngrams=ngram.draft_ngrams,
    read_roots=picks.read_roots,
    branch=picks.branch,
    best_continuations=selection.best_continuations,
    keep_candidates=picks.keep_candidates,
)


def triton_ops() -> Ops:
    """Each reference's namesake from the `_triton` module beside it."""
    return REFERENCE.map(lambda op: getattr(import_module(f"{op.__module__}_triton"), op.__name__))
