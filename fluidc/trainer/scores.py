"""The scores that one large batch would get, computed from any number of small ones.

The program is cut in two. Each batch runs up to the cuts: to its sums, means and extremes, or to
the rows that an operator such as `auc` needs all at once. The rest runs once, on the joined values.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fluidc.fluid_api.distributed.batch_axes import Reduced
from fluidc.fluid_api.distributed.batch_flow import (
    BatchFlow,
    BatchRole,
    Dependent,
    Rows,
    ShapeOfRows,
    Whole,
)
from fluidc.fluid_api.execution.executor import Executor
from fluidc.fluid_api.execution.tensor import LoDTensor
from fluidc.fluid_api.programs.dependencies import needed_operators, with_nested
from fluidc.fluid_api.programs.program import Block, Operator, Program
from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.values import Array, Item, describe, offsets_of
from fluidc.runtime.mpi.ranks import world
from fluidc.trainer.state import assigned_variables, own_random_stream, preserved

_UFUNCS = {"sum": np.add, "product": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


class _Cut(NamedTuple):
    """A variable that each batch gives, and that the rest of the program is fed."""

    name: str
    role: BatchRole
    # The variable that holds its value at the cut, whatever is written to it later.
    copy: str
    # For a mean, variables that add up to its count.
    counts: tuple[str, ...] = ()


class Scorer:
    """Computes the `scores` of a program that is in inference mode.

    With `loss_weight`, the score `loss` is instead the mean of the batches' own, by that weight.
    """

    def __init__(
        self,
        program: Program,
        scores: Mapping[str, str],
        fed: Mapping[str, BatchRole],
        loss_weight: str | None,
    ) -> None:
        self._executor, self._scores = Executor(), dict(scores)
        self._each_batch, self._once = program.clone(), program.clone()
        self._cuts: list[_Cut] = []
        self._weighted_loss = None
        if loss_weight is not None:
            loss = self._scores.pop("loss")
            self._weighted_loss = _Cut(loss, Reduced("mean"), loss, (loss_weight,))
        self._divide(fed)
        self._all_cuts = [*self._cuts, *filter(None, [self._weighted_loss])]
        self._state = assigned_variables(program)
        cut_names = [name for cut in self._all_cuts for name in (cut.copy, *cut.counts)]
        self._cut_names = list(dict.fromkeys(cut_names))
        needed = needed_operators(program.global_block(), scores.values())
        self.is_random = any(_draws_numbers(inner) for op in needed for inner in with_nested(op))

    def _divide(self, fed: Mapping[str, BatchRole]) -> None:
        block, last_block = self._each_batch.global_block(), self._once.global_block()
        names = list(self._scores.values())
        flow = BatchFlow(needed_operators(block, names), fed)
        whole = {dependent.op: dependent for dependent in flow.whole_dependents(names)}
        in_batches = {dependent.op for dependent in flow.dependents if dependent.op not in whole}
        originals, copies = block.ops, last_block.ops
        block.ops, last_block.ops = [], []
        if all(_can_join_inputs(dependent) for dependent in whole.values()):
            cuts_before = {op: dependent.reads for op, dependent in whole.items()}
            last_cuts = {name: flow.roles.get(name) for name in names}
        else:
            # Only the inputs can be joined, so all runs as one large batch.
            used = {name for dependent in flow.dependents for name in dependent.reads}
            self._cut({name: role for name, role in fed.items() if name in used}, set())
            cuts_before, last_cuts, in_batches = {}, {}, set()
        joined: set[str] = set()
        for original, copy in zip(originals, copies, strict=True):
            self._cut(cuts_before.get(original, {}), joined)
            joined.difference_update(original.output_arg_names)
            block.ops.append(original)
            if original not in in_batches:
                _clear_histograms(copy)
                last_block.ops.append(copy)
        self._cut(last_cuts, joined)
        last_block.ops = needed_operators(last_block, names)
        self._each_batch.mark_changed()
        self._once.mark_changed()

    def _cut(self, roles: Mapping[str, BatchRole], joined: set[str]) -> None:
        """Append to both programs what hands these variables over, unless they are `joined`."""
        block, last_block = self._each_batch.global_block(), self._once.global_block()
        for name, role in roles.items():
            if isinstance(role, Whole | None) or name in joined:
                continue
            joined.add(name)
            source, copy = block.var(name), f"{name}@CUT_{len(self._cuts)}"
            for each in (block, last_block):
                each.create_var(
                    copy, shape=source.shape, dtype=source.dtype, lod_level=source.lod_level
                )
            block.append_op("assign", {"X": name}, {"Out": copy})
            last_block.append_op("assign", {"X": copy}, {"Out": name})
            counts = _counts(role, block, f"{copy}@COUNT") if isinstance(role, Reduced) else ()
            self._cuts.append(_Cut(name, role, copy, counts))

    def scores(self, feeds: Iterable[tuple[int, Mapping[str, Any]]]) -> dict[str, float]:
        """The scores over all ranks' feeds, each of which comes with the number of its batch."""
        with own_random_stream():
            with preserved(self._state):
                own = {number: self._values_at_cuts(feed) for number, feed in feeds}
            numbered = {
                n: part for rank in world().gather("scores", own) for n, part in rank.items()
            }
            parts = [numbered[number] for number in sorted(numbered)]
            scores = {}
            if self._weighted_loss is not None:
                scores["loss"] = float(_joined(self._weighted_loss, parts).array.item())
            feed = {cut.copy: LoDTensor.wrapping(*_joined(cut, parts)) for cut in self._cuts}
            with preserved(self._state):
                results = self._run(self._once, feed, list(self._scores.values()))
        for name, variable in self._scores.items():
            if (array := results[variable].array).size != 1:
                raise ValueError(
                    f"{name} is {describe(array)} for all batches together, and not one number; "
                    "reduce it with .mean()"
                )
            scores[name] = float(array.item())
        return scores

    def _values_at_cuts(self, feed: Mapping[str, Any]) -> dict[str, Item]:
        # Fetching its state keeps a model's own assignments from being pruned.
        values = self._run(self._each_batch, feed, [*self._cut_names, *self._state])
        return {name: values[name] for name in self._cut_names}

    def _run(self, program: Program, feed: Mapping[str, Any], names: list[str]) -> dict[str, Item]:
        names = list(dict.fromkeys(names))
        tensors = self._executor.run(program, feed, names, return_numpy=False, use_prune=True)
        return {name: Item(t.array, t.offsets) for name, t in zip(names, tensors, strict=True)}


def _draws_numbers(op: Operator) -> bool:
    if op.type not in OPERATORS or "sub_block" in op.attrs:
        return False
    return OPERATORS[op.type].is_random and not op.attrs.get("is_test")


def _can_join_inputs(dependent: Dependent) -> bool:
    for name, role in dependent.reads.items():
        if isinstance(role, Reduced | Whole):
            continue
        rows = role.of if isinstance(role, ShapeOfRows) else role
        is_padded = isinstance(rows, Rows) and rows.is_padded
        is_tensor = dependent.op.block.var(name).type == VarType.LOD_TENSOR
        if is_padded or not is_tensor or "sub_block" in dependent.op.attrs:
            return False
    return True


def _clear_histograms(op: Operator) -> None:
    """Those of `auc` also count all that it saw in training."""
    if op.type == "auc":
        for name in op.input("StatPos") + op.input("StatNeg"):
            op.block.append_op("fill_zeros_like", {"X": name}, {"Out": name})


def _counts(reduction: Reduced, block: Block, name: str) -> tuple[str, ...]:
    if reduction.axes is None:
        return reduction.counted
    block.create_var(name, shape=[1], dtype="int64")
    block.append_op(
        "count_of", {"X": reduction.counted}, {"Out": name}, {"axes": list(reduction.axes)}
    )
    return (name,)


def _joined(cut: _Cut, parts: Sequence[Mapping[str, Item]]) -> Item:
    items = [part[cut.copy] for part in parts]
    arrays, role = [item.array for item in items], cut.role
    if isinstance(role, Rows):
        _check_alike(cut, arrays, [np.delete(array.shape, role.axis) for array in arrays])
        lengths = zip(*([np.diff(level) for level in item.lod] for item in items), strict=True)
        lod = tuple(offsets_of(np.concatenate(level)) for level in lengths)
        return Item(np.concatenate(arrays, role.axis), lod)
    if isinstance(role, ShapeOfRows):
        _check_alike(cut, arrays, [np.delete(sizes, role.of.axis) for sizes in arrays])
        sizes = arrays[0].copy()
        sizes[role.of.axis] = sum(array[role.of.axis] for array in arrays)
        return Item(sizes, ())
    if not isinstance(role, Reduced):
        _check_alike(cut, arrays, arrays)
        return items[0]
    _check_alike(cut, arrays, [array.shape for array in arrays])
    stacked = np.stack(arrays)
    if stacked.dtype.kind == "f":
        stacked = stacked.astype(np.float64)
    if role.how == "mean":
        counts = np.array([sum(part[name].array.item() for name in cut.counts) for part in parts])
        result = _weighted_mean(stacked, counts)
    else:
        result = _UFUNCS[role.how].reduce(stacked)
    return Item(result.astype(arrays[0].dtype), ())


def _weighted_mean(means: Array, counts: Array) -> Array:
    if not (counts >= 0).all():
        raise ValueError(f"a batch's weight must not be negative, but one is {counts.min()}")
    if not counts.any():
        return means[0]
    # The mean of nothing is NaN, which must not spread.
    return np.average(means[counts > 0], 0, counts[counts > 0])


def _check_alike(cut: _Cut, arrays: Sequence[Array], traits: Sequence[Any]) -> None:
    for array, trait in zip(arrays, traits, strict=True):
        if not np.array_equal(trait, traits[0]):
            shown = [
                each.tolist() if each.size < 5 else describe(each) for each in (arrays[0], array)
            ]
            raise ValueError(
                f"a score needs '{cut.name}' for all batches as one, but it is {shown[0]} in one "
                f"batch and {shown[1]} in another. Pad all batches to one length; or for the "
                "loss give the Trainer a weight, and compute a metric in fit's `score` function"
            )
