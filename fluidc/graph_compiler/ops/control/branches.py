"""A choice between two bodies. They have no params, and give a value for each output."""

import math
from typing import Any, NamedTuple

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.algebra.pointwise import where
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.axis_rules import element_wise
from fluidc.graph_compiler.ops.control.control_flow import (
    Body,
    Recording,
    Residuals,
    holds,
    run_reverse,
)
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.values import Array, Lod


class _Taken(NamedTuple):
    is_first: bool
    residuals: Residuals


@operator("conditional_block", "Cond Input*?", "Out*", spare="Scope")
def conditional_block(*, sub_block: int, is_scalar_condition: bool = False) -> None:
    """One side of an `if` as a program holds it: its block runs if Cond is true."""
    raise AssertionError("lowering replaces this operator")


@operator("if", "Condition Captured*?", "Out* Out.lod* saved", internal=True, native=True)
def branch(
    condition: Array,
    captured: list[Any],
    captured_lod: list[Lod],
    entropy: int,
    body: Body,
    else_body: Body,
    recording: Recording | None,
) -> tuple[list[Any], list[Lod], _Taken | None]:
    """A result may be None: a variable that only the other side writes."""
    is_first = holds(condition)
    results, lods = (body if is_first else else_body)(captured, captured_lod, entropy)
    if recording is None:
        return results, lods, None
    count = recording.results
    return results[:count], lods[:count], _Taken(is_first, (results[count:], lods[count:]))


@branch.gradient("Captured", partial="Captured")
def branch_grad(
    d_out: list[Any], saved: _Taken, entropy: int, body: Body, else_body: Body
) -> list[Any]:
    return run_reverse(body if saved.is_first else else_body, d_out, saved.residuals, entropy)


def _like_first(x: list[Spec]) -> Spec:
    return Spec(x[0].shape, x[0].dtype, x[0].lod_level)


@operator(
    "select_input", "X* Mask", "Out Out.lod", infer=_like_first, axes=element_wise(), native=True
)
def select_input(x: list[Array], x_lod: list[Lod], mask: Array) -> tuple[Array, Lod]:
    """How a `cond` that Paddle saved picks its result."""
    choice = int(mask.item())
    if not 0 <= choice < len(x) or x[choice] is None:
        raise ValueError(f"Mask is {choice}, but no branch with that number has run")
    return x[choice], x_lod[choice]


@select_input.gradient("X")
def select_input_grad(x_shape: list[Any], mask: Array, d_out: Array) -> list[Array | None]:
    return [d_out if position == mask.item() else None for position in range(len(x_shape))]


@select_input.row_rule(any_dtype=True)
def select_input_rows(x: list[Term], mask: Term) -> Term:
    if len(x) != 2 or mask.dtype != bool or math.prod(map(mask.region.actual, mask.shape)) != 1:
        raise NoCompiledForm("it does not choose between two values by one bool")
    if mask.has_rows:
        x = [option.per_row() for option in x]
    if (x[0].shape, x[0].dtype) != (x[1].shape, x[1].dtype):
        raise NoCompiledForm("its sides differ in shape or in dtype")
    sizes = mask.shape[:1] + (1,) * (x[0].ndim - 1)
    return where(mask.reshape(sizes), x[1], x[0]).seen_as(x[0].dtype)
