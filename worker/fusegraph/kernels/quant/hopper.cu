// out = x @ weight.T for a quantized weight and 16-bit activations; with GATED silu(gate) * up.
//
// The weights are the left operand, which the tensor cores take from registers. One warp copies codes, scales and
// activations into a ring of stages, and starts on the weights before the last kernel has ended. A warpgroup decodes
// and multiplies each 64 rows. A thread has a row in each half of the tile, so if GATED a gate and its `up`.
//
// A tile is ROWS rows of the weights by TOKENS tokens, and a stage INPUTS deep. The SPLITS blocks of a cluster take a
// part of the inputs each, and add up in the order of their ranks. Without splits a block goes on to further tiles.

constexpr int WARPS = ROWS / 16, HALF = ROWS / 2, OUTPUTS = GATED ? HALF : ROWS, SUMS = TOKENS / 2;
constexpr int ROW_BYTES = INPUTS * BITS / 8, CHUNKS = ROW_BYTES / 16, PRODUCTS = INPUTS / 16;
constexpr int SLAB_BYTES = TOKENS * 128, X_BYTES = INPUTS / 64 * SLAB_BYTES;  // a slab is 64 inputs of each token
constexpr int STAGE_BYTES = X_BYTES + ROWS * ROW_BYTES;

// A stage's scales and zero points lie apart from it, as [half][group][row]. In FP8 they are a float for each 8 rows.
constexpr int GROUPS = INPUTS > GROUP ? INPUTS / GROUP : 1, SCALE_BYTES = INT4 ? 2 : 1;
constexpr int HALF_SCALES = (GROUPS * HALF * SCALE_BYTES + 127) / 128 * 128;
constexpr int HALF_ZEROS = ZEROS ? (GROUPS * HALF + 127) / 128 * 128 : 0;
constexpr int SCALES = STAGES * STAGE_BYTES, STAGE_SCALES = FP8 ? 128 : 2 * (HALF_SCALES + HALF_ZEROS);
constexpr int COPIED_BYTES = STAGE_BYTES + (FP8 ? 0 : GROUPS * ROWS * (SCALE_BYTES + ZEROS));

// Each 8 tokens are added up by one split, in turns. It is sent [split][its turn][thread] of float4.
constexpr int TURNS = (TOKENS / 8 + SPLITS - 1) / SPLITS, TURN_BYTES = 32 * WARPS * 16;
constexpr int PARTS = SCALES + STAGES * STAGE_SCALES, BARRIERS = PARTS + (SPLITS > 1 ? SPLITS * TURNS * TURN_BYTES : 0);

static_assert(BARRIERS + 16 * STAGES + 8 <= SHARED_BYTES && ROW_BYTES <= 128 && WARPS <= 16 && STAGES >= 2);
static_assert(!BLOCK_SCALED || (FP8 && INPUTS <= GROUP));

struct Arguments {
    u16* out;
    const u16* bias;
    const float *block_scales, *row_scales;
    int tokens, outputs, inputs, blocks, block_rows;

    // The row of the weights at which a half of the tile for that output begins.
    INLINE int first_row(int output, int half) const { return output + half * (GATED ? outputs : HALF); }
};

INLINE u32 full(int stage) { return shared_start() + BARRIERS + 8 * stage; }

INLINE u32 empty(int stage) { return full(STAGES + stage); }

INLINE u32 parts_full() { return full(2 * STAGES); }

// This block's tiles and inputs.
struct Share {
    int split, strips, tiles, first, last;

    INLINE Share(const Arguments& given) {
        split = blockIdx.x % SPLITS, strips = divide_up(given.outputs, OUTPUTS);
        tiles = strips * divide_up(given.tokens, TOKENS);
        const int steps = divide_up(given.inputs, INPUTS);
        first = steps * split / SPLITS, last = steps * (split + 1) / SPLITS;
    }

    INLINE static int first_tile() { return blockIdx.x / SPLITS; }

    INLINE static int after(int tile) { return tile + gridDim.x / SPLITS; }

    // A tile's first output and first token.
    INLINE int2 corner(int tile) const { return {tile % strips * OUTPUTS, tile / strips * TOKENS}; }
};

struct Maps {
    const TensorMap &x, &codes, &scales, &zeros;
};

INLINE void copy_weights(const Arguments& given, const Maps& maps, int stage, int step, int output) {
    const int lane = threadIdx.x % 32, group = step * INPUTS / GROUP;
    const u32 codes = shared_start() + stage * STAGE_BYTES + X_BYTES;
    const u32 scales = shared_start() + SCALES + stage * STAGE_SCALES;
    if (lane == 0) {
        arrive_expecting(full(stage), COPIED_BYTES);
        UNROLL for (int half = 0; half < 2; ++half) {
            const int row = given.first_row(output, half);
            copy(codes + half * HALF * ROW_BYTES, maps.codes, step * ROW_BYTES / 4, row, full(stage));
            if (!FP8) copy(scales + half * HALF_SCALES, maps.scales, row, group, full(stage));
            if (ZEROS) copy(scales + 2 * HALF_SCALES + half * HALF_ZEROS, maps.zeros, row, group, full(stage));
        }
    }
    if (BLOCK_SCALED) {  // too few bytes for the copy engine
        const int block = min((given.first_row(output, lane % 2) + lane / 2 * 8) / given.block_rows, given.blocks - 1);
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%2];"
                     ::"r"(scales + 4 * lane), "l"(given.block_scales + group * given.blocks + block), "r"(full(stage))
                     : "memory");
    }
}

INLINE void produce(const Arguments& given, const Maps& maps, const Share& share) {
    int early = min(STAGES, share.last - share.first);
    const int first_output = share.corner(share.first_tile()).x;
    for (int stage = 0; stage < early; ++stage) copy_weights(given, maps, stage, share.first + stage, first_output);
    asm volatile("prefetch.tensormap [%0];" ::"l"(&maps.x) : "memory");
    wait_for_last_kernel();

    Ring<STAGES> ring;
    for (int tile = share.first_tile(); tile < share.tiles; tile = share.after(tile)) {
        const int2 corner = share.corner(tile);
        for (int step = share.first; step < share.last; ++step, ring.advance()) {
            if (early > 0) {
                --early;
            } else {
                wait(empty(ring.stage), ring.phase ^ 1);
                copy_weights(given, maps, ring.stage, step, corner.x);
            }
            if (threadIdx.x % 32 == 0) {
                const u32 slabs = shared_start() + ring.stage * STAGE_BYTES;
                UNROLL for (int slab = 0; slab < INPUTS / 64; ++slab)
                    copy(slabs + slab * SLAB_BYTES, maps.x, step * INPUTS + 64 * slab, corner.y, full(ring.stage));
            }
            __syncwarp();
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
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
    const auto release = [](int stage) {
        if (threadIdx.x % 32 == 0) arrive(empty(stage));
    };
    float part[SUMS];  // of one group, which has yet to be scaled
    float(&target)[SUMS] = BLOCK_SCALED ? part : sums;
    UNROLL for (int i = 0; i < SUMS * BLOCK_SCALED; ++i) sums[i] = 0;
    int before = 0;
    for (int step = share.first; step < share.last; ++step, ring.advance()) {
        const u32 stage = shared_start() + ring.stage * STAGE_BYTES;
        const u64 x = operand(stage, 1024);
        u32 words[CHUNKS][2], weights[2][4 * AT_ONCE];
        wait(full(ring.stage), ring.phase);
        load_words(stage + X_BYTES, words);
        UNROLL for (int turn = 0; turn < 2; ++turn) {
            UNROLL for (int i = 0; i < 4 * AT_ONCE; ++i) {
                const int k = turn * AT_ONCE + i / 4, half = i % 2, place = k % OF_CHUNK * 2 + i / 2 % 2;
                weights[turn][i] = decode(words[k / OF_CHUNK][half], place, load_group(ring.stage, half, 16 * k / GROUP));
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
                if (turn == 0 && step > share.first) release(before);
            }
        }
        before = ring.stage;
        if (BLOCK_SCALED) {
            const float2 of = reinterpret_cast<const float2*>(shared + SCALES + ring.stage * STAGE_SCALES)[threadIdx.x / 32];
            wait_for_products<0>();
            pin(part);
            UNROLL for (int i = 0; i < SUMS; ++i) sums[i] += part[i] * (i / 2 % 2 ? of.y : of.x);
            __syncwarp();
            release(ring.stage);
        }
    }
    if (!BLOCK_SCALED) {
        wait_for_products<0>();
        pin(sums);
        release(before);
    }
}

// Turns a tile's sums into its results.
struct Epilogue {
    const Arguments& given;
    int2 corner;
    float scale[2], bias[2];

    INLINE Epilogue(const Arguments& given, int2 corner) : given(given), corner(corner) {
        UNROLL for (int half = 0; half < 2; ++half) {
            const int row = min(given.first_row(corner.x, half) + own_row(), (1 + GATED) * given.outputs - 1);
            scale[half] = ROW_SCALED ? __ldg(given.row_scales + row) : 1;
            bias[half] = BIASED ? widen(__ldg(given.bias + row)) : 0;
        }
    }

    // `sums` are this thread's four among the tile's tokens from `8 * eight` on.
    INLINE void store(int eight, const float* sums) const {
        const auto value = [&](int i) { return sums[i] * scale[i / 2] + bias[i / 2]; };
        const auto result = [&](int i) { return GATED ? gated_silu(value(i), value(i + 2)) : value(i); };
        UNROLL for (int half = 0; half < OUTPUTS / HALF; ++half) {
            u32 pair = pack(result(2 * half), result(2 * half + 1));  // two tokens, and afterwards two outputs
            asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
            const int token = corner.y + 8 * eight + threadIdx.x % 32 / 4;
            const int output = corner.x + half * HALF + threadIdx.x / 32 * 8 + threadIdx.x % 4 * 2;
            if (token < given.tokens && output < given.outputs)
                *reinterpret_cast<u32*>(given.out + i64(token) * given.outputs + output) = pair;
        }
    }
};

INLINE int turns_of(int split) { return divide_up(TOKENS / 8 - split, SPLITS); }

INLINE void join_splits(const Share& share, const Epilogue& epilogue, const float (&sums)[SUMS]) {
    const auto part = [](int split, int turn) { return PARTS + (split * TURNS + turn) * TURN_BYTES + threadIdx.x * 16; };
    UNROLL for (int eight = 0; eight < TOKENS / 8; ++eight)
        send(shared_start() + part(share.split, eight / SPLITS), parts_full(), eight % SPLITS, sums + 4 * eight);
    wait(parts_full(), 0);  // so no block ends while another can still write to it
    for (int turn = 0; turn < turns_of(share.split); ++turn) {
        float total[4] = {};
        UNROLL for (int split = 0; split < SPLITS; ++split) {
            const float4 sent = *reinterpret_cast<const float4*>(shared + part(split, turn));
            total[0] += sent.x, total[1] += sent.y, total[2] += sent.z, total[3] += sent.w;
        }
        epilogue.store(turn * SPLITS + share.split, total);
    }
}

INLINE void consume(const Arguments& given, const Share& share) {
    Ring<STAGES> ring;
    for (int tile = share.first_tile(); tile < share.tiles; tile = share.after(tile)) {
        const Epilogue epilogue(given, share.corner(tile));
        float sums[SUMS];
        sum_tile(share, ring, sums);
        if (SPLITS > 1) {
            join_splits(share, epilogue, sums);
        } else {
            UNROLL for (int eight = 0; eight < TOKENS / 8; ++eight) epilogue.store(eight, sums + 4 * eight);
        }
    }
}

// A whole warpgroup for the copies is there only to hand its registers to the others. That needs a bound on the blocks.
constexpr bool LENDS = THREADS == 32 * WARPS + 128;

extern "C" __global__ void __launch_bounds__(THREADS, LENDS)
hopper_weight_only_gemm(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap codes,
                        const __grid_constant__ TensorMap scales, const __grid_constant__ TensorMap zeros,
                        const __grid_constant__ Arguments given) {
    release_next_kernel();
    const Share share(given);
    if (threadIdx.x == 0) {
        UNROLL for (int stage = 0; stage < STAGES; ++stage) {
            init_barrier(full(stage), BLOCK_SCALED ? 33 : 1);
            init_barrier(empty(stage), WARPS);
        }
        init_barrier(parts_full(), 1);
        if (SPLITS > 1) arrive_expecting(parts_full(), SPLITS * turns_of(share.split) * TURN_BYTES);
        publish_barriers();
    }
    __syncthreads();
    if (SPLITS > 1) meet_cluster();

    if (warp_index() >= WARPS) {
        if (LENDS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (warp_index() == WARPS) produce(given, {x, codes, scales, zeros}, share);
    } else {
        if (LENDS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        consume(given, share);
    }
}
