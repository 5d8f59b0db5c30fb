"""The fastest tile for each kind of attention. A graph serves every context, so a tile is timed on a short and a long
one, and the least product of a layer's two times wins.

Decoding is timed between its two GEMMs. Under dependent launch its programs go wherever the first leaves room, and
those of a small tile may crowd onto a few multiprocessors.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from fusegraph.cli.tune.timing import DEVICE, DTYPE, ON_GPU, card, microseconds, random_copies, require_close, tuned_as
from fusegraph.core.step_plan import PAGE_TOKENS, pages_for
from fusegraph.kernels.attention import reference as attention
from fusegraph.kernels.attention import triton as attention_triton
from fusegraph.kernels.attention.reference import AttentionMetadata, AttentionOptions, Branches
from fusegraph.kernels.attention.tiles import WIDE_HEAD
from fusegraph.kernels.fp8 import FP8
from fusegraph.kernels.ops import triton_ops
from fusegraph.kernels.tuning import UNTUNED, Attending, AttentionTile, Tuning, types_of
from fusegraph.models.config import ModelConfig
from fusegraph.models.parts.attention import AnyAttentionSpec, attention_specs
from fusegraph.models.parts.latent_attention import LatentAttentionSpec

BEAM_DEPTH, FEWEST_LAYERS = 2, 4
REST_OF_LAYER = 30  # microseconds, so that a small gain at a short context does not outweigh a large one at a long
# Those whose inner loop spills no registers on sm_90 with heads of 128.
LARGE = [
    AttentionTile(64, 64, 4, 2, 2),
    AttentionTile(64, 32, 4, 3, 3, registers=168),
    AttentionTile(128, 32, 4, 3, 2),
    AttentionTile(128, 32, 8, 3, 2, registers=128),
    AttentionTile(128, 64, 8, 3, 1),
    AttentionTile(128, 128, 8, 3, 1),
]
SMALL = [
    AttentionTile(32, keys, 4, stages, programs)
    for (keys, stages), programs in itertools.product(
        ((32, 3), (32, 4), (64, 2), (64, 3), (128, 2), (128, 3)), (1, 2, 4)
    )
]
WIDE = [  # for heads of 512 and latent attention, of any kind
    AttentionTile(pairs, keys, warps, stages, programs)
    for (pairs, warps), keys, (stages, programs) in itertools.product(
        ((16, 4), (32, 8), (64, 8)), (32, 64), ((2, 2), (3, 1))
    )
]
OF_256 = [  # in place of LARGE, for heads of more than 128
    AttentionTile(64, 32, 4, 2, 2),
    AttentionTile(64, 64, 4, 2, 1),
    AttentionTile(128, 32, 8, 3, 1),
    AttentionTile(128, 64, 8, 2, 1),
]
TILES = {"prefill": LARGE, "beams": LARGE, "decode": SMALL, "256": OF_256, "wide": WIDE}
# The kind, the sequences, each one's tokens, and the contexts, which include those tokens unless they are beams.
SIZES = [
    ("prefill", 1, 512, (512, 6000)),
    ("prefill", 1, 4096, (4096,)),
    ("beams", 1, 256, (1000, 5000)),
    ("beams", 2, 256, (1000, 5000)),
    ("beams", 8, 256, (1000, 5000)),
    ("decode", 1, 1, (640, 32_000)),
    ("decode", 8, 1, (640, 8000)),
    ("decode", 32, 1, (640, 4000)),
    ("decode", 64, 1, (640, 3000)),
    ("decode", 256, 1, (640, 1500)),
]
INTERPRETED_SIZES = [("prefill", 1, 150, (150,)), ("beams", 1, 70, (20, 150)), ("decode", 2, 1, (20, 150))]


class _Load(NamedTuple):
    """The heads of a model, and a batch."""

    heads: int
    kv_heads: int
    head_dim: int  # of a key in the cache
    latent_dim: int  # 0 unless the attention is latent
    fp8_cache: bool
    hidden: int
    kind: str
    sequences: int
    tokens: int
    contexts: tuple[int, ...]

    @property
    def key(self) -> Attending:
        types = types_of(DTYPE, self.cache_dtype)
        return Attending(self.kind, self.head_dim, self.sequences * self.tokens * self.heads, types)

    @property
    def cache_dtype(self) -> torch.dtype:
        return FP8 if self.fp8_cache else DTYPE

    @property
    def options(self) -> AttentionOptions:
        scales = torch.ones(2, device=DEVICE) if self.fp8_cache else None
        return AttentionOptions(latent_dim=self.latent_dim or None, cache_scales=scales)

    @property
    def tiles(self) -> list[AttentionTile]:
        if self.head_dim > WIDE_HEAD:
            return TILES["wide"]
        return TILES["256" if self.head_dim > 128 and self.kind != "decode" else self.kind]


def _heads_of(spec: AnyAttentionSpec) -> tuple[int, int, int, int, bool]:
    """The first fields of its `_Load`. A layer with a window is timed without, and takes the same tile."""
    if isinstance(spec, LatentAttentionSpec):
        return spec.heads, 1, spec.latent_dim + spec.rotated_dim, spec.latent_dim, spec.fp8_cache
    return spec.heads, spec.kv_heads, spec.head_dim, 0, spec.fp8_cache


def loads(configs: Iterable[ModelConfig]) -> list[_Load]:
    """Among models with the same heads the narrowest counts, since attention is most of its step."""
    shapes = sorted({(*_heads_of(spec), config.hidden_size) for config in configs for spec in attention_specs(config)})
    every = (_Load(*shape, *size) for shape in shapes[::-1] for size in (SIZES if ON_GPU else INTERPRETED_SIZES))
    return sorted({load.key: load for load in every}.values())


def compilations(chosen: Iterable[_Load]) -> list[Callable[[], None]]:
    return [partial(_compile, load, tile) for load in chosen for tile in load.tiles]


def _compile(load: _Load, tile: AttentionTile) -> None:
    query, view, shape = _inputs(load, 1)
    with suppress(OutOfResources), _using(replace(UNTUNED, dependent_launch=card().can_chain), load, tile):
        attention_triton.attend(query, query.new_zeros(shape, dtype=load.cache_dtype), view, load.options)


def _using(rest: Tuning, load: _Load, tile: AttentionTile | None, hopper: bool = False) -> Any:
    tiles = {load.key: tile} if tile else {}
    return tuned_as(replace(rest, attention=tiles, hopper_attention=frozenset([load.key] if hopper else [])))


def _inputs(load: _Load, context: int) -> tuple[torch.Tensor, AttentionMetadata, tuple[int, ...]]:
    """The queries, a view of shuffled pages, and the shape of its pool."""
    sequences, tokens, pages = load.sequences, load.sequences * load.tokens, pages_for(context)
    count = partial(torch.arange, device=DEVICE, dtype=torch.int32)
    table = torch.randperm(sequences * pages, device=DEVICE, dtype=torch.int32).view(sequences, pages)
    slots, rows = table.numel() * PAGE_TOKENS, count(sequences)
    positions = (count(tokens) % load.tokens + context - load.tokens).clamp(min=0)
    starts = count(sequences + 1) * load.tokens if load.kind == "prefill" else None
    branches = None
    if load.kind == "beams":
        ancestors = slots + count(tokens * BEAM_DEPTH).view(sequences, -1)
        branches = Branches(ancestors, rows, torch.full_like(rows, load.tokens), torch.full_like(rows, BEAM_DEPTH))
        slots += ancestors.numel()
    view = AttentionMetadata(table, rows, torch.full_like(rows, context), positions, starts, branches=branches)
    qkv = torch.randn(tokens, load.heads + 2 * load.kv_heads, load.head_dim, device=DEVICE, dtype=DTYPE)
    return qkv[:, : load.heads], view, (slots, 1 if load.latent_dim else 2, load.kv_heads, load.head_dim)


class _Trial:
    def __init__(self, load: _Load, context: int, rest: Tuning) -> None:
        self._load, self._rest = load, rest
        self._query, self._view, shape = _inputs(load, context)
        self._pools, self._options = random_copies(*shape).to(load.cache_dtype), load.options
        plain = self._options._replace(cache_scales=None)
        self._expected = attention.attend(self._query.float(), self._pools[0].float(), self._view, plain)
        self._layers = max(len(self._pools), FEWEST_LAYERS if ON_GPU else 1)
        self._x = torch.randn(len(self._query), load.hidden, device=DEVICE, dtype=DTYPE)
        self._into = random_copies((load.heads + 2 * load.kv_heads) * load.head_dim, load.hidden, std=0.02)
        self._out_of = random_copies(load.hidden, load.heads * load.head_dim, std=0.02)
        self._rotations = torch.randn(context, load.head_dim, device=DEVICE)
        self._new = self._x.new_empty(len(self._x), *shape[1:])

    def _layer(self, index: int) -> None:
        ops, view, pool = triton_ops(), self._view, self._pools[index % len(self._pools)]
        if self._load.kind != "decode" or self._load.latent_dim:  # latent attention follows no chained GEMM
            attention_triton.attend(self._query, pool, view, self._options)
            return
        into, out_of = (each[index % len(each)] for each in (self._into, self._out_of))
        ops.project_and_store(self._x, into, None, self._rotations, view.positions, self._new, view.rows, None)
        ops.linear(attention_triton.attend(self._query, pool, view, self._options).flatten(1), out_of, None)

    def time(self, tile: AttentionTile | None, hopper: bool = False) -> float:
        """Of the usual tile if there is none. Infinite if it needs more shared memory than there is."""

        def work() -> None:
            for index in range(self._layers):
                self._layer(index)

        with _using(self._rest, self._load, tile, hopper):
            try:
                got = attention_triton.attend(self._query, self._pools[0], self._view, self._options)
            except OutOfResources:
                return float("inf")
            require_close(got, self._expected, (self._load, tile))
            return round(microseconds(work) / self._layers, 2)


def _cost(times: list[float]) -> float:
    return math.prod(time + REST_OF_LAYER for time in times)


def tune(load: _Load, rest: Tuning) -> dict[str, Any] | None:
    """None if no candidate fits the card's shared memory."""
    trials = [_Trial(load, context, rest) for context in load.contexts]
    times = {tile: [trial.time(tile) for trial in trials] for tile in load.tiles}
    chosen = min(times, key=lambda tile: _cost(times[tile]))
    if math.isinf(_cost(times[chosen])):
        return None
    found = {"usual": [trial.time(None) for trial in trials], "chosen": times[chosen]}
    if card().is_hopper and load.kind != "decode" and load.head_dim == 128 and not load.fp8_cache:
        found["hopper"] = [trial.time(chosen, hopper=True) for trial in trials]
    print(load, found, *(f"\n  {tuple(tile)} {each}" for tile, each in times.items()), flush=True)
    return {
        "load": load.key._asdict(),
        "tile": chosen._asdict(),
        "hopper": "hopper" in found and _cost(found["hopper"]) < _cost(found["chosen"]),
        "contexts": load.contexts,
        "microseconds": found,
    }
