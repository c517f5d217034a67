/* Products of up to three rows with a b that is not packed. Packing would cost more than the
   product, so b is read once, in the order in which it lies. */

enum { THIN_ROWS = 3, THIN_DEEPEST = 4096 };

/* Adds `depth` rows of b, from row `first` on, to each row of c. */
INLINE void add_rows_of_b(const fc_product *p, ptrdiff_t b_row, ptrdiff_t first, const int rows,
                          const int depth) {
    const real *a = (const real *)p->a + first * p->a_col, *b = (const real *)p->b + first * b_row;
    const real *addend = (const real *)(first ? p->c : p->addend);
    const ptrdiff_t addend_row = first ? p->c_row : p->addend_row, c_row = p->c_row, cols = p->n;
    real *c = (real *)p->c;
    vec factors[THIN_ROWS][8];
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int d = 0; d < depth; d++) factors[i][d] = splat(a[i * p->a_row + d * p->a_col]);
    for (ptrdiff_t j = 0; j < cols; j += LANES) {
        const int n = __builtin_expect(j + LANES <= cols, 1) ? LANES : cols - j;
        vec sums[THIN_ROWS] = {0};
        UNROLL for (int d = 0; d < depth; d++) {
            const vec weights = load(b + d * b_row + j, n);
            UNROLL for (int i = 0; i < rows; i++) sums[i] += factors[i][d] * weights;
        }
        UNROLL for (int i = 0; i < rows; i++) {
            if (addend) sums[i] += load(addend + i * addend_row + j, n);
            store(c + i * c_row + j, sums[i], n);
        }
    }
}

/* Columns [first, first + cols) of c, as dot products with as many dense columns of b. */
INLINE void dot_columns_of_b(const fc_product *p, ptrdiff_t b_col, ptrdiff_t first, const int rows,
                             const int cols) {
    const real *a = (const real *)p->a, *b = (const real *)p->b + first * b_col;
    const real *addend = (const real *)p->addend;
    const ptrdiff_t k = p->k, a_row = p->a_row;
    vec sums[THIN_ROWS][8] = {0};
#define DOT_STEP(n)                                                                          \
    UNROLL for (int j = 0; j < cols; j++) {                                                  \
        const vec weights = load(b + j * b_col + d, n);                                      \
        UNROLL for (int i = 0; i < rows; i++) sums[i][j] += load(a + i * a_row + d, n) * weights; \
    }
    ptrdiff_t d = 0;
    for (; d + LANES <= k; d += LANES) DOT_STEP(LANES)
    if (d < k) DOT_STEP(k - d)
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int j = 0; j < cols; j++)
            ((real *)p->c)[i * p->c_row + first + j] =
                sum_of(sums[i][j]) + (addend ? addend[i * p->addend_row + first + j] : 0);
}

INLINE void multiply_thin(const fc_product *p, ptrdiff_t b_row, ptrdiff_t b_col, const int rows) {
    /* As many lines of b at once as the registers have room for. */
    const int lines = rows == 1 ? 8 : 4;
    ptrdiff_t done = 0;
    if (b_row == 1 && p->a_col == 1) {
        for (; done + lines <= p->n; done += lines) dot_columns_of_b(p, b_col, done, rows, lines);
        for (; done < p->n; done++) dot_columns_of_b(p, b_col, done, rows, 1);
    } else {
        for (; done + lines <= p->k; done += lines) add_rows_of_b(p, b_row, done, rows, lines);
        for (; done < p->k; done++) add_rows_of_b(p, b_row, done, rows, 1);
    }
}

static void multiply_unpacked(const fc_product *p, ptrdiff_t count, ptrdiff_t b_row,
                              ptrdiff_t b_col, char *scratch, int (*must_stop)(void)) {
    const int is_dense = b_col == 1 || (b_row == 1 && p->a_col == 1);
    if (count > 1 || p->m > THIN_ROWS || !p->k || p->k > THIN_DEEPEST || !is_dense)
        multiply_large(p, count, b_row, b_col, scratch, must_stop);
    else if (p->m == 1) multiply_thin(p, b_row, b_col, 1);
    else if (p->m == 2) multiply_thin(p, b_row, b_col, 2);
    else if (p->m == 3) multiply_thin(p, b_row, b_col, 3);
}
