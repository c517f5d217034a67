"""Random tensors. With a `seed` other than 0, a layer draws the same numbers in every run."""

from collections.abc import Sequence
from typing import Any

from fluidc.fluid_api.layers.builder import Layer, emit
from fluidc.fluid_api.layers.creation import check_device, shape_arguments
from fluidc.fluid_api.layers.integers import Integers
from fluidc.fluid_api.layers.promotion import as_dtype
from fluidc.fluid_api.programs import quirks
from fluidc.fluid_api.programs.variable import Variable, normal_shape
from fluidc.graph_compiler.dtypes import FLOATS, VarType, as_var_type

__all__ = [
    "gaussian_random",
    "gaussian_random_batch_size_like",
    "randint",
    "randn",
    "randperm",
    "sampling_id",
    "uniform_random",
    "uniform_random_batch_size_like",
]


def _float_code(dtype: Any) -> int:
    if (code := as_var_type(dtype)) not in FLOATS:
        raise TypeError(f"dtype must be a floating-point type, but is {dtype}")
    return int(code)


def _integer_code(dtype: Any) -> int:
    if (code := as_var_type(dtype)) not in (VarType.INT32, VarType.INT64):
        raise TypeError(f"dtype must be int32 or int64, but is {dtype}")
    return int(code)


def _draw(
    type: str,
    shape: Integers,
    out: Variable | None = None,
    layer: Layer | None = None,
    **attrs: Any,
) -> Variable:
    layer = layer or Layer(type)
    sizes, inputs = shape_arguments(layer, shape)
    return layer.op(type, inputs, {"shape": sizes, **attrs}, {"Out": out})


def uniform_random(
    shape: Integers, dtype: Any = "float32", min: float = -1.0, max: float = 1.0, seed: int = 0
) -> Variable:
    """Floats drawn evenly between `min` and `max`.

    Args:
        shape: A list of sizes, each an integer or an integer `[1]` variable; or one integer vector.
        dtype: A floating-point dtype.
        min, max: The bounds, with `min <= max`. Unlike in `torch.rand`, `min` defaults to -1.
        seed: With 0, each run draws new numbers; with any other, the same ones.

    Returns:
        A tensor of `shape` and `dtype`.
    """
    code = _float_code(dtype)
    return _draw("uniform_random", shape, dtype=code, min=float(min), max=float(max), seed=seed)


def gaussian_random(
    shape: Integers, mean: float = 0.0, std: float = 1.0, seed: int = 0, dtype: Any = "float32"
) -> Variable:
    """`mean + std * z`, for standard normal draws `z`.

    Args:
        shape: A list of sizes, each an integer or an integer `[1]` variable; or one integer vector.
        mean, std: The mean and the standard deviation, as numbers.
        seed: With 0, each run draws new numbers; with any other, the same ones.
        dtype: A floating-point dtype.

    Returns:
        A tensor of `shape` and `dtype`.
    """
    code = _float_code(dtype)
    return _draw("gaussian_random", shape, dtype=code, mean=float(mean), std=float(std), seed=seed)


def _draw_for_batch(
    type: str,
    input: Variable,
    shape: Sequence[int],
    dtype: Any,
    axes: tuple[int, int],
    **attrs: Any,
) -> Variable:
    attrs.update(input_dim_idx=axes[0], output_dim_idx=axes[1], dtype=_float_code(dtype))
    return emit(type, {"Input": input}, shape=list(normal_shape(shape)), **attrs)


def uniform_random_batch_size_like(
    input: Variable,
    shape: Sequence[int],
    dtype: Any = "float32",
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    min: float = -1.0,
    max: float = 1.0,
    seed: int = 0,
) -> Variable:
    """As `uniform_random`, with one size, usually the batch's, taken from `input`.

    Args:
        input: The tensor whose size is read. The first size of a LoD tensor is its number of rows,
            and not of sequences.
        shape: A list of integers, whose entry `output_dim_idx` is replaced.
        dtype: A floating-point dtype.
        input_dim_idx, output_dim_idx: The size `output_dim_idx` of the result is the size
            `input_dim_idx` of `input`.
        min, max: The bounds, with `min <= max`.
        seed: With 0, each run draws new numbers; with any other, the same ones.

    Returns:
        A tensor of that shape, without LoD.
    """
    kind, axes = "uniform_random_batch_size_like", (input_dim_idx, output_dim_idx)
    return _draw_for_batch(
        kind, input, shape, dtype, axes, min=float(min), max=float(max), seed=seed
    )


def gaussian_random_batch_size_like(
    input: Variable,
    shape: Sequence[int],
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    mean: float = 0.0,
    std: float = 1.0,
    seed: int = 0,
    dtype: Any = "float32",
) -> Variable:
    """As `gaussian_random`, with one size, usually the batch's, taken from `input`.

    Args:
        input: The tensor whose size is read. The first size of a LoD tensor is its number of rows,
            and not of sequences.
        shape: A list of integers, whose entry `output_dim_idx` is replaced.
        input_dim_idx, output_dim_idx: The size `output_dim_idx` of the result is the size
            `input_dim_idx` of `input`.
        mean, std: The mean and the standard deviation, as numbers.
        seed: With 0, each run draws new numbers; with any other, the same ones.
        dtype: A floating-point dtype.

    Returns:
        A tensor of that shape, without LoD.
    """
    kind, axes = "gaussian_random_batch_size_like", (input_dim_idx, output_dim_idx)
    return _draw_for_batch(
        kind, input, shape, dtype, axes, mean=float(mean), std=float(std), seed=seed
    )


def randn(
    shape: Integers,
    out: Variable | None = None,
    dtype: Any = None,
    device: str | None = None,
    stop_gradient: bool = True,
    name: str | None = None,
) -> Variable:
    """Standard normal draws, new in each run.

    Args:
        shape: A list of sizes, each an integer or an integer `[1]` variable; or one integer vector.
        out: A variable to write the result to, instead of a new one.
        dtype: A floating-point dtype; by default float32.
        device: None or `"cpu"`; any other is refused.
        stop_gradient: Whether the result stops gradients.

    Returns:
        A tensor of `shape` and `dtype`.
    """
    check_device(device)
    code = _float_code("float32" if dtype is None else dtype)
    result = _draw("gaussian_random", shape, out, Layer("randn", name), dtype=code)
    result.stop_gradient = stop_gradient
    return result


def randint(
    low: int,
    high: int | None = None,
    shape: Integers | None = None,
    out: Variable | None = None,
    dtype: Any = None,
    device: str | None = None,
    stop_gradient: bool = False,
    seed: int = 0,
    name: str | None = None,
) -> Variable:
    """Integers drawn evenly from `[low, high)`.

    Args:
        low, high: The bounds, with `low < high`. Without `high`, the range is `[0, low)`.
        shape: A list of sizes, each an integer or an integer `[1]` variable; or one integer vector.
            By default `[1]`.
        out: A variable to write the result to, instead of a new one.
        dtype: int32, or by default int64.
        device: None or `"cpu"`; any other is refused.
        stop_gradient: Whether the result stops gradients.
        seed: With 0, each run draws new numbers; with any other, the same ones.

    Returns:
        A tensor of `shape` and `dtype`.
    """
    check_device(device)
    low, high = (0, int(low)) if high is None else (int(low), int(high))
    if low >= high:
        raise ValueError(f"randint: high must be above low, but they are {high} and {low}")
    code, shape = _integer_code("int64" if dtype is None else dtype), shape or [1]
    layer = Layer("randint", name)
    if out is None and name is not None:
        out = layer.variable_named(name)
    result = _draw("randint", shape, out, layer, dtype=code, low=low, high=high, seed=seed)
    result.stop_gradient = stop_gradient
    return result


def randperm(
    n: int,
    out: Variable | None = None,
    dtype: Any = "int64",
    device: str | None = None,
    stop_gradient: bool = True,
    seed: int = 0,
) -> Variable:
    """The integers `0, ..., n - 1` in a random order.

    Args:
        n: A positive integer.
        out: A variable to write the result to, instead of a new one.
        dtype: int64 or int32.
        device: None or `"cpu"`; any other is refused.
        stop_gradient: Whether the result stops gradients.
        seed: With 0, each run draws a new order; with any other, the same one.

    Returns:
        `[n]`.
    """
    check_device(device)
    attrs = {"n": n, "dtype": _integer_code(dtype), "seed": seed}
    result = Layer("randperm").op("randperm", {}, attrs, {"Out": out})
    result.stop_gradient = stop_gradient
    return result


def sampling_id(
    x: Variable, min: float = 0.0, max: float = 1.0, seed: int = 0, dtype: Any = "float32"
) -> Variable:
    """One class drawn for each row of probabilities.

    It is the first whose cumulative probability passes a number drawn between `min` and `max`, or
    else the last. Unlike in `torch.multinomial`, rows are not normalized.

    Args:
        x: `[N, C]` probabilities.
        min, max: The bounds of that number.
        seed: With 0, each run draws new numbers; with any other, the same ones.
        dtype: The classes' integer type. As in Fluid, the default and other floats give int64.

    Returns:
        `[N]`, with the LoD of `x`.
    """
    layer = Layer("sampling_id")
    attrs = {"min": float(min), "max": float(max), "seed": seed}
    classes = layer.op("sampling_id", {"X": x}, attrs)
    if as_var_type(dtype) in (*FLOATS, VarType.INT64) or quirks.active.ignores_arguments:
        return classes
    return as_dtype(layer, classes, as_var_type(dtype))
