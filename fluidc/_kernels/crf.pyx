# distutils: extra_compile_args = -ftree-vectorize -fno-trapping-math
"""The linear-chain CRF: Viterbi decoding, the cost and its gradient.

Emissions are `[tokens, tags]`. Of the `[tags + 2, tags]` weights, row 0 starts a sequence, row 1
ends it, and row `2 + i` leaves tag i.
"""

cimport numpy as cnp
from libc.math cimport INFINITY, exp, log
from libc.stdint cimport int64_t
from libc.string cimport memset

from fluidc._kernels.dispatch cimport fc_product
from fluidc._kernels.formats cimport FULL, format_for
from fluidc._kernels.gemm cimport Factor, multiply
from fluidc._kernels.ragged cimport (
    Sequences, as_integers, as_reals, check_range, checked_sequences, doubles, first_sequence,
    integers, longest, real, shaped,
)
from fluidc._kernels.threads cimport interruptible_for, must_stop, parts_for

import numpy as np

cnp.import_array()


cdef inline bint stops_at(Py_ssize_t token, Py_ssize_t tags) noexcept nogil:
    """Asking whether to stop reads the clock, which would show with few tags."""
    return (tags > 64 or token % 64 == 0) and must_stop()


cdef struct Decoding:
    Sequences sequences
    Py_ssize_t tags, longest
    bint is_double
    void *emission
    void *weights
    void *scores  # [parts, longest, tags]
    int64_t *path


cdef inline real larger(real a, real b) noexcept nogil:
    return a if a > b else b


cdef void best_arrivals(
    real *best, const real *scores, const real *moves, Py_ssize_t n
) noexcept nogil:
    """`best[j] = max(scores[i] + moves[i, j])`, taking four rows to each pass over `best`."""
    cdef Py_ssize_t i = 0, j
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


cdef Py_ssize_t best_origin(
    const real *scores, const real *moves, Py_ssize_t stride, Py_ssize_t n
) noexcept nogil:
    """The first i with the largest `scores[i] + moves[i * stride]`."""
    cdef Py_ssize_t i, origin = 0
    cdef real score, best = -INFINITY
    for i in range(n):
        score = scores[i] + moves[i * stride]
        if score > best:
            best, origin = score, i
    return origin


cdef void decode(Decoding *job, real *scores, Py_ssize_t begin, Py_ssize_t end) noexcept nogil:
    """Without back pointers, which would stop vectorisation: the way back finds each again."""
    cdef Py_ssize_t n = job.tags, last = end - begin - 1, t, j
    cdef const real *x = <real *>job.emission + begin * n
    cdef const real *weights = <real *>job.weights
    cdef int64_t *path = job.path + begin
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


cdef void decode_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Decoding *job = <Decoding *>shared
    cdef Sequences batch = job.sequences
    cdef Py_ssize_t i, begin, end, scratch = part * job.longest * job.tags
    for i in range(first_sequence(batch, part, parts), first_sequence(batch, part + 1, parts)):
        begin, end = batch.offsets[i], batch.offsets[i + 1]
        if begin < end and job.is_double:
            decode(job, <double *>job.scores + scratch, begin, end)
        elif begin < end:
            decode(job, <float *>job.scores + scratch, begin, end)


cdef Py_ssize_t count_tags(cnp.ndarray emission, cnp.ndarray weights) except -1:
    cdef Py_ssize_t tags = cnp.PyArray_DIM(emission, 1)
    if tags == 0:
        raise ValueError("there must be at least one tag")
    shaped(weights, (tags + 2, tags))
    return tags


def viterbi(
    cnp.ndarray emission not None, cnp.ndarray weights not None, cnp.ndarray offsets not None
):
    """The best tag of each token. Among equals, the lowest tag wins, from the last token back."""
    emission, weights = as_reals(emission, 2, emission), as_reals(weights, 2, emission)
    cdef Decoding job
    cdef Py_ssize_t tokens = len(emission), n = count_tags(emission, weights)
    job.sequences = checked_sequences(offsets, tokens)
    job.tags, job.longest = n, longest(job.sequences)
    cdef double nanoseconds = tokens * n * (2 + 0.06 * n)
    cdef Py_ssize_t parts = parts_for(nanoseconds, job.sequences.count)
    cdef cnp.ndarray scores = np.empty(parts * job.longest * n, emission.dtype)
    cdef cnp.ndarray path = np.empty(tokens, np.int64)
    job.is_double = cnp.PyArray_TYPE(emission) == cnp.NPY_DOUBLE
    job.emission, job.weights = cnp.PyArray_DATA(emission), cnp.PyArray_DATA(weights)
    job.scores, job.path = cnp.PyArray_DATA(scores), integers(path)
    interruptible_for(decode_part, &job, parts, nanoseconds)
    return path


# Summing over paths, in float64. The trellis has three rows of `tags` numbers for each token:
cdef enum:
    LOG_ALPHA  # the log of the total weight of the paths that end in each tag
    ALPHA  # exp(LOG_ALPHA - its maximum)
    INFLOW  # the previous token's ALPHA times the matrix `factors`
    TRELLIS_ROWS

# An inflow below this may have lost terms to underflow, so it is summed again in logarithms.
cdef double SMALLEST_INFLOW = 1e-200


cdef struct Chain:
    Sequences sequences
    Py_ssize_t tags
    const double *emission
    const double *weights
    const int64_t *labels
    # exp(transition weights - shift): [from, to] going forwards, and [to, from] going back.
    Factor factors
    double shift
    double *trellis
    double *costs  # going back, their gradients
    double *d_emission
    double *ratios  # each marginal over its inflow
    double *d_weights  # [parts, tags + 2, tags], with the transitions as [to, from]


cdef double log_sum(
    const double *scores, const double *moves, Py_ssize_t stride, Py_ssize_t n
) noexcept nogil:
    """`log(sum(exp(scores[i] + moves[i * stride])))`."""
    cdef Py_ssize_t i, best = best_origin(scores, moves, stride, n)
    cdef double top = scores[best] + moves[best * stride], total = 0
    if top == -INFINITY:
        top = 0
    for i in range(n):
        total += exp(scores[i] + moves[i * stride] - top)
    return top + log(total)


cdef void times_factors(const Chain *job, double *out, const double *row) noexcept nogil:
    cdef fc_product p
    memset(&p, 0, sizeof(p))
    p.m, p.a, p.c, p.b_is_cached = 1, <const char *>row, <char *>out, True
    p.a_row, p.a_col, p.c_row = job.tags, 1, job.tags
    multiply(p, &job.factors, 1)


cdef void advance(const Chain *job, double *row, const double *x) noexcept nogil:
    """Fill a token's part of the trellis from that of the token before it."""
    cdef Py_ssize_t n = job.tags, i, j
    cdef double *before = row - TRELLIS_ROWS * n
    cdef double *inflow = row + INFLOW * n
    cdef double top = -INFINITY
    for i in range(n):
        top = larger(before[i], top)
    for i in range(n):
        before[ALPHA * n + i] = exp(before[i] - top)
    times_factors(job, inflow, before + ALPHA * n)
    for j in range(n):
        if inflow[j] >= SMALLEST_INFLOW:
            row[j] = x[j] + top + job.shift + log(inflow[j])
        else:
            row[j] = x[j] + log_sum(before, job.weights + 2 * n + j, n, n)


cdef double sequence_cost(const Chain *job, Py_ssize_t begin, Py_ssize_t end) noexcept nogil:
    cdef Py_ssize_t n = job.tags, t, j
    cdef const int64_t *labels = job.labels
    cdef const double *x = job.emission
    cdef const double *weights = job.weights
    cdef double *row = job.trellis + begin * TRELLIS_ROWS * n
    cdef double labelled = weights[labels[begin]] + x[begin * n + labels[begin]]
    for j in range(n):
        row[j] = weights[j] + x[begin * n + j]
    for t in range(begin + 1, end):
        if stops_at(t, n):
            return 0
        row += TRELLIS_ROWS * n
        advance(job, row, x + t * n)
        labelled += weights[(2 + labels[t - 1]) * n + labels[t]] + x[t * n + labels[t]]
    memset(row + ALPHA * n, 0, n * sizeof(double))
    return log_sum(row, weights + n, 1, n) - (labelled + weights[n + labels[end - 1]])


cdef void spread_exactly(
    double *d_scores, double *d_moves, double d_sum, const double *scores, const double *moves,
    Py_ssize_t stride, Py_ssize_t n,
) noexcept nogil:
    """Add the gradient of `log_sum` to `d_scores` and `d_moves`."""
    cdef Py_ssize_t i
    cdef double term, total = log_sum(scores, moves, stride, n)
    for i in range(n):
        term = d_sum * exp(scores[i] + moves[i * stride] - total)
        d_scores[i] += term
        d_moves[i] += term


cdef void retreat(const Chain *job, Py_ssize_t t, double *d_moves) noexcept nogil:
    """The reverse of `advance`: hand each tag's marginal at token t to the tags before it."""
    cdef Py_ssize_t n = job.tags, i, j
    cdef const double *before = job.trellis + (t - 1) * TRELLIS_ROWS * n
    cdef const double *inflow = before + (TRELLIS_ROWS + INFLOW) * n
    cdef double *d_x = job.d_emission + t * n
    cdef double *ratios = job.ratios + t * n
    for j in range(n):
        ratios[j] = d_x[j] / inflow[j] if inflow[j] >= SMALLEST_INFLOW else 0
    times_factors(job, d_x - n, ratios)
    for i in range(n):
        d_x[i - n] *= before[ALPHA * n + i]
    for j in range(n):
        if not inflow[j] >= SMALLEST_INFLOW and d_x[j] != 0:
            spread_exactly(d_x - n, d_moves + j * n, d_x[j], before, job.weights + 2 * n + j, n, n)


cdef void sequence_grad(
    const Chain *job, Py_ssize_t begin, Py_ssize_t end, double d_cost, double *d_weights
) noexcept nogil:
    cdef Py_ssize_t n = job.tags, t, j
    cdef const int64_t *labels = job.labels
    cdef const double *row = job.trellis + (end - 1) * TRELLIS_ROWS * n
    cdef double *d_x = job.d_emission
    memset(d_x + (end - 1) * n, 0, n * sizeof(double))
    memset(job.ratios + begin * n, 0, n * sizeof(double))
    spread_exactly(d_x + (end - 1) * n, d_weights + n, d_cost, row, job.weights + n, 1, n)
    d_weights[n + labels[end - 1]] -= d_cost
    for t in range(end - 1, begin, -1):
        if stops_at(t, n):
            return
        retreat(job, t, d_weights + 2 * n)
        d_weights[(2 + labels[t]) * n + labels[t - 1]] -= d_cost
        d_x[t * n + labels[t]] -= d_cost
    d_x[begin * n + labels[begin]] -= d_cost
    for j in range(n):
        d_weights[j] += d_x[begin * n + j]


cdef void chain_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Chain *job = <Chain *>shared
    cdef Sequences batch = job.sequences
    cdef Py_ssize_t i, begin, end, own = part * (job.tags + 2) * job.tags
    for i in range(first_sequence(batch, part, parts), first_sequence(batch, part + 1, parts)):
        begin, end = batch.offsets[i], batch.offsets[i + 1]
        if job.d_emission == NULL:
            job.costs[i] = sequence_cost(job, begin, end) if begin < end else 0
        elif begin < end:
            sequence_grad(job, begin, end, job.costs[i], job.d_weights + own)


cdef cnp.ndarray packed(cnp.ndarray matrix, Factor *factor):
    cdef Py_ssize_t n = len(matrix)
    cdef cnp.ndarray storage = np.empty((n + 64, n))
    factor[0] = Factor(format_for(FULL, 8), <char *>doubles(storage), n, n, 0, 0, True)
    factor.format.pack(<char *>doubles(storage), <char *>doubles(matrix), n, n, n, 1)
    return storage


cdef class Likelihood:
    """The `costs` (negative log-likelihoods) of labelled sequences, and later their gradients."""

    cdef Chain job
    cdef Py_ssize_t parts
    cdef double nanoseconds
    cdef cnp.ndarray emission, weights, labels, offsets, factors, trellis
    cdef readonly cnp.ndarray costs

    def __cinit__(
        self, cnp.ndarray emission not None, cnp.ndarray weights not None, labels,
        cnp.ndarray offsets not None,
    ):
        cdef Chain *job = &self.job
        self.emission = as_reals(emission, 2, emission).astype(np.float64, copy=False)
        self.weights = as_reals(weights, 2, emission).astype(np.float64)
        cdef Py_ssize_t tokens = len(emission), n = count_tags(emission, weights)
        self.labels, self.offsets = shaped(as_integers(labels), (tokens,)), offsets
        check_range(self.labels, n, "label")
        job.sequences, job.tags = checked_sequences(offsets, tokens), n
        job.shift = self.weights[2:].max()
        self.factors = np.exp(self.weights[2:] - job.shift)
        self.trellis = np.empty((tokens, TRELLIS_ROWS, n))
        cdef cnp.ndarray costs = np.empty(job.sequences.count)
        job.emission, job.weights = doubles(self.emission), doubles(self.weights)
        factors = packed(self.factors, &job.factors)
        job.labels = integers(self.labels)
        job.trellis, job.costs = doubles(self.trellis), doubles(costs)
        self.nanoseconds = tokens * n * (8 + 0.05 * n)
        self.parts = parts_for(self.nanoseconds, job.sequences.count)
        interruptible_for(chain_part, job, self.parts, self.nanoseconds)
        self.costs = costs.astype(emission.dtype, copy=False)

    def gradients(self, d_costs, product):
        """The gradients of `sum(costs * d_costs)` in the emissions and the weights."""
        cdef Chain job = self.job
        cdef cnp.ndarray seeds = shaped(np.array(d_costs, np.float64), (job.sequences.count,))
        factors = packed(self.factors.T.copy(), &job.factors)
        cdef cnp.ndarray d_emission = np.empty((len(self.emission), job.tags))
        cdef cnp.ndarray ratios = np.empty((len(self.emission), job.tags))
        cdef cnp.ndarray shares = np.zeros((self.parts, job.tags + 2, job.tags))
        job.costs, job.ratios = doubles(seeds), doubles(ratios)
        job.d_emission, job.d_weights = doubles(d_emission), doubles(shares)
        interruptible_for(chain_part, &job, self.parts, self.nanoseconds)
        total, dtype = shares.sum(0), self.costs.dtype
        # Each token's ratios meet the alphas of the token before it.
        pairs = product(self.trellis[: len(ratios) - 1, ALPHA].T, ratios[1:])
        d_weights = np.concatenate([total[:2], total[2:].T + pairs * self.factors], dtype=dtype)
        return d_emission.astype(dtype, copy=False), d_weights
