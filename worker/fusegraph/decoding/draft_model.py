"""The DraftModel method: a smaller model of the same vocabulary proposes how it would go on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from fusegraph.batch import Batch
from fusegraph.decoding.chain import Chain
from fusegraph.decoding.decoder import Prefilled, Verified
from fusegraph.decoding.inputs import counting, window_batch
from fusegraph.kernels.ops import Ops
from fusegraph.models.dense import DenseModel


@dataclass(frozen=True, slots=True)
class ModelDrafter:
    model: DenseModel
    state: Sequence[Tensor]
    chain: Chain
    ops: Ops
    taps: tuple[int, ...] = ()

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
        return self.model(replace(batch, token_ids=known), self.state).hidden
