"""The one recurrence behind `rnn`, StaticRNN, DynamicRNN and the LoD recurrent layers.

Its body maps (a step of each input, states, static inputs, carried variables) to (a step of each
output, states, carried variables). Carried variables are outer ones that the body overwrites.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from fluidc.graph.dtypes import as_numpy_dtype
from fluidc.ops.control.control_flow import Body, Recording
from fluidc.ops.control.stepping import (
    LAYOUTS,
    Gradients,
    Operands,
    Results,
    Settings,
    run_stepwise,
)
from fluidc.ops.registry import Spec, operator
from fluidc.ops.values import Array, Lod, innermost_offsets


class Compiler(Protocol):
    def run(self, operands: Operands, settings: Settings, entropy: int) -> Results | None:
        """The loop's results from native code; None if it must run step by step."""


@operator(
    "recurrence",
    "Inputs* InitialStates*? StaticInputs*? Lengths? Parameters*?",
    "Outputs* FinalStates* Overwritten*",
)
def recurrence(
    *,
    sub_block: int,
    step_inputs: list[str],
    old_states: list[str],
    static_inputs: list[str],
    step_outputs: list[str],
    new_states: list[str],
    layout: str,
    reverse: bool = False,
    hold_outputs: bool = False,
    presorted: Sequence[int] = (),
    level: int = 0,
) -> None:
    """A `scan` as a program holds it: the attributes name its block's params and results."""
    raise AssertionError("lowering replaces this operator")


@operator("recurrent", "inputs* initial_states*? parameters*?", "outputs*", spare="step_scopes")
def recurrent(
    *,
    sub_block: int,
    ex_states: list[str],
    states: list[str],
    has_states: bool = False,
    reverse: bool = False,
    is_train: bool = True,
) -> None:
    """Paddle's StaticRNN."""
    raise AssertionError("lowering replaces this operator")


@operator("rnn_memory_helper", lod="X")
def rnn_memory_helper(x: Array, *, dtype: int = 5) -> Array:
    """How Paddle's StaticRNN names a step's results."""
    return x


@rnn_memory_helper.gradient("X")
def rnn_memory_helper_grad(d_out: Array) -> Array:
    return d_out


def _state_spec(*, shape: list[int], dtype: int) -> Spec:
    return Spec((-1, *shape), dtype, 0)


@operator("sequence_state", infer=_state_spec)
def sequence_state(
    x_lod: Lod, *, shape: list[int], dtype: int, value: float = 0.0, level: int = -1
) -> Array:
    """A row of `value` for each sequence at this level of X."""
    innermost_offsets(x_lod, "the input")
    state = np.empty((len(x_lod[level]) - 1, *shape), as_numpy_dtype(dtype))
    state.fill(value)
    return state


@operator(
    "scan",
    "Inputs* InitialStates*? StaticInputs*? Lengths? Carried*? Captured*?",
    "Outputs* Outputs.lod* FinalStates* CarriedOut* saved",
    internal=True,
)
def scan(
    inputs: list[Array],
    inputs_lod: list[Lod],
    initial_states: list[Array],
    initial_states_lod: list[Lod],
    static_inputs: list[Array],
    static_inputs_lod: list[Lod],
    lengths: Array | None,
    carried: list[Any],
    captured: list[Any],
    captured_lod: list[Lod],
    entropy: int,
    *,
    body: Body,
    layout: str,
    reverse: bool = False,
    hold_outputs: bool = False,
    presorted: Sequence[int] = (),
    level: int = 0,
    skip_padding: bool = False,
    recording: Recording | None = None,
    compiler: Compiler | None = None,
) -> Results:
    """See `stepping.Settings` for the attributes."""
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {LAYOUTS}, but is '{layout}'")
    operands = Operands(
        inputs,
        inputs_lod,
        initial_states,
        initial_states_lod,
        static_inputs,
        static_inputs_lod,
        lengths,
        carried,
        captured,
        captured_lod,
    )
    settings = Settings(layout, reverse, hold_outputs, presorted, level, skip_padding, recording)
    results = compiler and compiler.run(operands, settings, entropy)
    return results or run_stepwise(body, operands, settings, entropy)


@scan.gradient("Inputs InitialStates StaticInputs Carried Captured")
def scan_grad(
    d_outputs: list[Array | None],
    d_final_states: list[Array | None],
    d_carried_out: list[Any],
    saved: Any,
    *,
    body_gradient: Body,
) -> Gradients:
    return saved.backward(d_outputs, d_final_states, d_carried_out, body_gradient)
