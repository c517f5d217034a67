/* The kernel for Arm's BFMMLA, which multiplies 2 x 4 of a by 4 x 2 of b.

   Both are kept in squares of four lines by four elements. Four rows of a are a run of squares. A
   panel of b has the first square of each four of its columns, then the second of each. */
#include <arm_neon.h>

#ifdef __clang__
#define FC_ARM __attribute__((target("bf16")))
#else
#define FC_ARM __attribute__((target("arch=armv8.2-a+bf16")))
#endif

enum { FC_ARM_ROWS = 8, FC_ARM_PANEL = 12, FC_SQUARE = 16 };

FC_ARM FC_INLINE float32x4_t fc_low_halves(float32x4_t x, float32x4_t y) {
    return (float32x4_t)vzip1q_f64((float64x2_t)x, (float64x2_t)y);
}

FC_ARM FC_INLINE float32x4_t fc_high_halves(float32x4_t x, float32x4_t y) {
    return (float32x4_t)vzip2q_f64((float64x2_t)x, (float64x2_t)y);
}

/* The square that starts at this line and this depth. It has zeros past their ends. */
FC_ARM FC_INLINE void fc_round_square(fc_bfloat16 *to, const fc_lines *x, ptrdiff_t line, ptrdiff_t p) {
    const float *first = x->data + line * x->line_step + p * x->depth_step;
    float32x4_t lines[4];
    if (__builtin_expect(line + 4 > x->count || p + 4 > x->depth, 0)) {
        float padded[4][4] = {{0}};
        for (ptrdiff_t i = 0; i < 4 && line + i < x->count; i++)
            for (ptrdiff_t j = 0; j < 4 && p + j < x->depth; j++)
                padded[i][j] = first[i * x->line_step + j * x->depth_step];
        FC_EACH(i, 4) lines[i] = vld1q_f32(padded[i]);
    } else if (x->depth_step == 1) {
        FC_EACH(i, 4) lines[i] = vld1q_f32(first + i * x->line_step);
    } else {
        float32x4x2_t mixed[2];
        FC_EACH(i, 2) mixed[i] = vtrnq_f32(vld1q_f32(first + 2 * i * x->depth_step),
                                           vld1q_f32(first + (2 * i + 1) * x->depth_step));
        FC_EACH(i, 2) lines[i] = fc_low_halves(mixed[0].val[i], mixed[1].val[i]);
        FC_EACH(i, 2) lines[i + 2] = fc_high_halves(mixed[0].val[i], mixed[1].val[i]);
    }
    FC_EACH(i, 2) {
        uint16x8_t rounded;
        __asm__("bfcvtn %0.4h, %1.4s\n\tbfcvtn2 %0.8h, %2.4s"
                : "=&w"(rounded) : "w"(lines[2 * i]), "w"(lines[2 * i + 1]));
        vst1q_u16(to + 8 * i, rounded);
    }
}

/* Each `width` lines go to a run of their own, and the runs are `to_line` elements a line apart. It
   reads in the order in which `x` lies. */
FC_ARM FC_INLINE void fc_round_squares(fc_bfloat16 *to, ptrdiff_t to_line, fc_lines x, const ptrdiff_t width) {
    const ptrdiff_t depth = fc_whole(x.depth, 8);
#define SQUARES(first, p) \
    FC_EACH(i, width / 4) fc_round_square(to + first * to_line + p * width + i * FC_SQUARE, &x, first + 4 * i, p)
    if (x.depth_step == 1) {
        for (ptrdiff_t first = 0; first < x.count; first += width)
            for (ptrdiff_t p = 0; p < depth; p += 4) SQUARES(first, p);
        return;
    }
    for (ptrdiff_t p = 0; p < depth; p += 4)
        for (ptrdiff_t first = 0; first < x.count; first += width) {
            FC_EACH(i, 4) __builtin_prefetch(x.data + (p + 8 + i) * x.depth_step + first);
            SQUARES(first, p);
        }
#undef SQUARES
}

FC_ARM static void fc_round_rows_on_arm(fc_bfloat16 *to, ptrdiff_t to_row, fc_lines a) {
    fc_round_squares(to, to_row, a, 4);
}

FC_ARM static void fc_pack_on_arm(char *packed, const char *b, ptrdiff_t k, ptrdiff_t n, ptrdiff_t b_row,
                                  ptrdiff_t b_col) {
    const fc_lines columns = {(const float *)b, n, k, b_col, b_row};
    fc_round_squares((fc_bfloat16 *)packed, fc_whole(k, FC_DEPTH_UNIT), columns, FC_ARM_PANEL);
}

/* Four columns of a row of c, or as many of them as there are. */
FC_ARM FC_INLINE void fc_store_four(const fc_tile *t, ptrdiff_t i, ptrdiff_t j, float32x4_t sums) {
    float *c = t->c + i * t->c_row;
    const float *addend = t->addend ? t->addend + i * t->addend_row : NULL;
    if (__builtin_expect(j + 4 <= t->cols, 1)) {
        vst1q_f32(c + j, addend ? sums + vld1q_f32(addend + j) : sums);
        return;
    }
    FC_EACH(lane, 3) if (j + lane < t->cols) c[j + lane] = sums[lane] + (addend ? addend[j + lane] : 0);
}

/* Each vector of sums is 2 x 2. Graviton 3 starts four a cycle, so it needs about 20 of them. */
FC_ARM FC_INLINE void fc_arm_tile(const fc_tile *t, const int row_pairs) {
    enum { COLUMN_PAIRS = FC_ARM_PANEL / 2 };
    const int sets = row_pairs <= 2 ? 2 : 1;
    const fc_bfloat16 *a[2] = {t->a, t->a + 4 * t->a_row}, *b = t->b;
    fc_stream prefetch = t->prefetch;
    float32x4_t sums[2][FC_ARM_ROWS / 2][COLUMN_PAIRS];
    FC_EACH(i, row_pairs) FC_EACH(j, COLUMN_PAIRS) sums[0][i][j] = sums[1][i][j] = vdupq_n_f32(0);
    for (ptrdiff_t left = t->depth; left > 0; left -= 8) FC_EACH(step, 2) {
        uint16x8_t of_a[FC_ARM_ROWS / 2];
        if (row_pairs > 1) fc_fetch_lines(&prefetch, 1);
        FC_EACH(i, row_pairs) of_a[i] = vld1q_u16(a[i / 2] + i % 2 * 8);
        FC_EACH(j, COLUMN_PAIRS) {
            const uint16x8_t of_b = vld1q_u16(b + 8 * j);
            FC_EACH(i, row_pairs)
                __asm__("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums[step % sets][i][j]) : "w"(of_a[i]), "w"(of_b));
            /* Keeps the compiler from loading all of b first, for which it has no registers. */
            if (j % 2) __asm__ volatile("" ::: "memory");
        }
        a[0] += FC_SQUARE, a[1] += FC_SQUARE, b += 4 * FC_ARM_PANEL;
    }
    const fc_tile own = *t;
    FC_EACH(i, row_pairs) FC_EACH(j, COLUMN_PAIRS / 2) {
        float32x4_t first = sums[0][i][2 * j], second = sums[0][i][2 * j + 1];
        if (sets == 2) first += sums[1][i][2 * j], second += sums[1][i][2 * j + 1];
        fc_store_four(&own, 2 * i, 4 * j, fc_low_halves(first, second));
        if (2 * i + 1 < own.rows) fc_store_four(&own, 2 * i + 1, 4 * j, fc_high_halves(first, second));
    }
}

FC_ARM static void fc_any_arm_tile(const fc_tile *t) {
    if (t->rows > 6) fc_arm_tile(t, 4);
    else if (t->rows > 4) fc_arm_tile(t, 3);
    else if (t->rows > 2) fc_arm_tile(t, 2);
    else fc_arm_tile(t, 1);
}

static void fc_multiply_on_arm(const fc_product *p) {
    fc_multiply_blocks(p, (fc_tiling){.rows = FC_ARM_ROWS, .panel = FC_ARM_PANEL, .row_unit = 4,
                                      .interleaved_rows = 4, .fetched_lines = 8,
                                      .round_rows = fc_round_rows_on_arm, .multiply = fc_any_arm_tile});
}
