// A tile's sums for `hopper.cu`, if both operands have 16 bits.

struct Scales {
    const float* unused;

    INLINE float of_row(int) const { return 1; }
};

INLINE void sum_tile(const Share& share, Ring<STAGES>& ring, const Scales&, const Tile&, const int (&)[2],
                     float (&sums)[COLUMNS / 2]) {
    const int group = warp_index() / 4;
    int before = 0;
    for (int step = share.first; step < share.last; ++step, ring.advance()) {
        const u32 stage = stage_at(ring.stage);
        const u64 x = operand(stage + group * 64 * DEPTH * 2, 1024), weight = operand(stage + X_BYTES, 1024);
        wait_for_stage(ring);
        pin(sums);
        begin_products();
        UNROLL for (int k = 0; k < DEPTH / 16; ++k) multiply(sums, x + 2 * k, weight + 2 * k, k || step > share.first);
        end_products();
        wait_for_products<1>();
        if (step > share.first) release(share, before);
        before = ring.stage;
    }
    wait_for_products<0>();
    pin(sums);
    release(share, before);
}
