# distutils: extra_compile_args = -ftree-vectorize -fno-trapping-math
"""Windows that slide over `[batch, height, width, channels]`: patches and their gradient.

Inputs may have any strides, and results are contiguous. `down` and `across` say how the window
moves: `(size, window, stride, dilation, padding before, positions)`. Each result is computed by one
thread in a fixed order, so the thread count changes no bit.
"""

cimport numpy as cnp
from libc.stdint cimport INT32_MAX
from libc.string cimport memcpy, memset

from fluidc._kernels.long_sums cimport LONGEST_RUN
from fluidc._kernels.ragged cimport real, shaped
from fluidc._kernels.sizes cimport check_size
from fluidc._kernels.sliding cimport (
    Range, Slide, pixel_at, positions_over, steps_to, taps_inside, taps_on,
)
from fluidc._kernels.strided cimport Strided, aligned_reals, strided
from fluidc._kernels.threads cimport interruptible_for, must_stop, parts_for, share

import numpy as np


cnp.import_array()

cdef enum:
    # Fewer elements than this are not worth a call of memcpy.
    SHORT_RUN = 8
    # From this many elements on, it costs nothing to ask for each window whether to stop.
    LARGE_PATCH = 1 << 15


cdef enum Kind:
    # Threads take positions of the window.
    PATCHES
    # Threads take pixels, and collect from the windows over them, so no two write to one place.
    PATCHES_GRAD


cdef struct Job:
    Kind kind
    bint is_double
    Slide down, across
    Py_ssize_t batch, channels, groups
    Strided source
    void *out


cdef inline void copy_run(
    real *out, const real *x, Py_ssize_t step, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t k
    if step == 1 and count >= SHORT_RUN:
        memcpy(out, x, count * sizeof(real))
    else:
        for k in range(count):
            out[k] = x[k * step]


cdef inline void add_run(real *out, const real *x, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(count):
        out[k] += x[k]


cdef void copy_patch(
    Job *job, real *out, real *image, Py_ssize_t row, Py_ssize_t column
) noexcept nogil:
    cdef Range down = taps_inside(&job.down, row), across = taps_inside(&job.across, column)
    cdef Py_ssize_t height = job.down.window, width = job.across.window, group, i, j
    cdef Py_ssize_t depth = job.channels // job.groups, taps = across.stop - across.first
    cdef Py_ssize_t *steps = job.source.steps
    cdef Py_ssize_t tap_step = job.across.dilation * steps[2]
    cdef real *source
    cdef real *target
    if taps < width or down.stop - down.first < height:
        memset(out, 0, height * width * job.channels * sizeof(real))
    if not taps:
        return
    image += pixel_at(&job.across, column, across.first) * steps[2]
    for group in range(job.groups):
        for i in range(down.first, down.stop):
            source = image + pixel_at(&job.down, row, i) * steps[1] + group * depth * steps[3]
            target = out + ((group * height + i) * width + across.first) * depth
            if depth == 1:
                copy_run(target, source, tap_step, taps)
            elif tap_step == depth * steps[3]:
                copy_run(target, source, steps[3], taps * depth)
            else:
                for j in range(taps):
                    copy_run(target + j * depth, source + j * tap_step, steps[3], depth)


cdef void each_position(Job *job, real *out, Range items) noexcept nogil:
    cdef Py_ssize_t position, patch = job.down.window * job.across.window * job.channels
    cdef Py_ssize_t column = items.first % job.across.positions
    cdef Py_ssize_t row = items.first // job.across.positions % job.down.positions
    cdef Py_ssize_t example = items.first // job.across.positions // job.down.positions
    cdef real *image
    for position in range(items.first, items.stop):
        if (patch > LARGE_PATCH or position % 256 == 255) and must_stop():
            return
        image = <real *>job.source.data + example * job.source.steps[0]
        copy_patch(job, out + position * patch, image, row, column)
        # Counting on is cheaper than dividing again, which shows when patches are small.
        column += 1
        if column == job.across.positions:
            column, row = 0, row + 1
        if row == job.down.positions:
            row, example = 0, example + 1


cdef inline void add_patch_row(
    Job *job, real *out, Py_ssize_t position, Py_ssize_t i, Range taps
) noexcept nogil:
    """Add these taps of row `i` of a patch to the pixels from `out` on."""
    cdef Py_ssize_t height = job.down.window, width = job.across.window, group, j
    cdef Py_ssize_t depth = job.channels // job.groups, count = taps.stop - taps.first
    cdef Py_ssize_t tap_step = job.across.dilation * job.channels
    cdef real *patch = <real *>job.source.data + position * height * width * job.channels
    cdef real *source
    for group in range(job.groups):
        source = patch + ((group * height + i) * width + taps.first) * depth
        if tap_step == depth:
            add_run(out, source, count * depth)
        else:
            for j in range(count):
                add_run(out + j * tap_step + group * depth, source + j * depth, depth)


cdef void collect(
    Job *job, real *line, Py_ssize_t example, Py_ssize_t y, Range pixels
) noexcept nogil:
    """The gradient of some pixels of line `y` of an image."""
    cdef Range rows = positions_over(&job.down, Range(y, y + 1))
    cdef Range columns = positions_over(&job.across, pixels), down, across
    cdef Py_ssize_t row, column, position, channels = job.channels
    cdef real *out
    memset(
        line + pixels.first * channels, 0, (pixels.stop - pixels.first) * channels * sizeof(real)
    )
    for row in range(rows.first, rows.stop):
        down = taps_on(&job.down, row, Range(y, y + 1))
        if down.first == down.stop:
            continue
        for column in range(columns.first, columns.stop):
            if column % 256 == 255 and must_stop():
                return
            across = taps_on(&job.across, column, pixels)
            if across.first == across.stop:
                continue
            position = (example * job.down.positions + row) * job.across.positions + column
            out = line + pixel_at(&job.across, column, across.first) * channels
            add_patch_row(job, out, position, down.first, across)


cdef void each_pixel(Job *job, real *out, Range items) noexcept nogil:
    cdef Py_ssize_t height = job.down.size, width = job.across.size, line
    cdef Range pixels
    for line in range(items.first // width, steps_to(items.stop, width)):
        if line % 8 == 7 and must_stop():
            return
        pixels = Range(max(items.first - line * width, 0), min(items.stop - line * width, width))
        collect(job, out + line * width * job.channels, line // height, line % height, pixels)


cdef Py_ssize_t items_of(Job *job) noexcept nogil:
    if job.kind >= PATCHES_GRAD:
        return job.batch * job.down.size * job.across.size
    return job.batch * job.down.positions * job.across.positions


cdef void run_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Job *job = <Job *>shared
    cdef Py_ssize_t count = items_of(job)
    cdef Range items = Range(share(count, part, parts), share(count, part + 1, parts))
    if job.kind >= PATCHES_GRAD and job.is_double:
        each_pixel(job, <double *>job.out, items)
    elif job.kind >= PATCHES_GRAD:
        each_pixel(job, <float *>job.out, items)
    elif job.is_double:
        each_position(job, <double *>job.out, items)
    else:
        each_position(job, <float *>job.out, items)


cdef Slide checked_slide(sizes) except *:
    """Pixels are clipped to the image, so any sizes are safe whose products cannot overflow."""
    cdef Slide slide
    if min(sizes) < 0 or max(sizes) > INT32_MAX:
        raise ValueError(f"a window's sizes must be in [0, {INT32_MAX}], but are {list(sizes)}")
    slide.size, slide.window, slide.stride, slide.dilation, slide.before, slide.positions = sizes
    if min(slide.window, slide.stride, slide.dilation) < 1:
        raise ValueError("windows, strides and dilations must be positive")
    return slide


cdef Job job_for(
    Kind kind, cnp.ndarray source, down, across, Py_ssize_t groups=1
) except *:
    """`source` is an image, or the gradient of what was made of one, with four axes too."""
    cdef Job job
    memset(&job, 0, sizeof(job))
    job.kind, job.down, job.across = kind, checked_slide(down), checked_slide(across)
    job.source, job.is_double = strided(source), cnp.PyArray_TYPE(source) == cnp.NPY_DOUBLE
    job.batch, job.channels, job.groups = len(source), cnp.PyArray_DIM(source, 3), groups
    cdef Py_ssize_t taps = job.down.window * job.across.window
    if taps > INT32_MAX:
        raise ValueError(f"a window may have up to {INT32_MAX} elements, but has {taps}")
    check_size(<double>taps * job.channels, "a window")
    if kind == PATCHES_GRAD:
        job.channels //= taps
    if groups < 1 or job.channels % groups:
        raise ValueError(f"cannot split {job.channels} channels into {groups} equal groups")
    if kind >= PATCHES_GRAD:
        shaped(source, result_shape(&job))
    else:
        shaped(source, image_shape(&job))
    return job


cdef tuple image_shape(Job *job):
    return job.batch, job.down.size, job.across.size, job.channels


cdef tuple result_shape(Job *job):
    # A Python integer, which cannot overflow.
    cdef object depth = job.channels
    depth *= job.down.window * job.across.window
    return job.batch, job.down.positions, job.across.positions, depth


cdef cnp.ndarray filled(cnp.ndarray out, Job *job):
    cdef Slide across = job.across
    cdef double taps = <double>job.batch * job.down.positions * across.positions
    taps *= job.down.window * across.window
    if not cnp.PyArray_SIZE(out):
        return out
    if across.size == 1 and across.window == 1 and across.positions == 1 and not across.before:
        # Runs lie across, so an image of one column is seen as one line. No element moves.
        job.down, job.across = across, job.down
        job.source.steps[1], job.source.steps[2] = 0, job.source.steps[1]
    job.out = cnp.PyArray_DATA(out)
    cdef double nanoseconds = taps * (0.5 + 0.2 * job.channels)
    interruptible_for(run_part, job, parts_for(nanoseconds, items_of(job)), nanoseconds)
    return out


cdef cnp.ndarray image_gradient(Job *job, cnp.ndarray d):
    cdef Py_ssize_t overlaps = min(job.down.window, job.down.positions)
    overlaps *= min(job.across.window, job.across.positions)
    if job.is_double or overlaps <= LONGEST_RUN:
        return filled(np.empty(image_shape(job), d.dtype), job)
    # So many windows meet on a pixel that float32 would lose the small terms.
    cdef cnp.ndarray wide = d.astype(np.float64)
    job.source, job.is_double = strided(wide), True
    return filled(np.empty(image_shape(job)), job).astype(np.float32)


cdef cnp.ndarray dense_gradient(cnp.ndarray d):
    return np.ascontiguousarray(aligned_reals(d, 4, d))


def patches(cnp.ndarray x not None, down, across, Py_ssize_t groups=1):
    """`[batch, rows, columns, patch]`: what lies under the window, with zeros for padding.

    A patch is ordered as `[groups, window height, window width, channels of a group]`.
    """
    x = aligned_reals(x, 4, x)
    cdef Job job = job_for(PATCHES, x, down, across, groups)
    return filled(np.empty(result_shape(&job), x.dtype), &job)


def patches_grad(cnp.ndarray d_patches not None, down, across, Py_ssize_t groups=1):
    d_patches = dense_gradient(d_patches)
    cdef Job job = job_for(PATCHES_GRAD, d_patches, down, across, groups)
    return image_gradient(&job, d_patches)
