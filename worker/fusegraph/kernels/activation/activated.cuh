// An `Activation` of `reference.py`, for the epilogue of a GEMM.

INLINE float activated(float gate, float up) {
    constexpr float MINUS_LOG2_E = -1.44269504f;
    if (CLAMPED) {  // unlike fminf and fmaxf, these keep a NaN
        gate = gate > LIMIT ? LIMIT : gate;
        up = up > LIMIT ? LIMIT : up < -LIMIT ? -LIMIT : up;
    }
    float exponent = gate * (MINUS_LOG2_E * SLOPE);
    if (CUBIC != 0) exponent += gate * gate * gate * (MINUS_LOG2_E * CUBIC);
    if (UP_SHIFT != 0) up += UP_SHIFT;
    return gate * up * reciprocal(1 + power_of_2(exponent));
}
