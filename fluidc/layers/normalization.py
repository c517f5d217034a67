"""Normalization and dropout."""

import math
from typing import Any

from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, check_variable
from fluidc.layers.integers import integer
from fluidc.ops.nn.normalization import channel_axis
from fluidc.params.initializer import ConstantInitializer, NormalInitializer
from fluidc.params.param_attr import ParamAttr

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
    """In training, each element becomes 0 with probability `p`.

    `downgrade_in_infer` multiplies by `1 - p` in testing; `upscale_in_train` divides by it in
    training instead. A `seed` other than 0 gives the same mask in every run.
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

    `g` and `b` are flat; `scale=False` and `shift=False` leave them out.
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

    Training takes the batch's statistics, and updates `moving = momentum * moving +
    (1 - momentum) * batch`. Testing and `use_global_stats` take the moving ones. As in Fluid,
    training passes a batch with one value for each channel through unchanged. With `in_place`,
    the result before `act` overwrites `input`.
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
    """Standardize each of a sample's `groups` groups of channels, then scale and shift channels.

    As in Fluid 1.8, there is a scale only with a `param_attr`, and a bias only with a `bias_attr`.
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
    """`x / sqrt(sum(x ** 2, axis) + epsilon)`. A vector has one axis; otherwise None means 1."""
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
    """`g * (x - mean) / sqrt(variance + epsilon) + b` for each channel of each sample."""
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
    """`weight` over its largest singular value, as a matrix with a row for each entry of `dim`.

    That value comes from `power_iters` steps of the power method. As in Fluid, each run starts
    them from the same two random vectors.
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
