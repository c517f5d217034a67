/* Compares each bfloat16 kernel with plain loops. It needs no Python, so it runs on an emulated CPU. */
#include <math.h>
#include <stdio.h>

#include "bfloat16.h"

static int never(void) { return 0; }

/* Whole numbers, so that any order of summing gives the same. */
static float *drawn(ptrdiff_t count, int bound) {
    float *x = malloc(count * sizeof(float) + !count);
    for (ptrdiff_t i = 0; i < count; i++) x[i] = rand() % (2 * bound + 1) - bound;
    return x;
}

static float rounded(float x) {
    int exponent;
    const float fraction = frexpf(x, &exponent);
    return isfinite(x) ? ldexpf(rintf(fraction * 256), exponent - 8) : x;
}

/* The bits of `ways` choose what is transposed, the addend, and whether b is packed in advance. */
static long wrong_in(fc_bfloat16_kernel kernel, int m, int n, int k, int ways) {
    const fc_format format = {.panel = kernel.panel, .column_bytes = fc_bfloat16_column_bytes,
                              .pack = kernel.pack, .multiply = kernel.multiply};
    float *a = drawn(m * k, ways & 1 ? 600 : 9), *b = drawn(k * n, ways & 1 ? 9 : 600);
    float *c = drawn(m * (n + 1), 9), *addend = drawn(m * n, 9);
    const ptrdiff_t b_row = ways & 2 ? 1 : n, b_col = ways & 2 ? k : 1;
    fc_product p = {.m = m, .n = n, .k = k, .a = (char *)a, .a_row = ways & 4 ? 1 : k,
                    .a_col = ways & 4 ? m : 1, .b = (char *)b, .c = (char *)c, .c_row = n + 1,
                    .addend = ways & 8 ? (char *)addend : NULL, .addend_row = ways & 16 ? n : 0,
                    .last_panel_first = ways & 32};
    if (k && m > 2 && n > 2) a[m * k - 1] = NAN, b[0] = INFINITY;
    for (int i = 0; i < m; i++) c[i * p.c_row + n] = -0.5;
    const ptrdiff_t size = ways & 64 ? fc_block_of_b_bytes(&format, n, k)
                                     : fc_whole(n, kernel.panel) * fc_bfloat16_column_bytes(k);
    char *packed = memset(malloc(size + !size), 255, size);
    if (ways & 64) {
        fc_pack_and_multiply(&format, &p, 1, b_row, b_col, packed, never);
    } else {
        kernel.pack(packed, p.b, k, n, b_row, b_col);
        p.b = packed;
        kernel.multiply(&p);
    }
    for (int i = 0; i < m * k; i++) a[i] = rounded(a[i]);
    for (int i = 0; i < k * n; i++) b[i] = rounded(b[i]);
    long wrong = 0;
    for (int i = 0; i < m; i++) {
        wrong += c[i * p.c_row + n] != -0.5;
        for (int j = 0; j < n; j++) {
            float sum = p.addend ? addend[i * p.addend_row + j] : 0;
            for (int d = 0; d < k; d++) sum += a[i * p.a_row + d * p.a_col] * b[d * b_row + j * b_col];
            const float found = c[i * p.c_row + j];
            wrong += found != sum && !(isnan(found) && isnan(sum));
        }
    }
    free(a), free(b), free(c), free(addend), free(packed);
    return wrong;
}

static long failures_of(fc_bfloat16_kernel kernel) {
    static const int rows[] = {1, 2, 3, 4, 5, 6, 7, 16, 17, 33}, columns[] = {1, 12, 17, 33, 64, 67};
    static const int depths[] = {0, 1, 2, 7, 32, 35};
    static const int large[][3] = {{100, 20, 530}, {13, 70, 300}, {3, 790, 9}, {1, 17, 9000}, {33, 13, 1400}};
    long failures = 0;
    for (int i = 0; i < 10 * 6 * 6; i++)
        failures += wrong_in(kernel, rows[i / 36], columns[i / 6 % 6], depths[i % 6], rand());
    for (int i = 0; i < 5 * 4; i++)
        failures += wrong_in(kernel, large[i / 4][0], large[i / 4][1], large[i / 4][2],
                             (rand() & 57) | (i & 1 ? 64 : 0) | (i & 2 ? 6 : 0));
    return failures;
}

int main(void) {
    fc_bfloat16_kernel kernels[FC_BFLOAT16_KERNELS];
    long failures = 0;
    for (int i = 0, count = fc_bfloat16_kernels(kernels); i < count; i++) {
        if (kernels[i].is_allowed && !kernels[i].is_allowed()) continue;
        failures += failures_of(kernels[i]);
        printf("bfloat16 %s: %ld wrong so far\n", kernels[i].name, failures);
    }
    return failures > 0;
}
