"""The loss of the batch that all ranks hold together.

A loss is some arithmetic on sums and means over the batch. Each of those is joined across ranks,
and the arithmetic is built again on the results.
"""

from collections.abc import Collection
from typing import NamedTuple

from fluidc.errors import UnsupportedError
from fluidc.graph.program import Block, Operator
from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, current_block, emit
from fluidc.ops import OPERATORS
from fluidc.ops.reach import operators_before

_REDUCTIONS = frozenset({"mean", "reduce_mean", "reduce_sum"})
_LINEAR = _REDUCTIONS | {"assign", "cast", "reshape2", "scale", "squeeze2", "unsqueeze2"}


class _Join(NamedTuple):
    """A value is a sum over the batch, or else the mean that the operator `mean` took."""

    mean: Operator | None = None


class _Doubt(Exception):
    """A reduction may or may not be over the batch."""


# A join, an operator to repeat on joined inputs, or None for a value per sample.
_Plan = _Join | Operator | _Doubt | None


def joined_loss(loss: Variable, stopped: Collection[str]) -> Variable:
    """Append the operators that compute `loss` over all ranks' batches."""
    analysis = _Analysis(current_block(), stopped)
    plan = analysis.plans.get(loss.name, _Join())
    if plan is None or isinstance(plan, _Doubt):
        reason = plan or f"'{loss.name}' is not made of sums and means over the batch alone"
        raise UnsupportedError(
            f"cannot tell how to combine the ranks' losses: {reason}. Pass "
            "minimize(loss, weight=w), where w counts what this rank's loss is the mean of"
        )
    return analysis.joined(loss.name)


def _axes(reduction: Operator) -> list[int]:
    """The axes that it reduces; none listed means all."""
    is_partial = reduction.has_attr("dim") and not reduction.attrs.get("reduce_all")
    return list(reduction.attr("dim")) if is_partial else []


class _Analysis:
    def __init__(self, block: Block, stopped: Collection[str]) -> None:
        self.block, self.stopped = block, stopped
        # Only the variables that depend on data have a plan; the rest are alike on all ranks.
        self.plans: dict[str, _Plan] = {
            v.name: None for v in block.program.list_vars() if v.is_data
        }
        # None for a variable that is written twice, or by a loop or a branch.
        self.writers: dict[str, Operator | None] = {}
        self.twins: dict[str, Variable] = {}
        parameters = {parameter.name for parameter in block.program.all_parameters()}
        operators = (op for each in block.program.blocks for op in each.ops)
        self.is_time_major = any(op.attrs.get("layout") == "time_major" for op in operators)
        for op in operators_before(block):
            reads, writes = op.input_arg_names, op.output_arg_names
            if has_body := "sub_block" in op.attrs:
                inner_reads, inner_writes = block.program.blocks[op.attr("sub_block")].outer_names()
                reads, writes = reads + inner_reads, writes + inner_writes
            for name in writes:
                self.writers[name] = None if has_body or name in self.writers else op
            if self.plans.keys().isdisjoint(reads + writes):
                continue
            for name in set(writes) - parameters:
                try:
                    self.plans[name] = self._plan(name)
                except _Doubt as doubt:
                    self.plans[name] = doubt

    def _shape(self, name: str) -> tuple[int, ...]:
        return self.block.visible_var(name).shape

    def _plan(self, name: str) -> _Plan:
        op = self.writers.get(name)
        if op is None or -1 in self._shape(name) or OPERATORS[op.type].is_random:
            return None
        if self._is_batch_size(op):
            return _Join()
        given = [self.plans[source] for source in op.input_arg_names if source in self.plans]
        if None not in given:
            return next((plan for plan in given if isinstance(plan, _Doubt)), op)
        reduction = self._batch_reduction(op) if op.type in _REDUCTIONS else None
        if reduction is None:
            return None
        return _Join(None if reduction.type == "reduce_sum" else reduction)

    def _is_batch_size(self, op: Operator) -> bool:
        """Whether it is `shape(x)[i]`, where i is the batch axis."""
        source = self.writers.get(op.input("Input")[0]) if op.type == "slice" else None
        if source is None or source.type != "shape":
            return False
        axis = self._batch_axis(source.input("Input")[0])
        return (op.attrs.get("starts"), op.attrs.get("ends")) == ([axis], [axis + 1])

    def _batch_reduction(self, last: Operator) -> Operator | None:
        """In the chain of operators that ends with `last`, the first to reduce the batch axis."""
        found, is_linear = None, True
        op: Operator | None = last
        while op is not None and len(op.input("X")) == 1 and op.output("Out"):
            source = op.input("X")[0]
            if op.type in _REDUCTIONS and self._reduces_batch(op):
                if not is_linear:
                    raise _Doubt(f"'{op.output('Out')[0]}' is reduced over the batch too early")
                found = op
            elif op.type not in _LINEAR:
                if self._shape(source) != self._shape(op.output("Out")[0]):
                    break
                is_linear = False
            op = self.writers.get(source)
        return found

    def _reduces_batch(self, reduction: Operator) -> bool:
        source = reduction.input("X")[0]
        rank = len(self._shape(source))
        axes = {axis % rank for axis in _axes(reduction)}
        return len(axes) in (0, rank) or self._batch_axis(source) in axes

    def _batch_axis(self, name: str) -> int:
        unknown = [axis for axis, size in enumerate(self._shape(name)) if size < 0]
        if len(unknown) != 1 and self.is_time_major:
            raise _Doubt(f"the model is time-major, so any axis of '{name}' may be the batch")
        return unknown[0] if unknown else 0

    def joined(self, name: str) -> Variable:
        variable = self.block.visible_var(name)
        if name in self.plans and name not in self.twins:
            self.twins[name] = twin = self._build(variable)
            twin.stop_gradient = variable.stop_gradient or name in self.stopped
        return self.twins.get(name, variable)

    def _build(self, variable: Variable) -> Variable:
        plan = self.plans[variable.name]
        assert isinstance(plan, _Join | Operator)
        if isinstance(plan, Operator):
            inputs = {slot: list(map(self.joined, names)) for slot, names in plan.inputs.items()}
            Layer(plan.type).op(plan.type, inputs, plan.attrs)
            made = self.block.ops[-1].outputs
            slot = next(slot for slot, names in plan.outputs.items() if variable.name in names)
            return self.block.var(made[slot][plan.outputs[slot].index(variable.name)])
        count = None
        if plan.mean is not None:
            source = self.block.visible_var(plan.mean.input("X")[0])
            count = emit("count_of", {"X": source}, axes=_axes(plan.mean))
        return emit("join_ranks", {"X": variable, "Weight": count})
