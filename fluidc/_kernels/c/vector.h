/* `real`, a vector of them, and what the compiler's vector extension lacks. */
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined __FINITE_MATH_ONLY__ && __FINITE_MATH_ONLY__
#error "fluidc needs NaN and Inf to propagate: build without -ffast-math"
#endif

#if defined __AVX512F__
#define VECTOR_BYTES 64
#define X86(name) _mm512_##name
#elif defined __AVX2__
#define VECTOR_BYTES 32
#define X86(name) _mm256_##name
#elif defined __SSE2__
#define VECTOR_BYTES 16
#define X86(name) _mm_##name
#else
#define VECTOR_BYTES 16
#endif

#ifdef X86
#include <immintrin.h>
#endif

#if REAL_BITS == 32
typedef float real;
typedef int32_t lane_bits;
#define LIBM(name) name##f
#define SIMD(name) X86(name##_ps)
#else
typedef double real;
typedef int64_t lane_bits;
#define LIBM(name) name
#define SIMD(name) X86(name##_pd)
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))

enum { LANES = VECTOR_BYTES / sizeof(real) };
typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real unaligned_vec __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real))));
typedef lane_bits bits __attribute__((vector_size(VECTOR_BYTES)));

INLINE vec splat(real x) { return x - (vec){0}; }

INLINE bits first_lanes(int n) {
    bits lane;
    UNROLL for (int i = 0; i < LANES; i++) lane[i] = i;
    return (bits)(lane < (lane_bits)n);
}

#define choose(mask, a, b) ((vec)(((bits)(mask) & (bits)(a)) | (~(bits)(mask) & (bits)(b))))

/* The first n lanes, and zeros. Memory beyond them is not touched. */
INLINE vec load(const real *p, int n) {
    if (n == LANES) return *(const unaligned_vec *)p;
#if VECTOR_BYTES == 64
    return SIMD(maskz_loadu)((1u << n) - 1, p);
#elif VECTOR_BYTES == 32
    return SIMD(maskload)(p, (__m256i)first_lanes(n));
#else
    vec x = {0};
    for (int i = 0; i < n; i++) x[i] = p[i];
    return x;
#endif
}

INLINE void store(real *p, vec x, int n) {
    if (n == LANES) {
        *(unaligned_vec *)p = x;
        return;
    }
#if VECTOR_BYTES == 64
    SIMD(mask_storeu)(p, (1u << n) - 1, x);
#elif VECTOR_BYTES == 32
    SIMD(maskstore)(p, (__m256i)first_lanes(n), x);
#else
    for (int i = 0; i < n; i++) p[i] = x[i];
#endif
}

/* `x` in the first n lanes, and `rest` in the others. */
INLINE vec padded(vec x, int n, real rest) {
    return n == LANES ? x : choose(first_lanes(n), x, splat(rest));
}

/* Both pass on a NaN in x. */
#ifdef X86
INLINE vec at_least(vec x, vec low) { return SIMD(max)(low, x); }
INLINE vec at_most(vec x, vec high) { return SIMD(min)(high, x); }
#else
INLINE vec at_least(vec x, vec low) { return choose(x < low, low, x); }
INLINE vec at_most(vec x, vec high) { return choose(x > high, high, x); }
#endif

INLINE vec clamp(vec x, real low, real high) {
    return at_most(at_least(x, splat(low)), splat(high));
}

/* Both pass on a NaN in either operand. */
INLINE vec larger(vec a, vec b) { return choose(b != b, b, at_least(a, b)); }
INLINE vec smaller(vec a, vec b) { return choose(b != b, b, at_most(a, b)); }

#define LANEWISE(expression)                                 \
    ({                                                       \
        vec lanes = {0};                                     \
        for (int i = 0; i < LANES; i++) lanes[i] = expression; \
        lanes;                                               \
    })

INLINE real sum_of(vec x) {
#if VECTOR_BYTES == 64
    return SIMD(reduce_add)(x);
#else
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) x[i] += x[i + half];
    return x[0];
#endif
}

/* A NaN may be lost here; callers meet it again in their own arithmetic. */
INLINE real max_of(vec x) {
#if VECTOR_BYTES == 64
    return SIMD(reduce_max)(x);
#else
    real best = x[0];
    UNROLL for (int i = 1; i < LANES; i++) best = x[i] > best ? x[i] : best;
    return best;
#endif
}

INLINE vec vsqrt(vec x) {
#ifdef X86
    return SIMD(sqrt)(x);
#else
    return LANEWISE(LIBM(sqrt)(x[i]));
#endif
}

INLINE vec vabs(vec x) { return choose(splat(-0.0), (vec){0}, x); }
INLINE vec with_sign_of(vec x, vec size) { return choose(splat(-0.0), x, size); }

/* Halves go to the even neighbour. From 1 / epsilon on, every number is whole. */
INLINE vec vround(vec x) {
    const real whole = sizeof(real) == 4 ? 1 / FLT_EPSILON : 1 / DBL_EPSILON;
    return choose(vabs(x) < whole, with_sign_of(x, (vabs(x) + whole) - whole), x);
}

INLINE vec vfloor(vec x) {
    vec nearest = vround(x);
    return choose(nearest > x, nearest - 1, nearest);
}
