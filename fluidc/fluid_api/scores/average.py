"""A running mean of fetched values."""

import numbers
from typing import Any

import numpy as np

__all__ = ["WeightedAverage"]


class WeightedAverage:
    """`sum(value * weight) / sum(weight)` over the numbers or arrays added since `reset`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.numerator: Any = None
        self.denominator: Any = None

    def add(self, value: Any, weight: Any) -> None:
        if not isinstance(value, numbers.Real | np.ndarray):
            raise ValueError(f"value must be a number or an array, but is {value!r}")
        if not isinstance(weight, numbers.Real | np.ndarray) or np.size(weight) != 1:  # type: ignore[arg-type]
            raise ValueError(f"weight must be one number, but is {weight!r}")
        if self.numerator is None:
            self.numerator = self.denominator = 0
        self.numerator = self.numerator + value * weight
        self.denominator = self.denominator + weight

    def eval(self) -> Any:
        if self.numerator is None:
            raise ValueError("WeightedAverage has nothing to average: call add first")
        return self.numerator / self.denominator
