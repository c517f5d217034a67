/* One product of whole numbers. See int16.h, which includes this once for each kernel. */
#define PART TARGET static inline __attribute__((always_inline))
#define EACH(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)
#define PANEL (LANES * VECTORS)
#define ints OWN(fc_ints)
#define floats OWN(fc_floats)

typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

static void OWN(fc_pack)(char *packed, const char *b, ptrdiff_t k, ptrdiff_t n, ptrdiff_t b_row, ptrdiff_t b_col) {
    fc_pack_pairs(packed, b, k, n, b_row, b_col, PANEL);
}

/* Writes a vector of c from column `j` on, or as much of it as there is. */
PART void OWN(fc_store)(const fc_product *p, ptrdiff_t row, ptrdiff_t j, ints sums) {
    const ptrdiff_t count = p->n - j;
    float *c = (float *)p->c + row * p->c_row + j;
    const float *addend = p->addend ? (const float *)p->addend + row * p->addend_row + j : NULL;
    floats result = __builtin_convertvector(sums, floats);
    if (count >= LANES) {
        if (addend) result += *(const floats *)addend;
        *(floats *)c = result;
        return;
    }
    for (ptrdiff_t i = 0; i < count; i++) c[i] = addend ? result[i] + addend[i] : result[i];
}

/* `a` has the rows of c from `top` on, in pairs. */
PART void OWN(fc_tile)(const fc_product *p, const int16_t *a, ptrdiff_t top, ptrdiff_t left, const int rows,
                       const int vectors) {
    const ptrdiff_t pairs = (p->k + 1) / 2;
    const ints *b = (const ints *)(p->b + left * fc_int16_column_bytes(p->k));
    ints sums[FC_INT16_TILE_ROWS][VECTORS];
    EACH(i, rows) EACH(v, vectors) sums[i][v] = (ints){0};
    for (ptrdiff_t pair = 0; pair < pairs; pair++, a += 2, b += VECTORS) {
        ints weights[VECTORS];
        EACH(v, vectors) weights[v] = b[v];
        __builtin_prefetch(b + pairs * VECTORS, 0, 2);
        EACH(i, rows) {
            int32_t two;
            memcpy(&two, a + 2 * i * pairs, 4);
            const ints factor = two + (ints){0};
            EACH(v, vectors) sums[i][v] = DOT(sums[i][v], weights[v], factor);
        }
    }
    EACH(i, rows) EACH(v, vectors) OWN(fc_store)(p, top + i, left + v * LANES, sums[i][v]);
}

PART void OWN(fc_columns)(const fc_product *p, const int16_t *a, ptrdiff_t top, ptrdiff_t count, ptrdiff_t left,
                          const int vectors) {
    const ptrdiff_t depth = (p->k + 1) / 2 * 2;
    ptrdiff_t i = 0;
    for (; count - i >= 6 && count - i != 8; i += 6) OWN(fc_tile)(p, a + i * depth, top + i, left, 6, vectors);
    for (; count - i >= 4; i += 4) OWN(fc_tile)(p, a + i * depth, top + i, left, 4, vectors);
    for (; i < count; i++) OWN(fc_tile)(p, a + i * depth, top + i, left, 1, vectors);
}

TARGET static void OWN(fc_multiply)(const fc_product *p) {
    _Alignas(64) int16_t block[FC_INT16_BLOCK];
    const ptrdiff_t k = p->k, depth = (k + 1) / 2 * 2;
    const ptrdiff_t most = 48 * depth <= FC_INT16_BLOCK ? 48 : FC_INT16_BLOCK / depth;
    for (ptrdiff_t top = 0; top < p->m; top += most) {
        const ptrdiff_t count = p->m - top < most ? p->m - top : most;
        for (ptrdiff_t i = 0; i < count; i++) {
            const float *a = (const float *)p->a + (top + i) * p->a_row;
            int16_t *own = block + i * depth;
            if (p->a_col == 1) for (ptrdiff_t j = 0; j < k; j++) own[j] = fc_whole_number(a[j]);
            else for (ptrdiff_t j = 0; j < k; j++) own[j] = fc_whole_number(a[j * p->a_col]);
            if (depth > k) own[k] = 0;
        }
        for (ptrdiff_t left = 0; left < p->n; left += PANEL)
            if (p->n - left > PANEL / 2) OWN(fc_columns)(p, block, top, count, left, VECTORS);
            else OWN(fc_columns)(p, block, top, count, left, VECTORS / 2);
    }
}

#undef OWN
#undef TARGET
#undef LANES
#undef VECTORS
#undef PANEL
#undef DOT
#undef ints
#undef floats
