"""From a body's operators to rows, for one set of shapes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fluidc.graph.dtypes import NUMPY_DTYPES
from fluidc.ir.graph import Node, Value
from fluidc.ops.math.elementwise import aligned_shapes
from fluidc.ops.math.products import matmul_shape
from fluidc.ops.tensor.shaping import reshaped, split_sizes, squeezed, unsqueezed
from fluidc.ops.values import Shape
from fluidc.rows import rows
from fluidc.rows.activations import ACTIVATIONS
from fluidc.rows.rows import Axes, Grid, Row, Unsupported, Use, Weight, compute, flat

# Stands for the batch size in shapes, so that the result holds for every batch size. Being a
# large prime, it survives Fluid's shape arithmetic only where it stays an axis of its own.
BATCH = 2**31 - 1


class Term(NamedTuple):
    """A value. Unless all sequences share it, BATCH is its first size that is not 1."""

    row: Row
    shape: Shape


class Outer(NamedTuple):
    """A captured tensor. If its first size equals the batch size, it is given as BATCH."""

    position: int
    shape: Shape
    dtype: Any


class Lowering:
    """Holds the row of each value met so far."""

    def __init__(self, dtype: Any, batch: int | None) -> None:
        self.dtype, self._batch = dtype, batch
        self.values: dict[Value, Term | Outer] = {}
        self.stored: dict[tuple[int, bool], Row] = {}
        # Dropout's streams, and the fixed seed of each.
        self.streams: dict[int, int] = {}
        self.depends_on_batch = False

    @property
    def batch(self) -> int:
        """The real batch size. To look at it ties the result to it."""
        self.depends_on_batch = True
        if self._batch is None:
            raise Unsupported("it fixes the batch size, which shrinks from step to step")
        return self._batch

    def add(self, node: Node) -> None:
        try:
            results = RULES[node.type](self, node)
        except (ValueError, IndexError, Unsupported) as error:
            raise Unsupported(f"{describe_node(node)}: {error}") from None
        results = [results] if isinstance(results, Term) else results
        self.values.update(zip(node.writes, results, strict=False))

    def get(self, value: Value) -> Term | Outer:
        if value not in self.values:
            raise Unsupported(f"'{value.name}' is not a {self.dtype} tensor")
        return self.values[value]

    def _stored(self, outer: Outer, shape: Shape) -> Term:
        if outer.dtype != self.dtype:
            raise Unsupported(f"it reads a {outer.dtype} tensor in a {self.dtype} loop")
        own = shape[:1] == (BATCH,)
        row = Row(math.prod(shape[own:]), key=("captured", outer.position), per_sequence=own)
        return Term(self.stored.setdefault((outer.position, own), row), shape)

    def as_is(self, value: Value) -> Term:
        """A captured tensor counts as one row per sequence if it could be."""
        found = self.get(value)
        return found if isinstance(found, Term) else self._stored(found, found.shape)

    def shared(self, value: Value) -> Term:
        found = self.get(value)
        if isinstance(found, Term):
            raise Unsupported(f"'{value.name}' must be the same for all sequences and steps")
        return self._stored(found, tuple(self.batch if s == BATCH else s for s in found.shape))

    def per_row(self, value: Value) -> Term:
        term = self.as_is(value)
        if term.shape[0] == BATCH:
            return term
        if term.shape[0] != 1 or BATCH in term.shape or self.batch != 1:
            raise Unsupported(f"'{value.name}' does not have one row for each sequence")
        return Term(term.row, (BATCH, *term.shape[1:]))

    def input(self, node: Node, slot: str = "X") -> Term:
        return self.per_row(node.input(slot))


def describe_node(node: Node) -> str:
    return node.type + (f" at {node.origin}" if node.origin else "")


def _rows_kept(shape: Shape) -> Shape:
    if shape[0] != BATCH or math.prod(shape[1:]) >= BATCH:
        raise Unsupported("it mixes the rows of the batch")
    if 0 in shape:
        raise Unsupported("its result is empty")
    return shape


def _batch_axis(shape: Shape) -> int:
    """Axes of size 1 may precede the batch's: Fluid programs move it aside to broadcast a mask."""
    axis = next((axis for axis, size in enumerate(shape) if size != 1), 0)
    _rows_kept(shape[axis:])
    return axis


def _inner_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank or axis % rank == 0:
        raise Unsupported("it works along the batch axis")
    return axis % rank


def _around(shape: Shape, axis: int) -> tuple[int, int]:
    """The sizes of a row before and after `axis`."""
    return math.prod(shape[1:axis]), math.prod(shape[axis + 1 :])


def _broadcast_grid(shape: Shape, operands: Sequence[Shape]) -> tuple[Grid, list[Axes]]:
    """Merge neighbouring axes of a row that each operand has alike."""
    axes = [(size, [s[i] == size for s in operands]) for i, size in enumerate(shape) if size > 1]
    groups = [
        (math.prod(size for size, _ in run), present)
        for present, run in itertools.groupby(axes, lambda axis: axis[1])
    ]
    if len(groups) > 3:
        raise Unsupported("it broadcasts along too many separate axes")
    sizes, present = zip(*[(1, [True] * len(operands))] * (3 - len(groups)), *groups, strict=True)
    return sizes, list(zip(*present, strict=True))


def _broadcast(kernel: str, *terms: Term) -> Term:
    """`kernel` of terms that have one rank."""
    shape = tuple(map(max, *(term.shape for term in terms)))
    for term in terms:
        if any(size not in (1, full) for size, full in zip(term.shape, shape, strict=True)):
            raise Unsupported("its operands do not line up with the batch")
    start = _batch_axis(shape) + 1
    grid, axes = _broadcast_grid(shape[start:], [term.shape[start:] for term in terms])
    uses = (Use(term.row, own) for term, own in zip(terms, axes, strict=True))
    return Term(compute(kernel, grid, *uses), shape)


def _elementwise(lowering: Lowering, node: Node) -> Term:
    def combined(*terms: Term) -> Term:
        shapes = aligned_shapes(terms[0].shape, terms[1].shape, node.attrs["axis"])
        aligned = (Term(term.row, tuple(shape)) for term, shape in zip(terms, shapes, strict=True))
        return _broadcast(node.type.removeprefix("elementwise_"), *aligned)

    values = node.input("X"), node.input("Y")
    try:
        return combined(*map(lowering.as_is, values))
    except (ValueError, Unsupported):
        # A captured size may equal the batch size by chance.
        is_outer = [isinstance(lowering.get(value), Outer) for value in values]
        pairs = zip(values, is_outer, strict=True)
        return combined(*(lowering.shared(v) if outer else lowering.as_is(v) for v, outer in pairs))


def _activation(lowering: Lowering, node: Node) -> Term:
    x = lowering.input(node)
    return Term(ACTIVATIONS[node.type](x.row, node.attrs), x.shape)


def _sum(lowering: Lowering, node: Node) -> Term:
    terms = list(map(lowering.per_row, node.inputs["X"]))
    if len({term.shape for term in terms}) > 1:
        raise Unsupported("its inputs differ in shape")
    return Term(rows.summed([term.row for term in terms]), terms[0].shape)


def _cast(lowering: Lowering, node: Node) -> Term:
    if NUMPY_DTYPES[node.attrs["out_dtype"]] != lowering.dtype:
        raise Unsupported(f"its result is not {lowering.dtype}")
    return lowering.input(node)


def _times_weight(
    lowering: Lowering, x: Term, row_axes: int, value: Value, transposed: bool = False
) -> Term:
    matrix = lowering.shared(value)
    assert matrix.row.key is not None
    folds, depth = math.prod(x.shape[1:row_axes]), math.prod(x.shape[row_axes:])
    if (
        len(matrix.shape) != 2
        or matrix.shape[transposed] != depth
        or not 0 < row_axes < len(x.shape)
    ):
        raise Unsupported("the factors' shapes do not fit")
    cols = matrix.shape[not transposed]
    shape = _rows_kept((*x.shape[:row_axes], cols))
    if cols == 1:
        terms = compute("mul", (1, folds, depth), x.row, Use(matrix.row, (True, False, True)))
        return Term(rows.reduced("sum", terms, folds, depth, 1), shape)
    # A product with concat([x, h]) is a sum of products, of which x's needs no state.
    parts, products, start = _concatenated(x.row) if folds == 1 else [x.row], [], 0
    for part in parts:
        block = (start, start := start + part.width // folds)
        edges = (0, cols, *block) if transposed else (*block, 0, cols)
        products.append(rows.product(part, Weight(matrix.row.key[1], *edges, transposed), folds))
    return Term(rows.summed(products), shape)


def _concatenated(row: Row) -> list[Row]:
    if row.maker is None or row.maker.kind != "concat" or row.maker.grid[1] != 1:
        return [row]
    return [piece for part in row.maker.rows for piece in _concatenated(part)]


def _mul(lowering: Lowering, node: Node) -> Term:
    if node.attrs["y_num_col_dims"] != 1:
        raise Unsupported("its weight is not a matrix")
    x = lowering.input(node)
    return _times_weight(lowering, x, node.attrs["x_num_col_dims"], node.input("Y"))


def _fc(lowering: Lowering, node: Node) -> Term:
    out = _times_weight(lowering, lowering.input(node), node.attrs["row_axes"], node.input("W"))
    bias = lowering.shared(node.input("Bias"))
    out = _broadcast("add", out, Term(bias.row, (*[1] * (len(out.shape) - 1), bias.row.width)))
    activation = node.attrs["activation"]
    return Term(rows.pointwise(activation, out.row), out.shape) if activation else out


def _matmul(lowering: Lowering, node: Node) -> Term:
    flips, alpha = (node.attrs["transpose_x"], node.attrs["transpose_y"]), node.attrs["alpha"]
    y = lowering.get(node.input("Y"))
    if isinstance(y, Outer) and len(y.shape) == 2 and not flips[0]:
        x = lowering.input(node)
        out = _times_weight(lowering, x, len(x.shape) - 1, node.input("Y"), flips[1])
        return Term(rows.scaled(out.row, alpha), out.shape)
    a, b = lowering.as_is(node.input("X")), lowering.as_is(node.input("Y"))
    if min(len(a.shape), len(b.shape)) < 3 or a.shape[1:-2] != b.shape[1:-2]:
        raise Unsupported("it multiplies across the rows of the batch, or broadcasts")
    shape = _rows_kept(matmul_shape(a.shape, b.shape, *flips))
    grid = math.prod(shape[1:-2]), shape[-2], shape[-1]
    depth = a.shape[-2 if flips[0] else -1]
    return Term(compute("matmul", grid, a.row, b.row, scalars=(depth, alpha), detail=flips), shape)


def _concat(lowering: Lowering, node: Node) -> Term:
    terms, axis = list(map(lowering.per_row, node.inputs["X"])), node.attrs["axis"]
    if node.type == "stack":
        terms = [Term(term.row, _rows_kept(unsqueezed(term.shape, [axis]))) for term in terms]
    first = terms[0].shape
    axis = _inner_axis(axis, len(first))
    if len({(term.shape[:axis], term.shape[axis + 1 :], len(term.shape)) for term in terms}) > 1:
        raise Unsupported("its inputs' shapes do not fit")
    shape = (*first[:axis], sum(term.shape[axis] for term in terms), *first[axis + 1 :])
    return Term(rows.joined([term.row for term in terms], _around(first, axis)[0]), shape)


def _part(x: Term, axis: int, start: int, stop: int) -> Term:
    before, after = _around(x.shape, axis)
    shape = _rows_kept((*x.shape[:axis], max(stop - start, 0), *x.shape[axis + 1 :]))
    return Term(rows.sliced(x.row, before, start * after, (stop - start) * after), shape)


def _split(lowering: Lowering, node: Node) -> list[Term]:
    x = lowering.input(node)
    axis = _inner_axis(node.attrs["axis"], len(x.shape))
    sizes = split_sizes(x.shape[axis], node.attrs["num"], node.attrs["sections"])
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_part(x, axis, start, stop) for start, stop in edges]


def _slice(lowering: Lowering, node: Node) -> Term:
    x, attrs = lowering.input(node, "Input"), node.attrs
    for axis, start, stop in zip(attrs["axes"], attrs["starts"], attrs["ends"], strict=True):
        axis = _inner_axis(axis, len(x.shape))
        x = _part(x, axis, *slice(start, stop).indices(x.shape[axis])[:2])
    dropped = attrs["decrease_axis"]
    return Term(x.row, _rows_kept(squeezed(x.shape, dropped)) if dropped else x.shape)


def _reshape(lowering: Lowering, node: Node) -> Term:
    x, target = lowering.input(node), list(node.attrs["shape"])
    if target[0] > 0 and target[0] == lowering.batch:
        target[0] = BATCH
    return Term(x.row, _rows_kept(tuple(reshaped(x.shape, target))))


def _squeeze(lowering: Lowering, node: Node) -> Term:
    x, axes = lowering.input(node), node.attrs["axes"]
    if node.type == "squeeze2" and not axes and lowering.batch == 1:
        raise Unsupported("it drops the batch axis")
    rule = squeezed if node.type == "squeeze2" else unsqueezed
    return Term(x.row, _rows_kept(tuple(rule(x.shape, axes))))


def _transpose(lowering: Lowering, node: Node) -> Term:
    x, order = lowering.as_is(node.input()), node.attrs["axis"]
    if sorted(order) != list(range(len(x.shape))):
        raise Unsupported("its axes are not a permutation")
    shape = tuple(x.shape[axis] for axis in order)
    moving = [axis for axis in order[_batch_axis(shape) + 1 :] if x.shape[axis] > 1]
    if moving == sorted(moving):
        return Term(x.row, shape)
    if len(moving) > 3 or moving[2:] not in ([], [max(moving)]):
        raise Unsupported("it does more than swap the first two axes of a row")
    folds, mids = x.shape[moving[0]], x.shape[moving[1]]
    return Term(compute("permute", (folds, mids, x.row.width // (folds * mids)), x.row), shape)


def _expand(lowering: Lowering, node: Node) -> Term:
    x, times = lowering.input(node), node.attrs["expand_times"]
    shape = _rows_kept(tuple(size * count for size, count in zip(x.shape, times, strict=True)))
    tiled = [n for pair in zip(times[1:], x.shape[1:], strict=True) for n in pair]
    grid, (axes,) = _broadcast_grid(tuple(tiled), [tuple(n for s in x.shape[1:] for n in (1, s))])
    return Term(compute("copy", grid, Use(x.row, axes)), shape)


def _swapped(row: Row, folds: int, mids: int, cols: int) -> Row:
    """`[folds, mids, cols]` as `[folds, cols, mids]`."""
    if mids == 1 or cols == 1:
        return row
    if folds > 1:
        raise Unsupported("it works along a middle axis")
    return compute("permute", (cols, mids, 1), row)


def _softmax(lowering: Lowering, node: Node) -> Term:
    x = lowering.input(node)
    axis = _inner_axis(node.attrs["axis"], len(x.shape))
    (before, after), size = _around(x.shape, axis), x.shape[axis]
    out = compute(node.type, (1, before * after, size), _swapped(x.row, before, size, after))
    return Term(_swapped(out, before, after, size), x.shape)


def _layer_norm(lowering: Lowering, node: Node) -> Term:
    x = lowering.input(node)
    axis = _inner_axis(node.attrs["begin_norm_axis"], len(x.shape))
    grid = (1, math.prod(x.shape[1:axis]), math.prod(x.shape[axis:]))
    outputs = (rows.ALL, (True, True, False))
    step = rows.make("normalize", grid, [x.row], (node.attrs["epsilon"],), outputs=outputs)
    out = Term(step.outputs[0].row, (BATCH, *grid[1:]))
    for slot, kernel in (("Scale", "mul"), ("Bias", "add")):
        if node.inputs.get(slot):
            row = lowering.shared(node.input(slot)).row
            if row.width != grid[2]:
                raise Unsupported(f"its {slot} has the wrong size")
            out = _broadcast(kernel, out, Term(row, (1, 1, row.width)))
    return Term(out.row, x.shape)


def _reduce(lowering: Lowering, node: Node) -> Term:
    x, kind = lowering.input(node), node.type.removeprefix("reduce_")
    dims = [0] if node.attrs["reduce_all"] else node.attrs["dim"] or [0]
    axes = sorted({_inner_axis(axis, len(x.shape)) for axis in dims}, reverse=True)
    row, shape = rows.scaled(x.row, -1 if kind == "min" else 1), list(x.shape)
    for axis in axes:
        (before, after), size = _around(tuple(shape), axis), shape[axis]
        kernel, scale = (
            "max" if kind in ("max", "min") else "sum",
            1 / size if kind == "mean" else 1,
        )
        row = rows.reduced(kernel, row, before, size, after, scale)
        shape[axis : axis + 1] = [1] * node.attrs["keep_dim"]
    return Term(rows.scaled(row, -1 if kind == "min" else 1), tuple(shape))


def _dropout(lowering: Lowering, node: Node) -> Term:
    x, rate = lowering.input(node), node.attrs["dropout_prob"]
    upscales = node.attrs["dropout_implementation"] == "upscale_in_train"
    if not 0 <= rate <= 1:
        raise Unsupported("its probability is out of range")
    if node.attrs["is_test"]:
        return Term(rows.scaled(x.row, 1 if upscales else 1 - rate), x.shape)
    lowering.streams[node.stream] = node.attrs["seed"] if node.attrs["fix_seed"] else 0
    keys = rows.gathered(("keys", node.stream), 8 // lowering.dtype.itemsize)
    scalars = rate, 1 / (1 - rate) if upscales and rate < 1 else 1
    mask = compute("dropout_mask", flat(x.row.width), Use(keys, (False,) * 3), scalars=scalars)
    return Term(rows.pointwise("mul", x.row, mask), x.shape)


def _fill(lowering: Lowering, node: Node) -> Term:
    attrs = node.attrs
    if node.type == "fill_zeros_like":
        return Term(rows.filled((x := lowering.input(node)).row.width), x.shape)
    if attrs["input_dim_idx"] or attrs["output_dim_idx"]:
        raise Unsupported("it does not take the batch size to its first axis")
    if NUMPY_DTYPES[attrs["dtype"]] != lowering.dtype or min(attrs["shape"][1:], default=1) < 1:
        raise Unsupported(f"its result is not a {lowering.dtype} tensor of known size")
    lowering.input(node, "Input")
    shape, value = (BATCH, *attrs["shape"][1:]), float(attrs["str_value"] or attrs["value"])
    return Term(rows.filled(math.prod(shape[1:]), value), shape)


RULES: dict[str, Callable[[Lowering, Node], Term | list[Term]]] = {
    **dict.fromkeys(ACTIVATIONS, _activation),
    **{"elementwise_" + n: _elementwise for n in ("add", "sub", "mul", "div", "max", "min", "pow")},
    **{"reduce_" + name: _reduce for name in ("sum", "mean", "max", "min")},
    "sum": _sum,
    "cast": _cast,
    "mul": _mul,
    "fc": _fc,
    "matmul": _matmul,
    "concat": _concat,
    "stack": _concat,
    "split": _split,
    "slice": _slice,
    "reshape2": _reshape,
    "squeeze2": _squeeze,
    "unsqueeze2": _squeeze,
    "transpose2": _transpose,
    "expand": _expand,
    "softmax": _softmax,
    "log_softmax": _softmax,
    "layer_norm": _layer_norm,
    "dropout": _dropout,
    "fill_zeros_like": _fill,
    "fill_constant_batch_size_like": _fill,
}
_KNOWN_SLOTS = {"X", "Y", "W", "Bias", "Scale", "Input"}


def obstacle(node: Node) -> str | None:
    """Why `node` cannot be compiled whatever its shapes are."""
    if node.type not in RULES:
        return f"{describe_node(node)} has no compiled form"
    if extra := [
        slot for slot, values in node.inputs.items() if values and slot not in _KNOWN_SLOTS
    ]:
        return f"{describe_node(node)} takes {extra[0]} as a tensor"
    return None
