"""Operands that were meant to pair row by row, but would broadcast to a table."""

from fluidc.errors import user_line
from fluidc.fluid_api.programs import quirks
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.ops.math.elementwise import both_stretch, broadcast_shape
from fluidc.graph_compiler.ops.sizes import shapes_agree
from fluidc.graph_compiler.ops.values import Shape

# Masks are made by comparing a column of lengths or positions with a range.
_ORDERINGS = ("less_than", "less_equal", "greater_than", "greater_equal")
_RESHAPES = ("reshape", "reshape2", "unsqueeze", "unsqueeze2")


def _without_last_ones(shape: Shape) -> Shape:
    while shape[-1:] == (1,):
        shape = shape[:-1]
    return shape


def _is_reshape_of(column: Variable, flat: Variable) -> bool:
    writer = column.last_writer()
    return writer is not None and writer.type in _RESHAPES and writer.input("X") == [flat.name]


def _is_range(x: Variable) -> bool:
    """Whether `x` is a range of unknown size, or a few steps from one, as frequencies are."""
    if x.shape != (-1,):
        return False
    for _ in range(8):
        writer = x.last_writer()
        if writer is None:
            return False
        if writer.type in ("range", "linspace"):
            return True
        sources = [writer.block.visible_var(name) for name in writer.input_arg_names]
        vectors = [source for source in sources if source.shape == (-1,)]
        if not vectors:
            return False
        x = vectors[0]
    return False


def _crossing(what: str, x: Variable, y: Variable, axis: int, remedy: str) -> ValueError:
    result = broadcast_shape(x.shape, y.shape, axis)
    return ValueError(
        f"{what}: '{x.name}' is {list(x.shape)} and '{y.name}' is {list(y.shape)}, which broadcast "
        f"to {list(result)}, so rows would not pair one to one. Give both the same shape with "
        f"layers.reshape; {remedy}\n  built at {user_line()}"
    )


def check_rows_pair(type: str, x: Variable, y: Variable, axis: int = -1) -> None:
    """Refuse an element-wise operator that would cross `[B, 1]` with `[B]`, or the like."""
    if quirks.active.combines_by_fluids_rules:
        return
    if not isinstance(x, Variable) or not isinstance(y, Variable):
        return
    if len(x.shape) == len(y.shape) or not both_stretch(x.shape, y.shape, axis):
        return
    flat, column = (x, y) if len(x.shape) < len(y.shape) else (y, x)
    if flat.persistable or _is_range(flat) or _is_reshape_of(column, flat):
        return
    flat_sizes, column_sizes = _without_last_ones(flat.shape), _without_last_ones(column.shape)
    if flat.is_data:
        are_same_rows = shapes_agree(flat_sizes, column_sizes)
    else:
        # Against an unknown batch, a computed vector of known size is a range or a set of weights.
        are_same_rows = flat_sizes == column_sizes and type not in _ORDERINGS
    if are_same_rows:
        raise _crossing(type, x, y, axis, "if every pair is wanted, give both the same rank")


def pairing_axis(loss: str, input: Variable, label: Variable) -> int:
    """The `axis` with which `input - label` compares each row with its own label."""
    lower, higher = sorted((input.shape, label.shape), key=len)
    if len(lower) < len(higher):
        batch_is_shifted = lower[:1] == (-1,) and higher[0] != 1
        return 0 if batch_is_shifted or both_stretch(lower, higher, -1) else -1
    is_transposed = [n for n in lower if n != 1] == [n for n in higher if n != 1]
    is_crossed = is_transposed and both_stretch(lower, higher, -1)
    if is_crossed and not quirks.active.combines_by_fluids_rules:
        raise _crossing(loss, input, label, -1, "if every pair is wanted, subtract and square")
    # `layers.data` may be fed without the last axis that it declares.
    return 0 if lower[-1:] == (1,) or higher[-1:] == (1,) else -1
