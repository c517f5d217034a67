"""Probability distributions. Their parameters are variables, or numbers, lists or arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fluidc.fluid_api.layers import shaping
from fluidc.fluid_api.layers.activations import exp, log, log_softmax, square
from fluidc.fluid_api.layers.builder import check_variable
from fluidc.fluid_api.layers.creation import assign, cast, eye, zeros_like
from fluidc.fluid_api.layers.elementwise import elementwise_add, elementwise_mul, logical_and
from fluidc.fluid_api.layers.integers import integer_list
from fluidc.fluid_api.layers.random_tensors import gaussian_random, uniform_random
from fluidc.fluid_api.layers.reductions import reduce_sum
from fluidc.fluid_api.programs.variable import Variable

__all__ = ["Categorical", "MultivariateNormalDiag", "Normal", "Uniform"]

_LOG_TWO_PI = math.log(2 * math.pi)


def _variable(value: Any) -> Variable:
    return value if isinstance(value, Variable) else assign(np.array(value, np.float32, ndmin=1))


def _variables(first: Any, second: Any) -> list[Variable]:
    """As in Fluid, two constants are broadcast to one shape."""
    if isinstance(first, Variable) or isinstance(second, Variable):
        return [_variable(first), _variable(second)]
    return list(map(_variable, np.broadcast_arrays(first, second)))


def _check_same_kind(own: object, other: object) -> None:
    if not isinstance(other, type(own)):
        raise TypeError(f"kl_divergence: other must be a {type(own).__name__}, but is {other!r}")


def _samples(
    draw: Callable[[Any], Variable], shape: Any, shift: Variable, scale: Variable, is_scalar: bool
) -> Variable:
    """`shift + scale * draw(sizes)`, where the sizes are `shape` and then the parameters' own."""
    counts, both = integer_list(shape, "shape", "sample"), shift + scale
    sizes: list[Any] = [] if is_scalar else list(both.shape)
    if -1 in sizes:
        actual = shaping.shape(both)
        sizes = [actual[axis] if size < 0 else size for axis, size in enumerate(sizes)]
    return elementwise_add(elementwise_mul(draw(counts + sizes or [1]), scale), shift)


class Uniform:
    """The distribution that is even over `[low, high)`.

    Args:
        low, high: The bounds, which broadcast with each other. Each is a float variable, or a
            number, list or array, which becomes float32.
    """

    def __init__(self, low: Any, high: Any) -> None:
        self._is_scalar = np.isscalar(low) and np.isscalar(high)
        self.low, self.high = _variables(low, high)

    def sample(self, shape: Sequence[int], seed: int = 0) -> Variable:
        """`low + (high - low) * u`, for `u` uniform in `[0, 1)`. Gradients reach the bounds.

        Args:
            shape: A list of integers, the leading sizes of the result.
            seed: With 0, each run draws new numbers; with any other, the same ones.

        Returns:
            Draws of the shape `shape`, followed by that of the bounds unless both are numbers.
        """

        def draw(sizes: Any) -> Variable:
            return uniform_random(sizes, self.low.dtype, 0.0, 1.0, seed)

        return _samples(draw, shape, self.low, self.high - self.low, self._is_scalar)

    def log_prob(self, value: Variable) -> Variable:
        """`-log(high - low)` strictly between the bounds, and `-inf` elsewhere.

        Args:
            value: A float variable that broadcasts with the bounds.

        Returns:
            A tensor of the broadcast shape.
        """
        check_variable(value, "value", "log_prob")
        is_inside = cast(logical_and(value > self.low, value < self.high), value.dtype)
        is_inside.stop_gradient = True
        return log(is_inside) - self.entropy()

    def entropy(self) -> Variable:
        """`log(high - low)`.

        Returns:
            A tensor of the bounds' broadcast shape; `[1]` for two numbers.
        """
        return log(self.high - self.low)


class Normal:
    """The normal distribution, independent for each element of its parameters.

    Args:
        loc, scale: The mean and the standard deviation, which broadcast with each other. Each is a
            float variable, or a number, list or array, which becomes float32.

    Example:
        >>> normal = layers.Normal([0.0, 10.0], 1.0)
        >>> normal.sample([5]).shape
        (5, 2)
        >>> run(normal.kl_divergence(layers.Normal(0.0, 1.0))).tolist()
        [0.0, 50.0]
    """

    def __init__(self, loc: Any, scale: Any) -> None:
        self._is_scalar = np.isscalar(loc) and np.isscalar(scale)
        self.loc, self.scale = _variables(loc, scale)

    def sample(self, shape: Sequence[int], seed: int = 0) -> Variable:
        """`loc + scale * z`, for a standard normal `z`. Gradients reach both, as in `rsample`.

        Args:
            shape: A list of integers, the leading sizes of the result.
            seed: With 0, each run draws new numbers; with any other, the same ones.

        Returns:
            Draws of the shape `shape`, followed by the parameters' unless both are numbers.
        """

        def draw(sizes: Any) -> Variable:
            return gaussian_random(sizes, seed=seed, dtype=self.loc.dtype)

        return _samples(draw, shape, self.loc, self.scale, self._is_scalar)

    def log_prob(self, value: Variable) -> Variable:
        """`-((value - loc) / scale) ** 2 / 2 - log(scale) - log(2 * pi) / 2`, the log density.

        Args:
            value: A float variable that broadcasts with the parameters.

        Returns:
            A tensor of the broadcast shape.
        """
        deviations = (check_variable(value, "value", "log_prob") - self.loc) / self.scale
        return -0.5 * square(deviations) - log(self.scale) - 0.5 * _LOG_TWO_PI

    def entropy(self) -> Variable:
        """`log(scale) + log(2 * pi * e) / 2`.

        Returns:
            A tensor of the parameters' broadcast shape; `[1]` for two numbers.
        """
        zeros = zeros_like(self.loc)
        zeros.stop_gradient = True
        return log(self.scale + zeros) + 0.5 * (1 + _LOG_TWO_PI)

    def kl_divergence(self, other: "Normal") -> Variable:
        """`KL(self || other)`, element by element.

        It is `(r + ((loc - other.loc) / other.scale) ** 2 - 1 - log(r)) / 2`, where
        `r = (scale / other.scale) ** 2`.

        Args:
            other: A `Normal`.

        Returns:
            A tensor of the broadcast shape of all four parameters.
        """
        _check_same_kind(self, other)
        ratio = square(self.scale / other.scale)
        return 0.5 * (ratio + square((self.loc - other.loc) / other.scale) - 1.0 - log(ratio))


class Categorical:
    """Classes along the last axis, with the probabilities `p = softmax(logits)`.

    It has no `sample` or `log_prob`; use `sampling_id` and `log_softmax`.

    Args:
        logits: `[..., C]` scores. A float variable, or a list or array, which becomes float32.
    """

    def __init__(self, logits: Any) -> None:
        self.logits = _variable(logits)

    def entropy(self) -> Variable:
        """`-sum(p * log(p))` over the classes.

        Returns:
            `[..., 1]`.
        """
        logs = log_softmax(self.logits, -1)
        return -1.0 * reduce_sum(exp(logs) * logs, -1, keep_dim=True)

    def kl_divergence(self, other: "Categorical") -> Variable:
        """`KL(self || other)`, which is `sum(p * log(p / q))` over the classes.

        Args:
            other: A `Categorical` over as many classes, whose probabilities are `q`.

        Returns:
            `[..., 1]`.
        """
        _check_same_kind(self, other)
        logs, others = log_softmax(self.logits, -1), log_softmax(other.logits, -1)
        return reduce_sum(exp(logs) * (logs - others), -1, keep_dim=True)


class MultivariateNormalDiag:
    """One normal distribution over vectors of `K` independent elements.

    It has no `sample` or `log_prob`; use `Normal`.

    Args:
        loc: The mean, `[K]`. A float variable, or a list or array, which becomes float32.
        scale: The covariance, `[K, K]`, in the same forms. Its diagonal holds variances, and not
            standard deviations; the rest is ignored.
    """

    def __init__(self, loc: Any, scale: Any) -> None:
        self.loc, self.scale = _variable(loc), _variable(scale)
        if len(self.scale.shape) != 2 or self.scale.shape[1] < 1:
            raise ValueError(f"MultivariateNormalDiag: scale must be [K, K], but is {self.scale}")

    def _variances(self) -> Variable:
        return reduce_sum(self.scale * eye(self.scale.shape[1], dtype=self.scale.dtype), 0)

    def entropy(self) -> Variable:
        """`(K * log(2 * pi * e) + log(det(scale))) / 2`.

        Returns:
            `[1]`.
        """
        return 0.5 * reduce_sum(log(self._variances()) + (1 + _LOG_TWO_PI))

    def kl_divergence(self, other: "MultivariateNormalDiag") -> Variable:
        """`KL(self || other)`.

        It is `sum(v / w + (loc - other.loc) ** 2 / w - 1 - log(v / w)) / 2`, where `v` and `w` are
        the variances of `self` and of `other`.

        Args:
            other: A `MultivariateNormalDiag` of the same `K`.

        Returns:
            `[1]`.
        """
        _check_same_kind(self, other)
        variances = other._variances()
        ratio = self._variances() / variances
        return 0.5 * reduce_sum(ratio + square(self.loc - other.loc) / variances - 1.0 - log(ratio))
