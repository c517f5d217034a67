/* Products in float32 with a weight that is kept as 8-bit codes. A slice of it at a time is decoded
   into the first-level cache, where the usual kernel multiplies by it. */
#include <stdint.h>

#include "kernels.h"
#include "unrolling.h"

/* The panels of the float32 kernels are 8, 16 or 64 wide. */
enum { FC_DECODED_PANEL = 64, FC_DECODED_DEPTH = 96 };

typedef struct {
    float scales[FC_DECODED_PANEL];
    int8_t codes[][FC_DECODED_PANEL];
} fc_coded_panel;

static inline ptrdiff_t fc_coded_column_bytes(ptrdiff_t k) { return sizeof(float) + k; }

/* Writes `depth` rows, from `first` on, as panels that are `width` wide. */
FC_INLINE void fc_decode(float *restrict to, const fc_coded_panel *restrict panel, ptrdiff_t first,
                         ptrdiff_t depth, const int width) {
    for (ptrdiff_t p = 0; p < depth; p++)
        FC_EACH(left, FC_DECODED_PANEL / width)
            for (int j = 0; j < width; j++)
                to[(left * depth + p) * width + j] =
                    panel->codes[first + p][left * width + j] * panel->scales[left * width + j];
}

#if defined __x86_64__ && defined __linux__
__attribute__((target_clones("avx2", "default")))
#endif
static void fc_decode_slice(float *to, const fc_coded_panel *panel, ptrdiff_t first, ptrdiff_t depth, int width) {
    if (width == 8) fc_decode(to, panel, first, depth, 8);
    else if (width == 16) fc_decode(to, panel, first, depth, 16);
    else fc_decode(to, panel, first, depth, FC_DECODED_PANEL);
}

static inline void fc_decode_and_multiply(const fc_product *p, const fc_format *full) {
    _Alignas(64) float decoded[FC_DECODED_DEPTH * FC_DECODED_PANEL], narrow[FC_DECODED_DEPTH * FC_DECODED_PANEL];
    fc_product slice = *p;
    slice.b_is_cached = 1, slice.last_panel_first = 0;
    for (ptrdiff_t left = 0; left < p->n; left += FC_DECODED_PANEL) {
        const fc_coded_panel *panel = (const void *)(p->b + left * fc_coded_column_bytes(p->k));
        slice.n = FC_MIN(p->n - left, FC_DECODED_PANEL), slice.c = p->c + left * sizeof(float);
        slice.addend = p->addend ? p->addend + left * sizeof(float) : NULL, slice.addend_row = p->addend_row;
        for (ptrdiff_t first = 0; first < p->k; first += slice.k) {
            slice.k = FC_MIN(p->k - first, FC_DECODED_DEPTH), slice.a = p->a + first * p->a_col * sizeof(float);
            /* Only the kernel knows how it lays out a last, narrow panel. */
            const int is_narrow = slice.n % full->panel;
            fc_decode_slice(decoded, panel, first, slice.k, is_narrow ? FC_DECODED_PANEL : full->panel);
            if (is_narrow) full->pack((char *)narrow, (char *)decoded, slice.k, slice.n, FC_DECODED_PANEL, 1);
            slice.b = (const char *)(is_narrow ? narrow : decoded);
            full->multiply(&slice);
            slice.addend = slice.c, slice.addend_row = slice.c_row;
        }
    }
}
