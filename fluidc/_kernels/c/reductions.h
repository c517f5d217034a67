/* Row kernels that look along a line, or across the lines of a row. */

/* A long sum would round its late terms away. So only this many are added in a register, and
   these runs are added up in double precision. */
enum { RUN = 32 };

#define LINE_SUM(term)                                                \
    ({                                                                \
        double total = 0;                                             \
        for (ptrdiff_t start = 0; start < cols; start += RUN * LANES) { \
            const ptrdiff_t stop = MIN(start + RUN * LANES, cols);    \
            vec run = {0};                                            \
            EACH_VECTOR_IN(start, stop, run += padded(term, n, 0));   \
            total += sum_of(run);                                     \
        }                                                             \
        (real)total;                                                  \
    })
#define LINE_MAX(term)                                                   \
    ({                                                                   \
        vec best = splat(-INFINITY);                                     \
        EACH_VECTOR(best = at_least(padded(term, n, -INFINITY), best));  \
        max_of(best);                                                    \
    })

INLINE real dot(const real *a, const real *b, ptrdiff_t cols) {
    return LINE_SUM(load(a + j, n) * load(b + j, n));
}

LINE_KERNEL(sum_cols, 2, *line[0] = LINE_SUM(IN(1)) * s0;)
LINE_KERNEL(sum_squares, 2, *line[0] = LINE_SUM(IN(1) * IN(1));)

#define NAN_IF_ANY LINE_SUM(choose(IN(1) != IN(1), splat(NAN), ZERO))
LINE_KERNEL(max_cols, 2, *line[0] = LINE_MAX(IN(1)) + NAN_IF_ANY;)
LINE_KERNEL(min_cols, 2, *line[0] = NAN_IF_ANY - LINE_MAX(-IN(1));)
LINE_KERNEL(prod_cols, 2, real product = 1;
            for (ptrdiff_t j = 0; j < cols; j++) product *= line[1][j * view[1].step];
            *line[0] = product;)

/* With s0, each sum leaves out its own element; with s1, the sums start at the line's end. */
LINE_KERNEL(cumsum, 2, double total = 0; for (ptrdiff_t i = 0; i < cols; i++) {
    const ptrdiff_t j = s1 ? cols - 1 - i : i;
    const double before = total;
    total += line[1][j * view[1].step];
    line[0][j] = s0 ? before : total;
})

/* Unlike all others, both operands may have any step. */
LINE_KERNEL(copy_strided, 2, for (ptrdiff_t j = 0; j < cols; j++)
                                 line[0][j * view[0].step] = line[1][j * view[1].step];)

/* The lines of a row, each perhaps with a factor. Strides are in bytes. */
typedef struct {
    const char *first, *factors;
    ptrdiff_t stride, step, factor_stride;
} lines;

/* Several vectors at a time, so that no addition waits for the one before. */
enum { SUMS = 4 };

/* Adds up the lines [start, stop), from column j: whole vectors, or n lanes of one. */
INLINE void sum_run(vec *sums, lines in, ptrdiff_t start, ptrdiff_t stop, ptrdiff_t j,
                    const int vectors, int n) {
    UNROLL for (int v = 0; v < vectors; v++) sums[v] = ZERO;
    for (ptrdiff_t i = start; i < stop; i++) {
        const real *terms = (const real *)(in.first + i * in.stride);
        const real factor = in.factors ? *(const real *)(in.factors + i * in.factor_stride) : 1;
        UNROLL for (int v = 0; v < vectors; v++)
            sums[v] += factor * (in.step ? load(terms + j + v * LANES, n) : splat(*terms));
    }
}

/* Runs the statements on each `sum`, of `n` lanes from column `j`, of the lines [start, stop). */
#define EACH_SUM(in, start, stop, ...)                                             \
    {                                                                              \
        vec sums[SUMS];                                                            \
        ptrdiff_t done = 0;                                                        \
        for (; in.step && done + SUMS * LANES <= cols; done += SUMS * LANES) {     \
            sum_run(sums, in, start, stop, done, SUMS, LANES);                     \
            UNROLL for (int v = 0; v < SUMS; v++) {                                \
                const ptrdiff_t j = done + v * LANES, n = LANES;                   \
                const vec sum = sums[v];                                           \
                __VA_ARGS__;                                                       \
            }                                                                      \
        }                                                                          \
        EACH_VECTOR_IN(done, cols, sum_run(sums, in, start, stop, j, 1, n);        \
                       const vec sum = sums[0]; __VA_ARGS__)                       \
    }

INLINE void add_lines(double *totals, lines in, ptrdiff_t count, ptrdiff_t cols) {
    typedef double wide __attribute__((vector_size(8 * LANES), aligned(8)));
    for (ptrdiff_t start = 0; start < count; start += RUN)
        EACH_SUM(in, start, MIN(start + RUN, count),
                 if (n == LANES) *(wide *)(totals + j) += __builtin_convertvector(sum, wide);
                 else for (int i = 0; i < n; i++) totals[j + i] += sum[i])
}

/* s0 times the sum of each row's lines. The output has one line a row. */
INLINE void sum_lines(const fc_call *call, const int has_factors) {
    enum { COLUMNS = 512 };
    const fc_operand out = call->operands[0], x = call->operands[1], *y = &call->operands[2];
    double totals[COLUMNS];
    for (ptrdiff_t row = 0; row < call->rows; row++)
        for (ptrdiff_t left = 0; left < call->cols; left += COLUMNS) {
            const ptrdiff_t cols = MIN(COLUMNS, call->cols - left);
            const lines in = {x.data + row * x.row + left * x.step * (ptrdiff_t)sizeof(real),
                              has_factors ? y->data + row * y->row : NULL, x.line_stride, x.step,
                              has_factors ? y->line_stride : 0};
            real *results = (real *)(out.data + row * out.row) + left;
            if (call->line_count <= RUN) {
                EACH_SUM(in, 0, call->line_count, store(results + j, sum * (real)call->scalars[0], n))
                continue;
            }
            memset(totals, 0, cols * sizeof(double));
            add_lines(totals, in, call->line_count, cols);
            for (ptrdiff_t j = 0; j < cols; j++) results[j] = totals[j] * call->scalars[0];
        }
}

static void sum_lines_kernel(const fc_call *call) { sum_lines(call, 0); }
/* As sum_lines, with a factor for each line. */
static void dot_lines_kernel(const fc_call *call) { sum_lines(call, 1); }
/* As sum_cols, of the products of two whole lines. */
LINE_KERNEL(dot_cols, 3, *line[0] = s0 * dot(line[1], line[2], cols);)

/* Adds all rows, of one line each, to the output: one line of doubles. */
static void add_rows_kernel(const fc_call *call) {
    double *totals = (double *)call->operands[0].data;
    const fc_operand in = call->operands[1];
    if (call->cols == 1 && in.row == sizeof(real)) {
        const ptrdiff_t cols = call->rows;
        *totals += LINE_SUM(load((const real *)in.data + j, n));
    } else {
        add_lines(totals, (lines){in.data, NULL, in.row, in.step}, call->rows, call->cols);
    }
}

/* The output has a line stride of 0, so every line of a row lands on the same one. */
#define ACROSS_LINES(name, combined) \
    LINE_KERNEL(name, 2, EACH_VECTOR(vec x = IN(1); vec y = line_index ? load(line[0] + j, n) : x; \
                                     OUT(0, line_index ? combined : x)))
ACROSS_LINES(max_lines, larger(x, y))
ACROSS_LINES(min_lines, smaller(x, y))
ACROSS_LINES(prod_lines, x * y)

/* (result, start, x, perhaps weights): each row's start, combined with each of its lines. */
INLINE void combine_vectors(const fc_call *call, ptrdiff_t row, ptrdiff_t j, const int is_weighted,
                            const int vectors, int n) {
    const fc_operand *view = call->operands;
    const real *start = (const real *)(view[1].data + row * view[1].row) + j;
    const char *x = view[2].data + row * view[2].row;
    const char *weights = is_weighted ? view[3].data + row * view[3].row : NULL;
    const ptrdiff_t x_stride = view[2].line_stride, weight_stride = is_weighted ? view[3].line_stride : 0;
    real *result = (real *)(view[0].data + row * view[0].row) + j;
    vec totals[SUMS];
    UNROLL for (int v = 0; v < vectors; v++) totals[v] = load(start + v * LANES, n);
    for (ptrdiff_t i = 0; i < call->line_count; i++)
        UNROLL for (int v = 0; v < vectors; v++) {
            const vec term = load((const real *)(x + i * x_stride) + j + v * LANES, n);
            if (is_weighted) totals[v] += term * load((const real *)(weights + i * weight_stride) + j + v * LANES, n);
            else totals[v] = larger(totals[v], term);
        }
    UNROLL for (int v = 0; v < vectors; v++) store(result + v * LANES, totals[v], n);
}

INLINE void combine_lines(const fc_call *given, const int is_weighted) {
    /* The compiler must see that no store changes it. */
    fc_call call;
    call.line_count = given->line_count;
    UNROLL for (int k = 0; k < 3 + is_weighted; k++) call.operands[k] = given->operands[k];
    const ptrdiff_t rows = given->rows, cols = given->cols;
    for (ptrdiff_t row = 0; row < rows; row++) {
        ptrdiff_t done = 0;
        for (; done + SUMS * LANES <= cols; done += SUMS * LANES)
            combine_vectors(&call, row, done, is_weighted, SUMS, LANES);
        EACH_VECTOR_IN(done, cols, combine_vectors(&call, row, j, is_weighted, 1, n))
    }
}

static void add_weighted_lines_kernel(const fc_call *call) { combine_lines(call, 1); }
static void max_with_lines_kernel(const fc_call *call) { combine_lines(call, 0); }

/* As in Fluid, no class counts as further behind the best one than this. No probability is then 0,
   so its logarithm and that one's gradient are finite. */
#define WEIGHT(logit) vexp_of_negative(at_least((logit) - top, splat(-64)))
/* Logarithms are exact, but for those of masked classes, which stay finite. */
#define LOWEST_LOG ((real)-1e20)

LINE_KERNEL(softmax, 2, real top = LINE_MAX(IN(1));
            real scale = 1 / LINE_SUM(({ vec e = WEIGHT(IN(1)); OUT(0, e); e; }));
            EACH_VECTOR(OUT(0, load(line[0] + j, n) * scale)))

/* d_x from (y, d_y). */
LINE_KERNEL(softmax_grad, 3, real mean = LINE_SUM(IN(1) * IN(2));
            EACH_VECTOR(OUT(0, IN(1) * (IN(2) - mean))))

LINE_KERNEL(log_softmax, 2, real top = LINE_MAX(IN(1));
            real log_sum = LIBM(log)(LINE_SUM(WEIGHT(IN(1))));
            EACH_VECTOR(OUT(0, at_least(IN(1) - top - log_sum, splat(LOWEST_LOG)))))

/* An int64 label outside the line marks it as ignored. */
#define LABEL(k) (*(const int64_t *)line[k])
#define IS_COUNTED(k) (LABEL(k) >= 0 && LABEL(k) < cols)

/* (softmax, loss) from (logits, label). */
LINE_KERNEL(cross_entropy, 4, real top = LINE_MAX(IN(2));
            real picked = IS_COUNTED(3) ? line[2][LABEL(3) * view[2].step] - top : 0;
            if (picked < LOWEST_LOG) picked = LOWEST_LOG;
            real sum = LINE_SUM(({ vec e = WEIGHT(IN(2)); OUT(0, e); e; }));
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

/* A small matrix product per row: [lines, cols] from [lines, s0] and [s0, cols], of any strides. */
LINE_KERNEL(
    matmul, 3, const ptrdiff_t depth = call->scalars[0], a_step = view[1].step;
    const ptrdiff_t b_row = view[2].line_stride / (ptrdiff_t)sizeof(real), b_step = view[2].step;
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

enum { SPARSE_TERMS = 256 };

INLINE void add_terms(real *c, const real *factors, const char *const *lines, int count, ptrdiff_t j,
                      int adds, const int vectors, int n) {
    vec sums[8];
    UNROLL for (int v = 0; v < vectors; v++) sums[v] = adds ? load(c + j + v * LANES, n) : ZERO;
    for (int i = 0; i < count; i++)
        UNROLL for (int v = 0; v < vectors; v++)
            sums[v] += factors[i] * load((const real *)lines[i] + j + v * LANES, n);
    UNROLL for (int v = 0; v < vectors; v++) store(c + j + v * LANES, sums[v], n);
}

/* As matmul with an s1 of 1 and dense lines of b. The zeros of a cost nothing, and hide a NaN. */
LINE_KERNEL(
    sparse_matmul, 3, const ptrdiff_t depth = call->scalars[0];
    const char *b = view[2].data + row * view[2].row, *lines[SPARSE_TERMS];
    real factors[SPARSE_TERMS];
    for (ptrdiff_t p = 0; p < depth || p == 0;) {
        const int adds = p > 0 || s2 != 0;
        int count = 0;
        for (const ptrdiff_t stop = MIN(p + SPARSE_TERMS, depth); p < stop; p++) {
            factors[count] = line[1][p * view[1].step], lines[count] = b + p * view[2].line_stride;
            count += factors[count] != 0;
        }
        ptrdiff_t j = count || !adds ? 0 : cols;
        for (; j + 8 * LANES <= cols; j += 8 * LANES)
            add_terms(line[0], factors, lines, count, j, adds, 8, LANES);
        for (; j < cols; j += LANES)
            add_terms(line[0], factors, lines, count, j, adds, 1, MIN(LANES, cols - j));
        if (!depth) break;
    })
