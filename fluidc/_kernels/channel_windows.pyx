"""Windows that treat each channel of `[batch, height, width, channels]` by itself.

The task "channel_windows" takes (results, the image, what each result starts from [channels], the
weights [window's height, window's width, channels] or None). With weights it is a depthwise
convolution, and without them a maximum. Taps outside the image are left out.
"""

from libc.stddef cimport ptrdiff_t
from libc.string cimport memcpy

from fluidc._kernels.dispatch cimport fc_call, fc_operand, kernels_of, row_kernel_index
from fluidc._kernels.launch cimport divide, register
from fluidc._kernels.sliding cimport Range, Slide, pixel_at, positions_inside, taps_inside
from fluidc._kernels.tasks cimport Task, Tensor, is_given
from fluidc._kernels.threads cimport must_stop, share

cdef enum:
    # The results that stay in the cache while each line of the window is added to them.
    STRETCH_BYTES = 8 << 10

cdef Py_ssize_t weigh_kernel = row_kernel_index("add_weighted_lines")
cdef Py_ssize_t max_kernel = row_kernel_index("max_with_lines")

cdef struct Tensors:
    Tensor out, image, start, weights

cdef struct Window:
    Slide down, across


cdef inline ptrdiff_t position_count(const Tensor *out) noexcept nogil:
    return out.shape[0] * out.shape[1] * out.shape[2]


cdef int prepare(Task *task) noexcept nogil:
    cdef const Tensor *out = task.tensors
    cdef const Window *window = <const Window *>task.integers
    cdef double taps = <double>position_count(out) * window.down.window * window.across.window
    return divide(task, taps * (0.5 + out.shape[3] * kernels_of(out.itemsize).element_time), position_count(out))


cdef void compute(
    const Tensors *t, const Window *window, ptrdiff_t item, ptrdiff_t row, ptrdiff_t column, ptrdiff_t count
) noexcept nogil:
    """Neighbouring positions, which all have the same taps inside the image."""
    cdef Range down = taps_inside(&window.down, row), across = taps_inside(&window.across, column)
    cdef bint is_weighted = is_given(&t.weights)
    cdef char *results = t.out.data + item * t.out.strides[0] + row * t.out.strides[1] + column * t.out.strides[2]
    cdef char *pixels
    cdef ptrdiff_t tap, position
    cdef fc_call call
    if down.first >= down.stop or across.first >= across.stop:
        for position in range(count):
            memcpy(results + position * t.out.strides[2], t.start.data, t.out.shape[3] * t.out.itemsize)
        return
    call.rows, call.line_count, call.cols = count, across.stop - across.first, t.out.shape[3]
    call.operands[0] = fc_operand(results, t.out.strides[2], 0, 1)
    call.operands[1] = fc_operand(t.start.data, 0, 0, 1)
    for tap in range(down.first, down.stop):
        pixels = t.image.data + item * t.image.strides[0] + pixel_at(&window.down, row, tap) * t.image.strides[1]
        call.operands[2] = fc_operand(
            pixels + pixel_at(&window.across, column, across.first) * t.image.strides[2],
            window.across.stride * t.image.strides[2], window.across.dilation * t.image.strides[2], 1,
        )
        if is_weighted:
            call.operands[3] = fc_operand(
                t.weights.data + tap * t.weights.strides[0] + across.first * t.weights.strides[1], 0,
                t.weights.strides[1], 1,
            )
        kernels_of(t.out.itemsize).row_kernels[weigh_kernel if is_weighted else max_kernel].run(&call)
        call.operands[1] = call.operands[0]


cdef int run(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Tensors *t = <const Tensors *>task.tensors
    cdef const Window *window = <const Window *>task.integers
    cdef const Slide *across = &window.across
    cdef Range inner = positions_inside(across)
    cdef ptrdiff_t position = share(position_count(&t.out), part, task.parts), line, column, count
    cdef ptrdiff_t stop = share(position_count(&t.out), part + 1, task.parts)
    cdef ptrdiff_t most = STRETCH_BYTES // (t.out.shape[3] * t.out.itemsize) + 1
    cdef double work = 0
    while position < stop:
        line, column, count = position // across.positions, position % across.positions, 1
        if inner.first <= column < inner.stop:
            count = min(inner.stop - column, stop - position, most)
        compute(t, window, line // window.down.positions, line % window.down.positions, column, count)
        position += count
        work += <double>count * t.out.shape[3] * window.down.window * across.window
        if work > 1e6:
            work = 0
            if must_stop():
                break
    return 0


register("channel_windows", prepare, run)
