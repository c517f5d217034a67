"""The operators that differentiation itself is made of. A gradient of None is all zeros."""

from typing import Any

import numpy as np

from fluidc._kernels import dense
from fluidc.ops.registry import operator
from fluidc.ops.values import Array, SelectedRows, Shape, describe


@operator("backward", "Targets* Seeds*? Sources*", "Gradients*")
def backward(*, stopped: list[str], seeded: list[int]) -> None:
    """The gradients of Targets' sum in Sources; a pass replaces it once fusion is done.

    Seeds weight the targets whose positions `seeded` lists. No gradient passes through the
    variables that `stopped` names.
    """
    raise AssertionError("the pass `differentiate` removes this operator")


@operator("shape_of", internal=True)
def shape_of(x: Any) -> Shape | None:
    return getattr(x, "shape", None)


@operator("seed_gradient", "X Seed?", internal=True)
def seed_gradient(x: Array, seed: Array | None) -> Array:
    if seed is None:
        ones = np.empty(x.shape, x.dtype)
        ones.fill(1)
        return ones
    if seed.shape != x.shape:
        raise ValueError(f"a target gradient must be {describe(x)}, but is {describe(seed)}")
    return seed.astype(x.dtype, copy=False)


def add_gradients(a: Any, b: Any) -> Any:
    """The sum of two gradients of any kind."""
    if a is None or b is None:
        return b if a is None else a
    if isinstance(a, dict):
        return {**a, **{position: add_gradients(a.get(position), g) for position, g in b.items()}}
    if isinstance(a, SelectedRows) and isinstance(b, SelectedRows):
        rows, values = np.concatenate([a.rows, b.rows]), np.concatenate([a.values, b.values])
        return SelectedRows(rows, values, a.height)
    a, b = (g.to_dense() if isinstance(g, SelectedRows) else g for g in (a, b))
    return dense.add(a, b)


@operator("accumulate", "X*", internal=True)
def accumulate(x: list[Any]) -> Any:
    if all(isinstance(part, SelectedRows) for part in x):
        rows, values = np.concatenate([p.rows for p in x]), np.concatenate([p.values for p in x])
        return SelectedRows(rows, values, x[0].height)
    total = None
    for part in x:
        total = add_gradients(total, part)
    return total


@operator("gradient_of", "X Gradient?", lod="X", internal=True)
def gradient_of(x: Array, gradient: Any, *, sparse: bool) -> Any:
    """A gradient as users see it: never None, with X's LoD, and sparse only if declared so."""
    if gradient is None and sparse:
        return SelectedRows(np.zeros(0, np.int64), x[:0].copy(), len(x))
    if gradient is None:
        return np.zeros(x.shape, x.dtype)
    return gradient.to_dense() if isinstance(gradient, SelectedRows) and not sparse else gradient
