from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t

from fluidc._kernels.dispatch cimport FC_OPERANDS, FC_SCALARS, fc_kernels
from fluidc._kernels.gemm cimport Weights

# A buffer has a row for each...
cpdef enum:
    STRIP        # row of the strip that a chain is working on
    STEP         # running sequence of a part
    CHUNK        # token in a few steps of a part
    TOKEN        # token
    SEQUENCE     # sequence, in the schedule's order
    SHARED       # (there is only one)
    PARTIAL_SUM  # worker, in double precision
    OUTER        # token, in the caller's own order

# The calls that are not row kernels.
cdef enum:
    GATHER = -1
    SCATTER = -2
    PRODUCT = -3


cdef struct Buffer:
    int kind
    ptrdiff_t width, stride, strip
    # For an OUTER buffer, when it is gathered or scattered.
    int phase

cdef struct Operand:
    ptrdiff_t buffer, offset, fold, mid, step

cdef struct Call:
    ptrdiff_t kernel, weight, folds, mids, cols, operand_count
    bint is_pointwise, may_rest
    double scalars[FC_SCALARS]
    Operand operands[FC_OPERANDS]

cdef struct Chain:
    int phase
    ptrdiff_t strip, first, stop, elements

# A buffer in one run. Strides are in bytes; `other` is that of an OUTER array's steps.
cdef struct Memory:
    char *data
    int kind
    ptrdiff_t stride, other

cdef struct Run:
    const fc_kernels *kernels
    Buffer *buffers
    Call *calls
    Chain *chains
    Memory *memory
    Weights *weights
    int64_t *first_sequence
    int64_t *first_step
    int64_t *first_token
    int64_t *places
    ptrdiff_t chain_count, buffer_count, chunk_rows, scratch_size, parts
    # The threads that share each call of a part.
    ptrdiff_t sharers
    bint backward, weights_are_cached

# The steps of a loop that ends when none of its rows is running. Each part takes at least `least`
# and at most `most`, and counts them in `taken`. Its flags have a number for each row, or are NULL.
cdef struct Repeat:
    Run *run
    ptrdiff_t rows, least, most
    int64_t *taken
    Memory *running
    Memory *failed
    Memory *idle


cdef void run_part(void *job, Py_ssize_t part, Py_ssize_t parts) noexcept nogil
cdef void run_steps(Repeat *repeat) noexcept nogil
cdef void run_rows(Run *run, ptrdiff_t count) noexcept nogil
