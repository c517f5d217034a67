/* Compares each 8-bit product with plain loops. It needs no Python, so it runs on an emulated CPU. */
#include <stdio.h>
#include <stdlib.h>

#include "int8.h"

enum { MOST = 130 };

/* Whole numbers. Each eight of int8_eights.h starts with the largest code, so that nothing is rounded. */
static long wrong_in(fc_int8_kernel kernel, int m, int n, int k) {
    static float a[MOST * MOST], c[MOST * MOST + 1], scales[MOST], balance[MOST];
    static int8_t b[MOST * MOST];
    char *packed = calloc(fc_int8_packed_bytes(k, n), 1);
    for (int i = 0; i < m * k; i++) a[i] = i % k % 16 == 0 ? 127 : i % k % 16 == 2 ? -127 : rand() % 35 - 17;
    for (int i = 0; i < k * n; i++) b[i] = i < n ? 64 : rand() % 129 - 64;
    for (int i = 0; i < MOST; i++) scales[i] = 1, balance[i] = i % 3 ? 1 : -1;
    fc_pack_int8(packed, b, k, n, n, 1, m % 2 ? balance : NULL, scales);
    c[m * n] = -1;
    kernel.multiply(&(fc_product){.m = m, .n = n, .k = k, .a = (char *)a, .a_row = k, .a_col = 1,
                                  .b = packed, .c = (char *)c, .c_row = n});
    long wrong = c[m * n] != -1;
    for (int i = 0; i < m; i++)
        for (int j = 0; j < n; j++) {
            float sum = 0;
            for (int p = 0; p < k; p++) sum += a[i * k + p] * (m % 2 ? balance[p] : 1) * b[p * n + j];
            wrong += c[i * n + j] != sum;
        }
    free(packed);
    return wrong;
}

int main(void) {
    static const int sizes[] = {1, 2, 3, 7, 16, 17, 65, MOST};
    fc_int8_kernel kernels[FC_INT8_KERNELS];
    long failures = 0;
    for (int i = 0, count = fc_int8_kernels(kernels); i < count; i++) {
        for (int size = 0; size < 8 * 8 * 8; size++)
            failures += wrong_in(kernels[i], sizes[size / 64], sizes[size / 8 % 8], sizes[size % 8]);
        printf("int8 %s: %ld wrong so far\n", kernels[i].name, failures);
    }
    return failures > 0;
}
