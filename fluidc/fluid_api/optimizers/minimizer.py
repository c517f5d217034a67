"""What all optimizers share: from a loss to gradients, and from gradients to update operators."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fluidc.fluid_api.layers.builder import check_variable, current_block, emit
from fluidc.fluid_api.optimizers.backward import append_backward
from fluidc.fluid_api.optimizers.clip import (
    GradientClipBase,
    Pairs,
    check_clip,
    clip_gradients,
    error_clip_callback,
)
from fluidc.fluid_api.optimizers.regularizer import WeightDecayRegularizer, regularized
from fluidc.fluid_api.params.state import state_variable
from fluidc.fluid_api.programs import late_settings, unique_name
from fluidc.fluid_api.programs.defaults import default_main_program, program_guard
from fluidc.fluid_api.programs.program import Operator, Program, Role
from fluidc.fluid_api.programs.variable import Variable

Names = Sequence[Variable | str]


class Accumulator(NamedTuple):
    """State per parameter, `<parameter>_<name>_0`. Without a slot, only checkpoints have it."""

    name: str
    slot: str | None
    start: float = 0.0
    is_scalar: bool = False


class Optimizer:
    """The base of the optimizers, which add their updates to a program.

    After `minimize`, each run of the program is a training step: there is no `step` or `zero_grad`
    to call. In the equations of the subclasses, `p` is a parameter, `g` its gradient and `r` the
    rate. The other letters are state, which has the shape of `p`, starts at 0 unless stated, and is
    part of a checkpoint.

    Args:
        learning_rate: A number or a `[1]` variable, such as a schedule. Each ParamAttr's own factor
            multiplies it.
        parameter_list: The default for that argument of `minimize`.
        regularization: An `L1Decay` or `L2Decay`, for the parameters without a regularizer of their
            own. Its term is added after clipping.
        grad_clip: A `GradientClipByValue`, `GradientClipByNorm` or `GradientClipByGlobalNorm`.
        name: Goes into the names of the state.
    """

    type = ""

    def __init__(
        self,
        learning_rate: float | Variable,
        parameter_list: Names | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(learning_rate, numbers.Real | Variable):
            raise TypeError(f"learning_rate must be a float or a Variable, not {learning_rate!r}")
        if grad_clip is not None:
            check_clip(grad_clip, "grad_clip")
        self.regularization = regularization
        self._learning_rate = learning_rate
        self._parameter_list = parameter_list
        self._grad_clip = grad_clip
        self._name = name
        self._rates: dict[Program, Variable] = {}
        self._state_names: dict[tuple[str, str], str] = {}
        # Subclasses describe their operator with these.
        self._accumulators: Sequence[Accumulator] = ()
        self._settings: dict[str, Any] = {}

    def minimize(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Names | None = None,
        no_grad_set: Iterable[Variable | str] | None = None,
    ) -> tuple[list[Operator], Pairs]:
        """Make each run of the loss's program compute gradients and take one step.

        Args:
            loss: A `[1]` variable.
            startup_program: The program that will set the optimizer's state, so run it afterwards.
                By default the default one.
            parameter_list: The parameters to train, or their names. None or an empty list means
                those given to the constructor, or else all trainable ones.
            no_grad_set: Variables, or their names, that get no gradient and pass none on.

        Returns:
            The update operators, and `(parameter, gradient)` pairs. The gradients are those of the
            loss, before clipping and regularization.

        Example:
            >>> p = layers.create_parameter([1], "float32", attr=fluid.initializer.Constant(1))
            >>> _ = fluid.optimizer.SGD(0.25).minimize(layers.square(p))
            >>> run(p).tolist()
            [0.5]
        """
        pairs = self.backward(loss, startup_program, parameter_list, no_grad_set)
        return self.apply_optimize(loss, startup_program, pairs), pairs

    def backward(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Names | None = None,
        no_grad_set: Iterable[Variable | str] | None = None,
        callbacks: Sequence[Any] | None = None,
    ) -> Pairs:
        """The first half of `minimize`: add the gradients to the program, but no updates.

        Args:
            loss, parameter_list, no_grad_set: As for `minimize`.
            startup_program: Unused, since gradients have no state.
            callbacks: Any but `clip.error_clip_callback`, which always applies, is refused.

        Returns:
            A list of `(parameter, gradient)` pairs.
        """
        check_variable(loss, "loss", "minimize")
        if loss.shape != (1,):
            raise ValueError(
                f"the loss must have shape [1], but '{loss.name}' has {list(loss.shape)}; "
                "reduce it with layers.mean"
            )
        # As in Fluid, an empty list here counts as none.
        chosen = parameter_list or self._parameter_list
        frozen = [p for p in loss.block.program.all_parameters() if not p.trainable]
        callbacks = [error_clip_callback, *(callbacks or ())]
        return append_backward(loss, chosen, [*(no_grad_set or ()), *frozen], callbacks)

    def apply_optimize(
        self, loss: Variable, startup_program: Program | None, params_grads: Pairs
    ) -> list[Operator]:
        """`apply_gradients` in the loss's program.

        Args:
            loss: A variable of the program to add the updates to.
            startup_program: The program that will set the state, or None for the default one.
            params_grads: `(parameter, gradient)` pairs.

        Returns:
            The update operators.
        """
        with program_guard(loss.block.program, startup_program):
            return self.apply_gradients(params_grads)

    def apply_gradients(self, params_grads: Pairs) -> list[Operator]:
        """The second half of `minimize`: clip, regularize and update, in the default program.

        Args:
            params_grads: `(parameter, gradient)` pairs, as from `backward`. One whose gradient is
                None, or whose parameter is not trainable, is not updated.

        Returns:
            The update operators, in the order of the parameters' names.
        """
        pairs = sorted(((p, g) for p, g in params_grads if g is not None), key=lambda x: x[0].name)
        late_settings.settle(default_main_program())
        with default_main_program().in_role(Role.OPTIMIZE):
            pairs = [
                (parameter, self._regularized(parameter, gradient))
                for parameter, gradient in clip_gradients(pairs, self._grad_clip)
                if getattr(parameter, "trainable", True)
            ]
            return [self._append_update(parameter, gradient) for parameter, gradient in pairs]

    def get_opti_var_name_list(self) -> list[str]:
        """The names of the state that this optimizer keeps for its parameters."""
        return list(self._state_names.values())

    def _global_learning_rate(self, program: Program | None = None) -> Variable | None:
        """The variable that holds the rate; for a number, there is none before `minimize`."""
        given = self._learning_rate if isinstance(self._learning_rate, Variable) else None
        return self._rates.get(program or default_main_program(), given)

    @property
    def _learning_rate_map(self) -> dict[Program, Variable]:
        """Fluid's name for each program's rate, which its BERT and ERNIE scripts set."""
        return self._rates

    def _regularized(self, parameter: Variable, gradient: Variable) -> Variable:
        return regularized(parameter, gradient, self.regularization)

    def _rate_for(self, parameter: Variable) -> Variable:
        if (program := default_main_program()) in self._rates:
            rate = self._rates[program]
        elif isinstance(self._learning_rate, Variable):
            rate = self._learning_rate
        else:
            name, value = unique_name.generate("learning_rate"), float(self._learning_rate)
            rate = self._rates[program] = state_variable(name, [1], parameter.dtype, value)
        if current_block().find_visible(rate.name) is None:
            raise ValueError(f"the learning rate '{rate.name}' belongs to another program")
        factor = getattr(parameter, "optimize_attr", {}).get("learning_rate", 1.0)
        if isinstance(factor, Variable):
            return factor
        return rate if factor == 1 else emit("scale", {"X": rate}, scale=float(factor))

    def _state_for(self, parameter: Variable, accumulator: Accumulator) -> Variable:
        key = parameter.name, accumulator.name
        if key not in self._state_names:
            parts = filter(None, (parameter.name, self._name, accumulator.name))
            self._state_names[key] = unique_name.generate("_".join(parts))
        shape = [1] if accumulator.is_scalar else parameter.shape
        return state_variable(self._state_names[key], shape, parameter.dtype, accumulator.start)

    def _settings_for(self, parameter: Variable) -> dict[str, Any]:
        return self._settings

    def _append_update(self, parameter: Variable, gradient: Variable) -> Operator:
        states = {kind.slot: self._state_for(parameter, kind) for kind in self._accumulators}
        updated = {"Param": parameter, **{slot: state for slot, state in states.items() if slot}}
        inputs = {**updated, "Grad": gradient, "LearningRate": self._rate_for(parameter)}
        attrs = {}
        for key, setting in self._settings_for(parameter).items():
            if isinstance(setting, Variable):
                inputs[f"{key.title()}Tensor"] = setting
            else:
                attrs[key] = setting
        outputs = {f"{slot}Out": variable for slot, variable in updated.items()}
        return current_block().append_op(self.type, inputs, outputs, attrs)


def rate_variable(optimizer: Any, program: Program) -> Variable | None:
    """What holds the learning rate of an optimizer, or of a wrapper of one, in `program`."""
    rate: Variable | None = optimizer._global_learning_rate(program)
    return rate
