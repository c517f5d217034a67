"""Grouping chains of row-wise operators into maps, which run fused and on all threads."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator

from fluidc.errors import NoCompiledForm
from fluidc.graph.dtypes import NUMPY_DTYPES, VarType
from fluidc.ir.graph import Graph, Node, Value, changed_before_a_gradient, gradient_requests
from fluidc.ir.row_form import RowForm, obstacle, plausible_shape
from fluidc.ops.algebra.dimensions import Dimensions
from fluidc.ops.algebra.primitives import Pointwise
from fluidc.ops.algebra.steps import underlying
from fluidc.ops.algebra.terms import Region

# A longer chain's rows would not stay in the cache.
_MOST_NODES = 64
# Counters and learning rates are not worth a compilation.
_FEWEST_ELEMENTS = 9


class _Fitness(enum.Enum):
    UNFIT = enum.auto()
    # One kernel, which runs as well without a map.
    IN_A_CHAIN = enum.auto()
    EVEN_ALONE = enum.auto()


def fuse_maps(root: Graph) -> None:
    """Run each chain of element-wise and along-a-row operators as one region, and its gradient too.

    The gradient computes the chain again, so only its inputs and results are stored.
    """
    # The gradient of such a value must count all its readers, so none may be in its own map.
    asked_for = {value for node in gradient_requests(root) for value in node.inputs["Sources"]}
    unsteady = changed_before_a_gradient(root)
    known: dict[object, _Fitness] = {}
    for graph in _uncompiled_graphs(root):
        fitness = {node: _fitness(node, known) for node in graph.nodes}
        members = {n for n, fit in fitness.items() if fit is not _Fitness.UNFIT}
        members -= {node for node in members if not unsteady.isdisjoint(node.reads)}
        chains = _chains(graph, members, asked_for)
        _replace(graph, [c for c in chains if c[1:] or fitness[c[0]] is _Fitness.EVEN_ALONE])


def _uncompiled_graphs(graph: Graph) -> Iterator[Graph]:
    for node in graph.nodes:
        if node.body and (not node.is_compiled or obstacle(node.body.nodes)):
            yield from _uncompiled_graphs(node.body)
    yield graph


def _fitness(node: Node, known: dict[object, _Fitness]) -> _Fitness:
    if node.op.rows is None or not node.op.rows.maps or obstacle([node]):
        return _Fitness.UNFIT
    values = [*node.reads, *node.writes]
    if len(values) > _MOST_NODES:
        return _Fitness.UNFIT
    if any(value.type != VarType.LOD_TENSOR or not value.shape for value in values):
        return _Fitness.UNFIT
    if all(-1 not in v.shape and math.prod(v.shape) < _FEWEST_ELEMENTS for v in values):
        return _Fitness.UNFIT
    key = node.type, repr(node.attrs), tuple(node.inputs), *((v.shape, v.dtype) for v in values)
    if key not in known:
        known[key] = _try_rule(node)
    return known[key]


def _try_rule(node: Node) -> _Fitness:
    """Whether the operator treats the rows of its first axis separately, at its declared shapes."""
    real = next((value for value in (*node.reads, *node.writes) if value.is_real), None)
    if real is None or real.dtype == VarType.FP16:
        return _Fitness.UNFIT
    shapes = {value: plausible_shape(value, node.reads) for value in node.reads}
    rows = max(shapes.values(), key=lambda shape: (len(shape), shape[0]))[0]
    form = RowForm(Region(NUMPY_DTYPES[real.dtype], Dimensions(), (rows,), is_loop=False))
    for position, (value, shape) in enumerate(shapes.items()):
        form.capture(value, position, shape, NUMPY_DTYPES[value.dtype])
    try:
        form.add(node)
        step = form.term_of(node.writes[0]).per_row().row.maker
    except NoCompiledForm:
        return _Fitness.UNFIT
    if step is None:
        return _Fitness.IN_A_CHAIN
    has_several_steps = any(underlying(row).maker for row in step.reads)
    stretches = len(set(shapes.values())) > 1 and isinstance(step.primitive, Pointwise)
    return _Fitness.EVEN_ALONE if has_several_steps or stretches else _Fitness.IN_A_CHAIN


def _continues(value: Value, reader: Node) -> bool:
    """Whether the rows of `value` are those that `reader` works on."""
    is_widest = len(value.shape) == max(len(other.shape) for other in reader.reads)
    is_stretched = value.shape[0] == 1 and reader.writes[0].shape[0] != 1
    return is_widest and not is_stretched


def _chains(graph: Graph, members: set[Node], asked_for: set[Value]) -> list[list[Node]]:
    """Groups that can each run where their last node is.

    A chain stays open until another node reads one of its values, or changes something in place.
    """
    chains: list[list[Node]] = []
    open_chains: dict[Value, list[Node]] = {}

    def close(chain: list[Node]) -> None:
        for member in chain:
            open_chains.pop(member.writes[0], None)

    for node in graph.nodes:
        if node.overwritten:
            open_chains.clear()
        for value in node.reads:
            may_join = node in members and value not in asked_for and _continues(value, node)
            if value in open_chains and not may_join:
                close(open_chains[value])
        if node not in members:
            continue
        chain: list[Node] = []
        chains.append(chain)
        for value in node.reads:
            earlier = open_chains.get(value, [])
            close(earlier)
            if len(chain) + len(earlier) < _MOST_NODES:
                chain += earlier
                earlier.clear()
        chain.append(node)
        open_chains.update((member.writes[0], chain) for member in chain)
    return [chain for chain in chains if chain]


def _replace(graph: Graph, chains: list[list[Node]]) -> None:
    uses = graph.use_counts()
    regions = {}
    for chain in chains:
        body = Graph(nodes=chain)
        inner_uses = body.use_counts()
        outputs = [
            node.writes[0] for node in chain if uses[node.writes[0]] > inner_uses[node.writes[0]]
        ]
        inside = {value: value.renamed(value.name) for value in outputs}
        body.results = outputs
        body.replace_values(inside)
        for node in chain:
            node.outputs = {s: [inside.get(v, v) for v in vs] for s, vs in node.outputs.items()}
        region = chain[-1].derived("map", {}, {"Out": outputs})
        region.label = " + ".join(dict.fromkeys(node.label for node in chain))
        region.body, region.is_compiled = body, True
        region.update_captures()
        regions[chain[-1]] = region
    absorbed = {node for chain in chains for node in chain[:-1]}
    graph.nodes = [regions.get(node, node) for node in graph.nodes if node not in absorbed]
