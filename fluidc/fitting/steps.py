"""Running a model on batches of samples: to update it, or to score it."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fluidc import distributed
from fluidc.data.feeder import DataFeeder
from fluidc.graph.dtypes import VarType
from fluidc.graph.variable import Variable
from fluidc.layers.inputs import checked_data
from fluidc.runtime.executor import Executor

Batch = list[Any] | np.ndarray[Any, Any]


class Steps:
    """Adds the optimizer to the loss's program, which must be the default one."""

    def __init__(
        self,
        loss: Variable,
        optimizer: Any,
        feed_list: Sequence[Variable | str],
        weight: Variable | None,
        accumulates: bool,
    ) -> None:
        self.program = loss.block.program
        self._executor, self._feeder = Executor(), DataFeeder(feed_list, None)
        self._weights = [] if weight is None else [weight.astype(loss.dtype)]
        if not isinstance(optimizer, distributed.DistributedOptimizer):
            optimizer = distributed.DistributedOptimizer(optimizer)
        pairs = optimizer.backward(loss, weight=next(iter(self._weights), None))
        if not pairs:
            raise ValueError(f"the loss '{loss.name}' depends on no trainable parameter")
        self._loss, self._accumulates = optimizer.joined_loss, accumulates
        if accumulates:
            pairs = self._with_fed_gradients(pairs)
        optimizer.apply_gradients(pairs)
        self.test_program = self.program.clone(for_test=True)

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
            # Pruning leaves out a schedule's counter, which counts updates.
            results = self._executor.run(
                self._gradient_program,
                self._own_feed(batch),
                [*names, *self._weights],
                use_prune=True,
            )
            weight = distributed.all_sum(results.pop().item()) if self._weights else len(batch)
            if weight:
                totals = [t + weight * part for t, part in zip(totals, results, strict=True)]
                total_weight += weight
        if not total_weight:
            raise ValueError("the batches of a step have a weight of 0, so they have no mean loss")
        loss, *means = (total / total_weight for total in totals)
        update = [op for op in self.program.global_block().ops if op not in self._before_update]
        self._executor.run(self.program, dict(zip(self._fed_names, means, strict=True)), update)
        return loss.item()

    def _own_feed(self, batch: Batch) -> Any:
        return self._feeder.feed(_checked(batch)[distributed.rank() :: distributed.world_size()])

    def means(self, batches: Iterable[Batch], scores: Mapping[str, Variable]) -> dict[str, float]:
        """The weighted mean of each score in inference mode. The ranks take batches in turn."""
        fetches = [*scores.values(), *self._weights]
        totals, total_weight = np.zeros(len(scores)), 0.0
        for batch in itertools.islice(batches, distributed.rank(), None, distributed.world_size()):
            feed = self._feeder.feed(_checked(batch))
            values = [v.item() for v in self._executor.run(self.test_program, feed, fetches)]
            if weight := values.pop() if self._weights else len(batch):
                totals += weight * np.array(values)
                total_weight += weight
        totals, total_weight = distributed.all_sum(totals), distributed.all_sum(total_weight)
        if not total_weight:
            raise ValueError("the reader to evaluate on gave no samples, or only a weight of 0")
        return dict(zip(scores, (totals / total_weight).tolist(), strict=True))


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
