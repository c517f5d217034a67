"""A loop that decides in each step whether to take another.

body(carried values) -> new carried values, items to stack, the next condition
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from fluidc._kernels.weights import unshared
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
        """The last carried values and then the stacks, or None if the general path must run."""


@operator("while", "X*? Condition", "Out*", spare="StepScopes")
def while_block(*, sub_block: int, is_test: bool = False) -> None:
    """A `while_loop` as a program holds it: its block runs until Condition is false."""
    raise AssertionError("lowering replaces this operator")


@operator(
    "while_loop", "Condition Carried*? Captured*?", "Out* Out.lod* Stacked* saved", internal=True
)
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
    stack_axes: Sequence[int] = (),
    unread: Sequence[int] = (),
) -> tuple[list[Any], list[Lod], list[Array], list[Residuals]]:
    """Each of Stacked has its steps along one of `stack_axes`, and needs at least one step.

    Nothing outside reads the Out at the positions `unread`. The loop is no task, since the sizes
    of its results are not known before it has run.
    """
    count, end = len(carried), len(carried) + len(stack_axes)
    if compiler and not any(carried_lod + captured_lod) and holds(condition):
        finals = compiler.run(carried, captured, entropy)
        if finals is not None:
            return finals[:count], carried_lod, _moved(finals[count:], stack_axes), []
    items: list[list[Array]] = [[] for _ in stack_axes]
    step, saved = 0, []
    while holds(condition):
        try:
            results, lods = body(carried + captured, carried_lod + captured_lod, mix(entropy, step))
        except Exception as error:
            error.add_note(f"in step {step} of the loop, counted from 0")
            raise
        carried, carried_lod, condition = results[:count], lods[:count], results[end]
        for earlier, item in zip(items, results[count:end], strict=True):
            earlier.append(unshared(item))
        if recording:
            saved.append((results[recording.results :], lods[recording.results :]))
        step += 1
    if stack_axes and not step:
        raise ValueError("it took no step, so the array that it fills is empty")
    return carried, carried_lod, _moved(list(map(np.stack, items)), stack_axes), saved


def _moved(stacks: list[Array], axes: Sequence[int]) -> list[Array]:
    pairs = zip(stacks, axes, strict=True)
    return [np.moveaxis(stack, 0, axis) if axis else stack for stack, axis in pairs]


@while_loop.gradient("Carried Captured", partial="Captured")
def while_loop_grad(
    d_out: list[Any],
    d_stacked: list[Array | None],
    saved: list[Residuals],
    captured_shape: list[Any],
    entropy: int,
    body: Body,
    *,
    stack_axes: Sequence[int],
) -> tuple[list[Any], list[Any]]:
    count = len(d_out)
    by_step = [
        None if d is None else np.moveaxis(d, axis, 0)
        for d, axis in zip(d_stacked, stack_axes, strict=True)
    ]
    d_captured = [GradientSum() for _ in captured_shape]
    for step in reversed(range(len(saved))):
        d_items = [None if d is None else d[step] for d in by_step]
        found = run_reverse(body, [*d_out, *d_items, None], saved[step], mix(entropy, step))
        d_out = found[:count]
        for total, part in zip(d_captured, found[count:], strict=True):
            total.add(part)
    return d_out, [total.result() for total in d_captured]
