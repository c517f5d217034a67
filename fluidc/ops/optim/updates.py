"""The optimizers' steps. Every slot is a list, so that one operator can step a whole model.

The common ones are compiled. The others give NumPy equations for one parameter to `_step`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fluidc._kernels.updates import norm, update
from fluidc.ops.optim.gradient_edits import Gradient, dense_gradient
from fluidc.ops.registry import Function, OpDef, operator
from fluidc.ops.values import Array, describe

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


def _step(
    rule: Callable[..., tuple[Any, ...]],
    states: States,
    grad: list[Gradient],
    learning_rate: Arrays,
    powers: States = (),
) -> States:
    """Overwrite the states and powers with `rule(*states, *powers, gradient, rate)`."""
    changes: list[tuple[Array, Any]] = []
    for given, rate, *old in zip(grad, learning_rate, *states, *powers, strict=True):
        gradient, param, tensors = dense_gradient.compute(given), old[0], old[: len(states)]
        for what, other in (("gradient", gradient), *(("state", state) for state in tensors)):
            if other.shape != param.shape or other.dtype != param.dtype or other.dtype.kind != "f":
                raise ValueError(
                    f"a parameter is {describe(param)}, but its {what} is {describe(other)}"
                )
        numbers = [_number(power, "a power of beta") for power in old[len(states) :]]
        new = rule(*tensors, *numbers, gradient, _number(rate, "the learning rate"))
        changes += zip(old, new, strict=True)
    for target, values in changes:
        target[...] = values
    return *states, *powers


def _blend(old: Array, new: Array, keep: float) -> Array:
    kept = old.dtype.type(keep)
    return kept * old + (1 - kept) * new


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
    def rule(p: Array, m: Array, u: Array, power: float, g: Array, rate: float) -> tuple[Any, ...]:
        m, u = _blend(m, g, beta1), np.maximum(np.abs(g), beta2 * u + epsilon)
        return p - rate * m / ((1 - power) * u), m, u, power * beta1

    return _step(rule, (param, moment, inf_norm), grad, learning_rate, (beta1_pow,))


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
    def rule(p: Array, squares: Array, moves: Array, g: Array, _: float) -> tuple[Array, ...]:
        squares = _blend(squares, g * g, rho)
        scaled = g / np.sqrt(squares + epsilon)
        moves = _blend(moves, (moves + epsilon) * scaled * scaled, rho)
        # The paper steps with the old average of moves; Fluid steps with the new one.
        return p - np.sqrt(moves + epsilon) * scaled, squares, moves

    return _step(rule, (param, avg_squared_grad, avg_squared_update), grad, learning_rate)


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
    def rule(p: Array, squares: Array, g: Array, rate: float) -> tuple[Array, ...]:
        squares = _blend(squares, g * g, decay)
        return p - rate * g / (np.sqrt(squares) + epsilon), squares

    return _step(rule, (param, moment), grad, learning_rate)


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
    def rule(
        p: Array, move: Array, squares: Array, mean: Array, g: Array, rate: float
    ) -> tuple[Array, ...]:
        spread = squares = _blend(squares, g * g, decay)
        if centered:
            mean = _blend(mean, g, decay)
            spread = squares - mean * mean
        move = momentum * move + rate * g / np.sqrt(spread + epsilon)
        return p - move, move, squares, mean

    return _step(rule, (param, moment, mean_square, mean_grad), grad, learning_rate)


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
    def rule(p: Array, m: Array, v: Array, g: Array, rate: float) -> tuple[Array, ...]:
        m, v = _blend(m, g, beta1), _blend(v, g * g, beta2)
        move = m / (np.sqrt(v) + epsilon) + weight_decay * p
        size, stride = norm([p]), norm([move])
        return p - (rate * size / stride if size > 0 and stride > 0 else rate) * move, m, v

    return _step(rule, (param, moment1, moment2), grad, learning_rate)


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
    def rule(p: Array, v: Array, g: Array, rate: float) -> tuple[Array, ...]:
        size, slope = norm([p]), norm([g])
        if size > 0 and slope > 0:
            rate *= lars_coeff * size / (slope + lars_weight_decay * size)
        v = mu * v + rate * (g + lars_weight_decay * p)
        return p - v, v

    return _step(rule, (param, velocity), grad, learning_rate)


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
    def rule(p: Array, old: Array, linear: Array, g: Array, rate: float) -> tuple[Array, ...]:
        squares = old + g * g
        inertia = squares**-lr_power
        linear = linear + g - (inertia - old**-lr_power) / rate * p
        shrunk = (l1 * np.sign(linear) - linear) / (inertia / rate + 2 * l2)
        return np.where(np.abs(linear) <= l1, 0, shrunk), squares, linear

    return _step(rule, (param, squared_accumulator, linear_accumulator), grad, learning_rate)
