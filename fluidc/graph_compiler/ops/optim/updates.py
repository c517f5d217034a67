"""The optimizers' steps. Every slot is a list, so that one operator can step a whole model.

The equations are in `_kernels/c/updates.h`. Only SGD, Adagrad and lazy Adam skip the rows that a
sparse gradient lacks; the others take those rows for zeros.
"""

from collections.abc import Callable

from fluidc._kernels import updates
from fluidc._kernels.updates import update
from fluidc.graph_compiler.ops.optim.gradient_edits import Gradient
from fluidc.graph_compiler.ops.registry import Function, OpDef, operator
from fluidc.graph_compiler.ops.values import Array, describe

Arrays = list[Array]
States = tuple[Arrays, ...]


def _optimizer(type: str, state: str = "", also: str = "") -> Callable[[Function], OpDef]:
    """Declare an operator that overwrites Param and the slots in `state`."""
    slots = ["Param", *state.split()]
    inputs = " ".join(f"{slot}*" for slot in [*slots, "Grad", "LearningRate"])
    outputs = " ".join(f"{slot}Out*" for slot in slots)
    return operator(type, f"{inputs} {also}", outputs, in_place=" ".join(slots))


def _number(array: Array, what: str) -> float:
    if array.size != 1 or array.dtype.kind != "f":
        raise ValueError(f"{what} must be one float32 or float64, but is {describe(array)}")
    return float(array.item())


@_optimizer("sgd")
def sgd(param: Arrays, grad: list[Gradient], learning_rate: Arrays) -> Arrays:
    update("sgd", (param,), grad, learning_rate)
    return param


@_optimizer("momentum", "Velocity")
def momentum(
    param: Arrays,
    velocity: Arrays,
    grad: list[Gradient],
    learning_rate: Arrays,
    *,
    mu: float,
    use_nesterov: bool = False,
) -> States:
    update("momentum", (param, velocity), grad, learning_rate, (mu, use_nesterov), lazy=False)
    return param, velocity


@_optimizer("adagrad", "Moment")
def adagrad(
    param: Arrays, moment: Arrays, grad: list[Gradient], learning_rate: Arrays, *, epsilon: float
) -> States:
    update("adagrad", (param, moment), grad, learning_rate, (epsilon,))
    return param, moment


@_optimizer("adam", "Moment1 Moment2 Beta1Pow Beta2Pow", also="Beta1Tensor? Beta2Tensor?")
def adam(
    param: Arrays,
    moment1: Arrays,
    moment2: Arrays,
    beta1_pow: Arrays,
    beta2_pow: Arrays,
    grad: list[Gradient],
    learning_rate: Arrays,
    beta1_tensor: Array | None,
    beta2_tensor: Array | None,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    lazy_mode: bool = False,
) -> States:
    beta1 = beta1 if beta1_tensor is None else _number(beta1_tensor, "beta1")
    beta2 = beta2 if beta2_tensor is None else _number(beta2_tensor, "beta2")
    states, powers = (param, moment1, moment2), (beta1_pow, beta2_pow)
    update("adam", states, grad, learning_rate, (beta1, beta2, epsilon), lazy_mode, powers)
    return states + powers


@_optimizer("adamax", "Moment InfNorm Beta1Pow")
def adamax(
    param: Arrays,
    moment: Arrays,
    inf_norm: Arrays,
    beta1_pow: Arrays,
    grad: list[Gradient],
    learning_rate: Arrays,
    *,
    beta1: float,
    beta2: float,
    epsilon: float,
) -> States:
    states, settings = (param, moment, inf_norm), (beta1, beta2, epsilon)
    update("adamax", states, grad, learning_rate, settings, lazy=False, powers=(beta1_pow,))
    return *states, beta1_pow


@_optimizer("adadelta", "AvgSquaredGrad AvgSquaredUpdate")
def adadelta(
    param: Arrays,
    avg_squared_grad: Arrays,
    avg_squared_update: Arrays,
    grad: list[Gradient],
    learning_rate: Arrays,
    *,
    rho: float,
    epsilon: float,
) -> States:
    states = param, avg_squared_grad, avg_squared_update
    update("adadelta", states, grad, learning_rate, (rho, epsilon), lazy=False)
    return states


@_optimizer("decayed_adagrad", "Moment")
def decayed_adagrad(
    param: Arrays,
    moment: Arrays,
    grad: list[Gradient],
    learning_rate: Arrays,
    *,
    decay: float,
    epsilon: float,
) -> States:
    update("decayed_adagrad", (param, moment), grad, learning_rate, (decay, epsilon), lazy=False)
    return param, moment


@_optimizer("rmsprop", "Moment MeanSquare MeanGrad")
def rmsprop(
    param: Arrays,
    moment: Arrays,
    mean_square: Arrays,
    mean_grad: Arrays,
    grad: list[Gradient],
    learning_rate: Arrays,
    *,
    decay: float,
    epsilon: float,
    momentum: float,
    centered: bool,
) -> States:
    kernel = "centered_rmsprop" if centered else "rmsprop"
    states = param, moment, mean_square, mean_grad
    update(kernel, states, grad, learning_rate, (decay, epsilon, momentum), lazy=False)
    return states


@_optimizer("lamb", "Moment1 Moment2")
def lamb(
    param: Arrays,
    moment1: Arrays,
    moment2: Arrays,
    grad: list[Gradient],
    learning_rate: Arrays,
    *,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
) -> States:
    updates.lamb(param, moment1, moment2, grad, learning_rate, beta1, beta2, epsilon, weight_decay)
    return param, moment1, moment2


@_optimizer("lars_momentum", "Velocity")
def lars_momentum(
    param: Arrays,
    velocity: Arrays,
    grad: list[Gradient],
    learning_rate: Arrays,
    *,
    mu: float,
    lars_coeff: float,
    lars_weight_decay: float,
) -> States:
    updates.lars_momentum(param, velocity, grad, learning_rate, mu, lars_coeff, lars_weight_decay)
    return param, velocity


@_optimizer("ftrl", "SquaredAccumulator LinearAccumulator")
def ftrl(
    param: Arrays,
    squared_accumulator: Arrays,
    linear_accumulator: Arrays,
    grad: list[Gradient],
    learning_rate: Arrays,
    *,
    l1: float,
    l2: float,
    lr_power: float,
) -> States:
    states = param, squared_accumulator, linear_accumulator
    update("ftrl", states, grad, learning_rate, (l1, l2, lr_power), lazy=False)
    return states
