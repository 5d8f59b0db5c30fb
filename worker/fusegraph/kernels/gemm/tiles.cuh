// How a GEMM is cut into tiles, and which of them a block takes.
//
// A tile is HEIGHT tokens by OUTPUTS outputs, and a stage DEPTH 16-bit inputs deep. A cluster has SHARERS * SPLITS
// blocks. Sharers take adjacent tokens. Splits take a part of the inputs each, and add up in the order of their ranks.
// Without splits a block goes on to further tiles.
//
// With EXPERTS the weight is a stack of matrices, and the tokens are the sorted pairs of `moe/pairs_triton.py`.

constexpr int CLUSTER = SHARERS * SPLITS;
constexpr int TABLE = SHARED_BYTES - (EXPERTS ? 8 * (EXPERTS + 1) : 0);

static_assert(SHARERS <= 2 && (!EXPERTS || CLUSTER == 1));

struct Operands {
    const u16 *x, *bias;
    u16* out;
    const int *order, *counts;
    int tokens, outputs, inputs, out_stride, settled;

    INLINE u16* result(int row) const { return out + i64(row) * out_stride; }
};

struct Tile {
    int output, token, end, expert;

    // Where its expert's matrix begins among all rows of the weight.
    INLINE int matrix(const Operands& given) const { return expert * (1 + GATED) * given.outputs; }

    // The row of the result for one of its tokens, or -1 past its end.
    INLINE int row(const Operands& given, int offset) const {
        if (token + offset >= end) return -1;
        return EXPERTS && given.counts ? __ldcg(given.order + token + offset) : token + offset;
    }
};

// For each expert, and for one more: the tiles of HEIGHT pairs and the pairs that come before its own.
INLINE int2* before_expert() { return reinterpret_cast<int2*>(shared + TABLE); }

// One warp fills that table.
INLINE void add_up_experts(const int* counts) {
    constexpr int OF_LANE = EXPERTS / 32 + 1;
    const int lane = threadIdx.x % 32;
    int own[OF_LANE];
    int2 mine = {};
    UNROLL for (int i = 0; i < OF_LANE; ++i) {
        own[i] = lane * OF_LANE + i < EXPERTS ? __ldcg(counts + lane * OF_LANE + i) : 0;
        mine.x += divide_up(own[i], HEIGHT), mine.y += own[i];
    }
    int2 total = mine;
    UNROLL for (int apart = 1; apart < 32; apart *= 2) {
        const int tiles = __shfl_up_sync(WARP, total.x, apart), pairs = __shfl_up_sync(WARP, total.y, apart);
        if (lane >= apart) total.x += tiles, total.y += pairs;
    }
    total.x -= mine.x, total.y -= mine.y;
    UNROLL for (int i = 0; i < OF_LANE; ++i) {
        if (lane * OF_LANE + i <= EXPERTS) before_expert()[lane * OF_LANE + i] = total;
        total.x += divide_up(own[i], HEIGHT), total.y += own[i];
    }
}

// This block's tiles and inputs.
struct Share {
    const Operands& given;
    int sharer, split, down, across, first, last;

    INLINE Share(const Operands& given) : given(given) {
        sharer = blockIdx.x % CLUSTER / SPLITS, split = blockIdx.x % SPLITS;
        down = divide_up(given.tokens, HEIGHT * SHARERS);
        if (EXPERTS) down = given.counts ? before_expert()[EXPERTS].x : given.tokens;
        across = divide_up(given.outputs, OUTPUTS);
        const int steps = divide_up(given.inputs, DEPTH);
        first = steps * split / SPLITS, last = steps * (split + 1) / SPLITS;
    }

    INLINE int tiles() const { return down * across; }

    INLINE static int first_tile() { return blockIdx.x / CLUSTER; }

    INLINE static int after(int index) { return index + gridDim.x / CLUSTER; }

    // With EXPERTS, a whole warp must ask.
    INLINE Tile tile(int index) const {
        return EXPERTS ? of_expert(index / across, index % across * OUTPUTS) : in_band(index);
    }

    // A band is BAND tiles high, and is swept from left to right while its tokens are in the cache.
    INLINE Tile in_band(int index) const {
        const int top = index / (BAND * across) * BAND, inside = index - top * across;
        const int height = BAND > 1 ? min(BAND, down - top) : 1;
        const int token = ((top + inside % height) * SHARERS + sharer) * HEIGHT;
        return {inside / height * OUTPUTS, token, min(token + HEIGHT, given.tokens), 0};
    }

    INLINE Tile of_expert(int above, int output) const {
        if (!given.counts) return {output, above, above + 1, __ldcg(given.order + above)};
        int passed = 0;
        UNROLL for (int i = 0; i < EXPERTS; i += 32)
            passed += before_expert()[min(i + threadIdx.x % 32 + 1, EXPERTS)].x <= above;
        const int expert = __reduce_add_sync(WARP, passed);
        const int token = before_expert()[expert].y + (above - before_expert()[expert].x) * HEIGHT;
        return {output, token, min(token + HEIGHT, before_expert()[expert + 1].y), expert};
    }
};
