/* Row kernels in which each element depends on the same element of the inputs alone.
   Every kernel reads a vector's inputs before it writes its outputs, so they may be the same. */

#define ZERO ((vec){0})

POINTWISE(fill, 1, OUT(0, splat(s0)))
UNARY(copy, x)
UNARY(scale, x * s0 + s1)
UNARY(clip, clamp(x, s0, s1))
UNARY(sigmoid, vsigmoid(x))
UNARY(tanh, vtanh(x))
UNARY(relu, at_least(x, ZERO))
UNARY(exp, vexp(x))
UNARY(sqrt, vsqrt(x))
UNARY(abs, vabs(x))
UNARY(sign, choose(x > ZERO, splat(1), choose(x < ZERO, splat(-1), x)))
UNARY(expm1, vexpm1(x))
UNARY(log, vlog(x))
UNARY(log1p, vlog1p(x))
UNARY(softplus, at_least(x, ZERO) + vlog1p(vexp(-vabs(x))))
UNARY(erf, verf(x))
UNARY(sin, vsin(x))
UNARY(cos, vcos(x))
UNARY(asin, LANEWISE(LIBM(asin)(x[i])))
UNARY(acos, LANEWISE(LIBM(acos)(x[i])))
UNARY(atan, LANEWISE(LIBM(atan)(x[i])))
UNARY(round, vround(x))
UNARY(floor, vfloor(x))
UNARY(ceil, -vfloor(-x))

/* Python's %: the result has the divisor's sign. */
INLINE real modulo(real x, real y) {
    real rest = LIBM(fmod)(x, y);
    return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

/* Python's //, which agrees with its % even where x / y rounds up to a whole number. */
INLINE real floored_quotient(real x, real y) {
    if (y == 0) return x / y;
    real rest = LIBM(fmod)(x, y);
    real whole = LIBM(rint)((x - rest) / y) - (rest != 0 && (rest < 0) != (y < 0));
    return whole == 0 ? LIBM(copysign)(0, x / y) : whole;
}

BINARY(add, x + y)
BINARY(sub, x - y)
BINARY(mul, x * y)
BINARY(div, x / y)
BINARY(max, larger(x, y))
BINARY(min, smaller(x, y))
BINARY(pow, LANEWISE(LIBM(pow)(x[i], y[i])))
BINARY(mod, LANEWISE(modulo(x[i], y[i])))
BINARY(floordiv, LANEWISE(floored_quotient(x[i], y[i])))

/* True is 1 and false is 0. */
#define PREDICATE(name, holds) BINARY(name, choose(holds, splat(1), ZERO))
PREDICATE(greater, x > y)
PREDICATE(greater_equal, x >= y)
PREDICATE(equal, x == y)
PREDICATE(not_equal, x != y)
PREDICATE(both, (x != ZERO) & (y != ZERO))
PREDICATE(either, (x != ZERO) | (y != ZERO))

/* x is the function's result, or for clip its input; y is the result's gradient. */
BINARY(sigmoid_grad, y * x * (1 - x))
BINARY(tanh_grad, y * (1 - x * x))
BINARY(relu_grad, choose(x > ZERO, y, ZERO))
BINARY(clip_grad, choose((x > s0) & (x < s1), y, ZERO))

/* The standard normal distribution: the chance of less than x, and its density there. */
INLINE vec normal_below(vec x) { return verf(x * (real)M_SQRT1_2) * (real)0.5 + (real)0.5; }
INLINE vec normal_density(vec x) { return vexp(x * x * (real)-0.5) * (real)(M_2_SQRTPI * M_SQRT1_2 / 2); }
UNARY(gelu, x * normal_below(x))
BINARY(gelu_grad, y * (normal_below(x) + x * normal_density(x)))

BINARY(add_scaled, x + y * s0)
TERNARY(mul_add, x * y + z)
TERNARY(select, choose(x != ZERO, y, z))

/* (r, r * h) from (the reset gate's sum, h). */
POINTWISE(gru_reset, 4, vec r = vsigmoid(IN(2)); vec h = IN(3); OUT(0, r); OUT(1, r * h))

/* (d_sum, d_h) from (r, h, d_product, the part of d_h that is known so far). */
POINTWISE(gru_reset_grad, 6,
          vec r = IN(2); vec h = IN(3); vec d = IN(4); vec d_h = IN(5);
          OUT(0, d * h * r * (1 - r)); OUT(1, d * r + d_h))

/* s0 is 1 if the update gate says how much of h to keep, and -1 if it says how much to replace. */
#define SHARE(sign) (gate * (sign) + (1 - (sign)) / 2)

/* (update gate, candidate, new h) from (the gate's sum, the candidate's sum, h). With s1, the cell
   has h twice in its formula, which turns an infinite h into NaN. */
POINTWISE(gru_update, 6,
          vec gate = vsigmoid(IN(3)); vec candidate = vtanh(IN(4)); vec h = IN(5);
          OUT(0, gate); OUT(1, candidate);
          OUT(2, s1 ? h + SHARE(-s0) * (candidate - h) : SHARE(s0) * h + SHARE(-s0) * candidate))

/* The gradients of gru_update's inputs from (gate, candidate, h, d_new). */
POINTWISE(gru_update_grad, 7,
          vec gate = IN(3); vec candidate = IN(4); vec h = IN(5); vec d = IN(6);
          OUT(0, d * (h - candidate) * s0 * gate * (1 - gate));
          OUT(1, d * SHARE(-s0) * (1 - candidate * candidate)); OUT(2, d * SHARE(s0)))

/* (input, candidate, forget and output gates, new c, new h) from (the four sums, c).
   s0 is the forget bias. Short loops overlap their iterations, where one long one would wait.
   So output k may be input k, but no later one. */
#define WRITTEN(k) load(line[k] + j, n)
LINE_KERNEL(lstm, 11,
            EACH_VECTOR(OUT(0, vsigmoid(IN(6))))
            EACH_VECTOR(OUT(1, vtanh(IN(7))))
            EACH_VECTOR(vec forget = vsigmoid(IN(8) + s0); OUT(2, forget);
                        OUT(4, forget * IN(10) + WRITTEN(0) * WRITTEN(1)))
            EACH_VECTOR(OUT(3, vsigmoid(IN(9))))
            EACH_VECTOR(OUT(5, WRITTEN(3) * vtanh(WRITTEN(4)))))

/* The gradients of lstm's inputs from (the four gates, c, d_new_c, d_new_h). */
POINTWISE(lstm_grad, 12,
          vec in = IN(5); vec candidate = IN(6); vec forget = IN(7); vec out = IN(8);
          vec c = IN(9); vec squashed = vtanh(forget * c + in * candidate); vec d_h = IN(11);
          vec d_c = IN(10) + d_h * out * (1 - squashed * squashed);
          OUT(0, d_c * candidate * in * (1 - in)); OUT(1, d_c * in * (1 - candidate * candidate));
          OUT(2, d_c * c * forget * (1 - forget)); OUT(3, d_h * squashed * out * (1 - out));
          OUT(4, d_c * forget))

/* Zero with probability s0, else s1. Operand 1 holds a uint64 key for each line. */
typedef uint32_t draws __attribute__((vector_size(4 * LANES)));
INLINE vec uniform(uint64_t key, ptrdiff_t column) {
    typedef int32_t signed_draws __attribute__((vector_size(4 * LANES)));
    draws x;
    UNROLL for (int i = 0; i < LANES; i++) x[i] = i;
    x = (x + (uint32_t)column) * 0x9E3779B1u + (uint32_t)key;
    x = (x ^ (x >> 16)) * 0x85EBCA6Bu + (uint32_t)(key >> 32);
    x = (x ^ (x >> 13)) * 0xC2B2AE35u;
    x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
    return __builtin_convertvector((signed_draws)(x >> 8), vec) * (real)0x1p-24;
}
LINE_KERNEL(dropout_mask, 2, uint64_t key = *(const uint64_t *)line[1];
            EACH_VECTOR(OUT(0, choose(uniform(key, j) < (real)(float)s0, ZERO, splat(s1)))))
