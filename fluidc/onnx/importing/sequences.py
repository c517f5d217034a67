"""ONNX's sequences of tensors. They exist only while a graph is being built."""

from __future__ import annotations

from collections.abc import Sequence

from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.onnx.importing import views
from fluidc.onnx.importing.arithmetic import Flag
from fluidc.onnx.importing.building import Build, Tensor, rank
from fluidc.onnx.importing.indexing import gather
from fluidc.onnx.importing.shapes import in_parts
from fluidc.onnx.importing.sizes import (
    MOST_ENTRIES,
    Count,
    as_tensor,
    entries,
    integers,
    product,
    size,
    sizes,
    static,
)
from fluidc.onnx.importing.table import Element, converter


class TensorList:
    """Some tensors; or, if only a run knows how many there are, one with them along axis 0."""

    def __init__(self, items: Sequence[Tensor] = (), stack: Tensor = None) -> None:
        self._items, self.stack = list(items), stack

    @property
    def count(self) -> Count:
        return len(self._items) if self.stack is None else size(self.stack, 0)

    def listed(self) -> list[Tensor]:
        if self.stack is None:
            return list(self._items)
        count = _checked_count(static(self.count))
        return [views.picked(self.stack, 0, position) for position in range(count)]

    def stacked(self) -> Tensor:
        return views.stacked(self._items, 0) if self.stack is None else self.stack

    def followed_by(self, stack: Tensor) -> TensorList:
        is_empty = self.stack is None and not self._items
        return TensorList(stack=stack if is_empty else views.joined([self.stacked(), stack], 0))


def _checked_count(count: int) -> int:
    if count > MOST_ENTRIES:
        raise ValueError(f"a sequence may have up to {MOST_ENTRIES} tensors, but has {count}")
    return count


@converter("SequenceEmpty")
def empty(build: Build, *, dtype: Element = 1) -> TensorList:
    return TensorList()


@converter("SequenceConstruct")
def construct(build: Build, *items: Tensor) -> TensorList:
    return TensorList(items)


@converter("SequenceLength")
def length(build: Build, sequence: TensorList) -> Tensor:
    return views.reshaped(as_tensor(build, sequence.count), [])


def _place(position: Tensor, last: int, count: int) -> int:
    (place,) = integers(position, [last], "a position in a sequence")
    if not -count <= place <= last:
        raise ValueError(f"a sequence of {count} tensors has no position {place}")
    return place


@converter("SequenceAt")
def item_at(build: Build, sequence: TensorList, position: Tensor) -> Tensor:
    if position.constant is None or sequence.stack is not None:
        return gather(build, sequence.stacked(), views.reshaped(position, []))
    return sequence.listed()[_place(position, sequence.count - 1, sequence.count)]


@converter("SequenceInsert")
def insert(build: Build, sequence: TensorList, x: Tensor, position: Tensor = None) -> TensorList:
    if position is None and sequence.stack is not None:
        return sequence.followed_by(views.unsqueezed(x, [0]))
    items = sequence.listed()
    items.insert(_place(position, len(items), len(items)), x)
    return TensorList(items)


@converter("SequenceErase")
def erase(build: Build, sequence: TensorList, position: Tensor = None) -> TensorList:
    items = sequence.listed()
    del items[_place(position, len(items) - 1, len(items))]
    return TensorList(items)


@converter("SplitToSequence")
def split(
    build: Build, x: Tensor, lengths: Tensor = None, *, axis: int = 0, keepdims: Flag = 1
) -> TensorList:
    axis = checked_axis(axis, rank(x))
    if lengths is not None and rank(lengths):
        return TensorList(in_parts(x, axis, entries(lengths)))
    (each,) = integers(lengths, [1], "the length of a part")
    if each == 1:
        stack = views.moved_axis(x, axis, 0)
        # PyTorch's `unbind` gives a length of 1, and relies on `keepdims` all the same.
        return TensorList(stack=views.unsqueezed(stack, [axis + 1]) if keepdims else stack)
    whole, rest = divmod(static(size(x, axis)), each)
    return TensorList(in_parts(x, axis, [each] * _checked_count(whole) + [rest] * bool(rest)))


@converter("ConcatFromSequence")
def concat(build: Build, sequence: TensorList, *, axis: int, new_axis: Flag = 0) -> Tensor:
    if sequence.stack is None:
        return (views.stacked if new_axis else views.joined)(sequence.listed(), axis)
    if new_axis:
        return views.moved_axis(sequence.stack, 0, axis)
    axis = checked_axis(axis, rank(sequence.stack) - 1)
    counts = sizes(moved := views.moved_axis(sequence.stack, 0, axis))
    counts[axis : axis + 2] = [product(counts[axis : axis + 2])]
    return views.reshaped(moved, counts)
