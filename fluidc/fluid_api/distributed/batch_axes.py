"""What one operator does with the samples of a batch: keep them apart, or reduce over them.

`effect_on_batch` is the one question that `batch_flow` asks of an operator without a body. Its
`axes` rule says whether it keeps them apart. Otherwise it may be one of the reductions here, or
else it counts as mixing the samples, which is never wrong.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fluidc.fluid_api.programs.program import Operator
from fluidc.graph_compiler.dtypes import FLOATS
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.axis_rules import AxisLink, Kind, Operand, Use
from fluidc.graph_compiler.ops.sequence.cudnn_lstm import cudnn_lstm


class Reduced(NamedTuple):
    """A value whose results on the parts of a batch give its result on the whole."""

    # One of the values of REDUCTIONS.
    how: str
    # A mean is over these axes of the one variable in `counted`. Without axes, the variables in
    # `counted` hold its count, as their sum.
    counted: tuple[str, ...] = ()
    axes: tuple[int, ...] | None = None


# The output's batch axis, or the reduction that it is, or None if the samples are mixed.
Effect = int | Reduced | None

REDUCTIONS = {
    "mean": "mean",
    "reduce_mean": "mean",
    "reduce_sum": "sum",
    "reduce_prod": "product",
    "reduce_max": "maximum",
    "reduce_any": "maximum",
    "reduce_min": "minimum",
    "reduce_all": "minimum",
    "l1_norm": "sum",
    "squared_l2_norm": "sum",
}


def reshapes(op: Operator) -> bool:
    return OPERATORS[op.type].reshapes


def links_by_result(op: Operator) -> defaultdict[str, list[AxisLink]]:
    """What its `axes` rule says. The operands' keys are the names of the variables."""

    def operands(names: list[str]) -> list[Operand]:
        return [Operand(v.name, v.shape, v.dtype) for v in map(op.block.visible_var, names)]

    definition, found = OPERATORS[op.type], defaultdict(list)
    if definition.axes is not None:
        inputs = {slot.name: operands(op.input(slot.name)) for slot in definition.inputs}
        outputs = {slot.name: operands(op.output(slot.name)) for slot in definition.outputs}
        for link in definition.links(Use(inputs, outputs, definition.complete(op.attrs))):
            found[link.target.operand.key].append(link)
    return found


def effect_on_batch(
    op: Operator, output: str, links: Sequence[AxisLink], axes: Mapping[str, int]
) -> Effect:
    """`links` are the output's. `axes` has the batch axis of each input that holds samples."""
    result = _Output(op, OPERATORS[op.type].complete(op.attrs), output, axes)
    effect: Effect = _linked_axis(links, axes)
    if effect is None and reshapes(op):
        effect = _reshaped(result)
    elif effect is None and op.type in _WITHOUT_A_LINK:
        effect = _WITHOUT_A_LINK[op.type](result)
    if isinstance(effect, int) and result.shape:
        follows_batch = effect < len(result.shape) and result.shape[effect] == -1
        if result.source_shape[result.batch_axis] < 0 and not follows_batch:
            return None
    return effect


def reduced_axes(reduction: Operator) -> list[int]:
    """The axes of its input that one of the REDUCTIONS removes."""
    rank = len(reduction.block.visible_var(reduction.input("X")[0]).shape)
    attrs = OPERATORS[reduction.type].complete(reduction.attrs)
    if attrs.get("reduce_all") or not attrs.get("dim"):
        return list(range(rank))
    return sorted({axis % rank for axis in attrs["dim"]})


class _Output:
    """One output of an operator. `source` is the first input that holds rows of samples."""

    def __init__(
        self, op: Operator, attrs: dict[str, Any], output: str, axes: Mapping[str, int]
    ) -> None:
        self.op, self.attrs, self.axes = op, attrs, axes
        self.source, self.batch_axis = next(iter(axes.items()))
        self.source_shape, self.shape = self.shape_of(self.source), self.shape_of(output)
        self.slot = next(slot for slot, names in op.outputs.items() if output in names)

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self.op.block.visible_var(name).shape

    @property
    def has_batch_first(self) -> bool:
        return set(self.axes.values()) == {0}


def _linked_axis(links: Sequence[AxisLink], axes: Mapping[str, int]) -> int | None:
    """The axis of a result that all the batch axes become. Two would pair all the samples."""
    targets: dict[str, int | None] = dict.fromkeys(axes)
    for source, target, kind in links:
        if axes.get(source.operand.key) == source.number and kind is not Kind.WINDOWS:
            targets[source.operand.key] = target.number
    found = set(targets.values())
    return found.pop() if len(found) == 1 else None


def _reduction(result: _Output) -> Effect:
    how, axes = REDUCTIONS[result.op.type], reduced_axes(result.op)
    if result.batch_axis not in axes:
        return None
    if how != "mean":
        return Reduced(how)
    # A mean of integers is rounded.
    is_float = result.op.block.visible_var(result.source).dtype in FLOATS
    return Reduced(how, (result.source,), tuple(axes)) if is_float else None


def _reshaped(result: _Output) -> Effect:
    """Where the batch is merged with another axis, or split off again."""
    before = result.source_shape[: result.batch_axis]
    unknown = [axis for axis, size in enumerate(result.shape) if size < 0]
    if len(unknown) > result.source_shape.count(-1) and is_time_major(result.op):
        # The rows may be steps of all samples in turn, so either new axis may be the batch.
        return None
    if -1 in before:
        return unknown[min(before.count(-1), len(unknown) - 1)] if unknown else None
    for axis, size in enumerate(result.shape):
        if size < 0 or math.prod(result.shape[: axis + 1]) > math.prod(before):
            return axis
    return 0


def is_time_major(op: Operator) -> bool:
    """Whether the program of `op` has a loop whose inputs have time first."""
    operators = (other for block in op.block.program.blocks for other in block.ops)
    return any(
        other.attrs.get("layout") == "time_major" or other.definition is cudnn_lstm
        for other in operators
    )


def _divergence(result: _Output) -> Effect:
    every_axis = tuple(range(len(result.source_shape)))
    reductions = {
        "sum": Reduced("sum"),
        "mean": Reduced("mean", (result.source,), every_axis),
        "batchmean": Reduced("mean", (result.source,), (0,)) if result.batch_axis == 0 else None,
    }
    return reductions.get(result.attrs["reduction"])


def _accuracy(result: _Output) -> Effect:
    if result.slot != "Accuracy":
        return Reduced("sum")
    return Reduced("mean", (result.op.input("Label")[0],), (0,))


def _chunk_scores(result: _Output) -> Effect:
    """Each score is the correct chunks' share of some count, and so a mean over that count."""
    (guessed,), (true,) = result.op.output("NumInferChunks"), result.op.output("NumLabelChunks")
    counts = {"Precision": (guessed,), "Recall": (true,), "F1-Score": (guessed, true)}
    if not result.has_batch_first:
        return None
    return Reduced("mean", counts[result.slot]) if result.slot in counts else Reduced("sum")


_WITHOUT_A_LINK: dict[str, Callable[[_Output], Effect]] = {
    **dict.fromkeys(REDUCTIONS, _reduction),
    "kldiv_loss": _divergence,
    "accuracy": _accuracy,
    "chunk_eval": _chunk_scores,
    "edit_distance": lambda result: None if result.slot == "Out" else Reduced("sum"),
    "size": lambda result: Reduced("sum"),
}
