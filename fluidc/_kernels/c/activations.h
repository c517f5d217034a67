/* exp, sigmoid and tanh. float32 is vectorised; float64 is for checking, and uses libm. */
#if REAL_BITS == 32

/* Splits x into n * ln 2 + r with |r| <= ln 2 / 2; returns exp(r) - 1. */
INLINE vec reduced_expm1(vec x, vec *n) {
    /* A minimax fit of (exp(r) - 1 - r) / r^2, highest power first. */
    static const float fit[] = {
        1.388250717e-03f, 8.366595773e-03f, 4.166720228e-02f, 1.666654306e-01f, 4.999999814e-01f};
    const float to_integer = 0x1.8p23f, ln2_high = 0x1.63p-1f, ln2_low = -2.12194440e-4f;
    *n = (x * 1.44269504f + to_integer) - to_integer;
    vec r = x - *n * ln2_high - *n * ln2_low, p = splat(fit[0]);
    UNROLL for (int i = 1; i < 5; i++) p = p * r + fit[i];
    return p * (r * r) + r;
}

/* 2^n for a whole n in [-126, 127]: adding 2^23 puts n + 127 in the low bits. */
INLINE vec power_of_two(vec n) {
    typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
    return (vec)((words)(n + (0x1p23f + 127)) << 23);
}

INLINE vec vexp(vec x) {
    vec n, p = reduced_expm1(clamp(x, -104, 89), &n) + 1;
#if VECTOR_BYTES == 64
    return _mm512_scalef_ps(p, n);
#else
    /* In two steps, so that the result overflows and underflows where it should. */
    vec part = clamp(n, -100, 100);
    return p * power_of_two(part) * power_of_two(n - part);
#endif
}

INLINE vec vsigmoid(vec x) {
    vec n, p = reduced_expm1(clamp(-x, -87, 88), &n), scale = power_of_two(n);
    return 1 / (p * scale + (scale + 1));
}

/* Through exp(2x) - 1, which keeps the relative error small near zero. */
INLINE vec vtanh(vec x) {
    vec n, p = reduced_expm1(clamp(x + x, -40, 40), &n), scale = power_of_two(n);
    vec expm1 = p * scale + (scale - 1);
    return expm1 / (expm1 + 2);
}

#else

INLINE vec vexp(vec x) { return LANEWISE(exp(x[i])); }
INLINE vec vsigmoid(vec x) { return 1 / (1 + vexp(-x)); }
INLINE vec vtanh(vec x) { return LANEWISE(tanh(x[i])); }

#endif
