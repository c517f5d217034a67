/* Elementary functions. float32 is vectorised; float64 is for checking, and uses libm. */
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

/* For x in [-87, 0], where nothing overflows or underflows. */
INLINE vec vexp_of_negative(vec x) {
    vec n, p = reduced_expm1(x, &n) + 1;
    return p * power_of_two(n);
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

INLINE vec vexpm1(vec x) {
    /* Half of 2^n, which does not overflow before the result does. */
    vec n, p = reduced_expm1(clamp(x, -80, 89), &n), half = power_of_two(n - 1);
    return 2 * (p * half + (half - 0.5f));
}

/* With x = m * 2^e and m within a factor sqrt 2 of 1, log m = 2 atanh((m - 1) / (m + 1)). */
INLINE vec vlog(vec x) {
    const lane_bits root_half = 0x3F3504F3;
    const float ln2_high = 0x1.63p-1f, ln2_low = -2.12194440e-4f;
    bits is_tiny = (bits)(x < FLT_MIN), shifted = (bits)choose(is_tiny, x * 0x1p24f, x) - root_half;
    vec e = __builtin_convertvector((shifted >> 23) - (is_tiny & 24), vec);
    vec f = (vec)((shifted & 0x7FFFFF) + root_half) - 1, s = f / (f + 2), z = s * s;
    vec rest = z * (2.f / 3 + z * (2.f / 5 + z * (2.f / 7 + z * (2.f / 9))));
    vec result = (f - s * (f - rest) + e * ln2_low) + e * ln2_high;
    vec outside = choose(x == 0, splat(-INFINITY), choose(x < 0, splat(NAN), x));
    return choose((x > 0) & (x < INFINITY), result, outside);
}

/* The second term gives back what rounding 1 + x took away. */
INLINE vec vlog1p(vec x) {
    vec sum = 1 + x;
    return vlog(sum) + choose((sum > 0) & (x < 0x1p24f), (x - (sum - 1)) / sum, (vec){0});
}

/* 1 - exp(-|x| q(|x|)), where q is a minimax fit up to 4; from there on the result is 1. */
INLINE vec verf(vec x) {
    static const float fit[] = {-9.256105853e-06f, 1.176400324e-04f,  -6.328330375e-04f,
                                1.667021477e-03f,  -1.603909613e-04f, -1.915306626e-02f,
                                1.027778311e-01f,  6.366193819e-01f,  1.128379172e+00f};
    vec size = at_most(vabs(x), splat(4)), q = splat(fit[0]), n;
    UNROLL for (int i = 1; i < 9; i++) q = q * size + fit[i];
    vec p = reduced_expm1(-size * q, &n), scale = power_of_two(n);
    return with_sign_of(x, (1 - scale) - p * scale);
}

/* sin(x + quarter_turns * pi / 2). The parts of pi / 2 are short, so their multiples are exact. */
INLINE vec sine(vec x, int quarter_turns) {
    const float to_integer = 0x1.8p23f;
    vec shifted = x * 0.636619772f + to_integer, n = shifted - to_integer;
    vec r = x - n * 0x1.92p0f - n * 0x1.fb4p-12f - n * 0x1.444p-24f - n * 0x1.68c234p-39f;
    vec z = r * r;
    vec odd = r + r * z * (-1.f / 6 + z * (1.f / 120 + z * (-1.f / 5040 + z * (1.f / 362880))));
    vec tail = 1.f / 24 + z * (-1.f / 720 + z * (1.f / 40320 + z * (-1.f / 3628800)));
    bits quarter = (bits)shifted + quarter_turns;
    vec result = choose((quarter & 1) != 0, 1 + z * (-0.5f + z * tail), odd);
    result = choose((quarter & 2) != 0, -result, result);
    if (sum_of(choose(vabs(x) < 8192, (vec){0}, splat(1))) == 0) return result;
    return choose(vabs(x) < 8192, result, LANEWISE(quarter_turns ? cosf(x[i]) : sinf(x[i])));
}

INLINE vec vsin(vec x) { return sine(x, 0); }
INLINE vec vcos(vec x) { return sine(x, 1); }

#else

INLINE vec vexpm1(vec x) { return LANEWISE(expm1(x[i])); }
INLINE vec vlog(vec x) { return LANEWISE(log(x[i])); }
INLINE vec vlog1p(vec x) { return LANEWISE(log1p(x[i])); }
INLINE vec verf(vec x) { return LANEWISE(erf(x[i])); }
INLINE vec vsin(vec x) { return LANEWISE(sin(x[i])); }
INLINE vec vcos(vec x) { return LANEWISE(cos(x[i])); }
INLINE vec vexp(vec x) { return LANEWISE(exp(x[i])); }
INLINE vec vexp_of_negative(vec x) { return vexp(x); }
INLINE vec vsigmoid(vec x) { return 1 / (1 + vexp(-x)); }
INLINE vec vtanh(vec x) { return LANEWISE(tanh(x[i])); }

#endif
