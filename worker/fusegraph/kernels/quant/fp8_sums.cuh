// A tile's sums for `gemm/hopper.cu`, if both operands are FP8. A stage then holds one group of 128 inputs. The tensor
// cores sum it apart, and it is added to the others times the scales of its token and of its block of weights. While
// one warpgroup does that, the other has the tensor cores.
//
// The tile's columns are summed in PASSES, to save registers. Each PIECE of them lies within one block.

constexpr int PASS_SUMS = COLUMNS / 2 / PASSES, PIECES = COLUMNS / PIECE;

struct Scales {
    const float *of_tokens, *of_blocks, *of_rows;  // [tokens, groups], [groups, blocks] and [rows of the weights]
    int groups, blocks, block_rows;

    INLINE float of_row(int row) const { return ROW_SCALED ? __ldg(of_rows + row) : 1; }

    INLINE float of_piece(const Operands& given, const Tile& tile, int piece, int group) const {
        const int column = piece * PIECE, row = tile.output + column / OUTPUTS * given.outputs + column % OUTPUTS;
        const int first = (tile.expert * groups + min(group, groups - 1)) * blocks;
        return __ldg(of_blocks + first + min(row / block_rows, blocks - 1));
    }
};

INLINE void sum_tile(const Share& share, Ring<STAGES>& ring, const Scales& scales, const Tile& tile, const int (&rows)[2],
                     float (&sums)[COLUMNS / 2]) {
    const int lane = threadIdx.x % 32, group = warp_index() / 4;
    float ahead[PIECES];  // each lane holds the blocks' scales for one of the next 32 steps
    const auto load_ahead = [&](int step) {
        UNROLL for (int piece = 0; piece < PIECES; ++piece)
            ahead[piece] = BLOCK_SCALED ? scales.of_piece(share.given, tile, piece, step + lane) : 1;
    };
    load_ahead(share.first);
    wait_for_last_kernel();
    int own[2];
    float next[2];
    UNROLL for (int half = 0; half < 2; ++half) {
        own[half] = max(rows[half], 0) / PAIRS_PER_ROW * scales.groups;
        next[half] = scales.of_tokens[own[half] + share.first];
    }
    UNROLL for (int i = 0; i < COLUMNS / 2; ++i) sums[i] = 0;

    for (int step = share.first; step < share.last; ++step, ring.advance()) {
        const u32 stage = stage_at(ring.stage);
        const u64 x = operand(stage + group * 64 * DEPTH * 2, 1024);
        const int place = (step - share.first) % 32;
        float part[PASS_SUMS], factors[PIECES][2];
        wait_for_stage(ring);
        UNROLL for (int pass = 0; pass < PASSES; ++pass) {
            const u64 weight = operand(stage + X_BYTES + pass * WEIGHT_BYTES / 2, 1024);
            pin(part);
            begin_products();
            UNROLL for (int k = 0; k < DEPTH / 16; ++k) multiply_fp8(part, x + 2 * k, weight + 2 * k, k);
            end_products();
            if (pass == 0) {
                UNROLL for (int piece = 0; piece < PIECES; ++piece) {
                    const float of_block = BLOCK_SCALED ? __shfl_sync(WARP, ahead[piece], place) : 1;
                    UNROLL for (int half = 0; half < 2; ++half) factors[piece][half] = of_block * next[half];
                }
                UNROLL for (int half = 0; half < 2; ++half)
                    next[half] = scales.of_tokens[own[half] + min(step + 1, share.last - 1)];
                if (place == 31 && step + 1 < share.last) load_ahead(step + 1);
            }
            wait_for_products<0>();
            pin(part);
            if (pass == PASSES - 1) release(share, ring.stage);
            UNROLL for (int i = 0; i < PASS_SUMS; ++i) {
                const int at = pass * PASS_SUMS + i;
                sums[at] += part[i] * factors[2 * at / PIECE][at / 2 % 2];
            }
        }
    }
}
