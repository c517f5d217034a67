/* How a row kernel is written. A row has lines, each of `cols` elements. */

#define LINE_KERNEL(name, count, ...)                                                    \
    static void name##_kernel(const fc_call *call) {                                     \
        const ptrdiff_t rows = call->rows, line_count = call->line_count, cols = call->cols; \
        const real s0 = call->scalars[0], s1 = call->scalars[1];                         \
        const real s2 = call->scalars[2], s3 = call->scalars[3];                         \
        fc_operand view[count];                                                          \
        int dense = 1;                                                                   \
        UNROLL for (int k = 0; k < count; k++) {                                         \
            view[k] = call->operands[k];                                                 \
            dense &= view[k].step != 0;                                                  \
        }                                                                                \
        (void)s0, (void)s1, (void)s2, (void)s3, (void)cols, (void)dense;                 \
        for (ptrdiff_t row = 0; row < rows; row++)                                       \
            for (ptrdiff_t line_index = 0; line_index < line_count; line_index++) {      \
                real *line[count];                                                       \
                UNROLL for (int k = 0; k < count; k++) line[k] =                         \
                    (real *)(view[k].data + row * view[k].row + line_index * view[k].line_stride); \
                __VA_ARGS__                                                              \
            }                                                                            \
    }

/* Runs the statements on each vector of a line: `n` lanes from column `j`. */
#define EACH_VECTOR(...) EACH_VECTOR_IN(0, cols, __VA_ARGS__)
#define EACH_VECTOR_IN(start, stop, ...)                   \
    {                                                      \
        ptrdiff_t j = start;                               \
        for (; j + LANES <= stop; j += LANES) {            \
            const int n = LANES;                           \
            __VA_ARGS__;                                   \
        }                                                  \
        if (j < stop) {                                    \
            const int n = stop - j;                        \
            __VA_ARGS__;                                   \
        }                                                  \
    }

#define IN(k) (dense || view[k].step ? load(line[k] + j, n) : splat(*line[k]))
#define OUT(k, value) store(line[k] + j, value, n)

/* The loop is written twice so that the usual case has no test for broadcasting in it. */
#define POINTWISE(name, count, ...) \
    LINE_KERNEL(name, count, if (dense) EACH_VECTOR(__VA_ARGS__) else EACH_VECTOR(__VA_ARGS__))
#define UNARY(name, result) POINTWISE(name, 2, vec x = IN(1); OUT(0, result))
#define BINARY(name, result) POINTWISE(name, 3, vec x = IN(1); vec y = IN(2); OUT(0, result))
#define TERNARY(name, result) \
    POINTWISE(name, 4, vec x = IN(1); vec y = IN(2); vec z = IN(3); OUT(0, result))
