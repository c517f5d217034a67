/* Products whose operands are not packed in advance. Both are copied, a block at a time, to where
   the tiles read them without a miss:

       a slice of a panel of b   LARGE_DEPTH x PANEL           first-level cache
       a block of a              LARGE_ROWS x LARGE_DEPTH      second-level cache
       a block of b              LARGE_DEPTH x LARGE_COLUMNS   third-level cache */

enum { LARGE_DEPTH = VECTOR_BYTES == 64 ? 128 : 1024 / sizeof(real) };
enum { LARGE_ROWS = 36 * TILE_ROWS, LARGE_COLUMNS = 1024, FRESH_COLUMNS = 128 };
enum { DEEP_ROW = LARGE_DEPTH + LINE };

/* How far apart the copied rows of a lie: an odd number of cache lines, so that a tile's rows fall
   into different sets. All but shallow products share one distance, which their tile has built in. */
INLINE ptrdiff_t copied_row(ptrdiff_t k) {
    return k > LARGE_DEPTH / 4 ? DEEP_ROW : ((k + LINE - 1) / LINE | 1) * LINE;
}

INLINE ptrdiff_t room_for_b(ptrdiff_t n, ptrdiff_t k) {
    return MIN(k, LARGE_DEPTH) * ((MIN(n, LARGE_COLUMNS) + PANEL - 1) / PANEL * PANEL);
}

/* In whole cache lines, so that threads share none. */
static ptrdiff_t large_scratch(ptrdiff_t m, ptrdiff_t n, ptrdiff_t k) {
    const ptrdiff_t room = room_for_b(n, k) + (MIN(m, LARGE_ROWS) + TILE_ROWS) * copied_row(k);
    return (room + LINE - 1) / LINE * 64;
}

/* Rows stay rows. A transposed a becomes strips of TILE_ROWS rows, each column after column. */
static void copy_block_of_a(real *to, ptrdiff_t to_row, const real *a, ptrdiff_t m, ptrdiff_t depth,
                            ptrdiff_t a_row, ptrdiff_t a_col) {
    if (a_col == 1) {
        for (ptrdiff_t i = 0; i < m; i++) memcpy(to + i * to_row, a + i * a_row, depth * sizeof(real));
        return;
    }
    for (ptrdiff_t p = 0; p < depth; p++) {
        const real *column = a + p * a_col;
        for (ptrdiff_t i = 0; i < m; i += LINE) __builtin_prefetch(column + 4 * a_col + i * a_row);
        ptrdiff_t top = 0;
        for (; top + TILE_ROWS <= m && a_row == 1; top += TILE_ROWS)
            memcpy(to + top * to_row + p * TILE_ROWS, column + top, TILE_ROWS * sizeof(real));
        for (ptrdiff_t i = top; i < m; i++)
            to[i / TILE_ROWS * TILE_ROWS * to_row + p * TILE_ROWS + i % TILE_ROWS] = column[i * a_row];
    }
}

static void tile_of_rows(const tile *t) { multiply_tile(t, TILE_ROWS, TILE_VECTORS, DEEP_ROW, 1); }
static void tile_of_strip(const tile *t) { multiply_tile(t, TILE_ROWS, TILE_VECTORS, 1, TILE_ROWS); }

/* `m` rows of c by one packed panel of b, in `t`. Meanwhile it fetches the next panel. */
INLINE void multiply_panel(tile t, ptrdiff_t copy_row, ptrdiff_t m, ptrdiff_t cols) {
    const ptrdiff_t width = whole_vectors(cols), c_row = t.c_row;
    void (*const whole_tile)(const tile *) = t.a_col != 1          ? tile_of_strip
                                             : t.a_row == DEEP_ROW ? tile_of_rows
                                                                   : tiles[TILE_ROWS - 1][TILE_VECTORS - 1];
    const char *next_panel = (const char *)(t.b + t.depth * PANEL);
    const ptrdiff_t panel_bytes = t.depth * PANEL * sizeof(real);
    t.last_lanes = LANES - (width - cols);
    for (ptrdiff_t top = 0, fetched = 0; top < m; top += TILE_ROWS) {
        const ptrdiff_t rows = MIN(TILE_ROWS, m - top);
        for (ptrdiff_t i = 0; i < rows; i++)
            UNROLL for (int j = 0; j < PANEL + LINE - 1; j += LINE)
                __builtin_prefetch(t.c + i * c_row + MIN(j, PANEL - 1), 1);
        t.prefetch = fetched < panel_bytes ? (fc_stream){next_panel + fetched, 64}
                                           : (fc_stream){(const char *)t.b, 0};
        fetched += lines_fetched_by(&t) * 64;
        (rows == TILE_ROWS && width == PANEL ? whole_tile : tiles[rows - 1][width / LANES - 1])(&t);
        t.a += TILE_ROWS * copy_row, t.c += TILE_ROWS * c_row;
        if (t.addend) t.addend += TILE_ROWS * t.addend_row;
    }
}

INLINE ptrdiff_t even_share(ptrdiff_t total, ptrdiff_t most, ptrdiff_t unit) {
    const ptrdiff_t count = (total + most - 1) / most;
    return count ? ((total + count - 1) / count + unit - 1) / unit * unit : 1;
}

/* Products that have one b, which is a plain matrix with these strides. */
static void multiply_large(const fc_product *products, ptrdiff_t count, ptrdiff_t b_row,
                           ptrdiff_t b_col, char *scratch, int (*must_stop)(void)) {
    const ptrdiff_t n = products->n, k = products->k, copy_row = copied_row(k);
    const ptrdiff_t columns = even_share(n, LARGE_COLUMNS, PANEL), slice = even_share(k, LARGE_DEPTH, 1);
    real *const block_of_b = (real *)scratch, *const block_of_a = block_of_b + room_for_b(n, k);
    for (ptrdiff_t first = 0; first < n; first += columns)
        for (ptrdiff_t done = 0; done < k || done == 0; done += slice) {
            const ptrdiff_t depth = MIN(slice, k - done), last = MIN(first + columns, n);
            const real *b = (const real *)products->b + done * b_row;
            ptrdiff_t packed = first;
            for (const fc_product *p = products; p < products + count; p++) {
                const ptrdiff_t rows = even_share(p->m, LARGE_ROWS, TILE_ROWS);
                const real *addend = (const real *)(done ? p->c : p->addend);
                tile t = {.a = block_of_a, .a_row = p->a_col == 1 ? copy_row : 1,
                          .a_col = p->a_col == 1 ? 1 : TILE_ROWS, .c_row = p->c_row,
                          .addend_row = done ? p->c_row : p->addend_row, .depth = depth};
                for (ptrdiff_t top = 0; top < p->m; top += rows) {
                    if (must_stop()) return;
                    const ptrdiff_t m = MIN(rows, p->m - top);
                    const real *a = (const real *)p->a + top * p->a_row + done * p->a_col;
                    copy_block_of_a(block_of_a, copy_row, a, m, depth, p->a_row, p->a_col);
                    for (ptrdiff_t left = first; left < last; left += PANEL) {
                        t.b = block_of_b + (left - first) * depth;
                        if (left == packed) {
                            /* Just before their first use, so that they are still near. */
                            packed = MIN(left + FRESH_COLUMNS, last);
                            pack((char *)t.b, (const char *)(b + left * b_col), depth,
                                 packed - left, b_row, b_col);
                        }
                        t.c = (real *)p->c + top * p->c_row + left;
                        t.addend = addend ? addend + top * t.addend_row + left : NULL;
                        multiply_panel(t, copy_row, m, MIN(PANEL, last - left));
                    }
                }
            }
        }
}
