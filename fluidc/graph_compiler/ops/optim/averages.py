"""Running averages of parameters."""

from typing import Any

import numpy as np

from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.values import Array
from fluidc.runtime import arrays

# Recent values move to a second sum this often, before rounding would swallow new ones.
_SPILL_PERIOD = 16384


@operator("moving_average", "X Average Decay", native=True)
def moving_average(x: Array, average: Array, decay: Array) -> Array:
    return average + (x - average) * arrays.converted(1 - decay.reshape(()), x.dtype)


@operator("ramped_decay", "Steps", infer=lambda: Spec((1,), "float32"))
def ramped_decay(steps: Array, *, most: float) -> Array:
    return np.array([min(most, (1 + steps.item()) / (10 + steps.item()))], np.float32)


@operator("average_accumulates", "X Sums* Counts*", "SumsOut* CountsOut*")
def average_accumulates(
    x: Array,
    sums: list[Array],
    counts: list[Array],
    *,
    average_window: float,
    min_average_window: int,
    max_average_window: int,
) -> tuple[list[Array], list[Any]]:
    """Add X to the open window, and let that replace the closed one once it is long enough."""
    recent, earlier, closed = sums
    open_length, closed_length, updates = (count.item() for count in counts)
    recent = recent + x
    open_length, updates = open_length + 1, updates + 1
    if updates % _SPILL_PERIOD == 0:
        recent, earlier = np.zeros_like(x), earlier + recent
    window = int(np.float32(updates) * np.float32(average_window))
    if open_length >= max(min_average_window, min(max_average_window, window)):
        recent, earlier, closed = np.zeros_like(x), np.zeros_like(x), earlier + recent
        open_length, closed_length = 0, open_length
    lengths = [np.array([count], np.int64) for count in (open_length, closed_length, updates)]
    return [recent, earlier, closed], lengths
