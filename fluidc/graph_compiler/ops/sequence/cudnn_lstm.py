"""A stack of LSTMs whose weights are one vector, laid out as cuDNN does.

For each layer, and in it for each direction, come the input's matrix `[4H, D]` and the state's
`[4H, H]`. After all matrices, in the same order, come two biases `[4H]` for each. The gates are
input, forget, candidate and output.

A quantized model has these matrices and biases as a list, since each matrix has codes of its own.
"""

import math
from collections.abc import Iterator
from typing import Any

from fluidc.graph_compiler.ops.axis_rules import AxisLink, Kind, Use
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sizes import check_shape

Symbol = Any


def weight_sections(input_size: int, hidden_size: int, layers: int, directions: int) -> list[int]:
    """The sizes of the matrices and then of the biases."""
    widths = [input_size] * directions + [directions * hidden_size] * directions * (layers - 1)
    matrices = [4 * hidden_size * size for width in widths for size in (width, hidden_size)]
    return matrices + [4 * hidden_size] * len(matrices)


def _specs(
    input: Spec,
    w: list[Spec],
    *,
    input_size: int,
    hidden_size: int,
    num_layers: int,
    is_bidirec: bool,
) -> tuple[Spec, Spec, Spec]:
    directions = 2 if is_bidirec else 1
    check_shape("the input", input.shape, (-1, -1, input_size))
    sizes = [math.prod(part.shape) for part in w]
    if min(input_size, hidden_size, num_layers) < 1 or num_layers > sum(sizes):
        raise ValueError(f"cannot make {num_layers} layers of size {hidden_size} from this weight")
    sections = weight_sections(input_size, hidden_size, num_layers, directions)
    if len(w) == 1:
        check_shape("the weight", w[0].shape, (sum(sections),))
    elif sizes != sections:
        raise ValueError(f"the weight's parts must have the sizes {sections}, but have {sizes}")
    state = Spec((num_layers * directions, input.shape[1], hidden_size))
    return Spec((*input.shape[:2], directions * hidden_size)), state, state


def _direction(
    build: Any, input: Symbol, states: list[Symbol], parts: list[Symbol], reverse: bool
) -> tuple[Symbol, list[Symbol]]:
    """The outputs, and the last h and c. `parts` are the two matrices and the two biases."""
    from_input, from_state = (
        part if len(part.shape) == 2 else build("reshape", part, shape=[parts[2].shape[0], -1])
        for part in parts[:2]
    )
    bias = build("elementwise_add", *parts[2:])

    def step(inputs: list[Symbol], old: list[Symbol]) -> tuple[list[Symbol], list[Symbol]]:
        (x,), (h, c) = inputs, old
        gates = build("elementwise_add", build("matmul", x, from_input, transpose_y=True), bias)
        gates = build("elementwise_add", gates, build("matmul", h, from_state, transpose_y=True))
        admit, keep, candidate, show = build("split", gates, axis=1, num=4)
        kept = build("elementwise_mul", build("sigmoid", keep), c)
        added = build("elementwise_mul", build("sigmoid", admit), build("tanh", candidate))
        c = build("elementwise_add", kept, added)
        h = build("elementwise_mul", build("sigmoid", show), build("tanh", c))
        return [h], [h, c]

    outputs, finals = build.scan(step, [input], states, reverse=reverse)
    return outputs[0], finals


def _batch_second(use: Use) -> Iterator[AxisLink]:
    for operand in use.given("Input InitH InitC"):
        yield from use.links(operand, {1: 1}, Kind.SAMPLES)


@operator(
    "cudnn_lstm",
    "Input InitH InitC W* Cache?",
    "Out last_h last_c",
    infer=_specs,
    axes=_batch_second,
    composite=True,
)
def cudnn_lstm(
    build: Any,
    input: Symbol,
    init_h: Symbol,
    init_c: Symbol,
    w: list[Symbol],
    entropy: None,
    *,
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    is_bidirec: bool = False,
    dropout_prob: float = 0.0,
    is_test: bool = False,
    seed: int = -1,
) -> tuple[Symbol, Symbol, Symbol]:
    """Asking for `entropy` gives its dropout a random stream."""
    directions = 2 if is_bidirec else 1
    count = num_layers * directions
    for name, state in ("init_h", init_h), ("init_c", init_c):
        expected = count, input.shape[1], hidden_size
        check_shape(f"with an input of [time, batch, D], {name}", state.shape, expected)
    sections = weight_sections(input_size, hidden_size, num_layers, directions)
    parts = w if len(w) > 1 else build("split", w[0], axis=0, sections=sections)
    matrices, biases = parts[: 2 * count], parts[2 * count :]
    first_h, first_c = (build("unstack", state, axis=0, num=count) for state in (init_h, init_c))
    last_h, last_c = [], []
    for layer in range(num_layers):
        if layer and dropout_prob and not is_test:
            input = build(
                "dropout",
                input,
                dropout_prob=dropout_prob,
                dropout_implementation="upscale_in_train",
                fix_seed=seed >= 0,
                seed=seed + layer if seed >= 0 else 0,
            )
        outputs = []
        for direction in range(directions):
            place = layer * directions + direction
            own = slice(2 * place, 2 * place + 2)
            states = [first_h[place], first_c[place]]
            out, (h, c) = _direction(
                build, input, states, matrices[own] + biases[own], direction > 0
            )
            outputs.append(out)
            last_h.append(h)
            last_c.append(c)
        input = build("concat", outputs, axis=2) if is_bidirec else outputs[0]
    return input, build("stack", last_h, axis=0), build("stack", last_c, axis=0)
