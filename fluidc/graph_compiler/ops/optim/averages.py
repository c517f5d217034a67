"""Running averages of parameters."""

import numpy as np

from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.values import Array
from fluidc.runtime import arrays, updates


@operator("moving_average", "X Average Decay", native=True)
def moving_average(x: Array, average: Array, decay: Array) -> Array:
    return average + (x - average) * arrays.converted(1 - decay.reshape(()), x.dtype)


@operator("ramped_decay", "Steps", infer=lambda: Spec((1,), "float32"), native=True)
def ramped_decay(steps: Array, *, most: float) -> Array:
    count = arrays.converted(steps.reshape((1,)), np.float64)
    return arrays.converted(np.minimum((1 + count) / (10 + count), most), np.float32)


@operator(
    "average_accumulates",
    "X Sums* Counts*",
    "SumsOut* CountsOut*",
    in_place="Sums Counts",
    native=True,
)
def average_accumulates(
    x: Array,
    sums: list[Array],
    counts: list[Array],
    *,
    average_window: float,
    min_average_window: int,
    max_average_window: int,
) -> tuple[list[Array], list[Array]]:
    updates.add_to_window(sums, counts, x, average_window, min_average_window, max_average_window)
    return sums, counts
