// Hopper's instructions by name. Shared memory is addressed by 32-bit offsets, and TYPE is "bf16" or "f16".

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 WARP = ~0u;

struct alignas(64) TensorMap {
    u64 opaque[16];
};

extern __shared__ __align__(1024) char shared[];

INLINE u32 shared_start() { return __cvta_generic_to_shared(shared); }

INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }

// Through a shuffle, so that the compiler knows it to be the same in all lanes.
INLINE int warp_index() { return __shfl_sync(WARP, threadIdx.x / 32, 0); }

// Dependent launch, under the rule of pdl.py.

INLINE void release_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

INLINE void wait_for_last_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Barriers.

INLINE void init_barrier(u32 barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

INLINE void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }

INLINE void arrive_expecting(u32 barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

INLINE void wait(u32 barrier, int phase) {
    u32 done;
    do {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(done)
                     : "r"(barrier), "r"(phase)
                     : "memory");
    } while (!done);
}

INLINE void meet(int name, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }

INLINE void pass(int name, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory"); }

// A place in a ring of buffers. A consumer waits for `phase` of a stage's full barrier, and a producer for the
// opposite of its empty one, which a new barrier counts as having passed.
template <int COUNT>
struct Ring {
    int stage = 0, phase = 0;

    INLINE void advance() {
        if (++stage == COUNT) stage = 0, phase ^= 1;
    }
};

// The copy engine.

// Copies the box of a matrix that starts at that column and row. The barrier counts its bytes.
INLINE void copy(u32 to, const TensorMap& map, int column, int row, u32 barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier)
                 : "memory");
}

// Clusters.

INLINE u32 in_block(u32 address, int rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

INLINE void arrive_in_block(u32 barrier, int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank)) : "memory");
}

// Stores four values in the block of that rank, whose barrier counts their bytes.
INLINE void send(u32 to, u32 barrier, int rank, const float* values) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
                 ::"r"(in_block(to, rank)), "r"(in_block(barrier, rank)),
                 "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
                 : "memory");
}

// These order no memory but new barriers. Threads that have ended are not waited for.

INLINE void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

INLINE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

INLINE void meet_cluster() { arrive_at_cluster(), wait_for_cluster(); }

// The tensor cores.

// An operand in 128-byte swizzle, of 8 rows by 64 elements at a time. `down` is the bytes to the next 8 rows, and
// `across` those to the next 64 elements, which only a transposed operand reaches.
INLINE u64 operand(u32 address, int down, int across = 16) {
    return u64(1 << 30 | down >> 4) << 32 | (u32(across >> 4) << 16 | (address & 0x3ffff) >> 4);
}

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int LEFT>
INLINE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory");
}

// Keeps the compiler from moving a use of these registers across a product's begin or wait.
template <int COUNT>
INLINE void pin(float (&values)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int COUNT>
INLINE void pin(u32 (&values)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// Orders this thread's ordinary accesses to shared memory before the tensor cores' and the copy engine's.
INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Numbers.

INLINE float power_of_2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE u32 pack(float low, float high) {
    u32 both;
    asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

INLINE float widen(u16 x) {
    float wide;
    asm("cvt.f32." TYPE " %0, %1;" : "=f"(wide) : "h"(x));
    return wide;
}

// Of a row of a product's result, each lane of a quad holds two columns in every eight: `sums[8 * j + 2 * lane + i]`
// is its register `4 * j + 2 * half + i`, where the second half is 8 rows further down. Given the lane's pairs out of
// 32 columns, this returns columns 8 * lane to 8 * lane + 7.
INLINE uint4 gather_quad(u32 (&pairs)[4]) {
    UNROLL for (int bit = 1; bit <= 2; ++bit) {
        const bool upper = threadIdx.x & bit;
        UNROLL for (int low = 0; low < 4; ++low) {
            if (low & bit) continue;
            const u32 got = __shfl_xor_sync(WARP, upper ? pairs[low] : pairs[low + bit], bit);
            pairs[low] = upper ? got : pairs[low];
            pairs[low + bit] = upper ? pairs[low + bit] : got;
        }
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}
