"""The format of plain matrices, held in the model's own type: bfloat16, float16 or float32."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fusegraph.kernels.activation.reference import Activation
from fusegraph.kernels.moe.reference import Routes, Shared
from fusegraph.kernels.ops import Ops
from fusegraph.layers.linear import Epilogue, Linear, RopeStore, SwiGlu, WriteTo
from fusegraph.layers.moe import Experts
from fusegraph.models.formats.base import declare_bias
from fusegraph.models.formats.experts import USUAL_EXPERTS, ExpertLayout
from fusegraph.models.loader.parameters import Parameters
from fusegraph.models.loader.shard import Shard


@dataclass(frozen=True, slots=True)
class UnquantizedLinear:
    """A `Linear` over a plain matrix. It fuses every epilogue."""

    ops: Ops
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None

    @property
    def outputs(self) -> int:
        return len(self.weight)

    def __call__(self, x: Tensor, epilogue: Epilogue | None = None) -> Tensor:
        match epilogue:
            case None:
                return self.ops.linear(x, self.weight, self.bias)
            case SwiGlu():
                return self.ops.gated_linear(x, self.weight, self.bias)
            case RopeStore(rotations, positions, pool, slots, norms):
                return self.ops.project_and_store(x, self.weight, self.bias, rotations, positions, pool, slots, norms)
            case WriteTo(out):
                kept = slice(out.shape[1])
                return self.ops.linear(x, self.weight[kept], None if self.bias is None else self.bias[kept], out)


@dataclass(frozen=True, slots=True)
class UnquantizedExperts:
    """`Experts` over two stacks of plain matrices."""

    ops: Ops
    gate_up: Tensor  # [experts, 2 * size, hidden]
    down: Tensor  # [experts, hidden, size]
    activation: Activation
    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    def __call__(self, x: Tensor, routes: Routes, shared: Shared | None) -> Tensor:
        return self.ops.mix_experts(
            x, routes, self.gate_up, self.down, shared, self.activation, self.gate_up_bias, self.down_bias
        )


@dataclass(frozen=True, slots=True)
class Unquantized:
    """The `WeightFormat` of plain matrices. They are used as they are loaded, so there is nothing to finalize."""

    parameters: Parameters
    ops: Ops

    def linear(self, outputs: Mapping[str, Shard], inputs: Shard, bias: bool) -> Linear:
        weight = self.parameters.stacked({f"{name}.weight": rows for name, rows in outputs.items()}, inputs)
        return UnquantizedLinear(self.ops, weight, declare_bias(self.parameters, outputs, inputs) if bias else None)

    def experts(self, name: str, count: int, size: Shard, hidden: int, layout: ExpertLayout = USUAL_EXPERTS) -> Experts:
        gate_up, down = layout.stacks(name, count, size, hidden)
        return UnquantizedExperts(
            ops=self.ops,
            gate_up=gate_up.declare_weights(self.parameters),
            down=down.declare_weights(self.parameters),
            activation=layout.activation,
            gate_up_bias=gate_up.declare_bias(self.parameters),
            down_bias=down.declare_bias(self.parameters),
        )

    def matrix(self, name: str, outputs: Shard, inputs: int) -> Tensor:
        return self.parameters.stacked({f"{name}.weight": outputs}, inputs)

    def kv_scales(self, name: str) -> Tensor:
        return torch.ones(2, dtype=torch.float32, device=self.parameters.device)
