"""What scans, whiles and maps share on their way from a body to a graph of row operations."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES
from fluidc.graph_compiler.ir.dead_code import drop_dead_code
from fluidc.graph_compiler.ir.graph import Graph, Node
from fluidc.graph_compiler.ops.algebra.row_ops import Key, Row, RowOp, sink
from fluidc.graph_compiler.regions.branches import decide, without_branches
from fluidc.graph_compiler.regions.gates import fuse_gates
from fluidc.graph_compiler.regions.row_graph import RowGraph
from fluidc.graph_compiler.regions.sums import fold_sums
from fluidc.runtime.views import View


def forward_body(node: Node, captured: Sequence[Any] = ()) -> Graph:
    """The body without what it returns for the general path's gradient, maps and branches.

    `captured` has this run's operands, which may decide its branches.
    """
    (full,) = node.bodies
    count = node.recording.results if node.recording else len(full.results)
    nodes = without_branches(full.nodes, decide(node, captured), bool(node.recording))
    body = Graph(full.params, list(nodes), full.results[:count])
    if not any(inner.body for inner in body.nodes):
        drop_dead_code(body)
    return body


def check_tensors(operands: Sequence[Any]) -> None:
    if not all(isinstance(operand, View | np.ndarray) for operand in operands):
        raise NoCompiledForm("it reads something other than a tensor")


def real_dtype(operands: Sequence[Any], body: Graph) -> np.dtype[Any]:
    """The dtype that a region's rows hold: that of the first floats among its values."""
    check_tensors(operands)
    dtypes = [operand.dtype for operand in operands]
    dtypes += [NUMPY_DTYPES[node.writes[0].dtype] for node in body.nodes]
    dtype = next((dtype for dtype in dtypes if dtype.kind == "f"), np.dtype(np.float64))
    if dtype.char not in "fd" or any(0 in operand.shape for operand in operands):
        raise NoCompiledForm(f"it computes in {dtype}, or an input is empty")
    return dtype


def fuse(graph: RowGraph, with_gradient: Collection[Row] = (), is_loop: bool = False) -> None:
    fuse_gates(graph, with_gradient)
    fold_sums(graph, is_loop=is_loop)


def stored(row: Row, role: str, position: int) -> RowOp:
    return sink("store", row, target=Row(row.width, key=Key(role, position), is_own=True))


def numbered(role: str, items: Sequence[Any]) -> dict[Key, Any]:
    return {Key(role, index): item for index, item in enumerate(items)}
