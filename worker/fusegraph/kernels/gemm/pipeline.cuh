// How the operands of a GEMM reach shared memory: a ring of stages, which COPIERS threads fill and WARPS warps multiply.
//
// A stage holds slabs of 64 inputs of each token, and then WEIGHT_BYTES. The copy engine brings both, except for an
// expert's tokens, which lie apart. The first weights are asked for before the last kernel has ended.

constexpr int SLAB_BYTES = HEIGHT * 128, X_BYTES = DEPTH / 64 * SLAB_BYTES, STAGE_BYTES = X_BYTES + WEIGHT_BYTES;
constexpr int BARRIERS = TABLE - 16 * STAGES - 8;
constexpr bool LENDS = THREADS == 3 * 128 && WARPS == 8;  // the third warpgroup hands its registers to the others
constexpr int KEPT_REGISTERS = EXPERTS ? 56 : 40;

INLINE u32 stage_at(int stage) { return shared_start() + stage * STAGE_BYTES; }

INLINE u32 full(int stage) { return shared_start() + BARRIERS + 8 * stage; }

INLINE u32 empty(int stage) { return full(STAGES + stage); }

INLINE u32 parts_full() { return full(2 * STAGES); }

INLINE u32 copier() { return threadIdx.x - 32 * WARPS; }

// What all threads do first. The splits will send this block so many bytes.
INLINE void begin(const Operands& given, int part_bytes) {
    if (!EXPERTS) release_next_kernel();
    if (threadIdx.x == 0) {
        UNROLL for (int stage = 0; stage < STAGES; ++stage) {
            init_barrier(full(stage), COPIERS > 1 ? 1 + COPIERS : 1);
            init_barrier(empty(stage), WARPS * SHARERS);
        }
        init_barrier(parts_full(), 1);
        if (SPLITS > 1) arrive_expecting(parts_full(), part_bytes);
        publish_barriers();
    }
    if (EXPERTS) {
        if (!given.settled) wait_for_last_kernel();
        release_next_kernel();
        if (given.counts && warp_index() == 1) add_up_experts(given.counts);
    }
    __syncthreads();
    if (CLUSTER > 1) meet_cluster();
}

// The copies of an expert's tokens. Eight threads take a row. Rows past the tile's end keep what they held.
struct Gather {
    static constexpr int AT_ONCE = EXPERTS ? COPIERS / 8 : HEIGHT, TURNS = HEIGHT / AT_ONCE;
    int starts[TURNS];  // in `x`, in 16 bytes

    INLINE Gather(const Operands& given, const Tile& tile) {
        UNROLL for (int turn = 0; turn < TURNS; ++turn) {
            const int row = tile.row(given, turn * AT_ONCE + copier() / 8);
            starts[turn] = row < 0 ? -1 : row / PAIRS_PER_ROW * (given.inputs / 8);
        }
    }

    INLINE void copy(const Operands& given, u32 slab, int column) const {
        const int chunk = copier() % 8, first = copier() / 8;
        const bool inside = column + 8 * chunk < given.inputs;
        const uint4* from = reinterpret_cast<const uint4*>(given.x) + (inside ? column / 8 + chunk : 0);
        UNROLL for (int turn = 0; turn < TURNS; ++turn) {
            const u32 to = slab + 128 * first + 16 * (chunk ^ (turn * AT_ONCE % 8 + first) & 7) + 128 * turn * AT_ONCE;
            asm volatile("{ .reg .pred p; setp.ge.s32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }"
                         ::"r"(to), "l"(from + starts[turn]), "r"(16 * inside), "r"(starts[turn])
                         : "memory");
        }
    }
};

// `copy_weights(stage, step, tile)` is called by all copiers, and has the copy engine bring ENGINE_BYTES.
template <int ENGINE_BYTES, typename CopyWeights>
INLINE void fill_stages(const Share& share, const TensorMap& x, CopyWeights copy_weights) {
    const auto ask_for_weights = [&](int stage, int step, const Tile& tile) {
        if (copier() == 0) arrive_expecting(full(stage), ENGINE_BYTES + (EXPERTS ? 0 : X_BYTES));
        copy_weights(stage, step, tile);
    };
    int early = !EXPERTS || share.first_tile() < share.tiles() ? min(STAGES, share.last - share.first) : 0;
    if (early) {
        const Tile tile = share.tile(share.first_tile());
        for (int stage = 0; stage < early; ++stage) ask_for_weights(stage, share.first + stage, tile);
    }
    if (!EXPERTS) asm volatile("prefetch.tensormap [%0];" ::"l"(&x) : "memory");
    wait_for_last_kernel();

    Ring<STAGES> ring;
    for (int index = share.first_tile(); index < share.tiles(); index = share.after(index)) {
        const Tile tile = share.tile(index);
        const Gather gather(share.given, tile);
        for (int step = share.first; step < share.last; ++step, ring.advance()) {
            if (early > 0) {
                --early;
            } else {
                wait(empty(ring.stage), ring.phase ^ 1);
                ask_for_weights(ring.stage, step, tile);
            }
            UNROLL for (int slab = 0; slab < DEPTH / 64; ++slab) {
                const u32 to = stage_at(ring.stage) + slab * SLAB_BYTES;
                if (EXPERTS) gather.copy(share.given, to, step * DEPTH + 64 * slab);
                if (!EXPERTS && copier() == 0) copy(to, x, step * DEPTH + 64 * slab, tile.token, full(ring.stage));
            }
            if (COPIERS > 1) {
                asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full(ring.stage)) : "memory");
                __syncwarp();
            }
        }
    }
    if (COPIERS > 1) asm volatile("cp.async.wait_all;" ::: "memory");
    // The other sharer's last releases must find this block still there, and a barrier of the cluster does not await them.
    for (int stage = 0; SHARERS > 1 && stage < STAGES; ++stage, ring.advance()) wait(empty(ring.stage), ring.phase ^ 1);
}

// Gives each warp its part: the copies, or `consume()`.
template <int ENGINE_BYTES, typename CopyWeights, typename Consume>
INLINE void run(const Share& share, const TensorMap& x, CopyWeights copy_weights, Consume consume) {
    if (warp_index() >= WARPS) {
        if (LENDS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(KEPT_REGISTERS));
        if (copier() < COPIERS) fill_stages<ENGINE_BYTES>(share, x, copy_weights);
        __syncwarp();
    } else {
        if (LENDS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(252 - KEPT_REGISTERS / 2));
        consume();
    }
}

INLINE void wait_for_stage(const Ring<STAGES>& ring) {
    wait(full(ring.stage), ring.phase);
    if (EXPERTS) publish_shared();  // threads have written the tokens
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
