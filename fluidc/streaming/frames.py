"""The forms that a step's feed may take, and how many streams it holds."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fluidc._kernels.frames import indexed
from fluidc.fluid_api.execution.executor import as_tensor
from fluidc.fluid_api.execution.feeds import Feed
from fluidc.fluid_api.execution.tensor import LoDTensor
from fluidc.graph_compiler.ops.values import Lod, describe


class Input(NamedTuple):
    feed: Feed
    batch_axis: int
    time_axis: int = 0

    def array_in(self, feed: Mapping[str, Any]) -> Any:
        value = feed[self.feed.name]
        return value if type(value) is np.ndarray else self.feed.convert(value)[0]

    def rows_in(self, feed: Mapping[str, Any]) -> int:
        shape = self.array_in(feed).shape
        return int(shape[self.batch_axis]) if self.batch_axis < len(shape) else 1


class Steps:
    """A program of one step takes its feed as it is."""

    # For each fetch, the index that gives a frame's result.
    first_frames: list[Any]

    def __init__(self, leader: Input | None) -> None:
        self.leader = leader

    def prepare(self, feed: dict[str, Any]) -> tuple[int | None, bool]:
        """Put `feed` in the program's form. Returns its streams, and whether it was one frame."""
        return (None if self.leader is None else self.leader.rows_in(feed)), False

    def finish(self, results: list[Any], lods: list[Lod], is_frame: bool) -> list[Any]:
        """The fetches in the form that the feed had."""
        if not any(lods):
            return results
        fetched = zip(results, lods[: len(results)], strict=True)
        return [as_tensor(x, lod, "") if lod else x for x, lod in fetched]


class Padded(Steps):
    """A chunk has the declared axes, and a frame lacks that of time."""

    def __init__(self, inputs: list[Input], result_axes: Sequence[int | None], stride: int) -> None:
        self.inputs, self.stride = inputs, stride
        self.first_frames = [
            ... if axis is None else (*[slice(None)] * axis, 0) for axis in result_axes
        ]
        self.new_axes = [(*[slice(None)] * each.time_axis, None) for each in inputs]

    def prepare(self, feed: dict[str, Any]) -> tuple[int | None, bool]:
        first = None
        for each, new_axis in zip(self.inputs, self.new_axes, strict=True):
            name, array = each.feed.name, each.array_in(feed)
            is_frame = array.ndim == len(each.feed.shape) - 1
            if is_frame:
                feed[name] = array = array[new_axis]
            elif array.ndim != len(each.feed.shape):
                raise ValueError(
                    f"feed '{name}' must be a chunk {list(each.feed.shape)}, or a frame without "
                    f"axis {each.time_axis}, but is {describe(array)}"
                )
            form = array.shape[each.batch_axis], array.shape[each.time_axis], is_frame
            if first is None:
                first = form
            elif form != first:
                raise ValueError(
                    f"feed '{name}' must have the streams, frames and form of "
                    f"'{self.inputs[0].feed.name}', but is {describe(array)}"
                )
        count, length, is_frame = form
        if not length or length % self.stride:
            wanted = "1 frame" if self.stride == 1 else f"{self.stride} frames, or a multiple"
            raise ValueError(f"feed '{name}' must hold at least {wanted}, but has {length}")
        return count, is_frame

    def finish(self, results: list[Any], lods: list[Lod], is_frame: bool) -> list[Any]:
        return indexed(results, self.first_frames) if is_frame else results


class Ragged(Steps):
    """A chunk is a LoDTensor with a sequence for each stream, and a frame an array of rows."""

    def __init__(self, inputs: list[Input]) -> None:
        self.inputs = inputs

    def prepare(self, feed: dict[str, Any]) -> tuple[int | None, bool]:
        first_offsets, first_is_frame = None, False
        for each in self.inputs:
            name = each.feed.name
            array, lod = each.feed.convert(feed[name])
            is_frame = not lod
            if is_frame:
                lod = (np.arange(len(array) + 1),)
                feed[name] = LoDTensor.wrapping(array, lod)
            elif len(lod) > 1 or not np.diff(lod[0]).all():
                raise ValueError(
                    f"feed '{name}' must have one level of sequences, none of them empty, but has "
                    f"the lengths {feed[name].recursive_sequence_lengths()!s:.80}"
                )
            if first_offsets is None:
                first_offsets, first_is_frame = lod[0], is_frame
            elif is_frame != first_is_frame or not np.array_equal(lod[0], first_offsets):
                raise ValueError(
                    f"feed '{name}' must have the sequences of '{self.inputs[0].feed.name}'"
                )
        return len(lod[0]) - 1, is_frame

    def finish(self, results: list[Any], lods: list[Lod], is_frame: bool) -> list[Any]:
        return results if is_frame else super().finish(results, lods, is_frame)
