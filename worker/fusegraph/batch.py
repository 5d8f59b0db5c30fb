"""One forward pass's inputs, flat over tokens."""

from dataclasses import dataclass

from torch import Tensor

from fusegraph.kernels.attention import KvView


@dataclass(frozen=True, slots=True)
class Batch:
    token_ids: Tensor  # [tokens]
    slots: Tensor  # [tokens]: where each token's state is written
    view: KvView  # each token's position, and what it attends to
    first_tail_slot: int = 0  # with `view.branches`: the first scratch slot


@dataclass(frozen=True, slots=True)
class Ends:
    """The last token of each of a batch's sequences."""

    tokens: Tensor  # [sequences]: its place in the batch
    view: KvView  # of those tokens alone
