# distutils: extra_compile_args = -ftree-vectorize -fno-trapping-math
"""Sums over each channel of `[batch, positions, channels]`, and maps with a factor for each.

Inputs may have any strides. Work goes tile by tile, so that an input whose layout is not the
result's is transposed in the cache.
"""

from libc.stddef cimport ptrdiff_t
from libc.string cimport memset

from fluidc._kernels.launch cimport divide, register
from fluidc._kernels.ragged cimport real
from fluidc._kernels.strided cimport adjacent
from fluidc._kernels.tasks cimport Task, Tensor, is_given, size_of, step_of
from fluidc._kernels.threads cimport must_stop, share

cdef enum:
    # A tile has up to this many positions, and as many channels.
    TILE = 128
    # Independent sums within a channel, so that an addition need not wait for the last.
    LANES = 4


# The tensors of both tasks. `d` may be None, and the last four are dense, with a number for each channel.
#   "channel_sums"  `out` is float64 [parts, 2, channels]. The last three are None.
#   "channel_map"   `out` is like x, and dense along the lines.
cdef struct Tensors:
    Tensor out, x, d, centre, slope, shift, d_slope

# What one part works with. `totals` is NULL for a map.
cdef struct Job:
    const Tensors *tensors
    bint has_d, lines_are_channels
    ptrdiff_t channels
    double *totals


# Up to TILE elements: of one channel if `lines_are_channels`, else of one position.
cdef struct Line:
    ptrdiff_t example, position, channel, count


cdef inline char *start_of(const Tensor *tensor, Line line) noexcept nogil:
    return (
        tensor.data + line.example * tensor.strides[0] + line.position * tensor.strides[1]
        + line.channel * tensor.strides[2]
    )


cdef inline real *read(const Job *job, const Tensor *tensor, Line line, real *spare) noexcept nogil:
    cdef ptrdiff_t step = step_of(tensor, 1 if job.lines_are_channels else 2)
    return adjacent(<real *>start_of(tensor, line), step, line.count, spare)


cdef inline void sum_channel(const Job *job, double *totals, real *x, real *d, Line line) noexcept nogil:
    cdef double firsts[LANES]
    cdef double seconds[LANES]
    cdef double centre = (<real *>job.tensors.centre.data)[line.channel], centred, weight
    cdef ptrdiff_t block, lane, k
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


cdef inline void sum_position(const Job *job, double *totals, real *x, real *d, Line line) noexcept nogil:
    cdef real *centre = <real *>job.tensors.centre.data + line.channel
    cdef double *firsts = totals + line.channel
    cdef double *seconds = firsts + job.channels
    cdef double centred, weight
    cdef ptrdiff_t k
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


cdef inline void map_channel(const Job *job, real *out, real *x, real *d, Line line) noexcept nogil:
    cdef real centre = (<real *>job.tensors.centre.data)[line.channel]
    cdef real slope = (<real *>job.tensors.slope.data)[line.channel]
    cdef real shift = (<real *>job.tensors.shift.data)[line.channel], d_slope
    cdef ptrdiff_t k
    for k in range(line.count):
        out[k] = (x[k] - centre) * slope + shift
    if job.has_d:
        d_slope = (<real *>job.tensors.d_slope.data)[line.channel]
        for k in range(line.count):
            out[k] += d[k] * d_slope


cdef inline void map_position(const Job *job, real *out, real *x, real *d, Line line) noexcept nogil:
    cdef real *centre = <real *>job.tensors.centre.data + line.channel
    cdef real *slope = <real *>job.tensors.slope.data + line.channel
    cdef real *shift = <real *>job.tensors.shift.data + line.channel
    cdef real *d_slope
    cdef ptrdiff_t k
    for k in range(line.count):
        out[k] = (x[k] - centre[k]) * slope[k] + shift[k]
    if job.has_d:
        d_slope = <real *>job.tensors.d_slope.data + line.channel
        for k in range(line.count):
            out[k] += d[k] * d_slope[k]


cdef void run_line(const Job *job, real *x_spare, real *d_spare, Line line) noexcept nogil:
    cdef real *x = read(job, &job.tensors.x, line, x_spare)
    cdef real *d = x
    if job.has_d:
        d = read(job, &job.tensors.d, line, d_spare)
    if job.totals and job.lines_are_channels:
        sum_channel(job, job.totals, x, d, line)
    elif job.totals:
        sum_position(job, job.totals, x, d, line)
    elif job.lines_are_channels:
        map_channel(job, <real *>start_of(&job.tensors.out, line), x, d, line)
    else:
        map_position(job, <real *>start_of(&job.tensors.out, line), x, d, line)


cdef void run_tiles(const Job *job, real *spare, ptrdiff_t row, ptrdiff_t stop) noexcept nogil:
    """A row is one position of one example. `spare` has room for two lines."""
    cdef ptrdiff_t example, position, height, channel, width, k, positions = job.tensors.x.shape[1], tiles = 0
    while row < stop:
        tiles += 1
        if tiles % 1024 == 0 and must_stop():
            return
        example, position = row // positions, row % positions
        height, channel = min(stop - row, positions - position, <ptrdiff_t>TILE), 0
        while channel < job.channels:
            width = min(job.channels - channel, <ptrdiff_t>TILE)
            if job.lines_are_channels:
                for k in range(width):
                    run_line(job, spare, spare + <int>TILE, Line(example, position, channel + k, height))
            else:
                for k in range(height):
                    run_line(job, spare, spare + <int>TILE, Line(example, position + k, channel, width))
            channel += width
        row += height


cdef void run_share(const Task *task, ptrdiff_t part, bint lines_are_channels, double *totals) noexcept nogil:
    cdef double wide[2 * TILE]
    cdef float narrow[2 * TILE]
    cdef const Tensors *tensors = <Tensors *>task.tensors
    cdef Job job = Job(tensors, is_given(&tensors.d), lines_are_channels, tensors.x.shape[2], totals)
    cdef ptrdiff_t rows = tensors.x.shape[0] * tensors.x.shape[1]
    if tensors.x.itemsize == 8:
        run_tiles(&job, &wide[0], share(rows, part, task.parts), share(rows, part + 1, task.parts))
    else:
        run_tiles(&job, &narrow[0], share(rows, part, task.parts), share(rows, part + 1, task.parts))


cdef int prepare_sums(Task *task) noexcept nogil:
    cdef const Tensors *tensors = <Tensors *>task.tensors
    task.nanoseconds, task.parts = 0.4 * size_of(&tensors.x), tensors.out.shape[0]
    return 0


cdef int run_sums(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Tensors *tensors = <Tensors *>task.tensors
    cdef const Tensor *x = &tensors.x
    cdef double *totals = <double *>tensors.out.data + part * 2 * x.shape[2]
    memset(totals, 0, 2 * x.shape[2] * sizeof(double))
    run_share(task, part, x.shape[1] > 1 and (x.shape[2] == 1 or step_of(x, 2) != 1), totals)
    return 0


cdef int prepare_map(Task *task) noexcept nogil:
    cdef const Tensor *x = &(<Tensors *>task.tensors).x
    return divide(task, 0.4 * size_of(x), x.shape[0] * x.shape[1])


cdef int run_map(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Tensor *out = task.tensors
    run_share(task, part, out.shape[1] > 1 and step_of(out, 1) == 1, NULL)
    return 0


register("channel_sums", prepare_sums, run_sums)
register("channel_map", prepare_map, run_map)
