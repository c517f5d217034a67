"""Initializers: each appends the operator that gives a parameter its first values."""

import math
from typing import Any

import numpy as np

from fluidc.fluid_api.programs.program import Block, Operator
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES

__all__ = [
    "MSRA",
    "Constant",
    "ConstantInitializer",
    "Initializer",
    "MSRAInitializer",
    "Normal",
    "NormalInitializer",
    "NumpyArrayInitializer",
    "TruncatedNormal",
    "TruncatedNormalInitializer",
    "Uniform",
    "UniformInitializer",
    "Xavier",
    "XavierInitializer",
]


class Initializer:
    """The base of the initializers, which set parameters when the startup program runs.

    Give one to a `ParamAttr`. A subclass defines `__call__(var, block)`, which appends to `block`
    an operator that writes `var`.
    """

    def __call__(self, var: Variable, block: Block) -> Operator:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(var, block)")


def _fill(type: str, var: Variable, block: Block, **attrs: Any) -> Operator:
    attrs.update(shape=list(var.shape), dtype=int(var.dtype))
    return block.append_op(type, outputs={"Out": var}, attrs=attrs)


class ConstantInitializer(Initializer):
    """Every element is `value`.

    Args:
        value: A number, which is truncated for an integer parameter.
        force_cpu: A hint without effect.
    """

    def __init__(self, value: float = 0.0, force_cpu: bool = False) -> None:
        self._value = value

    def __call__(self, var: Variable, block: Block) -> Operator:
        exact = int(self._value) if NUMPY_DTYPES[var.dtype].kind != "f" else float(self._value)
        return _fill("fill_constant", var, block, value=float(exact), str_value=repr(exact))


class UniformInitializer(Initializer):
    """Uniform on `[low, high)`, with an optional constant diagonal.

    Args:
        low, high: The bounds.
        seed: Any but 0 fixes the values. With 0, they follow the program's `random_seed`.
        diag_num: How many elements to set to `diag_val` afterwards, from the first on.
        diag_step: Those are `diag_step + 1` apart in the flattened parameter, so a matrix's width
            gives its diagonal.
        diag_val: Their value.
    """

    def __init__(
        self,
        low: float = -1.0,
        high: float = 1.0,
        seed: int = 0,
        diag_num: int = 0,
        diag_step: int = 0,
        diag_val: float = 1.0,
    ) -> None:
        if high < low:
            raise ValueError(f"high must not be below low, but they are {high} and {low}")
        self._attrs = {"min": float(low), "max": float(high), "seed": seed}
        self._attrs.update(diag_num=diag_num, diag_step=diag_step, diag_val=float(diag_val))

    def __call__(self, var: Variable, block: Block) -> Operator:
        return _fill("uniform_random", var, block, **self._attrs)


class NormalInitializer(Initializer):
    """Normal, as `loc + scale * randn()`.

    Args:
        loc: The mean.
        scale: The standard deviation.
        seed: Any but 0 fixes the values. With 0, they follow the program's `random_seed`.
    """

    _type = "gaussian_random"

    def __init__(self, loc: float = 0.0, scale: float = 1.0, seed: int = 0) -> None:
        self._attrs = {"mean": float(loc), "std": float(scale), "seed": seed}

    def __call__(self, var: Variable, block: Block) -> Operator:
        return _fill(self._type, var, block, **self._attrs)


class TruncatedNormalInitializer(NormalInitializer):
    """Normal, without the values further than `2 * scale` from `loc`.

    Args:
        loc: The mean.
        scale: The standard deviation before the cut. That of the values is about `0.88 * scale`.
        seed: Any but 0 fixes the values. With 0, they follow the program's `random_seed`.
    """

    _type = "truncated_gaussian_random"


def _fans(shape: tuple[int, ...]) -> tuple[int, int]:
    if len(shape) <= 2:
        return (shape[0], shape[-1]) if shape else (1, 1)
    window = math.prod(shape[2:])
    return shape[1] * window, shape[0] * window


def _with_variance(variance: float, uniform: bool, seed: int) -> Initializer:
    limit = math.sqrt(3 * variance)
    return Uniform(-limit, limit, seed) if uniform else Normal(0.0, math.sqrt(variance), seed)


class XavierInitializer(Initializer):
    """Zero mean and variance `2 / (fan_in + fan_out)`: the default for weights.

    A matrix is `[fan_in, fan_out]`, and a vector's length is both. A filter `[out, in, *window]`
    has `in` and `out` times the size of its window.

    Args:
        uniform: Uniform within `sqrt(6 / (fan_in + fan_out))` of 0. Otherwise normal.
        fan_in, fan_out: Numbers to use in place of those from the shape.
        seed: Any but 0 fixes the values. With 0, they follow the program's `random_seed`.
    """

    def __init__(
        self,
        uniform: bool = True,
        fan_in: int | None = None,
        fan_out: int | None = None,
        seed: int = 0,
    ) -> None:
        self._uniform, self._fan_in, self._fan_out, self._seed = uniform, fan_in, fan_out, seed

    def __call__(self, var: Variable, block: Block) -> Operator:
        fan_in, fan_out = _fans(var.shape)
        total = (self._fan_in or fan_in) + (self._fan_out or fan_out)
        return _with_variance(2 / max(total, 1), self._uniform, self._seed)(var, block)


class MSRAInitializer(Initializer):
    """Zero mean and variance `2 / fan_in`, as PyTorch's `kaiming_uniform_` and `kaiming_normal_`.

    Args:
        uniform: Uniform within `sqrt(6 / fan_in)` of 0. Otherwise normal.
        fan_in: By default from the shape, as for `Xavier`.
        seed: Any but 0 fixes the values. With 0, they follow the program's `random_seed`.
    """

    def __init__(self, uniform: bool = True, fan_in: int | None = None, seed: int = 0) -> None:
        self._uniform, self._fan_in, self._seed = uniform, fan_in, seed

    def __call__(self, var: Variable, block: Block) -> Operator:
        fan_in = self._fan_in or _fans(var.shape)[0]
        return _with_variance(2 / max(fan_in, 1), self._uniform, self._seed)(var, block)


class NumpyArrayInitializer(Initializer):
    """The values of an array, converted to the parameter's dtype.

    They are stored in the startup program.

    Args:
        value: A NumPy array of the parameter's shape, give or take axes of size 1. It is copied.
    """

    def __init__(self, value: np.ndarray[Any, Any]) -> None:
        if not isinstance(value, np.ndarray):
            raise TypeError(f"value must be a NumPy array, but is a {type(value).__name__}")
        self._value = value.copy()

    def __call__(self, var: Variable, block: Block) -> Operator:
        if self._value.size != math.prod(var.shape) or (
            self._value.squeeze().shape != tuple(size for size in var.shape if size != 1)
        ):
            raise ValueError(
                f"'{var.name}' has shape {list(var.shape)}, "
                f"but its initial value has shape {list(self._value.shape)}"
            )
        dtype = NUMPY_DTYPES[var.dtype]
        key = {"f": "fp32_values", "i": "int64_values"}.get(dtype.kind, "int32_values")
        key = "int32_values" if dtype == np.int32 else key
        return _fill("assign_value", var, block, **{key: self._value.astype(dtype).ravel()})


Constant = ConstantInitializer
Uniform = UniformInitializer
Normal = NormalInitializer
TruncatedNormal = TruncatedNormalInitializer
Xavier = XavierInitializer
MSRA = MSRAInitializer
