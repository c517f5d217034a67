/* Products with a weight that is kept as 8-bit codes. A slice of it at a time is decoded into the
   first-level cache, where the usual product reads it. The depth must not be 0. */

typedef struct {
    real scales[PANEL];
    int8_t codes[][PANEL];
} coded_panel;

INLINE vec widened(const int8_t *codes) {
#if REAL_BITS == 32 && VECTOR_BYTES == 64
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)codes)));
#elif REAL_BITS == 32 && VECTOR_BYTES == 32
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)codes)));
#else
    return LANEWISE(codes[i]);
#endif
}

/* `depth` rows from `first` on, as `pack` would leave a panel of this many vectors. */
INLINE void decode_panel(real *to, const coded_panel *panel, ptrdiff_t first, ptrdiff_t depth, int vectors) {
    vec scales[TILE_VECTORS];
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) scales[v] = load(panel->scales + v * LANES, LANES);
    for (ptrdiff_t p = first; p < first + depth; p++, to += vectors * LANES)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
            if (v < vectors) store(to + v * LANES, widened(panel->codes[p] + v * LANES) * scales[v], LANES);
}

static void multiply_coded(const fc_product *p) {
    _Alignas(64) real decoded[(24 << 10) / sizeof(real)];
    /* A few rows take several panels at once. */
    const ptrdiff_t width = HAS_NARROW_PANELS && p->m <= 3 ? 4 * PANEL : PANEL;
    const ptrdiff_t depth = even_share(p->k, sizeof decoded / sizeof(real) / width, 1);
    fc_product slice = *p;
    slice.b = (const char *)decoded, slice.b_is_cached = 1, slice.last_panel_first = 0;
    for (ptrdiff_t left = 0; left < p->n; left += width) {
        slice.n = MIN(p->n - left, width), slice.c = p->c + left * sizeof(real);
        slice.addend = p->addend ? p->addend + left * sizeof(real) : NULL, slice.addend_row = p->addend_row;
        for (ptrdiff_t first = 0; first < p->k; first += depth) {
            slice.k = MIN(p->k - first, depth), slice.a = p->a + first * p->a_col * sizeof(real);
            for (ptrdiff_t j = 0; j < slice.n; j += PANEL) {
                const coded_panel *panel = (const void *)(p->b + (left + j) * (sizeof(real) + p->k));
                real *const to = decoded + j * slice.k;
                if (j + PANEL <= slice.n) decode_panel(to, panel, first, slice.k, TILE_VECTORS);
                else decode_panel(to, panel, first, slice.k, whole_vectors(slice.n - j) / LANES);
            }
            multiply(&slice);
            slice.addend = slice.c, slice.addend_row = slice.c_row;
        }
    }
}
