"""What the attention kernels share: a running softmax over pages. Scores are kept in base 2.

`L` is a `Layout`. An FP8 cache is widened to float16 and multiplied as that, into float32 sums. The FP8 tensor cores
would add with fewer bits, and lose the small terms of a long context.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from fusegraph.core.step_plan import PAGE_TOKENS
from fusegraph.kernels import fp8_triton

PAGE = tl.constexpr(PAGE_TOKENS)
NOTHING = tl.constexpr(-1e30)  # the peak score before any key; finite, so that differences of it are not NaN
NEVER = tl.constexpr(2**30)  # later than any position
LOG2_E = tl.constexpr(math.log2(math.e))


class QueryTile(NamedTuple):
    """A tile's queries, a row for each. A latent key is no power of two wide, so it and its query come in two parts."""

    main: tl.tensor  # as wide as a value
    rest: tl.tensor  # unused unless the cache is latent


class Softmax(NamedTuple):
    """The running softmax of each of a tile's rows."""

    total: tl.tensor  # of the weighted values
    peak: tl.tensor  # the score that has the weight 1
    mass: tl.tensor  # the sum of the weights


@triton.jit
def load_query(
    queries: tl.tensor, pool: tl.tensor, token: tl.tensor, head: tl.tensor, real: tl.tensor, L: tl.constexpr
) -> QueryTile:
    """It reads past the L1 cache, which may be stale in a kernel that has not waited for the last."""
    source = queries + (token * L.query_stride + head * (L.dim + L.rest))[:, None]
    dims = tl.arange(0, L.block_dim)[None, :]
    query = tl.load(source + dims, mask=real[:, None] & (dims < L.dim), other=0.0, cache_modifier=".cg")
    rest = query
    if L.rest > 0:
        more = tl.arange(0, L.block_rest)[None, :]
        rest = tl.load(source + L.dim + more, mask=real[:, None] & (more < L.rest), other=0.0, cache_modifier=".cg")
    if pool.dtype.element_ty == tl.uint8 and query.dtype == tl.bfloat16:
        query, rest = query.to(tl.float16), rest.to(tl.float16)
    return QueryTile(query, rest)


@triton.jit
def _load_cached(source: tl.tensor, inside: tl.tensor, like: tl.tensor) -> tl.tensor:
    stored = tl.load(source, mask=inside, other=0)
    if stored.dtype == tl.uint8:
        stored = fp8_triton.decode(stored).to(like.dtype)
    return stored


@triton.jit
def score_scale(cache_scales: tl.tensor, L: tl.constexpr) -> tl.tensor:
    scale = L.scale
    if cache_scales is not None:
        scale *= tl.load(cache_scales)
    return scale


@triton.jit
def true_values(values: tl.tensor, cache_scales: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Stored values, or a mix of them, times their scale."""
    if cache_scales is not None:
        values *= tl.load(cache_scales + (0 if L.rest > 0 else 1))
    return values


@triton.jit
def start_softmax(sinks: tl.tensor, head: tl.tensor, counted: tl.tensor, L: tl.constexpr) -> Softmax:
    """A softmax over no keys. Where several programs share a row, its sink must be `counted` by only one."""
    COLUMNS: tl.constexpr = L.block_dim  # Triton 3.6 takes no plain number in a shape
    total = tl.zeros([head.shape[0], COLUMNS], tl.float32)
    peak = tl.full(head.shape, NOTHING, tl.float32)
    mass = tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        peak = tl.where(counted, tl.load(sinks + head) * LOG2_E, peak)
        mass = tl.where(counted, 1.0, mass)
    return Softmax(total, peak, mass)


@triton.jit
def store_softmax(
    softmax: Softmax,
    parts: tl.tensor,
    part_scores: tl.tensor,
    part: tl.tensor,
    real: tl.tensor,
    cache_scales: tl.tensor,
    L: tl.constexpr,
) -> None:
    """Write each row's mix of values and, if it is yet to be merged, the logarithm of its weight."""
    total, peak, mass = softmax
    mass = tl.maximum(mass, 1e-30)
    dims = tl.arange(0, L.block_dim)[None, :]
    mixed = true_values(total / mass[:, None], cache_scales, L)
    tl.store(parts + part[:, None] * L.dim + dims, mixed, mask=real[:, None] & (dims < L.dim))
    if part_scores is not None:
        tl.store(part_scores + part, peak + tl.log2(mass), mask=real)


@triton.jit
def first_page_seen(position: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """The start of the earliest page that a token at `position` sees. Earlier ones may be another sequence's."""
    first = 0
    if L.window > 0:
        first = tl.maximum(position + 1 - L.window, 0) // PAGE * PAGE
    return first


@triton.jit
def own_split(
    first: tl.tensor, context: tl.tensor, split: tl.tensor, splits: tl.tensor, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One split's share of the positions from `first` to `context`."""
    share = tl.cdiv(tl.maximum(context - first, 0), splits * BLOCK_N) * BLOCK_N
    begin = first + split * share
    return begin, tl.minimum(begin + share, context)


@triton.jit
def gather(
    query: QueryTile, keys: tl.tensor, slot: tl.tensor, present: tl.tensor, L: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's unscaled score for a slot of its own, and that slot's stored value."""
    source = keys + slot.to(tl.int64)[:, None] * L.slot
    dims = tl.arange(0, L.block_dim)[None, :]
    inside = present[:, None] & (dims < L.dim)
    key = _load_cached(source + dims, inside, query.main).to(tl.float32)
    if L.rest > 0:
        more = tl.arange(0, L.block_rest)[None, :]
        rest = _load_cached(source + L.dim + more, present[:, None] & (more < L.rest), query.main).to(tl.float32)
        value, score = key, tl.sum(query.rest.to(tl.float32) * rest, axis=1)
    else:
        value, score = _load_cached(source + L.kv_heads * L.dim + dims, inside, query.main).to(tl.float32), 0.0
    return score + tl.sum(query.main.to(tl.float32) * key, axis=1), value


@triton.jit
def _pages(pages: tl.tensor, first: tl.tensor, end: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    """The page of each position in the block that begins at `first`."""
    index = tl.arange(0, BLOCK_N) // PAGE
    return tl.load(pages + first // PAGE + index, mask=index * PAGE < end - first, other=0)


@triton.jit
def _add_values(total: tl.tensor, weight: tl.tensor, value: tl.tensor) -> tl.tensor:
    """A low tile takes FP8 values as int16 pairs, since shared memory transposes fast only 16 bits at a time. `total`
    then has the even dimensions first."""
    if value.dtype == tl.int16:
        weight = weight.to(tl.float16)
        even, odd = total.reshape(total.shape[0], 2, value.shape[1]).permute(0, 2, 1).split()
        even = tl.dot(weight, fp8_triton.decode_byte(value, 0), even)
        odd = tl.dot(weight, fp8_triton.decode_byte(value, 1), odd)
        total = tl.join(even, odd).permute(0, 2, 1).reshape(total.shape)
    else:
        total = tl.dot(weight.to(value.dtype), value, total, input_precision="ieee")
    return total


@triton.jit
def _regrouped(softmax: Softmax, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Softmax:
    """With each total's dimensions taken as a matrix of that shape, and transposed."""
    total, peak, mass = softmax
    return Softmax(total.reshape(total.shape[0], ROWS, COLUMNS).permute(0, 2, 1).reshape(total.shape), peak, mass)


@triton.jit
def _fold(softmax: Softmax, score: tl.tensor, scale: tl.tensor, value: tl.tensor) -> Softmax:
    total, peak, mass = softmax
    new_peak = tl.maximum(peak, tl.max(score, axis=1) * scale)
    weight = tl.exp2(score * scale - new_peak[:, None])
    fade = tl.exp2(peak - new_peak)  # of all earlier weights
    mass = mass * fade + tl.sum(weight, axis=1)
    return Softmax(_add_values(total * fade[:, None], weight, value), new_peak, mass)


@triton.jit
def scan(
    softmax: Softmax,
    query: QueryTile,
    positions: tl.tensor,
    keys: tl.tensor,
    pages: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    L: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,
) -> Softmax:
    """Fold positions `begin`, which starts a page, to `end` into a running softmax. Unless MASKED, they are whole
    blocks that all rows see.

    Each turn reads the pages of the next. Were they read in their own turn, Triton would spend half of the pipeline's
    stages on them, and keep that many fewer blocks in flight.
    """
    dims, more, offsets = tl.arange(0, L.block_dim)[None, :], tl.arange(0, L.block_rest)[None, :], tl.arange(0, BLOCK_N)
    in_page = keys + (offsets % PAGE)[:, None] * L.slot
    page_keys = in_page + dims
    page_others = in_page + L.dim + more if L.rest > 0 else page_keys + L.kv_heads * L.dim  # the rest, or the values
    WIDENED: tl.constexpr = keys.dtype.element_ty == tl.uint8 and query.main.dtype == tl.float16
    PAIRED: tl.constexpr = WIDENED and L.rest == 0 and L.dim >= 32 and positions.shape[0] <= 32  # see `_add_values`
    if PAIRED:
        twos = tl.arange(0, L.block_dim // 2)[None, :]
        values = (keys + L.kv_heads * L.dim).to(tl.pointer_type(tl.int16), bitcast=True)
        page_others = values + (offsets % PAGE)[:, None] * (L.slot // 2) + twos
        softmax = _regrouped(softmax, L.block_dim // 2, 2)
    page = _pages(pages, begin, end, BLOCK_N)
    for first in range(begin, end, BLOCK_N):
        at = first + offsets
        in_key, in_other = dims < L.dim, more < L.rest if L.rest > 0 else dims < L.dim
        if PAIRED:
            in_other = twos < L.dim // 2
        if MASKED:
            in_key, in_other = in_key & (at < end)[:, None], in_other & (at < end)[:, None]
        page_start = page.to(tl.int64)[:, None] * (PAGE * L.slot)
        key = _load_cached(page_keys + page_start, in_key, query.main)
        if PAIRED:
            page_start = page.to(tl.int64)[:, None] * (PAGE * L.slot // 2)
        other = _load_cached(page_others + page_start, in_other, query.main)
        page = _pages(pages, first + BLOCK_N, end, BLOCK_N)
        score = tl.dot(query.main, tl.trans(key), input_precision="ieee")
        if L.rest > 0:
            score = tl.dot(query.rest, tl.trans(other), score, input_precision="ieee")
        if MASKED:
            seen = at[None, :] <= tl.minimum(positions, end - 1)[:, None]
            if L.window > 0:
                seen &= at[None, :] > positions[:, None] - L.window
            score = tl.where(seen, score, float("-inf"))
        softmax = _fold(softmax, score, scale, key if L.rest > 0 else other)
    if PAIRED:
        softmax = _regrouped(softmax, 2, L.block_dim // 2)
    return softmax


@triton.jit
def scan_masking_edges(
    softmax: Softmax,
    query: QueryTile,
    positions: tl.tensor,
    keys: tl.tensor,
    pages: tl.tensor,
    begin: tl.tensor,
    shared_end: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    L: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> Softmax:
    """`scan`, with no mask for the blocks that all rows see. No row comes before the position `shared_end - 1`."""
    if L.window > 0:
        hidden = tl.maximum(tl.max(positions) + 1 - L.window - begin, 0)  # from the last row
        shared = tl.minimum(begin + tl.cdiv(hidden, BLOCK_N) * BLOCK_N, end)
        softmax = scan(softmax, query, positions, keys, pages, begin, shared, scale, L, BLOCK_N, MASKED=True)
        begin = shared
    whole = begin + tl.maximum(shared_end - begin, 0) // BLOCK_N * BLOCK_N
    softmax = scan(softmax, query, positions, keys, pages, begin, whole, scale, L, BLOCK_N, MASKED=False)
    result: Softmax = scan(softmax, query, positions, keys, pages, whole, end, scale, L, BLOCK_N, MASKED=True)
    return result
