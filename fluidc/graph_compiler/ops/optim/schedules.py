"""Learning rates as functions of the step. `layers.schedules` gives the equations.

The step and the base are one float64 each.
"""

import math
from collections.abc import Callable

import numpy as np

from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ops.algebra import axes
from fluidc.graph_compiler.ops.algebra.pointwise import ceil, cos, exp, power, where
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.values import Array, describe
from fluidc.runtime import arrays, tables


def _periods(step: Array, period: float, staircase: float) -> Array:
    return step // period if staircase else step / period


def _exponential(step: Array, base: Array, period: float, rate: float, staircase: float) -> Array:
    return base * power(rate, _periods(step, period, staircase))


def _natural_exp(step: Array, base: Array, period: float, rate: float, staircase: float) -> Array:
    return base * exp(-rate * _periods(step, period, staircase))


def _inverse_time(step: Array, base: Array, period: float, rate: float, staircase: float) -> Array:
    return base / (1 + rate * _periods(step, period, staircase))


def _polynomial(
    step: Array, base: Array, period: float, end: float, exponent: float, cycle: float
) -> Array:
    horizon = period * np.maximum(ceil(step / period), 1) if cycle else period
    return (base - end) * power(1 - np.minimum(step / horizon, 1), exponent) + end


def _piecewise(step: Array, base: Array, *settings: float) -> Array:
    boundaries, values = settings[: len(settings) // 2], settings[len(settings) // 2 :]
    if not values:
        raise ValueError("a piecewise schedule needs at least one value")
    # The last value serves once all boundaries are passed.
    ends, last = np.array([*boundaries, np.inf]), len(values) - 1
    numbers = where(step < ends, np.arange(len(ends), dtype=np.float64), last)
    number = arrays.converted(axes.smallest(numbers, (0,)), np.int64)
    return base * tables.take_rows(np.array(values), number)


def _noam(step: Array, base: Array, width: float, warmup: float) -> Array:
    return base * width**-0.5 * where(step < warmup, step * warmup**-1.5, power(step, -0.5))


def _cosine(step: Array, base: Array, period: float, epochs: float) -> Array:
    return base * (cos(step // period * math.pi / epochs) + 1) / 2


def _warmup(step: Array, base: Array, warmup: float, start: float, end: float) -> Array:
    return where(step < warmup, start + (end - start) * step / warmup, base)


_CURVES: dict[str, Callable[..., Array]] = {
    "exponential_decay": _exponential,
    "natural_exp_decay": _natural_exp,
    "inverse_time_decay": _inverse_time,
    "polynomial_decay": _polynomial,
    "piecewise_decay": _piecewise,
    "noam_decay": _noam,
    "cosine_decay": _cosine,
    "linear_lr_warmup": _warmup,
}


def _rate_spec(base: Spec | None) -> Spec:
    return Spec((1,), VarType.FP32 if base is None else base.dtype)


@operator("schedule", "Step Base?", infer=_rate_spec, native=True)
def schedule(
    step: Array, base: Array | None, *, curve: str, settings: list[float], rate: float = 1.0
) -> Array:
    """The curve's value at Step, starting from Base or else from `rate`."""
    if base is not None and (base.size != 1 or base.dtype.kind != "f"):
        raise ValueError(f"the learning rate must be one float, but is {describe(base)}")
    if step.size != 1:
        raise ValueError(f"the step must be one number, but is {describe(step)}")
    start = np.array([rate], np.float64) if base is None else base.ravel()
    value = _CURVES[curve](
        *(arrays.converted(x, np.float64) for x in (step.ravel(), start)), *settings
    )
    return arrays.converted(value, np.float32 if base is None else base.dtype)
