"""The loss of a batch that is computed in parts, as by the ranks of a job.

A loss is some arithmetic on sums and means over the batch: its terms. Each term is joined across
the parts, and the arithmetic is built again on the results.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from fluidc.errors import UnsupportedError
from fluidc.fluid_api.distributed.batch_axes import Reduced, is_time_major, reshapes
from fluidc.fluid_api.distributed.batch_flow import (
    Alike,
    BatchFlow,
    BatchRole,
    Dependent,
    Rows,
    Whole,
    count_of,
)
from fluidc.fluid_api.layers.builder import Layer, current_block, emit
from fluidc.fluid_api.programs.program import Operator
from fluidc.fluid_api.programs.reach import operators_before
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.math.elementwise import (
    elementwise_add,
    elementwise_div,
    elementwise_mul,
    elementwise_sub,
)
from fluidc.graph_compiler.ops.math.reductions import mean, reduce_mean, reduce_sum
from fluidc.graph_compiler.ops.math.scaling import assign, scale, sum_all

# From a part's term, and its count if it is a mean, to the term of the whole batch.
Join = Callable[[Variable, Variable | None], Variable]

_ADDITIONS = (elementwise_add, elementwise_sub, sum_all)
_LINEAR_IN_X = (assign, scale, mean, reduce_mean, reduce_sum, elementwise_div)


class UnreadableLoss(UnsupportedError):
    """The program does not show how the losses of the parts make that of the whole batch."""


class Formula(NamedTuple):
    """A loss as arithmetic on its terms, which are reductions over the batch."""

    loss: Variable
    terms: dict[str, Reduced]
    arithmetic: list[Dependent]

    def only_term(self) -> Reduced | None:
        """The term, if the loss is `a * term + b` where a and b do not depend on the batch."""
        if len(self.terms) != 1 or not all(map(_is_linear, self.arithmetic)):
            return None
        return next(iter(self.terms.values()))


def read_loss(loss: Variable, fed: Mapping[str, BatchRole] | None = None) -> Formula:
    """`fed` has the roles of the inputs. By default their shapes decide."""
    ops = operators_before(current_block())
    if fed is not None:
        return _formula(loss, ops, fed)
    inputs = [variable for variable in loss.block.program.list_vars() if variable.is_data]
    try:
        return _formula(loss, ops, _batch_first(inputs))
    except UnreadableLoss:
        if not ops or not is_time_major(ops[0]):
            raise
    return _formula(loss, ops, _batch_first(inputs) | _time_first(inputs))


def _batch_first(inputs: list[Variable]) -> dict[str, BatchRole]:
    if not any(-1 in variable.shape for variable in inputs):
        return {variable.name: Rows(0) for variable in inputs}
    return {v.name: Rows(v.shape.index(-1)) if -1 in v.shape else Alike() for v in inputs}


def _time_first(inputs: list[Variable]) -> dict[str, BatchRole]:
    """For the inputs whose shapes leave it open which of their first two axes is the batch."""
    are_fixed = not any(-1 in variable.shape for variable in inputs)
    return {
        variable.name: Rows(1)
        for variable in inputs
        if variable.shape[:2] == (-1, -1) or (are_fixed and len(variable.shape) > 2)
    }


def _formula(loss: Variable, ops: list[Operator], fed: Mapping[str, BatchRole]) -> Formula:
    flow = BatchFlow(ops, fed)
    arithmetic = flow.whole_dependents([loss.name])
    times_written = Counter(name for dependent in flow.dependents for name in dependent.writes)
    terms: dict[str, Reduced] = {}

    def take(name: str, role: BatchRole, problem: str) -> None:
        if isinstance(role, Reduced) and -1 not in current_block().visible_var(name).shape:
            terms[name] = role
        elif not isinstance(role, Whole | None):
            raise UnreadableLoss(problem)
        if times_written[name] > 1:
            raise UnreadableLoss(f"'{name}' is written more than once")

    for dependent in arithmetic:
        op = dependent.op
        place = f"{op.type}, at {op.origin}," if op.origin else op.type
        if "sub_block" in op.attrs or OPERATORS[op.type].is_random:
            raise UnreadableLoss(f"{place} needs the whole batch")
        for name, role in dependent.reads.items():
            take(name, role, f"{place} needs '{name}' for the whole batch")
    take(loss.name, flow.roles.get(loss.name), f"'{loss.name}' is no sum or mean over the batch")
    return Formula(loss, terms, arithmetic)


def _is_linear(dependent: Dependent) -> bool:
    op = dependent.op
    if op.definition in _ADDITIONS:
        return True
    slots = [slot for slot, names in op.inputs.items() for name in names if name in dependent.reads]
    if op.definition is elementwise_mul:
        return len(slots) == 1
    return (reshapes(op) or op.definition in _LINEAR_IN_X) and slots == ["X"]


def join_ranks(term: Variable, count: Variable | None) -> Variable:
    return emit("join_ranks", {"X": term, "Weight": count})


def joined_loss(formula: Formula, join: Join, stopped: Collection[str] = ()) -> Variable:
    """Append the operators that compute the loss of the whole batch."""
    block, twins = current_block(), {}

    def note(name: str, twin: Variable) -> None:
        twin.stop_gradient = block.visible_var(name).stop_gradient or name in stopped
        twins[name] = twin

    for name, term in formula.terms.items():
        if term.how not in ("sum", "mean"):
            raise UnsupportedError(
                f"the loss has a {term.how} over the batch, '{name}', so it cannot be trained in "
                "parts; use one rank without accumulate, or a loss of sums and means"
            )
        note(name, join(block.visible_var(name), count_of(term, block)))
    for dependent in formula.arithmetic:
        op = dependent.op
        inputs = {
            slot: [twins[name] if name in twins else block.visible_var(name) for name in names]
            for slot, names in op.inputs.items()
        }
        Layer(op.type).op(op.type, inputs, op.attrs)
        made = block.ops[-1].outputs
        for slot in OPERATORS[op.type].outputs:
            for name, twin in zip(op.output(slot.name), made[slot.name], strict=True):
                note(name, block.var(twin))
    return twins.get(formula.loss.name, formula.loss)
