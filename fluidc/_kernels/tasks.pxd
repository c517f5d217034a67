from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t, intptr_t, uint64_t

cdef extern from "task.h" nogil:
    enum:
        MOST_PARTS "FC_MOST_PARTS"

    ctypedef struct Tensor "fc_tensor":
        char *data
        int type, itemsize, rank
        const intptr_t *shape
        const intptr_t *strides

    ctypedef struct Task "fc_task"

    ctypedef struct Kernel "fc_kernel":
        int (*prepare)(Task *) noexcept nogil
        int (*run)(Task *, ptrdiff_t) noexcept nogil

    ctypedef struct Task "fc_task":
        const Kernel *kernel
        Tensor *tensors
        const int64_t *integers
        const double *numbers
        ptrdiff_t tensor_count, parts, threads
        double nanoseconds
        ptrdiff_t workspace_size, scratch_size
        void *job
        size_t job_size
        char *workspace
        const int64_t *successors
        const int64_t *followers
        ptrdiff_t successor_count, follower_count, dependency_count, gate
        Task *first_gated
        Task *next_gated
        bint is_urgent, is_update
        int64_t began, ended

    ctypedef struct PartTimes "fc_part_times":
        double nanoseconds, shared, longest, forks, pieces

    ctypedef struct Run "fc_run":
        Task *tasks
        ptrdiff_t count, threads
        void *ready
        char *scratch
        ptrdiff_t scratch_size
        int (*handle_signals)() noexcept nogil
        bint is_timed
        PartTimes *part_times
        ptrdiff_t failed
        bint was_interrupted
        int64_t time_stalled


cdef inline ptrdiff_t size_of(const Tensor *tensor) noexcept nogil:
    cdef ptrdiff_t size = 1
    cdef int axis
    for axis in range(tensor.rank):
        size *= tensor.shape[axis]
    return size


cdef inline bint is_given(const Tensor *tensor) noexcept nogil:
    return tensor.itemsize != 0


cdef inline ptrdiff_t step_of(const Tensor *tensor, int axis) noexcept nogil:
    """The stride of a tensor of floats in elements. A negative axis counts from the end."""
    cdef ptrdiff_t stride = tensor.strides[axis + tensor.rank if axis < 0 else axis]
    return stride >> (2 if tensor.itemsize == 4 else 3)


cdef inline double number_in(const Tensor *tensor) noexcept nogil:
    """The first element of a tensor of floats."""
    return (<float *>tensor.data)[0] if tensor.itemsize == 4 else (<double *>tensor.data)[0]
