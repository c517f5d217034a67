"""Aligning two sequences: connectionist temporal classification (CTC) and edit distance."""

from libc.float cimport DBL_MIN, FLT_MIN
from libc.math cimport log
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t
from libc.string cimport memset

from fluidc._kernels.launch cimport register
from fluidc._kernels.ragged cimport (
    Sequences, divide_unevenly, first_sequence, length_of, memory_of, real, reserve_for_each_part,
    sequences_in,
)
from fluidc._kernels.tasks cimport MOST_PARTS, Task, Tensor
from fluidc._kernels.threads cimport configured_count, must_stop, parallel_for, parts_for, share

cdef enum:
    # Asking whether to stop reads the clock.
    STEPS_BETWEEN_LOOKS = 64


# A target with blanks around each label: state 2k + 1 is label k, and even states are blanks.
cdef struct States:
    const int64_t *labels
    ptrdiff_t count, blank


cdef inline int64_t class_of(States states, ptrdiff_t s) noexcept nogil:
    return states.labels[s // 2] if s % 2 else states.blank


cdef inline bint skips_blank(States states, ptrdiff_t s) noexcept nogil:
    """Whether state s can follow state s - 2."""
    if not 2 <= s < states.count:
        return False
    return class_of(states, s) != states.blank and class_of(states, s) != class_of(states, s - 2)


# `fraction * TINY ** scale`: a probability that cannot underflow, and adds without a logarithm.
cdef struct Chance:
    double fraction
    int64_t scale

cdef double TINY = 2.0 ** -256, LOG_TINY = log(TINY)
cdef Chance CERTAIN = Chance(1, 0), NEVER = Chance(0, <int64_t>1 << 60)


cdef inline Chance chance_of(real probability) noexcept nogil:
    """As in Fluid, no class is impossible, so a target with a masked label still has a gradient."""
    cdef double least = FLT_MIN if real is float else DBL_MIN
    cdef double fraction = least if probability < least else probability
    cdef int64_t scale = 0
    while fraction < TINY:
        fraction, scale = fraction / TINY, scale + 1
    return Chance(fraction, scale)


cdef inline Chance either(Chance a, Chance b) noexcept nogil:
    if a.scale == b.scale:
        return Chance(a.fraction + b.fraction, a.scale)
    if a.scale > b.scale:
        a, b = b, a
    return Chance(a.fraction + b.fraction * (TINY if b.scale == a.scale + 1 else 0), a.scale)


cdef inline Chance both(Chance a, Chance b) noexcept nogil:
    """Its fraction stays between TINY and a little above 1."""
    cdef Chance c = Chance(a.fraction * b.fraction, a.scale + b.scale)
    if c.fraction < TINY:
        return Chance(c.fraction / TINY, c.scale + 1) if c.fraction else NEVER
    if c.fraction > 1 and c.scale:
        return Chance(c.fraction * TINY, c.scale - 1)
    return c


cdef inline double quotient(Chance part, Chance whole) noexcept nogil:
    cdef double ratio = part.fraction / whole.fraction
    cdef int64_t behind = part.scale - whole.scale
    return ratio if behind == 0 else ratio / TINY if behind < 0 else ratio * TINY * (behind == 1)


# The tensors of "ctc", all dense. The probabilities are [frames, classes], and the labels have been
# checked. If it is wanted, the gradient in the logits takes the place of the probabilities.
cdef struct Ctc:
    Tensor losses, probabilities, frame_offsets, labels, label_offsets

# Its integers. The offsets have been checked against the two lengths.
cdef struct CtcSettings:
    int64_t blank, most_frames, most_labels, wants_gradient

# One sequence. For each frame and state, alpha is the chance of all paths up to and with that frame,
# and beta that of all paths from the next one on.
cdef struct Trellis:
    char *probabilities
    bint is_double
    ptrdiff_t frames, classes
    States states
    Chance *alpha
    Chance *beta
    Chance likelihood


cdef void fill_alpha(Trellis *trellis, const real *probabilities) noexcept nogil:
    """It also finds the likelihood of the target."""
    cdef States states = trellis.states
    cdef ptrdiff_t t, s, n = states.count
    cdef Chance *alpha = trellis.alpha
    cdef Chance total
    for t in range(trellis.frames):
        if t % STEPS_BETWEEN_LOOKS == 0 and must_stop():
            return
        for s in range(n):
            if t == 0:
                total = CERTAIN if s < 2 else NEVER
            else:
                total = either(alpha[s - n], alpha[s - n - 1]) if s else alpha[s - n]
                if skips_blank(states, s):
                    total = either(total, alpha[s - n - 2])
            alpha[s] = both(total, chance_of(probabilities[class_of(states, s)]))
        alpha, probabilities = alpha + n, probabilities + trellis.classes
    alpha -= n
    trellis.likelihood = either(alpha[n - 1], alpha[n - 2]) if n > 1 else alpha[0]


cdef void fill_beta(const Trellis *trellis, const real *probabilities) noexcept nogil:
    cdef States states = trellis.states
    cdef ptrdiff_t t, s, n = states.count
    cdef Chance *beta = trellis.beta + (trellis.frames - 1) * n
    cdef const real *following
    for s in range(n):
        beta[s] = CERTAIN if s >= n - 2 else NEVER
    for t in range(trellis.frames - 2, -1, -1):
        if t % STEPS_BETWEEN_LOOKS == 0 and must_stop():
            return
        beta, following = beta - n, probabilities + (t + 1) * trellis.classes
        for s in range(n):
            beta[s] = both(beta[s + n], chance_of(following[class_of(states, s)]))
        for s in range(n - 1):
            beta[s] = either(beta[s], beta[s + 1])
            if skips_blank(states, s + 2):
                beta[s] = either(beta[s], beta[s + 2])


cdef void fill_table(void *shared, Py_ssize_t piece, Py_ssize_t pieces) noexcept nogil:
    """Piece 0 is alpha, and piece 1 is beta."""
    cdef Trellis *trellis = <Trellis *>shared
    if piece == 0 and trellis.is_double:
        fill_alpha(trellis, <double *>trellis.probabilities)
    elif piece == 0:
        fill_alpha(trellis, <float *>trellis.probabilities)
    elif trellis.is_double:
        fill_beta(trellis, <double *>trellis.probabilities)
    else:
        fill_beta(trellis, <float *>trellis.probabilities)


cdef void subtract_visits(
    real *gradient, const Trellis *trellis, ptrdiff_t first, ptrdiff_t stop
) noexcept nogil:
    """Subtract how likely each state is at each of these frames, given the target."""
    cdef States states = trellis.states
    cdef ptrdiff_t t, s, n = states.count
    cdef Chance passing, likelihood = trellis.likelihood
    for t in range(first, stop):
        if t % STEPS_BETWEEN_LOOKS == 0 and must_stop():
            return
        for s in range(n):
            passing = both(trellis.alpha[t * n + s], trellis.beta[t * n + s])
            gradient[t * trellis.classes + class_of(states, s)] -= quotient(passing, likelihood)


cdef void finish_gradient(void *shared, Py_ssize_t piece, Py_ssize_t pieces) noexcept nogil:
    cdef const Trellis *trellis = <Trellis *>shared
    cdef ptrdiff_t first = share(trellis.frames, piece, pieces), stop = share(trellis.frames, piece + 1, pieces)
    if trellis.is_double:
        subtract_visits(<double *>trellis.probabilities, trellis, first, stop)
    else:
        subtract_visits(<float *>trellis.probabilities, trellis, first, stop)


cdef double ctc_sequence(const Task *task, ptrdiff_t i, Chance *tables) noexcept nogil:
    """Idle threads help: one with beta, and any number with the frames of the gradient."""
    cdef const Ctc *ctc = <Ctc *>task.tensors
    cdef const CtcSettings *settings = <CtcSettings *>task.integers
    cdef Sequences inputs = sequences_in(&ctc.frame_offsets), targets = sequences_in(&ctc.label_offsets)
    cdef ptrdiff_t k, frames = length_of(inputs, i), length = length_of(targets, i), repeats = 0
    cdef ptrdiff_t classes = ctc.probabilities.shape[1], frame_bytes = classes * ctc.probabilities.itemsize
    cdef char *probabilities = ctc.probabilities.data + inputs.offsets[i] * frame_bytes
    cdef States states = States(<int64_t *>ctc.labels.data + targets.offsets[i], 2 * length + 1, settings.blank)
    for k in range(1, length):
        repeats += states.labels[k] == states.labels[k - 1]
    if frames == 0 or frames < length + repeats:
        memset(probabilities, 0, frames * frame_bytes)
        return 0
    cdef Trellis trellis = Trellis(
        probabilities, ctc.probabilities.itemsize == 8, frames, classes, states, tables,
        tables + frames * states.count, Chance(1, 0),
    )
    cdef ptrdiff_t pieces = parts_for(3.0 * frames * states.count, frames)
    if not settings.wants_gradient:
        fill_table(&trellis, 0, 1)
    elif pieces == 1:
        fill_table(&trellis, 0, 2)
        fill_table(&trellis, 1, 2)
    else:
        parallel_for(fill_table, &trellis, 2)
    if settings.wants_gradient and not must_stop():
        parallel_for(finish_gradient, &trellis, pieces)
    return -log(trellis.likelihood.fraction) - trellis.likelihood.scale * LOG_TINY


cdef inline double bytes_for_a_frame(const CtcSettings *settings) noexcept nogil:
    """In the tables of any sequence. A target with more labels than frames needs none."""
    cdef double most_states = 2.0 * min(settings.most_labels, settings.most_frames) + 1
    return (2 if settings.wants_gradient else 1) * most_states * sizeof(Chance)


cdef int prepare_ctc(Task *task) noexcept nogil:
    cdef const Ctc *ctc = <Ctc *>task.tensors
    cdef const CtcSettings *settings = <CtcSettings *>task.integers
    cdef ptrdiff_t count = ctc.losses.shape[0], frames = ctc.probabilities.shape[0]
    cdef double usual_states = 2.0 * ctc.labels.shape[0] / max(count, 1) + 1
    divide_unevenly(task, (10.0 if settings.wants_gradient else 5.0) * frames * usual_states, count)
    if settings.wants_gradient:
        task.threads = parts_for(task.nanoseconds, MOST_PARTS)
    if reserve_for_each_part(task, bytes_for_a_frame(settings) * settings.most_frames):
        return 1
    # With one very long sequence, room for each frame of the batch is less than that.
    if frames < <double>min(task.parts, configured_count()) * settings.most_frames:
        task.workspace_size, task.scratch_size = <ptrdiff_t>bytes_for_a_frame(settings) * frames, 0
    return 0


cdef int run_ctc(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Ctc *ctc = <Ctc *>task.tensors
    cdef Sequences batch = sequences_in(&ctc.frame_offsets)
    cdef ptrdiff_t i, first = first_sequence(batch, part, task.parts)
    cdef ptrdiff_t frame_bytes = <ptrdiff_t>bytes_for_a_frame(<CtcSettings *>task.integers)
    cdef char *tables = memory_of(task, part)
    cdef double loss
    if task.workspace_size // frame_bytes >= ctc.probabilities.shape[0]:
        tables = task.workspace + batch.offsets[first] * frame_bytes
    for i in range(first, first_sequence(batch, part + 1, task.parts)):
        loss = ctc_sequence(task, i, <Chance *>tables)
        if ctc.losses.itemsize == 8:
            (<double *>ctc.losses.data)[i] = loss
        else:
            (<float *>ctc.losses.data)[i] = <float>loss
    return 0


# The tensors of "edit_distances", all dense int64.
cdef struct Edits:
    Tensor distances, guesses, guess_offsets, references, reference_offsets


cdef int64_t count_edits(const Edits *edits, ptrdiff_t i, int64_t *row) noexcept nogil:
    """`row[j]` is the distance from the guess so far to the first j tokens of the reference."""
    cdef Sequences guesses = sequences_in(&edits.guess_offsets)
    cdef Sequences references = sequences_in(&edits.reference_offsets)
    cdef const int64_t *reference = <int64_t *>edits.references.data + references.offsets[i]
    cdef ptrdiff_t t, j, length = length_of(references, i)
    cdef int64_t token, diagonal, replaced
    for j in range(length + 1):
        row[j] = j
    for t in range(guesses.offsets[i], guesses.offsets[i + 1]):
        if t % STEPS_BETWEEN_LOOKS == 0 and must_stop():
            break
        token, diagonal = (<int64_t *>edits.guesses.data)[t], row[0]
        row[0] += 1
        for j in range(length):
            replaced = diagonal + (token != reference[j])
            diagonal = row[j + 1]
            row[j + 1] = min(replaced, min(diagonal, row[j]) + 1)
    return row[length]


cdef int prepare_edits(Task *task) noexcept nogil:
    cdef const Edits *edits = <Edits *>task.tensors
    cdef ptrdiff_t count = edits.distances.shape[0]
    divide_unevenly(task, <double>edits.guesses.shape[0] * edits.references.shape[0] / max(count, 1), count)
    task.workspace_size = 8 * (edits.references.shape[0] + count)
    return 0


cdef int run_edits(Task *task, ptrdiff_t part) noexcept nogil:
    """The workspace has a row for each reference. A part reuses the place of its first one."""
    cdef const Edits *edits = <Edits *>task.tensors
    cdef Sequences batch = sequences_in(&edits.guess_offsets)
    cdef ptrdiff_t i, first = first_sequence(batch, part, task.parts)
    cdef ptrdiff_t own = sequences_in(&edits.reference_offsets).offsets[first] + first
    for i in range(first, first_sequence(batch, part + 1, task.parts)):
        (<int64_t *>edits.distances.data)[i] = count_edits(edits, i, <int64_t *>task.workspace + own)
    return 0


register("ctc", prepare_ctc, run_ctc)
register("edit_distances", prepare_edits, run_edits)
