"""Repeating, padding, mirroring and masking a tensor."""

from collections.abc import Iterator, Sequence

from fluidc.graph_compiler.ops.algebra import moves
from fluidc.graph_compiler.ops.algebra.moves import Margins, Run, concatenate, part, positions
from fluidc.graph_compiler.ops.algebra.pointwise import where
from fluidc.graph_compiler.ops.algebra.primitives import Tensor
from fluidc.graph_compiler.ops.algebra.rearrangements import rearrangement
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.axis_rules import AxisLink, Use
from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.graph_compiler.ops.sizes import (
    broadcast_shapes,
    check_shape,
    hints_in,
    if_known,
    integers_from,
    is_one,
    lod_if_same_rows,
    unify,
    with_size,
)
from fluidc.runtime.dimensions import larger


def _tiled(x: Tensor, times: Sequence[int]) -> Tensor:
    with if_known():
        if len(times) != x.ndim or any(count < 0 for count in times):
            raise ValueError(
                f"each of the {x.ndim} axes needs a count of copies, but got {list(times)}"
            )
    for axis in reversed(range(x.ndim)):
        if not is_one(times[axis]):
            one = moves.insert_axis(x, axis)
            copies = moves.broadcast(one, with_size(one.shape, axis, times[axis]))
            x = moves.reshape(copies, with_size(x.shape, axis, times[axis] * x.shape[axis]))
    return x


@rearrangement("expand", "X ExpandTimes#? expand_times_tensor#*?", lod=lod_if_same_rows)
def expand(
    x: Tensor,
    expand_times_: Tensor | None,
    expand_times_tensor: list[Tensor],
    *,
    expand_times: Sequence[int] = (),
) -> Tensor:
    hints = hints_in(expand_times or [-1] * x.ndim)
    return _tiled(x, integers_from(expand_times_, expand_times_tensor, expand_times, hints))


def _tiled_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    problem = f"copies of {list(x.shape)} do not fill {list(shape)}"
    if x.ndim != len(shape):
        raise ValueError(problem)
    times = [full // size if size else 1 for full, size in zip(shape, x.shape, strict=True)]
    tiled = _tiled(x, times)
    if not all(map(unify, tiled.shape, shape)):
        raise ValueError(problem)
    return tiled


def _tiled_to_axes(use: Use) -> Iterator[AxisLink]:
    """Two sizes that are both unknown are taken to be equal."""
    (x,), (target,) = use.inputs["X"], use.inputs["target_tensor"]
    for axis, (size, full) in enumerate(zip(x.shape, target.shape, strict=True)):
        if size == full:
            yield from use.links(x, {axis: axis})
        if size in (1, full):
            yield from use.links(target, {axis: axis})


@rearrangement("expand_as", "X target_tensor", axes=_tiled_to_axes)
def expand_as(x: Tensor, target_tensor: Tensor) -> Tensor:
    return moves.reshape(_tiled_to(x, target_tensor.shape), target_tensor.shape)


@expand_as.row_rule(any_dtype=True)
def expand_as_rows(x: Term, target_tensor: Term) -> Term:
    return _tiled_to(x if x.shape[0] == 1 else x.per_row(), target_tensor.per_row().shape)


@rearrangement("broadcast_to", "X Sizes#*?", internal=True)
def broadcast_to(x: Tensor, sizes: list[Tensor]) -> Tensor:
    """To the shape that NumPy's broadcasting gives X and one of these sizes."""
    target = tuple(integers_from(None, sizes, ()))
    with if_known():
        if any(size < 0 for size in target):
            raise ValueError(f"a shape cannot have a negative size, but is {list(target)}")
    shape = broadcast_shapes(x.shape, target)
    while x.ndim < len(shape):
        x = moves.insert_axis(x, 0)
    return moves.broadcast(x, shape)


def _margins(paddings: Sequence[int], rank: int) -> list[tuple[int, int]]:
    with if_known():
        if len(paddings) != 2 * rank or any(size < 0 for size in paddings):
            raise ValueError(f"paddings must be {2 * rank} sizes, but is {list(paddings)}")
    return list(zip(paddings[::2], paddings[1::2], strict=True))


@rearrangement("pad", "X Paddings#?", lod=lod_if_same_rows)
def pad(
    x: Tensor,
    paddings_: Tensor | None,
    *,
    paddings: Sequence[int],
    pad_value: float = 0.0,
    mode: str = "constant",
) -> Tensor:
    """Fluid's has neither Paddings nor a mode."""
    paddings = integers_from(paddings_, (), paddings, [None] * 2 * x.ndim)
    return _padded(x, _margins(paddings, x.ndim), mode, pad_value)


@rearrangement("pad_constant_like", "X Y", moved="Y", lod="X", reach=None)
def pad_constant_like(x: Tensor, y: Tensor, *, pad_value: float = 0.0) -> Tensor:
    with if_known():
        if x.ndim != y.ndim or any(own > full for own, full in zip(y.shape, x.shape, strict=True)):
            raise ValueError(f"{list(y.shape)} does not fit inside {list(x.shape)}")
    margins = [(0, full - own) for own, full in zip(y.shape, x.shape, strict=True)]
    return moves.pad(y, margins, pad_value)


def _padded(x: Tensor, margins: Margins, mode: str, value: float) -> Tensor:
    if mode not in ("constant", "reflect", "edge"):
        raise ValueError(f"mode must be constant, reflect or edge, but is {mode!r}")
    if mode == "constant":
        return moves.pad(x, margins, value)
    for axis, (before, after) in enumerate(margins):
        if not (before or after):
            continue
        last, widest = x.shape[axis] - 1, larger(before, after)
        with if_known():
            if last < (widest if mode == "reflect" else 0):
                raise ValueError(
                    f"a size of {last + 1} is too small for {mode} padding of {widest}"
                )
        parts = [x]
        if before:
            parts.insert(0, _margin(x, axis, before if mode == "reflect" else 0, before, mode))
        if after:
            parts.append(_margin(x, axis, last - 1 if mode == "reflect" else last, after, mode))
        x = concatenate(parts, axis)
    return x


def _margin(x: Tensor, axis: int, start: int, size: int, mode: str) -> Tensor:
    if mode == "reflect":
        return part(x, axis, start, size, -1)
    return moves.broadcast(part(x, axis, start, 1), with_size(x.shape, axis, size))


@rearrangement("pad2d", "X Paddings#?", lod="X")
def pad2d(
    x: Tensor,
    paddings_: Tensor | None,
    *,
    paddings: Sequence[int] = (0, 0, 0, 0),
    mode: str = "constant",
    pad_value: float = 0.0,
    data_format: str = "NCHW",
) -> Tensor:
    check_shape("the input", x.shape, (-1,) * 4)
    if data_format not in ("NCHW", "NHWC"):
        raise ValueError(f"data_format must be NCHW or NHWC, but is {data_format!r}")
    margins = [(0, 0), *_margins(integers_from(paddings_, (), paddings, [None] * 4), 2)]
    margins.insert(data_format.index("C"), (0, 0))
    return _padded(x, margins, mode, pad_value)


def _mirrored(x: Tensor, axes: Sequence[int]) -> Tensor:
    distinct = sorted({checked_axis(axis, x.ndim) for axis in axes})
    sizes = x.shape
    return moves.window(x, [Run(a, larger(sizes[a] - 1, 0), sizes[a], -1) for a in distinct])


@rearrangement("reverse")
def reverse(x: Tensor, *, axis: Sequence[int]) -> Tensor:
    return _mirrored(x, axis)


@rearrangement("flip", lod="X")
def flip(x: Tensor, *, dims: Sequence[int]) -> Tensor:
    return _mirrored(x, dims)


@rearrangement("roll", lod="X")
def roll(x: Tensor, *, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    if len(shifts) != len(dims):
        raise ValueError(f"the axes {list(dims)} need a shift each, but got {list(shifts)}")
    for shift, given in zip(shifts, dims, strict=True):
        axis = checked_axis(given, x.ndim)
        size = x.shape[axis]
        if moved := shift % larger(size, 1):
            ends = [part(x, axis, size - moved, moved), part(x, axis, 0, size - moved)]
            x = concatenate(ends, axis)
    return x


@rearrangement("tril_triu", lod="X")
def triangle(x: Tensor, *, diagonal: int = 0, lower: bool) -> Tensor:
    if x.ndim < 2:
        raise ValueError(f"expected at least 2 axes, but got {list(x.shape)}")
    height, width = x.shape[-2:]
    ahead = positions(width, x) - moves.insert_axis(positions(height, x), 1)
    return where(ahead <= diagonal if lower else ahead >= diagonal, x, x.dtype.type(0))


assert triangle.formula is not None
# On rows, `where` gives the region's own dtype.
triangle.row_rule()(triangle.formula)
