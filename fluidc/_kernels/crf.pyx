# distutils: extra_compile_args = -ftree-vectorize -fno-trapping-math
"""The linear-chain CRF: Viterbi decoding, the cost and its gradient.

Emissions are `[tokens, tags]`. Of the `[tags + 2, tags]` weights, row 0 starts a sequence, row 1
ends it, and row `2 + i` leaves tag i. All tensors are dense, and the labels have been checked.
Tokens after the last sequence are neither read nor written.
"""

from libc.math cimport INFINITY, exp, log
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memset

from fluidc._kernels.dispatch cimport fc_product
from fluidc._kernels.formats cimport FULL, format_for
from fluidc._kernels.gemm cimport Factor, multiply
from fluidc._kernels.launch cimport divide, register
from fluidc._kernels.ragged cimport (
    Sequences, divide_unevenly, first_sequence, real, rows_of, sequences_in,
)
from fluidc._kernels.tasks cimport Task, Tensor, size_of
from fluidc._kernels.threads cimport must_stop, share


cdef inline bint stops_at(ptrdiff_t token, ptrdiff_t tags) noexcept nogil:
    """Asking whether to stop reads the clock, which would show with few tags."""
    return (tags > 64 or token % 64 == 0) and must_stop()


cdef inline real larger(real a, real b) noexcept nogil:
    return a if a > b else b


cdef void best_arrivals(
    real *best, const real *scores, const real *moves, ptrdiff_t n
) noexcept nogil:
    """`best[j] = max(scores[i] + moves[i, j])`, taking four rows to each pass over `best`."""
    cdef ptrdiff_t i = 0, j
    cdef real a, b, c, d
    cdef const real *row
    for j in range(n):
        best[j] = -INFINITY
    while i + 4 <= n:
        a, b, c, d, row = scores[i], scores[i + 1], scores[i + 2], scores[i + 3], moves + i * n
        for j in range(n):
            best[j] = larger(
                larger(
                    larger(a + row[j], b + row[n + j]),
                    larger(c + row[2 * n + j], d + row[3 * n + j]),
                ),
                best[j],
            )
        i += 4
    while i < n:
        a, row = scores[i], moves + i * n
        for j in range(n):
            best[j] = larger(a + row[j], best[j])
        i += 1


cdef ptrdiff_t best_origin(
    const real *scores, const real *moves, ptrdiff_t stride, ptrdiff_t n
) noexcept nogil:
    """The first i with the largest `scores[i] + moves[i * stride]`."""
    cdef ptrdiff_t i, origin = 0
    cdef real score, best = -INFINITY
    for i in range(n):
        score = scores[i] + moves[i * stride]
        if score > best:
            best, origin = score, i
    return origin


# The tensors of "viterbi".
cdef struct Viterbi:
    Tensor path, emission, weights, offsets


cdef void decode(const Viterbi *job, real *scores, ptrdiff_t begin, ptrdiff_t end) noexcept nogil:
    """Without back pointers, which would stop vectorisation: the way back finds each again."""
    cdef ptrdiff_t n = job.emission.shape[1], last = end - begin - 1, t, j
    cdef const real *x = <real *>job.emission.data + begin * n
    cdef const real *weights = <real *>job.weights.data
    cdef int64_t *path = <int64_t *>job.path.data + begin
    for j in range(n):
        scores[j] = weights[j] + x[j]
    for t in range(1, last + 1):
        if stops_at(begin + t, n):
            return
        best_arrivals(scores + t * n, scores + (t - 1) * n, weights + 2 * n, n)
        for j in range(t * n, (t + 1) * n):
            scores[j] += x[j]
    path[last] = best_origin(scores + last * n, weights + n, 1, n)
    for t in range(last, 0, -1):
        path[t - 1] = best_origin(scores + (t - 1) * n, weights + 2 * n + path[t], n, n)


cdef int prepare_viterbi(Task *task) noexcept nogil:
    cdef const Viterbi *job = <Viterbi *>task.tensors
    cdef ptrdiff_t size = size_of(&job.emission)
    divide_unevenly(task, size * (2 + 0.06 * job.emission.shape[1]), job.offsets.shape[0] - 1)
    task.workspace_size = size * job.emission.itemsize
    return 0


cdef int run_viterbi(Task *task, ptrdiff_t part) noexcept nogil:
    """The workspace has a score for each emission. A part reuses those of its first tokens."""
    cdef const Viterbi *job = <Viterbi *>task.tensors
    cdef Sequences batch = sequences_in(&job.offsets)
    cdef ptrdiff_t i, begin, end, first = first_sequence(batch, part, task.parts)
    cdef ptrdiff_t own = batch.offsets[first] * job.emission.shape[1]
    for i in range(first, first_sequence(batch, part + 1, task.parts)):
        begin, end = batch.offsets[i], batch.offsets[i + 1]
        if begin < end and job.emission.itemsize == 8:
            decode(job, <double *>task.workspace + own, begin, end)
        elif begin < end:
            decode(job, <float *>task.workspace + own, begin, end)
    return 0


# Summing over paths, in float64. These have `tags` numbers for each token:
#   alphas      the total weight of the paths that end in each tag, over the largest of these
#   inflows     the previous token's alphas times the factors, which are exp(transitions - shift)
#   log_alphas  the logarithms of those totals; only where the alphas may be too small to serve
#   marginals   how likely each tag is, times the gradient of its sequence's cost
#   ratios      the next token's marginals over its inflows; zeros at the end of a sequence
#
# An inflow below this may have lost terms to underflow, so it is summed again in logarithms. Its
# square is far above the least float64, so what underflows in an alpha cannot matter.
cdef double SMALLEST_INFLOW = 1e-140

# The tensors of "crf_emissions". It sets each token's alphas to exp(its emissions - the largest).
cdef struct Emissions:
    Tensor alphas, largest, emission, offsets

# The tensors of "crf_costs". The factors are packed, and the weights are float64.
cdef struct Costs:
    Tensor costs, alphas, inflows, log_alphas, largest, emission, weights, factors, shift, labels, offsets

# The tensors of "crf_marginals". The factors are transposed and packed. A token `is_exact` if some of
# its marginals were handed back in logarithms, and not as ratios.
cdef struct Marginals:
    Tensor d_emission, marginals, ratios, is_exact
    Tensor d_costs, alphas, inflows, log_alphas, weights, factors, labels, offsets

# The tensors of "crf_weights_grad", which gives all of that gradient that the ratios do not.
cdef struct WeightsGrad:
    Tensor d_weights, d_costs, marginals, is_exact, inflows, log_alphas, weights, labels, offsets


cdef inline double *row_of(const Tensor *matrix, ptrdiff_t row) noexcept nogil:
    return <double *>matrix.data + row * matrix.shape[1]


cdef inline bint is_safe(double inflow) noexcept nogil:
    return inflow >= SMALLEST_INFLOW


cdef double log_sum(
    const double *scores, const double *moves, ptrdiff_t stride, ptrdiff_t n
) noexcept nogil:
    """`log(sum(exp(scores[i] + moves[i * stride])))`."""
    cdef ptrdiff_t i, best = best_origin(scores, moves, stride, n)
    cdef double top = scores[best] + moves[best * stride], total = 0
    if top == -INFINITY:
        top = 0
    for i in range(n):
        total += exp(scores[i] + moves[i * stride] - top)
    return top + log(total)


cdef void times_factors(double *out, const double *row, const Tensor *packed, ptrdiff_t n) noexcept nogil:
    cdef Factor factors = Factor(format_for(FULL, 8), packed.data, n, n, 0, 0, True)
    cdef fc_product p
    memset(&p, 0, sizeof(p))
    p.m, p.a, p.c, p.b_is_cached = 1, <const char *>row, <char *>out, True
    p.a_row, p.a_col, p.c_row = n, 1, n
    multiply(p, &factors, 1)


cdef double exponentiate(double *out, const real *x, ptrdiff_t n) noexcept nogil:
    """`out = exp(x - top)`, where `top`, which it returns, is the largest."""
    cdef double top = -INFINITY
    cdef ptrdiff_t j
    for j in range(n):
        top = larger(<double>x[j], top)
    for j in range(n):
        out[j] = exp(x[j] - top)
    return top


cdef int prepare_emissions(Task *task) noexcept nogil:
    return divide(task, 4.0 * size_of(task.tensors), task.tensors[0].shape[0])


cdef int run_emissions(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Emissions *job = <Emissions *>task.tensors
    cdef ptrdiff_t t, n = job.alphas.shape[1], tokens = rows_of(sequences_in(&job.offsets))
    cdef double *largest = <double *>job.largest.data
    for t in range(share(tokens, part, task.parts), share(tokens, part + 1, task.parts)):
        if t % 1024 == 1023 and must_stop():
            break
        if job.emission.itemsize == 8:
            largest[t] = exponentiate(row_of(&job.alphas, t), <double *>job.emission.data + t * n, n)
        else:
            largest[t] = exponentiate(row_of(&job.alphas, t), <float *>job.emission.data + t * n, n)
    return 0


cdef void take_logs(const Costs *job, const real *x, ptrdiff_t t, double inflow_scale) noexcept nogil:
    """Token t's log_alphas. Unless all its inflows are safe, the previous token must have its own."""
    cdef ptrdiff_t j, n = job.alphas.shape[1]
    cdef const double *inflows = row_of(&job.inflows, t)
    cdef double *logs = row_of(&job.log_alphas, t)
    for j in range(n):
        if is_safe(inflows[j]):
            logs[j] = x[t * n + j] + inflow_scale + log(inflows[j])
        else:
            logs[j] = x[t * n + j] + log_sum(logs - n, row_of(&job.weights, 2) + j, n, n)


cdef inline bint are_safe(const double *inflows, ptrdiff_t n) noexcept nogil:
    cdef ptrdiff_t j, count = 0
    for j in range(n):
        count += is_safe(inflows[j])
    return count == n


cdef double take_in(double *alphas, const double *inflows, ptrdiff_t n) noexcept nogil:
    """Multiply by the inflows, and divide by the largest product. Returns the logarithm of that."""
    cdef double top = 0, inverse
    cdef ptrdiff_t j
    for j in range(n):
        alphas[j] *= inflows[j]
    for j in range(n):
        top = larger(alphas[j], top)
    inverse = 1 / top
    for j in range(n):
        alphas[j] *= inverse
    return log(top)


cdef double log_total(const Costs *job, const real *x, ptrdiff_t begin, ptrdiff_t end) noexcept nogil:
    """Fills a sequence's part of the trellis. Returns the log of the weight of all its paths."""
    cdef ptrdiff_t t, j, n = job.alphas.shape[1]
    cdef double *first = row_of(&job.log_alphas, begin)
    cdef double *inflows
    # The logarithms of what the latest token's alphas, and its inflows, have been divided by.
    cdef double scale, inflow_scale = 0
    cdef bint has_logs = True, is_quick
    for j in range(n):
        first[j] = row_of(&job.weights, 0)[j] + x[begin * n + j]
    scale = exponentiate(row_of(&job.alphas, begin), first, n)
    for t in range(begin + 1, end):
        if stops_at(t, n):
            return 0
        inflows = row_of(&job.inflows, t)
        times_factors(inflows, row_of(&job.alphas, t - 1), &job.factors, n)
        is_quick = are_safe(inflows, n)
        if not is_quick and not has_logs:
            take_logs(job, x, t - 1, inflow_scale)
        inflow_scale, has_logs = scale + (<double *>job.shift.data)[0], not is_quick
        if is_quick:
            scale = inflow_scale + (<double *>job.largest.data)[t]
            scale += take_in(row_of(&job.alphas, t), inflows, n)
        else:
            take_logs(job, x, t, inflow_scale)
            scale = exponentiate(row_of(&job.alphas, t), row_of(&job.log_alphas, t), n)
    if not has_logs:
        take_logs(job, x, end - 1, inflow_scale)
    return log_sum(row_of(&job.log_alphas, end - 1), row_of(&job.weights, 1), 1, n)


cdef double labelled_score(const Costs *job, const real *x, ptrdiff_t begin, ptrdiff_t end) noexcept nogil:
    cdef const int64_t *labels = <int64_t *>job.labels.data
    cdef ptrdiff_t t, n = job.alphas.shape[1]
    cdef double score = 0
    for t in range(begin, end):
        score += row_of(&job.weights, 2 + labels[t - 1] if t > begin else 0)[labels[t]] + x[t * n + labels[t]]
    return score + row_of(&job.weights, 1)[labels[end - 1]]


cdef void fill_costs(real *costs, const Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Costs *job = <Costs *>task.tensors
    cdef Sequences batch = sequences_in(&job.offsets)
    cdef real *x = <real *>job.emission.data
    cdef ptrdiff_t i, begin, end
    for i in range(first_sequence(batch, part, task.parts), first_sequence(batch, part + 1, task.parts)):
        begin, end = batch.offsets[i], batch.offsets[i + 1]
        costs[i] = log_total(job, x, begin, end) - labelled_score(job, x, begin, end) if begin < end else 0


cdef int prepare_chains(Task *task) noexcept nogil:
    """For both tasks that walk along each sequence."""
    cdef const Tensor *trellis = task.tensors + 1
    cdef const Tensor *offsets = task.tensors + task.tensor_count - 1
    divide_unevenly(task, size_of(trellis) * (2 + 0.05 * trellis.shape[1]), offsets.shape[0] - 1)
    return 0


cdef int run_costs(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Tensor *costs = task.tensors
    if costs.itemsize == 8:
        fill_costs(<double *>costs.data, task, part)
    else:
        fill_costs(<float *>costs.data, task, part)
    return 0


cdef void spread_exactly(
    double *target, ptrdiff_t target_stride, double d_sum, const double *scores, const double *moves,
    ptrdiff_t stride, ptrdiff_t n,
) noexcept nogil:
    """Add the gradient of `log_sum`, which is the same in the scores and in the moves."""
    cdef ptrdiff_t i
    cdef double total = log_sum(scores, moves, stride, n)
    for i in range(n):
        target[i * target_stride] += d_sum * exp(scores[i] + moves[i * stride] - total)


cdef bint retreat(const Marginals *job, ptrdiff_t t) noexcept nogil:
    """Hand each tag's marginal at token t to the tags before it. Returns whether it `is_exact`."""
    cdef ptrdiff_t j, n = job.alphas.shape[1]
    cdef const double *inflows = row_of(&job.inflows, t)
    cdef const double *alphas = row_of(&job.alphas, t - 1)
    cdef const double *marginals = row_of(&job.marginals, t)
    cdef double *earlier = row_of(&job.marginals, t - 1)
    cdef double *ratios = row_of(&job.ratios, t - 1)
    cdef bint is_exact = False
    for j in range(n):
        ratios[j] = marginals[j] / inflows[j] if is_safe(inflows[j]) else 0
    times_factors(earlier, ratios, &job.factors, n)
    for j in range(n):
        earlier[j] *= alphas[j]
    for j in range(n):
        if not is_safe(inflows[j]) and marginals[j] != 0:
            spread_exactly(
                earlier, 1, marginals[j], row_of(&job.log_alphas, t - 1), row_of(&job.weights, 2) + j, n, n
            )
            is_exact = True
    return is_exact


cdef void sequence_grad(
    real *d_x, const Marginals *job, ptrdiff_t begin, ptrdiff_t end, double d_cost
) noexcept nogil:
    cdef ptrdiff_t t, j, label, n = job.alphas.shape[1]
    cdef double *marginals = row_of(&job.marginals, end - 1)
    memset(marginals, 0, n * sizeof(double))
    memset(row_of(&job.ratios, end - 1), 0, n * sizeof(double))
    spread_exactly(marginals, 1, d_cost, row_of(&job.log_alphas, end - 1), row_of(&job.weights, 1), 1, n)
    for t in range(end - 1, begin - 1, -1):
        if stops_at(t, n):
            return
        marginals, label = row_of(&job.marginals, t), (<int64_t *>job.labels.data)[t]
        for j in range(n):
            d_x[t * n + j] = marginals[j]
        d_x[t * n + label] = marginals[label] - d_cost
        (<uint8_t *>job.is_exact.data)[t] = t > begin and retreat(job, t)


cdef int run_marginals(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Marginals *job = <Marginals *>task.tensors
    cdef Sequences batch = sequences_in(&job.offsets)
    cdef const double *d_costs = <double *>job.d_costs.data
    cdef ptrdiff_t i, begin, end
    for i in range(first_sequence(batch, part, task.parts), first_sequence(batch, part + 1, task.parts)):
        begin, end = batch.offsets[i], batch.offsets[i + 1]
        if begin < end and job.d_emission.itemsize == 8:
            sequence_grad(<double *>job.d_emission.data, job, begin, end, d_costs[i])
        elif begin < end:
            sequence_grad(<float *>job.d_emission.data, job, begin, end, d_costs[i])
    return 0


cdef void add_to_columns(const WeightsGrad *job, ptrdiff_t i, ptrdiff_t left, ptrdiff_t right) noexcept nogil:
    """What sequence i, which is not empty, adds to these columns."""
    cdef const int64_t *offsets = <int64_t *>job.offsets.data
    cdef const int64_t *labels = <int64_t *>job.labels.data
    cdef ptrdiff_t t, j, begin = offsets[i], last = offsets[i + 1] - 1, n = job.weights.shape[1]
    cdef double d_cost = (<double *>job.d_costs.data)[i], marginal
    for j in range(left, right):
        row_of(&job.d_weights, 0)[j] += row_of(&job.marginals, begin)[j]
        row_of(&job.d_weights, 1)[j] += row_of(&job.marginals, last)[j]
    if left <= labels[last] < right:
        row_of(&job.d_weights, 1)[labels[last]] -= d_cost
    for t in range(begin, last + 1):
        if left <= labels[t] < right:
            row_of(&job.d_weights, 2 + labels[t - 1] if t > begin else 0)[labels[t]] -= d_cost
        if not (<uint8_t *>job.is_exact.data)[t]:
            continue
        if stops_at(t, n):
            return
        for j in range(left, right):
            marginal = row_of(&job.marginals, t)[j]
            if not is_safe(row_of(&job.inflows, t)[j]) and marginal != 0:
                spread_exactly(
                    row_of(&job.d_weights, 2) + j, n, marginal, row_of(&job.log_alphas, t - 1),
                    row_of(&job.weights, 2) + j, n, n,
                )


cdef int prepare_weights_grad(Task *task) noexcept nogil:
    """Parts take columns, so that the order of each sum is that of the tokens."""
    cdef const WeightsGrad *job = <WeightsGrad *>task.tensors
    cdef ptrdiff_t n = job.weights.shape[1]
    return divide(task, 3.0 * job.labels.shape[0] + n * (job.offsets.shape[0] + 0.2 * n), n // 8)


cdef int run_weights_grad(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const WeightsGrad *job = <WeightsGrad *>task.tensors
    cdef Sequences batch = sequences_in(&job.offsets)
    cdef ptrdiff_t i, n = job.weights.shape[1]
    cdef ptrdiff_t left = share(n, part, task.parts), right = share(n, part + 1, task.parts)
    for i in range(n + 2):
        memset(row_of(&job.d_weights, i) + left, 0, (right - left) * sizeof(double))
    for i in range(batch.count):
        if batch.offsets[i] < batch.offsets[i + 1]:
            add_to_columns(job, i, left, right)
    return 0


register("viterbi", prepare_viterbi, run_viterbi)
register("crf_emissions", prepare_emissions, run_emissions)
register("crf_costs", prepare_chains, run_costs)
register("crf_marginals", prepare_chains, run_marginals)
register("crf_weights_grad", prepare_weights_grad, run_weights_grad)
