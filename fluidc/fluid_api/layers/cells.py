"""Cells: one step of a recurrence. They are written with ordinary layers, as a user's own are."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from fluidc.fluid_api.layers import utils
from fluidc.fluid_api.layers.activations import sigmoid, tanh
from fluidc.fluid_api.layers.builder import Layer, check_variable, shared_name
from fluidc.fluid_api.layers.creation import fill_constant_batch_size_like
from fluidc.fluid_api.layers.dense import matmul
from fluidc.fluid_api.layers.shaping import concat, split
from fluidc.fluid_api.layers.sharing import sharing_weights
from fluidc.fluid_api.params.param_attr import ParamAttr
from fluidc.fluid_api.programs import unique_name
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import VarType, as_var_type

__all__ = ["GRUCell", "LSTMCell", "RNNCell"]

Activation = Callable[[Variable], Variable]


def _watched(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def watched(self: Any, /, *arguments: Any, **named: Any) -> Any:
        with sharing_weights(self):
            return call(self, *arguments, **named)

    return watched


class RNNCell:
    """One step of a recurrence. Subclass it, with `call` and `state_shape`, to run in `rnn`.

    `call` is written with ordinary layers, and runs once to build the step, not once for each time
    step. Every use of one cell has the same parameters; for separate ones, make another cell.
    `cell(inputs, states)` is `cell.call(inputs, states)`.

    Example:
        >>> class Total(layers.RNNCell):
        ...     state_shape = [1]
        ...     def call(self, inputs, states):
        ...         return states + inputs, states + inputs
        >>> outputs, _ = layers.rnn(Total(), fluid.data("x", [-1, 3, 1]))
        >>> run(outputs, x=np.float32([[[1], [2], [3]]])).ravel().tolist()
        [1.0, 3.0, 6.0]
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Users call `cell.call` directly too. The built-in cells keep their parameters.
        for name in ("call", "__call__"):
            method = vars(cls).get(name)
            if inspect.isfunction(method) and cls.__module__ != __name__:
                setattr(cls, name, _watched(method))

    def call(self, inputs: Any, states: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Build one step.

        Args:
            inputs: The step's `[batch, ...]` variable, or a nested list, tuple or dict of them.
            states: The states before the step, each `[batch, ...]`.
            **kwargs: The further arguments of `rnn` or `dynamic_decode`.

        Returns:
            `(outputs, new_states)`, with `new_states` nested like `states`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define call(inputs, states)")

    def __call__(self, inputs: Any, states: Any, **kwargs: Any) -> tuple[Any, Any]:
        return self.call(inputs, states, **kwargs)

    @property
    def state_shape(self) -> Any:
        """Each state's shape without the batch axis, nested like the states."""
        raise NotImplementedError(
            f"{type(self).__name__} must define state_shape, or be given initial states"
        )

    @property
    def state_dtype(self) -> Any:
        """The states' dtype, or one for each state."""
        raise NotImplementedError(f"{type(self).__name__} does not define state_dtype")

    def get_initial_states(
        self,
        batch_ref: Any,
        shape: Any = None,
        dtype: Any = None,
        init_value: float = 0,
        batch_dim_idx: int = 0,
    ) -> Any:
        """Constant states for a batch.

        Args:
            batch_ref: A variable that has the batch's size. Of a nest, the first one counts.
            shape: Each state's shape without the batch axis. By default `state_shape`.
            dtype: One dtype, or one for each state. By default `state_dtype`; without that, float64
                if `batch_ref` is float64, and else float32.
            init_value: The value of every element.
            batch_dim_idx: The batch axis of `batch_ref`.

        Returns:
            A `[batch, *shape]` variable for each state, nested like `shape`.
        """
        reference = check_variable(utils.flatten(batch_ref)[0], "batch_ref", "get_initial_states")
        shapes = _as_leaves(self.state_shape if shape is None else shape)
        if dtype is None:
            try:
                dtype = self.state_dtype
            except NotImplementedError:
                dtype = "float64" if reference.dtype == VarType.FP64 else "float32"

        def filled(leaf: _Shape, leaf_dtype: Any) -> Variable:
            sizes = leaf.sizes if leaf.sizes[:1] == [-1] else [-1, *leaf.sizes]
            return fill_constant_batch_size_like(
                reference, sizes, leaf_dtype, init_value, input_dim_idx=batch_dim_idx
            )

        dtypes = utils.flatten(dtype)
        leaves = utils.flatten(shapes)
        dtypes = dtypes * len(leaves) if len(dtypes) == 1 else dtypes
        if len(dtypes) != len(leaves):
            raise ValueError(f"there are {len(leaves)} states, but {len(dtypes)} dtypes")
        return utils.pack_sequence_as(shapes, list(map(filled, leaves, dtypes)))


class _Shape:
    """A shape, wrapped so that it counts as one leaf of a nested structure."""

    def __init__(self, sizes: Any) -> None:
        self.sizes = [int(size) for size in sizes]


def _as_leaves(shapes: Any) -> Any:
    if hasattr(shapes, "__index__"):
        return _Shape([shapes])
    if isinstance(shapes, dict):
        return type(shapes)((key, _as_leaves(value)) for key, value in shapes.items())
    if not isinstance(shapes, list | tuple):
        raise TypeError(f"state_shape must hold lists of integers, but has {shapes!r}")
    if all(hasattr(size, "__index__") for size in shapes) and not hasattr(shapes, "_fields"):
        return _Shape(shapes)
    return utils.pack_sequence_as(
        type(shapes)(*shapes._fields)
        if hasattr(shapes, "_fields")
        else type(shapes)([0] * len(shapes)),
        list(map(_as_leaves, shapes)),
    )


def renamed(attr: Any, suffix: str) -> Any:
    """A ParamAttr for one of several parameters: a name that it has gains `suffix`."""
    attr = ParamAttr.to_attr(attr)
    if isinstance(attr, ParamAttr) and attr.name:
        attr = copy.copy(attr)
        attr.name += suffix
    return attr


class _Unit:
    """What the GRU and the LSTM share: affine maps of `[x, h]`, made on the first call."""

    # Each map's name suffix and its width, in hidden sizes.
    _maps: tuple[tuple[str, int], ...]
    _kind: str

    def __init__(
        self,
        name_scope: str,
        hidden_size: int,
        param_attr: Any = None,
        bias_attr: Any = None,
        gate_activation: Activation | None = None,
        activation: Activation | None = None,
        dtype: Any = "float32",
    ) -> None:
        if (
            isinstance(hidden_size, bool)
            or not hasattr(hidden_size, "__index__")
            or hidden_size < 1
        ):
            raise TypeError(f"hidden_size must be a positive integer, but is {hidden_size!r}")
        if as_var_type(dtype) not in (VarType.FP32, VarType.FP64):
            raise TypeError(f"a cell's dtype must be float32 or float64, but is {dtype}")
        for function in (gate_activation, activation):
            if function is not None and not callable(function):
                raise TypeError(f"an activation must be a function, but is {function!r}")
        self._name = unique_name.generate(f"{name_scope}/{self._kind}")
        self._hidden_size, self._dtype = int(hidden_size), dtype
        self._param_attr, self._bias_attr = param_attr, bias_attr
        self._gate, self._activation = gate_activation or sigmoid, activation or tanh
        self._parameters: dict[str, Variable] = {}

    def full_name(self) -> str:
        """The unit's unique name, with which the names of its unnamed parameters begin."""
        return self._name

    def parameters(self) -> list[Variable]:
        """The weights and then the biases. There are none before the first call."""
        return list(self._parameters.values())

    def _declare(self, x: Variable, *states: Variable) -> None:
        for state in states:
            shape = check_variable(state, "states", self._kind).shape
            if shape[-1:] not in ((self._hidden_size,), (-1,)):
                raise ValueError(f"{self._kind}: states must be {self._hidden_size} wide: {state}")
        if len(check_variable(x, "inputs", self._kind).shape) != 2 or x.shape[1] < 0:
            raise ValueError(f"{self._kind}: a step's input must be [batch, known size]: {x}")
        if x.dtype != as_var_type(self._dtype):
            raise TypeError(
                f"{self._kind}: the cell's dtype is {self._dtype}, but its input is {x}"
            )
        layer = Layer(self._kind, self._name)
        for role, attr in (("weight", self._param_attr), ("bias", self._bias_attr)):
            for suffix, gates in self._maps if role == "weight" or attr is not False else ():
                shape = (x.shape[1] + self._hidden_size, gates * self._hidden_size)[
                    role == "bias" :
                ]
                own = copy.copy(renamed(attr, suffix))
                known = self._parameters.get(role + suffix)
                if known is not None:
                    # Declaring it again checks its shape, and brings it into a later program.
                    own.name = shared_name(known)
                self._parameters[role + suffix] = layer.parameter(
                    own, shape, self._dtype, is_bias=role == "bias", is_repeat=known is not None
                )

    def _affine(self, suffix: str, x: Variable, h: Variable) -> Variable:
        out = matmul(concat([x, h], 1), self._parameters["weight" + suffix])
        bias = self._parameters.get("bias" + suffix)
        return out if bias is None else out + bias


class BasicGRUUnit(_Unit):
    """One GRU step, called as `hidden = unit(input, pre_hidden)`.

    `GRUCell` has the equations and the parameters. The first call makes them, and later calls share
    them.

    Args:
        name_scope: The start of the unnamed parameters' names.
        hidden_size: The width of the state.
        param_attr, bias_attr, gate_activation, activation, dtype: As for `GRUCell`.
    """

    _maps, _kind = (("_gate", 2), ("_candidate", 1)), "BasicGRUUnit"

    def forward(self, input: Variable, pre_hidden: Variable) -> Variable:
        """Build one step, as calling the unit does.

        Args:
            input: `[batch, D]`, with a known D.
            pre_hidden: `[batch, hidden_size]`.

        Returns:
            The new state, `[batch, hidden_size]`.
        """
        self._declare(input, pre_hidden)
        reset, update = split(self._gate(self._affine("_gate", input, pre_hidden)), 2, 1)
        candidate = self._activation(self._affine("_candidate", input, reset * pre_hidden))
        return update * pre_hidden + (1 - update) * candidate

    def __call__(self, input: Variable, pre_hidden: Variable) -> Variable:
        return self.forward(input, pre_hidden)


class BasicLSTMUnit(_Unit):
    """One LSTM step, called as `hidden, cell = unit(input, pre_hidden, pre_cell)`.

    `LSTMCell` has the equations and the parameters. The first call makes them, and later calls
    share them.

    Args:
        name_scope: The start of the unnamed parameters' names.
        hidden_size: The width of each state.
        param_attr, bias_attr, gate_activation, activation, forget_bias, dtype: As for `LSTMCell`.
    """

    _maps, _kind = (("", 4),), "BasicLSTMUnit"

    def __init__(
        self,
        name_scope: str,
        hidden_size: int,
        param_attr: Any = None,
        bias_attr: Any = None,
        gate_activation: Activation | None = None,
        activation: Activation | None = None,
        forget_bias: float = 1.0,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(
            name_scope, hidden_size, param_attr, bias_attr, gate_activation, activation, dtype
        )
        self._forget_bias = float(forget_bias)

    def forward(
        self, input: Variable, pre_hidden: Variable, pre_cell: Variable
    ) -> tuple[Variable, Variable]:
        """Build one step, as calling the unit does.

        Args:
            input: `[batch, D]`, with a known D.
            pre_hidden, pre_cell: h and c, each `[batch, hidden_size]`.

        Returns:
            The new `(h, c)`.
        """
        self._declare(input, pre_hidden, pre_cell)
        write, candidate, forget, read = split(self._affine("", input, pre_hidden), 4, 1)
        kept = pre_cell * self._gate(forget + self._forget_bias)
        cell = kept + self._gate(write) * self._activation(candidate)
        return self._activation(cell) * self._gate(read), cell

    def __call__(
        self, input: Variable, pre_hidden: Variable, pre_cell: Variable
    ) -> tuple[Variable, Variable]:
        return self.forward(input, pre_hidden, pre_cell)


class GRUCell(RNNCell):
    """A GRU step, for `rnn` and the decoders.

    The input `x` is `[batch, D]`. The state `h` is `[batch, H]`, and is the output too::

        r, u = gate_activation([x, h] @ W_gate + b_gate)
        c = activation([x, r * h] @ W_candidate + b_candidate)
        h = u * h + (1 - u) * c

    `r` scales `h` before the product, where PyTorch's GRU scales the product. The first call makes
    the parameters, and later calls share them.

    Args:
        hidden_size: H.
        param_attr: For `W_gate`, `[D + H, 2 * H]`, and `W_candidate`, `[D + H, H]`. A name gains
            the suffixes `_gate` and `_candidate`.
        bias_attr: Likewise for the biases, `[2 * H]` and `[H]`. False leaves them out.
        gate_activation: A function of a variable, not a name. By default `layers.sigmoid`.
        activation: Likewise; by default `layers.tanh`.
        dtype: float32 or float64. The input must have it.

    Example:
        >>> cell = layers.GRUCell(16)
        >>> outputs, h = layers.rnn(cell, fluid.data("x", [-1, 5, 8]))
        >>> outputs.shape, h.shape
        ((-1, 5, 16), (-1, 16))
    """

    def __init__(
        self,
        hidden_size: int,
        param_attr: Any = None,
        bias_attr: Any = None,
        gate_activation: Activation | None = None,
        activation: Activation | None = None,
        dtype: Any = "float32",
        name: str = "GRUCell",
    ) -> None:
        self.hidden_size, self.dtype = hidden_size, dtype
        self.gru_unit = BasicGRUUnit(
            name, hidden_size, param_attr, bias_attr, gate_activation, activation, dtype
        )

    def call(self, inputs: Variable, states: Variable) -> tuple[Variable, Variable]:  # type: ignore[override]
        """Build one step.

        Args:
            inputs: `[batch, D]`, with a known D.
            states: h, `[batch, hidden_size]`.

        Returns:
            `(h, h)`, the new state as both output and state.
        """
        hidden = self.gru_unit(inputs, states)
        return hidden, hidden

    @property
    def state_shape(self) -> list[int]:
        """`[hidden_size]`."""
        return [self.hidden_size]

    @property
    def state_dtype(self) -> Any:
        """The cell's `dtype`."""
        return self.dtype


class LSTMCell(RNNCell):
    """An LSTM step, for `rnn` and the decoders.

    The input `x` is `[batch, D]`. The states `[h, c]` are each `[batch, H]`, and the output is
    `h`::

        i, j, f, o = [x, h] @ W + b
        c = c * gate_activation(f + forget_bias) + gate_activation(i) * activation(j)
        h = activation(c) * gate_activation(o)

    PyTorch orders these columns `i, f, j, o`. The first call makes the parameters, and later calls
    share them.

    Args:
        hidden_size: H.
        param_attr: For `W`, `[D + H, 4 * H]`.
        bias_attr: For `b`, `[4 * H]`. False leaves it out.
        gate_activation: A function of a variable, not a name. By default `layers.sigmoid`.
        activation: Likewise; by default `layers.tanh`.
        forget_bias: A constant added in every step. It is not part of `b`.
        dtype: float32 or float64. The input must have it.

    Example:
        >>> cell = layers.LSTMCell(16)
        >>> outputs, (h, c) = layers.rnn(cell, fluid.data("x", [-1, 5, 8]))
        >>> outputs.shape, h.shape, c.shape
        ((-1, 5, 16), (-1, 16), (-1, 16))
    """

    def __init__(
        self,
        hidden_size: int,
        param_attr: Any = None,
        bias_attr: Any = None,
        gate_activation: Activation | None = None,
        activation: Activation | None = None,
        forget_bias: float = 1.0,
        dtype: Any = "float32",
        name: str = "LSTMCell",
    ) -> None:
        self.hidden_size, self.dtype = hidden_size, dtype
        self.lstm_unit = BasicLSTMUnit(
            name,
            hidden_size,
            param_attr,
            bias_attr,
            gate_activation,
            activation,
            forget_bias,
            dtype,
        )

    def call(self, inputs: Variable, states: Any) -> tuple[Variable, list[Variable]]:  # type: ignore[override]
        """Build one step.

        Args:
            inputs: `[batch, D]`, with a known D.
            states: `[h, c]`, each `[batch, hidden_size]`.

        Returns:
            `(h, [h, c])`, with the new states.
        """
        if not isinstance(states, list | tuple) or len(states) != 2:
            raise TypeError(f"LSTMCell: states must be a pair [h, c], but is {states!r}")
        hidden, cell = self.lstm_unit(inputs, *states)
        return hidden, [hidden, cell]

    @property
    def state_shape(self) -> list[list[int]]:
        """`[[hidden_size], [hidden_size]]`, for h and c."""
        return [[self.hidden_size], [self.hidden_size]]

    @property
    def state_dtype(self) -> Any:
        """The cell's `dtype`."""
        return self.dtype
