"""Beam search: choosing the best continuations, and tracing them back."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t

from fluidc._kernels.ragged cimport (
    Sequences, as_integers, as_reals, check_range, checked_sequences, first_sequence, integers,
    real, shaped,
)
from fluidc._kernels.threads cimport interruptible_for, must_stop, parts_for, share

import numpy as np

cnp.import_array()

# The log-probability that stands for "never", as in Fluid. Unlike -inf, it can be added up.
IMPOSSIBLE = -1e9
cdef double impossible = IMPOSSIBLE

cdef enum:
    # Keeping more than this many in order can take far longer than reading the scores.
    MANY_BEAMS = 64


cdef inline bint outranks(real score, real other) noexcept nogil:
    """NaN ranks first, so that it shows in the result."""
    return score > other or (score != score and other == other)


cdef cnp.ndarray as_flags(flags):
    return cnp.PyArray_FROM_OTF(flags, cnp.NPY_BOOL, cnp.NPY_ARRAY_IN_ARRAY)


cdef struct Step:
    Py_ssize_t batch, beams, vocabulary, end_token
    bint is_double
    void *log_probs
    void *totals
    const uint8_t *finished
    const int64_t *lengths
    void *new_totals
    int64_t *tokens
    int64_t *parents
    uint8_t *new_finished
    int64_t *new_lengths


cdef void step_example(const Step *job, real *best, Py_ssize_t first) noexcept nogil:
    """One step for the beams from row `first`. `best` stays sorted; of equals, the first wins."""
    cdef Py_ssize_t beams = job.beams, words = job.vocabulary, kept = 0, beam, token, k, row
    cdef int64_t *tokens = job.tokens + first
    cdef int64_t *parents = job.parents + first
    cdef const real *log_probs
    cdef real total, score
    cdef bint has_ended
    for beam in range(beams):
        if beams > MANY_BEAMS and must_stop():
            return
        log_probs = <real *>job.log_probs + (first + beam) * words
        total, has_ended = (<real *>job.totals)[first + beam], job.finished[first + beam]
        for token in range(words):
            if has_ended:
                score = total if token == job.end_token else total + <real>impossible
            else:
                score = total + log_probs[token]
            if kept < beams:
                kept += 1
            elif score <= best[beams - 1] or not outranks(score, best[beams - 1]):
                continue
            k = kept - 1
            while k and outranks(score, best[k - 1]):
                best[k], tokens[k], parents[k] = best[k - 1], tokens[k - 1], parents[k - 1]
                k -= 1
            best[k], tokens[k], parents[k] = score, token, beam
    for k in range(beams):
        row = first + parents[k]
        job.new_lengths[first + k] = job.lengths[row] + (not job.finished[row])
        job.new_finished[first + k] = job.finished[row] or tokens[k] == job.end_token


cdef void step_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Step *job = <Step *>shared
    cdef Py_ssize_t i
    for i in range(share(job.batch, part, parts), share(job.batch, part + 1, parts)):
        if job.is_double:
            step_example(job, <double *>job.new_totals + i * job.beams, i * job.beams)
        else:
            step_example(job, <float *>job.new_totals + i * job.beams, i * job.beams)


def step(
    cnp.ndarray log_probs not None, cnp.ndarray totals not None, finished, lengths,
    Py_ssize_t end_token,
):
    """The best of `totals[..., None] + log_probs`, which is `[batch, beams, vocabulary]`.

    A finished beam can only repeat `end_token`, at no cost. Returns the new totals, tokens,
    parents, finished flags and lengths, each `[batch, beams]` and best first.
    """
    log_probs = as_reals(log_probs, 3, log_probs)
    cdef Step job
    job.batch, job.beams, job.vocabulary = (<object>log_probs).shape
    if not 0 <= end_token < job.vocabulary:
        raise ValueError(f"end_token must be in [0, {job.vocabulary}), but is {end_token}")
    cdef tuple shape = (job.batch, job.beams)
    totals = shaped(as_reals(totals, 2, log_probs), shape)
    cdef cnp.ndarray flags = shaped(as_flags(finished), shape)
    cdef cnp.ndarray counts = shaped(as_integers(lengths), shape)
    cdef cnp.ndarray new_totals = np.empty(shape, totals.dtype), new_flags = np.empty(shape, "?")
    cdef cnp.ndarray tokens = np.empty(shape, np.int64), parents = np.empty(shape, np.int64)
    cdef cnp.ndarray new_counts = np.empty(shape, np.int64)
    job.end_token, job.is_double = end_token, cnp.PyArray_TYPE(totals) == cnp.NPY_DOUBLE
    job.log_probs, job.totals = cnp.PyArray_DATA(log_probs), cnp.PyArray_DATA(totals)
    job.finished, job.lengths = <uint8_t *>cnp.PyArray_DATA(flags), integers(counts)
    job.new_totals, job.new_lengths = cnp.PyArray_DATA(new_totals), integers(new_counts)
    job.tokens, job.parents = integers(tokens), integers(parents)
    job.new_finished = <uint8_t *>cnp.PyArray_DATA(new_flags)
    cdef double nanoseconds = 0.5 * job.batch * job.beams * job.vocabulary
    interruptible_for(step_part, &job, parts_for(nanoseconds, job.batch), nanoseconds * job.beams)
    return new_totals, tokens, parents, new_flags, new_counts


cdef struct Selection:
    Sequences sources
    Py_ssize_t width, most
    bint is_double
    void *scores
    const uint8_t *ended
    int64_t *chosen  # [sources, most]


cdef inline bint goes_before(
    const real *scores, Py_ssize_t width, int64_t a, int64_t b
) noexcept nogil:
    return outranks(scores[a], scores[b]) or (scores[a] == scores[b] and a // width > b // width)


cdef void select_source(const Selection *job, const real *scores, Py_ssize_t i) noexcept nogil:
    """Ties go as in Fluid: the later row ranks higher, and an equal replaces the last one kept."""
    cdef int64_t *chosen = job.chosen + i * job.most
    cdef Py_ssize_t width = job.width, kept = 0, row, candidate, k
    for row in range(job.sources.offsets[i], job.sources.offsets[i + 1]):
        if job.most > MANY_BEAMS and must_stop():
            return
        for candidate in range(row * width, row * width + (1 if job.ended[row] else width)):
            if kept < job.most:
                kept += 1
            elif goes_before(scores, width, chosen[kept - 1], candidate):
                continue
            k = kept - 1
            while k and goes_before(scores, width, candidate, chosen[k - 1]):
                chosen[k] = chosen[k - 1]
                k -= 1
            chosen[k] = candidate


cdef void select_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Selection *job = <Selection *>shared
    cdef Sequences batch = job.sources
    cdef Py_ssize_t i
    for i in range(first_sequence(batch, part, parts), first_sequence(batch, part + 1, parts)):
        if job.is_double:
            select_source(job, <double *>job.scores, i)
        else:
            select_source(job, <float *>job.scores, i)


def select(cnp.ndarray scores not None, cnp.ndarray offsets not None, ended, Py_ssize_t beams):
    """For each sequence of `[rows, width]` scores, the flat indices of its best, then -1s.

    Of a row that has `ended`, only the first column competes.
    """
    scores = as_reals(scores, 2, scores)
    cdef cnp.ndarray flags = shaped(as_flags(ended), (len(scores),))
    cdef Py_ssize_t size = cnp.PyArray_SIZE(scores)
    cdef Selection job
    job.sources = checked_sequences(offsets, len(scores))
    job.width, job.most = cnp.PyArray_DIM(scores, 1), min(beams, size)
    if beams < 1 or job.width < 1:
        raise ValueError(f"cannot keep {beams} beams with {job.width} candidates for each")
    cdef cnp.ndarray chosen = np.full((job.sources.count, job.most), -1, np.int64)
    job.is_double, job.scores = cnp.PyArray_TYPE(scores) == cnp.NPY_DOUBLE, cnp.PyArray_DATA(scores)
    job.ended, job.chosen = <uint8_t *>cnp.PyArray_DATA(flags), integers(chosen)
    interruptible_for(select_part, &job, parts_for(size, job.sources.count), <double>size * job.most)
    return chosen


def trace_back(cnp.ndarray ids not None, parents):
    """For `[time, batch, beams]`, the ids along the ancestors of each beam of the last step."""
    cdef cnp.ndarray words = as_integers(ids)
    cdef cnp.ndarray links = shaped(as_integers(parents), (<object>ids).shape)
    cdef cnp.ndarray out = np.empty((<object>ids).shape, np.int64)
    cdef Py_ssize_t steps, batch, beams, i, k, t, beam, first
    steps, batch, beams = (<object>ids).shape
    check_range(links[1:], beams, "parent")
    for i in range(batch):
        for k in range(beams):
            beam = k
            for t in range(steps - 1, -1, -1):
                first = (t * batch + i) * beams
                integers(out)[first + k] = integers(words)[first + beam]
                beam = integers(links)[first + beam]
    return out.astype(ids.dtype, copy=False)
