"""Which operations of a step the loop compiler takes. It is asked about each one in turn."""

from __future__ import annotations

import math
from collections.abc import Sequence, Set

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES
from fluidc.graph_compiler.ir.builder import Built
from fluidc.graph_compiler.ir.graph import Value
from fluidc.graph_compiler.ir.row_form import RowForm, obstacle
from fluidc.graph_compiler.ops.algebra.row_ops import gathered
from fluidc.graph_compiler.ops.algebra.terms import Region, Term
from fluidc.runtime.dimensions import Dimensions
from fluidc.torch.graphs.moves import Draw, Result, is_number
from fluidc.torch.graphs.nodes import DTYPES, Input, Lowering, Node, Shape, on_fluidc


def batch_axis(shape: Shape, batch: int) -> int | None:
    """Only axes of size 1 can come before it."""
    for axis, size in enumerate(shape):
        if size == batch:
            return axis
        if size != 1:
            break
    return None


def unfit_nodes(
    nodes: Sequence[Node], varying: Set[Node], stateful: Set[Node], batch: int, dtype: object
) -> dict[Node, str]:
    """Those that cannot be computed in a loop, with the reasons."""
    trial, unfit = _Trial(batch, np.dtype(DTYPES[dtype])), {}
    for node in filter(varying.__contains__, nodes):
        try:
            if node.is_a((Draw, Result)) or node.dtype is None:
                raise NoCompiledForm(f"{node.primitive.label} is not supported in a step")
            if node not in stateful and any(map(_holds_integers, (node, *node.operands))):
                # In a loop they would be floats, which round large ones.
                raise NoCompiledForm("it computes in integers")
            if not node.is_a(Input):
                trial.add(node, varying)
                continue
        except NoCompiledForm as reason:
            unfit[node] = str(reason)
        trial.declare(node)
    return unfit


def _holds_integers(node: Node) -> bool:
    return not node.is_real and DTYPES[node.dtype] != "bool"


class _Trial:
    def __init__(self, batch: int, dtype: np.dtype[np.generic]) -> None:
        self._batch, self._build = batch, Lowering()
        self._build.is_in_loop = True
        self._form = RowForm(Region(dtype, Dimensions(), (batch,), is_loop=True))
        self._values: dict[Node, Built] = {}
        self._with_rows: set[Value] = set()

    def _input(self, node: Node) -> Built:
        value = self._build.input(repr(node), node.shape or (1,), DTYPES[node.dtype])
        self._values[node] = value
        return value

    def declare(self, node: Node) -> None:
        """As an input of the loop, if it can be one."""
        self._values.pop(node, None)
        axis = batch_axis(node.shape, self._batch)
        if axis is None or node.dtype not in DTYPES:
            return
        value, region = self._input(node), self._form.region
        dtype = NUMPY_DTYPES[value.dtype]
        if self._form.can_hold(node.shape, dtype):
            row = gathered(("input", node.number), math.prod(node.shape[axis + 1 :]))
            shape = (*node.shape[:axis], *region.batch, *node.shape[axis + 1 :])
            self._form.define(value, Term(row, shape, region, dtype))
        self._with_rows.add(value)

    def add(self, node: Node, varying: Set[Node]) -> None:
        for operand in node.operands:
            if operand in self._values or is_number(operand):
                continue
            if operand in varying:
                raise NoCompiledForm(f"{node.primitive.label} takes a tensor without a batch axis")
            self._input(operand)
        first = len(self._build.graph.nodes)
        on_fluidc(self._build, self._values, [node])
        for added in self._build.graph.nodes[first:]:
            if self._with_rows.isdisjoint(added.reads):
                continue
            if reason := obstacle([added]):
                raise NoCompiledForm(f"{node.primitive.label} is not supported in a step: {reason}")
            for value in added.reads:
                if value not in self._with_rows:
                    self._form.capture(
                        value, id(value), value.static_shape, NUMPY_DTYPES[value.dtype]
                    )
            self._form.add(added)
            self._with_rows.update(added.writes)
