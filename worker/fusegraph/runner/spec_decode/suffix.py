"""The Ngram method: suffix drafting, from the sequence's own past and its key's recent answers. It has no weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusegraph.kernels.ops import Ops
from fusegraph.layers.cache import LayerCache
from fusegraph.models.causal_lm import CausalLM
from fusegraph.models.loader.parameters import Parameters
from fusegraph.runner.forward import Prefilled, Verified
from fusegraph.runner.spec_decode.method import DeclaredDrafter
from fusegraph.runner.state.requests import RequestTable

ANSWER_TOKENS = 2**17  # the ring of recent answers, which every row searches in every round


@dataclass(frozen=True, slots=True)
class SuffixDrafter:
    """Drafts what followed the longest earlier match of the sequence's last tokens."""

    rows: RequestTable
    ops: Ops
    aux_layers: tuple[int, ...] = ()
    caches: Sequence[LayerCache] = ()

    def prefill(self, prefilled: Prefilled) -> Iterator[None]:
        yield from ()

    def propose(self, verified: Verified) -> Iterator[None]:
        if verified.steps:
            yield
            self.ops.draft_suffixes(self.rows.suffixes, verified.cursor.ids, verified.steps)


class SuffixMethod:
    """The `DraftMethod` of suffix drafting."""

    name = "Ngram"
    folder = None
    lookahead = 0
    lags = False
    aux_layers = None
    max_drafts = None
    spread = 4  # a few rows have long matches, and most have none
    answer_tokens = ANSWER_TOKENS

    def scratch_slots(self, max_steps: int) -> int:
        return 0

    def declare(self, parameters: Parameters, ops: Ops, positions: int, target: CausalLM) -> DeclaredDrafter:
        return DeclaredDrafter((), lambda rows, pool: SuffixDrafter(rows, ops))
