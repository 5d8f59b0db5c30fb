"""Causal attention over a paged context and a private tail."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fusegraph.core.step_plan import PAGE_TOKENS


class Branches(NamedTuple):
    """A sequence's tokens are beams. Beam `b`, if below the stride, also sees the slots at `d * stride + b` of its
    search row, for each `d` below the depth."""

    ancestors: Tensor  # [search rows, places]
    search_rows: Tensor  # [sequences]
    strides: Tensor  # [sequences]
    depths: Tensor  # [sequences]


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """Which keys each token sees. All tensors are int32 and contiguous.

    A token sees its sequence's first `context` paged positions, up to its own, and then all of its `tail` slots.
    One that sees nothing, as padding does, gets zeros.
    """

    page_table: Tensor  # [rows, pages]
    rows: Tensor  # [sequences]: the row of the page table
    context: Tensor  # [sequences]
    positions: Tensor  # [tokens]
    starts: Tensor | None = None  # [sequences + 1]: each one's first token, then padding's. None: equal shares
    tail: Tensor | None = None  # [tokens, slots], negative for none; only with equal shares
    branches: Branches | None = None  # in place of `tail`; every token then comes after the context


class AttentionOptions(NamedTuple):
    """How a layer's attention differs from the plain kind."""

    scale: float | None = None  # of the scores. None: one over the root of the queries' size
    # A token sees only the last so many positions, its own included, and its whole tail. Pages that lie wholly before
    # the windows of a sequence's tokens are never read.
    window: int | None = None
    sinks: Tensor | None = None  # [heads] in float32: one more score in each softmax, unscaled and with no value
    latent_dim: int | None = None  # the pool is `[slots, 1, 1, head_dim]`, and a value is the first so many of its key
    cache_scales: Tensor | None = None  # [2] in float32: the pool is FP8, with these scales for keys and for values

    def scale_for(self, query: Tensor) -> float:
        return self.scale or query.shape[2] ** -0.5

    def first_seen(self, position: int) -> int:
        """The earliest position that a token at `position` sees."""
        return max(position + 1 - self.window, 0) if self.window else 0


PLAIN = AttentionOptions()


def attend(query: Tensor, pool: Tensor, view: AttentionMetadata, options: AttentionOptions = PLAIN) -> Tensor:
    """query: `[tokens, heads, head_dim]`; pool: `[slots, 2, kv_heads, head_dim]`.

    The result is contiguous, and has a value for each token and head.
    """
    out = torch.zeros_like(query, memory_format=torch.contiguous_format)
    tokens = len(query)
    starts = range(0, tokens + 1, tokens // len(view.rows)) if view.starts is None else view.starts.tolist()
    for index, context in enumerate(view.context.tolist()):
        own = slice(starts[index], starts[index + 1])
        if own.stop == own.start or (context == 0 and view.tail is None):
            continue
        pages = view.page_table[view.rows[index]]
        if view.branches is not None:
            out[own] = _attend_beams(query[own], pool, pages, context, view.branches, index, options)
            continue
        positions = view.positions[own, None]
        at, slots = _paged(pages, options.first_seen(int(positions.min())), context)
        visible = at <= positions
        if options.window:
            visible &= at > positions - options.window
        if view.tail is not None:
            tail = view.tail[own]
            owner, place = (tail >= 0).nonzero(as_tuple=True)
            slots = torch.cat([slots, tail[owner, place]])
            visible = torch.cat([visible, owner == torch.arange(len(tail), device=query.device)[:, None]], dim=1)
        if len(slots):
            out[own] = _attend_masked(query[own], _read(pool, slots, options, query.dtype), visible, options)
    return out[..., : options.latent_dim].contiguous()


def attend_mixed(
    query: Tensor, pool: Tensor, prompts: AttentionMetadata, round: AttentionMetadata, options: AttentionOptions = PLAIN
) -> Tensor:
    """`attend` for a prefill and a round at once. The round has the last tokens, which are padding to the prompts.

    Only its sequences with no context may lie over the prompts' tokens.
    """
    out, own = attend(query, pool, prompts, options), slice(-len(round.positions), None)
    real = (round.context > 0).repeat_interleave(len(round.positions) // len(round.rows))
    out[own][real] = attend(query[own], pool, round, options)[real]
    return out


def _paged(pages: Tensor, first: int, end: int) -> tuple[Tensor, Tensor]:
    """The positions from `first` to `end`, and their slots."""
    at = torch.arange(min(first, end), end, device=pages.device)
    return at, pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS


def _read(pool: Tensor, slots: Tensor, options: AttentionOptions, dtype: torch.dtype) -> Tensor:
    """`[*slots.shape, 2, kv_heads, head_dim]`. A latent pool gives its whole keys as the values too."""
    stored = pool.index_select(0, slots.flatten())
    if options.cache_scales is not None:
        stored = stored.float() * options.cache_scales[: pool.shape[1], None, None]
    return stored.to(dtype).view(*slots.shape, *pool.shape[1:]).expand(*slots.shape, 2, -1, -1)


def _attend_masked(query: Tensor, cached: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    if options.sinks is not None:  # a sink is a key and a value of zeros, whose score comes from the mask
        cached = torch.cat([cached, torch.zeros_like(cached[:1])])
        sinks = options.sinks[:, None, None].expand(-1, len(query), 1)
        mask = torch.cat([mask.float().log().expand(len(sinks), -1, -1), sinks], dim=2).to(query.dtype)[None]
    key, value = cached.permute(1, 2, 0, 3)[:, None]
    return functional.scaled_dot_product_attention(
        query[None].transpose(1, 2), key, value, attn_mask=mask, scale=options.scale, enable_gqa=True
    )[0].transpose(0, 1)


def _attend_beams(
    query: Tensor, pool: Tensor, pages: Tensor, context: int, branches: Branches, index: int, options: AttentionOptions
) -> Tensor:
    search_row, stride, depth = (int(each[index]) for each in branches[1:])
    beam = torch.arange(len(query), device=query.device)[:, None]
    depths = torch.arange(options.first_seen(depth - 1), depth, device=query.device)
    own = branches.ancestors[search_row, depths * stride + beam.clamp(max=stride - 1)]
    _, shared = _paged(pages, options.first_seen(context + depth - 1), context)
    key, value = _read(pool, shared, options, torch.float32).unbind(1)  # [context, kv_heads, head_dim]
    own_key, own_value = _read(pool, own, options, torch.float32).unbind(2)  # [beams, depth, kv_heads, head_dim]
    grouped = query.float().unflatten(1, (pool.shape[2], -1)) * options.scale_for(query)
    scores = [
        torch.einsum("bkgd,nkd->bkgn", grouped, key),
        torch.einsum("bkgd,bnkd->bkgn", grouped, own_key).masked_fill(beam[..., None, None] >= stride, -torch.inf),
    ]
    if options.sinks is not None:
        scores.append(options.sinks.view(pool.shape[2], -1, 1).expand(len(query), -1, -1, -1))
    joined = torch.cat(scores, dim=-1)
    softmax = joined.softmax(-1).masked_fill(joined.isneginf(), 0)  # or a beam that sees nothing would get NaN
    weights, own_weights, *_ = softmax.split([each.shape[-1] for each in scores], dim=-1)
    mixed = torch.einsum("bkgn,nkd->bkgd", weights, value)
    return (mixed + torch.einsum("bkgn,bnkd->bkgd", own_weights, own_value)).flatten(1, 2)
