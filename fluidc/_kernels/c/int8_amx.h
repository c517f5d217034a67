/* The 8-bit product on Intel's matrix unit. It codes rows and scales sums as avx512_vnni does, which
   also takes the products that are too thin for a tile, so the bits are the same. See int8.h.

   A tile has 16 lines of 64 bytes: 16 rows of a, or 16 groups of a panel of b, or 16 x 16 sums. */
#include "amx.h"

#define FC_AMX __attribute__((target("avx2,fma,avx512f,avx512bw,avx512vnni,amx-tile,amx-int8")))

enum { FC_TILE_ROWS = 16, FC_TILE_DEPTH = 64, FC_TILE_PANELS = 4, FC_FEWEST_TILE_ROWS = 4 };
enum { FC_CACHED_CODES = 1 << 19 };

/* Up to 16 rows by up to four panels. The last tile of a panel may reach past it, by less than
   FC_INT8_SLACK, where it meets codes of zero. */
FC_AMX static inline void fc_multiply_tiles(const fc_product *p, const int8_t *codes, ptrdiff_t stride,
                                            const fc_coded_row *coded, ptrdiff_t rows, ptrdiff_t left,
                                            int prefetches) {
    const ptrdiff_t panels = (p->n - left + FC_INT8_PANEL - 1) / FC_INT8_PANEL;
    const fc_int8_panel *panel[FC_TILE_PANELS];
    _Alignas(64) int32_t sums[FC_TILE_PANELS][FC_TILE_ROWS][FC_INT8_PANEL];
    for (int v = 0; v < FC_TILE_PANELS; v++) {
        const ptrdiff_t first = left + (v < panels ? v : 0) * FC_INT8_PANEL;
        panel[v] = (const void *)(p->b + first * fc_int8_column_bytes(p->k));
    }
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (ptrdiff_t done = 0; done < p->k; done += FC_TILE_DEPTH) {
        /* Weights too large for the second-level cache would otherwise stall each tile. */
        for (int v = 0; v < FC_TILE_PANELS && prefetches; v++)
            _Pragma("GCC unroll 16") for (int line = 0; line < FC_TILE_ROWS; line++)
                __builtin_prefetch(panel[v]->codes[done / 4 + 2 * FC_TILE_ROWS + line], 0, 2);
        _tile_loadd(4, codes + done, stride);
        _tile_loadd(5, panel[0]->codes[done / 4], 64);
        _tile_dpbsud(0, 4, 5);
        _tile_loadd(6, panel[1]->codes[done / 4], 64);
        _tile_dpbsud(1, 4, 6);
        _tile_loadd(7, panel[2]->codes[done / 4], 64);
        _tile_dpbsud(2, 4, 7);
        _tile_loadd(5, panel[3]->codes[done / 4], 64);
        _tile_dpbsud(3, 4, 5);
    }
    _tile_stored(0, sums[0], 64);
    _tile_stored(1, sums[1], 64);
    _tile_stored(2, sums[2], 64);
    _tile_stored(3, sums[3], 64);
    /* GCC does not know that the tiles' instructions touch memory. */
    __asm__ volatile("" ::"r"(sums) : "memory");
    const fc_product product = *p;
    for (ptrdiff_t i = 0; i < rows; i++) {
        const fc_coded_row row = coded[i];
        _Pragma("GCC unroll 4") for (int v = 0; v < FC_TILE_PANELS; v++) {
            if (v >= panels) break;
            const fc_ints_avx512_vnni total = *(const fc_ints_avx512_vnni *)sums[v][i];
            fc_store_avx512_vnni(&product, &row, left + v * FC_INT8_PANEL, panel[v]->scales,
                                 total - FC_WEIGHT_OFFSET * row.sum);
        }
    }
}

FC_AMX static void fc_multiply_amx(const fc_product *p) {
    enum { WIDE = FC_TILE_PANELS * FC_INT8_PANEL };
    _Alignas(64) int8_t codes[fc_room_for_codes(p->k)];
    fc_coded_row coded[FC_INT8_ROWS];
    /* An odd number of cache lines, so that a tile's rows fall into different sets. */
    const ptrdiff_t stride = ((p->k + FC_TILE_DEPTH - 1) / FC_TILE_DEPTH | 1) * FC_TILE_DEPTH;
    const ptrdiff_t fitting = sizeof codes / stride / FC_TILE_ROWS * FC_TILE_ROWS;
    const ptrdiff_t most = fitting < FC_INT8_ROWS ? fitting : FC_INT8_ROWS;
    if (p->m < FC_FEWEST_TILE_ROWS || !most || !fc_may_use_tiles()) {
        fc_multiply_avx512_vnni(p);
        return;
    }
    __asm__ volatile("ldtilecfg %0" ::"m"(fc_whole_tiles));
    const ptrdiff_t blocks = (p->n + WIDE - 1) / WIDE;
    for (ptrdiff_t row = 0; row < p->m;) {
        const ptrdiff_t count = fc_code_rows(p, &row, most, codes, stride, coded, fc_code_row_avx512_vnni);
        for (ptrdiff_t i = 0; i < count; i++) memset(codes + i * stride + p->k, 0, stride - p->k);
        __asm__ volatile("" ::"r"(codes) : "memory");
        for (ptrdiff_t block = 0; block < blocks; block++) {
            const ptrdiff_t left = (p->last_panel_first ? blocks - 1 - block : block) * WIDE;
            for (ptrdiff_t top = 0; top < count; top += FC_TILE_ROWS) {
                const ptrdiff_t rows = count - top < FC_TILE_ROWS ? count - top : FC_TILE_ROWS;
                const int prefetches = top == 0 && p->k * p->n > FC_CACHED_CODES;
                fc_multiply_tiles(p, codes + top * stride, stride, coded + top, rows, left, prefetches);
            }
        }
    }
    _tile_release();
}
