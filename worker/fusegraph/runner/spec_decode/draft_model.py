"""The DraftModel method: a smaller model of the same vocabulary proposes how it would go on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from torch import Tensor

from fusegraph.core.step_plan import NOT_DRAFTED
from fusegraph.kernels.ops import Ops
from fusegraph.layers.batch import Batch
from fusegraph.layers.cache import LayerCache
from fusegraph.models.causal_lm import CausalLM
from fusegraph.models.config import ModelConfig
from fusegraph.models.loader.parameters import Parameters
from fusegraph.models.parts.attention import AttentionSpec
from fusegraph.runner.forward import Prefilled, Verified
from fusegraph.runner.inputs import counting, window_batch
from fusegraph.runner.spec_decode.chain import Chain
from fusegraph.runner.spec_decode.method import DeclaredDrafter, make_chain
from fusegraph.runner.state.cache_pool import CachePool
from fusegraph.runner.state.requests import RequestTable


@dataclass(frozen=True, slots=True)
class ModelDrafter:
    """Drafts with a whole model, which reads the same tokens as the target."""

    model: CausalLM
    caches: Sequence[LayerCache]
    chain: Chain
    ops: Ops

    aux_layers: ClassVar[tuple[int, ...]] = ()

    def prefill(self, prefilled: Prefilled) -> Iterator[None]:
        yield
        self._forward(prefilled.batch)

    def propose(self, verified: Verified) -> Iterator[None]:
        rows, cursor = self.chain.rows, verified.cursor
        yield
        if verified.steps == 0:
            self._forward(window_batch(rows, self.ops, cursor, 1))  # keep up, since steps may be raised at any time
            return
        width = verified.steps + 2  # the round's first token, and the most that it can have committed
        newest = counting(len(cursor.ids), cursor.ids) * width + verified.count
        hidden = self._forward(window_batch(rows, self.ops, cursor, width)).index_select(0, newest)
        yield from self.chain.run(verified, hidden, 0, self._forward)

    def _forward(self, batch: Batch) -> Tensor:
        # Models of one family pad the same vocabulary to different sizes.
        known = batch.token_ids.clamp(max=len(self.model.embedding) - 1)
        return self.model(replace(batch, token_ids=known), self.caches).hidden


@dataclass(frozen=True, slots=True)
class LaggingModelDrafter(ModelDrafter):
    """The `LaggingDrafter` of a whole model."""

    def catch_up(self, batch: Batch) -> None:
        self._forward(batch)

    def prefill(self, prefilled: Prefilled) -> Iterator[None]:
        yield from ()

    def propose(self, verified: Verified) -> Iterator[None]:
        if verified.steps == 0:
            return
        rows, cursor = self.chain.rows, verified.cursor
        behind = rows.behind[cursor.ids] != 0
        live = cursor._replace(end=cursor.end.masked_fill(behind, 0))  # so that such a row reads and writes no KV
        yield from ModelDrafter.propose(self, replace(verified, cursor=live))
        rows.drafted[cursor.ids] = rows.drafted[cursor.ids].masked_fill(behind, NOT_DRAFTED)


@dataclass(frozen=True, slots=True)
class DraftModelMethod:
    """The `DraftMethod` of a whole model."""

    folder: Path
    config: ModelConfig

    name = "DraftModel"
    lookahead = 0
    aux_layers = None
    max_drafts = None
    spread = 1
    answer_tokens = 0
    scratch_slots = staticmethod(Chain.scratch_slots)

    @property
    def lags(self) -> bool:
        """A window's pages are freed too soon to catch up from."""
        return not any(isinstance(each, AttentionSpec) and each.window for each in self.config.mixers)

    def declare(self, parameters: Parameters, ops: Ops, positions: int, target: CausalLM) -> DeclaredDrafter:
        model = CausalLM(self.config, parameters, ops, positions)

        def build(rows: RequestTable, pool: CachePool) -> ModelDrafter:
            chain = make_chain(rows, pool, ops, model.head, token_ids=None)
            return (LaggingModelDrafter if self.lags else ModelDrafter)(model, pool.draft_layers, chain, ops)

        return DeclaredDrafter(model.cache_specs, build)
