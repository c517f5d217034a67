"""Normalization and dropout."""

import math
from typing import Any

from fluidc.fluid_api.layers.builder import Layer, check_variable
from fluidc.fluid_api.layers.integers import integer
from fluidc.fluid_api.params.initializer import ConstantInitializer, NormalInitializer
from fluidc.fluid_api.params.param_attr import ParamAttr
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.ops.nn.normalization import channel_axis

__all__ = [
    "batch_norm",
    "dropout",
    "group_norm",
    "instance_norm",
    "l2_normalize",
    "layer_norm",
    "spectral_norm",
]


def dropout(
    x: Variable,
    dropout_prob: float,
    is_test: bool = False,
    seed: int | None = None,
    name: str | None = None,
    dropout_implementation: str = "downgrade_in_infer",
) -> Variable:
    """In training, set each element to 0 with probability `p`.

    By default the scaling is not PyTorch's: see `dropout_implementation`.

    Args:
        x: Floats of any shape.
        dropout_prob: `p`, a number from 0 to 1.
        is_test: Drop nothing. `Program.clone(for_test=True)` sets it.
        seed: Any but 0 or None gives the same mask in every run.
        dropout_implementation: `"downgrade_in_infer"` multiplies by `1 - p` in testing.
            `"upscale_in_train"` divides by it in training instead, as PyTorch does.

    Returns:
        The shape, dtype and LoD of `x`.

    Example:
        >>> x = layers.ones([1000], "float32")
        >>> y = layers.dropout(x, 0.5, dropout_implementation="upscale_in_train")
        >>> np.unique(run(y)).tolist()
        [0.0, 2.0]
        >>> np.unique(run(layers.dropout(x, 0.25, is_test=True))).tolist()
        [0.75]
    """
    attrs = {
        "dropout_prob": float(dropout_prob),
        "is_test": bool(is_test),
        "fix_seed": seed is not None,
        "seed": integer(seed or 0, "seed", "dropout"),
        "dropout_implementation": dropout_implementation,
    }
    return Layer("dropout", name).op("dropout", {"X": x}, attrs)


def _scale_and_bias(
    layer: Layer, x: Variable, size: int, scale_attr: Any, bias_attr: Any
) -> dict[str, Variable]:
    """Ones and zeros to begin with; an attribute of False leaves its parameter out."""
    made: dict[str, Variable] = {}
    if scale_attr is not False:
        made["Scale"] = layer.parameter(
            scale_attr, [size], x.dtype, False, ConstantInitializer(1.0)
        )
    if bias_attr is not False:
        made["Bias"] = layer.parameter(bias_attr, [size], x.dtype, is_bias=True)
    return made


def layer_norm(
    input: Variable,
    scale: bool = True,
    shift: bool = True,
    begin_norm_axis: int = 1,
    epsilon: float = 1e-5,
    param_attr: Any = None,
    bias_attr: Any = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """`act(g * (x - mean) / sqrt(variance + epsilon) + b)` over the axes from `begin_norm_axis`.

    For `[batch, time, D]`, pass `begin_norm_axis=2`: the default takes in the time axis too.

    Args:
        input: Floats with at least two axes.
        scale, shift: Whether there is a `g`, and a `b`. They need known sizes on those axes.
        begin_norm_axis: The first axis to normalize over, which cannot be axis 0. A negative one
            counts from the end.
        epsilon: Added to the variance.
        param_attr, bias_attr: For `g` and `b`, which are flat, with an element for each normalized
            one. They start as ones and zeros, and False leaves one out.
        act: The name of an activation to apply last, such as `"relu"`.

    Returns:
        The shape, dtype and LoD of `input`.

    Example:
        >>> y = layers.layer_norm(fluid.data("x", [-1, 2]))
        >>> run(y, x=np.float32([[1, 3], [50, 10]])).round(3).tolist()
        [[-1.0, 1.0], [1.0, -1.0]]
    """
    layer, shape = Layer("layer_norm", name), check_variable(input, "input", "layer_norm").shape
    axis = integer(begin_norm_axis, "begin_norm_axis", "layer_norm")
    if not 0 < (axis := axis + len(shape) if axis < 0 else axis) < len(shape):
        raise ValueError(f"layer_norm: begin_norm_axis={begin_norm_axis} does not suit {input}")
    size = -1 if -1 in shape[axis:] else math.prod(shape[axis:])
    factors = _scale_and_bias(
        layer, input, size, bool(scale) and param_attr, bool(shift) and bias_attr
    )
    attrs = {"epsilon": float(epsilon), "begin_norm_axis": axis}
    return layer.activation(layer.op("layer_norm", {"X": input, **factors}, attrs), act)


def _channels(layer: Layer, x: Variable, data_layout: str) -> int:
    shape = check_variable(x, "input", layer.kind).shape
    return shape[channel_axis(len(shape), data_layout)]


def batch_norm(
    input: Variable,
    act: str | None = None,
    is_test: bool = False,
    momentum: float | Variable = 0.9,
    epsilon: float = 1e-5,
    param_attr: Any = None,
    bias_attr: Any = None,
    data_layout: str = "NCHW",
    in_place: bool = False,
    name: str | None = None,
    moving_mean_name: str | None = None,
    moving_variance_name: str | None = None,
    do_model_average_for_mean_and_var: bool = True,
    use_global_stats: bool = False,
) -> Variable:
    """`act(g * (x - mean) / sqrt(variance + epsilon) + b)` for each channel.

    Training takes the batch's mean and biased variance, and updates
    `moving = momentum * moving + (1 - momentum) * batch` for both. Testing takes the moving ones.
    As in Fluid, training passes a batch with one value for each channel through unchanged.

    Args:
        input: `[N, C, ...]` floats.
        act: The name of an activation to apply last, such as `"relu"`.
        is_test: Use the moving statistics. `Program.clone(for_test=True)` sets it.
        momentum: The share of the old value, so 1 minus PyTorch's. A number or a `[1]` variable.
        epsilon: Added to the variance.
        param_attr, bias_attr: For `g` and `b`, `[C]`, which start as ones and zeros. False is
            refused.
        data_layout: `"NCHW"`, or `"NHWC"` for channels last, at any rank.
        in_place: The result before `act` overwrites `input`.
        moving_mean_name, moving_variance_name: Names for the moving statistics, `[C]`, which start
            as zeros and ones.
        do_model_average_for_mean_and_var: Whether `ModelAverage` and `ExponentialMovingAverage`
            cover those statistics.
        use_global_stats: Use the moving statistics in training too, and leave them as they are.

    Returns:
        The shape, dtype and LoD of `input`.
    """
    layer = Layer("batch_norm", name)
    if param_attr is False or bias_attr is False:
        raise ValueError("batch_norm: param_attr and bias_attr cannot be False")
    channels = _channels(layer, input, data_layout)
    inputs = {"X": input, **_scale_and_bias(layer, input, channels, param_attr, bias_attr)}
    for slot, given, start in ("Mean", moving_mean_name, 0), ("Variance", moving_variance_name, 1):
        attr = ParamAttr(
            given,
            ConstantInitializer(start),
            trainable=False,
            do_model_average=do_model_average_for_mean_and_var,
        )
        inputs[slot] = layer.parameter(attr, [channels], input.dtype)
        inputs[slot].stop_gradient = True
    attrs = {
        "epsilon": float(epsilon),
        "is_test": bool(is_test),
        "data_layout": data_layout,
        "use_global_stats": bool(use_global_stats),
    }
    if isinstance(momentum, Variable):
        inputs["MomentumTensor"] = momentum
    else:
        attrs["momentum"] = float(momentum)
    moving = {"MeanOut": inputs["Mean"], "VarianceOut": inputs["Variance"]}
    # Under the name of an input that has `stop_gradient`, the result would not train g and b.
    target = input if in_place and not input.stop_gradient else None
    out = layer.op("batch_norm", inputs, attrs, {"Y": target, **moving})[0]
    if in_place and target is None:
        layer.op("assign", {"X": out}, outputs={"Out": input})
    return layer.activation(out, act)


def group_norm(
    input: Variable,
    groups: int,
    epsilon: float = 1e-5,
    param_attr: Any = None,
    bias_attr: Any = None,
    act: str | None = None,
    data_layout: str = "NCHW",
    name: str | None = None,
) -> Variable:
    """`act(g * (x - mean) / sqrt(variance + epsilon) + b)` over each sample's groups of channels.

    As in Fluid 1.8, there is a `g` only with a `param_attr`, and a `b` only with a `bias_attr`.

    Args:
        input: `[N, C, ...]` floats.
        groups: The number of groups of adjacent channels, which divides C.
        epsilon: Added to the variance.
        param_attr, bias_attr: For `g` and `b`, `[C]`, which start as ones and zeros.
        act: The name of an activation to apply last, such as `"relu"`.
        data_layout: `"NCHW"`, or `"NHWC"` for channels last, at any rank.

    Returns:
        The shape and dtype of `input`.
    """
    layer = Layer("group_norm", name)
    channels = _channels(layer, input, data_layout)
    factors = _scale_and_bias(layer, input, channels, param_attr or False, bias_attr or False)
    groups = integer(groups, "groups", "group_norm")
    attrs = {"epsilon": float(epsilon), "groups": groups, "data_layout": data_layout}
    return layer.activation(layer.op("group_norm", {"X": input, **factors}, attrs), act)


def l2_normalize(
    x: Variable, axis: int | None, epsilon: float = 1e-12, name: str | None = None
) -> Variable:
    """`x / sqrt(sum(x ** 2, axis) + epsilon)`.

    Args:
        x: Floats of any shape.
        axis: The axis to sum over, where None means 1. For a vector it is always 0.
        epsilon: Added to the sum of squares.

    Returns:
        The shape and dtype of `x`.
    """
    is_vector = len(check_variable(x, "x", "l2_normalize").shape) == 1
    axis = 0 if is_vector else 1 if axis is None else integer(axis, "axis", "l2_normalize")
    return Layer("l2_normalize", name).op(
        "norm", {"X": x}, {"axis": axis, "epsilon": float(epsilon)}
    )


def instance_norm(
    input: Variable,
    epsilon: float = 1e-5,
    param_attr: Any = None,
    bias_attr: Any = None,
    name: str | None = None,
) -> Variable:
    """`g * (x - mean) / sqrt(variance + epsilon) + b` for each channel of each sample.

    There are no moving statistics, so training and testing are alike.

    Args:
        input: `[N, C, ...]` floats, with a known C.
        epsilon: Added to the variance.
        param_attr, bias_attr: For `g` and `b`, `[C]`, which start as ones and zeros. False leaves
            one out.

    Returns:
        The shape, dtype and LoD of `input`.
    """
    layer = Layer("instance_norm", name)
    factors = _scale_and_bias(layer, input, _channels(layer, input, "NCHW"), param_attr, bias_attr)
    return layer.op("instance_norm", {"X": input, **factors}, {"epsilon": float(epsilon)})


def spectral_norm(
    weight: Variable,
    dim: int = 0,
    power_iters: int = 1,
    eps: float = 1e-12,
    name: str | None = None,
) -> Variable:
    """`weight / sigma`, where `sigma` estimates its largest singular value by the power method.

    As in Fluid, each run starts from the same two random vectors, so the estimate does not improve
    over training as PyTorch's does.

    Args:
        weight: Floats whose sizes are all known.
        dim: The axis, from 0, that gives the matrix its rows. The others are its columns.
        power_iters: The number of steps of the power method, from 0 to 1000.
        eps: Added to each vector's length before dividing by it.

    Returns:
        The shape and dtype of `weight`.
    """
    layer = Layer("spectral_norm", name)
    shape = check_variable(weight, "weight", "spectral_norm").shape
    axis = integer(dim, "dim", "spectral_norm")
    if not 0 <= axis < len(shape) or min(shape) < 1:
        raise ValueError(f"spectral_norm: weight needs known sizes and an axis {dim}, not {weight}")
    inputs = {"Weight": weight}
    for slot, size in ("U", shape[axis]), ("V", math.prod(shape) // shape[axis]):
        inputs[slot] = layer.parameter(None, [size], weight.dtype, False, NormalInitializer())
        inputs[slot].stop_gradient = True
    steps = integer(power_iters, "power_iters", "spectral_norm")
    return layer.op("spectral_norm", inputs, {"dim": axis, "power_iters": steps, "eps": float(eps)})
