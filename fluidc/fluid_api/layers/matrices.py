"""Diagonals, distances, grids, and the cross and Kronecker products."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.fluid_api.layers.broadcasts import check_rows_pair
from fluidc.fluid_api.layers.builder import Layer, check_variable, emit
from fluidc.fluid_api.layers.creation import assign, write
from fluidc.fluid_api.layers.integers import integer
from fluidc.fluid_api.programs import quirks
from fluidc.fluid_api.programs.variable import Variable

__all__ = ["cross", "diag_embed", "dist", "kron", "meshgrid", "t", "trace"]


def _diagonal(layer: Layer, **given: int) -> dict[str, int]:
    return {name: integer(value, name, layer.kind) for name, value in given.items()}


def t(input: Variable, name: str | None = None) -> Variable:
    """`out[j, i] = input[i, j]`: the transpose of a matrix.

    Args:
        input: `[M, N]` or `[N]`. More axes are refused; see `transpose`.

    Returns:
        `[N, M]` without LoD; or, for a vector, `input` itself.
    """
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
    """The sum of `input[i, i + offset]` over `i`, in the plane of two axes.

    Args:
        input: Floats or integers, with at least two axes.
        offset: Which diagonal; a positive one lies above the main diagonal.
        dim1, dim2: Two different axes. In either order, `i` runs along the earlier and `i + offset`
            along the later.
        out: A variable to write the result to, instead of a new one.

    Returns:
        A tensor like `input` without those two axes; `[1]` for a matrix.
    """
    layer = Layer("trace", name)
    attrs = _diagonal(layer, offset=offset, dim1=dim1, dim2=dim2)
    return write(layer, "trace", {"Input": input}, attrs, out)


def diag_embed(input: Any, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Variable:
    """Square matrices with `out[..., i, i + offset] = input[..., i]`, and zeros elsewhere.

    Args:
        input: A `[..., N]` variable or NumPy array.
        offset: Which diagonal; a positive one lies above the main diagonal.
        dim1, dim2: The axes of the result that are the matrices' rows and columns.

    Returns:
        `[..., S, S]` by default, where `S = N + abs(offset)`.
    """
    layer = Layer("diag_embed")
    values = assign(input) if isinstance(input, np.ndarray) else input
    attrs = _diagonal(layer, offset=offset, dim1=dim1, dim2=dim2)
    result = layer.op("diag_embed", {"Input": values}, attrs)
    result.stop_gradient = quirks.active.trains_by_fluids_rules
    return result


def kron(
    x: Variable, y: Variable, out: Variable | None = None, name: str | None = None
) -> Variable:
    """The Kronecker product: a copy of `y` for each element of `x`, scaled by that element.

    Args:
        x, y: Floats or integers of one dtype. The one of lower rank gets sizes of 1 in front.
        out: A variable to write the result to, instead of a new one.

    Returns:
        A tensor whose sizes are the products of theirs, so `[A, B]` and `[C, D]` give
        `[A * C, B * D]`.
    """
    return write(Layer("kron", name), "kron", {"X": x, "Y": y}, {}, out)


def cross(input: Variable, other: Variable, dim: int | None = None) -> Variable:
    """`out[i] = input[i + 1] * other[i + 2] - input[i + 2] * other[i + 1]`, with indices mod 3.

    Args:
        input, other: Floats or integers of one shape and dtype.
        dim: The axis of the vectors, whose size must be 3. The default is the first such axis in
            each run, which is the batch's if that has 3 rows.

    Returns:
        The cross products, in the same shape and dtype, without LoD.
    """
    axis = None if dim is None else integer(dim, "dim", "cross")
    return emit("cross", {"X": input, "Y": other}, dim=axis)


def dist(x: Variable, y: Variable, p: float = 2) -> Variable:
    """`sum(abs(x - y) ** p) ** (1 / p)`, over all elements.

    Args:
        x, y: Floats of one dtype, which broadcast as in NumPy.
        p: The order of the norm. 0 counts the differences, `inf` takes the largest and `-inf` the
            smallest.

    Returns:
        `[1]`.
    """
    check_rows_pair("dist", x, y)
    return emit("dist", {"X": x, "Y": y}, p=float(p))


def meshgrid(input: Sequence[Variable], name: str | None = None) -> list[Variable]:
    """`out[j][i1, ..., ik] = input[j][ij]`: coordinate grids, as with `indexing="ij"`.

    Args:
        input: A list or tuple of `k` vectors, `[N1]` to `[Nk]`.

    Returns:
        A list of `k` tensors `[N1, ..., Nk]`, each of which varies along its own axis only.
    """
    if not isinstance(input, list | tuple):
        raise TypeError(f"meshgrid: input must be a list of vectors, but is {input!r}")
    return emit("meshgrid", {"X": input}, name)
