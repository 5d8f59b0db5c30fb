// How the operands of `hopper.cu` reach shared memory: a ring of stages, which one thread fills.
//
// A tile is ROWS rows of x by COLUMNS rows of the weights, half of which are gates if GATED. A cluster has
// SHARERS * SPLITS blocks. Sharers take adjacent rows, and each copies half of the weights to both. Splits take a part
// of the inputs each, and add up in the order of their ranks. Without splits a block goes on to further tiles.

constexpr int DEPTH = 64;  // of a stage, in 16-bit elements
constexpr int WARPS = ROWS > 64 ? 8 : 4, CLUSTER = SHARERS * SPLITS;
constexpr int OUTPUTS = GATED ? COLUMNS / 2 : COLUMNS;
constexpr int X_BYTES = ROWS * DEPTH * 2, HALF_BYTES = COLUMNS * DEPTH, STAGE_BYTES = X_BYTES + 2 * HALF_BYTES;
constexpr int PARTS = STAGES * STAGE_BYTES, BARRIERS = PARTS + (SPLITS > 1 ? ROWS * COLUMNS * 4 : 0);
constexpr int BAND = 16 / SHARERS;  // tiles down a band, which is swept from left to right while its x is in the cache

// With fewer than 64 rows the tensor cores read on into the weights, for results that nobody stores.
static_assert(STAGE_BYTES >= 64 * DEPTH * 2 && BARRIERS + 16 * STAGES + 8 <= SHARED_BYTES);
static_assert(OUTPUTS % (SPLITS > 1 ? 8 * SPLITS : 32) == 0 && SHARERS <= 2);
static_assert(!ROTATED || (COLUMNS == 128 && SPLITS == 1 && !GATED));

INLINE u32 full(int stage) { return shared_start() + BARRIERS + 8 * stage; }

INLINE u32 empty(int stage) { return full(STAGES + stage); }

INLINE u32 parts_full() { return full(2 * STAGES); }

// This block's tiles and inputs.
struct Share {
    int sharer, split, down, across, first, last;

    INLINE Share(int rows, int outputs, int inputs) {
        sharer = blockIdx.x % CLUSTER / SPLITS, split = blockIdx.x % SPLITS;
        down = divide_up(rows, ROWS * SHARERS), across = divide_up(outputs, OUTPUTS);
        const int steps = divide_up(inputs, DEPTH);
        first = steps * split / SPLITS, last = steps * (split + 1) / SPLITS;
    }

    INLINE int tiles() const { return down * across; }

    INLINE static int first_tile() { return blockIdx.x / CLUSTER; }

    INLINE static int after(int tile) { return tile + gridDim.x / CLUSTER; }

    // A tile's first output and first row.
    INLINE int2 corner(int tile) const {
        const int top = tile / (BAND * across) * BAND, height = min(BAND, down - top), inside = tile - top * across;
        return {inside / height * OUTPUTS, ((top + inside % height) * SHARERS + sharer) * ROWS};
    }
};

INLINE void copy_to_all(u32 to, const TensorMap& map, int step, int row, u32 barrier, u16 ranks) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(to), "l"(&map), "r"(step * DEPTH), "r"(row), "r"(barrier), "h"(ranks)
                 : "memory");
}

INLINE void produce(const Share& share, const TensorMap& x, const TensorMap& weight, int outputs) {
    const auto copy_weights = [&](int stage, int step, int output) {
        const u32 to = shared_start() + stage * STAGE_BYTES + X_BYTES;
        const int apart = GATED ? outputs : COLUMNS / 2, half = share.sharer;
        arrive_expecting(full(stage), STAGE_BYTES);
        if (SHARERS > 1) {
            const u16 ranks = (1 | 1 << SPLITS) << share.split;
            copy_to_all(to + half * HALF_BYTES, weight, step, output + half * apart, full(stage), ranks);
        } else {
            copy(to, weight, step * DEPTH, output, full(stage));
            copy(to + HALF_BYTES, weight, step * DEPTH, output + apart, full(stage));
        }
    };
    int early = min(STAGES, share.last - share.first);
    const int first_output = share.corner(share.first_tile()).x;
    for (int stage = 0; stage < early; ++stage) copy_weights(stage, share.first + stage, first_output);
    asm volatile("prefetch.tensormap [%0];" ::"l"(&x) : "memory");
    wait_for_last_kernel();

    Ring<STAGES> ring;
    for (int tile = share.first_tile(); tile < share.tiles(); tile = share.after(tile)) {
        const int2 corner = share.corner(tile);
        for (int step = share.first; step < share.last; ++step, ring.advance()) {
            if (early > 0) {
                --early;
            } else {
                wait(empty(ring.stage), ring.phase ^ 1);
                copy_weights(ring.stage, step, corner.x);
            }
            copy(shared_start() + ring.stage * STAGE_BYTES, x, step * DEPTH, corner.y, full(ring.stage));
        }
    }
}

// Each warp that multiplies says when it is done with a stage.
INLINE void release(const Share& share, int stage) {
    const int lane = threadIdx.x % 32;
    if (SHARERS > 1) {
        if (lane < SHARERS) arrive_in_block(empty(stage), lane * SPLITS + share.split);
    } else if (lane == 0) {
        arrive(empty(stage));
    }
}

// The first of a thread's two rows in a tile. The other is 8 further down.
INLINE int own_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }
