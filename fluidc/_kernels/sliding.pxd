"""How a window moves along one axis of an image."""

from libc.stdint cimport int64_t


cdef struct Slide:
    int64_t size, window, stride, dilation, before, positions


cdef struct Range:
    Py_ssize_t first, stop


cdef inline Py_ssize_t steps_to(Py_ssize_t distance, Py_ssize_t step) noexcept nogil:
    """The fewest steps that cover `distance`."""
    if distance <= 0:
        return 0
    return distance if step == 1 else (distance + step - 1) // step


cdef inline Py_ssize_t pixel_at(const Slide *slide, Py_ssize_t position, Py_ssize_t tap) noexcept nogil:
    return position * slide.stride - slide.before + tap * slide.dilation


cdef inline Range taps_on(const Slide *slide, Py_ssize_t position, Range pixels) noexcept nogil:
    """The taps of one window that fall on these pixels."""
    cdef Py_ssize_t origin = pixel_at(slide, position, 0)
    return Range(
        min(steps_to(pixels.first - origin, slide.dilation), slide.window),
        min(steps_to(pixels.stop - origin, slide.dilation), slide.window),
    )


cdef inline Range taps_inside(const Slide *slide, Py_ssize_t position) noexcept nogil:
    return taps_on(slide, position, Range(0, slide.size))


cdef inline Range positions_over(const Slide *slide, Range pixels) noexcept nogil:
    """The positions at which the window spans any of these pixels."""
    return Range(
        steps_to(pixels.first - pixel_at(slide, 0, slide.window - 1), slide.stride),
        min(steps_to(pixels.stop + slide.before, slide.stride), slide.positions),
    )


cdef inline Range positions_inside(const Slide *slide) noexcept nogil:
    """Those at which the whole window lies within the image. `first` may be past `stop`."""
    return Range(
        steps_to(slide.before, slide.stride),
        min(steps_to(slide.size - pixel_at(slide, 0, slide.window - 1), slide.stride), slide.positions),
    )
