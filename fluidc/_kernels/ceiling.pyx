"""Work that runs at the CPU's ceiling, for other rates to be compared with."""

from libc.stddef cimport ptrdiff_t

from fluidc._kernels.dispatch cimport kernels_of
from fluidc._kernels.launch cimport register
from fluidc._kernels.tasks cimport MOST_PARTS, Task

import numpy as np

from fluidc._kernels.launch import launch_now

# The kernel counts in float32, which is exact up to 2**24 for its sums together.
MOST_ROUNDS = 2**19


cdef int prepare_rounds(Task *task) noexcept nogil:
    """(a float64 count for each part), with the rounds."""
    task.parts = task.tensors[0].shape[0]
    task.nanoseconds = 2.0 * task.parts * task.integers[0]
    return 0


cdef int run_rounds(Task *task, ptrdiff_t part) noexcept nogil:
    (<double *>task.tensors[0].data)[part] = kernels_of(4).multiply_adds(task.integers[0], 1, 1)
    return 0


register("multiply_adds", prepare_rounds, run_rounds)


def multiply_adds(Py_ssize_t rounds, Py_ssize_t parts):
    """Run `rounds` of float32 multiply-adds in each of `parts`; returns how many were done."""
    if not 0 <= rounds <= MOST_ROUNDS or not 1 <= parts <= MOST_PARTS:
        raise ValueError(f"cannot run {rounds} rounds in {parts} parts")
    counts = np.zeros(parts)
    launch_now("multiply_adds", [counts], [rounds], [])
    return int(counts.sum())
