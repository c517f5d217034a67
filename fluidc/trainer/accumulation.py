"""One update from several batches, which equals the update from one large batch.

If the loss is one mean, the batches' gradients are averaged by its counts. Any other loss takes two
passes. The first finds the loss's sums and means over all the batches. The second differentiates
the loss at those values, through each batch's own share in them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fluidc.fluid_api import distributed, layers
from fluidc.fluid_api.distributed.joined_loss import Formula, joined_loss
from fluidc.fluid_api.execution.executor import Executor
from fluidc.fluid_api.layers.inputs import checked_data
from fluidc.fluid_api.optimizers.clip import Pairs
from fluidc.fluid_api.programs.defaults import default_main_program
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES, VarType
from fluidc.trainer.state import assigned_variables, own_random_stream, preserved

Feed = dict[str, Any]


class _Term(NamedTuple):
    own: Variable
    # None for a sum.
    counter: Variable | None
    # What the second pass is fed: the term over all batches, and this batch's factor in it.
    total: Variable
    share: Variable


class TwoPassLoss:
    """`loss` is that of all batches. Its gradients, averaged over the batches, are theirs too."""

    def __init__(self, formula: Formula) -> None:
        self.terms: list[_Term] = []
        self.loss = joined_loss(formula, self._stand_in)

    def _stand_in(self, own: Variable, count: Variable | None) -> Variable:
        total = checked_data(f"{own.name}@TOTAL", own.shape, own.dtype)
        share = checked_data(f"{own.name}@SHARE", [1], own.dtype)
        self.terms.append(_Term(own, count, total, share))
        if NUMPY_DTYPES[own.dtype].kind != "f":
            return total
        fixed = layers.assign(own)
        fixed.stop_gradient = True
        # Zero, with the gradient of `own`. The mean of nothing is NaN, which must not spread.
        return total + share * layers.where(share > 0, own - fixed, 0)

    def fetches(self) -> list[str]:
        """What the first pass computes."""
        counts = [term.counter for term in self.terms if term.counter is not None]
        return [variable.name for variable in [*(term.own for term in self.terms), *counts]]

    def second_feeds(self, first_pass: Sequence[Feed]) -> list[Feed]:
        """From the `fetches` of each batch, what its second pass is fed."""
        feeds: list[Feed] = [{} for _ in first_pass]
        parts = len(first_pass) * distributed.world_size()
        for own, count, total, share in self.terms:
            factors = np.ones(len(first_pass))
            if count is not None:
                counts = np.array([values[count.name].item() for values in first_pass])
                factors = counts / (distributed.all_sum(counts.sum()) or 1)
            joined = np.zeros(own.shape)
            for values, factor in zip(first_pass, factors, strict=True):
                if factor:
                    joined += factor * values[own.name]
            dtype = NUMPY_DTYPES[own.dtype]
            joined = distributed.all_sum(joined).astype(dtype)
            for feed, factor in zip(feeds, factors, strict=True):
                feed |= {total.name: joined, share.name: np.array([parts * factor], dtype)}
        return feeds


class Accumulation:
    """Splits a step of the default program in two: gradients, and an update that is fed their mean.

    The optimizer must then be given `fed_pairs` in place of `pairs`.
    """

    def __init__(
        self, pairs: Pairs, loss: Variable, weight: Variable, two_pass: TwoPassLoss | None
    ) -> None:
        self._executor, self._program, self._two_pass = Executor(), default_main_program(), two_pass
        self._gradient_program = self._program.clone()
        self._before_update = set(self._program.global_block().ops)
        self._fetches = [weight.name, loss.name]
        self.fed_pairs: Pairs = []
        for parameter, gradient in pairs:
            if gradient.type == VarType.SELECTED_ROWS:
                raise ValueError(
                    f"accumulate needs dense gradients, but that of '{parameter.name}' is sparse; "
                    "leave out is_sparse"
                )
            self._fetches.append(gradient.name)
            mean = checked_data(f"{parameter.name}@MEAN_GRAD", parameter.shape, parameter.dtype)
            self.fed_pairs.append((parameter, mean))
        self._state = assigned_variables(self._gradient_program)
        carried = assigned_variables(self._program.clone(for_test=True))
        self._schedules = sorted(set(self._state) - set(carried))

    def update(self, feeds: Sequence[Feed]) -> tuple[float, float]:
        """Take one step of the optimizer. Returns the loss, and its weight over all ranks."""
        self._gradient_program.random_seed = self._program.random_seed
        if self._two_pass is not None:
            feeds = self._with_first_pass(self._two_pass, feeds)
        totals: list[Any] = [0.0] * len(self._fetches[1:])
        total_weight = 0.0
        for feed in feeds:
            own_weight, *results = self._run(feed, self._fetches)
            if weight := distributed.all_sum(own_weight.item()):
                totals = [t + weight * part for t, part in zip(totals, results, strict=True)]
                total_weight += weight
        if not total_weight:
            raise ValueError("the batches of a step have a weight of 0, so they have no mean loss")
        loss, *means = (total / total_weight for total in totals)
        update = [op for op in self._program.global_block().ops if op not in self._before_update]
        feed = dict(zip((fed.name for _, fed in self.fed_pairs), means, strict=True))
        self._executor.run(self._program, feed, [*update, *self._schedules])
        return loss.item(), total_weight

    def _with_first_pass(self, two_pass: TwoPassLoss, feeds: Sequence[Feed]) -> list[Feed]:
        names = two_pass.fetches()
        # The second pass must find the same state, and draw the same dropout.
        with preserved(self._state), own_random_stream():
            first_pass = [dict(zip(names, self._run(feed, names), strict=True)) for feed in feeds]
        more = two_pass.second_feeds(first_pass)
        return [feed | added for feed, added in zip(feeds, more, strict=True)]

    def _run(self, feed: Feed, names: list[str]) -> list[Any]:
        # Schedules count updates, so only the update may advance them.
        with preserved(self._schedules):
            return self._executor.run(self._gradient_program, feed, names)
