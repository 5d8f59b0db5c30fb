"""Zeroing some token slots in many layers' caches at once."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from fusegraph.layers.cache import LayerCache


class SlotEraser:
    """Takes one launch for all layers whose slots have the same size, since all are views of the pool's `memory`."""

    def __init__(self, memory: Tensor, caches: Sequence[LayerCache]) -> None:
        """The layers must be of one group, so that they number their slots alike."""
        starts = defaultdict(list)
        for cache in caches:
            for name, spec in cache.spec.tensors.items():
                if spec.per == "token":
                    starts[spec.nbytes].append(cache[name].storage_offset() * spec.dtype.itemsize)
        self._memory = memory
        self._starts = {size: torch.tensor(own, device=memory.device)[:, None] for size, own in starts.items()}

    def __call__(self, slots: Tensor) -> None:
        for size, starts in self._starts.items():
            from_each_byte = self._memory.unfold(0, size, 1)
            from_each_byte.index_fill_(0, starts.add(slots, alpha=size).flatten(), 0)
