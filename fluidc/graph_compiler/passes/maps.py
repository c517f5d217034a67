"""Grouping chains of row-wise operators into maps, which run fused and on all threads."""

from __future__ import annotations

import enum
import math

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES, VarType
from fluidc.graph_compiler.ir.axes import links_of
from fluidc.graph_compiler.ir.gradient_requests import changed_before_a_gradient, gradient_sources
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ir.row_form import RowForm, obstacle
from fluidc.graph_compiler.ops.algebra.primitives import Pointwise
from fluidc.graph_compiler.ops.algebra.row_ops import underlying
from fluidc.graph_compiler.ops.algebra.terms import Region, Term
from fluidc.graph_compiler.ops.axis_rules import Kind
from fluidc.graph_compiler.ops.values import Shape
from fluidc.graph_compiler.passes.chains import (
    find_chains,
    general_graphs,
    has_only_tensors,
    replace_by_maps,
    signature,
)
from fluidc.runtime.dimensions import Dimensions

# Counters and learning rates are not worth a compilation.
_FEWEST_ELEMENTS = 9
# Reducing more to one number would make them one row, on one thread, with all of their chain.
_MOST_REDUCED = 8192


class _Fitness(enum.Enum):
    UNFIT = enum.auto()
    # One kernel, which runs as well without a map.
    IN_A_CHAIN = enum.auto()
    EVEN_ALONE = enum.auto()


def fuse_maps(root: Graph) -> None:
    """Run each chain of element-wise and along-a-row operators as one region, and its gradient too.

    The gradient computes the chain again, so only its inputs and results are stored.
    """
    asked_for = gradient_sources(root)
    unsteady = changed_before_a_gradient(root)
    known: dict[object, _Fitness] = {}
    for graph in general_graphs(root):
        fitness = {node: _fitness(node, known) for node in graph.nodes}
        members = {n for n, fit in fitness.items() if fit is not _Fitness.UNFIT}
        members -= {node for node in members if not unsteady.isdisjoint(node.reads)}
        chains = find_chains(graph, members, lambda v, n: v not in asked_for and _continues(v, n))
        replace_by_maps(
            graph, [c for c in chains if len(c) > 1 or fitness[c[0]] is _Fitness.EVEN_ALONE]
        )


def _fitness(node: Node, known: dict[object, _Fitness]) -> _Fitness:
    if node.op.rows is None or not node.op.rows.maps or obstacle([node]):
        return _Fitness.UNFIT
    values = [*node.reads, *node.writes]
    is_small = all(
        -1 not in v.static_shape and math.prod(v.static_shape) < _FEWEST_ELEMENTS for v in values
    )
    if is_small or not has_only_tensors(node) or _reduces_much_to_one(node):
        return _Fitness.UNFIT
    if (key := signature(node)) not in known:
        known[key] = _try_rule(node)
    return known[key]


def _reduces_much_to_one(node: Node) -> bool:
    is_one = all(size == 1 for size in node.writes[0].static_shape)
    return is_one and any(math.prod(value.static_shape) > _MOST_REDUCED for value in node.reads)


def _try_rule(node: Node) -> _Fitness:
    dimensions = Dimensions()
    # Each run's own sizes are checked when it is traced. Here all unknown ones are taken to agree.
    unknown = dimensions.named("size", least=2)
    shapes = {value: _lined_up_shape(value, node.reads, unknown) for value in node.reads}
    rows = _rows_of(node, shapes)
    results = None if rows is None else _results_by_row(node, shapes, dimensions, rows)
    if results is None:
        return _Fitness.UNFIT
    row_op = results[0].row.maker
    if row_op is None:
        return _Fitness.IN_A_CHAIN
    has_several_ops = any(underlying(row).maker for row in row_op.reads)
    first, *others = shapes.values()
    stretches = any(shape != first for shape in others) and isinstance(row_op.primitive, Pointwise)
    return _Fitness.EVEN_ALONE if has_several_ops or stretches else _Fitness.IN_A_CHAIN


def _lined_up_shape(value: Value, neighbours: list[Value], unknown: int) -> Shape:
    """Its declared shape, with a neighbour's size, or else `unknown`, for each that it lacks."""
    own = value.static_shape
    alike = [other.static_shape for other in neighbours if len(other.static_shape) == len(own)]
    common = [max(sizes) if max(sizes) > 1 else unknown for sizes in zip(*alike, strict=True)]
    return tuple(size if size >= 0 else common[axis] for axis, size in enumerate(own))


def _rows_of(node: Node, shapes: dict[Value, Shape]) -> int | None:
    """The size of its widest input's first axis; None unless it treats that axis row by row."""
    rank = max(map(len, shapes.values()))
    for source, target, kind in links_of(node):
        is_widest = len(shapes[source.value]) == rank
        if is_widest and source.number == target.number == 0 and kind is Kind.PLACES:
            return shapes[source.value][0]
    return None


def _results_by_row(
    node: Node, shapes: dict[Value, Shape], dimensions: Dimensions, rows: int
) -> list[Term] | None:
    real = next((value for value in (*node.reads, *node.writes) if value.is_real), None)
    if real is None or real.dtype == VarType.FP16:
        return None
    form = RowForm(Region(NUMPY_DTYPES[real.dtype], dimensions, (rows,), is_loop=False))
    for position, (value, shape) in enumerate(shapes.items()):
        form.capture(value, position, shape, NUMPY_DTYPES[value.dtype])
    try:
        form.add(node)
        return [form.term_of(value).per_row() for value in node.writes]
    except NoCompiledForm:
        return None


def _continues(value: Value, reader: Node) -> bool:
    """Whether the rows of `value` are those that `reader` works on."""
    is_widest = len(value.static_shape) == max(len(other.static_shape) for other in reader.reads)
    is_stretched = value.static_shape[0] == 1 and reader.writes[0].static_shape[0] != 1
    return is_widest and not is_stretched
