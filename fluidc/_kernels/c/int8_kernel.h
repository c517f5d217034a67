/* One 8-bit product, `fc_multiply_<NAME>`. See int8.h, which includes this once for each. */
#ifndef OFFSET_LEFT
#define OFFSET_LEFT FC_WEIGHT_OFFSET
#endif
#if defined __x86_64__ && !defined IS_PLAIN
#define LARGER(x, y) (eight_bits) _mm256_max_epi32((__m256i)(x), (__m256i)(y))
#else
#define LARGER(x, y) ({ const eight_bits u = x, w = y; (u & (u > w)) | (w & (u <= w)); })
#endif
#define FC_JOIN(first, second) first##_##second
#define FC_NAMED(first, second) FC_JOIN(first, second)
#define OWN(name) FC_NAMED(name, NAME)
#define PART TARGET FC_INLINE
#define ints OWN(fc_ints)
#define floats OWN(fc_floats)

typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

typedef float OWN(fc_eight) __attribute__((vector_size(32), aligned(4)));
typedef int32_t OWN(fc_eight_bits) __attribute__((vector_size(32), aligned(4)));
#define eight OWN(fc_eight)
#define eight_bits OWN(fc_eight_bits)

/* Of each eight, 0, 1, 4 and 5 are a four, as are the others. */
#define FOURS(x) ({ const eight y = x + (eight){x[1], x[0], x[3], x[2], x[5], x[4], x[7], x[6]}; \
                    y + (eight){y[4], y[5], y[6], y[7], y[0], y[1], y[2], y[3]}; })
/* As integers, the sizes of floats are in their order, and NaN comes last. */
#define SIZE(x) ((eight_bits)(x) & INT32_MAX)
/* `sums` gets twice the larger of each four's positive and negative sums. */
#define MEASURE(x)                                                                       \
    do {                                                                                 \
        const eight size = (eight)SIZE(x);                                               \
        sizes = LARGER(sizes, SIZE(x));                                                  \
        sums = LARGER(sums, SIZE(FOURS(size) + (eight)SIZE(FOURS(x))));                  \
    } while (0)

/* The size that gets the code 127. */
PART float OWN(fc_row_bound)(fc_coded_row *coded, const float *a, ptrdiff_t depth) {
    eight_bits sizes = {0}, sums = {0};
#if LANES == 16 && !defined IS_PLAIN
    /* MEASURE, on two eights at once. */
#define WIDE_FOURS(x) ({ const __m512 y = x + _mm512_permute_ps(x, 0xB1); y + _mm512_shuffle_f32x4(y, y, 0xB1); })
    __m512i wide_sizes = {0}, wide_sums = {0};
    for (ptrdiff_t i = 0; i < depth; i += 16) {
        const __m512 x = _mm512_loadu_ps(a + i), size = _mm512_abs_ps(x);
        const __m512 sum = _mm512_abs_ps(WIDE_FOURS(size) + _mm512_abs_ps(WIDE_FOURS(x)));
        wide_sizes = _mm512_max_epi32(wide_sizes, (__m512i)size);
        wide_sums = _mm512_max_epi32(wide_sums, (__m512i)sum);
    }
    sizes = LARGER(_mm512_castsi512_si256(wide_sizes), _mm512_extracti64x4_epi64(wide_sizes, 1));
    sums = LARGER(_mm512_castsi512_si256(wide_sums), _mm512_extracti64x4_epi64(wide_sums, 1));
#else
    for (ptrdiff_t i = 0; i < depth; i += 8) {
        const eight x = *(const eight *)(a + i);
        MEASURE(x);
    }
#endif
    union { int32_t bits; float real; } size = {0}, sum = {0};
    FC_EACH(j, 8) size.bits = sizes[j] > size.bits ? sizes[j] : size.bits;
    FC_EACH(j, 8) sum.bits = sums[j] > sum.bits ? sums[j] : sum.bits;
    /* Rounding may add 2 to a four. */
    const float for_fours = sum.real * (127 / (2 * 253.f));
    coded->fits_in_fours = for_fours <= 1.25f * size.real;
    return coded->fits_in_fours && for_fours > size.real ? for_fours : size.real;
}

/* Returns 0 if the row can have no codes. Compilers vectorise its loop. */
TARGET static int OWN(fc_code_row)(int8_t *restrict codes, fc_coded_row *coded, const float *restrict a,
                                   ptrdiff_t depth) {
    const float bound = OWN(fc_row_bound)(coded, a, depth);
    if (!fc_has_codes(bound)) return 0;
    const float factor = bound ? 127 / bound : 0, to_integer = 0x1.8p23f;
    uint32_t sum = 0;
    for (int i = 0; i < (int)depth; i++) {
        const float rounded = a[i] * (fc_sign_of_row(i) > 0 ? factor : -factor) + to_integer;
        uint32_t bits;
        memcpy(&bits, &rounded, 4);
        codes[i] = bits, sum += bits - 0x4B400000;
    }
    coded->scale = bound / 127, coded->sum = sum;
    return 1;
}

/* Writes a vector of c from column `j` on, or as much of it as there is. */
PART void OWN(fc_store)(const fc_product *p, const fc_coded_row *coded, ptrdiff_t j,
                        const float *column_scales, ints sums) {
    const ptrdiff_t count = p->n - j;
    float *c = (float *)p->c + coded->row * p->c_row + j;
    const float *addend = p->addend ? (const float *)p->addend + coded->row * p->addend_row + j : NULL;
    const floats scales = *(const floats *)column_scales * coded->scale;
    floats result = {0};
    if (addend && count >= LANES) result = *(const floats *)addend;
    else if (addend && count > 0) memcpy(&result, addend, count * sizeof(float));
    result += __builtin_convertvector(sums, floats) * scales;
    if (count >= LANES) *(floats *)c = result;
    else if (count > 0) memcpy(c, &result, count * sizeof(float));
}

PART ints OWN(fc_four_codes)(const int8_t *codes) {
    int32_t four;
    memcpy(&four, codes, 4);
    return four + (ints){0};
}

PART void OWN(fc_tile)(const fc_product *p, const int8_t *codes, const fc_coded_row *coded,
                       ptrdiff_t left, const int rows, const int vectors, const int in_fours) {
    const ptrdiff_t depth = fc_padded_depth(p->k), column_bytes = fc_int8_column_bytes(p->k);
    const fc_int8_panel *panels[VECTORS];
    ints sums[4][VECTORS];
#define LANE(v) (v * LANES % FC_INT8_PANEL)
    FC_EACH(v, vectors) panels[v] = (const void *)(p->b + (left + v * LANES - LANE(v)) * column_bytes);
    FC_EACH(i, rows) FC_EACH(v, vectors) sums[i][v] = -OFFSET_LEFT * coded[i].sum + (ints){0};
    for (ptrdiff_t group = 0; group < depth / 4; group += 2) {
        ints b[2][VECTORS];
        FC_EACH(g, 2) FC_EACH(v, vectors) b[g][v] = *(const ints *)panels[v]->codes[group + g][LANE(v)];
        FC_EACH(i, rows) {
            const int8_t *own = codes + i * depth + 4 * group;
            const ints a = OWN(fc_four_codes)(own), next_a = OWN(fc_four_codes)(own + 4);
#ifdef DOT_IN_FOURS
            if (in_fours) {
                FC_EACH(v, vectors) sums[i][v] = DOT_IN_FOURS(sums[i][v], b[0][v], a, b[1][v], next_a);
                continue;
            }
#endif
            FC_EACH(v, vectors) sums[i][v] = DOT(sums[i][v], b[0][v], a);
            FC_EACH(v, vectors) sums[i][v] = DOT(sums[i][v], b[1][v], next_a);
        }
    }
    FC_EACH(i, rows) FC_EACH(v, vectors)
        OWN(fc_store)(p, coded + i, left + v * LANES, panels[v]->scales + LANE(v), sums[i][v]);
#undef LANE
}

PART void OWN(fc_rows)(const fc_product *p, const int8_t *codes, const fc_coded_row *coded,
                       ptrdiff_t left, const int rows, const int vectors) {
    int in_fours = 0;
#ifdef DOT_IN_FOURS
    in_fours = 1;
    FC_EACH(i, rows) in_fours &= coded[i].fits_in_fours;
#endif
    if (in_fours) OWN(fc_tile)(p, codes, coded, left, rows, vectors, 1);
    else OWN(fc_tile)(p, codes, coded, left, rows, vectors, 0);
}

PART void OWN(fc_columns)(const fc_product *p, const int8_t *codes, const fc_coded_row *coded,
                          ptrdiff_t count, ptrdiff_t left, const int vectors) {
    for (; count >= 4; count -= 4, coded += 4, codes += 4 * fc_padded_depth(p->k))
        OWN(fc_rows)(p, codes, coded, left, 4, vectors);
    if (count == 3) OWN(fc_rows)(p, codes, coded, left, 3, vectors);
    if (count == 2) OWN(fc_rows)(p, codes, coded, left, 2, vectors);
    if (count == 1) OWN(fc_rows)(p, codes, coded, left, 1, vectors);
}

TARGET static void OWN(fc_multiply)(const fc_product *p) {
    enum { WIDE = VECTORS * LANES };
    _Alignas(64) int8_t codes[fc_room_for_codes(p->k)];
    fc_coded_row coded[FC_INT8_ROWS];
    const ptrdiff_t depth = fc_padded_depth(p->k), whole = p->n / WIDE * WIDE;
    const ptrdiff_t fits_all = FC_INT8_ROWS * depth <= (ptrdiff_t)sizeof codes;
    const ptrdiff_t most = fits_all ? FC_INT8_ROWS : sizeof codes / depth;
    for (ptrdiff_t row = 0; row < p->m;) {
        const ptrdiff_t count = fc_code_rows(p, &row, most, codes, depth, coded, OWN(fc_code_row));
        for (ptrdiff_t done = 0; done < whole; done += WIDE)
            OWN(fc_columns)(p, codes, coded, count, p->last_panel_first ? whole - done - WIDE : done, VECTORS);
        for (ptrdiff_t left = whole; left < p->n; left += FC_INT8_PANEL)
            OWN(fc_columns)(p, codes, coded, count, left, FC_INT8_PANEL / LANES);
    }
}

#undef NAME
#undef TARGET
#undef LANES
#undef VECTORS
#undef DOT_IN_FOURS
#undef IS_PLAIN
#undef LARGER
#undef OFFSET_LEFT
#undef DOT
#undef ints
#undef eight
#undef eight_bits
#undef floats
