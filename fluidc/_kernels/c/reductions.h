/* Row kernels that look along a line, or across the lines of a row. */

#define LINE_SUM(term)                                \
    ({                                                \
        vec total = {0};                              \
        EACH_VECTOR(total += padded(term, n, 0));     \
        sum_of(total);                                \
    })
#define LINE_MAX(term)                                                   \
    ({                                                                   \
        vec best = splat(-INFINITY);                                     \
        EACH_VECTOR(best = at_least(padded(term, n, -INFINITY), best));  \
        max_of(best);                                                    \
    })

LINE_KERNEL(sum_cols, 2, *line[0] = LINE_SUM(IN(1)) * s0;)
LINE_KERNEL(sum_squares, 2, *line[0] = LINE_SUM(IN(1) * IN(1));)
LINE_KERNEL(max_cols, 2, real has_nan = LINE_SUM(choose(IN(1) != IN(1), splat(NAN), ZERO));
            *line[0] = LINE_MAX(IN(1)) + has_nan;)

/* The output has a mid stride of 0, so every line of a row lands on the same one. */
LINE_KERNEL(sum_mids, 2, EACH_VECTOR(OUT(0, IN(1) * s0 + (mid ? load(line[0] + j, n) : ZERO))))
LINE_KERNEL(max_mids, 2, EACH_VECTOR(OUT(0, mid ? larger(IN(1), load(line[0] + j, n)) : IN(1))))

LINE_KERNEL(softmax, 2, real top = LINE_MAX(IN(1));
            real scale = 1 / LINE_SUM(({ vec e = vexp(IN(1) - top); OUT(0, e); e; }));
            EACH_VECTOR(OUT(0, load(line[0] + j, n) * scale)))

/* d_x from (y, d_y). */
LINE_KERNEL(softmax_grad, 3, real mean = LINE_SUM(IN(1) * IN(2));
            EACH_VECTOR(OUT(0, IN(1) * (IN(2) - mean))))

LINE_KERNEL(log_softmax, 2, real top = LINE_MAX(IN(1));
            real log_sum = LIBM(log)(LINE_SUM(vexp(IN(1) - top)));
            EACH_VECTOR(OUT(0, IN(1) - top - log_sum)))

/* An int64 label outside the line marks it as ignored. */
#define LABEL(k) (*(const int64_t *)line[k])
#define IS_COUNTED(k) (LABEL(k) >= 0 && LABEL(k) < cols)

/* (softmax, loss) from (logits, label). */
LINE_KERNEL(cross_entropy, 4, real top = LINE_MAX(IN(2));
            real picked = IS_COUNTED(3) ? line[2][LABEL(3) * view[2].step] - top : 0;
            real sum = LINE_SUM(({ vec e = vexp(IN(2) - top); OUT(0, e); e; }));
            EACH_VECTOR(OUT(0, load(line[0] + j, n) * (1 / sum)));
            *line[1] = IS_COUNTED(3) ? LIBM(log)(sum) - picked : 0;)

/* d_logits from (softmax, label, d_loss). */
LINE_KERNEL(cross_entropy_grad, 4, real d = *line[3];
            EACH_VECTOR(OUT(0, IS_COUNTED(2) ? IN(1) * d : ZERO));
            if (IS_COUNTED(2)) line[0][LABEL(2)] -= d;)

/* ((x - mean) / deviation, 1 / deviation) from x; s0 is added to the variance. */
LINE_KERNEL(normalize, 3, real mean = LINE_SUM(IN(2)) / cols;
            real variance = LINE_SUM((IN(2) - mean) * (IN(2) - mean)) / cols;
            real scale = 1 / LIBM(sqrt)(variance + s0);
            EACH_VECTOR(OUT(0, (IN(2) - mean) * scale)); *line[1] = scale;)

/* d_x from (y, 1 / deviation, d_y). */
LINE_KERNEL(normalize_grad, 4, real scale = *line[2], mean = LINE_SUM(IN(3)) / cols;
            real along_y = LINE_SUM(IN(3) * IN(1)) / cols;
            EACH_VECTOR(OUT(0, (IN(3) - mean - IN(1) * along_y) * scale)))

/* One line of c = s1 * a * b (+ c, if s2 is not 0), from a line of a and all of b. */
INLINE void combine_rows(real *c, const real *a, ptrdiff_t a_step, const real *b, ptrdiff_t b_row,
                         ptrdiff_t depth, real alpha, int adds, const int vectors, int n) {
    vec sums[4] = {0};
    for (ptrdiff_t p = 0; p < depth; p++)
        UNROLL for (int v = 0; v < vectors; v++)
            sums[v] += a[p * a_step] * load(b + p * b_row + v * LANES, n);
    UNROLL for (int v = 0; v < vectors; v++)
        store(c + v * LANES, sums[v] * alpha + (adds ? load(c + v * LANES, n) : ZERO), n);
}

INLINE real dot(const real *a, const real *b, ptrdiff_t cols) {
    return LINE_SUM(load(a + j, n) * load(b + j, n));
}

/* A small matrix product per row: [mids, cols] from [mids, s0] and [s0, cols], of any strides. */
LINE_KERNEL(
    matmul, 3, const ptrdiff_t depth = call->scalars[0], a_step = view[1].step;
    const ptrdiff_t b_row = view[2].mid / (ptrdiff_t)sizeof(real), b_step = view[2].step;
    const real *a = line[1], *b = (const real *)(view[2].data + row * view[2].row);
    real *c = line[0]; ptrdiff_t j = 0;
    if (b_step == 1 && cols > 1) {
        for (; j + 4 * LANES <= cols; j += 4 * LANES)
            combine_rows(c + j, a, a_step, b + j, b_row, depth, s1, s2 != 0, 4, LANES);
        for (; j < cols; j += LANES)
            combine_rows(c + j, a, a_step, b + j, b_row, depth, s1, s2 != 0, 1,
                         MIN(LANES, cols - j));
    }
    for (; j < cols; j++) {
        real sum = 0;
        if (a_step == 1 && b_row == 1) sum = dot(a, b + j * b_step, depth);
        else for (ptrdiff_t p = 0; p < depth; p++) sum += a[p * a_step] * b[p * b_row + j * b_step];
        c[j] = sum * s1 + (s2 != 0 ? c[j] : 0);
    })
