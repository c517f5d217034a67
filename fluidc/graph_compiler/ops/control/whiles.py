"""A loop that decides in each step whether to take another.

body(carried values) -> new carried values, the next condition
"""

from collections.abc import Sequence
from typing import Any, Protocol

from fluidc.graph_compiler.ops.control.control_flow import (
    Body,
    Recording,
    Residuals,
    holds,
    run_reverse,
)
from fluidc.graph_compiler.ops.control.gradients import GradientSum
from fluidc.graph_compiler.ops.registry import operator
from fluidc.graph_compiler.ops.values import Array, Lod
from fluidc.runtime.keys import mix


class WhileRunner(Protocol):
    def run(self, carried: list[Any], captured: list[Any], entropy: int) -> list[Any] | None:
        """The last carried values from native code; None if the general path must run."""


@operator("while", "X*? Condition", "Out*", spare="StepScopes")
def while_block(*, sub_block: int, is_test: bool = False) -> None:
    """A `while_loop` as a program holds it: its block runs until Condition is false."""
    raise AssertionError("lowering replaces this operator")


@operator("while_loop", "Condition Carried*? Captured*?", "Out* Out.lod* saved", internal=True)
def while_loop(
    condition: Array,
    carried: list[Any],
    carried_lod: list[Lod],
    captured: list[Any],
    captured_lod: list[Lod],
    entropy: int,
    body: Body,
    recording: Recording | None,
    compiler: WhileRunner | None,
    *,
    unread: Sequence[int] = (),
) -> tuple[list[Any], list[Lod], list[Residuals]]:
    """Nothing outside reads the results at the positions `unread`.

    It is no task, since the sizes of its results are not known before it has run.
    """
    if compiler and not any(carried_lod + captured_lod) and holds(condition):
        finals = compiler.run(carried, captured, entropy)
        if finals is not None:
            return finals, carried_lod, []
    count, step, saved = len(carried), 0, []
    while holds(condition):
        try:
            results, lods = body(carried + captured, carried_lod + captured_lod, mix(entropy, step))
        except Exception as error:
            error.add_note(f"in step {step} of the loop, counted from 0")
            raise
        carried, carried_lod, condition = results[:count], lods[:count], results[count]
        if recording:
            saved.append((results[recording.results :], lods[recording.results :]))
        step += 1
    return carried, carried_lod, saved


@while_loop.gradient("Carried Captured", partial="Captured")
def while_loop_grad(
    d_out: list[Any], saved: list[Residuals], captured_shape: list[Any], entropy: int, body: Body
) -> tuple[list[Any], list[Any]]:
    count = len(d_out)
    d_captured = [GradientSum() for _ in captured_shape]
    for step in reversed(range(len(saved))):
        found = run_reverse(body, [*d_out, None], saved[step], mix(entropy, step))
        d_out = found[:count]
        for total, part in zip(d_captured, found[count:], strict=True):
            total.add(part)
    return d_out, [total.result() for total in d_captured]
