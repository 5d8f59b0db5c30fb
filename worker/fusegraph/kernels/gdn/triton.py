"""The Triton kernel of the delta rule in a decode step. One program holds a head's whole S, and alone touches it."""

import triton
import triton.language as tl
from torch import Tensor

from fusegraph.kernels import tuning
from fusegraph.kernels.attention.reference import AttentionMetadata
from fusegraph.kernels.gdn.common_triton import (
    beta_and_log_decay,
    block,
    fold,
    head_shape,
    heads_of,
    inverse_length,
    load_matrix,
    round_folds,
    standing,
    state_entry,
)
from fusegraph.kernels.gdn.prefill_triton import delta_chunks
from fusegraph.kernels.gdn.reference import Gates, GdnState
from fusegraph.kernels.pdl import chained, release, wait
from fusegraph.kernels.tuning.delta import USUAL_ROUND_TILE


@triton.jit(do_not_specialize=["share"])
def _delta_round(
    qkv: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    a_logs: tl.tensor,
    dt_biases: tl.tensor,
    matrices: tl.tensor,
    folded: tl.tensor,
    keys: tl.tensor,
    deltas: tl.tensor,
    decays: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    contexts: tl.tensor,
    positions: tl.tensor,
    share: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release(CHAINED)
    head, sequence = tl.program_id(0), tl.program_id(1)
    key_dims, value_dims = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)
    in_key, in_value = key_dims < KEY_DIM, value_dims < VALUE_DIM
    first = sequence.to(tl.int64) * share
    results = out + (first * HEADS + head) * VALUE_DIM + value_dims
    if tl.load(contexts + sequence) > 0:
        state = tl.load(state_entry(table, rows, sequence)).to(tl.int64) * STATE_STRIDE
        own_keys, own_deltas, own_decays = keys + state, deltas + state, decays + state
        position = tl.load(positions + first)
        cells = matrices + state + (head * KEY_DIM + key_dims[:, None]) * VALUE_DIM + value_dims[None, :]
        inside = in_key[:, None] & in_value[None, :]
        kept = standing(position, tl.load(folded + state + head), WIDTH)
        matrix = load_matrix(cells, inside, position)
        matrix = fold(
            matrix,
            own_keys,
            own_deltas,
            own_decays,
            head,
            kept,
            key_dims,
            value_dims,
            HEADS,
            KEY_DIM,
            VALUE_DIM,
            STAGES,
        )
        a_log, dt_bias = tl.load(a_logs + head), tl.load(dt_biases + head)
        wait(CHAINED)
        tl.debug_barrier()  # every thread has read the count and the pending updates before any overwrites them
        if round_folds(position, kept, share, WIDTH):
            tl.store(cells, matrix, mask=inside)
            tl.store(folded + state + head, position)
            kept = 0

        key_channels = head // (HEADS // KEY_HEADS) * KEY_DIM + key_dims
        value_channels = 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + value_dims
        for index in tl.range(0, share, num_stages=1):
            source = qkv + (first + index) * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
            query = tl.load(source + key_channels, mask=in_key, other=0.0).to(tl.float32)
            key = tl.load(source + KEY_HEADS * KEY_DIM + key_channels, mask=in_key, other=0.0).to(tl.float32)
            value = tl.load(source + value_channels, mask=in_value, other=0.0).to(tl.float32)
            gate = (first + index) * GATE_STRIDE + head
            beta, log_decay = beta_and_log_decay(tl.load(b + gate), tl.load(a + gate), a_log, dt_bias)
            decay = tl.exp(log_decay)
            key *= inverse_length(key, 0)
            delta = beta * (value - decay * tl.sum(matrix * key[:, None], axis=0))
            matrix = matrix * decay + key[:, None] * delta[None, :]
            result = tl.sum(matrix * query[:, None], axis=0) * (inverse_length(query, 0) * KEY_DIM**-0.5)
            tl.store(results + index * (HEADS * VALUE_DIM), result, mask=in_value)
            at = head + (kept + index) * HEADS
            tl.store(own_keys + at * KEY_DIM + key_dims, key, mask=in_key)
            tl.store(own_deltas + at * VALUE_DIM + value_dims, delta, mask=in_value)
            tl.store(own_decays + at, decay)
    else:
        wait(CHAINED)
        for index in tl.range(0, share, num_stages=1):
            tl.store(results + index * (HEADS * VALUE_DIM), tl.zeros([BLOCK_V], tl.float32), mask=in_value)


def delta_rule(qkv: Tensor, gates: Gates, memory: GdnState, view: AttentionMetadata) -> Tensor:
    if view.starts is not None:
        return delta_chunks(qkv, gates, memory, view)
    _, heads, _, value_dim = memory.matrix.shape
    sequences, out = len(view.rows), qkv.new_empty(len(qkv), heads, value_dim)
    tile = tuning.of_device(qkv.device).delta_round.get(heads_of(qkv, memory.matrix), USUAL_ROUND_TILE)
    _delta_round[heads, sequences](
        qkv,
        *gates,
        *memory,
        out,
        view.page_table,
        view.rows,
        view.context,
        view.positions,
        share=len(qkv) // sequences,
        GATE_STRIDE=gates.b.stride(0),
        WIDTH=memory.keys.shape[1],
        **head_shape(qkv, memory.matrix),
        BLOCK_V=block(value_dim),
        STAGES=tile.stages,
        **chained(qkv.device),
        num_warps=tile.warps,
        maxnreg=tile.registers,
    )
    return out
