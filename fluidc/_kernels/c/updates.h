/* The optimizers' steps. The operands are the parameter, its states and then the gradient, and all
   but the last are updated in place. s0 is the rate. */

/* A moving average that keeps the share `keep` of its old value. */
INLINE vec blend(vec old, vec latest, real keep) { return old * keep + latest * (1 - keep); }

POINTWISE(sgd, 2, OUT(0, IN(0) - s0 * IN(1)))

/* Updates (parameter, velocity). s1 is the momentum; s2 is not 0 for Nesterov's form. */
POINTWISE(momentum, 3, vec g = IN(2); vec v = IN(1) * s1 + g;
          OUT(0, IN(0) - s0 * (s2 != 0 ? g + v * s1 : v)); OUT(1, v))

/* Updates (parameter, sum of squares). s1 is epsilon. */
POINTWISE(adagrad, 3, vec g = IN(2); vec squares = IN(1) + g * g;
          OUT(0, IN(0) - s0 * g / (vsqrt(squares) + s1)); OUT(1, squares))

/* Updates (parameter, first moment, second moment) from the gradient.
   The scalars are the corrected rate, beta1, beta2 and epsilon. */
POINTWISE(adam, 4,
          vec g = IN(3); vec m = IN(1) * s1 + g * (1 - s1); vec v = IN(2) * s2 + g * g * (1 - s2);
          OUT(0, IN(0) - s0 * m / (vsqrt(v) + s3)); OUT(1, m); OUT(2, v))

/* Updates (parameter, first moment, infinity norm). The scalars are as Adam's. */
POINTWISE(adamax, 4,
          vec g = IN(3); vec m = blend(IN(1), g, s1); vec peak = larger(vabs(g), IN(2) * s2 + s3);
          OUT(0, IN(0) - s0 * m / peak); OUT(1, m); OUT(2, peak))

/* Updates (parameter, mean squared gradient, mean squared move). s1 is rho and s2 epsilon.
   The paper steps with the old mean of the moves; Fluid steps with the new one. */
POINTWISE(adadelta, 4,
          vec g = IN(3); vec squares = blend(IN(1), g * g, s1);
          vec scaled = g / vsqrt(squares + s2);
          vec moves = blend(IN(2), (IN(2) + s2) * scaled * scaled, s1);
          OUT(0, IN(0) - vsqrt(moves + s2) * scaled); OUT(1, squares); OUT(2, moves))

/* Updates (parameter, mean square). s1 is the decay and s2 epsilon. */
POINTWISE(decayed_adagrad, 3,
          vec g = IN(2); vec squares = blend(IN(1), g * g, s1);
          OUT(0, IN(0) - s0 * g / (vsqrt(squares) + s2)); OUT(1, squares))

/* Both update (parameter, move, mean square, mean), though only the centered form uses the mean.
   s1 is the decay, s2 epsilon and s3 the momentum. */
POINTWISE(rmsprop, 5,
          vec g = IN(4); vec squares = blend(IN(2), g * g, s1);
          vec move = IN(1) * s3 + s0 * g / vsqrt(squares + s2);
          OUT(0, IN(0) - move); OUT(1, move); OUT(2, squares))
POINTWISE(centered_rmsprop, 5,
          vec g = IN(4); vec squares = blend(IN(2), g * g, s1); vec mean = blend(IN(3), g, s1);
          vec move = IN(1) * s3 + s0 * g / vsqrt(squares - mean * mean + s2);
          OUT(0, IN(0) - move); OUT(1, move); OUT(2, squares); OUT(3, mean))

/* The usual power is a square root, which has an instruction. */
INLINE vec inertia_of(vec squares, real power) {
    if (power == (real)-0.5) return vsqrt(squares);
    return LANEWISE(LIBM(pow)(squares[i], -power));
}

/* Updates (parameter, sum of squares, linear sum). s1 and s2 weigh the L1 and L2 penalties, and s3
   is the rate's power. */
POINTWISE(ftrl, 4,
          vec g = IN(3); vec old = IN(1); vec squares = old + g * g;
          vec inertia = inertia_of(squares, s3);
          vec linear = IN(2) + g - (inertia - inertia_of(old, s3)) / s0 * IN(0);
          vec shrunk = (choose(linear < ZERO, splat(-s1), splat(s1)) - linear)
                       / (inertia / s0 + 2 * s2);
          OUT(0, choose(vabs(linear) <= s1, ZERO, shrunk)); OUT(1, squares); OUT(2, linear))

/* Updates (parameter, velocity). s1 is the momentum and s2 the weight decay. */
POINTWISE(lars_momentum, 3,
          vec p = IN(0); vec v = IN(1) * s1 + s0 * (IN(2) + p * s2);
          OUT(0, p - v); OUT(1, v))

/* Lamb's rate depends on the norm of its move, so a step has three kernels. The first updates the
   moments of (parameter, first moment, second moment), with the betas s1 and s2. */
POINTWISE(lamb_moments, 4,
          vec g = IN(3); vec m = blend(IN(1), g, s1); vec v = blend(IN(2), g * g, s2);
          OUT(1, m); OUT(2, v))

/* From the parameter, at operand k, and its new moments. s1 is epsilon and s2 the weight decay. */
#define LAMB_MOVE(k) (IN(k + 1) / (vsqrt(IN(k + 2)) + s1) + IN(k) * s2)
INLINE vec squared(vec x) { return x * x; }
LINE_KERNEL(lamb_squares, 4, *line[0] = LINE_SUM(squared(LAMB_MOVE(1)));)
POINTWISE(lamb, 3, OUT(0, IN(0) - s0 * LAMB_MOVE(0)))
