"""Beam search: choosing the best continuations, and tracing them back. All tensors are dense."""

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t, uint8_t, uint64_t

from fluidc._kernels.launch cimport divide, register
from fluidc._kernels.ragged cimport Sequences, divide_unevenly, first_sequence, real, sequences_in
from fluidc._kernels.tasks cimport Task, Tensor, size_of
from fluidc._kernels.threads cimport must_stop, share

# The log-probability that stands for "never", as in Fluid. Unlike -inf, it can be added up.
IMPOSSIBLE = -1e9
cdef double impossible = IMPOSSIBLE

cdef enum:
    # Keeping more than this many in order can take far longer than reading the scores.
    MANY_BEAMS = 64


cdef inline bint outranks(real score, real other) noexcept nogil:
    """NaN ranks first, so that it shows in the result."""
    return score > other or (score != score and other == other)


# The tensors of "beam_step". `log_probs` is [batch, beams, vocabulary], and the others are
# [batch, beams]. Its integer is the end token.
cdef struct Step:
    Tensor new_totals, tokens, parents, new_finished, new_lengths, log_probs, totals, finished, lengths


cdef void step_example(const Step *step, real *best, ptrdiff_t first, int64_t end_token) noexcept nogil:
    """One step for the beams from row `first`. `best` stays sorted; of equals, the first wins."""
    cdef ptrdiff_t beams = step.log_probs.shape[1], words = step.log_probs.shape[2], kept = 0, beam, token, k
    cdef int64_t *tokens = <int64_t *>step.tokens.data + first
    cdef int64_t *parents = <int64_t *>step.parents.data + first
    cdef const uint8_t *finished = <uint8_t *>step.finished.data + first
    cdef const int64_t *lengths = <int64_t *>step.lengths.data + first
    cdef const real *log_probs
    cdef real total, score
    cdef bint has_ended
    for beam in range(beams):
        if beams > MANY_BEAMS and must_stop():
            return
        log_probs = <real *>step.log_probs.data + (first + beam) * words
        total, has_ended = (<real *>step.totals.data)[first + beam], finished[beam]
        for token in range(words):
            if has_ended:
                score = total if token == end_token else total + <real>impossible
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
        has_ended = finished[parents[k]]
        (<int64_t *>step.new_lengths.data)[first + k] = <uint64_t>lengths[parents[k]] + (not has_ended)
        (<uint8_t *>step.new_finished.data)[first + k] = has_ended or tokens[k] == end_token


cdef int prepare_step(Task *task) noexcept nogil:
    cdef const Tensor *log_probs = &(<Step *>task.tensors).log_probs
    cdef double beams = log_probs.shape[1]
    return divide(task, 0.5 * size_of(log_probs) + log_probs.shape[0] * beams * beams, log_probs.shape[0])


cdef int run_step(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Step *step = <Step *>task.tensors
    cdef ptrdiff_t i, batch = step.totals.shape[0], beams = step.totals.shape[1]
    for i in range(share(batch, part, task.parts), share(batch, part + 1, task.parts)):
        if step.totals.itemsize == 8:
            step_example(step, <double *>step.new_totals.data + i * beams, i * beams, task.integers[0])
        else:
            step_example(step, <float *>step.new_totals.data + i * beams, i * beams, task.integers[0])
    return 0


# The tensors of "select_beams": [sources, most], [rows, width], and a bool for each row.
cdef struct Selection:
    Tensor chosen, scores, ended, offsets


cdef inline bint goes_before(
    const real *scores, ptrdiff_t width, int64_t a, int64_t b
) noexcept nogil:
    return outranks(scores[a], scores[b]) or (scores[a] == scores[b] and a // width > b // width)


cdef void select_source(const Selection *selection, const real *scores, ptrdiff_t i) noexcept nogil:
    """Ties go as in Fluid: the later row ranks higher, and an equal replaces the last one kept."""
    cdef Sequences sources = sequences_in(&selection.offsets)
    cdef ptrdiff_t most = selection.chosen.shape[1], width = selection.scores.shape[1]
    cdef int64_t *chosen = <int64_t *>selection.chosen.data + i * most
    cdef ptrdiff_t kept = 0, row, candidate, k
    for row in range(sources.offsets[i], sources.offsets[i + 1]):
        if most > MANY_BEAMS and must_stop():
            return
        for candidate in range(row * width, row * width + (1 if selection.ended.data[row] else width)):
            if kept < most:
                kept += 1
            elif goes_before(scores, width, chosen[kept - 1], candidate):
                continue
            k = kept - 1
            while k and goes_before(scores, width, candidate, chosen[k - 1]):
                chosen[k] = chosen[k - 1]
                k -= 1
            chosen[k] = candidate
    for k in range(kept, most):
        chosen[k] = -1


cdef int prepare_select(Task *task) noexcept nogil:
    cdef const Selection *selection = <Selection *>task.tensors
    cdef double sorting = <double>size_of(&selection.chosen) * selection.chosen.shape[1]
    divide_unevenly(task, size_of(&selection.scores) + sorting, selection.chosen.shape[0])
    return 0


cdef int run_select(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Selection *selection = <Selection *>task.tensors
    cdef Sequences batch = sequences_in(&selection.offsets)
    cdef ptrdiff_t i
    for i in range(first_sequence(batch, part, task.parts), first_sequence(batch, part + 1, task.parts)):
        if selection.scores.itemsize == 8:
            select_source(selection, <double *>selection.scores.data, i)
        else:
            select_source(selection, <float *>selection.scores.data, i)
    return 0


# The tensors of "trace_back", int64 [time, batch, beams]. The parents have been checked, and lack the
# first step.
cdef struct Tree:
    Tensor paths, ids, parents


cdef int prepare_trace_back(Task *task) noexcept nogil:
    return divide(task, 2.0 * size_of(task.tensors), task.tensors[0].shape[1])


cdef int run_trace_back(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Tree *tree = <Tree *>task.tensors
    cdef ptrdiff_t steps = tree.ids.shape[0], batch = tree.ids.shape[1], beams = tree.ids.shape[2]
    cdef ptrdiff_t i, k, t, beam, first
    for i in range(share(batch, part, task.parts), share(batch, part + 1, task.parts)):
        for k in range(beams):
            beam = k
            for t in range(steps - 1, -1, -1):
                first = (t * batch + i) * beams
                (<int64_t *>tree.paths.data)[first + k] = (<int64_t *>tree.ids.data)[first + beam]
                if t:
                    beam = (<int64_t *>tree.parents.data)[first - batch * beams + beam]
    return 0


register("beam_step", prepare_step, run_step)
register("select_beams", prepare_select, run_select)
register("trace_back", prepare_trace_back, run_trace_back)
