"""`While` and branches. Both are lowered to `loop`, which runs a compiled body."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.control.gradients import GradientSum
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.values import Array, Lod, describe
from fluidc.runtime import arrays, size_tensors
from fluidc.runtime.keys import mix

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


class WhileRunner(Protocol):
    def run(self, carried: list[Any], captured: list[Any], entropy: int) -> list[Any] | None:
        """The last carried values from native code; None if the general path must run."""


@operator("while", "X*? Condition", "Out*", spare="StepScopes")
def while_block(*, sub_block: int, is_test: bool = False) -> None:
    """Runs its block until Condition is false."""
    raise AssertionError("lowering replaces this operator")


@operator("conditional_block", "Cond Input*?", "Out*", spare="Scope")
def conditional_block(*, sub_block: int, is_scalar_condition: bool = False) -> None:
    """Runs its block once if Cond is true."""
    raise AssertionError("lowering replaces this operator")


def _holds(condition: Any) -> bool:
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


@operator(
    "loop", "Condition Carried*? Captured*?", "Out* Out.lod* saved", internal=True, native=True
)
def loop(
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
    once: bool,
    unread: Sequence[int] = (),
) -> tuple[list[Any], list[Lod], list[Residuals]]:
    """`body` maps the carried values to new ones and the next condition; a branch takes none.

    Nothing outside reads the results at the positions `unread`.
    """
    if compiler and not any(carried_lod + captured_lod) and _holds(condition):
        finals = compiler.run(carried, captured, entropy)
        if finals is not None:
            return finals, carried_lod, []
    count, step, saved = len(carried), 0, []
    while _holds(condition):
        given, lods = (
            (captured, captured_lod) if once else (carried + captured, carried_lod + captured_lod)
        )
        try:
            results, result_lods = body(given, lods, mix(entropy, step))
        except Exception as error:
            if not once:
                error.add_note(f"in step {step} of the loop, counted from 0")
            raise
        carried, carried_lod, step = results[:count], result_lods[:count], step + 1
        if recording:
            saved.append((results[recording.results :], result_lods[recording.results :]))
        if once:
            break
        condition = results[count]
    return carried, carried_lod, saved


def run_reverse(
    body_gradient: Body, d_results: list[Any], residuals: Residuals, entropy: int
) -> list[Any]:
    """The gradients of one step's params, followed by those of its captured values."""
    values, lods = residuals
    no_lods: list[Lod] = [()] * len(d_results)
    return body_gradient(d_results + values, no_lods + lods, entropy)[0]


@loop.gradient("Carried Captured", partial="Captured")
def loop_grad(
    d_out: list[Any],
    saved: list[Residuals],
    captured_shape: list[Any],
    entropy: int,
    body: Body,
    *,
    once: bool,
) -> tuple[list[Any], list[Any]]:
    params = 0 if once else len(d_out)
    d_captured = [GradientSum() for _ in captured_shape]
    for step in reversed(range(len(saved))):
        d_results = d_out if once else [*d_out, None]
        found = run_reverse(body, d_results, saved[step], mix(entropy, step))
        d_out = [None] * len(d_out) if once else found[:params]
        for total, part in zip(d_captured, found[params:], strict=True):
            total.add(part)
    return d_out, [total.result() for total in d_captured]


def _like_first(x: list[Spec]) -> Spec:
    return Spec(x[0].shape, x[0].dtype, x[0].lod_level)


@operator("select_input", "X* Mask", "Out Out.lod", infer=_like_first, native=True)
def select_input(x: list[Array], x_lod: list[Lod], mask: Array) -> tuple[Array, Lod]:
    """How a `cond` that Paddle saved picks its result."""
    choice = int(mask.item())
    if not 0 <= choice < len(x) or x[choice] is None:
        raise ValueError(f"Mask is {choice}, but no branch with that number has run")
    return x[choice], x_lod[choice]


@select_input.gradient("X")
def select_input_grad(x_shape: list[Any], mask: Array, d_out: Array) -> list[Array | None]:
    return [d_out if position == mask.item() else None for position in range(len(x_shape))]


@operator("private_copy", lod="X", internal=True, native=True)
def private_copy(x: Array) -> Array:
    return arrays.copy_into(arrays.empty(x.shape, x.dtype), x)
