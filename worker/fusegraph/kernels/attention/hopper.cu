// Attention for a ragged prefill or, with BEAMS, for beams. Heads have 128 dimensions.
//
// An item is 128 (token, query head) pairs of one sequence and KV head, and its keys come in blocks of 128. One
// warpgroup finds items and copies. Two compute, for 64 pairs each: they take turns at the tensor cores, and each
// weighs a block's scores while its product with the last block's values runs, as in FlashAttention-3 (arXiv
// 2407.08608). The beams' own ancestors are gathered into blocks with negative numbers, where key `j` belongs to the
// item's beam `j % TOKENS`.

constexpr int DIM = 128, SIDE = 128, STAGES = 3, TOKENS = SIDE / GROUP, SLOT = 2 * KV_HEADS * DIM;
constexpr int TILE_BYTES = SIDE * DIM * 2, PAGE_BYTES = PAGE * DIM * 2;
constexpr int EIGHT_ROWS = 2048, HALF_ROW = 1024;  // a tile is [16][2 halves][8 rows][64], so a page is one copy
constexpr float SCALE = 1.44269504f * 0.0883883476f, NOTHING = -1e30f;  // as in attention_parts_triton.py
enum { KEYS, VALUES };
enum { TURN = 1, GROUP_ONLY = 3, COPIERS = 5 };  // named barriers; the first two are one for each warpgroup

struct Item {
    int count;  // of tokens; 0 ends the kernel
    int token, kv_head, split;
    int begin, stop;  // its blocks
    int whole;  // all pairs see all keys of the blocks from 0 up to this
    int end;  // the keys that any pair sees
    int branching, depth;  // how many of its beams have ancestors, and how many each has
    int last_seen[SIDE];
};

struct Notes {
    Item items[2];
    int tickets[2];
};

constexpr int BARRIERS = (1 + 2 * STAGES) * TILE_BYTES, NOTES = BARRIERS + 8 * (2 + 4 * STAGES);
static_assert(PAGE == 16 && TOKENS > 0 && NOTES + sizeof(Notes) <= SHARED_BYTES);

INLINE Notes& notes() { return *reinterpret_cast<Notes*>(shared + NOTES); }

// Tile 0 holds the queries.
INLINE int tile_of(int kind, int stage) { return 1 + kind * STAGES + stage; }

INLINE u32 start_of(int tile) { return shared_start() + tile * TILE_BYTES; }

INLINE u32 full(int tile) { return shared_start() + BARRIERS + 16 * tile; }

INLINE u32 empty(int tile) { return full(tile) + 8; }

// Where the 16 bytes numbered `chunk` of a row are.
INLINE int swizzled(int row, int chunk) {
    return row / 8 * EIGHT_ROWS + chunk / 8 * HALF_ROW + row % 8 * 128 + (chunk ^ row) % 8 * 16;
}

struct Arguments {
    const u16 *queries, *pool;
    void* out;  // with splits, their results in float32
    float* part_scores;
    const int *page_table, *rows, *contexts, *positions, *starts, *ancestors, *search_rows, *strides, *depths;
    int* tickets;  // starts at 0 and deals out the items; without it they go round
    int sequences, tokens, splits, query_stride, table_stride, ancestors_stride;
};

// Each thread names the source of its own row, or none for zeros.
INLINE void gather(int tile, const u16* source, const u16* anywhere) {
    const int lane = threadIdx.x % 32, chunk = lane % 16;
#pragma unroll 4
    for (int first = 0; first < 32; first += 2) {
        const int row = first + lane / 16;
        const u16* from = reinterpret_cast<const u16*>(__shfl_sync(WARP, reinterpret_cast<u64>(source), row));
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     ::"r"(start_of(tile) + swizzled(threadIdx.x - lane + row, chunk)),
                     "l"(from ? from + 8 * chunk : anywhere), "r"(from ? 16 : 0)
                     : "memory");
    }
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(full(tile)) : "memory");
    __syncwarp();
    if (lane == 0) arrive(full(tile));
}

// The first two lanes of each warp name a page. Page -1 lies outside the pool, and so gives zeros.
INLINE void copy_pages(int tile, const TensorMap& pool, int page, int head) {
    const int lane = threadIdx.x % 32;
    if (lane == 0) arrive_expecting(full(tile), 2 * PAGE_BYTES);
    __syncwarp();
    if (lane < 2) {
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %2, %3, %4}], [%5];"
                     ::"r"(start_of(tile) + (threadIdx.x / 32 * 2 + lane) * PAGE_BYTES), "l"(&pool), "r"(0),
                     "r"(2 * head), "r"(2 * page), "r"(full(tile))
                     : "memory");
    }
}

struct Place {
    int sequence, token, offset, count, split;  // `offset` is the first token's number within its sequence
};

INLINE Place place_of_beams(const Arguments& given, int index) {
    const int width = given.tokens / given.sequences, tiles = divide_up(width, TOKENS);
    const int sequence = index / tiles / given.splits, offset = index % tiles * TOKENS;
    const int count = sequence < given.sequences ? min(width - offset, TOKENS) : 0;
    return {sequence, sequence * width + offset, offset, count, index / tiles % given.splits};
}

// The padding counts as one more sequence. A sequence's late tiles see the most keys, so they go first.
INLINE Place place_in_prefill(const Arguments& given, int index) {
    const int lane = threadIdx.x % 32;
    for (int base = 0; base <= given.sequences; base += 32) {
        const int sequence = base + lane;
        const int first = sequence <= given.sequences ? given.starts[sequence] : given.tokens;
        const int count = (sequence < given.sequences ? given.starts[sequence + 1] : given.tokens) - first;
        int until = divide_up(count, TOKENS);
        UNROLL for (int apart = 1; apart < 32; apart *= 2) {
            const int earlier = __shfl_up_sync(WARP, until, apart);
            until += lane >= apart ? earlier : 0;
        }
        if (const u32 later = __ballot_sync(WARP, until > index)) {
            const int own = __ffs(later) - 1, offset = (__shfl_sync(WARP, until, own) - 1 - index) * TOKENS;
            const int left = __shfl_sync(WARP, count, own) - offset;
            return {base + own, __shfl_sync(WARP, first, own) + offset, offset, min(left, TOKENS), 0};
        }
        index -= __shfl_sync(WARP, until, 31);
    }
    return {};
}

INLINE void produce(const Arguments& given, const TensorMap& pool) {
    const int thread = threadIdx.x, lane = thread % 32;
    Ring<STAGES> ring;
    for (int index = blockIdx.x, turn = 0;; turn ^= 1) {
        const Place place = (BEAMS ? place_of_beams : place_in_prefill)(given, index / KV_HEADS);
        const int sequence = place.sequence, kv_head = index % KV_HEADS;
        const bool real = place.count > 0 && sequence < given.sequences;
        const int context = real ? given.contexts[sequence] : 0;
        const int* pages = given.page_table + i64(real ? given.rows[sequence] : 0) * given.table_stride;

        int end = context, seen_by_all = context, last_seen = context - 1, branching = 0, depth = 0, stride = 0;
        const int* lineage = nullptr;
        if (BEAMS && real) {
            stride = given.strides[sequence], depth = given.depths[sequence];
            branching = min(stride - place.offset, place.count);
            lineage = given.ancestors + i64(given.search_rows[sequence]) * given.ancestors_stride + place.offset;
        } else if (real) {
            end = 0;
            UNROLL for (int token = 0; token < TOKENS; token += 32) {
                const int seen = min(given.positions[place.token + min(token + lane, place.count - 1)] + 1, context);
                end = max(end, seen), seen_by_all = min(seen_by_all, seen);
            }
            last_seen = min(given.positions[place.token + min(thread / GROUP, place.count - 1)], context - 1);
            end = __reduce_max_sync(WARP, end), seen_by_all = __reduce_min_sync(WARP, seen_by_all);
        }
        int begin = branching > 0 ? -divide_up(depth, GROUP) : 0, stop = divide_up(end, SIDE);
        if (BEAMS) {
            const int blocks = stop - begin;
            stop = begin + blocks * (place.split + 1) / given.splits;
            begin += blocks * place.split / given.splits;
        }

        // This thread's slot in a block of ancestors, or its page in a block of the context.
        const auto look_up = [&](int block) {
            if (BEAMS && block < 0) {
                const int level = (-1 - block) * GROUP + thread / TOKENS;
                const bool there = thread < TOKENS * GROUP && thread % TOKENS < branching && level < depth;
                return there ? lineage[level * stride + thread % TOKENS] : -1;
            }
            const int page = block * (SIDE / PAGE) + thread / 32 * 2 + lane;
            return lane < 2 && page * PAGE < end ? pages[page] : -1;
        };
        int found = look_up(begin);

        wait(empty(0), turn ^ 1);
        Item& item = notes().items[turn];
        item.last_seen[thread] = last_seen;
        if (thread == 0) {
            item.count = place.count, item.token = place.token, item.kv_head = kv_head, item.split = place.split;
            item.begin = begin, item.stop = stop, item.whole = seen_by_all / SIDE, item.end = end;
            item.branching = branching, item.depth = depth;
        }
        const i64 query = i64(place.token + thread / GROUP) * given.query_stride + (kv_head * GROUP + thread % GROUP) * DIM;
        gather(0, thread < place.count * GROUP ? given.queries + query : nullptr, given.queries);
        if (place.count == 0) break;

        for (int block = begin; block < stop; ++block, ring.advance()) {
            const int following = look_up(block + 1);
#pragma unroll 1
            for (int kind = KEYS; kind <= VALUES; ++kind) {
                const int tile = tile_of(kind, ring.stage), head = kind * KV_HEADS + kv_head;
                wait(empty(tile), ring.phase ^ 1);
                if (BEAMS && block < 0)
                    gather(tile, found >= 0 ? given.pool + i64(found) * SLOT + head * DIM : nullptr, given.pool);
                else
                    copy_pages(tile, pool, found, head);
            }
            found = following;
        }

        if (given.tickets) {
            if (thread == 0) notes().tickets[turn] = gridDim.x + atomicAdd(given.tickets, 1);
            meet(COPIERS, 128);
            index = notes().tickets[turn];
        } else {
            index += gridDim.x;
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// A thread's part of the running softmax of two pairs, 8 rows apart.
struct Softmax {
    float peak[2] = {NOTHING, NOTHING}, mass[2] = {}, fade[2];

    // Scores become weights. The mass is this lane's, until the quad adds it up at the end.
    INLINE void weigh(float (&scores)[64]) {
        UNROLL for (int half = 0; half < 2; ++half) {
            float most[2] = {scores[2 * half], scores[2 * half + 1]}, sums[2] = {};
            UNROLL for (int i = 2; i < 32; ++i) most[i % 2] = fmaxf(most[i % 2], scores[i / 2 * 4 + 2 * half + i % 2]);
            float top = fmaxf(most[0], most[1]);
            top = fmaxf(top, __shfl_xor_sync(WARP, top, 1));
            top = fmaxf(top, __shfl_xor_sync(WARP, top, 2));
            top = fmaxf(top * SCALE, peak[half]);
            fade[half] = power_of_2(peak[half] - top);
            peak[half] = top;
            UNROLL for (int i = 0; i < 32; ++i) {
                float& score = scores[i / 2 * 4 + 2 * half + i % 2];
                sums[i % 2] += score = power_of_2(fmaf(score, SCALE, -top));
            }
            mass[half] = fmaf(mass[half], fade[half], sums[0] + sums[1]);
        }
    }
};

INLINE int first_row() { return (threadIdx.x - 128) / 32 * 16 + threadIdx.x % 32 / 4; }

INLINE void hide_unseen(const Item& item, int block, float (&scores)[64]) {
    const int quad = 2 * (threadIdx.x % 4);
    const float unseen = __int_as_float(0xff800000);
    UNROLL for (int half = 0; half < 2; ++half) {
        const int row = first_row() + 8 * half;
        if (BEAMS && block < 0) {
            const int beam = row / GROUP, levels = beam < item.branching ? item.depth + (1 + block) * GROUP : 0;
            u32 seen = 0;  // a bit for each of this lane's 32 keys
            UNROLL for (int level = 0; level < GROUP; ++level) {
                const int key = level * TOKENS + beam;
                if (level < levels && (key & 6) == quad) seen |= 1u << (key / 8 * 2 + key % 2);
            }
            UNROLL for (int i = 0; i < 32; ++i)
                if (!(seen >> i & 1)) scores[i / 2 * 4 + 2 * half + i % 2] = unseen;
        } else {
            const int last = item.last_seen[row] - block * SIDE - quad;
            UNROLL for (int i = 0; i < 32; ++i)
                if (i / 2 * 8 + i % 2 > last) scores[i / 2 * 4 + 2 * half + i % 2] = unseen;
        }
    }
}

// A page is copied whole, and a weight of 0 would not cancel a NaN that an earlier owner left after the last value.
INLINE void clear_rest_of_page(int tile, int kept, int group) {
    UNROLL for (int half = 0; half < 2; ++half) {
        const int row = kept / PAGE * PAGE + 8 * half + threadIdx.x % 128 / 16;
        if (row >= kept) *reinterpret_cast<uint4*>(shared + tile * TILE_BYTES + swizzled(row, threadIdx.x % 16)) = {};
    }
    publish_shared();
    meet(GROUP_ONLY + group, 128);
}

INLINE void store(const Arguments& given, const Item& item, const Softmax& softmax, float (&total)[64]) {
    const int quad = threadIdx.x % 4;
    UNROLL for (int half = 0; half < 2; ++half) {
        float mass = softmax.mass[half];
        mass += __shfl_xor_sync(WARP, mass, 1);
        mass += __shfl_xor_sync(WARP, mass, 2);
        mass = fmaxf(mass, 1e-30f);
        const float share = reciprocal(mass);
        const int row = first_row() + 8 * half;
        const bool real = row < item.count * GROUP;
        const i64 pair = (i64(item.token + row / GROUP) * KV_HEADS + item.kv_head) * GROUP + row % GROUP;
        if (BEAMS && given.splits > 1) {
            if (!real) continue;
            const i64 part = pair * given.splits + item.split;
            float2* to = static_cast<float2*>(given.out) + part * (DIM / 2) + quad;
            UNROLL for (int j = 0; j < 16; ++j)
                to[4 * j] = {total[4 * j + 2 * half] * share, total[4 * j + 2 * half + 1] * share};
            if (quad == 0) given.part_scores[part] = softmax.peak[half] + __log2f(mass);
        } else {
            UNROLL for (int first = 0; first < 16; first += 4) {
                u32 pairs[4];
                UNROLL for (int j = 0; j < 4; ++j) {
                    const int i = 4 * (first + j) + 2 * half;
                    pairs[j] = pack(total[i] * share, total[i + 1] * share);
                }
                const uint4 eight = gather_quad(pairs);
                if (real) static_cast<uint4*>(given.out)[pair * (DIM / 8) + first + quad] = eight;
            }
        }
    }
}

INLINE void consume(const Arguments& given) {
    const int lane = threadIdx.x % 32, warp = warp_index() - 4, group = warp / 4;
    const auto release = [&](int tile) {
        if (lane == 0) arrive(empty(tile));
    };
    Ring<STAGES> ring;
    if (group == 1) pass(TURN, 256);
    for (int turn = 0;; turn ^= 1) {
        const Item& item = notes().items[turn];
        wait(full(0), turn);
        if (item.count == 0) return;
        u32 query[32], weights[32];
        UNROLL for (int k = 0; k < 8; ++k) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(query[4 * k]), "=r"(query[4 * k + 1]), "=r"(query[4 * k + 2]), "=r"(query[4 * k + 3])
                         : "r"(start_of(0) + swizzled(16 * warp + lane % 16, 2 * k + lane / 16))
                         : "memory");
        }
        __syncwarp();
        release(0);

        float scores[64], total[64] = {};
        Softmax softmax;
        const int begin = __shfl_sync(WARP, item.begin, 0), stop = __shfl_sync(WARP, item.stop, 0);
        const u32 whole = __shfl_sync(WARP, item.whole, 0);
        const auto await = [&](int tile, int phase, int block) {
            wait(full(tile), phase);
            if (BEAMS && block < 0) publish_shared();
        };
        const auto await_keys_after = [&](int block) {
            Ring<STAGES> next = ring;
            next.advance();
            if (block + 1 < stop) await(tile_of(KEYS, next.stage), next.phase, block + 1);
        };
        const auto score = [&](int tile) {
            const u64 keys = operand(start_of(tile), EIGHT_ROWS);
            begin_products();
            UNROLL for (int k = 0; k < 8; ++k)
                multiply<0>(scores, query + 4 * k, keys + (k / 4 * HALF_ROW + k % 4 * 32) / 16, k);
            end_products();
        };
        const auto mix = [&](int tile) {
            const u64 values = operand(start_of(tile), EIGHT_ROWS, HALF_ROW);
            pin(total), pin(weights);
            begin_products();
            UNROLL for (int k = 0; k < 8; ++k) multiply<1>(total, weights + 4 * k, values + k * PAGE_BYTES / 16, 1);
            end_products();
        };
        const auto weigh = [&](int block) {
            pin(scores);
            release(tile_of(KEYS, ring.stage));
            if (u32(block) >= whole) hide_unseen(item, block, scores);
            softmax.weigh(scores);
            pin(scores);
        };
        const auto round_weights = [&] {
            UNROLL for (int i = 0; i < 32; ++i) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
        };

        if (begin < stop) {
            await(tile_of(KEYS, ring.stage), ring.phase, begin);
            pin(query);
            score(tile_of(KEYS, ring.stage));
            wait_for_products<0>();
            weigh(begin);
            await_keys_after(begin);
            round_weights();
            for (int block = begin + 1; block < stop; ++block) {
                const int values = tile_of(VALUES, ring.stage), phase = ring.phase;
                ring.advance();
                meet(TURN + group, 256);
                score(tile_of(KEYS, ring.stage));
                await(values, phase, block - 1);
                mix(values);
                pass(TURN + 1 - group, 256);
                wait_for_products<1>();
                weigh(block);
                await_keys_after(block);  // a loop, which also keeps the assembler from moving the next wait up
                wait_for_products<0>();
                pin(total), pin(weights);
                release(values);
                round_weights();
                UNROLL for (int i = 0; i < 64; ++i) total[i] *= softmax.fade[i / 2 % 2];
            }
            const int values = tile_of(VALUES, ring.stage), kept = item.end - (stop - 1) * SIDE;
            await(values, ring.phase, stop - 1);
            if (kept < SIDE && kept % PAGE) clear_rest_of_page(values, kept, group);
            mix(values);
            wait_for_products<0>();
            pin(total), pin(weights);
            release(values);
            ring.advance();
        }
        store(given, item, softmax, total);
    }
}

extern "C" __global__ void __launch_bounds__(384, 1)
hopper_attention(const __grid_constant__ TensorMap pool, const __grid_constant__ Arguments given) {
    if (BEAMS) release_next_kernel();
    if (threadIdx.x <= 2 * STAGES) {
        init_barrier(full(threadIdx.x), 4);
        init_barrier(empty(threadIdx.x), 8);
        publish_barriers();
    }
    if (threadIdx.x == 32) asm volatile("prefetch.tensormap [%0];" ::"l"(&pool) : "memory");
    __syncthreads();
    wait_for_last_kernel();
    if (!BEAMS) release_next_kernel();  // a mixed step's round then reads the queries and the cache with no wait
    if (warp_index() < 4) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        produce(given, pool);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        consume(given);
    }
}
