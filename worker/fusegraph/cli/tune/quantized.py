"""The fastest tile for each GEMM with a quantized weight, dense or grouped."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from fusegraph.cli.tune.experts import TOKENS, kind_of, random_routes, sorted_as_in_a_step
from fusegraph.cli.tune.timing import DEVICE, DTYPE, card, copies_for, fastest, microseconds, require_close, tuned_as
from fusegraph.kernels.activation.reference import SILU, Activation
from fusegraph.kernels.fp8 import FP8, LARGEST
from fusegraph.kernels.gemm.operands import Operands
from fusegraph.kernels.ops import REFERENCE, triton_ops
from fusegraph.kernels.quant import experts_triton, tiles
from fusegraph.kernels.quant.hopper_tiles import (
    MOST_GROUPED_TOKENS,
    SHAPES,
    fp8_tiles,
    grouped_weight_only_tiles,
    weight_only_tiles,
)
from fusegraph.kernels.quant.reference import new_arrivals, project
from fusegraph.kernels.quant.tables import QuantizedGemm, QuantizedTile, WeightOnlyTile
from fusegraph.kernels.quant.weight import Encoding, QuantizedWeight
from fusegraph.kernels.tuning import HopperTile, Tuning
from fusegraph.kernels.tuning.hopper_tiles import grouped_tiles
from fusegraph.kernels.tuning.tables import AnyQuantizedTile
from fusegraph.layers.linear import JoinedLinear, Linear
from fusegraph.layers.moe import Experts
from fusegraph.models.causal_lm import CausalLM
from fusegraph.models.config import ModelConfig
from fusegraph.models.formats.experts import USUAL_EXPERTS, ExpertLayout
from fusegraph.models.formats.quantized import QuantizedExperts, QuantizedLinear
from fusegraph.models.layer_factory import LayerFactory
from fusegraph.models.loader.parameters import Parameters
from fusegraph.models.loader.shard import Shard, Size

# For each height: rows, inputs, warps and stages.
WEIGHT_ONLY = {
    16: [(64, 128, 4, 6), (64, 256, 4, 3), (64, 256, 4, 4), (64, 512, 4, 3), (128, 128, 4, 4), (128, 256, 8, 4)],
    32: [(64, 128, 4, 4), (64, 256, 4, 3), (128, 128, 4, 4), (128, 256, 8, 3)],
    64: [(64, 128, 4, 3), (128, 64, 8, 5), (128, 128, 4, 3), (128, 128, 8, 4)],
    128: [(64, 64, 4, 4), (128, 64, 8, 4), (128, 128, 8, 4), (256, 64, 8, 4)],
    256: [(128, 64, 8, 3), (128, 64, 8, 5)],
}
FP8_CORES = {
    64: [(64, 128, 4, 4), (128, 128, 4, 4), (128, 128, 8, 6)],
    128: [(64, 128, 4, 4), (128, 128, 8, 3), (128, 128, 8, 6)],
}
MOST_HEAD_TOKENS = 1024


class _Load(NamedTuple):
    """A GEMM, with its weight on the meta device."""

    weight: QuantizedWeight
    activation: Activation | None
    tokens: int
    chosen: int = 1  # experts for each token

    @property
    def gemm(self) -> QuantizedGemm:
        return tiles.gemm_of(self.tokens * self.chosen, self.weight, DTYPE, gated=self.activation is not None)

    @property
    def usual(self) -> AnyQuantizedTile:
        usual = tiles.usual_experts_tile if self.gemm.experts else tiles.usual_dense_tile
        return usual(self.gemm, self.weight, DTYPE, card())


class _Finder(LayerFactory):
    """Notes a model's quantized weights as it is declared, each with the activation that its GEMM ends in."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, Parameters(DTYPE, torch.device("meta")), REFERENCE, 0)
        self.found: list[tuple[QuantizedWeight, Activation | None]] = []
        CausalLM(config, self.parameters, REFERENCE, 0, make=self)

    def linear(self, outputs: Mapping[str, Size], inputs: Size, bias: bool = False) -> Linear:
        made = super().linear(outputs, inputs, bias)
        gated = isinstance(made, QuantizedLinear) and next(iter(outputs)).endswith(".gate_proj")
        parts = made.parts if isinstance(made, JoinedLinear) else (made,)
        self.found += [(each.weight, SILU if gated else None) for each in parts if isinstance(each, QuantizedLinear)]
        return made

    def experts(self, name: str, count: int, size: Shard, layout: ExpertLayout = USUAL_EXPERTS) -> Experts:
        if isinstance(made := super().experts(name, count, size, layout), QuantizedExperts):
            self.found += [(made.gate_up, SILU), (made.down, None)]
        return made


def loads(configs: Iterable[ModelConfig], rows: Sequence[int]) -> list[_Load]:
    found = []
    for config in configs:
        chosen = max((moe.chosen for moe in config.experts), default=1)
        for weight, activation in _Finder(config).found if config.weight_format else ():
            if weight.codes.dim() == 3:
                found += [_Load(weight, activation, tokens, chosen) for tokens in TOKENS]
            else:
                most = MOST_HEAD_TOKENS if weight.rows == config.vocab_size else math.inf
                found += [_Load(weight, activation, tokens) for tokens in rows if tokens <= most]
    return list({load.gemm: load for load in found}.values())


def candidates(load: _Load) -> Sequence[AnyQuantizedTile]:
    return (_hopper_candidates(load) if card().is_hopper else []) or _triton_candidates(load)


def _hopper_candidates(load: _Load) -> list[WeightOnlyTile | HopperTile]:
    from fusegraph.kernels.quant import hopper  # needs a CUDA build of torch

    gemm, weight = load.gemm, load.weight
    found: Iterable[WeightOnlyTile | HopperTile]
    if gemm.experts:
        found = _grouped_candidates(load)
    elif tiles.rounds_inputs(gemm.tokens, weight, DTYPE, card()):
        found = fp8_tiles(gemm, card().processors)
    else:
        found = weight_only_tiles(gemm, weight.kind, card().processors)
    x = torch.empty(gemm.tokens, gemm.inputs, dtype=DTYPE, device="meta")
    operands = Operands.of(x, weight.codes[0] if gemm.experts else weight.codes, None, load.activation)
    return [tile for tile in dict.fromkeys(found) if hopper.fits(operands, weight, tile)]


def _grouped_candidates(load: _Load) -> Iterator[WeightOnlyTile | HopperTile]:
    """The tiles that hold twice an expert's even share of the pairs, and those of half that height."""
    gemm, weight = load.gemm, load.weight
    height = tiles.experts_height(gemm.tokens, gemm.experts)
    tallest = next(each for each in SHAPES if each >= min(height, MOST_GROUPED_TOKENS))
    for tokens in (each for each in SHAPES if tallest <= 2 * each <= 2 * tallest):
        yield from grouped_weight_only_tiles(tokens, weight.kind, gemm.experts)
    if height >= tiles.MOST_WEIGHT_ONLY_TOKENS and tiles.rounds_inputs(load.tokens, weight, DTYPE, card()):
        for tokens in (64, 128):
            yield from grouped_tiles(tokens, gemm.experts)


def _triton_candidates(load: _Load) -> list[QuantizedTile]:
    """The tiles of the usual height and its neighbours', with splits for up to six programs a processor."""
    gemm, weight = load.gemm, load.weight
    height = tiles.experts_height(gemm.tokens, gemm.experts) if gemm.experts else gemm.tokens
    height = min(max(height, min(WEIGHT_ONLY)), max(WEIGHT_ONLY))
    tables = {False: WEIGHT_ONLY} | ({True: FP8_CORES} if tiles.can_round(weight, DTYPE, card()) else {})
    found: list[QuantizedTile] = []
    for fp8, table in tables.items():
        if fp8 and height <= tiles.MOST_WEIGHT_ONLY_TOKENS:  # small steps keep their activations, as the docs say
            continue
        for tokens in (each for each in table if height <= 2 * each < 4 * height):
            for shape in table[tokens]:
                tile = tiles.fitted(QuantizedTile(tokens, *shape, fp8=fp8), weight)
                room = 6 * card().processors // (math.ceil(gemm.tokens / tokens) * math.ceil(gemm.rows / tile.rows))
                most = 1 if gemm.experts else max(min(room, tiles.most_splits(tile, gemm.inputs)), 1)
                found += [tile._replace(splits=splits) for splits in (1, 2, 3, 4, 6, 8) if most / 4 <= splits <= most]
    return list(dict.fromkeys(found))


def compilations(chosen: Iterable[_Load]) -> list[Callable[[], None]]:
    """GEMMs of one kind share their kernels. Triton's for experts are few, and compile as they are timed."""
    kinds = {
        (load.gemm.kind, load.gemm.experts, load.chosen, load.activation, tile): partial(
            _compile, load._replace(tokens=1), tile
        )
        for load in sorted(chosen, key=lambda each: -each.weight.rows)
        for tile in candidates(load)
        if not (load.gemm.experts and isinstance(tile, QuantizedTile))
    }
    return list(kinds.values())


def _compile(load: _Load, tile: AnyQuantizedTile) -> None:
    if isinstance(tile, QuantizedTile):
        with suppress(OutOfResources):
            _Trial(load, copies=1).run(tile, 0)
    else:
        from fusegraph.kernels.quant import hopper  # needs a CUDA build of torch

        hopper.kernel(tile, load.weight.kind, kind_of(load.gemm.gated, load.gemm.experts, load.chosen)).compile()


def _random_weight(like: QuantizedWeight) -> QuantizedWeight:
    """A weight whose products are about 1."""

    def integers(of: Tensor, low: int, high: int) -> Tensor:
        return torch.randint(low, high, of.shape, dtype=of.dtype, device=DEVICE)

    def floats(of: Tensor) -> Tensor:
        return torch.empty_like(of, device=DEVICE).uniform_(0.5, 1) / (4 * math.sqrt(like.inputs))

    # Without the top bit of their exponents, FP8's codes are below 2, and none is NaN.
    weight = like._replace(codes=integers(like.codes, -(2**31), 2**31 - 1) & ~0x40404040)
    if like.scales is not None:
        exponents = {Encoding.NVFP4: (0x30, 0x38), Encoding.MXFP4: (119, 122)}.get(like.encoding)
        weight = weight._replace(scales=floats(like.scales) if exponents is None else integers(like.scales, *exponents))
    if like.zeros is not None:
        weight = weight._replace(zeros=integers(like.zeros, 0, 16))
    return weight if like.row_scales is None else weight._replace(row_scales=floats(like.row_scales))


class _Trial:
    """Random inputs, and so many copies of the weights, or routings of the experts, that none is found in the cache."""

    def __init__(self, load: _Load, copies: int | None = None) -> None:
        self._load, gemm, matrix = load, load.gemm, load.weight.codes.nbytes // max(load.gemm.experts, 1)
        self._copies = copies or copies_for(matrix * max(min(gemm.tokens, gemm.experts), 1))
        self._weights = [_random_weight(load.weight) for _ in range(1 if gemm.experts else self._copies)]
        self._arrivals = new_arrivals(self._weights[0])
        # FP8 holds these exactly, so a tile that rounds them is held to the same result.
        noise = torch.randn(load.tokens if gemm.gated else gemm.tokens, gemm.inputs, device=DEVICE)
        noise[:, ::32] = LARGEST / 64
        self._x = (64 * noise).clamp(-LARGEST, LARGEST).to(FP8).to(DTYPE) / 64
        self._routes = [
            random_routes(load.tokens, gemm.experts, load.chosen) for _ in range(self._copies) if gemm.experts
        ]
        self._sorted = [sorted_as_in_a_step(routes, gemm.experts, gemm.gated) for routes in self._routes]

    def run(self, tile: AnyQuantizedTile, copy: int) -> Tensor:
        load = self._load
        with tuned_as(Tuning(card().can_chain, {}, quantized={load.gemm: tile})):
            if self._sorted:
                return experts_triton.multiply(self._x, self._weights[0], None, self._sorted[copy], load.activation)
            return triton_ops().quantized_linear(
                self._x, self._weights[copy], None, load.activation, None, self._arrivals
            )

    def expected(self) -> Tensor:
        x, weight, activation = self._x.float(), self._weights[0], self._load.activation
        if not self._routes:
            return project(x, weight, None, activation)
        experts = self._routes[0].experts.flatten()
        order = experts.argsort(stable=True)
        groups = (x[order // (len(experts) // len(x))]).split(experts.bincount().tolist())
        results = [
            project(own, weight.of_expert(expert), None, activation) for expert, own in enumerate(groups) if len(own)
        ]
        return torch.cat(results)[order.argsort()]

    def time(self, expected: Tensor, tile: AnyQuantizedTile) -> float:
        """Of one norm and one GEMM, as in a step. Infinite if the tile needs more shared memory than there is."""

        def work() -> None:
            for copy in range(self._copies):
                triton_ops().rms_norm(self._x[: self._load.tokens], self._x[0], 1e-6)
                self.run(tile, copy)

        try:
            got = self.run(tile, 0)
        except OutOfResources:
            return math.inf
        require_close(got, expected, (self._load.gemm, tile))
        return microseconds(work) / self._copies


def tune(load: _Load) -> dict[str, Any]:
    trial, usual = _Trial(load), load.usual
    tile, times = fastest(usual, candidates(load), partial(trial.time, trial.expected()))
    print(load.gemm, *(f"{tuple(each)} {time:.2f};" for each, time in times.items()), flush=True)
    found = {"usual": round(times[usual], 2), "chosen": round(times[tile], 2)}
    return {"load": load.gemm._asdict(), "tile": tile._asdict(), "microseconds": found}
