"""Making variables and constants, and copying or converting them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fluidc.errors import UnsupportedError
from fluidc.fluid_api.layers.builder import Inputs, Layer, check_variable, current_block, emit
from fluidc.fluid_api.layers.integers import Integers, attribute_and_inputs
from fluidc.fluid_api.params.initializer import ConstantInitializer, Initializer
from fluidc.fluid_api.params.param_attr import ParamAttr
from fluidc.fluid_api.programs import quirks
from fluidc.fluid_api.programs.defaults import default_main_program, default_startup_program
from fluidc.fluid_api.programs.variable import Variable, normal_shape
from fluidc.graph_compiler.dtypes import FLOATS, VarType, as_var_type

__all__ = [
    "arange",
    "assign",
    "autoincreased_step_counter",
    "cast",
    "create_global_var",
    "create_parameter",
    "create_tensor",
    "diag",
    "eye",
    "fill_constant",
    "fill_constant_batch_size_like",
    "full",
    "full_like",
    "linspace",
    "ones",
    "ones_like",
    "range",
    "zeros",
    "zeros_like",
]

_LONG_INTEGERS = (VarType.INT32, VarType.INT64)


def write(
    layer: Layer, type: str, inputs: Inputs, attrs: Mapping[str, Any], out: Variable | None
) -> Variable:
    """Append an operator that writes to `out`, if given, which keeps its `stop_gradient`.

    A constant that a loop or a branch overwrites is how they hand a value out, so gradients follow.
    """
    result = layer.op(type, inputs, attrs, {"Out": out})
    is_handed_out = result.is_placeholder and result.block is not current_block()
    if is_handed_out and result.dtype in FLOATS and not quirks.active.trains_by_fluids_rules:
        sources = map(current_block().visible_var, current_block().ops[-1].input_arg_names)
        if not all(source.stop_gradient for source in sources):
            result.stop_gradient = False
    return result


def carry(value: Variable, target: Variable) -> None:
    """Hand a value out of a branch or to a loop's next step. Unlike `assign`, gradients follow."""
    assign(value, target)
    if target.dtype in FLOATS and not value.stop_gradient:
        target.stop_gradient = False


def constant(
    layer: Layer, type: str, inputs: Inputs, attrs: Mapping[str, Any], out: Variable | None = None
) -> Variable:
    """Append an operator whose result has no gradient. As in Fluid, that goes for `out` too."""
    result = layer.op(type, inputs, attrs, {"Out": out})
    result.stop_gradient = True
    result.is_placeholder = not result.persistable
    return result


def shape_arguments(layer: Layer, shape: Integers) -> tuple[list[int], dict[str, Any]]:
    """The `shape` attribute and the inputs for a shape that may be, or hold, variables."""
    return attribute_and_inputs(layer, "shape", shape, "ShapeTensor", "ShapeTensorList")


def value_attributes(value: Any, dtype: Any) -> dict[str, Any]:
    """The attributes that give `value` exactly, as a number of `dtype`."""
    code = as_var_type(dtype)
    exact = float(value) if code in FLOATS or code == VarType.BOOL else int(value)
    return {"dtype": int(code), "value": float(exact), "str_value": repr(exact)}


def check_device(device: str | None) -> None:
    if device not in (None, "cpu"):
        raise UnsupportedError(f"fluidc computes on the CPU, but device is {device!r}")


def _as_tensor(number: float | Variable, dtype: Any) -> Variable:
    if not isinstance(number, Variable):
        return fill_constant([1], dtype, number)
    return number if number.dtype == as_var_type(dtype) else cast(number, dtype)


def create_tensor(dtype: Any, name: str | None = None, persistable: bool = False) -> Variable:
    """A variable without a value, for `assign` to write to.

    Args:
        dtype: The dtype that it is declared with.
        persistable: Whether the scope keeps its value from run to run.

    Returns:
        A variable of the current block, which takes its shape from what is written to it.
    """
    name = Layer("create_tensor", name).name
    return current_block().create_var(name, dtype=dtype, persistable=persistable)


def create_parameter(
    shape: Sequence[int],
    dtype: Any,
    name: str | None = None,
    attr: Any = None,
    is_bias: bool = False,
    default_initializer: Initializer | None = None,
) -> Variable:
    """A trainable tensor, like `nn.Parameter`, which the startup program initializes.

    Args:
        shape: A list of known sizes.
        dtype: Its dtype, such as `"float32"`.
        name: The parameter's name if there is no `attr`. Otherwise it is only the prefix of a
            generated name, for an `attr` that has none.
        attr: A `ParamAttr`, a name or an initializer. A name that was used before gives the same
            parameter.
        is_bias: Whether it starts as zeros by default, and not by `Xavier`. Integers always do.
        default_initializer: The initializer to use instead, unless `attr` has one.

    Returns:
        The parameter.

    Example:
        >>> start = fluid.initializer.Constant(0.5)
        >>> run(layers.create_parameter([2], "float32", default_initializer=start)).tolist()
        [0.5, 0.5]
    """
    attr = ParamAttr(name=name) if attr is None else attr
    layer = Layer("create_parameter", name)
    return layer.parameter(attr, shape, dtype, is_bias, default_initializer)


def create_global_var(
    shape: Sequence[int],
    value: float,
    dtype: Any,
    persistable: bool = False,
    force_cpu: bool = False,
    name: str | None = None,
) -> Variable:
    """A variable of the global block, which the startup program fills with `value`.

    Args:
        shape: A list of known sizes.
        value: The number that every element starts as.
        dtype: Its dtype, such as `"float32"`.
        persistable: Whether it is state, like a PyTorch buffer: what one run writes the next one
            reads, and it is saved with the other persistable variables.
        force_cpu: A hint, without effect.

    Returns:
        The variable. It has `stop_gradient` set.
    """
    declaration = {"shape": shape, "dtype": dtype, "stop_gradient": True}
    block, startup = default_main_program().global_block(), default_startup_program().global_block()
    variable = block.create_var(name, persistable=persistable, **declaration)
    twin = startup.create_var(variable.name, persistable=True, **declaration)
    ConstantInitializer(value)(twin, startup)
    return variable


def autoincreased_step_counter(
    counter_name: str | None = None, begin: int = 1, step: int = 1
) -> Variable:
    """A counter of runs, which starts at `begin - 1` and grows by `step` before each run.

    Args:
        counter_name: By default `@STEP_COUNTER@`. If the program already has a variable of this
            name, it is returned, and `begin` and `step` have no effect.
        begin: The value in the first run, if `step` is 1.
        step: What each run adds.

    Returns:
        A persistable int64 `[1]`.
    """
    name, block = counter_name or "@STEP_COUNTER@", default_main_program().global_block()
    if not block.has_var(name):
        counter = create_global_var([1], begin - 1, "int64", persistable=True, name=name)
        block.insert_op(0, "increment", {"X": counter}, {"Out": counter}, {"step": float(step)})
    return block.var(name)


def assign(input: Variable | np.ndarray[Any, Any], output: Variable | None = None) -> Variable:
    """Copy a variable or a NumPy array to `output`, or else to a new variable.

    Args:
        input: A variable, or an array, which becomes a constant of its own dtype. Lists and numbers
            are refused.
        output: The variable to overwrite. It keeps its `stop_gradient`, unless it has that only as
            a constant, such as `zeros`, and is overwritten in a loop or a branch.

    Returns:
        `output` or the new variable, with the shape, dtype and LoD of `input`.

    Example:
        >>> run(layers.assign(np.array([[1, 2]])) * 2).tolist()
        [[2, 4]]
    """
    layer = Layer("assign")
    if isinstance(input, Variable):
        return write(layer, "assign", {"X": input}, {}, output)
    if not isinstance(input, np.ndarray):
        raise TypeError(
            f"assign: input must be a Variable or a NumPy array, but is a {type(input).__name__}"
        )
    dtype = as_var_type(input.dtype)
    kinds = {VarType.BOOL: "bool", VarType.INT64: "int64", **dict.fromkeys(FLOATS, "fp32")}
    values = input.flatten().astype(np.int32) if dtype == VarType.BOOL else input.flatten()
    attrs = {"shape": list(input.shape), "dtype": int(dtype)}
    attrs[kinds.get(dtype, "int32") + "_values"] = values
    return layer.op("assign_value", {}, attrs, {"Out": output})


def cast(x: Variable, dtype: Any) -> Variable:
    """`x` in another dtype, as from `x.astype(dtype)`.

    Floats become integers by cutting off toward zero, and any number but 0 becomes true.

    Args:
        x: A tensor of any shape and dtype.
        dtype: The dtype of the result, such as `"float32"` or `np.int64`.

    Returns:
        A tensor with the shape and LoD of `x`.

    Example:
        >>> x = fluid.data("x", [3])
        >>> run(layers.cast(x, "int64"), x=[-1.7, 0.2, 2.9]).tolist()
        [-1, 0, 2]
    """
    in_dtype = int(check_variable(x, "x", "cast").dtype)
    return emit("cast", {"X": x}, in_dtype=in_dtype, out_dtype=int(as_var_type(dtype)))


def _fill(
    layer: Layer, shape: Integers, dtype: Any, value: float | Variable, out: Variable | None
) -> Variable:
    out = layer.variable() if out is None else out
    sizes, inputs = shape_arguments(layer, shape)
    if isinstance(value, Variable):
        inputs, value = {**inputs, "ValueTensor": value}, 0
    attrs = {"shape": sizes, **value_attributes(value, dtype)}
    return constant(layer, "fill_constant", inputs, attrs, out)


def fill_constant(
    shape: Integers,
    dtype: Any,
    value: float | Variable,
    force_cpu: bool = False,
    out: Variable | None = None,
) -> Variable:
    """A tensor in which every element is `value`.

    Args:
        shape: A list of sizes, each an integer or an integer `[1]` variable; or one integer vector.
            An empty list means `[1]`.
        dtype: The dtype of the result, such as `"float32"` or `np.int64`.
        value: A number, or a variable of one element, which gets no gradient.
        force_cpu: A hint, without effect.
        out: A variable to write the result to, instead of a new one.

    Returns:
        A tensor of `shape` and `dtype`. It has `stop_gradient` set, even if it is `out`.

    Example:
        >>> run(layers.fill_constant([2, 3], "int64", 7)).tolist()
        [[7, 7, 7], [7, 7, 7]]
    """
    return _fill(Layer("fill_constant"), shape, dtype, value, out)


def fill_constant_batch_size_like(
    input: Variable,
    shape: Sequence[int],
    dtype: Any,
    value: float,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    force_cpu: bool = False,
) -> Variable:
    """A tensor full of `value`, which takes one size, usually the batch's, from `input`.

    Args:
        input: The tensor whose size is read. The first size of a LoD tensor counts as its number of
            sequences.
        shape: A list of integers, whose entry `output_dim_idx` is replaced.
        dtype: The dtype of the result, such as `"float32"` or `np.int64`.
        value: A number.
        input_dim_idx, output_dim_idx: The size `output_dim_idx` of the result is the size
            `input_dim_idx` of `input`.
        force_cpu: A hint, without effect.

    Returns:
        A tensor of that shape, without LoD. It has `stop_gradient` set.

    Example:
        >>> x = fluid.data("x", [-1, 5])
        >>> state = layers.fill_constant_batch_size_like(x, [-1, 8], "float32", 0)
        >>> run(state, x=np.ones((3, 5), "float32")).shape
        (3, 8)
    """
    kind = "fill_constant_batch_size_like"
    attrs = {"shape": list(normal_shape(shape)), **value_attributes(value, dtype)}
    attrs.update(input_dim_idx=input_dim_idx, output_dim_idx=output_dim_idx)
    return constant(Layer(kind), kind, {"Input": input}, attrs)


def zeros(shape: Integers, dtype: Any, force_cpu: bool = False) -> Variable:
    """A tensor of zeros.

    Args:
        shape: A list of sizes, each an integer or an integer `[1]` variable; or one integer vector.
        dtype: The dtype of the result, such as `"float32"` or `np.int64`.
        force_cpu: A hint, without effect.

    Returns:
        A tensor of `shape` and `dtype`. It has `stop_gradient` set.
    """
    return fill_constant(shape, dtype, 0)


def ones(shape: Integers, dtype: Any, force_cpu: bool = False) -> Variable:
    """A tensor of ones.

    Args:
        shape: A list of sizes, each an integer or an integer `[1]` variable; or one integer vector.
        dtype: The dtype of the result, such as `"float32"` or `np.int64`.
        force_cpu: A hint, without effect.

    Returns:
        A tensor of `shape` and `dtype`. It has `stop_gradient` set.
    """
    return fill_constant(shape, dtype, 1)


def zeros_like(x: Variable, out: Variable | None = None) -> Variable:
    """Zeros in the shape that `x` has in each run.

    Args:
        x: A tensor of any shape and dtype.
        out: A variable to write the result to, instead of a new one.

    Returns:
        A tensor with the shape, dtype and LoD of `x`. It has `stop_gradient` set.
    """
    return constant(Layer("zeros_like"), "fill_zeros_like", {"X": x}, {}, out)


def ones_like(x: Variable, out: Variable | None = None) -> Variable:
    """Ones in the shape that `x` has in each run.

    Args:
        x: A tensor of any shape and dtype.
        out: A variable to write the result to, instead of a new one.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return Layer("ones_like").op("fill_any_like", {"X": x}, {"value": 1.0}, {"Out": out})


def full(
    shape: Integers,
    fill_value: float | Variable,
    out: Variable | None = None,
    dtype: Any = None,
    device: str | None = None,
    stop_gradient: bool = True,
    name: str | None = None,
) -> Variable:
    """A tensor in which every element is `fill_value`.

    Args:
        shape: A list of sizes, each an integer or an integer `[1]` variable; or one integer vector.
        fill_value: A number, or a variable of one element, which gets no gradient.
        out: A variable to write the result to, instead of a new one.
        dtype: By default float32, whatever `fill_value` is.
        device: None or `"cpu"`; any other is refused.
        stop_gradient: Whether the result stops gradients.

    Returns:
        A tensor of `shape` and `dtype`.
    """
    check_device(device)
    layer = Layer("full", name)
    out = layer.variable() if out is None else out
    result = fill_constant(shape, "float32" if dtype is None else dtype, fill_value, out=out)
    result.stop_gradient = stop_gradient
    return result


def full_like(
    input: Variable,
    fill_value: float,
    out: Variable | None = None,
    dtype: Any = None,
    device: str | None = None,
    stop_gradient: bool = True,
    name: str | None = None,
) -> Variable:
    """`fill_value` in the shape that `input` has in each run.

    Args:
        input: A tensor of any shape and dtype.
        fill_value: A number.
        out: A variable to write the result to, instead of a new one.
        dtype: By default that of `input`.
        device: None or `"cpu"`; any other is refused.
        stop_gradient: Whether the result stops gradients.

    Returns:
        A tensor with the shape and LoD of `input`.
    """
    check_device(device)
    attrs = {"value": float(fill_value), "dtype": -1 if dtype is None else int(as_var_type(dtype))}
    layer = Layer("full_like", name)
    is_long = isinstance(fill_value, int | np.integer) and abs(fill_value) > 2**24
    if is_long and as_var_type(input.dtype if dtype is None else dtype) in _LONG_INTEGERS:
        # A model's file keeps the attribute as a float32, which would round it.
        zeros = layer.op("fill_any_like", {"X": input}, attrs | {"value": 0.0})
        addends = {"X": zeros, "Y": fill_constant([1], zeros.dtype, fill_value)}
        result = layer.op("elementwise_add", addends, {"axis": -1}, {"Out": out})
    else:
        result = layer.op("fill_any_like", {"X": input}, attrs, {"Out": out})
    result.stop_gradient = stop_gradient
    return result


def range(
    start: float | Variable, end: float | Variable, step: float | Variable, dtype: Any
) -> Variable:
    """The vector `start, start + step, ...`, which stops before `end`.

    Args:
        start, end, step: Numbers, or variables of one element. Each is first cast to `dtype`. The
            step may be negative, but not 0.
        dtype: The dtype of the result, such as `"float32"` or `np.int64`.

    Returns:
        `ceil((end - start) / step)` elements, or none if that is negative. The declared shape is
        `[-1]`. It has `stop_gradient` set.
    """
    return arange(start, end, step, dtype)


def arange(
    start: float | Variable,
    end: float | Variable,
    step: float | Variable = 1,
    dtype: Any = None,
    name: str | None = None,
) -> Variable:
    """The vector `start, start + step, ...`, which stops before `end`: `range` with defaults.

    Args:
        start, end, step: Numbers, or variables of one element. Each is first cast to `dtype`. The
            step may be negative, but not 0.
        dtype: By default float32, even for integer bounds.

    Returns:
        `ceil((end - start) / step)` elements, or none if that is negative. The declared shape is
        `[-1]`. It has `stop_gradient` set.
    """
    dtype = "float32" if dtype is None else dtype
    numbers = {"Start": start, "End": end, "Step": step}
    inputs = {slot: _as_tensor(number, dtype) for slot, number in numbers.items()}
    return constant(Layer("range", name), "range", inputs, {})


def linspace(
    start: float | Variable, stop: float | Variable, num: int | Variable, dtype: Any
) -> Variable:
    """`num` evenly spaced values from `start` to `stop`, both included.

    Args:
        start, stop: Numbers, or variables of one element. Each is first cast to `dtype`.
        num: A positive integer, or a variable of one.
        dtype: The dtype of the result, such as `"float32"` or `np.int64`.

    Returns:
        `[num]`, though the declared shape is `[-1]`.
    """
    inputs = {"Start": _as_tensor(start, dtype), "Stop": _as_tensor(stop, dtype)}
    return emit("linspace", {**inputs, "Num": _as_tensor(num, "int32")})


def eye(
    num_rows: int,
    num_columns: int | None = None,
    batch_shape: Sequence[int] | None = None,
    dtype: Any = "float32",
) -> Variable:
    """Identity matrices: `out[..., i, j]` is 1 where `i == j`, and 0 elsewhere.

    Args:
        num_rows: The number of rows.
        num_columns: By default `num_rows`.
        batch_shape: Positive sizes of leading axes, along which the matrix is repeated.
        dtype: The dtype of the result, such as `"float32"` or `np.int64`.

    Returns:
        `[*batch_shape, num_rows, num_columns]`. It has `stop_gradient` set.
    """
    layer, columns = Layer("eye"), num_rows if num_columns is None else num_columns
    attrs = {"num_rows": num_rows, "num_columns": columns, "dtype": int(as_var_type(dtype))}
    identity = constant(layer, "eye", {}, attrs)
    if batch_shape is None:
        return identity
    if min(normal_shape(batch_shape), default=1) < 1:
        raise ValueError(f"eye: batch_shape must be positive, but is {batch_shape}")
    batch = zeros([*batch_shape, num_rows, columns], dtype)
    return constant(layer, "elementwise_add", {"X": batch, "Y": identity}, {"axis": -1})


def diag(diagonal: Variable | np.ndarray[Any, Any]) -> Variable:
    """The matrix with `out[i, i] = diagonal[i]`, and zeros elsewhere.

    Args:
        diagonal: An `[N]` variable or NumPy array. Unlike in PyTorch, a matrix is refused.

    Returns:
        `[N, N]` of the same dtype. No gradient passes through it.
    """
    vector = diagonal if isinstance(diagonal, Variable) else assign(diagonal)
    return constant(Layer("diag"), "diag", {"Diagonal": vector}, {})
