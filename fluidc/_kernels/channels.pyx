# distutils: extra_compile_args = -ftree-vectorize -fno-trapping-math
"""Sums over each channel of `[batch, positions, channels]`, and maps with a factor for each.

Inputs may have any strides. Work goes tile by tile, so that an input whose layout is not the
result's is transposed in the cache.
"""

cimport numpy as cnp
from libc.string cimport memset

from fluidc._kernels.ragged cimport as_reals, doubles, real, shaped
from fluidc._kernels.strided cimport Strided, adjacent, aligned_reals, strided
from fluidc._kernels.threads cimport parallel_for, parts_for, share

import numpy as np

cnp.import_array()

cdef enum:
    # A tile has up to this many positions, and as many channels.
    TILE = 128
    # Independent sums within a channel, so that an addition need not wait for the last.
    LANES = 4


cdef struct Job:
    bint is_double, has_d, lines_are_channels
    Py_ssize_t batch, positions, channels
    Strided x, d, out
    void *centre
    void *slope
    void *shift
    void *d_slope
    double *totals  # [parts, 2, channels]; NULL for a map


# Up to TILE elements: of one channel if `lines_are_channels`, else of one position.
cdef struct Line:
    Py_ssize_t example, position, channel, count


cdef inline Py_ssize_t offset_of(Strided *array, Line line) noexcept nogil:
    return (
        line.example * array.steps[0] + line.position * array.steps[1]
        + line.channel * array.steps[2]
    )


cdef inline real *read(Job *job, Strided *array, Line line, real *spare) noexcept nogil:
    cdef Py_ssize_t step = array.steps[1 if job.lines_are_channels else 2]
    return adjacent(<real *>array.data + offset_of(array, line), step, line.count, spare)


cdef inline void sum_channel(Job *job, double *totals, real *x, real *d, Line line) noexcept nogil:
    cdef double firsts[LANES]
    cdef double seconds[LANES]
    cdef double centre = (<real *>job.centre)[line.channel], centred, weight
    cdef Py_ssize_t block, lane, k
    for lane in range(LANES):
        firsts[lane], seconds[lane] = 0, 0
    for block in range(line.count // LANES):
        for lane in range(LANES):
            centred = x[block * LANES + lane] - centre
            weight = d[block * LANES + lane] - (0 if job.has_d else centre)
            firsts[lane] += weight
            seconds[lane] += weight * centred
    for k in range(line.count - line.count % LANES, line.count):
        weight = d[k] - (0 if job.has_d else centre)
        firsts[0] += weight
        seconds[0] += weight * (x[k] - centre)
    for lane in range(LANES):
        totals[line.channel] += firsts[lane]
        totals[job.channels + line.channel] += seconds[lane]


cdef inline void sum_position(Job *job, double *totals, real *x, real *d, Line line) noexcept nogil:
    cdef real *centre = <real *>job.centre + line.channel
    cdef double *firsts = totals + line.channel
    cdef double *seconds = firsts + job.channels
    cdef double centred, weight
    cdef Py_ssize_t k
    if job.has_d:
        for k in range(line.count):
            centred, weight = <double>x[k] - centre[k], d[k]
            firsts[k] += weight
            seconds[k] += weight * centred
    else:
        for k in range(line.count):
            centred = <double>x[k] - centre[k]
            firsts[k] += centred
            seconds[k] += centred * centred


cdef inline void map_channel(Job *job, real *out, real *x, real *d, Line line) noexcept nogil:
    cdef real centre = (<real *>job.centre)[line.channel], slope = (<real *>job.slope)[line.channel]
    cdef real shift = (<real *>job.shift)[line.channel], d_slope
    cdef Py_ssize_t k
    for k in range(line.count):
        out[k] = (x[k] - centre) * slope + shift
    if job.has_d:
        d_slope = (<real *>job.d_slope)[line.channel]
        for k in range(line.count):
            out[k] += d[k] * d_slope


cdef inline void map_position(Job *job, real *out, real *x, real *d, Line line) noexcept nogil:
    cdef real *centre = <real *>job.centre + line.channel
    cdef real *slope = <real *>job.slope + line.channel
    cdef real *shift = <real *>job.shift + line.channel
    cdef real *d_slope
    cdef Py_ssize_t k
    for k in range(line.count):
        out[k] = (x[k] - centre[k]) * slope[k] + shift[k]
    if job.has_d:
        d_slope = <real *>job.d_slope + line.channel
        for k in range(line.count):
            out[k] += d[k] * d_slope[k]


cdef void run_line(Job *job, real *out, double *totals, Line line) noexcept nogil:
    cdef real x_spare[TILE]
    cdef real d_spare[TILE]
    cdef real *x = read(job, &job.x, line, &x_spare[0])
    cdef real *d = x
    if job.has_d:
        d = read(job, &job.d, line, &d_spare[0])
    if totals and job.lines_are_channels:
        sum_channel(job, totals, x, d, line)
    elif totals:
        sum_position(job, totals, x, d, line)
    elif job.lines_are_channels:
        map_channel(job, out + offset_of(&job.out, line), x, d, line)
    else:
        map_position(job, out + offset_of(&job.out, line), x, d, line)


cdef void typed_part(Job *job, real *out, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Py_ssize_t rows = job.batch * job.positions, example, position, height, channel, width, k
    cdef Py_ssize_t row = share(rows, part, parts), stop = share(rows, part + 1, parts)
    cdef double *totals = job.totals + part * 2 * job.channels if job.totals else NULL
    while row < stop:
        example, position = row // job.positions, row % job.positions
        height, channel = min(stop - row, job.positions - position, <Py_ssize_t>TILE), 0
        while channel < job.channels:
            width = min(job.channels - channel, <Py_ssize_t>TILE)
            if job.lines_are_channels:
                for k in range(width):
                    run_line(job, out, totals, Line(example, position, channel + k, height))
            else:
                for k in range(height):
                    run_line(job, out, totals, Line(example, position + k, channel, width))
            channel += width
        row += height


cdef void run_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Job *job = <Job *>shared
    if job.is_double:
        typed_part(job, <double *>job.out.data, part, parts)
    else:
        typed_part(job, <float *>job.out.data, part, parts)


cdef list attach(Job *job, cnp.ndarray x, cnp.ndarray d):
    """Start a job on checked inputs. Returns the arrays that it points into."""
    memset(job, 0, sizeof(Job))
    x = aligned_reals(x, 3, x)
    job.batch, job.positions, job.channels = (<object>x).shape
    job.x, job.is_double = strided(x), cnp.PyArray_TYPE(x) == cnp.NPY_DOUBLE
    if d is not None:
        d = shaped(aligned_reals(d, 3, x), (<object>x).shape)
        job.d, job.has_d = strided(d), True
    return [x, d]


cdef void *per_channel(Job *job, cnp.ndarray values, list kept) except? NULL:
    values = shaped(as_reals(values, 1, kept[0]), (job.channels,))
    kept.append(values)
    return cnp.PyArray_DATA(values)


cdef Py_ssize_t parts_of(Job *job) noexcept nogil:
    cdef Py_ssize_t rows = job.batch * job.positions
    return parts_for(0.4 * rows * job.channels, rows)


def centred_sums(cnp.ndarray x not None, cnp.ndarray centre not None, cnp.ndarray d=None):
    """The sums of `d` and of `d * (x - centre)`, in float64. `d` defaults to `x - centre`."""
    cdef Job job
    cdef list kept = attach(&job, x, d)
    cdef Py_ssize_t parts = parts_of(&job)
    cdef cnp.ndarray totals = np.zeros((parts, 2, job.channels))
    job.centre, job.totals = per_channel(&job, centre, kept), doubles(totals)
    job.lines_are_channels = job.x.steps[2] != 1 and job.positions > 1
    with nogil:
        parallel_for(run_part, &job, parts)
    return totals[0] if parts == 1 else totals.sum(0)


def affine(
    cnp.ndarray x not None, cnp.ndarray centre not None, cnp.ndarray slope not None,
    cnp.ndarray shift not None, bint channels_last, cnp.ndarray d=None, cnp.ndarray d_slope=None,
):
    """`(x - centre) * slope + shift`, plus `d * d_slope` if they are given.

    Without `channels_last`, the result is a view of `[batch, channels, positions]`.
    """
    cdef Job job
    cdef list kept = attach(&job, x, d)
    cdef cnp.ndarray out
    if (d is None) != (d_slope is None):
        raise ValueError("d and d_slope must be given together")
    job.centre, job.slope = per_channel(&job, centre, kept), per_channel(&job, slope, kept)
    job.shift = per_channel(&job, shift, kept)
    if job.has_d:
        job.d_slope = per_channel(&job, d_slope, kept)
    # With one position, or one channel, the two layouts are the same, and the longer line wins.
    job.lines_are_channels = job.positions > 1 and (job.channels == 1 or not channels_last)
    if job.lines_are_channels:
        out = np.empty((job.batch, job.channels, job.positions), kept[0].dtype).swapaxes(1, 2)
    else:
        out = np.empty((job.batch, job.positions, job.channels), kept[0].dtype)
    job.out = strided(out)
    with nogil:
        parallel_for(run_part, &job, parts_of(&job))
    return out
