"""The optimizers. `Optimizer` describes the arguments that they share, and p, g and r."""

from collections.abc import Callable
from typing import Any

from fluidc.fluid_api.layers.builder import Layer
from fluidc.fluid_api.layers.promotion import as_dtype
from fluidc.fluid_api.optimizers.arguments import with_shared_arguments
from fluidc.fluid_api.optimizers.averaging import ExponentialMovingAverage, ModelAverage
from fluidc.fluid_api.optimizers.minimizer import Accumulator, Optimizer
from fluidc.fluid_api.optimizers.weight_decay import DecoupledWeightDecay, NameFilter
from fluidc.fluid_api.optimizers.wrappers import LookaheadOptimizer, RecomputeOptimizer
from fluidc.fluid_api.programs.variable import Variable

__all__ = [
    "SGD",
    "Adadelta",
    "AdadeltaOptimizer",
    "Adagrad",
    "AdagradOptimizer",
    "Adam",
    "AdamOptimizer",
    "AdamW",
    "Adamax",
    "AdamaxOptimizer",
    "DecayedAdagrad",
    "DecayedAdagradOptimizer",
    "ExponentialMovingAverage",
    "Ftrl",
    "FtrlOptimizer",
    "Lamb",
    "LambOptimizer",
    "LarsMomentum",
    "LarsMomentumOptimizer",
    "LookaheadOptimizer",
    "ModelAverage",
    "Momentum",
    "MomentumOptimizer",
    "Optimizer",
    "RMSProp",
    "RMSPropOptimizer",
    "RecomputeOptimizer",
    "SGDOptimizer",
]


def _floats(**settings: Any) -> dict[str, Any]:
    for argument, value in settings.items():
        if not hasattr(value, "__float__"):
            raise TypeError(f"{argument} must be a number, but is {value!r}")
    return {argument: float(value) for argument, value in settings.items()}


def _beta(value: float | Variable, argument: str) -> float | Variable:
    if not isinstance(value, Variable) and not 0 <= value < 1:
        raise ValueError(f"{argument} must be at least 0 and less than 1, but is {value}")
    return value if isinstance(value, Variable) else float(value)


class SGDOptimizer(Optimizer):
    """Gradient descent: `p -= r * g`, for a parameter `p` with the gradient `g`.

    Args:
        learning_rate: `r`, a number or a `[1]` variable.
        parameter_list, regularization, grad_clip, name: As for `Optimizer`.
    """

    type = "sgd"


class MomentumOptimizer(Optimizer):
    """Gradient descent with momentum.

    For a parameter `p` with the gradient `g`::

        v = momentum * v + g
        p -= r * v

    Args:
        learning_rate: `r`, a number or a `[1]` variable.
        momentum: The share of the velocity `v` that a step keeps.
        use_nesterov: Use `p -= r * (g + momentum * v)` instead.
        parameter_list, regularization, grad_clip, name: As for `Optimizer`.
    """

    type = "momentum"

    @with_shared_arguments(after={"use_nesterov": "parameter_list"})
    def __init__(self, momentum: float, use_nesterov: bool = False, **shared: Any) -> None:
        super().__init__(**shared)
        self._accumulators = [Accumulator("velocity", "Velocity")]
        self._settings = {**_floats(mu=momentum), "use_nesterov": bool(use_nesterov)}


class LarsMomentumOptimizer(Optimizer):
    """Momentum with a rate for each parameter that follows its L2 norm (LARS).

    For a parameter `p` with the gradient `g`::

        local = r * lars_coeff * norm(p) / (norm(g) + w * norm(p))
        v = momentum * v + local * (g + w * p)
        p -= v

    If either norm is 0, `local` is `r`.

    Args:
        learning_rate: `r`, a number or a `[1]` variable.
        momentum: The share of the velocity `v` that a step keeps.
        lars_coeff: Scales the local rate.
        lars_weight_decay: `w`.
        parameter_list, regularization, grad_clip, name: As for `Optimizer`.
    """

    type = "lars_momentum"

    @with_shared_arguments()
    def __init__(
        self,
        momentum: float,
        lars_coeff: float = 0.001,
        lars_weight_decay: float = 0.0005,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self._accumulators = [Accumulator("velocity", "Velocity")]
        self._settings = _floats(
            mu=momentum, lars_coeff=lars_coeff, lars_weight_decay=lars_weight_decay
        )


class AdagradOptimizer(Optimizer):
    """Steps that shrink with the sum of all squared gradients so far.

    For a parameter `p` with the gradient `g`::

        s += g * g
        p -= r * g / (sqrt(s) + epsilon)

    Args:
        learning_rate: `r`, a number or a `[1]` variable.
        epsilon: Keeps the denominator from 0.
        initial_accumulator_value: The first value of `s`.
        parameter_list, regularization, grad_clip, name: As for `Optimizer`.
    """

    type = "adagrad"

    @with_shared_arguments(after={"initial_accumulator_value": "name"})
    def __init__(
        self, epsilon: float = 1e-6, initial_accumulator_value: float = 0.0, **shared: Any
    ) -> None:
        super().__init__(**shared)
        self._accumulators = [Accumulator("moment", "Moment", initial_accumulator_value)]
        self._settings = _floats(epsilon=epsilon)


class DecayedAdagradOptimizer(Optimizer):
    """Adagrad with a moving average in place of the sum.

    For a parameter `p` with the gradient `g`::

        s = decay * s + (1 - decay) * g * g
        p -= r * g / (sqrt(s) + epsilon)

    Args:
        learning_rate: `r`, a number or a `[1]` variable.
        decay: The share of `s` that a step keeps.
        epsilon: Keeps the denominator from 0.
        parameter_list, regularization, grad_clip, name: As for `Optimizer`.
    """

    type = "decayed_adagrad"

    @with_shared_arguments()
    def __init__(self, decay: float = 0.95, epsilon: float = 1e-6, **shared: Any) -> None:
        super().__init__(**shared)
        self._accumulators = [Accumulator("moment", "Moment")]
        self._settings = _floats(decay=decay, epsilon=epsilon)


class AdamOptimizer(Optimizer):
    """Steps by the gradient's moving average, over the root of that of its square.

    For a parameter `p` with the gradient `g`, in step `t` from 1::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        p -= r * sqrt(1 - beta2 ** t) / (1 - beta1 ** t) * m / (sqrt(v) + epsilon)

    PyTorch adds `epsilon` after correcting the bias of `v`, so its first steps differ where
    gradients are tiny.

    Args:
        learning_rate: `r`, a number or a `[1]` variable.
        beta1, beta2: Numbers in `[0, 1)`, or `[1]` variables. A variable's power is a running
            product that starts at the default beta.
        epsilon: Keeps the denominator from 0.
        lazy_mode: A sparse gradient changes only the rows that it has, in `p`, `m` and `v`.
            Otherwise the other rows count as zeros.
        parameter_list, regularization, grad_clip, name: As for `Optimizer`.
    """

    type = "adam"

    @with_shared_arguments(default_rate=0.001, after={"lazy_mode": "name"})
    def __init__(
        self,
        beta1: float | Variable = 0.9,
        beta2: float | Variable = 0.999,
        epsilon: float = 1e-8,
        lazy_mode: bool = False,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        beta1, beta2 = _beta(beta1, "beta1"), _beta(beta2, "beta2")
        # As in Fluid, the powers of a beta that is a variable start at the default beta.
        first1 = 0.9 if isinstance(beta1, Variable) else beta1
        first2 = 0.999 if isinstance(beta2, Variable) else beta2
        self._accumulators = [
            Accumulator("moment1", "Moment1"),
            Accumulator("moment2", "Moment2"),
            Accumulator("beta1_pow_acc", "Beta1Pow", first1, is_scalar=True),
            Accumulator("beta2_pow_acc", "Beta2Pow", first2, is_scalar=True),
        ]
        self._settings = {
            "beta1": beta1,
            "beta2": beta2,
            **_floats(epsilon=epsilon),
            "lazy_mode": bool(lazy_mode),
        }


class AdamW(DecoupledWeightDecay, AdamOptimizer):
    """Adam, with `p -= r * weight_decay * p` before each step, as in PyTorch.

    `r` is the rate of that step, times the factor in the parameter's ParamAttr.

    Args:
        *arguments: Those of `Adam`, by position.
        weight_decay: A number or a `[1]` variable. It is required, by name.
        apply_decay_param_fun: A function of a parameter's name that says whether to decay it. By
            default all trained parameters decay.
        **named: Those of `Adam`, by name.
    """

    # Pickles from before the rate scaled the decay lack this, and go on as they did.
    _scales_with_rate = False

    def __init__(
        self,
        *arguments: Any,
        weight_decay: float | Variable,
        apply_decay_param_fun: NameFilter | None = None,
        **named: Any,
    ) -> None:
        super().__init__(
            *arguments,
            weight_decay=weight_decay,
            apply_decay_param_fun=apply_decay_param_fun,
            **named,
        )
        self._scales_with_rate = True

    def _factor_for(self, layer: Layer, parameter: Variable) -> float | Variable:
        if not self._scales_with_rate:
            return self._weight_decay
        rate = as_dtype(layer, self._rate_for(parameter), parameter.dtype)
        if isinstance(self._weight_decay, Variable):
            decay = as_dtype(layer, self._weight_decay, parameter.dtype)
            return layer.op("elementwise_mul", {"X": rate, "Y": decay})
        return layer.op("scale", {"X": rate}, {"scale": float(self._weight_decay)})


class AdamaxOptimizer(Optimizer):
    """Adam with a decaying maximum in place of the root mean square.

    For a parameter `p` with the gradient `g`, in step `t` from 1::

        m = beta1 * m + (1 - beta1) * g
        u = max(abs(g), beta2 * u + epsilon)
        p -= r / (1 - beta1 ** t) * m / u

    Args:
        learning_rate: `r`, a number or a `[1]` variable.
        beta1: The share of `m` that a step keeps, a number in `[0, 1)`.
        beta2: The share of `u` that a step keeps.
        epsilon: Keeps `u` from 0.
        parameter_list, regularization, grad_clip, name: As for `Optimizer`.
    """

    type = "adamax"

    @with_shared_arguments(default_rate=0.001)
    def __init__(
        self, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-8, **shared: Any
    ) -> None:
        super().__init__(**shared)
        self._accumulators = [
            Accumulator("moment", "Moment"),
            Accumulator("inf_norm", "InfNorm"),
            Accumulator("beta1_pow_acc", "Beta1Pow", beta1, is_scalar=True),
        ]
        self._settings = _floats(beta1=_beta(beta1, "beta1"), beta2=beta2, epsilon=epsilon)


class AdadeltaOptimizer(Optimizer):
    """Steps whose size comes from the earlier steps, and not from a rate.

    For a parameter `p` with the gradient `g`::

        s = rho * s + (1 - rho) * g * g
        u = rho * u + (1 - rho) * (u + epsilon) / (s + epsilon) * g * g
        p -= sqrt((u + epsilon) / (s + epsilon)) * g

    As in Fluid, the step uses the new `u`, where PyTorch uses the old one.

    Args:
        learning_rate: Required, but as in Fluid it plays no part.
        epsilon: Keeps both averages from 0, and so sets the size of the first steps.
        rho: The share of each average that a step keeps.
        parameter_list, regularization, grad_clip, name: As for `Optimizer`.
    """

    type = "adadelta"

    @with_shared_arguments()
    def __init__(self, epsilon: float = 1e-6, rho: float = 0.95, **shared: Any) -> None:
        super().__init__(**shared)
        self._accumulators = [
            Accumulator("_avg_squared_grad", "AvgSquaredGrad"),
            Accumulator("_avg_squared_update", "AvgSquaredUpdate"),
        ]
        self._settings = _floats(epsilon=epsilon, rho=rho)


class RMSPropOptimizer(Optimizer):
    """Steps by the gradient over its moving root mean square, with optional momentum.

    For a parameter `p` with the gradient `g`::

        s = rho * s + (1 - rho) * g * g
        v = momentum * v + r * g / sqrt(s + epsilon)
        p -= v

    Args:
        learning_rate: `r`, a number or a `[1]` variable.
        rho: The share of each average that a step keeps.
        epsilon: Added inside the root, where PyTorch adds it outside.
        momentum: The share of `v` that a step keeps.
        centered: Divide by `sqrt(s - m * m + epsilon)`, with `m = rho * m + (1 - rho) * g`.
        parameter_list, regularization, grad_clip, name: As for `Optimizer`.
    """

    type = "rmsprop"

    @with_shared_arguments()
    def __init__(
        self,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        momentum: float = 0.0,
        centered: bool = False,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self._accumulators = [
            Accumulator("momentum", "Moment"),
            Accumulator("mean_square", "MeanSquare"),
            Accumulator("mean_grad", "MeanGrad"),
        ]
        self._settings = _floats(decay=rho, epsilon=epsilon, momentum=momentum)
        self._settings["centered"] = bool(centered)


class LambOptimizer(Optimizer):
    """Adam's direction, at a length that follows each parameter's L2 norm (LAMB).

    For a parameter `p` with the gradient `g`::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        d = m / (sqrt(v) + epsilon) + lamb_weight_decay * p
        p -= r * norm(p) / norm(d) * d

    There is no correction of bias. If either norm is 0, their ratio counts as 1.

    Args:
        learning_rate: `r`, a number or a `[1]` variable.
        lamb_weight_decay: The pull towards 0.
        beta1, beta2: The shares of `m` and `v` that a step keeps.
        epsilon: Keeps the denominator from 0.
        exclude_from_weight_decay_fn: A function of a parameter, not of its name, that is true for
            those without decay.
        parameter_list, regularization, grad_clip, name: As for `Optimizer`.
    """

    type = "lamb"

    @with_shared_arguments(default_rate=0.001, after={"exclude_from_weight_decay_fn": "grad_clip"})
    def __init__(
        self,
        lamb_weight_decay: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        exclude_from_weight_decay_fn: Callable[[Variable], bool] | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self._accumulators = [
            Accumulator("moment1", "Moment1"),
            Accumulator("moment2", "Moment2"),
            Accumulator("beta1_pow_acc", None, beta1, is_scalar=True),
            Accumulator("beta2_pow_acc", None, beta2, is_scalar=True),
        ]
        self._settings = _floats(
            beta1=beta1, beta2=beta2, epsilon=epsilon, weight_decay=lamb_weight_decay
        )
        self._is_excluded = exclude_from_weight_decay_fn

    def _settings_for(self, parameter: Variable) -> dict[str, Any]:
        if self._is_excluded is not None and self._is_excluded(parameter):
            return {**self._settings, "weight_decay": 0.0}
        return self._settings


class FtrlOptimizer(Optimizer):
    """Follow the regularized leader (FTRL-Proximal), which sets weak weights to exactly 0.

    For a parameter `p` with the gradient `g`, and `k = -lr_power`::

        z += g - ((s + g * g) ** k - s ** k) / r * p
        s += g * g
        p = 0 if abs(z) <= l1 else (sign(z) * l1 - z) / (s ** k / r + 2 * l2)

    Args:
        learning_rate: `r`, a number or a `[1]` variable.
        l1, l2: The weights of the L1 and L2 penalties.
        lr_power: The power of `s` by which the rate falls.
        parameter_list, regularization, grad_clip, name: As for `Optimizer`.
    """

    type = "ftrl"

    @with_shared_arguments()
    def __init__(
        self, l1: float = 0.0, l2: float = 0.0, lr_power: float = -0.5, **shared: Any
    ) -> None:
        super().__init__(**shared)
        self._accumulators = [
            Accumulator("squared", "SquaredAccumulator"),
            Accumulator("linear", "LinearAccumulator"),
        ]
        self._settings = _floats(l1=l1, l2=l2, lr_power=lr_power)


SGD = SGDOptimizer
Momentum = MomentumOptimizer
LarsMomentum = LarsMomentumOptimizer
Adagrad = AdagradOptimizer
DecayedAdagrad = DecayedAdagradOptimizer
Adam = AdamOptimizer
Adamax = AdamaxOptimizer
Adadelta = AdadeltaOptimizer
RMSProp = RMSPropOptimizer
Lamb = LambOptimizer
Ftrl = FtrlOptimizer
