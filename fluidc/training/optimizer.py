"""The optimizers. `Optimizer` describes the arguments that they share, and p, g and r."""

from collections.abc import Callable
from typing import Any

from fluidc.graph.variable import Variable
from fluidc.training.arguments import with_shared_arguments
from fluidc.training.averaging import ExponentialMovingAverage, ModelAverage
from fluidc.training.minimizer import Accumulator, Optimizer
from fluidc.training.weight_decay import DecoupledWeightDecay
from fluidc.training.wrappers import LookaheadOptimizer, RecomputeOptimizer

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
    """`p -= r * g`."""

    type = "sgd"


class MomentumOptimizer(Optimizer):
    """`v = momentum * v + g`, then `p -= r * v`, or with Nesterov `r * (g + momentum * v)`."""

    type = "momentum"

    @with_shared_arguments(after={"use_nesterov": "parameter_list"})
    def __init__(self, momentum: float, use_nesterov: bool = False, **shared: Any) -> None:
        super().__init__(**shared)
        self._accumulators = [Accumulator("velocity", "Velocity")]
        self._settings = {**_floats(mu=momentum), "use_nesterov": bool(use_nesterov)}


class LarsMomentumOptimizer(Optimizer):
    """Momentum with weight decay w, at the rate `r * lars_coeff * |p| / (|g| + w * |p|)`."""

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
    """`s += g * g`, then `p -= r * g / (sqrt(s) + epsilon)`."""

    type = "adagrad"

    @with_shared_arguments(after={"initial_accumulator_value": "name"})
    def __init__(
        self, epsilon: float = 1e-6, initial_accumulator_value: float = 0.0, **shared: Any
    ) -> None:
        super().__init__(**shared)
        self._accumulators = [Accumulator("moment", "Moment", initial_accumulator_value)]
        self._settings = _floats(epsilon=epsilon)


class DecayedAdagradOptimizer(Optimizer):
    """Adagrad with `s = decay * s + (1 - decay) * g * g`."""

    type = "decayed_adagrad"

    @with_shared_arguments()
    def __init__(self, decay: float = 0.95, epsilon: float = 1e-6, **shared: Any) -> None:
        super().__init__(**shared)
        self._accumulators = [Accumulator("moment", "Moment")]
        self._settings = _floats(decay=decay, epsilon=epsilon)


class AdamOptimizer(Optimizer):
    """`p -= r * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + epsilon)`.

    m and v are moving averages of g and of its square. With `lazy_mode`, a sparse gradient
    changes only the rows that it has.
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
    """Adam, with `p -= weight_decay * p` before each step. The rate r does not scale that.

    It takes Adam's arguments, and by name `weight_decay` and `apply_decay_param_fun`, which picks
    the parameters to decay by their names.
    """


class AdamaxOptimizer(Optimizer):
    """`u = max(|g|, beta2 * u + epsilon)`, then `p -= r / (1 - beta1**t) * m / u`."""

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
    """`p -= sqrt((u + epsilon) / (s + epsilon)) * g`; as in Fluid, the rate plays no part.

    s and u are moving averages of the squares of g and of the steps.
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
    """`v = momentum * v + r * g / sqrt(s + epsilon)`, then `p -= v`.

    s is a moving average of g's square, or if `centered` of its variance.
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
    """`d = m / (sqrt(v) + epsilon) + lamb_weight_decay * p`, then `p -= r * |p| / |d| * d`."""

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
    """Follow the regularized leader (FTRL-Proximal), with the penalties `l1` and `l2`."""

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
