"""A model as graphs that take and give its states, which is all that a Stream needs of it.

`whole_sequences.py` finds the states of a graph over whole sequences, and `one_step.py` is told
them. Neither knows about programs.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fluidc.graph_compiler.ir.graph import Graph
from fluidc.graph_compiler.ops.sizes import with_size
from fluidc.graph_compiler.ops.values import Array, Shape

# A param of the start graph, with an element for each stream.
ROWS = "rows@stream"


class State(NamedTuple):
    # The name of its param in the step's graph.
    feed: str
    # One stream's share.
    shape: Shape
    dtype: np.dtype[Any]
    # None if the shape is fixed, so that all of it belongs to one stream.
    batch_axis: int | None
    # The name of its first value in the start graph, if that computes one.
    initial: str | None
    # A share for when nothing computes or gives one. None stands for zeros.
    default: Array | None = None

    def shape_for(self, count: int) -> Shape:
        if self.batch_axis is None:
            return self.shape
        return with_size(self.shape, self.batch_axis, count)

    def default_for(self, count: int) -> Array:
        filling = 0 if self.default is None else self.default
        return np.full(self.shape_for(count), filling, self.dtype)


class Time(NamedTuple):
    """Where the frames of a chunk lie."""

    # The axis of time in each input that has one, by name; and in each fetch, if it has one.
    input_axes: Mapping[str, int]
    fetch_axes: Sequence[int | None]
    # A chunk's length must be a multiple of this.
    stride: int
    # Whether a chunk has a sequence (LoD) for each stream, rather than an axis for the batch.
    is_ragged: bool


class SteppedGraph(NamedTuple):
    """Neither graph has been compiled. The passes get copies, so both stay as they are."""

    # (inputs, states and weights, by name) -> (the fetches, and then each state's next value)
    step: Graph
    states: list[State]
    # (inputs, weights and ROWS, by name) -> (the first value of each state that has an `initial`)
    start: Graph
    # For the inputs of either graph that are known to have a row for each stream, that axis.
    batch_axes: Mapping[str, int]
    # None if a step takes its inputs as they are.
    time: Time | None = None

    @property
    def fetch_count(self) -> int:
        return len(self.step.results) - len(self.states)
