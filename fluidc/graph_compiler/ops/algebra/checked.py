"""What compiled rows can do only if they check each step: integer arithmetic, and lookups.

A run that fails a check is given up. The general path then gives the exact result, or the error.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.algebra import pointwise, row_ops
from fluidc.graph_compiler.ops.algebra.row_ops import ONE_A_LINE, ONE_A_ROW, Grid, Key, RowUse
from fluidc.graph_compiler.ops.algebra.terms import Draws, Term, row_shape
from fluidc.graph_compiler.ops.values import Shape

INT64 = np.dtype(np.int64)


def exact_limit(dtype: np.dtype[Any]) -> int:
    """A float holds every integer up to this one."""
    return 2 ** (np.finfo(dtype).nmant + 1)


def require(x: Term, low: int, high: int) -> None:
    """Fail unless all of `x` is in `range(low, high)`."""
    region = x.region
    if region.failure is None:
        raise NoCompiledForm(f"it computes in {x.dtype}")
    inputs = [RowUse(x.row), RowUse(region.failure, ONE_A_ROW)]
    row_op = row_ops.make(
        "outside", row_ops.flat(x.row.width), inputs, (low, high), outputs=[ONE_A_ROW]
    )
    (region.failure,) = row_op.writes


def require_exact(x: Term) -> None:
    """Fail if a float may have rounded a number of `x`, or if its dtype would wrap one around."""
    limit = exact_limit(x.region.dtype)
    if x.dtype.kind == "i":
        limit = min(limit, np.iinfo(x.dtype).max + 1)
    require(x, 1 - limit, limit)


def arithmetic(function: Callable[..., Term], *operands: Term, of_integers: bool = True) -> Term:
    """`function` of the region's floats, or of integers as long as no float rounds its result."""
    dtype, region = operands[0].dtype, operands[0].region
    for term in operands:
        is_integer = of_integers and term.dtype.kind == "i" and term.dtype.itemsize >= 4
        if term.dtype != dtype or not (dtype == region.dtype or is_integer):
            raise NoCompiledForm(f"it computes in {term.dtype}")
    if dtype == region.dtype:
        return function(*operands)
    if function is pointwise.floor_divide:
        # A cast can give a larger integer, but taking the remainder off it would round.
        require_exact(operands[0])
    # Adding 0 clears a zero's sign.
    result = (function(*(term.seen_as(region.dtype) for term in operands)) + 0.0).seen_as(dtype)
    require_exact(result)
    return result


def taken(
    source: Term, axis: int, ids: Term, shape: Shape, padding: int = -1, kernel: str = "take"
) -> Term:
    """The slices of `source` along `axis` that `ids` name, or zeros for the id `padding`."""
    planes, cols = source.around(axis)
    if ids.dtype.kind != "i" or source.shape[axis] > exact_limit(source.region.dtype):
        raise NoCompiledForm("its ids are not integers that a float can hold")
    require(ids, 0, source.shape[axis])
    inputs = RowUse(source.row, ONE_A_ROW), RowUse(ids.row, ONE_A_LINE)
    grid = Grid(planes, ids.row.width // planes, cols)
    row = row_ops.compute(kernel, grid, *inputs, scalars=(source.shape[axis], padding))
    return source.like(row, shape)


def sampled(
    x: Term, low: float, high: float, seed: int, stream: int, time: Term | None = None
) -> Term:
    """For each line of a matrix, the class that a uniform draw falls on."""
    region = x.region
    if x.ndim != 2 or x.shape[1] > exact_limit(region.dtype) or (region.batch and not x.has_rows):
        raise NoCompiledForm("it needs a line of probabilities for each row")
    lines, per_draw = row_shape(x.shape)[0], 8 // region.dtype.itemsize
    draws = region.token_row(Key("draws", len(region.draws)), lines * per_draw)
    region.draws.append(Draws(lines, low, high, seed, stream, None if time is None else time.row))
    grid = Grid(1, lines, math.prod(x.shape[1:]))
    row_op = row_ops.make(
        "sample", grid, [RowUse(x.row), RowUse(draws, ONE_A_LINE)], outputs=[ONE_A_LINE]
    )
    return Term(row_op.writes[0], x.shape[:1], region, INT64)
