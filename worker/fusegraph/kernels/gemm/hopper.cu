// out = x @ weight.T; with GATED `activated(gate, up)`, and with ROTATED all of `rope.cuh`. A warpgroup multiplies for
// each 64 tokens, as in `sums.cuh` or `quant/fp8_sums.cuh`. A tile has COLUMNS rows of the weights, half of which are
// gates if GATED. Each of two sharers copies half of them to both.

constexpr int PARTS = STAGES * STAGE_BYTES, PART_BYTES = SPLITS > 1 ? HEIGHT * COLUMNS * 4 : 0;

// With fewer than 64 tokens the tensor cores read on into the weights, for results that nobody stores.
static_assert(STAGE_BYTES >= 64 * DEPTH * 2 && PARTS + PART_BYTES <= BARRIERS);
static_assert(OUTPUTS % (SPLITS > 1 ? 8 * SPLITS : 32) == 0 && DEPTH == 64);
static_assert(!ROTATED || (COLUMNS == 128 && SPLITS == 1 && !GATED && !EXPERTS));

INLINE void copy_to_all(u32 to, const TensorMap& map, int step, int row, u32 barrier, u16 ranks) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(to), "l"(&map), "r"(step * DEPTH), "r"(row), "r"(barrier), "h"(ranks)
                 : "memory");
}

INLINE void copy_weights(const Share& share, const TensorMap& weight, int stage, int step, const Tile& tile) {
    if (copier() > 0) return;
    const u32 to = stage_at(stage) + X_BYTES;
    const int row = tile.matrix(share.given) + tile.output, apart = GATED ? share.given.outputs : COLUMNS / 2;
    if (SHARERS > 1) {
        const u16 ranks = (1 | 1 << SPLITS) << share.split;
        copy_to_all(to + share.sharer * WEIGHT_BYTES / 2, weight, step, row + share.sharer * apart, full(stage), ranks);
    } else {
        copy(to, weight, step * DEPTH, row, full(stage));
        copy(to + WEIGHT_BYTES / 2, weight, step * DEPTH, row + apart, full(stage));
    }
}

// The first of a thread's two tokens in a tile. The other is 8 further down.
INLINE int own_token() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

// Their rows of the result.
struct Rows {
    int of[2];

    INLINE Rows(const Operands& given, const Tile& tile) {
        UNROLL for (int half = 0; half < 2; ++half) of[half] = tile.row(given, own_token() + 8 * half);
    }
};

// Turns a tile's sums into its results.
struct Epilogue {
    const Operands& given;
    const Scales& scales;
    Tile tile;
    Rows rows;

    INLINE float biased(float sum, int output, int half) const {
        const int row = tile.matrix(given) + half * given.outputs + output;
        if (output < given.outputs) sum *= scales.of_row(row);
        return BIASED && output < given.outputs ? sum + widen(__ldg(given.bias + row)) : sum;
    }

    INLINE static float finish(float sum, float up) { return GATED ? activated(sum, up) : sum; }

    INLINE void add_bias(float (&sums)[COLUMNS / 2]) const {
        UNROLL for (int i = 0; i < COLUMNS / 2; ++i) {
            const int output = tile.output + i / 4 * 8 % OUTPUTS + threadIdx.x % 4 * 2 + i % 2;
            sums[i] = biased(sums[i], output, i / (OUTPUTS / 2));
        }
    }

    INLINE u16* in_result(int half) const { return given.result(rows.of[half]) + tile.output; }

    // `target(half)` is where the tile's part of one of this thread's two rows goes.
    template <typename Target>
    INLINE void store(const float (&sums)[COLUMNS / 2], Target target) const {
        const auto value = [&](int i) { return finish(sums[i], sums[i + GATED * OUTPUTS / 2]); };
        UNROLL for (int first = 0; first < OUTPUTS / 32 * 32; first += 32) {
            UNROLL for (int half = 0; half < 2; ++half) {
                u32 pairs[4];
                UNROLL for (int j = 0; j < 4; ++j) {
                    const int i = first / 2 + 4 * j + 2 * half;
                    pairs[j] = pack(value(i), value(i + 1));
                }
                const uint4 eight = gather_quad(pairs);
                const int column = first + threadIdx.x % 4 * 8;
                if (rows.of[half] >= 0 && tile.output + column < given.outputs)
                    *reinterpret_cast<uint4*>(target(half) + column) = eight;
            }
        }
    }
};

// Queries go to the result, and keys and values to the pool.
template <int COUNT>
INLINE void project_heads(const Share& share, const Scales& scales, const Rope& rope, float (&sums)[COUNT]) {
    if constexpr (ROTATED) {
        Ring<STAGES> ring;
        const Operands& given = share.given;
        const int keys = given.outputs - 256 * rope.kv_heads, values = keys + 128 * rope.kv_heads;
        wait_for_last_kernel();
        Tokens next(rope, share.tile(share.first_tile()).token + own_token(), given.tokens);
        for (int index = share.first_tile(); index < share.tiles(); index = share.after(index)) {
            const Tile tile = share.tile(index);
            const Epilogue epilogue{given, scales, tile, {given, tile}};
            const Tokens tokens = next;
            float angles[COUNT];  // the product hides one token's latency; there are no registers for both
            if (tile.output < values) load_angles(rope, tokens, 0, angles);
            if (share.after(index) < share.tiles())
                next = Tokens(rope, share.tile(share.after(index)).token + own_token(), given.tokens);
            sum_tile(share, ring, scales, tile, epilogue.rows.of, sums);
            epilogue.add_bias(sums);
            if (tile.output < values) {
                load_angles(rope, tokens, 1, angles);
                if (rope.key_norm) normalize(sums, tile.output < keys ? rope.query_norm : rope.key_norm, rope.eps);
                rotate(sums, angles);
            }
            epilogue.store(sums, [&](int half) {
                u16* const cached = rope.pool + i64(tokens.slot[half]) * 256 * rope.kv_heads + tile.output - keys;
                return tile.output < keys ? epilogue.in_result(half) : cached;
            });
        }
    }
}

// Each split adds up OWNED of the tile's groups of 8 outputs. It is sent [split][gate, up][group][thread] of float4.
constexpr int OWNED = OUTPUTS / 8 / SPLITS, HOLDERS = 2 * HEIGHT;

INLINE int part(int split, int half, int group) {
    return PARTS + (((split * (1 + GATED) + half) * OWNED + group) * HOLDERS + threadIdx.x) * 16;
}

INLINE void join_splits(const Share& share, const Epilogue& epilogue, const float (&own)[COLUMNS / 2]) {
    UNROLL for (int j = 0; j < COLUMNS / 8; ++j) {
        const int half = j / (OUTPUTS / 8), group = j % (OUTPUTS / 8);
        const int rank = share.sharer * SPLITS + group / OWNED;
        send(shared_start() + part(share.split, half, group % OWNED), parts_full(), rank, own + 4 * j);
    }
    wait(parts_full(), 0);
    UNROLL for (int group = 0; group < OWNED; ++group) {
        const int output = epilogue.tile.output + (share.split * OWNED + group) * 8 + threadIdx.x % 4 * 2;
        float sums[1 + GATED][4] = {};
        UNROLL for (int half = 0; half <= GATED; ++half) {
            UNROLL for (int split = 0; split < SPLITS; ++split) {
                const float4 sent = *reinterpret_cast<const float4*>(shared + part(split, half, group));
                sums[half][0] += sent.x, sums[half][1] += sent.y, sums[half][2] += sent.z, sums[half][3] += sent.w;
            }
            UNROLL for (int i = 0; i < 4; ++i) sums[half][i] = epilogue.biased(sums[half][i], output + i % 2, half);
        }
        UNROLL for (int i = 0; i < 4; i += 2) {
            const u32 pair = pack(epilogue.finish(sums[0][i], sums[GATED][i]),
                                  epilogue.finish(sums[0][i + 1], sums[GATED][i + 1]));
            if (const int row = epilogue.rows.of[i / 2]; row >= 0 && output < share.given.outputs)
                *reinterpret_cast<u32*>(share.given.result(row) + output) = pair;
        }
    }
}

INLINE void project(const Share& share, const Scales& scales, float (&sums)[COLUMNS / 2]) {
    const Operands& given = share.given;
    // An expert's rows are looked up a tile ahead, since FP8 needs them at once for its scales.
    const auto rows_of = [&](int index) { return Rows(given, index < share.tiles() ? share.tile(index) : Tile{}); };
    Rows next = rows_of(share.first_tile());
    Ring<STAGES> ring;
    for (int index = share.first_tile(); index < share.tiles(); index = share.after(index)) {
        const Tile tile = share.tile(index);
        const Epilogue epilogue{given, scales, tile, EXPERTS ? next : Rows(given, tile)};
        if (EXPERTS) next = rows_of(share.after(index));
        sum_tile(share, ring, scales, tile, epilogue.rows.of, sums);
        if (SPLITS == 1) {
            epilogue.add_bias(sums);
            epilogue.store(sums, [&](int half) { return epilogue.in_result(half); });
        } else if (threadIdx.x < HOLDERS) {
            join_splits(share, epilogue, sums);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
hopper_product(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight,
               const __grid_constant__ Operands given, const __grid_constant__ Rope rope,
               const __grid_constant__ Scales scales) {
    begin(given, PART_BYTES);
    const Share share(given);
    run<WEIGHT_BYTES>(
        share, x, [&](int stage, int step, const Tile& tile) { copy_weights(share, weight, stage, step, tile); },
        [&] {
            float sums[COLUMNS / 2];
            ROTATED ? project_heads(share, scales, rope, sums) : project(share, scales, sums);
        });
    if (CLUSTER > 1) meet_cluster();  // no block may end while another can still write to it
}
