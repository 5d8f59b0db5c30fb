"""The host's side of `attention.cu`."""

import ctypes
from functools import cache

import torch
from torch import Tensor
from triton import cdiv

from fusegraph.kernels.attention import KvView
from fusegraph.kernels.attention_parts_triton import MAX_SPLITS, merge
from fusegraph.kernels.hopper.compiler import TYPES, source_of
from fusegraph.kernels.hopper.launch import MOST_SHARED_BYTES, Kernel, address, tensor_map
from fusegraph.plan import PAGE_TOKENS

DIM, SIDE = 128, 128
_POINTERS = (
    "queries pool out part_scores page_table rows contexts positions starts ancestors lanes strides depths tickets"
)
_NUMBERS = "sequences tokens splits query_stride table_stride ancestors_stride"


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS.split()),
        *((name, ctypes.c_int) for name in _NUMBERS.split()),
    )


@cache
def kernel(beams: bool, group: int, kv_heads: int, dtype: torch.dtype) -> Kernel:
    constants = {"BEAMS": beams, "GROUP": group, "KV_HEADS": kv_heads, "PAGE": PAGE_TOKENS}
    source = source_of(["attention.cu"], dtype, SIDE, constants | {"SHARED_BYTES": MOST_SHARED_BYTES})
    return Kernel("hopper_attention", source, 384, MOST_SHARED_BYTES)


def fits(query: Tensor, pool: Tensor, view: KvView) -> bool:
    """Narrow searches would leave most of each tile empty."""
    tokens, heads, dim = query.shape
    group = heads // pool.shape[2]
    wide = view.starts is not None if view.branches is None else tokens // len(view.rows) * group >= SIDE
    aligned = query.stride(0) % 8 == 0 and all(each.data_ptr() % 16 == 0 for each in (query, pool))
    return wide and aligned and dim == DIM and group <= SIDE and query.dtype in TYPES


def attend(query: Tensor, pool: Tensor, view: KvView, out: Tensor, shape: dict[str, float]) -> None:
    (tokens, heads, _), sequences, kv_heads = query.shape, len(view.rows), pool.shape[2]
    beams, group = view.branches is not None, heads // kv_heads
    chosen = kernel(beams, group, kv_heads, query.dtype)
    blocks = chosen.resident(query.device)
    items = kv_heads * (sequences * cdiv(tokens // sequences, SIDE // group) if beams else cdiv(tokens, SIDE // group))
    splits = min(max(blocks // items, 1), MAX_SPLITS) if beams else 1
    parts = query.new_empty(tokens, heads, splits, DIM, dtype=torch.float32) if splits > 1 else out
    part_scores = query.new_empty(tokens, heads, splits, dtype=torch.float32) if splits > 1 else None
    tickets = query.new_zeros(1, dtype=torch.int32) if items > blocks and not beams else None

    tensors = query, pool, parts, part_scores, view.page_table, view.rows, view.context, view.positions, view.starts
    arguments = _Arguments(
        *map(address, (*tensors, *(view.branches or [None] * 4), tickets)),
        *(sequences, tokens, splits, query.stride(0), view.page_table.stride(0)),
        view.branches.ancestors.stride(0) if view.branches else 0,
    )
    slot = pool.stride(0)
    pages = tensor_map(pool, (64, 8, slot // 64, len(pool) // 8), (slot, 64, 8 * slot), (64, 8, 2, PAGE_TOKENS // 8))
    chosen.launch(query.device, min(blocks, items * splits) if beams else blocks, pages, arguments)
    if part_scores is not None:
        merge(query, pool, parts, part_scores, None, out, shape)
