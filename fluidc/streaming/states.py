"""What a model carries from step to step, and each stream's share of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fluidc.ops.sizes import with_size
from fluidc.ops.values import Array, Shape

# An array for each state of the model, for one stream or for a batch.
Arrays = list[Array]


class State(NamedTuple):
    # The step program's names for it, before and after a step.
    feed: str
    next: str
    # One stream's share.
    shape: Shape
    dtype: np.dtype[Any]
    # None if the shape is fixed, so that all of it belongs to one stream.
    batch_axis: int | None
    # The start program's name for its first value. None stands for zeros.
    initial: str | None

    def shape_for(self, count: int) -> Shape:
        if self.batch_axis is None:
            return self.shape
        return with_size(self.shape, self.batch_axis, count)


def split(states: Sequence[State], batch: Arrays, count: int) -> list[Arrays]:
    """Each stream's share. They are copies, so an idle stream keeps no batch alive."""
    return [
        [
            array if state.batch_axis is None else array.take([row], state.batch_axis)
            for state, array in zip(states, batch, strict=True)
        ]
        for row in range(count)
    ]


def join(states: Sequence[State], shares: Sequence[Arrays]) -> Arrays:
    if len(shares) == 1:
        return shares[0]
    by_state = zip(states, zip(*shares, strict=True), strict=True)
    return [np.concatenate(arrays, state.batch_axis) for state, arrays in by_state]
