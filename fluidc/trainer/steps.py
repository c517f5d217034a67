"""Running a model on batches of samples: to update it, or to score it."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fluidc.errors import UnsupportedError
from fluidc.fluid_api import distributed, layers
from fluidc.fluid_api.data.feeder import Feed
from fluidc.fluid_api.data.readers import Reader
from fluidc.fluid_api.distributed.batch_flow import BatchRole, Rows, count_of
from fluidc.fluid_api.distributed.fingerprints import Fingerprint
from fluidc.fluid_api.distributed.job import ranks_agree
from fluidc.fluid_api.distributed.joined_loss import Formula, UnreadableLoss, read_loss
from fluidc.fluid_api.execution.executor import Executor
from fluidc.fluid_api.execution.scope import global_scope
from fluidc.fluid_api.io.checkpoints import Checkpoint
from fluidc.fluid_api.optimizers.minimizer import rate_variable
from fluidc.fluid_api.programs.program import Role
from fluidc.fluid_api.programs.variable import Variable
from fluidc.trainer.accumulation import Accumulation, TwoPassLoss
from fluidc.trainer.padding import PaddingFeeder
from fluidc.trainer.scores import Scorer
from fluidc.trainer.seeding import shared_generators
from fluidc.trainer.starting import Starter

Batch = list[Any] | np.ndarray[Any, Any]
# From a whole batch to the feed of this rank's share.
OwnFeed = Callable[[Batch], dict[str, Any]]


class Steps:
    """Adds the optimizer to the default program, and starts the variables that need it."""

    def __init__(
        self,
        scores: Mapping[str, Variable],
        optimizer: Any,
        feeder: PaddingFeeder,
        weight: Variable | None,
        accumulates: bool,
        warm_start: bool | None,
    ) -> None:
        loss = scores["loss"]
        self.program = loss.block.program
        # Over all calls of `fit`: the epochs, and the time that their steps took.
        self.epochs_done, self.seconds = 0, 0.0
        self._executor, self.feeder = Executor(), feeder
        if not isinstance(optimizer, distributed.DistributedOptimizer):
            optimizer = distributed.DistributedOptimizer(optimizer)
        self.starter = Starter(self.program, warm_start)

        inputs = [variable.name for variable in self.program.list_vars() if variable.is_data]
        fed: dict[str, BatchRole] = dict.fromkeys([*inputs, *feeder.all_names], Rows(0))
        formula = _formula_of(loss, fed, weight, accumulates or distributed.world_size() > 1)
        self.scorer = Scorer(
            self.program.clone(for_test=True),
            {name: score.name for name, score in scores.items()},
            fed,
            weight.name if formula is None and weight is not None else None,
        )
        self._minimize(loss, optimizer, formula, weight, accumulates)
        self.test_program = self.program.clone(for_test=True)
        self.starter.start()

        rate = rate_variable(optimizer, self.program)
        self._rate_name = None if rate is None else rate.name
        stored = global_scope().find_tensor(rate.name) if rate is not None else None
        # The rate that the optimizer was given; 0 if a schedule computes it.
        self.given_rate = 0.0 if stored is None or stored.array is None else stored.array.item()

    def _minimize(
        self,
        loss: Variable,
        optimizer: distributed.DistributedOptimizer,
        formula: Formula | None,
        weight: Variable | None,
        accumulates: bool,
    ) -> None:
        term = None if formula is None else formula.only_term()
        self._is_sum = term is not None and term.how == "sum"
        two_pass = None
        with self.program.in_role(Role.OPTIMIZE):
            if formula is not None:
                weight = None if term is None else count_of(term, loss.block)
            # What the loss is the mean of, if it is one mean.
            self._count = weight
            if accumulates and formula is not None and weight is None:
                two_pass = TwoPassLoss(formula)
                loss, weight = two_pass.loss, layers.ones([1], "float32")
        pairs = optimizer.backward(loss, weight=weight)
        if not pairs:
            raise _nothing_to_train(loss)
        assert optimizer.joined_loss is not None
        self._loss, self._accumulation = optimizer.joined_loss, None
        if accumulates:
            assert weight is not None
            self._accumulation = Accumulation(pairs, self._loss, weight, two_pass)
            pairs = self._accumulation.fed_pairs
        optimizer.apply_gradients(pairs)

    def without_rate(self, state: Checkpoint) -> Checkpoint:
        """What restores `state`, but leaves the learning rate as it is."""
        tensors = {name: item for name, item in state.tensors.items() if name != self._rate_name}
        return state._replace(tensors=tensors)

    def update(self, batches: Sequence[Batch], own_feed: OwnFeed) -> tuple[float, float]:
        """Take one step on all these batches. Returns their loss, and its weight in an epoch's."""
        started = time.perf_counter()
        feeds = [own_feed(batch) for batch in batches]
        if self._accumulation is not None:
            loss, weight = self._accumulation.update(feeds)
        elif self._count is not None:
            results = self._executor.run(self.program, feeds[0], [self._loss, self._count])
            loss, weight = results[0].item(), distributed.all_sum(results[1].item())
        else:
            loss = self._executor.run(self.program, feeds[0], [self._loss])[0].item()
        if self._count is None:
            weight = 1 if self._is_sum else sum(map(len, batches))
        self.seconds += time.perf_counter() - started
        return loss, float(weight)

    def evaluate(self, reader: Reader) -> dict[str, float]:
        """The scores of all batches as one, in inference mode. The ranks take batches in turn."""
        with shared_generators():
            return self.scorer.scores(self._feeds_in_turn(reader))

    def _feeds_in_turn(self, reader: Reader) -> Iterator[tuple[int, Feed]]:
        count, ranks, fingerprints = 0, distributed.world_size(), []
        for batch in map(checked_batch, reader()):
            if ranks > 1:
                fingerprints.append(Fingerprint().adding(batch))
            if count % ranks == distributed.rank():
                yield count, self.feeder.feed(batch)
            count += 1
        check_ranks_agree(fingerprints)
        if not count:
            raise ValueError(
                "the reader to evaluate on gave no samples; each call of it must start a new pass"
            )


def _formula_of(
    loss: Variable, fed: Mapping[str, BatchRole], weight: Variable | None, is_divided: bool
) -> Formula | None:
    """None if the program does not show what the loss is, or shows a sum that `weight` explains."""
    try:
        formula = read_loss(loss, fed)
    except UnreadableLoss as error:
        if is_divided and weight is None:
            raise UnsupportedError(
                f"ranks and accumulate cannot compute the loss of one large batch: {error}. To "
                "train on the mean of the parts' own losses, give the Trainer a weight, which "
                "counts what the loss is the mean of"
            ) from None
        return None
    term = formula.only_term()
    return None if weight is not None and term is not None and term.how == "sum" else formula


def _nothing_to_train(loss: Variable) -> ValueError:
    problem = f"the loss '{loss.name}' depends on no trainable parameter"
    if any(op.type == "fetch" for op in loss.block.ops):
        problem += (
            ". The weights of a loaded inference model are fixed: add layers to train, or build "
            "the model again and give it these weights with fluid.io.load_params"
        )
    return ValueError(problem)


def check_ranks_agree(description_of_data: object) -> None:
    if not ranks_agree(description_of_data):
        raise ValueError(
            "the ranks read different batches, but Trainer divides the data itself. Give every "
            "rank all of it, and call fluid.seed_everything before any random split"
        )


def checked_batch(batch: Any) -> Batch:
    # A tuple is what a reader of single samples gives.
    if not isinstance(batch, list | np.ndarray):
        raise TypeError(
            f"a batch must be a list of samples, but is a {type(batch).__name__}; "
            "use fluid.io.batch(reader, batch_size), or give whole arrays in a dict, by name"
        )
    if not len(batch):
        raise ValueError("a batch must have a sample, but the reader gave an empty one")
    return batch
