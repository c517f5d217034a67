"""The network: one GRU reads the history, and another corrects the baseline step by step."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

import fluidc as fluid
from fluidc import layers
from fluidc.recipes.forecasting.baseline import ALTERNATIVES, LEVELS
from fluidc.recipes.forecasting.design import LONGEST_HORIZON, Design
from fluidc.recipes.forecasting.panel import Panel
from fluidc.recipes.forecasting.windows import feature_counts, in_batches, windows_at
from fluidc.recipes.recipe import (
    WEIGHTS_FOLDER,
    Array,
    CommonSettings,
    Model,
    Network,
    dense,
    dropout,
    weight,
)

_ZEROS, _ONES = fluid.initializer.Constant(0), fluid.initializer.Constant(1)
_SIGNIFICANT_DIGITS = 5


@dataclass
class _Settings(CommonSettings):
    hidden: int = 64
    lr: float = 0.005
    # The names of the table's columns.
    time: str = ""
    target: str = ""
    series: list[str] = field(default_factory=list)
    past: list[str] = field(default_factory=list)
    known: list[str] = field(default_factory=list)
    # 0, and no seasons, leave them to the data.
    horizon: int = 0
    season: list[int] = field(default_factory=list)
    gaps: Literal["", "missing", "zero"] = ""
    # No option sets it.
    design: Design | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.horizon <= LONGEST_HORIZON:
            raise ValueError(f"the horizon must be at most {LONGEST_HORIZON}")


@dataclass
class _Vocabulary:
    """A forecaster needs none, so it takes series that training did not see."""


class Forecaster(Model):
    settings_type, vocabulary_type = _Settings, _Vocabulary
    noun = "a forecaster"

    @property
    def design(self) -> Design:
        design: Design | None = self.settings["design"]
        if design is None:
            raise ValueError("it is damaged: the forecaster has no design")
        return design

    def build(self) -> Network:
        settings, horizon = self.settings, self.settings["horizon"]
        before, ahead = feature_counts(self.design, len(settings["past"]), len(settings["known"]))
        history = fluid.data("history", [-1, self.design.steps_read, before])
        future = fluid.data("future", [-1, horizon, ahead])
        alternatives = fluid.data("alternatives", [-1, horizon, ALTERNATIVES])
        baseline = fluid.data("baseline", [-1, horizon, len(LEVELS)])

        _, state = layers.rnn(self._cell("encoder"), history)
        states, _ = layers.rnn(self._cell("decoder"), future, state)
        features = layers.concat([dropout(states, 0.2), future], 2)
        inner = layers.relu(dense(features, settings["hidden"], "inner"))
        # With zeros here, training starts from the baseline.
        outputs = layers.fc(
            layers.concat([inner, features], 2),
            ALTERNATIVES + 3,
            num_flatten_dims=2,
            param_attr=weight("output", _ZEROS),
            bias_attr=weight("output_bias"),
        )
        self.own_quantiles = _quantiles(outputs, alternatives, baseline)

        errors = fluid.data("targets", [-1, horizon, 1]) - self.own_quantiles
        pinball = errors * layers.assign(np.array(LEVELS, np.float32)) + layers.relu(-errors)
        costs = pinball * fluid.data("is_scored", [-1, horizon, 1]) / len(LEVELS)
        inputs = [history.name, future.name, alternatives.name, baseline.name]
        return Network(inputs, [self._calibrated(baseline)], costs)

    def _cell(self, name: str) -> layers.GRUCell:
        return layers.GRUCell(self.settings["hidden"], weight(name), weight(f"{name}_bias"))

    def _calibrated(self, baseline: fluid.Variable) -> fluid.Variable:
        trust = _untrained("trust", [self.settings["horizon"], 1], _ZEROS)
        blend = baseline + (self.own_quantiles - baseline) * trust
        median = blend[:, :, 1:2]
        return median + (blend - median) * _untrained("widening", [1], _ONES)

    def set_calibration(self, trust: Array, widening: float) -> None:
        """In the global scope: the network's share at each step, and a factor for the band."""
        for name, value in (("trust", trust[:, None]), ("widening", np.array([widening]))):
            variable = fluid.global_scope().find_var(f"{WEIGHTS_FOLDER}/{name}")
            assert variable is not None
            variable.get_tensor().set(value.astype(np.float32))

    def forecast(self, panel: Panel, origins: Array) -> Array:
        """[origins, horizon, levels], in the target's own units."""
        parts = []
        for batch in in_batches(origins, self.design, panel.horizon):
            history = panel.history(batch, self.design.context)
            windows = windows_at(panel, batch, self.design, history)
            (scaled,) = self.infer(windows.feed, self.network.outputs)
            scale = windows.scale[..., None]
            quantiles = _rounded(windows.center[..., None] + scaled * scale, scale)
            stays_positive = self.design.is_never_negative & ~(history[..., 0] < 0).any(1)
            quantiles[stays_positive] = np.maximum(quantiles[stays_positive], 0)
            parts.append(quantiles + 0.0)  # No negative zeros.
        return np.concatenate(parts)


def _quantiles(
    outputs: fluid.Variable, alternatives: fluid.Variable, baseline: fluid.Variable
) -> fluid.Variable:
    """The median moves towards or away from each alternative. The three cannot cross."""
    pulls, shift, below, above = layers.split(outputs, [ALTERNATIVES, 1, 1, 1], 2)
    unit = (baseline[:, :, 2:] - baseline[:, :, :1]) / 2 + 0.25
    median = (layers.tanh(pulls) * alternatives).sum(2, keepdims=True) + shift * unit
    low = median - unit * layers.softplus(below + 0.3)
    high = median + unit * layers.softplus(above + 0.3)
    return layers.concat([low, median, high], 2)


def _untrained(name: str, shape: list[int], initializer: object) -> fluid.Variable:
    attributes = weight(name, initializer)
    attributes.trainable = False
    return layers.create_parameter(shape, "float32", attr=attributes)


def _rounded(values: Array, scale: Array) -> Array:
    """To a few digits of a usual change. A constant series stays at its value."""
    size = np.where(scale > 0, scale, np.abs(values[:, :1, 1:2]) * 1e-8)
    places = _SIGNIFICANT_DIGITS - 1 - np.floor(np.log10(np.where(size > 0, size, 1)))
    factor = 10 ** np.clip(places, 0, 300)
    return np.round(values * factor) / factor
