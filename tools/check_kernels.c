/* Compares the C kernels with plain loops. It needs no Python, so it runs on an emulated CPU. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "float_mode.h"
#include "kernels.h"

enum { ROWS = 3, WIDEST = 70, STRIDE = WIDEST + 1, LARGEST_MATRIX = 1 << 16 };
static const double S0 = -0.25, S1 = 0.75, S2 = 0.5, S3 = 0.125, UNTOUCHED = 12345;

static const fc_kernels *kernels;
static long checks, failures;

static double get(const void *array, ptrdiff_t i) {
    return kernels->itemsize == 4 ? ((const float *)array)[i] : ((const double *)array)[i];
}

static void put(void *array, ptrdiff_t i, double x) {
    if (kernels->itemsize == 4) ((float *)array)[i] = x;
    else ((double *)array)[i] = x;
}

static void randomize(void *array, ptrdiff_t count, double low, double high) {
    for (ptrdiff_t i = 0; i < count; i++) put(array, i, low + (high - low) * rand() / RAND_MAX);
}

static void expect(const char *name, double got, double wanted) {
    double tolerance = (kernels->itemsize == 4 ? 2e-5 : 1e-12) * (1 + fabs(wanted));
    checks++;
    if (fabs(got - wanted) <= tolerance || (isnan(got) && isnan(wanted))) return;
    if (failures++ < 20) printf("%s gave %.9g instead of %.9g\n", name, got, wanted);
}

/* Draws codes and scales as coded_gemm.h lays them out, and sets the transposed b to what they stand for. */
static void draw_codes(char *packed, void *b, ptrdiff_t n, ptrdiff_t k) {
    const ptrdiff_t panel = kernels->format.panel, size = kernels->itemsize;
    for (ptrdiff_t j = 0; j < n; j++) {
        char *own = packed + j / panel * panel * (size + k);
        int8_t *codes = (int8_t *)own + panel * size + j % panel;
        put(own, j % panel, (1 + rand() % 8) / 1024.0);
        for (ptrdiff_t p = 0; p < k; p++) {
            codes[p * panel] = rand() % 255 - 127;
            put(b, j * k + p, codes[p * panel] * get(own, j % panel));
        }
    }
}

enum { PLAIN, TRANSPOSED, CODED, WAYS };

static void check_product(ptrdiff_t m, ptrdiff_t n, ptrdiff_t k, int way) {
    const int transposed = way != PLAIN, is_coded = way == CODED && k > 0;
    static double a[LARGEST_MATRIX], b[LARGEST_MATRIX], packed[LARGEST_MATRIX], c[LARGEST_MATRIX];
    static double bias[STRIDE];
    ptrdiff_t a_row = transposed ? 1 : k, a_col = transposed ? m : 1;
    ptrdiff_t b_row = transposed ? 1 : n, b_col = transposed ? k : 1;
    randomize(a, m * k, -1, 1), randomize(b, k * n, -1, 1), randomize(bias, n, -1, 1);
    put(c, m * n, UNTOUCHED);
    if (is_coded) draw_codes((char *)packed, b, n, k);
    else kernels->format.pack((char *)packed, (char *)b, k, n, b_row, b_col);
    (is_coded ? kernels->multiply_coded : kernels->format.multiply)(&(fc_product){
        .m = m, .n = n, .k = k, .a = (char *)a, .a_row = a_row, .a_col = a_col,
        .b = (char *)packed, .c = (char *)c, .c_row = n, .addend = (char *)bias});
    for (ptrdiff_t i = 0; i < m; i++)
        for (ptrdiff_t j = 0; j < n; j++) {
            double sum = get(bias, j);
            for (ptrdiff_t p = 0; p < k; p++)
                sum += get(a, i * a_row + p * a_col) * get(b, p * b_row + j * b_col);
            expect("the product", get(c, i * n + j), sum);
        }
    expect("the element after the product", get(c, m * n), UNTOUCHED);
}

/* A reference is given every operand's line, and rewrites the outputs' at column j. */
typedef double lines[FC_OPERANDS][STRIDE];
typedef struct {
    const char *name;
    void (*reference)(lines before, lines after, int j, int cols);
    double lowest_input;
} sample;

#define X(k) before[k][j]
#define Y(k) after[k][j]
#define SUM(term) ({ double sum = 0; for (int j = 0; j < cols; j++) sum += term; sum; })
#define SIGMOID(x) (1 / (1 + exp(-(x))))
#define SAMPLES(S)                                                                              \
    S(scale, -3, Y(0) = X(1) * S0 + S1)                                                         \
    S(clip, -3, Y(0) = X(1) < S0 ? S0 : X(1) > S1 ? S1 : X(1))                                  \
    S(sigmoid, -100, Y(0) = SIGMOID(X(1)))                                                      \
    S(tanh, -3, Y(0) = tanh(X(1)))                                                              \
    S(relu, -3, Y(0) = X(1) < 0 ? 0 : X(1))                                                     \
    S(exp, -120, Y(0) = exp(X(1)))                                                              \
    S(sqrt, -1, Y(0) = sqrt(X(1)))                                                              \
    S(div, 1, Y(0) = X(1) / X(2))                                                               \
    S(max, -3, Y(0) = X(1) > X(2) || isnan(X(1)) ? X(1) : X(2))                                 \
    S(min, -3, Y(0) = X(1) < X(2) || isnan(X(1)) ? X(1) : X(2))                                 \
    S(relu_grad, -3, Y(0) = X(1) > 0 ? X(2) : 0)                                                \
    S(gru_reset, -3, Y(0) = SIGMOID(X(2)); Y(1) = Y(0) * X(3))                                  \
    S(gru_update, -3, Y(0) = SIGMOID(X(3)); Y(1) = tanh(X(4));                                  \
      Y(2) = X(5) + ((1 + S0) / 2 - S0 * Y(0)) * (Y(1) - X(5)))                                 \
    S(lstm, -3, Y(0) = SIGMOID(X(6)); Y(1) = tanh(X(7)); Y(2) = SIGMOID(X(8) + S0);             \
      Y(3) = SIGMOID(X(9)); Y(4) = Y(2) * X(10) + Y(0) * Y(1); Y(5) = Y(3) * tanh(Y(4)))        \
    S(adam, 0, Y(1) = X(1) * S1 + X(3) * (1 - S1); Y(2) = X(2) * S2 + X(3) * X(3) * (1 - S2);   \
      Y(0) = X(0) - S0 * Y(1) / (sqrt(Y(2)) + S3))                                              \
    S(sum_cols, -3, after[0][0] = SUM(X(1)) * S0)                                               \
    S(max_cols, -3, if (!j || X(1) > after[0][0] || isnan(X(1))) after[0][0] = X(1))            \
    S(softmax, -3, Y(0) = exp(X(1)) / SUM(exp(X(1))))                                           \
    S(log_softmax, -3, Y(0) = X(1) - log(SUM(exp(X(1)))))                                       \
    S(softmax_grad, 0, Y(0) = X(1) * (X(2) - SUM(X(1) * X(2))))

#define DEFINE(name, lowest, ...) \
    static void plain_##name(lines before, lines after, int j, int cols) { __VA_ARGS__; }
#define LIST(name, lowest, ...) {#name, plain_##name, lowest},
SAMPLES(DEFINE)
static const sample samples[] = {SAMPLES(LIST)};

static void check_row_kernel(const sample *s, int cols) {
    static double arrays[FC_OPERANDS][ROWS * STRIDE];
    static lines before[ROWS], after[ROWS];
    fc_call call = {.rows = ROWS, .line_count = 1, .cols = cols, .scalars = {S0, S1, S2, S3}};
    for (int k = 0; k < FC_OPERANDS; k++) {
        randomize(arrays[k], ROWS * STRIDE, s->lowest_input, 3);
        put(arrays[k], rand() % cols, NAN);
        call.operands[k] = (fc_operand){(char *)arrays[k], STRIDE * kernels->itemsize, 0, 1};
        for (int i = 0; i < ROWS * STRIDE; i++) before[i / STRIDE][k][i % STRIDE] = get(arrays[k], i);
    }
    memcpy(after, before, sizeof after);
    const fc_named_kernel *kernel = kernels->row_kernels;
    while (strcmp(kernel->name, s->name)) kernel++;
    kernel->run(&call);
    for (int row = 0; row < ROWS; row++) {
        for (int j = 0; j < cols; j++) s->reference(before[row], after[row], j, cols);
        for (int k = 0; k < FC_OPERANDS; k++)
            for (int j = 0; j < STRIDE; j++)
                expect(s->name, get(arrays[k], row * STRIDE + j), after[row][k][j]);
    }
}

static void check_float_mode(void) {
    volatile float smallest_normal = 0x1p-126f, half;
    uint64_t mode = fc_flush_denormals();
    half = smallest_normal / 2;
    fc_set_float_mode(mode);
    expect("flushing denormals", half == 0, 1);
    expect("restoring the mode", smallest_normal / 2 > 0, 1);
}

#define EACH(item, array) \
    for (__typeof__(&*array) item = array; item < array + sizeof array / sizeof *array; item++)

int main(void) {
    static const int sizes[] = {1, 2, 3, 4, 5, 7, 16, 17, 33, WIDEST}, depths[] = {0, 1, 9, 333};
    fc_variant variants[3];
    int count = fc_usable_variants(variants);
    for (int i = 0; i < 2 * count; i++) {
        kernels = i % 2 ? variants[i / 2].float64 : variants[i / 2].float32;
        check_float_mode();
        EACH(n, sizes) {
            EACH(s, samples) check_row_kernel(s, *n);
            EACH(m, sizes) EACH(k, depths) for (int w = 0; w < WAYS; w++) check_product(*m, *n, *k, w);
        }
        printf("%s float%td: %ld values checked so far, %ld wrong\n", variants[i / 2].name,
               8 * kernels->itemsize, checks, failures);
    }
    return failures > 0;
}
