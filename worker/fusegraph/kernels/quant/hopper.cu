// out = x @ weight.T for a quantized weight and 16-bit activations; with GATED `activated(gate, up)`.
//
// The weights are the left operand, which the tensor cores take from registers. A tile has ROWS rows of them, and a
// warpgroup decodes and multiplies each 64. A thread has a row in each half of the tile, so if GATED a gate and its `up`.

constexpr int HALF = ROWS / 2, SUMS = HEIGHT / 2;
constexpr int ROW_BYTES = DEPTH * BITS / 8, CHUNKS = ROW_BYTES / 16, PRODUCTS = DEPTH / 16;

// A stage's scales and zero points lie apart from it, as [half][group][row]. In FP8 they are a float for each 8 rows.
constexpr int GROUPS = DEPTH > GROUP ? DEPTH / GROUP : 1, SCALE_BYTES = INT4 ? 2 : 1;
constexpr int HALF_SCALES = (GROUPS * HALF * SCALE_BYTES + 127) / 128 * 128;
constexpr int HALF_ZEROS = ZEROS ? (GROUPS * HALF + 127) / 128 * 128 : 0;
constexpr int SCALES = STAGES * STAGE_BYTES, STAGE_SCALES = FP8 ? 128 : 2 * (HALF_SCALES + HALF_ZEROS);
constexpr int ENGINE_BYTES = WEIGHT_BYTES + (FP8 ? 0 : GROUPS * ROWS * (SCALE_BYTES + ZEROS));

// Each 8 tokens are added up by one split, in turns. It is sent [split][its turn][thread] of float4.
constexpr int TURNS = (HEIGHT / 8 + SPLITS - 1) / SPLITS, TURN_BYTES = 32 * WARPS * 16;
constexpr int PARTS = SCALES + STAGES * STAGE_SCALES;

static_assert(PARTS + (SPLITS > 1 ? SPLITS * TURNS * TURN_BYTES : 0) <= BARRIERS);
static_assert(ROW_BYTES <= 128 && WARPS <= 16 && STAGES >= 2 && SHARERS == 1);
static_assert(!BLOCK_SCALED || (FP8 && DEPTH <= GROUP && COPIERS >= 32));

struct Weight {
    const float *block_scales, *row_scales;
    int groups, blocks, block_rows;
};

struct Maps {
    const TensorMap &codes, &scales, &zeros;
};

// The row of its matrix at which a half of a tile begins.
INLINE int first_row(const Operands& given, const Tile& tile, int half) {
    return tile.output + half * (GATED ? given.outputs : HALF);
}

INLINE void copy_weights(const Operands& given, const Weight& weight, const Maps& maps, int stage, int step,
                         const Tile& tile) {
    const int group = tile.expert * weight.groups + step * DEPTH / GROUP;
    const u32 codes = stage_at(stage) + X_BYTES, scales = shared_start() + SCALES + stage * STAGE_SCALES;
    if (copier() == 0) {
        UNROLL for (int half = 0; half < 2; ++half) {
            const int row = first_row(given, tile, half);
            copy(codes + half * HALF * ROW_BYTES, maps.codes, step * ROW_BYTES / 4, tile.matrix(given) + row, full(stage));
            if (!FP8) copy(scales + half * HALF_SCALES, maps.scales, row, group, full(stage));
            if (ZEROS) copy(scales + 2 * HALF_SCALES + half * HALF_ZEROS, maps.zeros, row, group, full(stage));
        }
    }
    if (BLOCK_SCALED && copier() < 32) {  // too few bytes for the copy engine
        const int row = first_row(given, tile, copier() % 2) + copier() / 2 * 8;
        const int block = min(row / weight.block_rows, weight.blocks - 1);
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                     ::"r"(scales + 4 * copier()), "l"(weight.block_scales + group * weight.blocks + block)
                     : "memory");
    }
}

// This thread's row within each half of a tile.
INLINE int own_row() { return threadIdx.x / 4; }

// This thread's word in each 16 bytes of its two rows.
INLINE void load_words(u32 codes, u32 (&words)[CHUNKS][2]) {
    const int lane = threadIdx.x % 32;
    const int at = (lane / 8 % 2 * HALF + threadIdx.x / 32 * 8 + lane % 8) * ROW_BYTES + lane / 16 * 16;
    const int swizzled = at ^ (at >> 3 & (ROW_BYTES - 16));
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[chunk][0]), "=r"(words[chunk][1]), "=r"(words[chunk + 1][0]), "=r"(words[chunk + 1][1])
                     : "r"(codes + (swizzled ^ 16 * chunk))
                     : "memory");
    }
}

INLINE Group load_group(int stage, int half, int group) {
    if (FP8) return {};
    const auto* scales = reinterpret_cast<const unsigned char*>(shared) + SCALES + stage * STAGE_SCALES;
    const auto *own = scales + half * HALF_SCALES, *zeros = scales + 2 * HALF_SCALES + half * HALF_ZEROS;
    const int at = group * HALF + own_row();
    return Group::of(INT4 ? reinterpret_cast<const u16*>(own)[at] : own[at], ZEROS ? zeros[at] : SYMMETRIC_ZERO);
}

// Each half of a stage is decoded while the tensor cores multiply the half before it.
INLINE void sum_tile(const Share& share, Ring<STAGES>& ring, float (&sums)[SUMS]) {
    constexpr int AT_ONCE = PRODUCTS / 2, OF_CHUNK = PRODUCTS / CHUNKS;
    float part[SUMS];  // of one group, which has yet to be scaled
    float(&target)[SUMS] = BLOCK_SCALED ? part : sums;
    UNROLL for (int i = 0; i < SUMS * BLOCK_SCALED; ++i) sums[i] = 0;
    int before = 0;
    for (int step = share.first; step < share.last; ++step, ring.advance()) {
        const u32 stage = stage_at(ring.stage);
        const u64 x = operand(stage, 1024);
        u32 words[CHUNKS][2], weights[2][4 * AT_ONCE];
        wait_for_stage(ring);
        load_words(stage + X_BYTES, words);
        UNROLL for (int turn = 0; turn < 2; ++turn) {
            UNROLL for (int i = 0; i < 4 * AT_ONCE; ++i) {
                const int k = turn * AT_ONCE + i / 4, half = i % 2, place = k % OF_CHUNK * 2 + i / 2 % 2;
                const Group group = load_group(ring.stage, half, 16 * k / GROUP);
                weights[turn][i] = decode(words[k / OF_CHUNK][half], place, group);
            }
            pin(weights[turn]);
            pin(target);
            begin_products();
            UNROLL for (int k = turn * AT_ONCE; k < (turn + 1) * AT_ONCE; ++k) {
                const u64 inputs = x + k / 4 * (SLAB_BYTES / 16) + k % 4 * 2;
                multiply<0>(target, weights[turn] + k % AT_ONCE * 4, inputs, k || (!BLOCK_SCALED && step > share.first));
            }
            end_products();
            if (!BLOCK_SCALED) {
                wait_for_products<1>();
                if (turn == 0 && step > share.first) release(share, before);
            }
        }
        before = ring.stage;
        if (BLOCK_SCALED) {
            const float2 of = reinterpret_cast<const float2*>(shared + SCALES + ring.stage * STAGE_SCALES)[threadIdx.x / 32];
            wait_for_products<0>();
            pin(part);
            UNROLL for (int i = 0; i < SUMS; ++i) sums[i] += part[i] * (i / 2 % 2 ? of.y : of.x);
            __syncwarp();
            release(share, ring.stage);
        }
    }
    if (!BLOCK_SCALED) {
        wait_for_products<0>();
        pin(sums);
        release(share, before);
    }
}

// Turns a tile's sums into its results.
struct Epilogue {
    const Operands& given;
    Tile tile;
    float scale[2], bias[2];
    int rows[(HEIGHT + 31) / 32];  // of an expert's tokens in the result: a lane holds every 32nd

    INLINE Epilogue(const Operands& given, const Weight& weight, const Tile& tile) : given(given), tile(tile) {
        UNROLL for (int half = 0; half < 2; ++half) {
            const int row = min(first_row(given, tile, half) + own_row(), (1 + GATED) * given.outputs - 1);
            scale[half] = ROW_SCALED ? __ldg(weight.row_scales + tile.matrix(given) + row) * SHRUNK_BY : SHRUNK_BY;
            bias[half] = BIASED ? widen(__ldg(given.bias + tile.matrix(given) + row)) : 0;
        }
        UNROLL for (int i = 0; EXPERTS && i < HEIGHT; i += 32) rows[i / 32] = tile.row(given, i + threadIdx.x % 32);
    }

    // `sums` are this thread's four among the tile's tokens from `8 * eight` on.
    INLINE void store(int eight, const float* sums) const {
        const auto value = [&](int i) { return sums[i] * scale[i / 2] + bias[i / 2]; };
        const auto result = [&](int i) { return GATED ? activated(value(i), value(i + 2)) : value(i); };
        const int token = 8 * eight + threadIdx.x % 32 / 4;
        const int row = EXPERTS ? __shfl_sync(WARP, rows[eight / 4], token % 32) : tile.row(given, token);
        UNROLL for (int half = 0; half < OUTPUTS / HALF; ++half) {
            u32 pair = pack(result(2 * half), result(2 * half + 1));  // two tokens, and afterwards two outputs
            asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
            const int output = tile.output + half * HALF + threadIdx.x / 32 * 8 + threadIdx.x % 4 * 2;
            if (row >= 0 && output < given.outputs) *reinterpret_cast<u32*>(given.result(row) + output) = pair;
        }
    }
};

INLINE int turns_of(int split) { return divide_up(HEIGHT / 8 - split, SPLITS); }

INLINE void join_splits(const Share& share, const Epilogue& epilogue, const float (&sums)[SUMS]) {
    const auto part = [](int split, int turn) { return PARTS + (split * TURNS + turn) * TURN_BYTES + threadIdx.x * 16; };
    UNROLL for (int eight = 0; eight < HEIGHT / 8; ++eight)
        send(shared_start() + part(share.split, eight / SPLITS), parts_full(), eight % SPLITS, sums + 4 * eight);
    wait(parts_full(), 0);
    arrive_at_cluster();
    for (int turn = 0; turn < turns_of(share.split); ++turn) {
        float total[4] = {};
        UNROLL for (int split = 0; split < SPLITS; ++split) {
            const float4 sent = *reinterpret_cast<const float4*>(shared + part(split, turn));
            total[0] += sent.x, total[1] += sent.y, total[2] += sent.z, total[3] += sent.w;
        }
        epilogue.store(turn * SPLITS + share.split, total);
    }
    wait_for_cluster();  // no block ends while what it has sent is under way
}

INLINE void consume(const Share& share, const Weight& weight) {
    Ring<STAGES> ring;
    for (int index = share.first_tile(); index < share.tiles(); index = share.after(index)) {
        const Epilogue epilogue(share.given, weight, share.tile(index));
        float sums[SUMS];
        sum_tile(share, ring, sums);
        if (SPLITS > 1) {
            join_splits(share, epilogue, sums);
        } else {
            UNROLL for (int eight = 0; eight < HEIGHT / 8; ++eight) epilogue.store(eight, sums + 4 * eight);
        }
    }
}

// To lend registers, the assembler needs a bound on the blocks.
extern "C" __global__ void __launch_bounds__(THREADS, LENDS)
hopper_weight_only_gemm(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap codes,
                        const __grid_constant__ TensorMap scales, const __grid_constant__ TensorMap zeros,
                        const __grid_constant__ Operands given, const __grid_constant__ Weight weight) {
    begin(given, SPLITS * turns_of(blockIdx.x % SPLITS) * TURN_BYTES);
    const Share share(given);
    const Maps maps{codes, scales, zeros};
    run<ENGINE_BYTES>(
        share, x, [&](int stage, int step, const Tile& tile) { copy_weights(given, weight, maps, stage, step, tile); },
        [&] { consume(share, weight); });
}
