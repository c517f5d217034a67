"""What a loss or a metric is the mean of, so that several batches can count as one.

`joined_loss` reads that from the program, to join the batches of ranks. Here its `join_ranks`
operators, in a copy of the program, mark the sums and means to join over successive batches.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fluidc import distributed
from fluidc.distributed.joined_loss import joined_loss
from fluidc.errors import UnsupportedError
from fluidc.fitting.state import assigned_variables, own_random_stream, preserved
from fluidc.graph.defaults import default_main_program, program_guard
from fluidc.graph.dependencies import needed_operators
from fluidc.graph.dtypes import NUMPY_DTYPES
from fluidc.graph.program import Operator
from fluidc.graph.variable import Variable
from fluidc.layers.builder import emit
from fluidc.layers.inputs import checked_data
from fluidc.runtime.executor import Executor

_SAMPLE_COUNT = "@SAMPLE_COUNT@"


class Scorer:
    """Computes the default program's `scores` in inference mode, over any number of batches."""

    def __init__(self, scores: Mapping[str, Variable], weight: Variable | None) -> None:
        self._executor, self._program = Executor(), default_main_program().clone(for_test=True)
        self._results: dict[str, Variable] = {}
        with program_guard(self._program):
            samples = checked_data(_SAMPLE_COUNT, [1], "int64")
            fallback = samples if weight is None else _own(weight.name)
            for name, score in scores.items():
                if _behind(score, "auc"):
                    raise ValueError(
                        f"{name} comes from layers.auc, which counts all earlier batches too, "
                        "those of training included; compute it in the `score` function of fit"
                    )
                own = _own(score.name)
                joined = None if name == "loss" and weight is not None else _joined(own)
                self._results[name] = _mean_of_batches(own, fallback) if joined is None else joined
        results = [result.name for result in self._results.values()]
        needed = needed_operators(self._program.global_block(), results)
        self._joins = [op for op in needed if op.type == "join_ranks"]
        parts = (name for op in self._joins for name in op.input_arg_names)
        # Fetching its state keeps a model's own assignments from being pruned.
        self._fetches = list(dict.fromkeys([*parts, *assigned_variables(self._program)]))

    def scores(self, feeds: Iterable[tuple[dict[str, Any], int]]) -> dict[str, float]:
        """The scores over all ranks' feeds, each of which comes with its number of samples."""
        sums: list[Any] = [0.0] * len(self._joins)
        counts = [0.0] * len(self._joins)
        with preserved(assigned_variables(self._program)), own_random_stream():
            for feed, samples in feeds:
                values = self._run(feed | {_SAMPLE_COUNT: np.array([samples])}, self._fetches)
                for number, join in enumerate(self._joins):
                    weights = join.input("Weight")
                    # The mean of nothing is NaN, which must not spread.
                    if count := values[weights[0]].item() if weights else 1:
                        sums[number] += count * values[join.input("X")[0]].astype(np.float64)
                        counts[number] += count
            joined = {}
            for join, own_sum, own_count in zip(self._joins, sums, counts, strict=True):
                total, count = distributed.all_sum(own_sum), distributed.all_sum(own_count)
                if not count:
                    raise ValueError("the batches to evaluate on have a weight of 0, so no mean")
                out = self._program.global_block().var(join.output("Out")[0])
                value = total / count if join.input("Weight") else total
                joined[out.name] = value.astype(NUMPY_DTYPES[out.dtype])
            values = self._run(joined, [result.name for result in self._results.values()])
        return {name: float(values[result.name].item()) for name, result in self._results.items()}

    def _run(self, feed: dict[str, Any], names: list[str]) -> dict[str, Any]:
        tensors = self._executor.run(self._program, feed, names, return_numpy=False, use_prune=True)
        return dict(zip(names, map(np.array, tensors), strict=True))


def weight_factors(loss: Variable) -> list[Variable]:
    """Variables whose product counts what `loss` is the mean of; none if that cannot be read."""
    with program_guard(default_main_program().clone()):
        joined = _joined(_own(loss.name))
    if joined is None or not (joins := _behind(joined, "join_ranks")):
        return []
    means = [join for join in joins if join.input("Weight")]
    divisors = [
        join
        for division in _behind(joined, "elementwise_div")
        for join in _behind(joined.block.var(division.input("Y")[0]), "join_ranks")
    ]
    if divisors and (len(joins) == 2 or not means):
        # As in sum(errors * mask) / sum(mask).
        return [_own(divisors[0].input("X")[0]).sum(), *_counts(divisors[0])]
    if not means:
        raise ValueError(
            f"accumulate needs a loss that is a mean over the batch, but '{loss.name}' is a sum; "
            "use .mean()"
        )
    return _counts(means[0])


def _counts(join: Operator) -> list[Variable]:
    """The count of a mean, computed in the default program. A sum has none."""
    counters = (op for op in join.block.ops if op.type == "count_of")
    return [
        emit("count_of", {"X": _own(op.input("X")[0])}, axes=op.attr("axes"))
        for op in counters
        if op.output("Out") == join.input("Weight")
    ]


def _joined(score: Variable) -> Variable | None:
    """`score` computed from joined sums and means; None if it is not made of those."""
    try:
        joined = joined_loss(score, ())
    except UnsupportedError:
        return None
    # A mean of a fixed size, such as that of one accuracy, does not tell how large the batch is.
    averaged = (_own(op.input("X")[0]) for op in _behind(joined, "count_of"))
    return joined if all(-1 in each.shape for each in averaged) else None


def _mean_of_batches(score: Variable, weight: Variable) -> Variable:
    if accuracies := _behind(score, "accuracy"):
        weight = emit("count_of", {"X": _own(accuracies[0].input("Label")[0])}, axes=[0])
    return emit("join_ranks", {"X": score.astype("float64"), "Weight": weight})


def _behind(variable: Variable, kind: str) -> list[Operator]:
    """The operators of this type that `variable` depends on."""
    return [op for op in needed_operators(variable.block, [variable.name]) if op.type == kind]


def _own(name: str) -> Variable:
    return default_main_program().global_block().var(name)
