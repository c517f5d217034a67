"""A loop over the first axis of some tensors, as a `scan` or, if it has one step, as that step."""

from collections.abc import Sequence

from fluidc.graph_compiler.ir.builder import ScanStep
from fluidc.onnx.importing import views
from fluidc.onnx.importing.building import Tensor, rank
from fluidc.onnx.importing.sizes import are_equal


def scanned(
    step: ScanStep,
    inputs: Sequence[Tensor],
    states: Sequence[Tensor],
    lengths: Tensor = None,
    reverse: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """As `Builder.scan`, where a step's tensors may also have no axes."""
    build = inputs[0].builder
    if lengths is None and all(are_equal(x.shape[0], 1) for x in inputs):
        outputs, finals = step([views.squeezed(x, [0]) for x in inputs], list(states))
        return [views.unsqueezed(output, [0]) for output in outputs], list(finals)
    if lengths is None and all(map(_is_flipped, inputs)):
        # This is how Keras goes backwards. The flip of the outputs usually cancels too.
        unflipped = [views.flipped(x, 0) for x in inputs]
        outputs, finals = scanned(step, unflipped, states, None, not reverse)
        return [views.flipped(output, 0) for output in outputs], finals
    scalar_inputs, scalar_states = [rank(x) == 1 for x in inputs], [not rank(x) for x in states]
    scalar_outputs: list[bool] = []

    def step_on_vectors(xs: list[Tensor], old: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        outputs, new = step(unwrapped(xs, scalar_inputs), unwrapped(old, scalar_states))
        scalar_outputs.extend(not rank(output) for output in outputs)
        return wrapped(outputs, scalar_outputs), wrapped(new, scalar_states)

    operands = wrapped(inputs, scalar_inputs), wrapped(states, scalar_states)
    outputs, finals = build.scan(step_on_vectors, *operands, lengths, reverse=reverse)
    return unwrapped(outputs, scalar_outputs), unwrapped(finals, scalar_states)


def _is_flipped(x: Tensor) -> bool:
    source, order = x.builder.untransposed(x)
    made = x.builder.made(source)
    return made.type == "flip" and made.attrs["dims"] == order[:1]


def wrapped(tensors: Sequence[Tensor], are_scalar: list[bool]) -> list[Tensor]:
    pairs = zip(tensors, are_scalar, strict=True)
    return [views.unsqueezed(x, [-1]) if is_scalar else x for x, is_scalar in pairs]


def unwrapped(tensors: Sequence[Tensor], are_scalar: list[bool]) -> list[Tensor]:
    pairs = zip(tensors, are_scalar, strict=True)
    return [views.squeezed(x, [-1]) if is_scalar else x for x, is_scalar in pairs]
