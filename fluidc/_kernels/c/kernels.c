/* All vectorised arithmetic. The build compiles this once for each -DISA and -DREAL_BITS. */
#include "kernels.h"

#include "vector.h"
/* These build on vector.h and on each other, in this order. */
#include "activations.h"
#include "ceiling.h"
#include "gemm.h"
#include "large_gemm.h"
#include "thin_gemm.h"
#include "coded_gemm.h"
#include "rows.h"
#include "pointwise.h"
#include "reductions.h"
#include "decoding.h"
#include "updates.h"

#define K(name) {#name, name##_kernel}

static const fc_named_kernel row_kernels[] = {
    K(sgd), K(momentum), K(adagrad), K(adam), K(adamax), K(adadelta), K(decayed_adagrad),
    K(rmsprop), K(centered_rmsprop), K(ftrl), K(lars_momentum), K(lamb_moments), K(lamb_squares),
    K(lamb),
    K(fill), K(copy), K(scale), K(clip), K(sigmoid), K(tanh), K(relu), K(exp), K(sqrt), K(abs),
    K(sign), K(expm1), K(log), K(log1p), K(softplus), K(erf), K(sin), K(cos), K(asin), K(acos),
    K(atan), K(gelu), K(gelu_grad), K(round), K(floor), K(ceil),
    K(add), K(sub), K(mul), K(div), K(max), K(min), K(pow), K(mod), K(floordiv),
    K(greater), K(greater_equal), K(equal), K(not_equal), K(both), K(either),
    K(sigmoid_grad), K(tanh_grad), K(relu_grad), K(clip_grad), K(mul_add), K(select),
    K(gru_reset), K(gru_reset_grad), K(gru_update), K(gru_update_grad), K(lstm), K(lstm_grad),
    K(add_scaled), K(dropout_mask), K(sum_squares),
    K(sum_cols), K(max_cols), K(min_cols), K(prod_cols), K(sum_lines), K(max_lines), K(min_lines),
    K(prod_lines), K(add_rows), K(cumsum), K(copy_strided), K(softmax), K(softmax_grad),
    K(log_softmax), K(cross_entropy), K(cross_entropy_grad), K(normalize), K(normalize_grad),
    K(matmul), K(sparse_matmul), K(dot_cols), K(dot_lines), K(add_weighted_lines), K(max_with_lines),
    K(outside), K(take), K(take_codes), K(first_best), K(sample), K(choose_beams),
    {NULL, NULL},
};

#define JOIN(isa, width) fc_##isa##_##width
#define TABLE(isa, width) JOIN(isa, width)

const fc_kernels TABLE(ISA, REAL_BITS) = {
    .itemsize = sizeof(real),
    .element_time = 0.64 / LANES,
    .multiply_adds = multiply_adds,
    .format = {
        .itemsize = sizeof(real),
        .tile_rows = TILE_ROWS,
        .panel = PANEL,
        .multiply_add_time = 0.16 / LANES,
        .weight_time = (VECTOR_BYTES == 64 ? 0.005 : 0.015) * sizeof(real),
        .exact_cuts_from = 4,
        .column_bytes = column_bytes,
        .pack = pack,
        .multiply = multiply,
        .multiply_unpacked = multiply_unpacked,
        .scratch_size = large_scratch,
    },
    .multiply_coded = multiply_coded,
    .row_kernels = row_kernels,
};
