"""Reading rows of a table by id, and adding to them."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy, memset

from fluidc._kernels.long_sums cimport LONGEST_RUN
from fluidc._kernels.threads cimport parallel_for, parts_for, share

import numpy as np

from fluidc._kernels.updates import merge_rows

cnp.import_array()

ctypedef fused real:
    float
    double

cdef enum:
    # Threads add to alternate bands of at least this many bytes, so that frequent ids, which are
    # usually neighbours, are spread over all of them and no cache line has many writers.
    BAND_BYTES = 2048


cdef struct Job:
    char *table
    char *rows
    const int64_t *ids
    int64_t padding
    Py_ssize_t count, height, row_bytes
    int band_shift
    bint is_double
    # After adding the id at position run_ends[k], its row moves to runs[k] and restarts from zero.
    const int64_t *run_ends
    char *runs


cpdef cnp.ndarray checked_ids(cnp.ndarray ids, Py_ssize_t height):
    """`ids` as contiguous int64, each of which is one of `height` rows."""
    if not cnp.PyArray_ISINTEGER(ids):
        raise ValueError(f"ids must be integers, but are {ids.dtype}")
    if cnp.PyArray_TYPE(ids) != cnp.NPY_INT64 or not cnp.PyArray_ISCARRAY_RO(ids):
        ids = np.array(ids, np.int64, order="C")
    cdef const int64_t *data = <const int64_t *>cnp.PyArray_DATA(ids)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(ids)):
        if not 0 <= data[i] < height:
            position = [int(p) for p in np.unravel_index(i, (<object>ids).shape)]
            fix = "Ids cannot be negative" if data[i] < 0 else f"It needs {data[i] + 1} rows for that"
            raise ValueError(
                f"id {data[i]} at position {position} is outside the table, whose valid range is "
                f"[0, {height}). {fix}; map unknown words to an id in that range"
            )
    return ids


cdef void start_job(
    Job *job, cnp.ndarray table, cnp.ndarray rows, cnp.ndarray ids, int64_t padding
) noexcept:
    job.table, job.rows = <char *>cnp.PyArray_DATA(table), <char *>cnp.PyArray_DATA(rows)
    job.ids, job.count = <const int64_t *>cnp.PyArray_DATA(ids), cnp.PyArray_SIZE(ids)
    job.height, job.padding = cnp.PyArray_DIM(table, 0), padding
    job.row_bytes = cnp.PyArray_NBYTES(table) // max(job.height, 1)


cdef void gather_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Job *job = <Job *>shared
    cdef Py_ssize_t i, size = job.row_bytes
    for i in range(share(job.count, part, parts), share(job.count, part + 1, parts)):
        if job.ids[i] == job.padding:
            memset(job.rows + i * size, 0, size)
        else:
            memcpy(job.rows + i * size, job.table + job.ids[i] * size, size)


def gather_rows(cnp.ndarray table not None, cnp.ndarray ids not None, int64_t padding=-1):
    """`table[ids]`, for a numeric table and ids of any shapes. The id `padding` reads zeros."""
    cdef Job job
    if not cnp.PyArray_ISNUMBER(table):
        raise ValueError(f"a table must hold numbers, but holds {table.dtype}")
    ids, table = checked_ids(ids, len(table)), cnp.PyArray_GETCONTIGUOUS(table)
    rows = np.empty((<object>ids).shape + (<object>table).shape[1:], table.dtype)
    start_job(&job, table, rows, ids, padding)
    with nogil:
        parallel_for(gather_part, &job, parts_for(job.count * (5 + 0.05 * job.row_bytes), job.count))
    return rows


cdef inline void add_row(real *total, const real *row, Py_ssize_t row_bytes) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(row_bytes // <Py_ssize_t>sizeof(real)):
        total[j] += row[j]


cdef void sum_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    """Each row has one owner, who adds in the order of the ids, whatever the number of parts."""
    cdef Job *job = <Job *>shared
    cdef Py_ssize_t i, size = job.row_bytes, band = <Py_ssize_t>1 << job.band_shift
    cdef Py_ssize_t first = part * band, run = 0
    cdef int64_t row
    while first < job.height:
        memset(job.table + first * size, 0, min(band, job.height - first) * size)
        first += parts * band
    for i in range(job.count):
        row = job.ids[i]
        if i > job.run_ends[run]:
            run += 1
        if row == job.padding or (parts > 1 and (row >> job.band_shift) % parts != part):
            continue
        if job.is_double:
            add_row(<double *>(job.table + row * size), <double *>(job.rows + i * size), size)
        else:
            add_row(<float *>(job.table + row * size), <float *>(job.rows + i * size), size)
        if i == job.run_ends[run]:
            memcpy(job.runs + run * size, job.table + row * size, size)
            memset(job.table + row * size, 0, size)


cdef Py_ssize_t find_run_ends(const Job *job, int64_t *ends) except -1:
    """Count and list the positions where an id completes a run; `job.count` closes the list."""
    cdef Py_ssize_t i, found = 0
    cdef cnp.ndarray counts
    cdef uint8_t *seen
    cdef int64_t row
    if job.count > LONGEST_RUN:
        counts = np.zeros(job.height, np.uint8)
        seen = <uint8_t *>cnp.PyArray_DATA(counts)
        for i in range(job.count):
            row = job.ids[i]
            if seen[row] < LONGEST_RUN - 1:
                seen[row] += 1
            elif row != job.padding:
                seen[row], ends[found] = 0, i
                found += 1
    ends[found] = job.count
    return found


def sum_rows(
    cnp.ndarray ids not None, cnp.ndarray values not None, Py_ssize_t height, int64_t padding=-1
):
    """`height` rows, each the sum of the `values[i]` whose `ids[i]` names it, except `padding`.

    The shape of `values` is that of `ids` followed by that of a row.
    """
    cdef Job job
    cdef double nanoseconds
    ids_shape, shape = (<object>ids).shape, (<object>values).shape
    if shape[:len(ids_shape)] != ids_shape:
        raise ValueError(f"the ids {list(ids_shape)} do not match the rows {list(shape)}")
    ids, values = checked_ids(ids, height), cnp.PyArray_GETCONTIGUOUS(values)
    table = np.empty((height, *shape[len(ids_shape):]), values.dtype)
    if table.size == 0 or cnp.PyArray_TYPE(values) not in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64):
        table.fill(0)
        np.add.at(table, ids[ids != padding], values[ids != padding])
        return table
    start_job(&job, table, values, ids, padding)
    job.is_double, job.band_shift = cnp.PyArray_TYPE(values) == cnp.NPY_FLOAT64, 0
    while job.row_bytes << job.band_shift < BAND_BYTES:
        job.band_shift += 1
    nanoseconds = job.row_bytes * (0.03 * height + 0.08 * job.count)
    # A frequent id is summed in runs, or its total would soon be too large to notice a term.
    cdef cnp.ndarray runs, ends = np.empty(job.count // LONGEST_RUN + 1, np.int64)
    cdef Py_ssize_t run_count = find_run_ends(&job, <int64_t *>cnp.PyArray_DATA(ends))
    job.run_ends, job.runs = <int64_t *>cnp.PyArray_DATA(ends), NULL
    if run_count:
        runs = np.empty((run_count, *shape[len(ids_shape):]), values.dtype)
        job.runs = <char *>cnp.PyArray_DATA(runs)
    with nogil:
        parallel_for(sum_part, &job, parts_for(nanoseconds, (height >> job.band_shift) + 1))
    if run_count:
        frequent, totals = merge_rows(ids.take(ends[:run_count]), runs, height)
        table[frequent] += totals
    return table
