"""The primitives that work along an axis."""

import functools
import math
from typing import Any

import numpy as np

from fluidc.graph_compiler.ops.algebra.pointwise import (
    either,
    equal,
    exp,
    indicator,
    not_equal,
    where,
)
from fluidc.graph_compiler.ops.algebra.primitives import AlongLines, Reduction, Symbolic, Tensor
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime import arrays, lines

Axes = tuple[int, ...]
_MOST_INTEGER_TERMS = 1 << 24


def spread(x: Tensor, shape: Shape) -> Tensor:
    """`x` broadcast to `shape`, which has the same rank."""
    if isinstance(x, Symbolic):
        return x.broadcast_to(shape)  # type: ignore[attr-defined]
    return arrays.broadcast_to(x, shape)


def sum_to_shape(full: Tensor, shape: Shape) -> Tensor:
    """The gradient of a tensor of `shape`, from that of its broadcast form."""
    if full.shape == shape:
        return full
    padded = (1,) * (full.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != full.shape[axis])
    return (total(full, axes) if axes else full).reshape(shape)


def _sums_in_turn(shape: Shape, axes: Axes) -> tuple[list[Shape], Shape]:
    """`[before, summed, after]` for each run of neighbouring axes, and the result's shape."""
    sizes, turns = list(shape), []
    for last in reversed([axis for axis in axes if axis + 1 not in axes]):
        first = last
        while first - 1 in axes:
            first -= 1
        parts = sizes[:first], sizes[first : last + 1], sizes[last + 1 :]
        turns.append(tuple(map(math.prod, parts)))
        sizes[first : last + 1] = [1] * (last + 1 - first)
    return turns, tuple(sizes)


def _reduce(kind: str, function: np.ufunc, x: Array, axes: Axes) -> Array:
    if arrays.is_real(x) and (kind == "sum" or x.size):
        turns, kept = _sums_in_turn(x.shape, axes)
        for blocks in turns:
            x = lines.reduce_middle(kind, arrays.reshaped(x, blocks))
        return x.reshape(kept)
    if arrays.is_deferred(x) and x.dtype.kind in "biu" and kind != "prod":
        # A float64 holds these sums exactly.
        bound = 2**52 // _MOST_INTEGER_TERMS
        if math.prod(x.shape[axis] for axis in axes) <= _MOST_INTEGER_TERMS:
            whole = x if x.itemsize < 4 else arrays.checked_integers(x, -bound, bound)
            result = _reduce(kind, function, arrays.converted(whole, np.float64), axes)
            return arrays.converted(arrays.converted(result, np.int64), x.dtype)
    wide = np.float64 if x.dtype.char == "e" and kind == "sum" else x.dtype
    return function.reduce(np.asarray(x), axes, wide, keepdims=True).astype(x.dtype, copy=False)


def _reduction(kind: str, function: np.ufunc, gradient: Any) -> Reduction:
    return Reduction(kind, functools.partial(_reduce, kind, function), gradient)


def _extreme_grad(d: Tensor, x: Tensor, out: Tensor) -> Tensor:
    """As in Fluid, each of several tied elements gets the whole gradient."""
    return where(equal(x, out), d, 0)


def _product_grad(d: Tensor, x: Tensor, scalars: tuple[Axes]) -> Tensor:
    """The product of the other elements, found without dividing by a zero."""
    factors = where(equal(x, 0), 1, x)
    zeros = where(equal(x, 0), factors, 0)
    other_zeros = total(zeros, *scalars) - zeros
    return where(other_zeros > 0, 0, product(factors, *scalars) / factors) * d


total = _reduction("sum", np.add, lambda d, shape: spread(d, shape))
largest = _reduction("max", np.maximum, _extreme_grad)
smallest = _reduction("min", np.minimum, _extreme_grad)
product = _reduction("prod", np.multiply, _product_grad)


def line_total(x: Tensor) -> Tensor:
    return total(x, (x.ndim - 1,))


def _line_mean(x: Array) -> Array:
    return x.mean(-1, keepdims=True)


def _softmax(x: Array) -> Array:
    weights = np.exp(np.maximum(x - x.max(-1, keepdims=True), -64))
    return weights / weights.sum(-1, keepdims=True)


def _log_softmax(x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True)
    return np.maximum(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)), -1e20)


def _normalize(x: Array, epsilon: float) -> tuple[Array, Array]:
    inverse = 1 / np.sqrt(x.var(-1, keepdims=True) + epsilon)
    return (x - _line_mean(x)) * inverse, inverse


def _cumsum(x: Array, exclusive: bool, reverse: bool) -> Array:
    out, order = np.zeros(x.shape, x.dtype), -1 if reverse else 1
    terms, sums = x[..., ::order], out[..., ::order]
    if exclusive:
        terms, sums = terms[..., :-1], sums[..., 1:]
    sums[...] = np.cumsum(terms, -1, np.float64 if x.dtype.kind == "f" else x.dtype)
    return out


softmax = AlongLines("softmax", _softmax, lambda d, out: softmax_grad(out, d))
softmax_grad: AlongLines = AlongLines(
    "softmax_grad", lambda out, d: out * (d - (out * d).sum(-1, keepdims=True)), None, None
)
log_softmax = AlongLines("log_softmax", _log_softmax, lambda d, out: d - exp(out) * line_total(d))
# `(x - mean) / deviation`. Its extra result is `1 / deviation`.
normalize = AlongLines(
    "normalize", _normalize, lambda d, out, extra: normalize_grad(out, extra, d), has_extra=True
)
normalize_grad: AlongLines = AlongLines(
    "normalize_grad",
    lambda out, inverse, d: (d - _line_mean(d) - out * _line_mean(d * out)) * inverse,
    None,
    None,
    None,
)
cumsum: AlongLines = AlongLines(
    "cumsum", _cumsum, lambda d, scalars: cumsum(d, scalars[0], not scalars[1])
)


def running_total(
    x: Tensor, *, axis: int = -1, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    return along(axis, cumsum, x, exclusive, reverse)


def along(axis: int, primitive: AlongLines, x: Tensor, *scalars: float) -> Tensor:
    """`primitive` along any axis."""
    if axis in (-1, x.ndim - 1):
        return primitive(x, *scalars)
    return primitive(x.swapaxes(axis, -1), *scalars).swapaxes(axis, -1)


def best_so_far(x: Tensor, axis: int, extreme: Reduction) -> tuple[Tensor, Tensor]:
    """Which elements are the extreme along `axis`, as a NaN always is; and their running count."""
    is_best = either(equal(x, extreme(x, (axis,))), not_equal(x, x))
    return is_best, running_total(indicator(is_best, x), axis=axis)
