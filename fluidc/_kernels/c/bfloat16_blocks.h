/* What the bfloat16 kernels share: cutting a product into blocks, and those into tiles.

   A block of a is rounded into a buffer, which stays in the second-level cache. It meets b a slice
   of a panel at a time, which stays in the first. Both are padded with zeros to the same depth. */
#include <stdint.h>
#include <string.h>

#include "kernels.h"
#include "unrolling.h"
#include "upcoming.h"

typedef uint16_t fc_bfloat16;

enum { FC_DEPTH_UNIT = 32, FC_SLICE_BYTES = 32 << 10 };
/* A block of fewer rows is deeper. Its rows are a cache line longer than its depth. */
enum { FC_BLOCK_ROWS = 96, FC_BLOCK_SIZE = FC_BLOCK_ROWS * (512 + FC_DEPTH_UNIT) };
/* A b that is not packed is packed in blocks of this size. */
enum { FC_UNPACKED_DEPTH = 512, FC_UNPACKED_COLUMNS = 768 };

FC_INLINE ptrdiff_t fc_count_of(ptrdiff_t total, ptrdiff_t size) { return (total + size - 1) / size; }
FC_INLINE ptrdiff_t fc_whole(ptrdiff_t total, ptrdiff_t unit) { return fc_count_of(total, unit) * unit; }

/* The size of the fewest, nearly equal pieces. It is a multiple of `unit`, as `most` must be. */
FC_INLINE ptrdiff_t fc_piece(ptrdiff_t total, ptrdiff_t most, ptrdiff_t unit) {
    if (total <= most) return total ? fc_whole(total, unit) : unit;
    return fc_whole(fc_count_of(total, fc_count_of(total, most)), unit);
}

static inline ptrdiff_t fc_bfloat16_column_bytes(ptrdiff_t k) {
    return fc_whole(k, FC_DEPTH_UNIT) * sizeof(fc_bfloat16);
}

/* The rows of a, or the columns of b. One of the two steps is 1. */
typedef struct {
    const float *data;
    ptrdiff_t count, depth, line_step, depth_step;
} fc_lines;

/* c[rows, cols] = addend + a * b. Meanwhile it fetches some lines of `prefetch`. */
typedef struct {
    const fc_bfloat16 *a, *b;
    const float *addend;
    float *c;
    ptrdiff_t a_row, c_row, addend_row, rows, cols, depth;
    fc_stream prefetch;
} fc_tile;

FC_INLINE void fc_fetch_lines(fc_stream *stream, const int count) {
    if (stream->lines <= 0) return;
    FC_EACH(i, count) __builtin_prefetch(stream->data + i * stream->stride, 0, 2);
    stream->data += count * stream->stride, stream->lines -= count;
}

typedef struct {
    /* A tile has up to this many rows and columns, and starts at a multiple of `row_unit`. */
    int rows, panel, row_unit;
    /* How many rows of a take turns in the buffer. */
    int interleaved_rows;
    /* The cache lines that a tile can fetch for each FC_DEPTH_UNIT. */
    int fetched_lines;
    void (*round_rows)(fc_bfloat16 *to, ptrdiff_t to_row, fc_lines rows);
    void (*multiply)(const fc_tile *);
} fc_tiling;

/* A part of a product, whose a has been rounded. */
typedef struct {
    const fc_bfloat16 *a;
    ptrdiff_t a_row, top, rows, first, depth;
} fc_block;

/* One panel of a block. `next` is where the panel after it starts. */
FC_INLINE void fc_multiply_panel(const fc_product *p, const fc_tiling tiling, const fc_block *block,
                                 ptrdiff_t left, const fc_bfloat16 *b, uintptr_t next) {
    const ptrdiff_t units = fc_count_of(block->rows, tiling.row_unit);
    const ptrdiff_t count = fc_count_of(units, tiling.rows / tiling.row_unit);
    /* Tiles of nearly equal height. */
    const ptrdiff_t height = count > 1 ? units / count : units, taller = units - height * count;
    const ptrdiff_t cached = FC_SLICE_BYTES / 2 / tiling.panel / FC_DEPTH_UNIT * FC_DEPTH_UNIT;
    const ptrdiff_t slice = count > 1 ? fc_piece(block->depth, cached, FC_DEPTH_UNIT) : block->depth;
    fc_tile t = {.a_row = block->a_row, .c_row = p->c_row, .cols = FC_MIN(tiling.panel, p->n - left)};
    ptrdiff_t done = 0;
    do {
        const int goes_on = block->first + done > 0;
        const float *addend = (const float *)(goes_on ? p->c : p->addend);
        t.addend_row = goes_on ? p->c_row : p->addend_row;
        t.depth = FC_MIN(slice, block->depth - done), t.b = b + done * tiling.panel;
        /* The first tiles each fetch a share of b's next slice, and the others what is upcoming. A
           few rows have no time for either. */
        const ptrdiff_t share = t.depth / FC_DEPTH_UNIT * tiling.fetched_lines;
        const int is_last = done + t.depth == block->depth;
        uintptr_t ahead = is_last ? next : (uintptr_t)(t.b + t.depth * tiling.panel);
        ptrdiff_t unfetched = p->b_is_cached ? 0 : t.depth * tiling.panel / 32;
        for (ptrdiff_t i = 0, row = 0; i < count; i++, row += t.rows) {
            t.rows = FC_MIN((height + (i < taller)) * tiling.row_unit, block->rows - row);
            t.a = block->a + row * t.a_row + done * tiling.interleaved_rows;
            t.c = (float *)p->c + (block->top + row) * p->c_row + left;
            t.addend = addend ? addend + (block->top + row) * t.addend_row + left : NULL;
            if (block->rows > 3 && unfetched > 0) {
                t.prefetch = (fc_stream){(const char *)ahead, 64, unfetched};
                ahead += 64 * share, unfetched -= share;
            } else if (block->rows > 3) {
                t.prefetch = fc_take_upcoming(p->upcoming, share);
            }
            /* Outside a loop, c is seldom in the cache. */
            for (ptrdiff_t r = 0; r < t.rows && !p->upcoming && !done; r++)
                for (ptrdiff_t j = 0; j < t.cols; j += 16) __builtin_prefetch(t.c + r * t.c_row + j, 1);
            tiling.multiply(&t);
        }
        done += t.depth;
    } while (done < block->depth);
}

FC_INLINE void fc_multiply_blocks(const fc_product *p, const fc_tiling tiling) {
    _Alignas(64) fc_bfloat16 rounded[FC_BLOCK_SIZE];
    const ptrdiff_t rows = fc_piece(p->m, FC_BLOCK_ROWS, tiling.rows);
    const ptrdiff_t deepest = (FC_BLOCK_SIZE / rows - FC_DEPTH_UNIT) / FC_DEPTH_UNIT * FC_DEPTH_UNIT;
    const ptrdiff_t depth = fc_piece(p->k, deepest, FC_DEPTH_UNIT);
    const ptrdiff_t panels = fc_count_of(p->n, tiling.panel);
    const ptrdiff_t panel_size = tiling.panel * fc_whole(p->k, FC_DEPTH_UNIT);
    const ptrdiff_t turn = p->last_panel_first ? -panel_size : panel_size;
    /* An odd number of cache lines, so that a tile's rows fall into different sets. */
    fc_block block = {.a = rounded, .a_row = depth | FC_DEPTH_UNIT};
    for (block.top = 0; block.top < p->m; block.top += rows)
        for (block.first = 0; block.first < p->k || !block.first; block.first += depth) {
            block.rows = FC_MIN(rows, p->m - block.top), block.depth = FC_MIN(depth, p->k - block.first);
            const float *a = (const float *)p->a + block.top * p->a_row + block.first * p->a_col;
            tiling.round_rows(rounded, block.a_row, (fc_lines){a, block.rows, block.depth, p->a_row, p->a_col});
            for (ptrdiff_t i = 0; i < panels; i++) {
                const ptrdiff_t panel = p->last_panel_first ? panels - 1 - i : i;
                const fc_bfloat16 *b = (const fc_bfloat16 *)p->b + panel * panel_size + block.first * tiling.panel;
                const uintptr_t next = (uintptr_t)b + (i + 1 < panels ? turn * 2 : 0);
                fc_multiply_panel(p, tiling, &block, panel * tiling.panel, b, next);
            }
        }
}

/* These two serve a format as `scratch_size` and `multiply_unpacked`, by its other members. */
static inline ptrdiff_t fc_block_of_b_bytes(const fc_format *format, ptrdiff_t n, ptrdiff_t k) {
    const ptrdiff_t columns = fc_whole(FC_MIN(n, FC_UNPACKED_COLUMNS), format->panel);
    return columns * format->column_bytes(FC_MIN(k, FC_UNPACKED_DEPTH));
}

static inline void fc_pack_and_multiply(const fc_format *format, const fc_product *products,
                                        ptrdiff_t count, ptrdiff_t b_row, ptrdiff_t b_col,
                                        char *scratch, int (*must_stop)(void)) {
    const ptrdiff_t n = products->n, k = products->k;
    const ptrdiff_t columns = fc_piece(n, FC_UNPACKED_COLUMNS, format->panel);
    const ptrdiff_t depth = fc_piece(k, FC_UNPACKED_DEPTH, FC_DEPTH_UNIT);
    for (ptrdiff_t left = 0; left < n; left += columns)
        for (ptrdiff_t first = 0; first < k || !first; first += depth) {
            const ptrdiff_t own_n = FC_MIN(columns, n - left), own_k = FC_MIN(depth, k - first);
            format->pack(scratch, products->b + 4 * (first * b_row + left * b_col), own_k, own_n, b_row, b_col);
            for (ptrdiff_t i = 0; i < count; i++) {
                if (must_stop()) return;
                fc_product p = products[i];
                p.n = own_n, p.k = own_k, p.b = scratch;
                p.a += 4 * first * p.a_col, p.c += 4 * left;
                if (p.addend) p.addend += 4 * left;
                if (first) p.addend = p.c, p.addend_row = p.c_row;
                if (p.m > 0) format->multiply(&p);
            }
        }
}
