"""Deriving a batch from the rows, on the device."""

import torch
from torch import Tensor

from fusegraph.batch import Batch
from fusegraph.decoding.shapes import Prefill
from fusegraph.kernels.attention import KvView
from fusegraph.kernels.ops import Ops
from fusegraph.kernels.rounds import Cursor, slots_of
from fusegraph.rows import Rows


def counting(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def chunk_batch(rows: Rows, shape: Prefill) -> tuple[Batch, Tensor]:
    """The step's chunks end to end, and then padding; and each token's row."""
    ids, firsts = rows.chunk_rows[: shape.rows], rows.chunk_positions[: shape.rows]
    starts = rows.chunk_starts[: shape.rows + 1]
    token = counting(shape.tokens, ids)
    chunk = torch.searchsorted(starts[1:-1], token, right=True)
    real = token < starts[-1]
    token_rows = ids[chunk] * real
    positions = (firsts[chunk] + token - starts[chunk]) * real
    view = KvView(rows.page_table, ids, firsts + starts.diff(), positions, starts=starts)
    return Batch(rows.tokens[token_rows, positions], slots_of(rows.table, token_rows, positions), view), token_rows


def window_batch(rows: Rows, ops: Ops, cursor: Cursor, width: int) -> Batch:
    """`width` tokens of each row, from the cursor on."""
    window = ops.read_window(rows.table, cursor, width)
    return Batch(window.token_ids, window.slots, KvView(rows.page_table, cursor.ids, window.context, window.positions))
