"""An ONNX graph under construction, and how to move elements in it.

ONNX's Slice, Reshape, Pad and Gather each differ from NumPy at some edge, so converters use them
only through the methods here.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from fluidc.graph_compiler.dtypes import FLOATS, VarType, as_var_type
from fluidc.graph_compiler.ops.values import Array
from fluidc.onnx.exporting.nodes import Builder
from fluidc.onnx.exporting.sizes import Integer, ReadableSizes
from fluidc.onnx.exporting.tensors import Tensor

# Beyond any size or position.
END = 2**62
# onnxruntime lacks many operators for these dtypes, so they are computed in wider ones.
WIDER: dict[int, VarType] = {
    VarType.FP16: VarType.FP32,
    VarType.INT8: VarType.INT32,
    VarType.UINT8: VarType.INT32,
    VarType.INT16: VarType.INT32,
}


class Graph(Builder):
    def __init__(self, reserved_names: Iterable[str]) -> None:
        super().__init__(reserved_names)
        self.dimensions = ReadableSizes(self)

    def known(self, array: Array) -> Tensor:
        dtype = as_var_type(array.dtype)
        return Tensor(self.constant(array, dtype), array.shape, dtype, constant=array)

    def converted(self, x: Tensor, dtype: VarType) -> Tensor:
        if dtype == x.dtype:
            return x
        if dtype == VarType.BOOL:
            # OpenVINO's own cast rounds to a byte first.
            wide = self.converted(x, WIDER.get(x.dtype, x.dtype))
            name = self.differs(wide.name, self.constant(0, wide.dtype))
        else:
            name = self.cast(x.name, dtype)
        return replace(x.like(name), dtype=dtype)

    def vector(self, number: Integer) -> str:
        if isinstance(number, str):
            return number
        return self.constant([max(min(number, END), -END)])

    def sizes(self, x: str, start: int, stop: int) -> str:
        return self("Shape", x, start=start, end=stop)

    def size(self, x: str, axis: int) -> str:
        """A scalar."""
        return self.squeeze(self.sizes(x, axis, axis + 1), [0])

    def join(self, *parts: Integer | Sequence[int]) -> str:
        """A shape made of tensors of sizes, numbers and lists of numbers."""
        names = [self.vector(p) if isinstance(p, Integer) else self.constant(p) for p in parts]
        return self("Concat", *names, axis=0)

    def positions(self, count: str) -> str:
        return self("Range", self.constant(0), count, self.constant(1))

    def arange(self, start: str, stop: str, step: str) -> str:
        """Python's `range`, of int64 tensors of shape [1]."""
        zero = self.constant(0)
        step = self.checked(step, self("Equal", step, zero), "a step is 0")
        # OpenVINO's Range is not empty if it runs the wrong way.
        direction = self("Sign", step)
        distance = self("Max", self("Mul", self("Sub", stop, start), direction), zero)
        bounds = (self.squeeze(bound, [0]) for bound in (distance, self("Abs", step)))
        return self("Add", start, self("Mul", self("Range", zero, *bounds), direction))

    def full(self, shape: str, value: Any, dtype: int) -> str:
        return self("Expand", self.constant(value, dtype), shape)

    def where(self, condition: str, x: str, y: str, dtype: int) -> str:
        wider = VarType.INT32 if dtype == VarType.BOOL else WIDER.get(dtype)
        if wider is None:
            return self("Where", condition, x, y)
        return self.cast(self("Where", condition, self.cast(x, wider), self.cast(y, wider)), dtype)

    def reshape(self, x: str, *sizes: Integer | Sequence[int]) -> str:
        """A size of 0 means 0. One size may be -1, if none of the others can be 0."""
        return self("Reshape", x, self.join(*sizes), allowzero=1)

    def unsqueeze(self, x: str, axes: Sequence[int]) -> str:
        return self("Unsqueeze", x, self.constant(list(axes))) if axes else x

    def squeeze(self, x: str, axes: Sequence[int]) -> str:
        return self("Squeeze", x, self.constant(list(axes))) if axes else x

    def swap(self, x: str, rank: int, first: int = 0) -> str:
        """Exchange the axis `first` with the next."""
        return self("Transpose", x, perm=[*range(first), first + 1, first, *range(first + 2, rank)])

    def slice(
        self, x: str, axis: int, start: Integer, stop: Integer = END, step: Integer = 1
    ) -> str:
        """Python's `start:stop:step` along `axis`, whatever the bounds.

        Going backwards, ONNX clamps its bounds otherwise than Python. So that is a forward slice
        of the flipped tensor, in which position `i` has become `-1 - i`.
        """
        if isinstance(step, str):
            is_backward = self("Less", step, self.constant(0))

            def by_direction(backward: Integer, forward: Integer) -> str:
                return self("Where", is_backward, self.vector(backward), self.vector(forward))

            whole = by_direction(-1, 0), by_direction(-END, END)
            x = self("Slice", x, *whole, self.vector(axis), self("Sign", step))
            start, stop = (by_direction(self._mirrored(end), end) for end in (start, stop))
            step = self("Abs", step)
        elif step < 0:
            x, step = self.flip(x, axis), -step
            start, stop = self._mirrored(start), self._mirrored(stop)
        return self("Slice", x, *map(self.vector, (start, stop, axis, step)))

    def _mirrored(self, position: Integer) -> Integer:
        if isinstance(position, int):
            return -1 - position
        return self("Sub", self.constant(-1), position)

    def flip(self, x: str, axis: int) -> str:
        return self("Slice", x, *map(self.vector, (-1, -END, axis, -1)))

    def pad(
        self,
        x: str,
        dtype: int,
        margins: Sequence[tuple[Integer, Integer]],
        value: float = 0,
        mode: str = "constant",
    ) -> str:
        """`margins` has what comes before and after each axis."""
        if dtype in WIDER:
            wider = WIDER[dtype]
            return self.cast(self.pad(self.cast(x, wider), wider, margins, value, mode), dtype)
        before, after = zip(*margins, strict=True)
        return self("Pad", x, self.join(*before, *after), self.constant(value, dtype), mode=mode)

    def nonempty(self, x: str, rank: int, dtype: int, axes: Sequence[int]) -> str:
        """With one slice of zeros along each of `axes` whose size is 0."""
        margins: list[tuple[Integer, Integer]] = [(0, 0)] * rank
        for axis in axes:
            is_empty = self("Equal", self.sizes(x, axis, axis + 1), self.constant(0))
            margins[axis] = 0, self.cast(is_empty, VarType.INT64)
        return self.pad(x, dtype, margins)

    def in_range(self, index: str, size: Integer, what: str) -> str:
        """`index` as int64. The run fails unless all of it is in `range(size)`."""
        index = self.cast(index, VarType.INT64)
        is_negative = self("Less", index, self.constant(0))
        is_outside = self("Or", is_negative, self("GreaterOrEqual", index, self.vector(size)))
        return self.checked(index, is_outside, f"{what} is out of range")

    def gather(self, x: str, index: str, axis: int = 0, what: str = "") -> str:
        """An index that may be out of range needs `what`, its name in the error.

        Unchecked, a negative one counts from the end, and OpenVINO gives zeros for a large one.
        """
        if what:
            index = self.in_range(index, self.sizes(x, axis, axis + 1), what)
        return self("Gather", x, index, axis=axis)

    def from_each_row(self, x: str, rank: int, positions: str) -> str:
        """`out[i, k] = x[i, positions[i, k]]`."""
        batch, width = self.size(x, 0), self.sizes(x, 1, 2)
        rest = [self.sizes(x, 2, rank)] if rank > 2 else []
        firsts = self.unsqueeze(self("Mul", self.positions(batch), width), [1])
        rows = self.reshape(x, self("Mul", batch, width), *rest)
        return self.gather(rows, self("Add", positions, firsts))

    def reversed_within(self, x: str, rank: int, lengths: str) -> str:
        """Each row of `[batch, time, ...]` backwards from its length."""
        last = self.unsqueeze(self("Sub", lengths, self.constant(1)), [1])
        mirrored = self("Sub", last, self.positions(self.size(x, 1)))
        return self.from_each_row(x, rank, self("Max", mirrored, self.constant(0)))

    def below(self, count: str, lengths: str) -> str:
        """`[..., count]`: whether each position is less than its length."""
        return self("Less", self.positions(self.squeeze(count, [0])), self.unsqueeze(lengths, [-1]))

    def within(self, x: str, rank: int, lengths: str, padding: str, dtype: int) -> str:
        """`x`, which is `[batch, time, ...]`, up to each length, and `padding` past it."""
        is_valid = self.unsqueeze(self.below(self.sizes(x, 1, 2), lengths), range(2, rank))
        return self.where(is_valid, x, padding, dtype)

    def filled(self, x: Tensor, value: float) -> str:
        """`x` with `value` as its padding, if it has any."""
        if not x.lengths:
            return x.name
        return self.within(x.name, x.rank, x.lengths, self.constant(value, x.dtype), x.dtype)

    def packed(self, x: Tensor) -> Tensor:
        """Sequences as Fluid holds them: their rows, one after another."""
        places = self("NonZero", self.below(self.sizes(x.name, 1, 2), x.lengths))
        return Tensor(self("GatherND", x.name, self.swap(places, 2)), x.shape, x.dtype)

    def with_lengths(self, x: Tensor, lengths: str) -> Tensor:
        """Sequences that must have these lengths, or the run fails."""
        if x.lengths == lengths:
            return x
        problem = "sequences that go together differ in length"
        name = self.checked(x.name, self.differs(x.lengths, lengths), problem, x.dtype)
        return replace(x.like(name), lengths=lengths)

    def checked_lengths(self, lengths: str, padded: str, what: str = "a length") -> str:
        """One for each row of `[batch, time, ...]`, from 0 to `time`, or the run fails."""
        limit = self("Add", self.sizes(padded, 1, 2), self.constant(1))
        return self.in_range(self.reshape(lengths, self.sizes(padded, 0, 1)), limit, what)

    def clamped_lengths(self, lengths: Tensor, padded: str) -> str:
        """The same for a recurrence, which takes any number as the nearest of those."""
        whole = self("Ceil", lengths.name) if lengths.dtype in FLOATS else lengths.name
        flat = self.reshape(self.cast(whole, VarType.INT64), self.sizes(padded, 0, 1))
        return self("Min", self("Max", flat, self.constant(0)), self.sizes(padded, 1, 2))
