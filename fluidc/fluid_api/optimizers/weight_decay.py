"""Weight decay that acts on a parameter directly, and so bypasses the optimizer's state."""

import numbers
from collections.abc import Callable
from typing import Any

from fluidc.fluid_api.layers.builder import Layer
from fluidc.fluid_api.optimizers.clip import Pairs
from fluidc.fluid_api.optimizers.minimizer import Optimizer
from fluidc.fluid_api.programs.defaults import default_main_program
from fluidc.fluid_api.programs.program import Operator, Role
from fluidc.fluid_api.programs.variable import Variable

NameFilter = Callable[[str], bool]


class DecoupledWeightDecay(Optimizer):
    """`p -= weight_decay * p` before each step. As in Fluid, the learning rate does not scale it.

    `weight_decay` is a number or a `[1]` variable. `apply_decay_param_fun` filters by name.
    """

    def __init__(
        self,
        *arguments: Any,
        weight_decay: float | Variable,
        apply_decay_param_fun: NameFilter | None = None,
        **named: Any,
    ) -> None:
        if not isinstance(weight_decay, numbers.Real | Variable):
            raise TypeError(f"weight_decay must be a float or a Variable, not {weight_decay!r}")
        if apply_decay_param_fun is not None and not callable(apply_decay_param_fun):
            raise TypeError(
                f"apply_decay_param_fun must be a function of a name, not {apply_decay_param_fun!r}"
            )
        super().__init__(*arguments, **named)
        self._weight_decay, self._is_decayed = weight_decay, apply_decay_param_fun

    def apply_gradients(self, params_grads: Pairs) -> list[Operator]:
        """Decay, and then clip, regularize and update."""
        with default_main_program().in_role(Role.OPTIMIZE):
            for parameter, gradient in params_grads:
                is_trained = gradient is not None and getattr(parameter, "trainable", True)
                if is_trained and (self._is_decayed is None or self._is_decayed(parameter.name)):
                    self._decay(parameter)
        return super().apply_gradients(params_grads)

    def _decay(self, parameter: Variable) -> None:
        layer, out = Layer("weight_decay"), {"Out": parameter}
        factor = self._factor_for(layer, parameter)
        if isinstance(factor, Variable):
            lost = layer.op("elementwise_mul", {"X": parameter, "Y": factor})
        else:
            lost = layer.op("scale", {"X": parameter}, {"scale": float(factor)})
        layer.op("elementwise_sub", {"X": parameter, "Y": lost}, outputs=out)

    def _factor_for(self, layer: Layer, parameter: Variable) -> float | Variable:
        """The share of the parameter that a step takes off."""
        return self._weight_decay


def extend_with_decoupled_weight_decay(base_optimizer: type[Optimizer]) -> type[Optimizer]:
    """Make an optimizer class that does `p -= weight_decay * p` before each step.

    As in Fluid, and unlike in `AdamW`, the learning rate does not scale that.

    Args:
        base_optimizer: A subclass of `Optimizer`, not an instance.

    Returns:
        A subclass that takes `(weight_decay, apply_decay_param_fun=None)` and the base's
        arguments by name.
    """
    if not (isinstance(base_optimizer, type) and issubclass(base_optimizer, Optimizer)):
        raise TypeError(f"base_optimizer must be a class of optimizer, but is {base_optimizer!r}")

    class OptimizerWithDecoupledWeightDecay(DecoupledWeightDecay, base_optimizer):  # type: ignore[valid-type, misc]
        def __init__(
            self,
            weight_decay: float | Variable,
            apply_decay_param_fun: NameFilter | None = None,
            **named: Any,
        ) -> None:
            super().__init__(
                weight_decay=weight_decay, apply_decay_param_fun=apply_decay_param_fun, **named
            )

    return OptimizerWithDecoupledWeightDecay
