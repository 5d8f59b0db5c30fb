"""Each option of attention, in each kind of step: the kernel against the reference, and that against the definition."""

from dataclasses import dataclass
from itertools import accumulate

import pytest
import torch

from fusegraph.core.step_plan import PAGE_TOKENS
from fusegraph.kernels.attention.reference import AttentionMetadata, AttentionOptions, Branches
from fusegraph.kernels.fp8 import FP8
from fusegraph.kernels.ops import REFERENCE
from tests.kernels.conftest import TARGETS
from tests.kernels.test_attention import paged

SCRATCH = 60


@dataclass(frozen=True)
class Layer:
    heads: int = 4
    kv_heads: int = 2
    dim: int = 24
    scale: float | None = None
    window: int | None = None
    sinks: bool = False
    latent_dim: int | None = None
    fp8: bool = False


QUICK = {
    "window-sinks-scale": Layer(window=90, sinks=True, scale=0.3),
    "tiny-window-fp8": Layer(window=2, fp8=True),
    "long-window-sinks": Layer(2, 1, window=300, sinks=True),
    "latent": Layer(3, 1, 30, scale=0.2, latent_dim=24),
}
SLOW = {
    "window-of-one-sinks-fp8": Layer(dim=40, window=1, sinks=True, fp8=True),
    "wide-fp8": Layer(2, 1, 512, scale=0.05, fp8=True),
    "wide-latent-fp8": Layer(2, 1, 576, scale=0.05, latent_dim=512, fp8=True),
}
PUBLISHED = {
    "qwen3-fp8": Layer(32, 8, 128, fp8=True),
    "mistral": Layer(32, 8, 128, window=48),
    "gpt-oss": Layer(64, 8, 64, window=128, sinks=True),
    "gemma4-sliding": Layer(16, 8, 256, scale=0.1, window=70),
    "gemma4-full": Layer(16, 2, 512, scale=0.05),
    "deepseek-v2-lite": Layer(16, 1, 576, scale=0.05, latent_dim=512),
    "deepseek-v3": Layer(128, 1, 576, scale=0.05, latent_dim=512),
    "glm-flash-fp8": Layer(20, 1, 576, scale=0.05, latent_dim=512, fp8=True),
}
LAYERS = [
    pytest.param(layer, id=name, marks=marks)
    for layers, marks in ((QUICK, ()), (SLOW, pytest.mark.full), (PUBLISHED, pytest.mark.gpu))
    for name, layer in layers.items()
]


class Step:
    """A pool, and each token's keys in the order of their positions, with no regard to a window."""

    def __init__(self, target, layer, contexts):
        self.target, self.layer, self.contexts = target, layer, contexts
        self.pool, self.paging = paged(target, contexts, layer.kv_heads, layer.dim, SCRATCH)
        self.tokens = []  # (sequence, position, paged slots, ancestors' slots, tail)

    def scratch_slots(self, *shape):
        return len(self.pool) - 1 - torch.randint(SCRATCH, shape, generator=self.target.generator)

    def slots(self, sequence, count):
        table, rows, _ = (each.cpu() for each in self.paging)
        at = torch.arange(count)
        return (table[rows[sequence], at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS).tolist()

    def add(self, sequence, position, ancestors=(), tail=()):
        paged_count = min(self.contexts[sequence], position + 1)
        self.tokens.append((sequence, position, self.slots(sequence, paged_count), list(ancestors), list(tail)))

    def free_pages_before_the_window(self):
        for sequence, context in enumerate(self.contexts):
            earliest = min((position for own, position, *_ in self.tokens if own == sequence), default=0)
            freed = max(earliest + 1 - self.layer.window, 0) // PAGE_TOKENS * PAGE_TOKENS
            self.pool[self.slots(sequence, min(freed, context))] = torch.nan

    def by_definition(self, query, keys, values, sinks):
        layer, out = self.layer, torch.zeros(*query.shape[:2], values.shape[2], device=query.device)
        for token, (_, position, paged_slots, own, tail) in enumerate(self.tokens):
            at = [*range(len(paged_slots)), *range(position + 1 - len(own), position + 1)]
            first = position + 1 - layer.window if layer.window else 0
            seen = [slot for slot, place in zip(paged_slots + own, at, strict=True) if place >= first] + tail
            key, value = (each[seen].repeat_interleave(layer.heads // layer.kv_heads, 1) for each in (keys, values))
            weights = (torch.einsum("hd,nhd->nh", query[token], key) * (layer.scale or layer.dim**-0.5)).exp()
            weights /= weights.sum(0) + (0 if sinks is None else sinks.exp())
            out[token] = torch.einsum("nh,nhd->hd", weights, value)
        return out

    def check(self, padding=0, **view):
        target, layer = self.target, self.layer
        if layer.window:
            self.free_pages_before_the_window()
        pool = self.pool[:, :1].contiguous() if layer.latent_dim else self.pool
        keys, values = pool[:, 0].float(), pool[:, -1, :, : layer.latent_dim].float()
        scales = None
        if layer.fp8:
            pool, scales = (pool * 50).to(FP8), torch.tensor([0.02, 0.03], device=target.device)
            keys = pool[:, 0].float() * 0.02
            values = keys[..., : layer.latent_dim] if layer.latent_dim else pool[:, 1].float() * 0.03
        sinks = 2 * target.random(layer.heads).float() if layer.sinks else None
        options = AttentionOptions(layer.scale, layer.window, sinks, layer.latent_dim, scales)
        positions = target.ints([position for _, position, *_ in self.tokens] + [0] * padding)
        view = AttentionMetadata(*self.paging, positions, **view)
        query = target.random(len(positions), layer.heads + 4, layer.dim)[:, : layer.heads]

        expected = self.by_definition(query.float(), keys, values, sinks)
        assert expected.isfinite().all()
        torch.testing.assert_close(REFERENCE.attend(query.float(), pool, view, options), expected, atol=2e-5, rtol=2e-5)
        if layer.fp8:  # a GPU without FP8 reads NaN's code as a number, so make the unused slots show as large ones
            pool = pool.float().nan_to_num(448).to(FP8)
        target.assert_close(target.ops.attend(query, pool, view, options), expected)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("contexts", "width"), [([333], 1), ([1, 105, 0, 17, 170], 4), ([0, 3, 0, 400, 0, 0, 0, 0, 9], 2)]
)
def test_decode_and_verify(target, layer, contexts, width):
    step = Step(target, layer, contexts)
    for sequence, context in enumerate(contexts):
        for offset in range(width):
            step.add(sequence, max(context - width, 0) + offset)
    step.check()


@pytest.mark.parametrize(
    ("layer", "contexts", "width"),
    [
        *(pytest.param(*each.values, [5, 200, 33], 1, id=each.id, marks=each.marks) for each in LAYERS),
        pytest.param(Layer(2, 1, window=20), [120, 0], 17, id="a block of drafts", marks=pytest.mark.full),
    ],
)
def test_tails_of_any_length(target, layer, contexts, width):
    step = Step(target, layer, contexts)
    tails = step.scratch_slots(len(contexts) * width, max(width, 3))
    for token, tail in enumerate(tails):
        length = token % len(tail) + 1
        tail[length:] = -1
        step.add(token // width, contexts[token // width] + length - 1, tail=tail[:length].tolist())
    step.check(tail=target.ints(tails))


@pytest.mark.parametrize("layer", LAYERS)
def test_ragged_prefill(target, layer):
    chunks = [(230, 37), (0, 1), (64, 40), (15, 2), (0, 0)]
    step = Step(target, layer, [start + count for start, count in chunks])
    for sequence, (start, count) in enumerate(chunks):
        for position in range(start, start + count):
            step.add(sequence, position)
    step.check(padding=5, starts=target.ints([0, *accumulate(count for _, count in chunks)]))


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("contexts", "width", "strides", "depths"), [([300], 4, [3], [9]), ([70, 0, 128], 6, [6, 1, 5], [1, 0, 3])]
)
def test_beams(target, layer, contexts, width, strides, depths):
    step = Step(target, layer, contexts)
    ancestors = torch.zeros(len(contexts) + 1, 40, dtype=torch.int32)  # slot 0 is NaN
    for sequence, (context, stride, depth) in enumerate(zip(contexts, strides, depths, strict=True)):
        lineage = step.scratch_slots(depth, stride)
        ancestors[sequence + 1, : depth * stride] = lineage.flatten()
        for beam in range(width):
            step.add(sequence, context + depth - 1, lineage[:, beam].tolist() if beam < stride else ())
    step.check(branches=Branches(*map(target.ints, (ancestors, range(1, len(contexts) + 1), strides, depths))))


@pytest.mark.parametrize("target", [each for each in TARGETS if each.values[0][1] != torch.float32], indirect=True)
def test_an_fp8_cache_keeps_the_small_terms_of_100_000_tokens(target):
    """One key takes half of the softmax, and all others the rest. A sum of few bits would stop growing early."""
    context = 100_000
    step = Step(target, Layer(2, 1, 16), [context])
    slots = step.slots(0, context)
    pool = torch.zeros_like(step.pool)
    pool[slots[0], 0, 0, 0], pool[slots[1:], 1] = 1, 1
    query = torch.zeros(1, 2, 16, dtype=target.dtype, device=target.device)
    query[..., 0] = 11.5
    others = (context - 1) / (context - 1 + torch.tensor(11.5).exp())
    options = AttentionOptions(scale=1.0, cache_scales=torch.ones(2, device=target.device))
    # One program of a prefill adds up the whole context. The interpreter is too slow to try a round as well.
    for starts in (target.ints([0, 1]), None)[: 1 if target.device == "cpu" else 2]:
        view = AttentionMetadata(*step.paging, target.ints([context - 1]), starts=starts)
        mixed = target.ops.attend(query, pool.to(FP8), view, options)
        torch.testing.assert_close(mixed.float().cpu(), others.expand(1, 2, 16), atol=0, rtol=0.01)
