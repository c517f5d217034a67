/* The fastest 8-bit product for AVX2, which has no instruction that adds bytes' products in 32 bits.
   See int8.h.

   It adds eight products in 16 bits before it widens them. Of each sixteen elements of a row, those
   at 0, 1, 4, 5, 8, 9, 12 and 13 are an eight, as are the others. Widening multiplies by a whole
   number at no cost, so each eight has a scale of its own: the least at which its positive codes, and
   its negative ones, add up to no more than 255. Times a weight of up to 128, that fits. */
#define FC_AVX2 __attribute__((target("avx2,fma")))
#define FC_AVX2_PART FC_AVX2 FC_INLINE
#define FC_LOWER(x) _mm256_castps256_ps128((__m256)(x))
#define FC_UPPER(x) _mm256_extractf128_ps((__m256)(x), 1)

/* The codes of this many rows stay in the first-level cache. */
enum { FC_AVX2_ROWS = 16 };

typedef struct {
    int8_t codes[16];
    /* The scales of the two eights, as multiples of the row's. */
    int16_t multiples[2];
} fc_sixteen;

/* Combines the four elements of `x` that belong to each eight. Gives each result twice. */
#define FC_OVER_EIGHTS(combine, x)                                       \
    ({                                                                   \
        const __m256 whole = x;                                          \
        const __m128 half = combine(FC_LOWER(whole), FC_UPPER(whole));   \
        combine(half, _mm_permute_ps(half, 0xB1));                       \
    })

FC_AVX2_PART __m256 fc_sizes(__m256 x) { return _mm256_andnot_ps(_mm256_set1_ps(-0.f), x); }

/* For each eight, the least size that may get the code 127. Rounding may add 4 to a sum of codes. */
FC_AVX2_PART __m128 fc_bounds_of_eights(const float *a) {
    const __m256 x = _mm256_loadu_ps(a), y = _mm256_loadu_ps(a + 8);
    const __m128 largest = FC_OVER_EIGHTS(_mm_max_ps, _mm256_max_ps(fc_sizes(x), fc_sizes(y)));
    const __m128 sizes = FC_OVER_EIGHTS(_mm_add_ps, fc_sizes(x) + fc_sizes(y));
    const __m128 sum = FC_OVER_EIGHTS(_mm_add_ps, x - y);
    const __m128 twice_one_sign = sizes + _mm_andnot_ps(_mm_set1_ps(-0.f), sum);
    /* A NaN in the second operand comes through. */
    return _mm_max_ps(largest, twice_one_sign * (127 / (2 * 251.f)));
}

/* The largest power of two at which no sum reaches 2^31. An eight's is within 510 * 64. */
static inline int fc_largest_multiple(ptrdiff_t depth) {
    int multiple = 1 << 13;
    while (multiple * depth > 1 << 19) multiple /= 2;
    return multiple;
}

FC_AVX2 static int fc_code_eights(int8_t *codes, fc_coded_row *coded, const float *a, ptrdiff_t depth) {
    fc_sixteen *const own = (fc_sixteen *)codes;
    /* As integers, the sizes of floats are in their order, and NaN comes last. */
    __m128i bounds = {0};
    for (ptrdiff_t i = 0; i < depth / 16; i++) {
        const __m128i found = (__m128i)fc_bounds_of_eights(a + 16 * i);
        _mm_storeu_si128((__m128i *)own[i].codes, found);
        bounds = _mm_max_epu32(bounds, found);
    }
    const float bound = ((__m128)_mm_max_epu32(bounds, _mm_shuffle_epi32(bounds, 0x4E)))[0];
    if (!fc_has_codes(bound)) return 0;
    const float most = fc_largest_multiple(depth);
    const float to_multiples = bound ? most / bound : 0;
    __v8si sums = {0};
    for (ptrdiff_t i = 0; i < depth / 16; i++) {
        /* The first loop left the bounds where the codes go. */
        __m256 multiples = _mm256_ceil_ps(_mm256_broadcast_ps((const __m128 *)own[i].codes) * to_multiples);
        multiples = _mm256_min_ps(_mm256_max_ps(multiples, _mm256_set1_ps(1)), _mm256_set1_ps(most));
        const __m256 factors = 127 * to_multiples / multiples;
        const __m256i x = _mm256_cvtps_epi32(_mm256_loadu_ps(a + 16 * i) * factors);
        const __m256i y = _mm256_cvtps_epi32(_mm256_loadu_ps(a + 16 * i + 8) * -factors);
        const __m256i whole = _mm256_cvtps_epi32(multiples), halves = _mm256_packs_epi32(x, y);
        const __m128i bytes = _mm_packs_epi16((__m128i)FC_LOWER(halves), (__m128i)FC_UPPER(halves));
        const __m128i both = _mm_shuffle_epi8((__m128i)FC_LOWER(whole), _mm_cvtsi32_si128(0x09080100));
        _mm_storeu_si128((__m128i *)own[i].codes, _mm_shuffle_epi32(bytes, 0xD8));
        memcpy(own[i].multiples, &both, sizeof own[i].multiples);
        sums += (__v8si)_mm256_madd_epi16(_mm256_add_epi32(x, y), whole);
    }
    coded->scale = bound / most / 127;
    coded->sum = sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7];
    return 1;
}

/* Keeps the compiler from regrouping the sums, for which it has no registers. */
#define FC_KEEP(x) __asm__ volatile("" : "+x"(x))

FC_AVX2_PART void fc_add_sixteen(__m256i sums[2], const __m256i b[4][2], const fc_sixteen *a) {
    __m256i eights[2];
    FC_EACH(group, 4) {
        const __m256i codes = (__m256i)fc_four_codes_avx2(a->codes + 4 * group);
        FC_EACH(v, 2) {
            const __m256i pairs = _mm256_maddubs_epi16(b[group][v], codes);
            eights[v] = group ? _mm256_add_epi16(eights[v], pairs) : pairs;
            FC_KEEP(eights[v]);
        }
    }
    const __m256i multiples = (__m256i)fc_four_codes_avx2((const int8_t *)a->multiples);
    FC_EACH(v, 2) sums[v] = _mm256_add_epi32(sums[v], _mm256_madd_epi16(eights[v], multiples));
}

FC_AVX2_PART void fc_store_panel(const fc_product *p, const fc_coded_row *coded, ptrdiff_t left,
                                 const float *scales, const __m256i sums[2]) {
    float *const c = (float *)p->c + coded->row * p->c_row + left;
    const float *const addend = p->addend ? (const float *)p->addend + coded->row * p->addend_row + left : NULL;
    const int count = FC_MIN(p->n - left, FC_INT8_PANEL), is_whole = count == FC_INT8_PANEL;
    FC_EACH(v, 2) {
        const __m256i mask = (__m256i)((__v8si){0, 1, 2, 3, 4, 5, 6, 7} < count - 8 * v);
        __m256 result = {0};
        if (addend && is_whole) result = _mm256_loadu_ps(addend + 8 * v);
        else if (addend) result = _mm256_maskload_ps(addend + 8 * v, mask);
        /* The row's scale is so small that its product with a column's might underflow. */
        const __m256 scaled = _mm256_cvtepi32_ps(sums[v]) * coded->scale;
        result = _mm256_fmadd_ps(scaled, _mm256_loadu_ps(scales + 8 * v), result);
        if (is_whole) _mm256_storeu_ps(c + 8 * v, result);
        else _mm256_maskstore_ps(c + 8 * v, mask, result);
    }
}

/* Sixteen rows of a panel fill half the registers, and meet each row of a. So the sums are in memory. */
FC_AVX2_PART void fc_multiply_panel_in_eights(const fc_product *p, const int8_t *codes, ptrdiff_t stride,
                                              const fc_coded_row *coded, const ptrdiff_t rows, ptrdiff_t left) {
    const fc_int8_panel *const panel = (const void *)(p->b + left * fc_int8_column_bytes(p->k));
    const ptrdiff_t groups = fc_padded_depth(p->k) / 4;
    __m256i sums[FC_AVX2_ROWS][2];
    for (ptrdiff_t i = 0; i < rows; i++)
        sums[i][0] = sums[i][1] = _mm256_set1_epi32(-FC_WEIGHT_OFFSET * (uint32_t)coded[i].sum);
    for (ptrdiff_t first = 0; first < groups; first += 4, codes += sizeof(fc_sixteen)) {
        __m256i b[4][2];
        FC_EACH(group, 4) FC_EACH(v, 2)
            b[group][v] = _mm256_loadu_si256((const void *)panel->codes[first + group][8 * v]);
        _Pragma("GCC unroll 8") for (ptrdiff_t i = 0; i < rows; i++)
            fc_add_sixteen(sums[i], b, (const fc_sixteen *)(codes + i * stride));
    }
    const fc_product own = *p;
    for (ptrdiff_t i = 0; i < rows; i++) fc_store_panel(&own, coded + i, left, panel->scales, sums[i]);
}

FC_AVX2 static void fc_multiply_in_eights(const fc_product *p) {
    _Alignas(64) int8_t codes[fc_room_for_codes(p->k)];
    fc_coded_row coded[FC_AVX2_ROWS];
    /* An odd number of cache lines, so that the rows fall into different sets. */
    const ptrdiff_t stride = ((fc_padded_depth(p->k) / 16 * sizeof(fc_sixteen) + 63) / 64 | 1) * 64;
    const ptrdiff_t panels = (p->n + FC_INT8_PANEL - 1) / FC_INT8_PANEL;
    const ptrdiff_t most = FC_MIN(FC_AVX2_ROWS, (ptrdiff_t)sizeof codes / stride);
    for (ptrdiff_t row = 0; row < p->m;) {
        const ptrdiff_t count = fc_code_rows(p, &row, most, codes, stride, coded, fc_code_eights);
        for (ptrdiff_t i = 0; i < panels; i++) {
            const ptrdiff_t left = (p->last_panel_first ? panels - 1 - i : i) * FC_INT8_PANEL;
            if (count == 1) fc_multiply_panel_in_eights(p, codes, stride, coded, 1, left);
            else fc_multiply_panel_in_eights(p, codes, stride, coded, count, left);
        }
    }
}
