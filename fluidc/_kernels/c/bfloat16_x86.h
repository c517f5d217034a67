/* The kernels for AVX512-BF16 and for AMX. See bfloat16.h, which includes this twice: with the
   instructions, and with a model of them. It defines OWN, TARGET, X86 and, if there is AMX, TILE.

   Both multiply pairs, which are two neighbours along k in 32 bits. A rounded row of a is a run of
   pairs. A panel of b has the first pair of each of its columns, then the second of each. */
#define PART TARGET FC_INLINE

/* The first `count` lanes, where any count will do. */
PART uint16_t OWN(fc_first)(ptrdiff_t count) {
    return count >= 16 ? 0xFFFF : count > 0 ? (1u << count) - 1 : 0;
}

/* Two runs of up to 16 floats, rounded. */
PART fc_words OWN(fc_rounded)(const float *first, ptrdiff_t count, const float *second,
                              ptrdiff_t second_count) {
    return (fc_words)X86(cvtne2ps_pbh)(X86(maskz_loadu_ps)(OWN(fc_first)(second_count), second),
                                       X86(maskz_loadu_ps)(OWN(fc_first)(count), first));
}

/* 16 pairs of one line, of which `depth` elements are left. */
PART fc_words OWN(fc_along)(const float *line, ptrdiff_t depth) {
    if (__builtin_expect(depth >= 32, 1)) return OWN(fc_rounded)(line, 16, line + 16, 16);
    return OWN(fc_rounded)(line, depth, line + 16, depth - 16);
}

/* One pair of each of 16 neighbouring lines, of which `count` are left. */
PART fc_words OWN(fc_across)(const float *first, ptrdiff_t step, ptrdiff_t count, ptrdiff_t depth) {
    static const union { uint16_t each[32]; fc_words all; } in_turn = {{
        0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
        8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31}};
    const fc_words halves = __builtin_expect(count >= 16 && depth >= 2, 1)
        ? OWN(fc_rounded)(first, 16, first + step, 16)
        : OWN(fc_rounded)(first, depth > 0 ? count : 0, first + step, depth > 1 ? count : 0);
    return X86(permutexvar_epi16)(in_turn.all, halves);
}

/* Stores the first `count` lines of the transpose of 16 x 16 pairs. */
TARGET static void OWN(fc_store_transposed)(fc_bfloat16 *to, ptrdiff_t step, const fc_words *lines,
                                            ptrdiff_t count) {
    static const union { uint32_t each[16]; fc_words all; }
        low = {{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}},
        high = {{8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31}};
    fc_words block[16], mixed[16];
    FC_EACH(i, 16) block[i] = lines[i];
    /* Interleaving the halves four times transposes. */
    FC_EACH(round, 4) {
        FC_EACH(i, 8) {
            mixed[2 * i] = X86(permutex2var_epi32)(block[i], low.all, block[i + 8]);
            mixed[2 * i + 1] = X86(permutex2var_epi32)(block[i], high.all, block[i + 8]);
        }
        FC_EACH(i, 16) block[i] = mixed[i];
    }
    FC_EACH(i, 16) if (i < count) *(fc_stored_words *)(to + i * step) = block[i];
}

TARGET static void OWN(fc_round_rows)(fc_bfloat16 *to, ptrdiff_t to_row, fc_lines a) {
    if (a.depth_step == 1) {
        for (ptrdiff_t i = 0; i < a.count; i++)
            for (ptrdiff_t p = 0; p < a.depth; p += 32)
                *(fc_stored_words *)(to + i * to_row + p) = OWN(fc_along)(a.data + i * a.line_step + p, a.depth - p);
        return;
    }
    for (ptrdiff_t p = 0; p < a.depth; p += 32)
        for (ptrdiff_t i = 0; i < a.count; i += 16) {
            fc_words block[16];
            for (ptrdiff_t pair = 0, at = p; pair < 16; pair++, at += 2) {
                const float *first = a.data + at * a.depth_step + i;
                FC_EACH(j, 2) __builtin_prefetch(first + (32 + j) * a.depth_step, 0, 2);
                block[pair] = OWN(fc_across)(first, a.depth_step, a.count - i, a.depth - at);
            }
            OWN(fc_store_transposed)(to + i * to_row + p, to_row, block, a.count - i);
        }
}

PART void OWN(fc_pack_panels)(fc_bfloat16 *to, fc_lines b, const ptrdiff_t panel) {
    const ptrdiff_t depth = fc_whole(b.depth, FC_DEPTH_UNIT);
#define PLACE(p, j) (to + (j) / panel * panel * depth + (p) * panel + (j) % panel * 2)
    if (b.line_step == 1) {
        /* Two rows at a time, which is the order that the hardware prefetches in. */
        for (ptrdiff_t p = 0; p < depth; p += 2)
            for (ptrdiff_t j = 0; j < b.count; j += 16) {
                const float *first = b.data + p * b.depth_step + j;
                FC_EACH(i, 2) __builtin_prefetch(first + (6 + i) * b.depth_step);
                *(fc_stored_words *)PLACE(p, j) = OWN(fc_across)(first, b.depth_step, b.count - j, b.depth - p);
            }
        return;
    }
    for (ptrdiff_t j = 0; j < b.count; j += 16)
        for (ptrdiff_t p = 0; p < depth; p += 32) {
            fc_words block[16];
            for (ptrdiff_t i = 0; i < 16; i++) {
                const float *line = b.data + (j + i) * b.line_step + p;
                FC_EACH(half, 2) __builtin_prefetch(line + 16 * b.line_step + 16 * half, 0, 2);
                block[i] = OWN(fc_along)(line, j + i < b.count ? b.depth - p : 0);
            }
            OWN(fc_store_transposed)(PLACE(p, j), 2 * panel, block, 16);
        }
#undef PLACE
}

/* 16 columns of a row of c, or as many of them as `mask` has. */
PART void OWN(fc_store_sums)(float *c, const float *addend, ptrdiff_t place, fc_floats sums, uint16_t mask) {
    if (addend) sums += X86(maskz_loadu_ps)(mask, addend + place);
    X86(mask_storeu_ps)(c, mask, sums);
}

/* AVX512-BF16. Zen 5 starts two of these a cycle, and each takes six, so it needs 12 sums. */
PART void OWN(fc_vector_tile)(const fc_tile *t, const int rows, const int vectors) {
    const int sets = rows * vectors < 12 ? 2 : 1;
    const fc_bfloat16 *a = t->a, *b = t->b;
    const ptrdiff_t a_row = t->a_row;
    fc_stream prefetch = t->prefetch;
    fc_floats sums[2][6][4];
    FC_EACH(i, rows) FC_EACH(v, vectors) sums[0][i][v] = sums[1][i][v] = (fc_floats){0};
    for (ptrdiff_t left = t->depth; left > 0; left -= 4) FC_EACH(step, 2) {
        fc_words of_b[4];
        if (rows > 3) fc_fetch_lines(&prefetch, 1);
        FC_EACH(v, vectors) of_b[v] = *(const fc_stored_words *)(b + 32 * v);
        FC_EACH(i, rows) {
            int32_t pair;
            memcpy(&pair, a + i * a_row, sizeof pair);
            const fc_pairs of_a = (fc_pairs)X86(set1_epi32)(pair);
            fc_floats *own = sums[step % sets][i];
            FC_EACH(v, vectors) own[v] = X86(dpbf16_ps)(own[v], of_a, (fc_pairs)of_b[v]);
        }
        a += 2, b += 2 * FC_VECTOR_PANEL;
    }
    const fc_tile own = *t;
    const uint16_t last = OWN(fc_first)(own.cols - 16 * (vectors - 1));
    FC_EACH(i, rows) FC_EACH(v, vectors) {
        if (sets == 2) sums[0][i][v] += sums[1][i][v];
        OWN(fc_store_sums)(own.c + i * own.c_row + 16 * v, own.addend, i * own.addend_row + 16 * v,
                           sums[0][i][v], v == vectors - 1 ? last : 0xFFFF);
    }
}

TARGET static void OWN(fc_any_vector_tile)(const fc_tile *t) {
#define CASE(rows, vectors) case rows * 4 + vectors: OWN(fc_vector_tile)(t, rows, vectors); break;
#define CASES(rows) CASE(rows, 1) CASE(rows, 2) CASE(rows, 3) CASE(rows, 4)
    switch (t->rows * 4 + fc_count_of(t->cols, 16)) { CASES(1) CASES(2) CASES(3) CASES(4) CASES(5) CASES(6) }
#undef CASES
#undef CASE
}

TARGET static void OWN(fc_pack_for_vectors)(char *packed, const char *b, ptrdiff_t k, ptrdiff_t n,
                                            ptrdiff_t b_row, ptrdiff_t b_col) {
    OWN(fc_pack_panels)((fc_bfloat16 *)packed, (fc_lines){(const float *)b, n, k, b_col, b_row}, FC_VECTOR_PANEL);
}

TARGET static void OWN(fc_multiply_by_vectors)(const fc_product *p) {
    fc_multiply_blocks(p, (fc_tiling){.rows = 6, .panel = FC_VECTOR_PANEL, .row_unit = 1,
                                      .interleaved_rows = 1, .fetched_lines = 16,
                                      .round_rows = OWN(fc_round_rows), .multiply = OWN(fc_any_vector_tile)});
}

#ifdef TILE
/* AMX. Tiles 0 to 3 are up to 2 x 2 squares of sums, 4 and 5 are of a, and 6 and 7 of b. The rows
   past the last one hold anything, which stays in their own sums. */
PART void OWN(fc_matrix_tile)(const fc_tile *t, const int is_tall, const int is_wide) {
    enum { B_LINE = 4 * FC_MATRIX_PANEL };
    const fc_tile own = *t;
    const ptrdiff_t a_line = 2 * own.a_row;
    fc_stream prefetch = own.prefetch;
    fc_floats sums[32][2];
    /* GCC does not know that the tiles' instructions touch memory. */
    __asm__ volatile("" ::"r"(own.a), "r"(own.b) : "memory");
    TILE(zero, 0);
    if (is_wide) TILE(zero, 1);
    if (is_tall) TILE(zero, 2);
    if (is_tall && is_wide) TILE(zero, 3);
    for (ptrdiff_t p = 0; p < own.depth; p += 32) {
        const fc_bfloat16 *a = own.a + p, *b = own.b + p * FC_MATRIX_PANEL;
        TILE(loadd, 4, a, a_line);
        TILE(loadd, 6, b, B_LINE);
        TILE(dpbf16ps, 0, 4, 6);
        if (is_wide) TILE(loadd, 7, b + 32, B_LINE);
        if (is_wide) TILE(dpbf16ps, 1, 4, 7);
        if (is_tall) TILE(loadd, 5, a + 16 * own.a_row, a_line);
        if (is_tall) TILE(dpbf16ps, 2, 5, 6);
        if (is_tall && is_wide) TILE(dpbf16ps, 3, 5, 7);
        FC_EACH(half, 2) fc_fetch_lines(&prefetch, 16);
    }
    TILE(stored, 0, &sums[0][0], sizeof sums[0]);
    if (is_wide) TILE(stored, 1, &sums[0][1], sizeof sums[0]);
    if (is_tall) TILE(stored, 2, &sums[16][0], sizeof sums[0]);
    if (is_tall && is_wide) TILE(stored, 3, &sums[16][1], sizeof sums[0]);
    __asm__ volatile("" ::"r"(sums) : "memory");
    const uint16_t last = OWN(fc_first)(own.cols - 16 * is_wide);
    for (ptrdiff_t i = 0; i < own.rows; i++) FC_EACH(v, 1 + is_wide)
        OWN(fc_store_sums)(own.c + i * own.c_row + 16 * v, own.addend, i * own.addend_row + 16 * v,
                           sums[i][v], v == is_wide ? last : 0xFFFF);
}

TARGET static void OWN(fc_any_matrix_tile)(const fc_tile *t) {
    if (t->rows > 16 && t->cols > 16) OWN(fc_matrix_tile)(t, 1, 1);
    else if (t->rows > 16) OWN(fc_matrix_tile)(t, 1, 0);
    else if (t->cols > 16) OWN(fc_matrix_tile)(t, 0, 1);
    else OWN(fc_matrix_tile)(t, 0, 0);
}

TARGET static void OWN(fc_pack_for_matrices)(char *packed, const char *b, ptrdiff_t k, ptrdiff_t n,
                                             ptrdiff_t b_row, ptrdiff_t b_col) {
    OWN(fc_pack_panels)((fc_bfloat16 *)packed, (fc_lines){(const float *)b, n, k, b_col, b_row}, FC_MATRIX_PANEL);
}

TARGET static void OWN(fc_multiply_by_matrices)(const fc_product *p) {
    OWN(fc_shape_tiles)();
    fc_multiply_blocks(p, (fc_tiling){.rows = 32, .panel = FC_MATRIX_PANEL, .row_unit = 16,
                                      .interleaved_rows = 1, .fetched_lines = 32,
                                      .round_rows = OWN(fc_round_rows), .multiply = OWN(fc_any_matrix_tile)});
}
#endif

#undef PART
#undef OWN
#undef TARGET
#undef X86
#undef TILE
#undef fc_pairs
