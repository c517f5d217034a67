/* The packed-weight matrix product: register tiles of up to TILE_ROWS x PANEL. */
#include "upcoming.h"

#if VECTOR_BYTES == 64 || defined __aarch64__
enum { TILE_VECTORS = 4 }; /* 32 registers: 24 sums, 4 of b, and a */
#else
enum { TILE_VECTORS = 2 };
#endif
enum { TILE_ROWS = 6, PANEL = TILE_VECTORS * LANES };
/* A slice of a panel stays in the first-level cache, and a block of a in the second. */
enum { DEPTH_BLOCK = VECTOR_BYTES == 64 ? 128 : 256, A_BLOCK_BYTES = 1 << 17 };
/* A tile prefetches this many cache lines for each two rows of b. */
enum { LINES_PER_PAIR = 256 / DEPTH_BLOCK, LINE = 64 / sizeof(real) };
enum { HAS_NARROW_PANELS = TILE_VECTORS == 2 };

INLINE ptrdiff_t whole_vectors(ptrdiff_t n) { return (n + LANES - 1) / LANES * LANES; }

/* Writes the transpose of a LANES x LANES block, by interleaving its halves log2(LANES) times. */
INLINE void transpose_block(real *to, ptrdiff_t to_row, const real *from, ptrdiff_t from_row) {
#ifdef __clang__
    for (int i = 0; i < LANES; i++)
        for (int j = 0; j < LANES; j++) to[i * to_row + j] = from[j * from_row + i];
#else
    vec x[LANES], y[LANES];
    bits low;
    UNROLL for (int i = 0; i < LANES; i++) low[i] = i / 2 + i % 2 * LANES;
    UNROLL for (int i = 0; i < LANES; i++) x[i] = load(from + i * from_row, LANES);
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            y[2 * i] = __builtin_shuffle(x[i], x[i + LANES / 2], low);
            y[2 * i + 1] = __builtin_shuffle(x[i], x[i + LANES / 2], low + LANES / 2);
        }
        UNROLL for (int i = 0; i < LANES; i++) x[i] = y[i];
    }
    UNROLL for (int i = 0; i < LANES; i++) store(to + i * to_row, x[i], LANES);
#endif
}

static ptrdiff_t column_bytes(ptrdiff_t k) { return k * sizeof(real); }

static void pack(char *packed, const char *source, ptrdiff_t k, ptrdiff_t n, ptrdiff_t b_row,
                 ptrdiff_t b_col) {
    ptrdiff_t first = 0;
    if (b_col == 1) {
        /* Whole panels, a row at a time, which is the order that the hardware prefetches in. */
        first = n / PANEL * PANEL;
        for (ptrdiff_t p = 0; p < k; p++)
            for (ptrdiff_t j = 0; j < first; j += PANEL) {
                const real *from = (const real *)source + p * b_row + j;
                UNROLL for (int v = 0; v < PANEL; v += LINE) __builtin_prefetch(from + 6 * b_row + v);
                real *to = (real *)packed + j * k + p * PANEL;
                UNROLL for (int v = 0; v < PANEL; v += LANES)
                    store(to + v, load(from + v, LANES), LANES);
            }
    }
    for (; first < n; first += PANEL) {
        const real *b = (const real *)source + first * b_col;
        real *panel = (real *)packed + first * k;
        ptrdiff_t cols = MIN(PANEL, n - first), width = whole_vectors(cols);
        if (b_col == 1) {
            for (ptrdiff_t p = 0; p < k; p++)
                for (ptrdiff_t j = 0; j < cols; j += LANES)
                    store(panel + p * width + j, load(b + p * b_row + j, MIN(LANES, cols - j)),
                          LANES);
            continue;
        }
        for (ptrdiff_t j = 0; j < cols; j += LANES) {
            ptrdiff_t p = 0;
            for (; b_row == 1 && j + LANES <= cols && p + LANES <= k; p += LANES) {
                if (p % LINE == 0)
                    UNROLL for (int i = 0; i < LANES; i++)
                        __builtin_prefetch(b + (j + LANES + i) * b_col + p);
                transpose_block(panel + p * width + j, width, b + j * b_col + p, b_col);
            }
            for (; p < k; p++)
                for (ptrdiff_t i = j; i < j + LANES; i++)
                    panel[p * width + i] = i < cols ? b[p * b_row + i * b_col] : 0;
        }
    }
}

typedef struct {
    const real *a, *b, *addend;
    real *c;
    fc_stream prefetch;
    ptrdiff_t a_row, a_col, c_row, addend_row, depth;
    int last_lanes;
} tile;

INLINE void multiply_tile(const tile *t, const int rows, const int vectors, const ptrdiff_t a_row,
                          const ptrdiff_t a_col) {
    /* With few sums, two sets take turns so that no addition waits for the one before. */
    const int sets = rows * vectors <= 4 ? 2 : 1;
    vec sums[2][TILE_ROWS][TILE_VECTORS];
    const real *a = t->a, *b = t->b;
    uintptr_t prefetch = (uintptr_t)t->prefetch.data;
    const ptrdiff_t prefetch_stride = t->prefetch.stride;
    const ptrdiff_t c_row = t->c_row;
    const int last = t->last_lanes;
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int v = 0; v < vectors; v++) sums[0][i][v] = sums[1][i][v] = (vec){0};

#define TILE_STEP(set)                                                                       \
    do {                                                                                     \
        vec row_of_b[TILE_VECTORS];                                                          \
        UNROLL for (int v = 0; v < vectors; v++) row_of_b[v] = load(b + v * LANES, LANES);   \
        UNROLL for (int i = 0; i < rows; i++) {                                              \
            vec factor = splat(a[i * a_row]);                                                \
            UNROLL for (int v = 0; v < vectors; v++) sums[set][i][v] += factor * row_of_b[v]; \
        }                                                                                    \
        a += a_col, b += vectors * LANES;                                                    \
    } while (0)

    for (ptrdiff_t pairs = t->depth / 2; pairs; pairs--) {
        if (rows > 3) {
            UNROLL for (int i = 0; i < LINES_PER_PAIR; i++) {
                __builtin_prefetch((const char *)prefetch, 0, 2);
                prefetch += prefetch_stride;
            }
        }
        TILE_STEP(0);
        TILE_STEP(sets - 1);
    }
    if (t->depth % 2) TILE_STEP(0);

    const real *addend = t->addend;
    const ptrdiff_t addend_row = t->addend_row;
    real *c = t->c;
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int v = 0; v < vectors; v++) {
            int n = v == vectors - 1 ? last : LANES;
            vec sum = sets == 2 ? sums[0][i][v] + sums[1][i][v] : sums[0][i][v];
            if (addend) sum += load(addend + i * addend_row + v * LANES, n);
            store(c + i * c_row + v * LANES, sum, n);
        }
}

#define TILE(rows, vectors)                                  \
    static void tile_##rows##_##vectors(const tile *t) {     \
        multiply_tile(t, rows, MIN(vectors, TILE_VECTORS), t->a_row, t->a_col); \
    }
#define TILES(rows) TILE(rows, 1) TILE(rows, 2) TILE(rows, 3) TILE(rows, 4)
#define TILE_NAMES(rows) {tile_##rows##_1, tile_##rows##_2, tile_##rows##_3, tile_##rows##_4}
TILES(1) TILES(2) TILES(3) TILES(4) TILES(5) TILES(6)
static void (*const tiles[TILE_ROWS][4])(const tile *) = {
    TILE_NAMES(1), TILE_NAMES(2), TILE_NAMES(3), TILE_NAMES(4), TILE_NAMES(5), TILE_NAMES(6)};

/* Up to three rows by several whole panels, over all of k: one narrow panel has too few sums to
   keep the arithmetic busy. Returns the number of columns. */
INLINE ptrdiff_t multiply_flat_tile(const fc_product *p, ptrdiff_t left, const int rows,
                                    const int panels) {
    const ptrdiff_t k = p->k, a_row = p->a_row, a_col = p->a_col;
    const real *a = (const real *)p->a, *b = (const real *)p->b + left * k;
    const int vectors = panels * TILE_VECTORS;
    vec sums[3][4 * TILE_VECTORS];
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int v = 0; v < vectors; v++) sums[i][v] = (vec){0};
    for (const real *end = b + k * PANEL; b < end; a += a_col, b += PANEL) {
        vec factors[3];
        UNROLL for (int i = 0; i < rows; i++) factors[i] = splat(a[i * a_row]);
        UNROLL for (int v = 0; v < vectors; v++) {
            vec weights = load(b + v / TILE_VECTORS * k * PANEL + v % TILE_VECTORS * LANES, LANES);
            UNROLL for (int i = 0; i < rows; i++) sums[i][v] += factors[i] * weights;
        }
    }
    const real *addend = (const real *)p->addend;
    const ptrdiff_t addend_row = p->addend_row, c_row = p->c_row;
    real *c = (real *)p->c + left;
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int v = 0; v < vectors; v++) {
            if (addend) sums[i][v] += load(addend + i * addend_row + left + v * LANES, LANES);
            store(c + i * c_row + v * LANES, sums[i][v], LANES);
        }
    return panels * PANEL;
}

/* As many columns as fill flat tiles; returns their number. */
static ptrdiff_t multiply_few_rows(const fc_product *p) {
    const ptrdiff_t width = (p->m == 1 ? 4 : 2) * PANEL, whole = p->n / width * width;
    for (ptrdiff_t done = 0; done < whole;) {
        const ptrdiff_t left = p->last_panel_first ? whole - done - width : done;
        done += p->m == 1   ? multiply_flat_tile(p, left, 1, 4)
                : p->m == 2 ? multiply_flat_tile(p, left, 2, 2)
                            : multiply_flat_tile(p, left, 3, 2);
    }
    const ptrdiff_t panels_left = (p->n - whole) / PANEL;
    if (panels_left == 3) return whole + multiply_flat_tile(p, whole, 1, 3);
    if (panels_left == 2) return whole + multiply_flat_tile(p, whole, 1, 2);
    return whole;
}

INLINE ptrdiff_t lines_fetched_by(const tile *t) { return t->depth / 2 * LINES_PER_PAIR; }

/* The first tiles each fetch a share of b's next slice, and the others what is upcoming. */
INLINE fc_stream to_prefetch(const fc_product *p, const tile *t, uintptr_t next, ptrdiff_t index) {
    const ptrdiff_t share = lines_fetched_by(t) * 64;
    if (!p->b_is_cached && index * share < t->depth * PANEL * (ptrdiff_t)sizeof(real))
        return (fc_stream){(const char *)(next + index * share), 64};
    const fc_stream upcoming = fc_take_upcoming(p->upcoming, lines_fetched_by(t));
    return upcoming.lines ? upcoming : (fc_stream){(const char *)t->b};
}

/* Rows [top, top + m) of c, over all of k. */
static void multiply_block(const fc_product *p, ptrdiff_t top, ptrdiff_t m) {
    /* Tiles of nearly equal height: 32 rows are 6 + 6 + 5 + 5 + 5 + 5, not five 6s and a 2. */
    const ptrdiff_t count = (m + TILE_ROWS - 1) / TILE_ROWS;
    const ptrdiff_t height = count > 1 ? m / count : m, taller = m - height * count;
    const ptrdiff_t slices = (p->k + DEPTH_BLOCK * 5 / 4 - 1) / (DEPTH_BLOCK * 5 / 4);
    const ptrdiff_t slice = count > 1 && slices > 1 ? (p->k + slices - 1) / slices : p->k;
    const ptrdiff_t panels = (p->n + PANEL - 1) / PANEL;
    const ptrdiff_t turn = p->last_panel_first ? -PANEL : PANEL;
    ptrdiff_t left = p->last_panel_first ? (panels - 1) * PANEL : 0;
    tile t = {.a_row = p->a_row, .a_col = p->a_col, .c_row = p->c_row};
    for (ptrdiff_t panel = 0; panel < panels; panel++, left += turn) {
        const ptrdiff_t cols = MIN(PANEL, p->n - left), width = whole_vectors(cols);
        t.last_lanes = LANES - (width - cols);
        ptrdiff_t done = 0;
        do {
            t.depth = MIN(slice, p->k - done);
            t.b = (const real *)p->b + left * p->k + done * width;
            const ptrdiff_t ahead =
                done + t.depth < p->k ? t.depth * width : turn * p->k - done * width;
            const uintptr_t next = (uintptr_t)t.b + ahead * sizeof(real);
            const real *addend = (const real *)(done ? p->c : p->addend);
            t.addend_row = done ? p->c_row : p->addend_row;
            for (ptrdiff_t i = 0, row = top; i < count; i++) {
                ptrdiff_t rows = height + (i < taller);
                t.a = (const real *)p->a + row * p->a_row + done * p->a_col;
                t.c = (real *)p->c + row * p->c_row + left;
                t.addend = addend ? addend + row * t.addend_row + left : NULL;
                if (rows > 3) t.prefetch = to_prefetch(p, &t, next, i);
                tiles[rows - 1][width / LANES - 1](&t);
                row += rows;
            }
            done += t.depth;
        } while (done < p->k);
    }
}

static void multiply_blocks(const fc_product *p) {
    ptrdiff_t rows = p->m, most = 16 * TILE_ROWS;
    if (rows > most) {
        ptrdiff_t fitting = A_BLOCK_BYTES / sizeof(real) / (p->k + 1) / TILE_ROWS * TILE_ROWS;
        if (fitting > most) most = fitting;
        ptrdiff_t blocks = (p->m + most - 1) / most;
        rows = ((p->m + blocks - 1) / blocks + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS;
    }
    for (ptrdiff_t top = 0; top < p->m; top += rows) multiply_block(p, top, MIN(rows, p->m - top));
}

static void multiply(const fc_product *p) {
    if (HAS_NARROW_PANELS && p->m > 0 && p->m <= 3) {
        const ptrdiff_t done = multiply_few_rows(p);
        fc_product rest = *p;
        rest.n -= done, rest.b += done * p->k * sizeof(real), rest.c += done * sizeof(real);
        if (p->addend) rest.addend += done * sizeof(real);
        if (rest.n) multiply_blocks(&rest);
    } else {
        multiply_blocks(p);
    }
}
