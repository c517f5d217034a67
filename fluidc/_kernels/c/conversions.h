/* Copying a block of elements between any two layouts and types, and arithmetic on integers. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { FC_BOOL, FC_UINT8, FC_INT8, FC_INT16, FC_INT32, FC_INT64, FC_FLOAT32, FC_FLOAT64 };

/* Strides are in bytes. */
typedef struct {
    char *data;
    ptrdiff_t row, col;
    int type, itemsize;
} fc_block;

#define FC_EACH(to_type, from_type, value)                                           \
    for (ptrdiff_t i = 0; i < rows; i++) {                                           \
        char *restrict target = to.data + i * to.row;                                \
        const char *restrict source = from.data + i * from.row;                      \
        if (to.col == sizeof(to_type) && from.col == sizeof(from_type))              \
            for (ptrdiff_t j = 0; j < cols; j++) {                                   \
                const from_type x = ((const from_type *)source)[j];                  \
                ((to_type *)target)[j] = value;                                      \
            }                                                                        \
        else                                                                         \
            for (ptrdiff_t j = 0; j < cols; j++) {                                   \
                const from_type x = *(const from_type *)(source + j * from.col);     \
                *(to_type *)(target + j * to.col) = value;                           \
            }                                                                        \
    }                                                                                \
    break

#define FC_FILL(type)                                                                \
    for (ptrdiff_t i = 0; i < rows; i++) {                                           \
        const type x = *(const type *)(from.data + i * from.row);                    \
        for (ptrdiff_t j = 0; j < cols; j++) ((type *)(to.data + i * to.row))[j] = x; \
    }                                                                                \
    return

static void fc_copy_block(fc_block to, fc_block from, ptrdiff_t rows, ptrdiff_t cols) {
    const ptrdiff_t size = to.itemsize;
    if (to.col == size && from.col == size && cols * size >= 256) {
        for (ptrdiff_t i = 0; i < rows; i++)
            memcpy(to.data + i * to.row, from.data + i * from.row, cols * size);
        return;
    }
    if (to.col == size && from.col == 0 && size == 4) { FC_FILL(uint32_t); }
    if (to.col == size && from.col == 0 && size == 8) { FC_FILL(uint64_t); }
    switch (size) {
    case 1: FC_EACH(uint8_t, uint8_t, x);
    case 2: FC_EACH(uint16_t, uint16_t, x);
    case 4: FC_EACH(uint32_t, uint32_t, x);
    default: FC_EACH(uint64_t, uint64_t, x);
    }
}

/* As on x86, a float that an integer cannot hold becomes the lowest one. */
#define FC_WHOLE(type, lowest) (x > (double)(lowest) && x < -(double)(lowest) ? (type)x : (lowest))
#define FC_FROM(from_type, as_int32, as_int64)                     \
    switch (to.type) {                                             \
    case FC_BOOL: FC_EACH(uint8_t, from_type, x != 0);             \
    case FC_UINT8:                                                 \
    case FC_INT8: FC_EACH(uint8_t, from_type, (uint8_t)as_int32);  \
    case FC_INT16: FC_EACH(int16_t, from_type, (int16_t)as_int32); \
    case FC_INT32: FC_EACH(int32_t, from_type, as_int32);          \
    case FC_INT64: FC_EACH(int64_t, from_type, as_int64);          \
    case FC_FLOAT32: FC_EACH(float, from_type, x);                 \
    default: FC_EACH(double, from_type, x);                        \
    }                                                              \
    break

static void fc_convert_block(fc_block to, fc_block from, ptrdiff_t rows, ptrdiff_t cols) {
    if (to.type == from.type) return fc_copy_block(to, from, rows, cols);
    switch (from.type) {
    case FC_BOOL: FC_FROM(uint8_t, (x != 0), (x != 0));
    case FC_UINT8: FC_FROM(uint8_t, x, x);
    case FC_INT8: FC_FROM(int8_t, x, x);
    case FC_INT16: FC_FROM(int16_t, x, x);
    case FC_INT32: FC_FROM(int32_t, x, x);
    case FC_INT64: FC_FROM(int64_t, (int32_t)x, x);
    case FC_FLOAT32: FC_FROM(float, FC_WHOLE(int32_t, INT32_MIN), FC_WHOLE(int64_t, INT64_MIN));
    default: FC_FROM(double, FC_WHOLE(int32_t, INT32_MIN), FC_WHOLE(int64_t, INT64_MIN));
    }
}

/* Each has the name of the row kernel that does the same to floats. Results wrap around. */
#define FC_INTEGER_OPERATIONS(X)                                                               \
    X(add, (uint64_t)x + y) X(sub, (uint64_t)x - y) X(mul, (uint64_t)x * y)                    \
    X(max, x > y ? x : y) X(min, x < y ? x : y) X(abs, x < 0 ? -(uint64_t)x : (uint64_t)x)     \
    X(sign, (x > 0) - (x < 0)) X(relu, x > 0 ? x : 0) X(select, x ? y : z)                     \
    X(greater, x > y) X(greater_equal, x >= y) X(equal, x == y) X(not_equal, x != y)           \
    X(both, x && y) X(either, x || y)                                                          \
    X(div, FC_DIVIDED(-(uint64_t)x, x / y))                                                    \
    X(floordiv, FC_DIVIDED(-(uint64_t)x, x / y - FC_ROUNDS_UP))                                \
    X(mod, FC_DIVIDED(0, x % y + (FC_ROUNDS_UP ? y : 0)))
#define FC_ROUNDS_UP (x % y != 0 && (x < 0) != (y < 0))
#define FC_DIVIDED(by_minus_one, otherwise) \
    (y == 0 ? (uint64_t)(divides_by_zero = 1) : y == -1 ? (uint64_t)(by_minus_one) : (uint64_t)(otherwise))

#define FC_NAME(name, result) #name,
static const char *const fc_integer_names[] = {FC_INTEGER_OPERATIONS(FC_NAME) NULL};
#define FC_NUMBER(name, result) FC_INTEGER_##name,
enum { FC_INTEGER_OPERATIONS(FC_NUMBER) };

/* Returns whether it has divided by zero. */
static int fc_compute_integers(int operation, int64_t *out, const int64_t *xs, const int64_t *ys,
                               const int64_t *zs, ptrdiff_t count) {
    int divides_by_zero = 0;
#define FC_CASE(name, result)                                  \
    case FC_INTEGER_##name:                                    \
        for (ptrdiff_t i = 0; i < count; i++) {                \
            const int64_t x = xs[i], y = ys[i], z = zs[i];     \
            (void)y, (void)z;                                  \
            out[i] = (int64_t)(result);                        \
        }                                                      \
        break;
    switch (operation) { FC_INTEGER_OPERATIONS(FC_CASE) }
    return divides_by_zero;
}
