"""Memory that exists only in a run, and views of it whose sizes may have named dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.runtime.dimensions import Shape, Size, example_of, is_static, larger, smaller

Array = np.ndarray[Any, Any]


class Preparation(NamedTuple):
    """`build(*sources)` gives a buffer's contents. Preparations with one `key` do the same."""

    sources: tuple[Buffer, ...]
    key: str
    build: Callable[..., Array]


@dataclass(eq=False)
class Buffer:
    """An input, a constant, something made from weights alone, or memory that tasks fill."""

    dtype: np.dtype[Any]
    shape: Shape
    is_input: bool = False
    # An input that an optimizer may update; and one that no run of this function changes.
    is_weight: bool = False
    is_frozen: bool = False
    constant: Array | None = None
    preparation: Preparation | None = None
    # If it holds sizes: its elements, as an array of ints and Sizes.
    sizes: Array | None = None


def dense_strides(shape: Shape, itemsize: int) -> Shape:
    strides = [itemsize] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return tuple(strides)


def run_of(part: slice, size: int) -> tuple[int, int, int]:
    """The start, the count and the step of a slice, as `slice.indices` finds them for a known
    size.
    """
    step = 1 if part.step is None else part.step
    if is_static(size, part.start, part.stop, step):
        found = range(size)[part]
        return max(found.start, 0), len(found), step
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        if is_static(bound) and abs(bound) >= 2**31 - 1:
            # It stands for "to the end", as ONNX and Fluid spell that.
            return (high if bound > 0 else low) if size < 2**31 - 1 else smaller(bound, high)
        return larger(bound + size, low) if bound < 0 else smaller(bound, high)

    start = clamped(part.start, low if step > 0 else high)
    stop = clamped(part.stop, high if step > 0 else low)
    distance = larger(stop - start if step > 0 else start - stop, 0)
    return larger(start, 0), (distance + abs(step) - 1) // abs(step), step


class View:
    """As a NumPy array, without values. Its strides and its offset are in bytes."""

    __slots__ = ("buffer", "dtype", "offset", "shape", "strides")

    def __init__(
        self, buffer: Buffer, dtype: np.dtype[Any], shape: Shape, strides: Shape, offset: int = 0
    ) -> None:
        self.buffer, self.dtype, self.offset = buffer, dtype, offset
        self.shape, self.strides = shape, strides

    @classmethod
    def of_whole(cls, buffer: Buffer) -> Self:
        strides = dense_strides(buffer.shape, buffer.dtype.itemsize)
        return cls(buffer, buffer.dtype, buffer.shape, strides)

    def strided(self, shape: Sequence[int], strides: Sequence[int], skipped: int = 0) -> Self:
        return type(self)(
            self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + skipped
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        expected = zip(
            self.shape, self.strides, dense_strides(self.shape, self.itemsize), strict=True
        )
        return all(
            _is_one(size) or stride == dense or size == 1 for size, stride, dense in expected
        )

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its buffer, in order."""
        fits = self.dtype == self.buffer.dtype and self.offset == 0
        return fits and self.is_dense and self.size == math.prod(self.buffer.shape)

    @property
    def has_static_layout(self) -> bool:
        return is_static(self.offset, *self.shape, *self.strides)

    def within(self, whole: Array) -> Array:
        """The same part of a dense array that has the buffer's contents."""
        return np.ndarray(self.shape, self.dtype, whole, self.offset, self.strides)

    def transpose(self, *order: Any) -> Self:
        axes = order[0] if len(order) == 1 and isinstance(order[0], Sequence) else order
        if sorted(axis % self.ndim for axis in axes) != list(range(self.ndim)):
            raise ValueError(f"{list(axes)} is no order for {self.ndim} axes")
        return self.strided([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    @property
    def T(self) -> Self:
        return self.transpose(range(self.ndim)[::-1])

    def swapaxes(self, first: int, second: int) -> Self:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    def broadcast_to(self, shape: Shape) -> Self:
        added = len(shape) - self.ndim
        if added < 0:
            raise ValueError(f"cannot broadcast {list(self.shape)} to {list(shape)}")
        strides = [0] * added
        for own, size, stride in zip(self.shape, shape[added:], self.strides, strict=True):
            is_stretched = _is_one(own) or own != size
            if is_stretched and own != 1:
                raise ValueError(f"cannot broadcast {list(self.shape)} to {list(shape)}")
            strides.append(0 if is_stretched else stride)
        return self.strided(shape, strides)

    def view(self, dtype: Any) -> Self:
        """The same bytes as another dtype. The last axis must be dense."""
        dtype, count = np.dtype(dtype), self.shape[-1] * self.itemsize
        shape = (*self.shape[:-1], count // dtype.itemsize)
        return type(self)(
            self.buffer, dtype, shape, (*self.strides[:-1], dtype.itemsize), self.offset
        )

    def __getitem__(self, index: Any) -> Self:
        parts = list(index) if isinstance(index, tuple) else [index]
        named = sum(part is not None and part is not Ellipsis for part in parts)
        if named > self.ndim:
            raise IndexError(f"too many indices for {list(self.shape)}")
        place = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
        parts[place : place + 1] = [slice(None)] * (self.ndim - named)
        shape, strides, skipped = [], [], 0
        axes = zip(self.shape, self.strides, strict=True)
        for part in parts:
            size, stride = (1, 0) if part is None else next(axes)
            part = slice(None) if part is None else part
            start: Any
            if isinstance(part, slice):
                is_all = part.start is part.stop is part.step is None
                start, count, step = (0, size, 1) if is_all else run_of(part, size)
                shape.append(count)
                strides.append(stride * step)
            elif isinstance(part, int | Size):
                if not -size <= part < size:
                    raise IndexError(f"index {part} is out of range for a size of {size}")
                start = part + size if part < 0 else part
            else:
                raise NoCompiledForm("it indexes by an array")
            skipped += start * stride
        return self.strided(shape, strides, skipped)

    def narrowed(self, axis: int, start: int, count: int, step: int = 1) -> Self:
        """A slice that is known to lie within the axis."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return self.strided(shape, strides, start * self.strides[axis])

    def reshaped_in_place(self, shape: Shape) -> Self | None:
        """None if the elements would have to move."""
        runs: list[list[int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if _is_one(size):
                continue
            if runs and runs[-1][1] == size * stride:
                runs[-1] = [runs[-1][0] * size, stride]
            else:
                runs.append([size, stride])
        if len(runs) <= 1:
            return self.strided(shape, dense_strides(shape, runs[0][1] if runs else self.itemsize))
        strides, covered = [0] * len(shape), 1
        for axis in reversed(range(len(shape))):
            if _is_one(shape[axis]):
                continue
            if not runs:
                return None
            strides[axis] = runs[-1][1] * covered
            covered *= shape[axis]
            if covered == runs[-1][0]:
                runs.pop()
                covered = 1
        return None if runs else self.strided(shape, strides)

    def axes_in_memory(self) -> list[int]:
        """From the slowest to the fastest, in the run that is being traced."""
        return sorted(range(self.ndim), key=lambda axis: -abs(example_of(self.strides[axis])))


def _is_one(size: int) -> bool:
    """Whether it is always 1. Unlike `==`, this ties no trace to the answer."""
    return type(size) is int and size == 1
