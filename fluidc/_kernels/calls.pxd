from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t

from fluidc._kernels.dispatch cimport FC_OPERANDS, FC_SCALARS, fc_kernels, fc_upcoming
from fluidc._kernels.division cimport Work
from fluidc._kernels.gemm cimport Factor
from fluidc._kernels.tasks cimport Task

# A buffer has a row for each...
cpdef enum:
    STRIP        # row of the strip that a chain is working on
    STEP         # running sequence of a part
    CHUNK        # token in a few steps of a part
    TOKEN        # token
    SEQUENCE     # sequence, in the loop's order
    SHARED       # (there is only one)
    PARTIAL_SUM  # thread, in double precision
    OUTER        # token, in the caller's own order
    KINDS

# The calls that are not row kernels.
cpdef enum:
    GATHER = -1
    SCATTER = -2
    PRODUCT = -3

# When a chain runs, in each chunk of steps.
cpdef enum:
    BEFORE
    IN_LOOP
    AFTER


# A region's task has these as its integers: a Header, and then its buffers, factors, chains and
# calls. Its numbers are the scalars of each call in turn. See `regions/encoding.py`.
cdef struct Header:
    Work work
    int64_t parts, sharers, sequences, tokens, longest, is_backward
    # The positions of some tensors or buffers that only one kind of region has, or -1.
    int64_t extras[5]
    int64_t buffer_count, factor_count, chain_count, call_count

cdef struct ListedBuffer:
    # Scratch has no tensor. A sum is added to in each step.
    int64_t kind, width, tensor, is_dense, is_sum

cdef struct ListedFactor:
    int64_t tensor, precision, is_packed, k, n

cdef struct ListedChain:
    int64_t phase, touched, call_count

cdef struct Operand:
    int64_t buffer, offset, plane, line_stride, step

# It is followed by its operands.
cdef struct Call:
    int64_t kernel, factor, is_pointwise, may_rest, planes, line_count, cols, operand_count


cdef struct Buffer:
    ListedBuffer listed
    # For scratch, in bytes: the distance of its rows, and its place in the workspace.
    ptrdiff_t stride, offset
    # The most rows that a strip of it has, and the last phase that touches it.
    ptrdiff_t strip, phase

cdef struct Chain:
    ptrdiff_t phase, strip, first, stop, elements

cdef struct Region:
    const Header *header
    const fc_kernels *kernels
    const ListedFactor *factors
    Buffer *buffers
    Chain *chains
    const Call **calls
    const double *scalars
    ptrdiff_t chunk_rows, tables_size, strips_size
    # The threads that a call is cut for. If they are staggered instead, it has room for two chunks.
    ptrdiff_t sharers, chunks_held
    bint weights_are_cached

# A buffer as one part sees it. Strides are in bytes. `other` is the distance of the sharers' own
# copies, or of the steps of an OUTER array.
cdef struct Memory:
    char *data
    ptrdiff_t kind, stride, other

# What a part is working on: the first row in each kind of buffer, and how many.
cdef struct Rows:
    const Region *region
    const Chain *chain
    Memory *memory
    Factor *factors
    const int64_t *places
    ptrdiff_t count, first_sharer
    ptrdiff_t first[<int>KINDS]
    fc_upcoming upcoming
    bint is_odd_step, are_idle


cdef Region *prepare_region(Task *task, ptrdiff_t most_chunk_rows, bint is_staggered) noexcept nogil
cdef void begin_part(Rows *rows, Task *task, ptrdiff_t part, ptrdiff_t first_sequence) noexcept nogil
cdef void run_chain(Rows *rows) noexcept nogil
cdef void run_phase(
    Rows *rows, int phase, ptrdiff_t first, ptrdiff_t stop, ptrdiff_t chunk_start
) noexcept nogil


cdef inline const Operand *operands_of(const Call *call) noexcept nogil:
    return <const Operand *>(call + 1)


cdef inline char *outer_row(const Rows *rows, const Memory *outer, ptrdiff_t token) noexcept nogil:
    cdef const int64_t *place = rows.places + 2 * token
    return outer.data + place[0] * outer.stride + place[1] * outer.other
