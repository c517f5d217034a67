"""An optimizer whose steps are those of one process on all ranks' batches together."""

from collections.abc import Iterable
from typing import Any

from fluidc.errors import UnsupportedError
from fluidc.fluid_api.distributed.joined_loss import (
    UnreadableLoss,
    join_ranks,
    joined_loss,
    read_loss,
)
from fluidc.fluid_api.execution.attached import RANK
from fluidc.fluid_api.layers.builder import Layer, check_variable
from fluidc.fluid_api.optimizers.clip import Pairs
from fluidc.fluid_api.optimizers.minimizer import Names, Optimizer
from fluidc.fluid_api.programs.defaults import (
    default_main_program,
    default_startup_program,
    program_guard,
)
from fluidc.fluid_api.programs.program import Operator, Program, Role, name_of
from fluidc.fluid_api.programs.variable import Parameter, Variable
from fluidc.graph_compiler.dtypes import VarType
from fluidc.runtime.mpi.ranks import world


class DistributedOptimizer:
    """Wraps `optimizer`, and on one rank adds nothing to it.

    After `minimize`, `joined_loss` is a variable that holds the loss over all ranks.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be an Optimizer, but is a {type(optimizer).__name__}")
        self._optimizer = optimizer
        self._is_alone = world().size == 1
        self.joined_loss: Variable | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("_optimizer"), name)

    def minimize(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Names | None = None,
        no_grad_set: Iterable[Variable | str] | None = None,
        weight: Variable | None = None,
    ) -> tuple[list[Operator], Pairs]:
        """As the optimizer's own. The way to join the ranks' losses is read from the program.

        With the `[1]` variable `weight`, the joined loss is instead their weighted mean.
        """
        pairs = self.backward(loss, startup_program, parameter_list, no_grad_set, weight=weight)
        return self.apply_optimize(loss, startup_program, pairs), pairs

    def backward(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Names | None = None,
        no_grad_set: Iterable[Variable | str] | None = None,
        callbacks: None = None,
        weight: Variable | None = None,
    ) -> Pairs:
        """The parameters, with the gradients of the joined loss."""
        program = check_variable(loss, "loss", "minimize").block.program
        stopped = set(map(name_of, no_grad_set or ()))
        if weight is not None:
            check_variable(weight, "weight", "minimize")
        if self._is_alone:
            self.joined_loss = loss
            return self._optimizer.backward(loss, None, parameter_list, stopped, callbacks)
        with program_guard(program), program.in_role(Role.OPTIMIZE):
            joined = _read_and_joined(loss, stopped) if weight is None else join_ranks(loss, weight)
            self.joined_loss = joined
            pairs = self._optimizer.backward(joined, None, parameter_list, stopped, callbacks)
            if gradients := [gradient for _, gradient in pairs]:
                sparse = [i for i, g in enumerate(gradients) if g.type == VarType.SELECTED_ROWS]
                Layer("reduce_gradients").op(
                    "reduce_gradients",
                    {"X": gradients, "Weight": weight},
                    {"sparse": sparse},
                    {"Out": gradients},
                )
        RANK.set(program, world().rank)
        return pairs

    def apply_optimize(
        self, loss: Variable, startup_program: Program | None, params_grads: Pairs
    ) -> list[Operator]:
        """`apply_gradients` in the loss's program."""
        with program_guard(loss.block.program, startup_program):
            return self.apply_gradients(params_grads)

    def apply_gradients(self, params_grads: Pairs) -> list[Operator]:
        """Clip, regularize and update with what `backward` gave, or with results of that."""
        if self.joined_loss is None:
            raise ValueError("the gradients must come from this DistributedOptimizer's backward")
        updates = self._optimizer.apply_gradients(params_grads)
        if updates and not self._is_alone:
            _agree_before_each_step([update.input("Param")[0] for update in updates])
        return updates


def _read_and_joined(loss: Variable, stopped: set[str]) -> Variable:
    try:
        formula = read_loss(loss)
    except UnreadableLoss as error:
        raise UnsupportedError(
            f"the ranks cannot compute the loss of their whole batch: {error}. To train on the "
            "mean of their own losses, pass minimize(loss, weight=w), where w counts what this "
            "rank's loss is the mean of"
        ) from None
    return joined_loss(formula, join_ranks, stopped)


def _agree_before_each_step(trained: list[str]) -> None:
    program, startup = default_main_program(), default_startup_program().global_block()
    other = [
        name
        for name, variable in program.global_block().vars.items()
        if variable.persistable
        and name not in trained
        and (isinstance(variable, Parameter) or startup.has_var(name))
    ]
    with program.in_role(Role.OPTIMIZE):
        program.global_block().insert_op(
            0,
            "agree_on_state",
            {"Trained": trained, "Other": other},
            {"TrainedOut": trained, "OtherOut": other},
        )
