"""ONNX forms of the primitives that work on whole axes, by their names.

Each is given the graph, the result's shape, a Tensor for each operand, and the scalars.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fluidc.graph_compiler.ops.algebra.moves import Margins, Run
from fluidc.graph_compiler.ops.values import Shape
from fluidc.onnx.exporting.graph import Graph
from fluidc.onnx.exporting.tensors import Tensor, require
from fluidc.runtime.dimensions import frozen, is_static


def _sizes(g: Graph, shape: Shape, x: Tensor) -> list[int | str]:
    if not x.lengths:
        return list(map(g.dimensions.integer, shape))
    require(shape and shape[0] == g.dimensions.rows, "it changes the rows of sequences")
    return [g.sizes(x.name, 0, 2), *map(g.dimensions.integer, shape[1:])]


def reshape(g: Graph, shape: Shape, x: Tensor, own: Shape) -> str:
    named = [axis for axis, size in enumerate(shape) if not is_static(size)]
    always_fits = frozen(math.prod(shape)) == frozen(math.prod(own))
    if len(named) == 1 and always_fits and 0 not in shape and not x.lengths:
        # A runtime does best with a constant shape.
        shape = (*shape[: named[0]], -1, *shape[named[0] + 1 :])
    return g.reshape(x.name, *_sizes(g, shape, x)) if shape else g.reshape(x.name, ())


def _insert_axis(g: Graph, shape: Shape, x: Tensor, axis: int) -> str:
    require(axis or not x.lengths, "it works along the rows of sequences")
    return g.unsqueeze(x.name, [axis + x.lod_level])


def _drop_axes(g: Graph, shape: Shape, x: Tensor, axes: Sequence[int]) -> str:
    return g.squeeze(x.name, list(map(x.axis, axes)))


def _transpose(g: Graph, shape: Shape, x: Tensor, order: Sequence[int]) -> str:
    moved = [0, 1, *map(x.axis, order[1:])] if x.lengths else list(map(x.axis, order))
    return g("Transpose", x.name, perm=moved)


def _broadcast(g: Graph, shape: Shape, x: Tensor, _: Shape) -> str:
    return g("Expand", x.name, g.join(*_sizes(g, shape, x))) if shape else x.name


def window(g: Graph, whole: Shape, x: Tensor, runs: Sequence[Run]) -> str:
    name, integer = x.name, g.dimensions.integer
    for axis, start, count, step in runs:
        last = start + (count - 1) * step
        if step == -1 and frozen(count) == frozen(whole[axis]):
            name = g.flip(name, x.axis(axis))
        elif step > 0:
            name = g.slice(name, x.axis(axis), integer(start), integer(last + step), step)
        else:
            # An end of -1 would count from the back.
            name = g.slice(name, x.axis(axis), integer(last), integer(start + 1), -step)
            name = g.flip(name, x.axis(axis))
    return name


def _concatenate(g: Graph, shape: Shape, *arguments: Any) -> str:
    *parts, axis, _ = arguments
    require(len({x.lod_level for x in parts}) == 1, "it mixes rows and sequences")
    return g("Concat", *(x.name for x in parts), axis=parts[0].axis(axis))


def _pad(g: Graph, shape: Shape, x: Tensor, margins: Margins, value: float) -> str:
    require(not (x.lengths and any(margins[0])), "it changes the rows of sequences")
    integer = g.dimensions.integer
    sides = [(integer(before), integer(after)) for before, after in margins]
    return g.pad(x.name, x.dtype, [(0, 0)] * x.lod_level + sides, value)


def _check_indices(g: Graph, shape: Shape, index: Tensor, size: int, name: str, _: None) -> str:
    # Whatever the padding of sequences has become, it must not be looked up.
    return g.in_range(g.filled(index, 0), g.dimensions.integer(size), f"the {name}")


def _take(g: Graph, shape: Shape, x: Tensor, ids: Tensor, axis: int) -> str:
    require(not ids.lengths or not (axis or x.lengths), "it works along the rows of sequences")
    return g.gather(x.name, ids.name, x.axis(axis))


def _product(
    g: Graph, shape: Shape, x: Tensor, y: Tensor, flip_x: bool, flip_y: bool, alpha: float
) -> str:
    is_rowwise = len(y.shape) == 2 and not flip_x
    require(not y.lengths and (is_rowwise or not x.lengths), "it works along the rows of sequences")
    left = g.swap(x.name, x.rank, x.rank - 2) if flip_x else x.name
    right = g.swap(y.name, y.rank, y.rank - 2) if flip_y else y.name
    product = g("MatMul", left, right)
    return product if alpha == 1 else g("Mul", product, g.constant(alpha, x.dtype))


STRUCTURED: dict[str, Callable[..., str]] = {
    "insert_axis": _insert_axis,
    "drop_axes": _drop_axes,
    "transpose": _transpose,
    "broadcast": _broadcast,
    "concatenate": _concatenate,
    "pad": _pad,
    "check_indices": _check_indices,
    "take": _take,
    "product": _product,
}
