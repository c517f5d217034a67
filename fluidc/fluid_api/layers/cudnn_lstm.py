"""The stacked LSTM that Fluid runs on GPUs alone."""

from fluidc.fluid_api.layers.builder import Layer, check_variable
from fluidc.fluid_api.layers.integers import integer
from fluidc.fluid_api.params.initializer import Initializer
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.ops.sequence.cudnn_lstm import weight_sections

__all__ = ["lstm"]


def lstm(
    input: Variable,
    init_h: Variable,
    init_c: Variable,
    max_len: int,
    hidden_size: int,
    num_layers: int,
    dropout_prob: float = 0.0,
    is_bidirec: bool = False,
    is_test: bool = False,
    name: str | None = None,
    default_initializer: Initializer | None = None,
    seed: int = -1,
) -> tuple[Variable, Variable, Variable]:
    """Stacked LSTMs over a time-major batch, with the equations of PyTorch's `nn.LSTM`.

    It takes no lengths, so padding counts as input. All weights are one vector in cuDNN's order, so
    a checkpoint from a GPU loads: for each layer and direction, the input's matrix,
    `[4 * H, width]`, and the state's, `[4 * H, H]`; after all of those, two biases `[4 * H]` for
    each. The gates are input, forget, candidate and output.

    Args:
        input: `[time, batch, D]` floats.
        init_h, init_c: The first states, each `[num_layers * directions, batch, H]`.
        max_len: A hint without effect, which only sized cuDNN's buffers.
        hidden_size: H.
        num_layers: The height of the stack.
        dropout_prob: For dropout between layers, which scales up in training.
        is_bidirec: Two directions, whose outputs are joined after each layer.
        is_test: Leave dropout out.
        default_initializer: For the whole vector of weights and biases. By default `Xavier`.
        seed: Any from 0 up gives dropout the same masks in every run.

    Returns:
        The outputs, `[time, batch, directions * H]`, and the last h and c, shaped like `init_h`.
    """
    layer, shape = Layer("cudnn_lstm", name), check_variable(input, "input", "lstm").shape
    hidden = integer(hidden_size, "hidden_size", "lstm")
    depth = integer(num_layers, "num_layers", "lstm")
    if len(shape) != 3 or min(shape[2], hidden, depth) < 1:
        raise ValueError(
            "lstm: input must be [time, batch, D], and hidden_size and num_layers positive, "
            f"but they are {input}, {hidden} and {depth}"
        )
    if not 0 <= dropout_prob <= 1:
        raise ValueError(f"lstm: dropout_prob must be in [0, 1], but is {dropout_prob}")
    size = sum(weight_sections(shape[2], hidden, depth, 2 if is_bidirec else 1))
    weight = layer.parameter(None, [size], input.dtype, default_initializer=default_initializer)
    attrs = {
        "input_size": shape[2],
        "hidden_size": hidden,
        "num_layers": depth,
        "is_bidirec": bool(is_bidirec),
        "dropout_prob": float(dropout_prob),
        "is_test": bool(is_test),
        "seed": integer(seed, "seed", "lstm"),
    }
    inputs = {"Input": input, "InitH": init_h, "InitC": init_c, "W": weight}
    return layer.op("cudnn_lstm", inputs, attrs)
