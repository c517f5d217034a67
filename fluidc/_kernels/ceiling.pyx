"""Work that runs at the CPU's ceiling, for other rates to be compared with."""

cimport numpy as cnp

import numpy as np

from fluidc._kernels.dispatch cimport fc_kernels, kernels_for
from fluidc._kernels.threads cimport parallel_for

cnp.import_array()

# The kernel counts in float32, which is exact up to 2**24 for its sums together.
MOST_ROUNDS = 2**19


cdef struct Job:
    const fc_kernels *kernels
    Py_ssize_t rounds
    double *counts


cdef void run_part(void *data, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Job *job = <Job *>data
    job.counts[part] = job.kernels.multiply_adds(job.rounds, 1, 1)


def multiply_adds(Py_ssize_t rounds, Py_ssize_t parts):
    """Run `rounds` of float32 multiply-adds in each of `parts`; returns how many were done."""
    if not 0 <= rounds <= MOST_ROUNDS or parts < 1:
        raise ValueError(f"cannot run {rounds} rounds in {parts} parts")
    cdef cnp.ndarray counts = np.zeros(parts)
    cdef Job job = Job(
        kernels_for(np.empty(0, "float32")), rounds, <double *>cnp.PyArray_DATA(counts)
    )
    with nogil:
        parallel_for(run_part, &job, parts)
    return int(counts.sum())
