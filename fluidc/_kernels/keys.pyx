# distutils: extra_compile_args = -ffp-contract=off
"""The 64-bit keys that random tasks draw from."""

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t, uint32_t, uint64_t

from fluidc._kernels.launch cimport register
from fluidc._kernels.tasks cimport Task, Tensor, is_given, size_of

cdef extern from "draws.h" nogil:
    void fc_draw(double *out, ptrdiff_t count, uint64_t key)


cdef inline uint64_t mix(uint64_t key, uint64_t number) noexcept nogil:
    """One round of SplitMix64."""
    cdef uint64_t z = key + (number + 1) * 0x9E3779B97F4A7C15ULL
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL
    return z ^ (z >> 31)


cdef inline uint64_t *keys_in(const Task *task, ptrdiff_t position) noexcept nogil:
    return <uint64_t *>task.tensors[position].data


cdef int prepare_keys(Task *task) noexcept nogil:
    task.nanoseconds = 2.0 * size_of(task.tensors)
    return 0


cdef inline uint64_t *element(const Tensor *matrix, ptrdiff_t i, ptrdiff_t j) noexcept nogil:
    return <uint64_t *>(matrix.data + i * matrix.strides[0] + j * matrix.strides[1])


cdef int run_mix(Task *task, ptrdiff_t part) noexcept nogil:
    """(new keys, keys, the numbers to mix in), as matrices of one shape."""
    cdef const Tensor *out = task.tensors
    cdef ptrdiff_t i, j
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            element(out, i, j)[0] = mix(element(out + 1, i, j)[0], element(out + 2, i, j)[0])
    return 0


cdef struct Uniform:
    Tensor draws, keys


cdef int run_uniform(Task *task, ptrdiff_t part) noexcept nogil:
    """(float64 [keys, count], keys), with the bounds."""
    cdef Uniform *tensors = <Uniform *>task.tensors
    cdef double *draws = <double *>tensors.draws.data
    cdef double low = task.numbers[0], high = task.numbers[1]
    cdef ptrdiff_t i, count = tensors.draws.shape[1]
    for i in range(tensors.draws.shape[0]):
        fc_draw(draws + i * count, count, keys_in(task, 1)[i])
    for i in range(size_of(&tensors.draws)):
        draws[i] = low + (high - low) * draws[i]
    return 0


cdef struct RowKeys:
    Tensor keys, key


cdef int run_row_keys(Task *task, ptrdiff_t part) noexcept nogil:
    """(keys [rows, pieces], a key), with the width of a piece.

    With these, the kernel `dropout_mask` draws the same for a row in any number of pieces.
    """
    cdef RowKeys *tensors = <RowKeys *>task.tensors
    cdef uint64_t key
    cdef uint32_t shift
    cdef ptrdiff_t row, piece, pieces = tensors.keys.shape[1]
    for row in range(tensors.keys.shape[0]):
        key = mix(keys_in(task, 1)[0], row)
        for piece in range(pieces):
            # The kernel adds its column, times this number, to the low half of the key.
            shift = <uint32_t>(<uint64_t>piece * task.integers[0] * 0x9E3779B1ULL)
            keys_in(task, 0)[row * pieces + piece] = key >> 32 << 32 | <uint32_t>(<uint32_t>key + shift)
    return 0


cdef struct TokenKeys:
    Tensor keys, key, offsets, ranks


cdef int run_token_keys(Task *task, ptrdiff_t part) noexcept nogil:
    """For each token of a loop, the key that the general path gives its row in its step.

    (keys, the loop's key, offsets, ranks), with (the operator's stream, whether the key is the same
    in each step). Padded keys are [sequences, steps], with no offsets and no ranks.
    """
    cdef TokenKeys *tensors = <TokenKeys *>task.tensors
    cdef const Tensor *out = &tensors.keys
    cdef const int64_t *offsets = <int64_t *>tensors.offsets.data
    cdef bint is_padded = not is_given(&tensors.offsets)
    cdef ptrdiff_t sequence, step, length, row
    cdef uint64_t key = keys_in(task, 1)[0]
    cdef char *first
    for sequence in range(out.shape[0] if is_padded else tensors.ranks.shape[0]):
        if is_padded:
            first, length, row = out.data + sequence * out.strides[0], out.shape[1], sequence
        else:
            first, length = out.data + 8 * offsets[sequence], offsets[sequence + 1] - offsets[sequence]
            row = (<int64_t *>tensors.ranks.data)[sequence]
        for step in range(length):
            if not task.integers[1]:
                key = mix(mix(keys_in(task, 1)[0], step), task.integers[0])
            (<uint64_t *>(first + step * (out.strides[1] if is_padded else 8)))[0] = mix(key, row)
    return 0


register("mix_keys", prepare_keys, run_mix)
register("uniform", prepare_keys, run_uniform)
register("row_keys", prepare_keys, run_row_keys)
register("token_keys", prepare_keys, run_token_keys)
