"""Diagonals, distances, grids, and the cross and Kronecker products."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, check_variable, emit
from fluidc.layers.creation import assign, constant, write
from fluidc.layers.integers import integer

__all__ = ["cross", "diag_embed", "dist", "kron", "meshgrid", "t", "trace"]


def _diagonal(layer: Layer, **given: int) -> dict[str, int]:
    return {name: integer(value, name, layer.kind) for name, value in given.items()}


def t(input: Variable, name: str | None = None) -> Variable:
    """The transpose of a matrix. A vector stays as it is."""
    layer, rank = Layer("t", name), len(check_variable(input, "input", "t").shape)
    if rank > 2:
        raise ValueError(f"t: input must be a vector or a matrix, but is {input}; see transpose")
    return layer.op("transpose2", {"X": input}, {"axis": [1, 0]}) if rank == 2 else input


def trace(
    input: Variable,
    offset: int = 0,
    dim1: int = 0,
    dim2: int = 1,
    out: Variable | None = None,
    name: str | None = None,
) -> Variable:
    """The sum of `input[i, i + offset]` over the earlier and the later of `dim1` and `dim2`."""
    layer = Layer("trace", name)
    attrs = _diagonal(layer, offset=offset, dim1=dim1, dim2=dim2)
    return write(layer, "trace", {"Input": input}, attrs, out)


def diag_embed(input: Any, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Variable:
    """Square matrices over the result's axes `dim1` and `dim2`: `out[i, i + offset] = input[i]`.

    `i` runs along the last axis of `input`. As in Fluid, the result has `stop_gradient` set.
    """
    layer = Layer("diag_embed")
    values = assign(input) if isinstance(input, np.ndarray) else input
    attrs = _diagonal(layer, offset=offset, dim1=dim1, dim2=dim2)
    return constant(layer, "diag_embed", {"Input": values}, attrs)


def kron(
    x: Variable, y: Variable, out: Variable | None = None, name: str | None = None
) -> Variable:
    """The Kronecker product: a copy of `y` for each element of `x`, scaled by that element."""
    return write(Layer("kron", name), "kron", {"X": x, "Y": y}, {}, out)


def cross(input: Variable, other: Variable, dim: int | None = None) -> Variable:
    """The cross product of two tensors of one shape, along `dim` or their first axis of size 3."""
    axis = None if dim is None else integer(dim, "dim", "cross")
    return emit("cross", {"X": input, "Y": other}, dim=axis)


def dist(x: Variable, y: Variable, p: float = 2) -> Variable:
    """`sum(abs(x - y) ** p) ** (1 / p)` as `[1]`, with broadcasting.

    A `p` of 0 counts the differences, `inf` takes the largest and `-inf` the smallest.
    """
    return emit("dist", {"X": x, "Y": y}, p=float(p))


def meshgrid(input: Sequence[Variable], name: str | None = None) -> list[Variable]:
    """For vectors `[N1]` to `[Nk]`, k tensors `[N1, ..., Nk]`; the i-th varies along axis i."""
    if not isinstance(input, list | tuple):
        raise TypeError(f"meshgrid: input must be a list of vectors, but is {input!r}")
    return emit("meshgrid", {"X": input}, name)
