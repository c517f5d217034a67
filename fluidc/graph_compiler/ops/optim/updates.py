"""The optimizers' steps. Every slot is a list, so that one operator can step a whole model.

The equations are in `_kernels/c/updates.h`. Only SGD, Adagrad and lazy Adam skip the rows that a
sparse gradient lacks; the others take those rows for zeros.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fluidc.graph_compiler.ops.algebra.pointwise import both, where
from fluidc.graph_compiler.ops.optim.gradient_edits import Gradient
from fluidc.graph_compiler.ops.registry import Function, OpDef, operator
from fluidc.graph_compiler.ops.values import Array, SelectedRows
from fluidc.runtime import arrays, lines, updates

Arrays = list[Array]
States = tuple[Arrays, ...]


def _optimizer(type: str, state: str = "", also: str = "") -> Callable[[Function], OpDef]:
    """Declare an operator that overwrites Param and the slots in `state`."""
    slots = ["Param", *state.split()]
    inputs = " ".join(f"{slot}*" for slot in [*slots, "Grad", "LearningRate"])
    outputs = " ".join(f"{slot}Out*" for slot in slots)
    return operator(type, f"{inputs} {also}", outputs, in_place=" ".join(slots), native=True)


def _checked_steps(
    states: States, gradients: list[Gradient], rates: Arrays, powers: States = ()
) -> list[tuple[Any, ...]]:
    """For each parameter: its states, its gradient's values and rows, its rate and its powers.

    All are checked before any changes.
    """
    if any(len(listed) != len(gradients) for listed in (*states, *powers, rates)):
        raise ValueError(f"{len(gradients)} gradients need as many parameters, states and rates")
    steps = []
    for position, gradient in enumerate(gradients):
        own_states, own_powers = ([each[position] for each in group] for group in (states, powers))
        values, rows = gradient, None
        if isinstance(gradient, SelectedRows):
            if gradient.height != own_states[0].shape[0]:
                gradient = SelectedRows(gradient.rows, gradient.values, own_states[0].shape[0])
            rows, values, *_ = gradient.merged()
        updates.check_update(own_states, values, is_sparse=rows is not None)
        updates.check_number(rates[position], "the learning rate")
        for power in own_powers:
            updates.check_number(power, "a power of beta", is_written=True)
        steps.append((own_states, values, rows, rates[position], own_powers))
    return steps


def update(
    kernel: str,
    states: States,
    gradients: list[Gradient],
    rates: Arrays,
    settings: Sequence[float] = (),
    lazy: bool = True,
    powers: States = (),
    betas: Sequence[Array | None] = (),
) -> None:
    for own, values, rows, rate, own_powers in _checked_steps(states, gradients, rates, powers):
        scalars = updates.scalars_of_step(rate, settings, own_powers, betas)
        updates.update(kernel, own, values, rows, scalars, lazy)


def _trusted_rate(rate: Array, weight_norm: Array, other_norm: Array, ratio: Array) -> Array:
    """The rate times `ratio`, unless either norm is 0."""
    rate = arrays.converted(rate, np.float64).ravel()
    return where(both(weight_norm > 0, other_norm > 0), rate * ratio, rate)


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
    betas = beta1_tensor, beta2_tensor
    for beta in betas:
        if beta is not None:
            updates.check_number(beta, "a beta")
    states, powers = (param, moment1, moment2), (beta1_pow, beta2_pow)
    update("adam", states, grad, learning_rate, (beta1, beta2, epsilon), lazy_mode, powers, betas)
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
    settings = epsilon, weight_decay
    for own, values, rows, rate, _ in _checked_steps(
        (param, moment1, moment2), grad, learning_rate
    ):
        scalars = updates.scalars_of_step(rate, (beta1, beta2))
        updates.update("lamb_moments", own, values, rows, scalars, is_lazy=False)
        size = lines.norm(own[:1])
        move = np.sqrt(lines.sum_of_squares(*own, kernel="lamb_squares", scalars=(0, *settings)))
        scalars = updates.scalars_of_step(_trusted_rate(rate, size, move, size / move), settings)
        updates.update("lamb", own, values, rows, scalars, is_lazy=False)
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
    for own, values, rows, rate, _ in _checked_steps((param, velocity), grad, learning_rate):
        size, slope = lines.norm(own[:1]), lines.norm([values])
        ratio = lars_coeff * size / (slope + lars_weight_decay * size)
        rate = _trusted_rate(rate, size, slope, ratio)
        scalars = updates.scalars_of_step(rate, (mu, lars_weight_decay))
        updates.update("lars_momentum", own, values, rows, scalars, is_lazy=False)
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
