"""How each value of a program depends on the batch, so that a batch can be computed in parts.

    errors = abs(fc(x) - y)     Rows(axis=0)       each part has its own samples' rows
    total = errors.sum()        Reduced("sum")     the parts' results add up
    root = sqrt(total)          Whole              it must be computed once, from the joined total

The parts are the shards of ranks, the batches of one update, or the batches of an evaluation.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fluidc.fluid_api.distributed.batch_axes import (
    REDUCTIONS,
    Reduced,
    effect_on_batch,
    links_by_result,
    reduced_axes,
    reshapes,
)
from fluidc.fluid_api.layers.builder import emit
from fluidc.fluid_api.programs.program import Block, Operator
from fluidc.fluid_api.programs.variable import Parameter, Variable
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.axis_rules import AxisLink
from fluidc.graph_compiler.ops.control.scan import recurrence, recurrent
from fluidc.graph_compiler.ops.control.whiles import while_block
from fluidc.graph_compiler.ops.math.reductions import mean, reduce_mean, reduce_sum
from fluidc.graph_compiler.ops.math.scaling import scale
from fluidc.graph_compiler.ops.nn.evaluation import accuracy
from fluidc.graph_compiler.ops.sequence.sequence_layout import sequence_pad
from fluidc.graph_compiler.ops.tensor.constants import arange
from fluidc.graph_compiler.ops.tensor.indexing import gather
from fluidc.graph_compiler.ops.tensor.shaping import sizes_of
from fluidc.graph_compiler.ops.tensor.slicing import plain_slice


class Rows(NamedTuple):
    """Each sample has places of its own along `axis`."""

    axis: int
    # Whether it is padded to the longest sample of the part, which other parts do not know.
    is_padded: bool = False


class ShapeOfRows(NamedTuple):
    """The sizes of a value that has rows."""

    of: Rows
    declared: tuple[int, ...]


class Alike:
    """It follows from what is fed, but not from the samples: the length of a padded batch, say."""


class Whole:
    """No part can compute it alone."""


# None stands for a value that depends on nothing that is fed.
BatchRole = Rows | Reduced | ShapeOfRows | Alike | Whole | None

# A part must give these its own sizes, so they do not tie its rows to those of other parts.
_SIZE_SLOTS = (
    "Shape",
    "ShapeTensor",
    "ShapeTensorList",
    "ExpandTimes",
    "expand_times_tensor",
    "MaxLenTensor",
)
# The axis of time in the inputs of a `recurrence`. Sequences have none.
_TIME_AXES = {"time_major": 0, "batch_major": 1}


class Dependent(NamedTuple):
    """An operator that depends on what is fed, with the roles of such inputs at that point."""

    op: Operator
    reads: Mapping[str, BatchRole]
    writes: list[str]
    is_whole: bool


class BatchFlow:
    """The roles of the variables after `ops`, given those of the variables that are fed."""

    def __init__(self, ops: Iterable[Operator], fed: Mapping[str, BatchRole]) -> None:
        self.roles: dict[str, BatchRole] = dict(fed)
        self.dependents = [dependent for op in ops if (dependent := self._follow(op)) is not None]

    def whole_dependents(self, names: Iterable[str]) -> list[Dependent]:
        """In order, what computes these variables from values that the parts can compute."""
        needed, found = set(names), []
        for dependent in reversed(self.dependents):
            if needed.isdisjoint(dependent.writes):
                continue
            # A loop or a branch may leave its outputs as they were.
            if dependent.is_whole or "sub_block" not in dependent.op.attrs:
                needed.difference_update(dependent.writes)
            if dependent.is_whole:
                needed.update(dependent.reads)
                found.append(dependent)
        return found[::-1]

    def _follow(self, op: Operator) -> Dependent | None:
        if op.marks_feed_or_fetch:
            return None
        read_names, writes = op.input_arg_names, _results(op)
        if "sub_block" in op.attrs:
            inner_reads, inner_writes = _body(op).outer_names()
            read_names = read_names + inner_reads + inner_writes
            writes = list(dict.fromkeys(writes + inner_writes))
        reads = {name: role for name in read_names if (role := self.roles.get(name)) is not None}
        if not reads:
            self.roles.update(dict.fromkeys(writes))
            return None
        if op.definition is recurrence:
            roles = self._after_recurrence(op)
        elif "sub_block" in op.attrs:
            roles = self._after_loop_or_branch(op, writes)
        else:
            links = links_by_result(op)
            roles = {name: _role_of_result(op, name, links[name], reads) for name in writes}
        is_whole = roles is None or any(isinstance(role, Whole) for role in roles.values())
        for name in writes:
            self.roles[name] = Whole() if roles is None or is_whole else roles.get(name) or Alike()
        return Dependent(op, reads, writes, is_whole)

    def _through_body(self, op: Operator, names: Sequence[str]) -> list[BatchRole] | None:
        """The roles of `names` after one run of the body; None if that mixes the samples."""
        for inner in _body(op).ops:
            self._follow(inner)
        roles = [self.roles.get(name) for name in names]
        return roles if all(isinstance(role, Rows | Alike | None) for role in roles) else None

    def _after_loop_or_branch(self, op: Operator, writes: list[str]) -> dict[str, BatchRole] | None:
        conditions = op.input("Condition") + op.input("Cond")
        before = {name: self.roles.get(name) for name in writes}
        starts_apart = all(isinstance(role, Rows | Alike | None) for role in before.values())
        if op.definition is recurrent or not starts_apart:
            return None
        # The second run sees what the first one carries over.
        for _ in range(2 if op.definition is while_block else 1):
            if self._through_body(op, writes) is None:
                return None
        if not all(isinstance(self.roles.get(name), Alike | None) for name in conditions):
            return None
        return {name: self.roles.get(name) or before[name] for name in writes}

    def _after_recurrence(self, op: Operator) -> dict[str, BatchRole] | None:
        time_axis, attrs = _TIME_AXES.get(op.attr("layout")), op.attrs
        outer = op.input("Inputs") + op.input("InitialStates") + op.input("StaticInputs")
        inner = attrs["step_inputs"] + attrs["old_states"] + attrs["static_inputs"]
        self.roles.update(zip(inner, [self.roles.get(name) for name in outer], strict=True))
        # Such a state's first row goes to the longest sequence, and not to the first.
        if any(self.roles[attrs["old_states"][i]] for i in attrs.get("presorted", ())):
            return None
        is_padded = False
        for name in attrs["step_inputs"]:
            if isinstance(role := self.roles[name], Rows) and time_axis is not None:
                if role.axis == time_axis:
                    return None
                self.roles[name] = Rows(role.axis - 1 if role.axis > time_axis else role.axis)
                is_padded = is_padded or role.is_padded
        checked = [*attrs["step_outputs"], *op.output("Overwritten"), *op.input("Lengths")]
        for _ in range(2):
            if self._through_body(op, [*checked, *attrs["new_states"]]) is None:
                return None
            states = [self.roles.get(name) for name in attrs["new_states"]]
            self.roles.update(zip(attrs["old_states"], states, strict=True))
        roles = {name: self.roles.get(name) for name in op.output("Overwritten")}
        for number, name in enumerate(op.output("FinalStates")):
            roles[name] = role = states[number]
            if isinstance(role, Rows) and is_padded and not op.input("Lengths"):
                # It has run on through the padding.
                roles[name] = role._replace(is_padded=True)
        for name, step in zip(op.output("Outputs"), attrs["step_outputs"], strict=True):
            roles[name] = role = self.roles.get(step)
            if isinstance(role, Rows) and time_axis is not None:
                roles[name] = Rows(
                    role.axis + 1 if role.axis >= time_axis else role.axis, is_padded
                )
        return roles


def count_of(reduced: Reduced, block: Block) -> Variable | None:
    """Append what computes how many terms this part's mean has. Other reductions have no count."""
    counted = [block.visible_var(name) for name in reduced.counted]
    if not counted:
        return None
    if reduced.axes is None:
        return emit("sum", {"X": counted})
    return emit("count_of", {"X": counted[0]}, axes=list(reduced.axes))


def _body(op: Operator) -> Block:
    return op.block.program.blocks[op.attr("sub_block")]


def _shape(op: Operator, name: str) -> tuple[int, ...]:
    return op.block.visible_var(name).shape


def _results(op: Operator) -> list[str]:
    """Its outputs, less the spare ones and the parameters that it keeps up to date."""
    names = [name for slot in OPERATORS[op.type].outputs for name in op.output(slot.name)]
    return [name for name in names if not isinstance(op.block.visible_var(name), Parameter)]


def _role_of_result(
    op: Operator, output: str, links: Sequence[AxisLink], reads: Mapping[str, BatchRole]
) -> BatchRole:
    ends = _ends_of_cut(op, reads)
    sizes = {*ends, *(name for slot in _SIZE_SLOTS for name in op.input(slot))}
    varying = {name: role for name, role in reads.items() if not isinstance(role, Alike)}
    operands = {name: role for name, role in varying.items() if name not in sizes}
    if not varying:
        return Alike()
    if not operands:
        # It is filled or copied to the size of the batch.
        shape = _shape(op, output)
        return Rows(shape.index(-1)) if -1 in shape and not ends else Whole()
    rows = {name: role for name, role in operands.items() if isinstance(role, Rows)}
    if len(rows) == len(operands):
        result = _from_rows(op, output, links, rows)
        if isinstance(result, Rows) and any(name in varying for name in ends):
            # It is cut to the longest sample of the part, as for teacher forcing.
            return result._replace(is_padded=True)
        return result
    (source, role), *others = operands.items()
    if isinstance(role, ShapeOfRows) and op.definition is plain_slice and len(reads) == 1:
        return _part_of_shape(op, role)
    if isinstance(role, Reduced) and not others and -1 in _shape(op, source):
        # The parts' results may differ in size, so they are joined after the remaining axes too.
        return role if _commutes(op, role) else Whole()
    return Whole()


def _ends_of_cut(op: Operator, reads: Mapping[str, BatchRole]) -> list[str]:
    """The inputs that say where `op` cuts off an axis: a slice's ends, or a range to gather."""
    if op.definition is not gather:
        return op.input("EndsTensor") + op.input("EndsTensorList")
    if not all(name in reads for name in op.input_arg_names):
        return []
    ranges = (other.output("Out") for other in op.block.ops if other.definition is arange)
    return op.input("Index") if op.input("Index") in ranges else []


def _from_rows(
    op: Operator, output: str, links: Sequence[AxisLink], rows: Mapping[str, Rows]
) -> BatchRole:
    if not all(_shape(op, name) for name in rows):
        return Whole()
    if op.definition is sizes_of:
        ((name, role),) = rows.items()
        return ShapeOfRows(role, _shape(op, name))
    effect = effect_on_batch(op, output, links, {name: role.axis for name, role in rows.items()})
    padded = [_shape(op, name) for name, role in rows.items() if role.is_padded]
    if effect is None or any(_averages_padding(op, name, role) for name, role in rows.items()):
        return Whole()
    if isinstance(effect, Reduced):
        return effect
    unknown_sizes = _shape(op, output).count(-1)
    if op.definition is sequence_pad:
        return Rows(effect, is_padded=unknown_sizes > 1)
    # The padding goes with the axis of time, unless a reshape has merged that with the batch.
    stays_padded = any(reshapes(op) or unknown_sizes >= shape.count(-1) for shape in padded)
    return Rows(effect, stays_padded)


def _averages_padding(op: Operator, name: str, rows: Rows) -> bool:
    if not rows.is_padded or REDUCTIONS.get(op.type) != "mean":
        return rows.is_padded and op.definition is accuracy
    unknown = {axis for axis, size in enumerate(_shape(op, name)) if size < 0}
    # A reshape may have merged the axis of time with the batch.
    padded_axes = (unknown - {rows.axis}) or unknown
    return not padded_axes.isdisjoint(reduced_axes(op))


def _part_of_shape(op: Operator, shape: ShapeOfRows) -> BatchRole:
    (start,), (end,) = op.attr("starts"), op.attr("ends")
    taken = range(len(shape.declared))[start:end]
    if list(taken) == [shape.of.axis]:
        return Reduced("sum")
    has_padding = shape.of.is_padded and any(shape.declared[axis] < 0 for axis in taken)
    return Whole() if shape.of.axis in taken or has_padding else Alike()


def _commutes(op: Operator, reduction: Reduced) -> bool:
    """Whether doing `op` in each part and then joining equals joining and then doing `op`."""
    if reshapes(op):
        return True
    if reduction.how in ("sum", "mean"):
        is_factor = op.definition is scale and not op.attrs.get("bias")
        return is_factor or op.definition in (mean, reduce_mean, reduce_sum)
    return REDUCTIONS.get(op.type) == reduction.how
