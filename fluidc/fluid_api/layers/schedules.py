"""Learning rates that follow the step count. Each is a `[1]` variable to give to an optimizer.

A program's schedules share one count, `t`, which is part of a checkpoint. Wherever there is a
`learning_rate`, it may be a number or a variable, such as another schedule.
"""

from collections.abc import Sequence

from fluidc.fluid_api.layers.builder import Layer
from fluidc.fluid_api.layers.creation import autoincreased_step_counter
from fluidc.fluid_api.params.state import state_variable
from fluidc.fluid_api.programs import unique_name
from fluidc.fluid_api.programs.defaults import default_main_program
from fluidc.fluid_api.programs.program import SCHEDULE_COUNTER, Role
from fluidc.fluid_api.programs.variable import Variable

__all__ = [
    "cosine_decay",
    "exponential_decay",
    "inverse_time_decay",
    "linear_lr_warmup",
    "natural_exp_decay",
    "noam_decay",
    "piecewise_decay",
    "polynomial_decay",
]

Rate = float | Variable


def _schedule(
    curve: str, base: Rate, settings: Sequence[float], begin: int = 0, kept_as: str | None = None
) -> Variable:
    program = default_main_program()
    variable, rate = (base, None) if isinstance(base, Variable) else (None, float(base))
    attrs = {"curve": curve, "settings": [float(setting) for setting in settings], "rate": rate}
    kept = None
    if kept_as is not None:
        is_taken = program.global_block().has_var(kept_as)
        name = unique_name.generate(f"{kept_as}.{curve}") if is_taken else kept_as
        kept = state_variable(name, [1], "float32" if variable is None else variable.dtype)
    with program.in_role(Role.SCHEDULE):
        step = autoincreased_step_counter(SCHEDULE_COUNTER, begin)
        # A test clone does not count, so before any training it finds -1 here.
        layer = Layer(curve)
        zero = layer.op("fill_zeros_like", {"X": step})
        step = layer.op("elementwise_max", {"X": step, "Y": zero})
        return layer.op("schedule", {"Step": step, "Base": variable}, attrs, {"Out": kept})


def _positive(value: float, argument: str) -> float:
    if isinstance(value, Variable) or not value > 0:
        raise ValueError(f"{argument} must be a positive number, but is {value!r}")
    return value


def exponential_decay(
    learning_rate: Rate, decay_steps: int, decay_rate: float, staircase: bool = False
) -> Variable:
    """`learning_rate * decay_rate ** (t / decay_steps)`.

    Args:
        learning_rate: A number or a `[1]` variable, such as another schedule.
        decay_steps: The positive length of a period.
        decay_rate: The factor for each period.
        staircase: Round `t / decay_steps` down.

    Returns:
        The rate at step `t`, a float `[1]` variable to give to an optimizer. `t` counts the
        program's runs from 0, and is part of a checkpoint.

    Example:
        >>> rate = layers.exponential_decay(1.0, decay_steps=2, decay_rate=0.5, staircase=True)
        >>> exe = fluid.Executor(fluid.CPUPlace())
        >>> _ = exe.run(fluid.default_startup_program())
        >>> [exe.run(fetch_list=[rate])[0].item() for _ in range(5)]
        [1.0, 1.0, 0.5, 0.5, 0.25]
    """
    settings = _positive(decay_steps, "decay_steps"), decay_rate, staircase
    return _schedule("exponential_decay", learning_rate, settings)


def natural_exp_decay(
    learning_rate: Rate, decay_steps: int, decay_rate: float, staircase: bool = False
) -> Variable:
    """`learning_rate * exp(-decay_rate * (t / decay_steps))`.

    Args:
        learning_rate: A number or a `[1]` variable, such as another schedule.
        decay_steps: The positive length of a period.
        decay_rate: What the exponent loses in each period.
        staircase: Round `t / decay_steps` down.

    Returns:
        The rate at step `t`, a float `[1]` variable to give to an optimizer. `t` counts the
        program's runs from 0, and is part of a checkpoint.
    """
    settings = _positive(decay_steps, "decay_steps"), decay_rate, staircase
    return _schedule("natural_exp_decay", learning_rate, settings)


def inverse_time_decay(
    learning_rate: Rate, decay_steps: int, decay_rate: float, staircase: bool = False
) -> Variable:
    """`learning_rate / (1 + decay_rate * (t / decay_steps))`.

    Args:
        learning_rate: A number or a `[1]` variable, such as another schedule.
        decay_steps: The positive length of a period.
        decay_rate: What the denominator gains in each period.
        staircase: Round `t / decay_steps` down.

    Returns:
        The rate at step `t`, a float `[1]` variable to give to an optimizer. `t` counts the
        program's runs from 0, and is part of a checkpoint.
    """
    settings = _positive(decay_steps, "decay_steps"), decay_rate, staircase
    return _schedule("inverse_time_decay", learning_rate, settings)


def polynomial_decay(
    learning_rate: Rate,
    decay_steps: int,
    end_learning_rate: float = 0.0001,
    power: float = 1.0,
    cycle: bool = False,
) -> Variable:
    """`(learning_rate - end) * (1 - t / decay_steps) ** power + end`, and then `end`.

    Args:
        learning_rate: A number or a `[1]` variable, such as another schedule.
        decay_steps: The positive step at which the rate reaches `end`.
        end_learning_rate: `end`, a number.
        power: The exponent. 1 gives a straight line.
        cycle: Start again after each period: `decay_steps` grows to its first multiple that is at
            least `t`.

    Returns:
        The rate at step `t`, a float `[1]` variable to give to an optimizer. `t` counts the
        program's runs from 0, and is part of a checkpoint.
    """
    settings = _positive(decay_steps, "decay_steps"), end_learning_rate, power, cycle
    return _schedule("polynomial_decay", learning_rate, settings)


def piecewise_decay(boundaries: Sequence[int], values: Sequence[float]) -> Variable:
    """`values[i]` for the first i with `t < boundaries[i]`, and after them the last value.

    Args:
        boundaries: The steps at which the rate changes, in rising order.
        values: The rates, one more than there are boundaries.

    Returns:
        The rate at step `t`, a float `[1]` variable to give to an optimizer. `t` counts the
        program's runs from 0, and is part of a checkpoint.
    """
    if len(values) != len(boundaries) + 1:
        raise ValueError(
            f"{len(boundaries)} boundaries need {len(boundaries) + 1} values, not {len(values)}"
        )
    return _schedule("piecewise_decay", 1.0, [*boundaries, *values], kept_as="learning_rate")


def noam_decay(d_model: float, warmup_steps: int, learning_rate: Rate = 1.0) -> Variable:
    """`learning_rate * d_model ** -0.5 * min(t ** -0.5, t * warmup_steps ** -1.5)`.

    A program's schedules share one `t`, which starts where the first of them has it start.

    Args:
        d_model: The model's width, a positive number.
        warmup_steps: The positive step at which the rate peaks.
        learning_rate: A number or a `[1]` variable, such as another schedule.

    Returns:
        The rate at step `t`, a float `[1]` variable to give to an optimizer. Here `t` counts the
        program's runs from 1, and is part of a checkpoint.
    """
    settings = _positive(d_model, "d_model"), _positive(warmup_steps, "warmup_steps")
    return _schedule("noam_decay", learning_rate, settings, begin=1)


def cosine_decay(learning_rate: Rate, step_each_epoch: int, epochs: int) -> Variable:
    """`learning_rate * (cos(pi * (t // step_each_epoch) / epochs) + 1) / 2`.

    Args:
        learning_rate: A number or a `[1]` variable, such as another schedule.
        step_each_epoch: The positive number of steps for which each rate holds.
        epochs: The positive epoch at which the rate reaches 0. After it, the rate rises again.

    Returns:
        The rate at step `t`, a float `[1]` variable to give to an optimizer. `t` counts the
        program's runs from 0, and is part of a checkpoint.
    """
    settings = _positive(step_each_epoch, "step_each_epoch"), _positive(epochs, "epochs")
    return _schedule("cosine_decay", learning_rate, settings)


def linear_lr_warmup(
    learning_rate: Rate, warmup_steps: int, start_lr: float, end_lr: float
) -> Variable:
    """`start_lr + (end_lr - start_lr) * t / warmup_steps` at first, and then `learning_rate`.

    Args:
        learning_rate: A number or a `[1]` variable. If it is another schedule, that counts the
            steps of the warm-up too.
        warmup_steps: The line holds while `t < warmup_steps`.
        start_lr, end_lr: The numbers at the two ends of the line.

    Returns:
        The rate at step `t`, a float `[1]` variable to give to an optimizer. `t` counts the
        program's runs from 0, and is part of a checkpoint.
    """
    settings = warmup_steps, start_lr, end_lr
    return _schedule("linear_lr_warmup", learning_rate, settings, kept_as="learning_rate_warmup")
