"""What all ranks' placements have in common: a share of the model, and whole logits."""

from collections.abc import Hashable
from itertools import pairwise

import torch
from torch import Tensor

from fusegraph.graphs.outputs import LogitsBuffers
from fusegraph.kernels.ops import Ops
from fusegraph.kernels.tuning import Tuning
from fusegraph.models.config import ModelConfig
from fusegraph.models.dense import DenseModel
from fusegraph.models.parameters import Parameters
from fusegraph.parallel import shares
from fusegraph.parallel.group import Group
from fusegraph.parallel.parts import RankParts
from fusegraph.placement import Placement


class GatheredLogits(LogitsBuffers):
    """Every rank gets all logits, so sampling, beams and drafters know nothing of ranks."""

    def __init__(self, shared_rows: int | None, vocab: int, share: Tensor, group: Group) -> None:
        super().__init__(shared_rows, vocab, share.dtype, share.device)
        self._share, self._group = share, group
        parts = [shares.vocabulary(vocab, rank, group.size) for rank in range(group.size)]
        self._repeated = [0, *(before.stop - own.start for before, own in pairwise(parts))]

    def project(self, key: Hashable, hidden: Tensor, head: Tensor) -> Tensor:
        if head is not self._share:  # a drafter's own, which is whole
            return super().project(key, hidden, head)
        every = self._group.gather(torch.mm(hidden, head.t()))
        columns = [part[:, repeated:] for part, repeated in zip(every, self._repeated, strict=True)]
        return torch.cat(columns, dim=1, out=self._room(key, len(hidden)))

    def _room(self, key: Hashable, rows: int) -> Tensor | None:
        try:
            return self.buffer(key)[: rows * self._vocab].view(rows, self._vocab)
        except KeyError:  # an eager step, with `shareLogits` off
            return None


class Shard(Placement):
    """By itself it is good for a rank's costs."""

    def __init__(self, rank: int, ranks: int) -> None:
        super().__init__()
        self.group = Group(rank, ranks)

    def model(self, config: ModelConfig, parameters: Parameters, ops: Ops, positions: int, width: int) -> DenseModel:
        shares.check_ranks(config, self.group.size)
        parts = RankParts(config, parameters, ops, positions, width, self.group)
        return DenseModel(config, parameters, ops, positions, width, parts)

    def temporaries(self, config: ModelConfig, tokens: int, logits_rows: int, tuning: Tuning) -> int:
        rank, ranks = self.group.rank, self.group.size
        gathered = (1 + ranks) * len(shares.vocabulary(config.vocab_size, rank, ranks))
        own = super().temporaries(shares.own_config(config, rank, ranks), tokens, logits_rows, tuning)
        return own + logits_rows * gathered

    def logits(self, model: DenseModel, vocab: int, shared_rows: int | None) -> LogitsBuffers:
        return GatheredLogits(shared_rows, vocab, model.head, self.group)

    def close(self) -> None:
        self.group.close()
        super().close()
