"""The Eagle and Native methods: a small head drafts from the target's own hidden states."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from fusegraph.kernels.ops import Ops
from fusegraph.layers.batch import Batch
from fusegraph.layers.cache import LayerCache
from fusegraph.models.causal_lm import CausalLM
from fusegraph.models.eagle import EagleConfig, EagleHead
from fusegraph.models.layer_factory import LayerFactory
from fusegraph.models.loader.parameters import Parameters
from fusegraph.runner.forward import Prefilled, Verified
from fusegraph.runner.inputs import counting
from fusegraph.runner.spec_decode.chain import Chain
from fusegraph.runner.spec_decode.method import DeclaredDrafter, make_chain
from fusegraph.runner.state.cache_pool import CachePool
from fusegraph.runner.state.requests import RequestTable


@dataclass(frozen=True, slots=True)
class EagleDrafter:
    """Drafts with an EAGLE or MTP head.

    The head runs on the target's batch, with each token replaced by the one after it. What it writes for rejected
    positions lies past the row's length, where the next round writes again before anything reads.
    """

    head: EagleHead
    caches: Sequence[LayerCache]
    chain: Chain
    aux_layers: tuple[int, ...]

    def prefill(self, prefilled: Prefilled) -> Iterator[None]:
        yield
        batch = prefilled.batch
        following = self.chain.rows.tokens[prefilled.token_rows, batch.view.positions + 1]
        self.head.store(replace(batch, token_ids=following), self.head.fuse(prefilled.features), self.caches)

    def propose(self, verified: Verified) -> Iterator[None]:
        yield
        batch = replace(verified.batch, token_ids=verified.chosen.clamp(min=0))  # the embedding lacks `NO_TOKEN`
        fused = self.head.fuse(verified.features)
        if verified.steps == 0:
            self.head.store(batch, fused, self.caches)  # keep up, since steps may be raised at any time
            return
        count = verified.count
        newest = counting(len(count), count) * (verified.steps + 1) + (count - 1).clamp(min=0)
        first, carried = (each.index_select(0, newest) for each in self.head(batch, fused, self.caches))

        def forward(batch: Batch) -> Tensor:
            nonlocal carried
            hidden, carried = self.head(batch, carried, self.caches)
            return hidden

        yield from self.chain.run(verified, first, 1, forward)


@dataclass(frozen=True, slots=True)
class EagleMethod:
    """The `DraftMethod` of an EAGLE head, or of the MTP head in the target's own checkpoint."""

    name: str
    folder: Path
    config: EagleConfig
    aux_layers: tuple[int, ...]

    lookahead = 1
    lags = False
    max_drafts = None
    spread = 1
    answer_tokens = 0
    scratch_slots = staticmethod(Chain.scratch_slots)

    def declare(self, parameters: Parameters, ops: Ops, positions: int, target: CausalLM) -> DeclaredDrafter:
        model = self.config.head_type(self.config, LayerFactory(self.config.layers, parameters, ops, positions), target)

        def build(rows: RequestTable, pool: CachePool) -> EagleDrafter:
            chain = make_chain(rows, pool, ops, model.head, model.token_ids())
            return EagleDrafter(model, pool.draft_layers, chain, self.aux_layers)

        return DeclaredDrafter(model.cache_specs, build)
