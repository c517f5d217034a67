# distutils: extra_compile_args = -ftree-vectorize -fno-trapping-math
"""The maximum or the average of each window over `[batch, height, width, channels]`.

An image may have any strides, and all else is dense. Each result is computed by one thread in a
fixed order, so the thread count changes no bit.
"""

from libc.float cimport DBL_MAX, FLT_MAX
from libc.math cimport INFINITY
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memset

from fluidc._kernels.launch cimport divide, register
from fluidc._kernels.ragged cimport real
from fluidc._kernels.sliding cimport (
    Range, Slide, pixel_at, positions_over, steps_to, taps_inside, taps_on,
)
from fluidc._kernels.strided cimport adjacent
from fluidc._kernels.tasks cimport Task, Tensor, is_given, step_of
from fluidc._kernels.threads cimport must_stop, share

cdef enum:
    # The channels that are reduced at a time.
    STRIP = 128
    # From this many elements on, it costs nothing to ask for each window whether to stop.
    LARGE_WINDOW = 1 << 15


# The integers of both tasks. With `is_exclusive`, padding does not count in an average.
cdef struct Window:
    Slide down, across
    int64_t is_exclusive

# The tensors of "pool". `winners` has the tap of each maximum, and is None for an average.
cdef struct Pool:
    Tensor out, winners, image

# The tensors of "pool_grad".
cdef struct PoolGrad:
    Tensor d_image, winners, d_out


cdef inline ptrdiff_t divisor(const Window *window, ptrdiff_t row, ptrdiff_t column) noexcept nogil:
    if not window.is_exclusive:
        return window.down.window * window.across.window
    cdef Range down = taps_inside(&window.down, row), across = taps_inside(&window.across, column)
    return max((down.stop - down.first) * (across.stop - across.first), 1)


cdef inline double time_for(const Task *task) noexcept nogil:
    cdef const Window *window = <Window *>task.integers
    cdef double taps = <double>task.tensors[0].shape[0] * window.down.positions * window.across.positions
    return taps * window.down.window * window.across.window * (0.5 + 0.2 * task.tensors[0].shape[3])


# Some channels of one example's image. The steps are in elements.
cdef struct Strip:
    char *data
    ptrdiff_t channels, down_step, across_step, channel_step


cdef inline real *read_pixel(const Strip *strip, ptrdiff_t y, ptrdiff_t x, real *spare) noexcept nogil:
    cdef real *first = <real *>strip.data + y * strip.down_step + x * strip.across_step
    return adjacent(first, strip.channel_step, strip.channels, spare)


cdef inline void challenge(
    real *best, int32_t *winners, const real *x, int32_t tap, Py_ssize_t count
) noexcept nogil:
    """The first of equal elements stays the winner, and so does the first NaN."""
    cdef Py_ssize_t k
    cdef real value, held
    cdef int32_t winner
    cdef bint wins
    for k in range(count):
        value, held, winner = x[k], best[k], winners[k]
        wins = (not value <= held) & (held == held)
        best[k] = value if wins else held
        winners[k] = tap if wins else winner


cdef void take_maximum(
    real *out, int32_t *winners, const Strip *strip, const Window *window, ptrdiff_t row,
    ptrdiff_t column,
) noexcept nogil:
    cdef real spare[STRIP]
    cdef real padding = -FLT_MAX if real is float else -DBL_MAX
    cdef ptrdiff_t i, j, k, y, x
    cdef real *values
    for k in range(strip.channels):
        out[k], winners[k] = -INFINITY, 0
    for i in range(window.down.window):
        y = pixel_at(&window.down, row, i)
        for j in range(window.across.window):
            x = pixel_at(&window.across, column, j)
            if 0 <= y < window.down.size and 0 <= x < window.across.size:
                values = read_pixel(strip, y, x, &spare[0])
            else:
                values = adjacent(&padding, 0, strip.channels, &spare[0])
            challenge(out, winners, values, <int32_t>(i * window.across.window + j), strip.channels)


cdef void take_average(
    real *out, const Strip *strip, const Window *window, ptrdiff_t row, ptrdiff_t column
) noexcept nogil:
    cdef real spare[STRIP]
    cdef double totals[STRIP]
    cdef Range down = taps_inside(&window.down, row), across = taps_inside(&window.across, column)
    cdef ptrdiff_t i, j, k, y
    cdef double terms = divisor(window, row, column)
    cdef real *values
    memset(totals, 0, strip.channels * sizeof(double))
    for i in range(down.first, down.stop):
        y = pixel_at(&window.down, row, i)
        for j in range(across.first, across.stop):
            values = read_pixel(strip, y, pixel_at(&window.across, column, j), &spare[0])
            for k in range(strip.channels):
                totals[k] += values[k]
    for k in range(strip.channels):
        out[k] = totals[k] / terms


cdef void pool_items(real *out, const Pool *pool, const Window *window, Range items) noexcept nogil:
    """An item is one strip of channels at one position."""
    cdef const Tensor *image = &pool.image
    cdef ptrdiff_t channels = image.shape[3], strips = steps_to(channels, STRIP), item, place
    cdef ptrdiff_t position = items.first // strips, channel = items.first % strips * STRIP
    cdef ptrdiff_t column = position % window.across.positions
    cdef ptrdiff_t row = position // window.across.positions % window.down.positions
    cdef ptrdiff_t example = position // window.across.positions // window.down.positions
    cdef bint is_large = window.down.window * window.across.window > LARGE_WINDOW // channels
    cdef Strip strip = Strip(NULL, 0, step_of(image, 1), step_of(image, 2), step_of(image, 3))
    for item in range(items.first, items.stop):
        if (is_large or item % 256 == 255) and must_stop():
            return
        strip.data = image.data + example * image.strides[0] + channel * image.strides[3]
        strip.channels, place = min(channels - channel, <ptrdiff_t>STRIP), position * channels + channel
        if is_given(&pool.winners):
            take_maximum(out + place, <int32_t *>pool.winners.data + place, &strip, window, row, column)
        else:
            take_average(out + place, &strip, window, row, column)
        # Counting on is cheaper than dividing again, which shows when windows are small.
        channel += STRIP
        if channel >= channels:
            channel, position, column = 0, position + 1, column + 1
        if column == window.across.positions:
            column, row = 0, row + 1
        if row == window.down.positions:
            row, example = 0, example + 1


cdef inline ptrdiff_t pixels_of(const Tensor *image) noexcept nogil:
    return image.shape[0] * image.shape[1] * image.shape[2]


cdef inline ptrdiff_t items_of(const Pool *pool) noexcept nogil:
    return pixels_of(&pool.out) * steps_to(pool.out.shape[3], STRIP)


cdef int prepare_pool(Task *task) noexcept nogil:
    return divide(task, time_for(task), items_of(<Pool *>task.tensors))


cdef int run_pool(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Pool *pool = <Pool *>task.tensors
    cdef ptrdiff_t count = items_of(pool)
    cdef Range items = Range(share(count, part, task.parts), share(count, part + 1, task.parts))
    if count and pool.out.itemsize == 8:
        pool_items(<double *>pool.out.data, pool, <Window *>task.integers, items)
    elif count:
        pool_items(<float *>pool.out.data, pool, <Window *>task.integers, items)
    return 0


cdef inline void add_to_winners(
    real *out, const real *d, const int32_t *winners, int32_t tap, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t k
    cdef real value, zero = 0
    for k in range(count):
        value = d[k]
        out[k] += value if winners[k] == tap else zero


cdef void collect(
    real *line, const PoolGrad *grad, const Window *window, ptrdiff_t example, ptrdiff_t y, Range pixels
) noexcept nogil:
    """The gradient of some pixels of line `y`, from the windows over them. So no two parts write
    to one place."""
    cdef Range rows = positions_over(&window.down, Range(y, y + 1))
    cdef Range columns = positions_over(&window.across, pixels), down, across
    cdef ptrdiff_t row, column, place, j, k, channels = grad.d_out.shape[3]
    cdef const int32_t *winners = <int32_t *>grad.winners.data
    cdef const real *d_out = <real *>grad.d_out.data
    cdef real weight
    cdef real *pixel
    cdef int32_t tap
    memset(line + pixels.first * channels, 0, (pixels.stop - pixels.first) * channels * sizeof(real))
    for row in range(rows.first, rows.stop):
        down = taps_on(&window.down, row, Range(y, y + 1))
        if down.first == down.stop:
            continue
        for column in range(columns.first, columns.stop):
            if column % 256 == 255 and must_stop():
                return
            across = taps_on(&window.across, column, pixels)
            place = ((example * window.down.positions + row) * window.across.positions + column) * channels
            weight = 1 if winners else 1.0 / divisor(window, row, column)
            for j in range(across.first, across.stop):
                pixel = line + pixel_at(&window.across, column, j) * channels
                if winners:
                    tap = <int32_t>(down.first * window.across.window + j)
                    add_to_winners(pixel, d_out + place, winners + place, tap, channels)
                else:
                    for k in range(channels):
                        pixel[k] += d_out[place + k] * weight


cdef void collect_pixels(
    real *d_image, const PoolGrad *grad, const Window *window, Range items
) noexcept nogil:
    cdef ptrdiff_t height = window.down.size, width = window.across.size, line
    cdef ptrdiff_t line_size = width * grad.d_image.shape[3]
    cdef Range pixels
    for line in range(items.first // width, steps_to(items.stop, width)):
        if line % 8 == 7 and must_stop():
            return
        pixels = Range(max(items.first - line * width, 0), min(items.stop - line * width, width))
        collect(d_image + line * line_size, grad, window, line // height, line % height, pixels)


cdef int prepare_pool_grad(Task *task) noexcept nogil:
    return divide(task, time_for(task), pixels_of(task.tensors))


cdef int run_pool_grad(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const PoolGrad *grad = <PoolGrad *>task.tensors
    cdef ptrdiff_t count = pixels_of(&grad.d_image) if grad.d_image.shape[3] else 0
    cdef Range items = Range(share(count, part, task.parts), share(count, part + 1, task.parts))
    if count and grad.d_image.itemsize == 8:
        collect_pixels(<double *>grad.d_image.data, grad, <Window *>task.integers, items)
    elif count:
        collect_pixels(<float *>grad.d_image.data, grad, <Window *>task.integers, items)
    return 0


register("pool", prepare_pool, run_pool)
register("pool_grad", prepare_pool_grad, run_pool_grad)
