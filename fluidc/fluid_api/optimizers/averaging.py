"""Averages of parameters over training, to evaluate or save in place of the latest values."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from fluidc.errors import EnforceNotMet, UnsupportedError
from fluidc.fluid_api.execution.scope import global_scope
from fluidc.fluid_api.layers.builder import Layer, check_variable, current_block
from fluidc.fluid_api.layers.creation import autoincreased_step_counter
from fluidc.fluid_api.params.state import state_variable
from fluidc.fluid_api.programs import unique_name
from fluidc.fluid_api.programs.defaults import default_main_program
from fluidc.fluid_api.programs.program import Role, name_of
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.ops.values import Array

_EMA_STEPS = "@EMA_STEP_COUNTER@"


def _value_of(variable: Variable | str) -> Array:
    tensor = global_scope().find_tensor(name_of(variable))
    if tensor is None or tensor.array is None:
        raise EnforceNotMet(f"'{name_of(variable)}' has no value: run the startup program first")
    return tensor.array


class _Average:
    """Swaps averages in and out of the global scope."""

    def __init__(self, kind: str) -> None:
        parameters = default_main_program().all_parameters()
        self._parameters = [p for p in parameters if p.do_model_average is not False]
        self._backup_suffix = "." + unique_name.generate(f"before_{kind}")

    def _average_of(self, parameter: Variable) -> Array:
        raise NotImplementedError

    @contextlib.contextmanager
    def apply(self, executor: Any, need_restore: bool = True) -> Iterator[None]:
        """A `with` block in which the global scope's parameters hold their averages.

        Args:
            executor: Unused.
            need_restore: Put the trained values back at the end. Otherwise the averages stay until
                `restore` is called.
        """
        scope = global_scope()
        averages = [self._average_of(parameter) for parameter in self._parameters]
        for parameter, average in zip(self._parameters, averages, strict=True):
            current = _value_of(parameter)
            backup = scope.tensor_to_write(parameter.name + self._backup_suffix)
            # If the averages are already applied, the backup has the trained values.
            if backup.array is None or not np.array_equal(current, average):
                backup.set(current)
            scope.tensor_to_write(parameter.name).set(average)
        try:
            yield
        finally:
            if need_restore:
                self.restore(executor)

    def restore(self, executor: Any) -> None:
        """Put back the values that `apply` replaced, if there are any.

        Args:
            executor: Unused.
        """
        scope = global_scope()
        for parameter in self._parameters:
            backup = scope.find_tensor(parameter.name + self._backup_suffix)
            if backup is not None and backup.array is not None:
                scope.tensor_to_write(parameter.name).set(backup.array)
                backup.adopt(None, ())


class ExponentialMovingAverage(_Average):
    """`a = decay * a + (1 - decay) * p` at each step, applied as `a / (1 - decay ** t)`.

    `a` starts at 0, and `t` counts the steps. It covers the parameters that the default program has
    so far, except those with `do_model_average=False`. Call `update` once, after `minimize`, and
    evaluate or save inside `with average.apply(exe):`.

    Args:
        decay: A number in `[0, 1)`.
        thres_steps: A `[1]` variable `s`, such as a step count. With it, the decay is
            `min(decay, (1 + s) / (10 + s))`.
        name: Goes before the names of the averages.
    """

    def __init__(
        self, decay: float = 0.999, thres_steps: Variable | None = None, name: str | None = None
    ) -> None:
        if not 0 <= decay < 1:
            raise ValueError(f"decay must be at least 0 and less than 1, but is {decay}")
        super().__init__("ema")
        if thres_steps is not None:
            check_variable(thres_steps, "thres_steps", "ExponentialMovingAverage")
        self._most_decay, self._thres_steps = float(decay), thres_steps
        decay_name = "scheduled_ema_decay_rate"
        if default_main_program().global_block().has_var(decay_name):
            decay_name = unique_name.generate(decay_name)
        self._decay = state_variable(decay_name, [1], "float32", decay)
        self._sums = {
            p.name: state_variable(
                unique_name.generate(f"{name or ''}{p.name}_ema"), p.shape, p.dtype
            )
            for p in self._parameters
        }

    def update(self) -> None:
        """Make each run of the program update the averages. Call it after `minimize`."""
        layer = Layer("moving_average")
        with default_main_program().in_role(Role.OPTIMIZE):
            autoincreased_step_counter(_EMA_STEPS, begin=1)
            if self._thres_steps is not None:
                inputs = {"Steps": self._thres_steps}
                layer.op("ramped_decay", inputs, {"most": self._most_decay}, {"Out": self._decay})
            for parameter in self._parameters:
                average = self._sums[parameter.name]
                inputs = {"X": parameter, "Average": average, "Decay": self._decay}
                layer.op("moving_average", inputs, outputs={"Out": average})

    def _average_of(self, parameter: Variable) -> Array:
        steps = _value_of(_EMA_STEPS).item()
        if steps == 0:
            return _value_of(parameter)
        return _value_of(self._sums[parameter.name]) / (1 - _value_of(self._decay).item() ** steps)


class ModelAverage(_Average):
    """The mean of each parameter over the last one to two windows of steps.

    Make it after `minimize`, and evaluate or save inside `with average.apply(exe):`. It leaves out
    parameters with `do_model_average=False`. A window closes at the length::

        max(min_average_window, min(max_average_window, average_window_rate * steps))

    Args:
        average_window_rate: A window's share of the steps so far.
        min_average_window, max_average_window: The limits on a window, in steps.
        regularization: Any but None is refused; give it to the optimizer.
        name: Goes into the names of the sums.
    """

    def __init__(
        self,
        average_window_rate: float,
        min_average_window: int = 10000,
        max_average_window: int = 10000,
        regularization: None = None,
        name: str | None = None,
    ) -> None:
        if regularization is not None:
            raise UnsupportedError("ModelAverage takes no regularization; give it to the optimizer")
        if min_average_window > max_average_window:
            raise ValueError(
                f"min_average_window is {min_average_window}, "
                f"which is more than max_average_window, {max_average_window}"
            )
        super().__init__("model_average")
        attrs = {
            "average_window": float(average_window_rate),
            "min_average_window": int(min_average_window),
            "max_average_window": int(max_average_window),
        }
        self._states: dict[str, tuple[list[Variable], list[Variable]]] = {}
        for p in self._parameters:
            prefix = f"{p.name}_{name}" if name else p.name
            sums = [
                state_variable(unique_name.generate(f"{prefix}_sum_{number}"), p.shape, p.dtype)
                for number in (1, 2, 3)
            ]
            counts = [
                state_variable(unique_name.generate(f"{prefix}_{count}"), [1], "int64")
                for count in ("num_accumulates", "old_num_accumulates", "num_updates")
            ]
            self._states[p.name] = sums, counts
            with default_main_program().in_role(Role.OPTIMIZE):
                current_block().append_op(
                    "average_accumulates",
                    {"X": p, "Sums": sums, "Counts": counts},
                    {"SumsOut": sums, "CountsOut": counts},
                    attrs,
                )

    def _average_of(self, parameter: Variable) -> Array:
        sums, counts = self._states[parameter.name]
        steps = sum(_value_of(count).item() for count in counts[:2])
        return sum(map(_value_of, sums)) / steps if steps else _value_of(parameter)
