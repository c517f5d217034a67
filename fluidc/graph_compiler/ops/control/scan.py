"""The one recurrence behind `rnn`, StaticRNN, DynamicRNN and the LoD recurrent layers.

Its body maps (a step of each input, states, static inputs, carried variables) to (a step of each
output, states, carried variables). Carried variables are outer ones that the body overwrites.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.dtypes import as_numpy_dtype
from fluidc.graph_compiler.ops.axis_rules import Kind, element_wise, row_by_row
from fluidc.graph_compiler.ops.control.control_flow import Body, Recording
from fluidc.graph_compiler.ops.control.stepping import Stepwise
from fluidc.graph_compiler.ops.control.walks import (
    LAYOUTS,
    Gradients,
    Operands,
    Results,
    Settings,
)
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.values import Array, Lod, innermost_offsets
from fluidc.runtime import arrays
from fluidc.runtime.tracing import current


class LoopRunner(Protocol):
    @property
    def obstacle(self) -> str:
        """Why its latest trace has failed."""

    def run(self, operands: Operands, key: Any) -> Results | None:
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


@operator("rnn_memory_helper", lod="X", axes=element_wise(), native=True, copies=True)
def rnn_memory_helper(x: Array, *, dtype: int = 5) -> Array:
    """How Paddle's StaticRNN names a step's results."""
    return x


@rnn_memory_helper.gradient("X")
def rnn_memory_helper_grad(d_out: Array) -> Array:
    return d_out


rnn_memory_helper.row_rule(any_dtype=True)(lambda x: x)


def _state_spec(*, shape: list[int], dtype: int) -> Spec:
    return Spec((-1, *shape), dtype, 0)


@operator("sequence_state", infer=_state_spec, axes=row_by_row(kind=Kind.COUNT), native=True)
def sequence_state(
    x_lod: Lod, *, shape: list[int], dtype: int, value: float = 0.0, level: int = -1
) -> Array:
    """A row of `value` for each sequence at this level of X."""
    innermost_offsets(x_lod, "the input")
    return arrays.full((x_lod[level].shape[0] - 1, *shape), value, as_numpy_dtype(dtype))


@operator(
    "scan",
    "Inputs* InitialStates*? StaticInputs*? Lengths? Carried*? Captured*?",
    "Outputs* Outputs.lod* FinalStates* CarriedOut* saved",
    internal=True,
    native=True,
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
    body: Body,
    recording: Recording | None,
    compiler: LoopRunner | None,
    *,
    layout: str,
    reverse: bool = False,
    hold_outputs: bool = False,
    presorted: Sequence[int] = (),
    level: int = 0,
    unread_padding: bool = False,
    skip_padding: bool = False,
    native_only: bool = False,
) -> tuple[Any, ...]:
    """See `walks.Settings` for the attributes. `native_only` raises NoCompiledForm if need be."""
    if layout not in LAYOUTS and not native_only:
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
    if compiler and (results := compiler.run(operands, entropy)):
        return results
    if current.trace is not None or native_only:
        raise NoCompiledForm(compiler.obstacle if compiler else "the pass compile_loops is off")
    settings = Settings(
        layout, reverse, hold_outputs, presorted, level, unread_padding, skip_padding
    )
    return Stepwise(body, operands, settings, recording, entropy).forward(carried)


@scan.gradient("Inputs InitialStates StaticInputs Carried Captured", partial="Captured")
def scan_grad(
    d_outputs: list[Array | None],
    d_final_states: list[Array | None],
    d_carried_out: list[Any],
    saved: Any,
    body: Body,
) -> Gradients:
    if isinstance(saved, Stepwise):
        return saved.backward(d_outputs, d_final_states, d_carried_out, body)
    seeds = d_outputs + d_final_states
    return saved.resume(seeds, [()] * len(seeds))
