// out = x @ weight.T; with GATED silu(gate) * up, and with ROTATED all of `rope.cuh`. One warp copies, as in
// `pipeline.cuh`, and a warpgroup multiplies for each 64 rows, as in `sums.cuh` or `quant/fp8_sums.cuh`.

struct Result {
    u16* out;
    const u16* bias;
    const Scales& scales;
    int rows, outputs;

    INLINE u16* row(int index) const { return out + i64(index) * outputs; }

    INLINE float biased(float sum, int output, int half) const {
        if (output < outputs) sum *= scales.of_row(half * outputs + output);
        return BIASED && output < outputs ? sum + widen(__ldg(bias + half * outputs + output)) : sum;
    }

    INLINE static float finish(float sum, float up) { return GATED ? gated_silu(sum, up) : sum; }
};

INLINE void add_bias(const Result& result, int2 corner, float (&sums)[COLUMNS / 2]) {
    UNROLL for (int i = 0; i < COLUMNS / 2; ++i) {
        const int output = corner.x + i / 4 * 8 % OUTPUTS + threadIdx.x % 4 * 2 + i % 2;
        sums[i] = result.biased(sums[i], output, i / (OUTPUTS / 2));
    }
}

// `target(half)` is where the tile's part of one of this thread's two rows goes.
template <typename Target>
INLINE void store(const Result& result, int2 corner, const float (&sums)[COLUMNS / 2], Target target) {
    const auto value = [&](int i) { return result.finish(sums[i], sums[i + GATED * OUTPUTS / 2]); };
    UNROLL for (int first = 0; first < OUTPUTS / 32 * 32; first += 32) {
        UNROLL for (int half = 0; half < 2; ++half) {
            u32 pairs[4];
            UNROLL for (int j = 0; j < 4; ++j) {
                const int i = first / 2 + 4 * j + 2 * half;
                pairs[j] = pack(value(i), value(i + 1));
            }
            const uint4 eight = gather_quad(pairs);
            const int column = first + threadIdx.x % 4 * 8;
            if (own_row() < ROWS && corner.y + own_row() + 8 * half < result.rows && corner.x + column < result.outputs)
                *reinterpret_cast<uint4*>(target(half) + column) = eight;
        }
    }
}

// Queries go to the result, and keys and values to the pool.
template <int COUNT>
INLINE void project_heads(const Share& share, const Result& result, const Rope& rope, float (&sums)[COUNT]) {
    if constexpr (ROTATED) {
        Ring<STAGES> ring;
        const int keys = result.outputs - 256 * rope.kv_heads, values = keys + 128 * rope.kv_heads;
        wait_for_last_kernel();
        Tokens next(rope, share.corner(share.first_tile()).y + own_row(), result.rows);
        for (int tile = share.first_tile(); tile < share.tiles(); tile = share.after(tile)) {
            const int2 corner = share.corner(tile);
            const Tokens tokens = next;
            float angles[COUNT];  // the product hides one token's latency; there are no registers for both
            if (corner.x < values) load_angles(rope, tokens, 0, angles);
            if (share.after(tile) < share.tiles())
                next = Tokens(rope, share.corner(share.after(tile)).y + own_row(), result.rows);
            sum_tile(share, ring, result.scales, corner, sums);
            add_bias(result, corner, sums);
            if (corner.x < values) {
                load_angles(rope, tokens, 1, angles);
                if (rope.key_norm) normalize(sums, corner.x < keys ? rope.query_norm : rope.key_norm, rope.eps);
                rotate(sums, angles);
            }
            store(result, corner, sums, [&](int half) {
                u16* const cached = rope.pool + i64(tokens.slot[half]) * 256 * rope.kv_heads + corner.x - keys;
                return corner.x < keys ? result.row(corner.y + own_row() + 8 * half) + corner.x : cached;
            });
        }
    }
}

// Each split adds up OWNED of the tile's groups of 8 outputs. It is sent [split][gate, up][group][thread] of float4.
constexpr int OWNED = OUTPUTS / 8 / SPLITS, HOLDERS = 2 * ROWS;

INLINE int part(int split, int half, int group) {
    return PARTS + (((split * (1 + GATED) + half) * OWNED + group) * HOLDERS + threadIdx.x) * 16;
}

INLINE void send_parts(const Share& share, float (&sums)[COLUMNS / 2]) {
    UNROLL for (int j = 0; j < COLUMNS / 8; ++j) {
        const int half = j / (OUTPUTS / 8), group = j % (OUTPUTS / 8);
        const int rank = share.sharer * SPLITS + group / OWNED;
        send(shared_start() + part(share.split, half, group % OWNED), parts_full(), rank, sums + 4 * j);
    }
}

INLINE void store_parts(const Share& share, const Result& result, int2 corner) {
    const int row = corner.y + own_row();
    wait(parts_full(), 0);
    UNROLL for (int group = 0; group < OWNED; ++group) {
        const int output = corner.x + (share.split * OWNED + group) * 8 + threadIdx.x % 4 * 2;
        float sums[1 + GATED][4] = {};
        UNROLL for (int half = 0; half <= GATED; ++half) {
            UNROLL for (int split = 0; split < SPLITS; ++split) {
                const float4 sent = *reinterpret_cast<const float4*>(shared + part(split, half, group));
                sums[half][0] += sent.x, sums[half][1] += sent.y, sums[half][2] += sent.z, sums[half][3] += sent.w;
            }
            UNROLL for (int i = 0; i < 4; ++i) sums[half][i] = result.biased(sums[half][i], output + i % 2, half);
        }
        UNROLL for (int i = 0; i < 4; i += 2) {
            const u32 pair = pack(result.finish(sums[0][i], sums[GATED][i]),
                                  result.finish(sums[0][i + 1], sums[GATED][i + 1]));
            if (row + 4 * i < result.rows && output < result.outputs)
                *reinterpret_cast<u32*>(result.row(row + 4 * i) + output) = pair;
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
hopper_product(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, u16* out, const u16* bias,
               int rows, int outputs, int inputs, const __grid_constant__ Rope rope,
               const __grid_constant__ Scales scales) {
    release_next_kernel();
    if (threadIdx.x == 0) {
        UNROLL for (int stage = 0; stage < STAGES; ++stage) {
            init_barrier(full(stage), 1);
            init_barrier(empty(stage), WARPS * SHARERS);
        }
        init_barrier(parts_full(), 1);
        arrive_expecting(parts_full(), BARRIERS - PARTS);
        publish_barriers();
    }
    __syncthreads();
    if (CLUSTER > 1) meet_cluster();

    const Share share(rows, outputs, inputs);
    const Result result{out, bias, scales, rows, outputs};
    float sums[COLUMNS / 2];
    // A whole warpgroup for the copies is there only to hand its registers to the others.
    constexpr bool LENDS = THREADS == 32 * WARPS + 128;
    if (warp_index() >= WARPS) {
        if (LENDS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x == 32 * WARPS) produce(share, x, weight, outputs);
        __syncwarp();
    } else if (ROTATED) {
        project_heads(share, result, rope, sums);
    } else {
        if (LENDS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        Ring<STAGES> ring;
        for (int tile = share.first_tile(); tile < share.tiles(); tile = share.after(tile)) {
            const int2 corner = share.corner(tile);
            sum_tile(share, ring, scales, corner, sums);
            if (SPLITS == 1) {
                add_bias(result, corner, sums);
                store(result, corner, sums, [&](int half) { return result.row(corner.y + own_row() + 8 * half) + corner.x; });
            } else if (threadIdx.x < HOLDERS) {
                send_parts(share, sums);
            }
        }
    }
    if (SPLITS > 1 && threadIdx.x < HOLDERS) store_parts(share, result, share.corner(share.first_tile()));
    if (CLUSTER > 1) meet_cluster();  // no block may end while another can still write to it
}
