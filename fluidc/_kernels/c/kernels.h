/* The interface to kernels.c, which is compiled once per instruction set and element type. */
#ifndef FLUIDC_KERNELS_H
#define FLUIDC_KERNELS_H

#include <stddef.h>
#include <stdint.h>

enum { FC_OPERANDS = 14, FC_SCALARS = 4 };

/* A [rows, lines, cols] view. `row` and `line_stride` are strides in bytes, `step` in elements.
   A stride of 0 broadcasts. Only `matmul` and `copy_strided` take a step above 1. */
typedef struct {
    char *data;
    ptrdiff_t row, line_stride, step;
} fc_operand;

/* One call of a row kernel. Outputs come first among the operands. */
typedef struct {
    ptrdiff_t rows, line_count, cols;
    double scalars[FC_SCALARS];
    fc_operand operands[FC_OPERANDS];
} fc_call;

typedef void (*fc_row_kernel)(const fc_call *);

typedef struct {
    const char *name;
    fc_row_kernel run;
} fc_named_kernel;

/* Memory that will soon be needed: cache lines `stride` bytes apart. */
typedef struct {
    const char *data;
    ptrdiff_t stride, lines;
} fc_stream;

/* Products fetch these into the cache while they compute, and use them up as they do. */
typedef struct {
    fc_stream *next, *end;
} fc_upcoming;

/* c[m, n] = addend + a[m, k] * b[k, n], with strides in elements. `b` is packed. `addend` may be
   NULL, c itself, or one row with a stride of 0. */
typedef struct {
    ptrdiff_t m, n, k;
    const char *a;
    ptrdiff_t a_row, a_col;
    const char *b;
    char *c;
    ptrdiff_t c_row;
    const char *addend;
    ptrdiff_t addend_row;
    fc_upcoming *upcoming; /* or NULL */
    int b_is_cached;
    /* Set in every other step, so that a b too large for the cache starts with what is in it. */
    int last_panel_first;
} fc_product;

/* A way to multiply: in some precision, by some implementation. */
typedef struct {
    /* Of a, of c, and of b before it is packed. */
    ptrdiff_t itemsize;
    /* A product is best cut at multiples of this many rows. A packed matrix is a run of panels this
       many columns wide, and can be cut between any two. */
    ptrdiff_t tile_rows, panel;
    /* Rough nanoseconds on one core: for a multiply-add, and for reading a weight from the
       second-level cache. Making a row of a ready costs as much as `row_cost` columns do. */
    double multiply_add_time, weight_time, row_cost;
    /* From this many rows on, a column's sums have the same bits however the columns are cut. */
    ptrdiff_t exact_cuts_from;
    ptrdiff_t (*column_bytes)(ptrdiff_t k);
    /* NULL if b is not packed from floats. */
    void (*pack)(char *packed, const char *b, ptrdiff_t k, ptrdiff_t n, ptrdiff_t b_row,
                 ptrdiff_t b_col);
    void (*multiply)(const fc_product *);
    /* Several products with one b, which is not packed and has these strides; and the bytes of
       scratch that this needs. It gives up once `must_stop` says so. Both are NULL if b must be
       packed. */
    void (*multiply_unpacked)(const fc_product *, ptrdiff_t count, ptrdiff_t b_row,
                              ptrdiff_t b_col, char *scratch, int (*must_stop)(void));
    ptrdiff_t (*scratch_size)(ptrdiff_t m, ptrdiff_t n, ptrdiff_t k);
} fc_format;

typedef struct {
    ptrdiff_t itemsize;
    /* Rough nanoseconds on one core, for each operand's element in a row kernel. */
    double element_time;
    double (*multiply_adds)(ptrdiff_t rounds, double factor, double step); /* see ceiling.h */
    fc_format format;
    void (*multiply_coded)(const fc_product *); /* see coded_gemm.h */
    const fc_named_kernel *row_kernels; /* ends with a NULL name */
} fc_kernels;

typedef struct {
    const char *name;
    const fc_kernels *float32, *float64;
} fc_variant;

/* The variants that this CPU and its operating system can run, best first; returns their count. */
int fc_usable_variants(fc_variant variants[3]);

#endif
