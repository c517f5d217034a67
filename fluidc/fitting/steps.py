"""Running a model on batches of samples: to update it, or to score it."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fluidc import distributed
from fluidc.data.feeder import DataFeeder, Feed
from fluidc.data.readers import Reader
from fluidc.fitting.means import Scorer, weight_factors
from fluidc.fitting.seeding import shared_generators
from fluidc.fitting.state import assigned_variables, preserved
from fluidc.graph.defaults import default_startup_program
from fluidc.graph.dtypes import VarType
from fluidc.graph.variable import Variable
from fluidc.io.checkpoints import Checkpoint
from fluidc.layers.inputs import checked_data
from fluidc.runtime.executor import Executor
from fluidc.runtime.scope import global_scope
from fluidc.training.minimizer import rate_variable

Batch = list[Any] | np.ndarray[Any, Any]


class Steps:
    """Adds the optimizer to the default program, and runs the startup program."""

    def __init__(
        self,
        scores: Mapping[str, Variable],
        optimizer: Any,
        feed_list: Sequence[Variable | str],
        weight: Variable | None,
        accumulates: bool,
    ) -> None:
        loss = scores["loss"]
        self.program = loss.block.program
        # Over all calls of `fit`.
        self.epochs_done = 0
        self._executor, self._feeder = Executor(), DataFeeder(feed_list, None)
        if not isinstance(optimizer, distributed.DistributedOptimizer):
            optimizer = distributed.DistributedOptimizer(optimizer)
        self._scorer = Scorer(scores, weight)
        if weight is not None:
            weight = weight.astype(loss.dtype)
        if accumulates:
            self._weight_factors = weight_factors(loss) if weight is None else [weight]
        pairs = optimizer.backward(loss, weight=weight)
        if not pairs:
            raise ValueError(f"the loss '{loss.name}' depends on no trainable parameter")
        self._loss, self._accumulates = optimizer.joined_loss, accumulates
        if accumulates:
            pairs = self._with_fed_gradients(pairs)
        optimizer.apply_gradients(pairs)
        self.test_program = self.program.clone(for_test=True)
        if accumulates:
            carried = assigned_variables(self.test_program)
            self._schedules = sorted({*assigned_variables(self._gradient_program)} - {*carried})
        self._executor.run(default_startup_program())
        rate = rate_variable(optimizer, self.program)
        self._rate_name = None if rate is None else rate.name
        stored = global_scope().find_tensor(rate.name) if rate is not None else None
        # The rate that the optimizer was given; 0 if a schedule computes it.
        self.given_rate = 0.0 if stored is None or stored.array is None else stored.array.item()

    def without_rate(self, state: Checkpoint) -> Checkpoint:
        """What restores `state`, but leaves the learning rate as it is."""
        tensors = {name: item for name, item in state.tensors.items() if name != self._rate_name}
        return state._replace(tensors=tensors)

    def _with_fed_gradients(self, pairs: Any) -> Any:
        """Split a step in two: a program that gives gradients, and an update that is fed them."""
        for parameter, gradient in pairs:
            if gradient.type == VarType.SELECTED_ROWS:
                raise ValueError(
                    f"accumulate needs dense gradients, but that of '{parameter.name}' is sparse; "
                    "leave out is_sparse"
                )
        self._gradient_program = self.program.clone()
        self._before_update = set(self.program.global_block().ops)
        self._gradients = [gradient.name for _, gradient in pairs]
        fed = [(p, checked_data(f"{p.name}@MEAN_GRAD", p.shape, p.dtype)) for p, _ in pairs]
        self._fed_names = [mean.name for _, mean in fed]
        return fed

    def update(self, batches: Sequence[Batch]) -> float:
        """Take one step of the optimizer on all these batches, and return their loss."""
        if self._accumulates:
            return self._accumulated_update(batches)
        (batch,) = batches
        return self._executor.run(self.program, self._own_feed(batch), [self._loss])[0].item()

    def _accumulated_update(self, batches: Sequence[Batch]) -> float:
        self._gradient_program.random_seed = self.program.random_seed
        names = [self._loss.name, *self._gradients]
        totals: list[Any] = [0.0] * len(names)
        total_weight = 0.0
        for batch in batches:
            # Schedules count updates, so only the update may advance them.
            with preserved(self._schedules):
                results = self._executor.run(
                    self._gradient_program, self._own_feed(batch), [*names, *self._weight_factors]
                )
            results, factors = results[: len(names)], results[len(names) :]
            if weight := _weight(factors) if factors else len(batch):
                totals = [t + weight * part for t, part in zip(totals, results, strict=True)]
                total_weight += weight
        if not total_weight:
            raise ValueError("the batches of a step have a weight of 0, so they have no mean loss")
        loss, *means = (total / total_weight for total in totals)
        update = [op for op in self.program.global_block().ops if op not in self._before_update]
        feed = dict(zip(self._fed_names, means, strict=True))
        self._executor.run(self.program, feed, [*update, *self._schedules])
        return loss.item()

    def _own_feed(self, batch: Batch) -> Any:
        return self._feeder.feed(_checked(batch)[distributed.rank() :: distributed.world_size()])

    def evaluate(self, reader: Reader) -> dict[str, float]:
        """The scores of all batches as one, in inference mode. The ranks take batches in turn."""
        with shared_generators():
            return self._scorer.scores(self._feeds_in_turn(reader))

    def _feeds_in_turn(self, reader: Reader) -> Iterator[tuple[Feed, int]]:
        count = first = 0
        for count, batch in enumerate(map(_checked, reader()), 1):
            if count == 1 and distributed.world_size() > 1:
                first = self.checksum([batch])
            if (count - 1) % distributed.world_size() == distributed.rank():
                yield self._feeder.feed(batch), len(batch)
        check_ranks_agree((count, first))
        if not count:
            raise ValueError(
                "the reader to evaluate on gave no samples; each call of it must start a new pass"
            )

    def checksum(self, batches: Sequence[Batch]) -> int:
        """A number by which to recognise these batches."""
        total = 0
        for batch in batches:
            for tensor in self._feeder.feed(_checked(batch)).values():
                total = zlib.crc32(np.array(tensor).tobytes(), total)
        return total


def check_ranks_agree(description_of_data: object) -> None:
    if distributed.any_rank(description_of_data != distributed.broadcast(description_of_data)):
        raise ValueError(
            "the ranks read different batches, but Trainer divides the data itself. Give every "
            "rank all of it, and call fluid.seed_everything before any random split"
        )


def _weight(factors: Sequence[Any]) -> float:
    numbers = [factor.item() for factor in factors]
    # On a rank without samples, a mean is NaN and its count is 0.
    return distributed.all_sum(0 if 0 in numbers else math.prod(numbers))


def _checked(batch: Any) -> Batch:
    # A tuple is what a reader of single samples gives.
    if not isinstance(batch, list | np.ndarray):
        raise TypeError(
            f"a batch must be a list of samples, but is a {type(batch).__name__}; "
            "use fluid.io.batch(reader, batch_size)"
        )
    if not len(batch):
        raise ValueError("a batch must have a sample, but the reader gave an empty one")
    return batch
