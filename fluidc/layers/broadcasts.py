"""Warnings for operands that were meant to pair row by row, but broadcast to a table."""

from fluidc.errors import warn_once
from fluidc.graph.variable import Variable
from fluidc.ops.math.elementwise import aligned_shapes, broadcast_shape
from fluidc.ops.sizes import shapes_agree
from fluidc.ops.values import Shape

# Masks are made by comparing a column of lengths or positions with a range.
_ORDERINGS = ("less_than", "less_equal", "greater_than", "greater_equal")
_RESHAPES = ("reshape", "reshape2", "unsqueeze", "unsqueeze2")


def _both_stretch(x: Variable, y: Variable, axis: int) -> bool:
    pairs = list(zip(*aligned_shapes(x.shape, y.shape, axis), strict=True))
    x_stretches = any(a == 1 and b != 1 for a, b in pairs)
    y_stretches = any(b == 1 and a != 1 for a, b in pairs)
    return x_stretches and y_stretches


def _without_last_ones(shape: Shape) -> Shape:
    while shape[-1:] == (1,):
        shape = shape[:-1]
    return shape


def _is_reshape_of(column: Variable, flat: Variable) -> bool:
    writer = column.last_writer()
    return writer is not None and writer.type in _RESHAPES and writer.input("X") == [flat.name]


def _warn(what: str, x: Variable, y: Variable, axis: int, remedy: str = "") -> None:
    result = broadcast_shape(x.shape, y.shape, axis)
    warn_once(
        f"{what}: the shapes {list(x.shape)} and {list(y.shape)} broadcast to {list(result)}, so "
        f"rows do not pair one to one. Give both the same shape with layers.reshape{remedy}"
    )


def warn_if_rows_cross(type: str, x: Variable, y: Variable, axis: int) -> None:
    """Warn if the valid element-wise operator `type` crosses `[B, 1]` with `[B]`, or the like."""
    if len(x.shape) == len(y.shape) or not _both_stretch(x, y, axis):
        return
    flat, column = (x, y) if len(x.shape) < len(y.shape) else (y, x)
    flat_sizes, column_sizes = _without_last_ones(flat.shape), _without_last_ones(column.shape)
    if flat.is_data:
        are_same_rows = shapes_agree(flat_sizes, column_sizes)
    else:
        # Against an unknown batch, a computed vector of known size is a range or a set of weights.
        are_same_rows = flat_sizes == column_sizes and type not in _ORDERINGS
    if are_same_rows and not flat.persistable and not _is_reshape_of(column, flat):
        _warn(type, x, y, axis, ", or the same rank if every pair is wanted")


def warn_if_label_crosses(loss: str, input: Variable, label: Variable) -> None:
    """Warn if `input - label` is valid, but compares a row with the labels of other rows."""
    lower, higher = sorted((input.shape, label.shape), key=len)
    batch_is_shifted = len(lower) < len(higher) and lower[:1] == (-1,) and higher[0] != 1
    if batch_is_shifted or _both_stretch(input, label, -1):
        _warn(loss, input, label, -1)
