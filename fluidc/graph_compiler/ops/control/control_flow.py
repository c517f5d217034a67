"""What the operators that have a body share: `scan`, `while_loop`, `if` and `map`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.registry import operator
from fluidc.graph_compiler.ops.values import Array, Lod, describe
from fluidc.runtime import arrays, size_tensors

# (values, their LoDs, entropy) -> (results, their LoDs). Captured values come last.
Body = Callable[[Sequence[Any], Sequence[Lod], int], tuple[list[Any], list[Lod]]]
# What one step of a body kept for its gradient, with LoDs.
Residuals = tuple[list[Any], list[Lod]]


class Recording(NamedTuple):
    """How a body is differentiated. It returns residuals after `results` proper results."""

    results: int
    # The positions of the results that get a gradient.
    seeded: frozenset[int]
    # The params and captured values whose gradients are wanted.
    sources: frozenset[object]
    # The names of the variables that no gradient passes through.
    stopped: frozenset[str]


def holds(condition: Any) -> bool:
    if not arrays.is_tensor(condition) or condition.size != 1 or condition.dtype != bool:
        raise ValueError(f"the condition must be one bool, but is {describe(condition)}")
    is_known = size_tensors.items_of(condition) is not None
    if not is_known and not condition.buffer.is_input:
        # All that follows would be traced once for each way through the branches.
        raise NoCompiledForm("its condition is computed")
    return bool(condition.item())


@operator("pause", "X*", "Out*", effects=True, internal=True)
def pause(x: list[Array]) -> None:
    """A run hands X to its caller, and is resumed with Out. See `compiling.Function`."""
    raise AssertionError("only a graph's top level can pause")


def run_reverse(
    body_gradient: Body, d_results: list[Any], residuals: Residuals, entropy: int
) -> list[Any]:
    """The gradients of one step's params, followed by those of its captured values."""
    values, lods = residuals
    no_lods: list[Lod] = [()] * len(d_results)
    return body_gradient(d_results + values, no_lods + lods, entropy)[0]


@operator("private_copy", lod="X", internal=True, native=True)
def private_copy(x: Array) -> Array:
    return arrays.copy_into(arrays.empty(x.shape, x.dtype), x)
