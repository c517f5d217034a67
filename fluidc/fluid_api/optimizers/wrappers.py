"""Optimizers that are built around another."""

from collections.abc import Iterable, Sequence
from typing import Any

from fluidc.fluid_api import layers
from fluidc.fluid_api.layers.builder import check_variable
from fluidc.fluid_api.layers.integers import integer
from fluidc.fluid_api.optimizers.backward import checkpoint_names, keep_only
from fluidc.fluid_api.optimizers.clip import Pairs
from fluidc.fluid_api.optimizers.minimizer import Names, Optimizer
from fluidc.fluid_api.params.state import state_variable
from fluidc.fluid_api.programs.defaults import default_startup_program, program_guard
from fluidc.fluid_api.programs.program import Operator, Program, Role
from fluidc.fluid_api.programs.variable import Variable


def _checked(optimizer: Any, argument: str) -> Any:
    if isinstance(optimizer, type) or not hasattr(optimizer, "minimize"):
        raise TypeError(f"{argument} must be an optimizer, but is {optimizer!r}")
    return optimizer


class LookaheadOptimizer:
    """After every `k` steps of the inner optimizer, `slow += alpha * (p - slow)` and `p = slow`.

    The slow weights, `<parameter>@SLOW`, begin as the startup program leaves the parameters.

    Args:
        inner_optimizer: The optimizer that takes each step.
        alpha: How far the slow weights move, from 0 to 1.
        k: The positive number of steps between their moves.
    """

    type = "lookahead"

    def __init__(self, inner_optimizer: Optimizer, alpha: float = 0.5, k: int = 5) -> None:
        self.inner_optimizer = _checked(inner_optimizer, "inner_optimizer")
        self.alpha, self.k = float(alpha), integer(k, "k", "LookaheadOptimizer")
        if not 0 <= self.alpha <= 1 or self.k < 1:
            raise ValueError(f"alpha must be in [0, 1] and k positive, but they are {alpha}, {k}")

    def minimize(
        self, loss: Variable, startup_program: Program | None = None
    ) -> tuple[list[Operator], Pairs]:
        """The inner optimizer's `minimize`, followed by the slow step.

        Args:
            loss: A `[1]` variable.
            startup_program: The program that sets the parameters. By default the default one.

        Returns:
            What the inner optimizer's `minimize` returns.
        """
        updates, pairs = self.inner_optimizer.minimize(loss, startup_program=startup_program)
        program, trained = loss.block.program, {parameter.name for parameter, _ in pairs}
        with program_guard(program, startup_program), program.in_role(Role.OPTIMIZE):
            # Checkpoints hold a slow copy of every parameter, but only trained ones may move.
            copies = [(parameter, _slow_copy(parameter)) for parameter in program.all_parameters()]
            period = state_variable("lookahead_k", [1], "int32", self.k)
            alpha = state_variable("lookahead_alpha", [1], "float32", self.alpha)
            step = layers.increment(state_variable("lookahead_step", [1], "int32"))
            with layers.Switch() as switch, switch.case(layers.elementwise_mod(step, period) < 1):
                for fast, slow in copies:
                    if fast.name in trained:
                        layers.assign(slow + (fast - slow) * layers.cast(alpha, fast.dtype), slow)
                        layers.assign(slow, fast)
        return updates, pairs


def _slow_copy(parameter: Variable) -> Variable:
    slow = state_variable(f"{parameter.name}@SLOW", parameter.shape, parameter.dtype)
    startup = default_startup_program().global_block()
    if not startup.has_var(parameter.name):
        raise ValueError(f"Lookahead needs the startup program that sets '{parameter.name}'")
    startup.append_op("assign", {"X": parameter.name}, {"Out": slow.name})
    return slow


class WrappedOptimizer(Optimizer):
    """Hands the updates to `optimizer`. A subclass has a `backward` of its own."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = _checked(optimizer, "optimizer")

    def apply_gradients(self, params_grads: Pairs) -> list[Operator]:
        """The wrapped optimizer's `apply_gradients`."""
        return self._optimizer.apply_gradients(params_grads)

    def get_opti_var_name_list(self) -> list[str]:
        """The names of the wrapped optimizer's state."""
        return self._optimizer.get_opti_var_name_list()

    def _global_learning_rate(self, program: Program | None = None) -> Variable | None:
        return self._optimizer._global_learning_rate(program)


class RecomputeOptimizer(WrappedOptimizer):
    """Trains exactly as `optimizer` does, in less memory and up to a third more time.

    `_set_checkpoints` names the variables to keep. The gradient computes again those between them.

    Args:
        optimizer: The optimizer that does the work.
    """

    _checkpoints: Sequence[Variable | str] = ()

    def _set_checkpoints(self, checkpoints: Sequence[Variable | str]) -> None:
        if not isinstance(checkpoints, list | tuple):
            raise TypeError(f"checkpoints must be a list of variables, but is {checkpoints!r}")
        for checkpoint in checkpoints:
            if not isinstance(checkpoint, str):
                check_variable(checkpoint, "each checkpoint", "RecomputeOptimizer")
        self._checkpoints = list(checkpoints)

    def load(self, stat_dict: Any) -> None:
        """Refused, as in Fluid. Use `fluid.load`."""
        raise NotImplementedError("RecomputeOptimizer cannot load a state; use fluid.load")

    def backward(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Names | None = None,
        no_grad_set: Iterable[Variable | str] | None = None,
        callbacks: Any = None,
    ) -> Pairs:
        """The wrapped optimizer's `backward`."""
        kept = checkpoint_names(loss, self._checkpoints)
        pairs = self._optimizer.backward(
            loss, startup_program, parameter_list, no_grad_set, callbacks
        )
        keep_only(loss, kept)
        return pairs
