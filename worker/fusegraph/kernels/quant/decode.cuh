// `decode_triton.py` in CUDA C++: two codes at a time become two 16-bit floats, which have MANTISSA bits.

constexpr int BITS = FP8 ? 8 : 4, BIAS = MANTISSA == 7 ? 127 : 15;
constexpr u32 TWICE = 0x10001, SIGNS = 0x8000 * TWICE;
constexpr u32 INTEGERS = ((BIAS + MANTISSA) << MANTISSA) * TWICE;  // the float whose last bit counts 1

// bfloat16 has the range to bring an FP4 code to its value with its scale, in one product. So that no scale overflows on
// the way, the weights come out this much too small.
constexpr bool ONE_PRODUCT = (NVFP4 || MXFP4) && MANTISSA == 7;
constexpr float SHRUNK_BY = ONE_PRODUCT ? 0x1p32f : 1;

// None of these works in place. The assembler would take the copy that needs for a change to a product in flight, and
// wait after every product.
INLINE u32 times(u32 a, u32 b) {
    u32 result;
    asm("mul.rn." TYPE "x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

INLINE u32 minus(u32 a, u32 b) {
    u32 result;
    asm("sub.rn." TYPE "x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

// (a & mask) | b in one instruction. The compiler takes two if both `mask` and `b` are constants.
INLINE u32 masked_or(u32 a, u32 mask, u32 b) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
    return result;
}

// What turns a group's 4-bit codes into weights. Both are pairs of equal floats.
struct Group {
    u32 scale, zero;

    INLINE static Group of(u32 stored_scale, u32 zero) {
        if (INT4) return {stored_scale * TWICE, INTEGERS + zero * TWICE};
        if (ONE_PRODUCT && MXFP4) return {min(stored_scale + 94, 255) * (TWICE << MANTISSA), 0};
        float scale = MXFP4 ? __uint_as_float(stored_scale << 23) : __uint_as_float(stored_scale << 20) * 0x1p120f;
        if (ONE_PRODUCT) scale *= 0x1p126f / SHRUNK_BY;
        return {pack(scale, scale), 0};
    }
};

// The weights at that place in a word's two halves. Those in FP8 are left unscaled.
INLINE u32 decode(u32 word, int place, Group group) {
    if (INT4) return times(minus(masked_or(word >> 4 * place, 0xf * TWICE, INTEGERS), group.zero), group.scale);
    if (ONE_PRODUCT) {  // an integer product lays two copies of the code: one for the sign, and one for the rest
        const u32 codes = word >> place / 2 * 8 & 0xf * TWICE << place % 2 * 4;
        return times(codes * (0x1040 >> place % 2 * 4) & 0x81c0 * TWICE, group.scale);
    }
    constexpr int SHIFT = (FP8 ? 11 : 13) - MANTISSA, OWN_BIAS = FP8 ? 7 : 1;
    constexpr u32 FIELDS = (FP8 ? 0x7f00 : 0x7000) * TWICE;  // exponents and mantissas
    const u32 top = word << (16 - BITS * (place + 1));
    const u32 tiny = masked_or(top, SIGNS, top >> SHIFT & FIELDS >> SHIFT);
    const u32 values = times(tiny, ((2 * BIAS - OWN_BIAS) << MANTISSA) * TWICE);
    return FP8 ? values : times(values, group.scale);
}
