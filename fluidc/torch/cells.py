"""One of PyTorch's layers as a cell for Fluid programs."""

from __future__ import annotations

from typing import Any

from torch import nn

from fluidc.fluid_api import layers
from fluidc.fluid_api.layers.builder import emit
from fluidc.fluid_api.params.initializer import NumpyArrayInitializer
from fluidc.fluid_api.programs.defaults import default_main_program
from fluidc.fluid_api.programs.unique_name import generate
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.values import Array
from fluidc.torch import equations
from fluidc.torch.modules import KINDS, has_own_forward
from fluidc.torch.obstacles import DTYPES

_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
_CELLS = (nn.GRUCell, nn.LSTMCell, nn.RNNCell)


def as_cell(module: nn.Module, layer: int | None = None, reverse: bool = False) -> layers.RNNCell:
    """A cell for `layers.rnn` whose parameters start as copies of this module's weights.

    `module` is an `nn.GRU`, `nn.LSTM` or `nn.RNN`, or one of their cells. `layer` picks one of
    several layers, and `reverse` the second direction. An LSTM's states are `[h, c]`.
    """
    if isinstance(module, KINDS):
        mode, count, has_two = module.mode, module.num_layers, module.bidirectional
        suffix = f"_l{layer or 0}" + "_reverse" * reverse
    elif isinstance(module, _CELLS):
        mode = "GRU" if isinstance(module, nn.GRUCell) else "LSTM"
        mode = f"RNN_{module.nonlinearity.upper()}" if isinstance(module, nn.RNNCell) else mode
        count, has_two, suffix = 1, False, ""
    else:
        raise TypeError(f"as_cell takes a GRU, an LSTM or an RNN, not a {type(module).__name__}")
    if layer not in range(count) and (layer is not None or count > 1):
        raise ValueError(f"layer must be one of {list(range(count))}, but is {layer}")
    if reverse and not has_two:
        raise ValueError("reverse needs a bidirectional module")
    _check_is_plain(module)
    tensors = {name: getattr(module, name + suffix, None) for name in _NAMES}
    if (dtype := getattr(module, "weight_ih" + suffix).dtype) not in DTYPES:
        raise ValueError(f"the weights must be float32 or float64, not {dtype}")
    weights = {name: t.numpy(force=True).copy() for name, t in tensors.items() if t is not None}
    return _Cell(mode, weights, module.hidden_size)


def _check_is_plain(module: nn.Module) -> None:
    """A cell has only PyTorch's equations, and the weights as they are before any hook runs."""
    kind = next(kind for kind in (*KINDS, *_CELLS) if isinstance(module, kind))
    if has_own_forward(module, kind):
        raise ValueError(
            f"as_cell cannot follow the forward of {type(module).__name__}: if only its weights "
            f"matter, load them into an nn.{kind.__name__} and pass that"
        )
    if module._forward_pre_hooks or module._forward_hooks:
        raise ValueError(
            f"as_cell cannot run the hooks of this {type(module).__name__}: remove them first, "
            "as prune.remove and remove_weight_norm do"
        )


def _emit(type: str, *inputs: Any, **attrs: Any) -> Any:
    slots = [slot.name for slot in OPERATORS[type].inputs[: len(inputs)]]
    return emit(type, dict(zip(slots, inputs, strict=True)), **attrs)


class _Cell(layers.RNNCell):
    def __init__(self, mode: str, weights: dict[str, Array], hidden_size: int) -> None:
        self._mode, self._weights, self._hidden_size = mode, weights, hidden_size
        self._prefix = generate(mode.lower())

    @property
    def state_shape(self) -> Any:
        h = [self._weights["weight_hh"].shape[1]]
        return [h, [self._hidden_size]] if self._mode == "LSTM" else h

    @property
    def state_dtype(self) -> str:
        return self._weights["weight_hh"].dtype.name

    def call(self, inputs: Any, states: Any, **kwargs: Any) -> tuple[Any, Any]:
        if kwargs:
            raise TypeError(f"this cell takes no {sorted(kwargs)}")
        weights = equations.weights_of(list(map(self._parameter, self._weights)))
        new = equations.step(_emit, self._mode, inputs, layers.utils.flatten(states), weights)
        return new[0], layers.utils.pack_sequence_as(states, new)

    def _parameter(self, key: str) -> Variable:
        name, values = f"{self._prefix}.{key}", self._weights[key]
        block = default_main_program().global_block()
        if block.has_var(name):
            return block.var(name)
        start = NumpyArrayInitializer(values)
        return layers.create_parameter(values.shape, values.dtype, name, default_initializer=start)
