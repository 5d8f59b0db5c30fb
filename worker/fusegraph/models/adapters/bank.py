"""A model's slots for adapters. They are allocated with its weights, so loading an adapter only copies."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fusegraph.kernels.lora.reference import LoraStacks
from fusegraph.kernels.ops import Ops
from fusegraph.layers.linear import Linear
from fusegraph.layers.lora import AdaptedLinear, TokenAdapters
from fusegraph.models.config import AdapterShape
from fusegraph.models.loader.parameters import Parameters
from fusegraph.models.loader.shard import Shard


class SlotPart(NamedTuple):
    """Where one projection's matrices go in a slot, and which part of them this rank holds."""

    down: int  # indices into a slot's tensors
    up: int
    projection: int  # among those of its GEMM
    columns: slice  # of that GEMM's outputs
    inputs: Shard
    outputs: Shard


class AdapterBank:
    """The adapter slots of all of a model's projections. Without a `shape` there are none."""

    def __init__(self, shape: AdapterShape | None, parameters: Parameters, ops: Ops) -> None:
        self.shape, self.tokens = shape, TokenAdapters(ops, shape.slots if shape else 0)
        self.places: dict[str, SlotPart] = {}  # by the module's name
        self._tensors: list[Tensor] = []  # each is [slots, ...]
        self._dtype, self._device, self._ops = parameters.dtype, parameters.device, ops
        self._prefixes = parameters.prefixes

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._tensors)

    @property
    def slot_bytes(self) -> int:
        return sum(each[0].nbytes for each in self._tensors)

    def adapt(self, linear: Linear, outputs: Mapping[str, Shard], inputs: Shard) -> Linear:
        """Give slots to the named projections of one GEMM."""
        if self.shape is None:
            return linear
        bounds, first = (0, *accumulate(each.held for each in outputs.values())), len(self._tensors)
        down = self._zeros(self.shape.slots, len(outputs), self.shape.rank, inputs.held)
        up = self._zeros(self.shape.slots, bounds[-1], self.shape.rank)
        self._tensors += [down, up]
        for index, (name, rows) in enumerate(outputs.items()):
            self.places[name] = SlotPart(first, first + 1, index, slice(*bounds[index : index + 2]), inputs, rows)
        return AdaptedLinear(self._ops, linear, LoraStacks(down, up, bounds), self.tokens)

    def place_of(self, module: str) -> SlotPart | None:
        """`module` is named as a checkpoint of the model would."""
        renamed = (
            own + module.removeprefix(prefix) for prefix, own in self._prefixes.items() if module.startswith(prefix)
        )
        return self.places.get(next(renamed, module))

    def on_host(self) -> list[Tensor]:
        """Room for one adapter in host memory, as the tensors of a slot. It is not initialized."""
        shapes = [each.shape[1:] for each in self._tensors]
        sizes = [shape.numel() for shape in shapes]
        whole = torch.empty(sum(sizes), dtype=self._dtype, pin_memory=self._device.type == "cuda")
        return [part.view(shape) for part, shape in zip(whole.split(sizes), shapes, strict=True)]

    def fill(self, slot: int, adapter: Sequence[Tensor]) -> None:
        """Copy an adapter into a slot, after the work that the device has been given, and without waiting."""
        for stack, own in zip(self._tensors, adapter, strict=True):
            stack[slot - 1].copy_(own, non_blocking=True)

    def _zeros(self, *sizes: int) -> Tensor:
        return torch.zeros(sizes, dtype=self._dtype, device=self._device)
