"""Learning rates as functions of the step. `layers.schedules` gives the equations."""

import math
from collections.abc import Callable

import numpy as np

from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.values import Array, describe


def _periods(step: int, period: float, staircase: float) -> float:
    return step // period if staircase else step / period


def _exponential(step: int, base: float, period: float, rate: float, staircase: float) -> float:
    return base * np.power(rate, _periods(step, period, staircase))


def _natural_exp(step: int, base: float, period: float, rate: float, staircase: float) -> float:
    return base * np.exp(-rate * _periods(step, period, staircase))


def _inverse_time(step: int, base: float, period: float, rate: float, staircase: float) -> float:
    return base / (1 + rate * _periods(step, period, staircase))


def _polynomial(
    step: int, base: float, period: float, end: float, power: float, cycle: float
) -> float:
    horizon = period * max(math.ceil(step / period), 1) if cycle else period
    return (base - end) * np.power(1 - min(step / horizon, 1), power) + end


def _piecewise(step: int, base: float, *settings: float) -> float:
    boundaries, values = settings[: len(settings) // 2], settings[len(settings) // 2 :]
    return base * values[next((i for i, end in enumerate(boundaries) if step < end), -1)]


def _noam(step: int, base: float, width: float, warmup: float) -> float:
    return base * width**-0.5 * (step * warmup**-1.5 if step < warmup else step**-0.5)


def _cosine(step: int, base: float, period: float, epochs: float) -> float:
    return base * (math.cos(step // period * math.pi / epochs) + 1) / 2


def _warmup(step: int, base: float, warmup: float, start: float, end: float) -> float:
    return start + (end - start) * step / warmup if step < warmup else base


_CURVES: dict[str, Callable[..., float]] = {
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


@operator("schedule", "Step Base?", infer=_rate_spec)
def schedule(
    step: Array, base: Array | None, *, curve: str, settings: list[float], rate: float = 1.0
) -> Array:
    """The curve's value at Step, starting from Base or else from `rate`."""
    if base is not None and (base.size != 1 or base.dtype.kind != "f"):
        raise ValueError(f"the learning rate must be one float, but is {describe(base)}")
    value = _CURVES[curve](step.item(), rate if base is None else base.item(), *settings)
    return np.array([value], np.float32 if base is None else base.dtype)
