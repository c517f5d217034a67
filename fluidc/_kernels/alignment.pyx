"""Aligning two sequences: connectionist temporal classification (CTC) and edit distance."""

cimport numpy as cnp
from libc.math cimport exp, log
from libc.stdint cimport int64_t

from fluidc._kernels.ragged cimport (
    Sequences, as_integers, as_reals, check_range, checked_sequences, doubles, first_sequence,
    integers, longest, real,
)
from fluidc._kernels.sizes cimport check_size
from fluidc._kernels.threads cimport interruptible_for, must_stop, parts_for

import numpy as np


cnp.import_array()

cdef enum:
    # Asking whether to stop reads the clock.
    STEPS_BETWEEN_LOOKS = 64


cdef struct Ctc:
    Sequences frames, targets
    Py_ssize_t classes, blank, scratch_size
    bint is_double
    const int64_t *labels
    void *log_probs
    void *gradient  # holds the probabilities at first; NULL if it is not wanted
    double *losses
    char *scratch


# A target with blanks around each label: state 2k + 1 is label k, and even states are blanks.
cdef struct States:
    const int64_t *labels
    Py_ssize_t count, blank


cdef inline int64_t class_of(States states, Py_ssize_t s) noexcept nogil:
    return states.labels[s // 2] if s % 2 else states.blank


cdef inline bint skips_blank(States states, Py_ssize_t s) noexcept nogil:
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


cdef inline Chance chance_of(double log_chance) noexcept nogil:
    if log_chance < LOG_TINY * 1e9:
        return NEVER
    cdef int64_t scale = <int64_t>(log_chance / LOG_TINY) if log_chance < LOG_TINY else 0
    return Chance(exp(log_chance - scale * LOG_TINY), scale)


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


# Each has `[frames, states]` chances: of the state's class, and of all paths up to the state.
cdef struct Trellis:
    Chance *emitted
    Chance *alpha


cdef Chance ctc_forward(
    Trellis trellis, const real *log_probs, Py_ssize_t frames, Py_ssize_t classes, States states
) noexcept nogil:
    """Fill the trellis, and return the likelihood of the target."""
    cdef Py_ssize_t t, s, n = states.count
    cdef Chance *alpha = trellis.alpha
    cdef Chance *emitted = trellis.emitted
    cdef Chance total, blank
    for t in range(frames):
        if t % STEPS_BETWEEN_LOOKS == 0 and must_stop():
            return CERTAIN
        blank = chance_of(log_probs[states.blank])
        for s in range(n):
            emitted[s] = chance_of(log_probs[states.labels[s // 2]]) if s % 2 else blank
        for s in range(n):
            if t == 0:
                total = CERTAIN if s < 2 else NEVER
            else:
                total = either(alpha[s - n], alpha[s - n - 1]) if s else alpha[s - n]
                if skips_blank(states, s):
                    total = either(total, alpha[s - n - 2])
            alpha[s] = both(total, emitted[s])
        alpha, emitted, log_probs = alpha + n, emitted + n, log_probs + classes
    alpha -= n
    return either(alpha[n - 1], alpha[n - 2]) if n > 1 else alpha[0]


cdef void ctc_backward(
    real *gradient, Trellis trellis, Py_ssize_t frames, Py_ssize_t classes, States states,
    Chance likelihood,
) noexcept nogil:
    """Subtract from `gradient` how likely each state is at each frame, given the target."""
    cdef Py_ssize_t t, s, n = states.count
    cdef Chance *beta = trellis.alpha + frames * n
    cdef Chance passing
    for s in range(n):
        beta[s] = CERTAIN if s >= n - 2 else NEVER
    for t in range(frames - 1, -1, -1):
        if (frames - 1 - t) % STEPS_BETWEEN_LOOKS == 0 and must_stop():
            return
        for s in range(n):
            passing = both(trellis.alpha[t * n + s], beta[s])
            gradient[t * classes + class_of(states, s)] -= quotient(passing, likelihood)
            beta[s] = both(beta[s], trellis.emitted[t * n + s])
        for s in range(n - 1):
            beta[s] = either(beta[s], beta[s + 1])
            if skips_blank(states, s + 2):
                beta[s] = either(beta[s], beta[s + 2])


cdef double ctc_sequence(
    Ctc *job, const real *log_probs, Py_ssize_t i, Trellis trellis
) noexcept nogil:
    cdef Py_ssize_t k, classes = job.classes, begin = job.frames.offsets[i]
    cdef Py_ssize_t frames = job.frames.offsets[i + 1] - begin
    cdef Py_ssize_t length = job.targets.offsets[i + 1] - job.targets.offsets[i], repeats = 0
    cdef States states = States(job.labels + job.targets.offsets[i], 2 * length + 1, job.blank)
    cdef real *gradient = <real *>job.gradient + begin * classes if job.gradient else NULL
    cdef Chance likelihood
    for k in range(1, length):
        repeats += states.labels[k] == states.labels[k - 1]
    if frames == 0 or frames < length + repeats:
        for k in range(frames * classes if gradient else 0):
            gradient[k] = 0
        return 0
    log_probs += begin * classes
    likelihood = ctc_forward(trellis, log_probs, frames, classes, states)
    if gradient:
        ctc_backward(gradient, trellis, frames, classes, states, likelihood)
    return -log(likelihood.fraction) - likelihood.scale * LOG_TINY


cdef void ctc_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Ctc *job = <Ctc *>shared
    cdef Sequences batch = job.frames
    cdef Chance *own = <Chance *>job.scratch + 2 * part * job.scratch_size
    cdef Trellis trellis = Trellis(own, own + job.scratch_size)
    cdef Py_ssize_t i
    for i in range(first_sequence(batch, part, parts), first_sequence(batch, part + 1, parts)):
        if job.is_double:
            job.losses[i] = ctc_sequence(job, <double *>job.log_probs, i, trellis)
        else:
            job.losses[i] = ctc_sequence(job, <float *>job.log_probs, i, trellis)


cdef int check_pairs(Sequences first, Sequences second) except -1:
    if first.count != second.count:
        raise ValueError(f"there are {first.count} input sequences, but {second.count} labels")
    return 0


def ctc(
    cnp.ndarray log_probs not None, cnp.ndarray frame_offsets not None, labels,
    cnp.ndarray label_offsets not None, Py_ssize_t blank, bint with_gradient,
):
    """Each sequence's loss, and its gradient in the logits behind `[frames, classes]` log_probs.

    Both are zero where a target does not fit into its frames.
    """
    log_probs = as_reals(log_probs, 2, log_probs)
    cdef cnp.ndarray targets = as_integers(labels)
    cdef Ctc job
    job.classes, job.blank = cnp.PyArray_DIM(log_probs, 1), blank
    if not 0 <= blank < job.classes:
        raise ValueError(f"blank must be in [0, {job.classes}), but is {blank}")
    check_range(targets, job.classes, "label")
    job.frames = checked_sequences(frame_offsets, len(log_probs))
    job.targets = checked_sequences(label_offsets, cnp.PyArray_SIZE(targets))
    check_pairs(job.frames, job.targets)
    cells = (np.diff(frame_offsets) + 1.0) * (2 * np.diff(label_offsets) + 1)
    cdef double nanoseconds = 10 * cells.sum(), most_cells = cells.max(initial=0)
    check_size(most_cells, "the table of frames and labels")
    job.scratch_size = <Py_ssize_t>most_cells
    cdef Py_ssize_t parts = parts_for(nanoseconds, job.frames.count)
    cdef cnp.ndarray scratch = np.empty((parts, 2, job.scratch_size, sizeof(Chance)), np.uint8)
    cdef cnp.ndarray losses = np.empty(job.frames.count)
    cdef cnp.ndarray gradient = np.exp(log_probs) if with_gradient else None
    job.is_double = cnp.PyArray_TYPE(log_probs) == cnp.NPY_DOUBLE
    job.log_probs, job.labels = cnp.PyArray_DATA(log_probs), integers(targets)
    job.gradient = cnp.PyArray_DATA(gradient) if with_gradient else NULL
    job.losses, job.scratch = doubles(losses), <char *>cnp.PyArray_DATA(scratch)
    interruptible_for(ctc_part, &job, parts, nanoseconds)
    return losses.astype(log_probs.dtype, copy=False), gradient


cdef struct Edits:
    Sequences guesses, references
    const int64_t *guess_tokens
    const int64_t *reference_tokens
    int64_t *distances
    int64_t *scratch
    Py_ssize_t scratch_size


cdef int64_t count_edits(const Edits *job, Py_ssize_t i, int64_t *row) noexcept nogil:
    """`row[j]` is the distance from the guess so far to the first j tokens of the reference."""
    cdef const int64_t *reference = job.reference_tokens + job.references.offsets[i]
    cdef Py_ssize_t t, j, length = job.references.offsets[i + 1] - job.references.offsets[i]
    cdef int64_t diagonal, replaced
    for j in range(length + 1):
        row[j] = j
    for t in range(job.guesses.offsets[i], job.guesses.offsets[i + 1]):
        if t % STEPS_BETWEEN_LOOKS == 0 and must_stop():
            break
        diagonal = row[0]
        row[0] += 1
        for j in range(length):
            replaced = diagonal + (job.guess_tokens[t] != reference[j])
            diagonal = row[j + 1]
            row[j + 1] = min(replaced, min(diagonal, row[j]) + 1)
    return row[length]


cdef void edits_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Edits *job = <Edits *>shared
    cdef Sequences batch = job.guesses
    cdef Py_ssize_t i
    for i in range(first_sequence(batch, part, parts), first_sequence(batch, part + 1, parts)):
        job.distances[i] = count_edits(job, i, job.scratch + part * job.scratch_size)


def edit_distances(
    guesses, cnp.ndarray guess_offsets not None, references, cnp.ndarray reference_offsets not None
):
    """The Levenshtein distance of each pair of sequences."""
    cdef cnp.ndarray first = as_integers(guesses), second = as_integers(references)
    cdef Edits job
    job.guesses = checked_sequences(guess_offsets, cnp.PyArray_SIZE(first))
    job.references = checked_sequences(reference_offsets, cnp.PyArray_SIZE(second))
    check_pairs(job.guesses, job.references)
    job.scratch_size = longest(job.references) + 1
    cdef double cells = <double>cnp.PyArray_SIZE(first) * cnp.PyArray_SIZE(second)
    cdef Py_ssize_t parts = parts_for(cells / max(job.guesses.count, 1), job.guesses.count)
    cdef cnp.ndarray scratch = np.empty((parts, job.scratch_size), np.int64)
    cdef cnp.ndarray distances = np.empty(job.guesses.count, np.int64)
    job.guess_tokens, job.reference_tokens = integers(first), integers(second)
    job.scratch, job.distances = integers(scratch), integers(distances)
    interruptible_for(edits_part, &job, parts, cells)
    return distances
