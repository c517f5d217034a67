"""Small networks made of a few layers."""

from collections.abc import Sequence
from typing import Any

from fluidc.fluid_api import layers
from fluidc.fluid_api.layers.builder import check_variable
from fluidc.fluid_api.programs.variable import Variable

__all__ = [
    "glu",
    "img_conv_group",
    "scaled_dot_product_attention",
    "sequence_conv_pool",
    "simple_img_conv_pool",
]


def glu(input: Variable, dim: int = -1) -> Variable:
    """The gated linear unit `a * sigmoid(b)`, where `a` and `b` are the halves of `input`.

    Args:
        input: Floats with an even size along `dim`.
        dim: The axis to halve.

    Returns:
        The shape of `input`, with half its size along `dim`.
    """
    values, gates = layers.split(input, 2, dim)
    return layers.elementwise_mul(values, layers.sigmoid(gates))


def _heads(x: Variable, count: int) -> Variable:
    """`[N, T, D]` projected, and then split into `[N, count, T, D / count]`."""
    projected = layers.fc(x, x.shape[2], num_flatten_dims=2)
    split = layers.reshape(projected, [0, 0, count, x.shape[2] // count])
    return layers.transpose(split, [0, 2, 1, 3])


def scaled_dot_product_attention(
    queries: Variable,
    keys: Variable,
    values: Variable,
    num_heads: int = 1,
    dropout_rate: float = 0.0,
) -> Variable:
    """`softmax(Q @ K.T / sqrt(d)) @ V` for each head, with `d = D / num_heads`.

    There is no mask and no projection of the result.

    Args:
        queries: `[N, S, D]` floats.
        keys: `[N, T, D]`.
        values: `[N, T, E]`.
        num_heads: It divides D and E. With several heads, each input first goes through an `fc` of
            its own, of the same width. With one, there are no parameters.
        dropout_rate: For `dropout` of the attention weights, which scales down in testing.

    Returns:
        `[N, S, E]`, with the heads side by side.
    """
    kind = "scaled_dot_product_attention"
    shapes = [check_variable(x, "each input", kind).shape for x in (queries, keys, values)]
    if num_heads < 1 or any(
        len(shape) != 3 or shape[2] < 1 or shape[2] % num_heads for shape in shapes
    ):
        raise ValueError(
            f"{kind}: expected inputs [N, T, D] whose widths divide into {num_heads} heads, "
            f"but got {shapes}"
        )
    if num_heads > 1:
        queries, keys, values = (_heads(x, num_heads) for x in (queries, keys, values))
    scores = layers.matmul(queries, keys, transpose_y=True, alpha=keys.shape[-1] ** -0.5)
    weights = layers.softmax(scores)
    if dropout_rate:
        weights = layers.dropout(weights, dropout_rate)
    mixed = layers.matmul(weights, values)
    if num_heads == 1:
        return mixed
    return layers.reshape(layers.transpose(mixed, [0, 2, 1, 3]), [0, 0, shapes[2][2]])


def sequence_conv_pool(
    input: Variable,
    num_filters: int,
    filter_size: int,
    param_attr: Any = None,
    act: str | None = "sigmoid",
    pool_type: str = "max",
    bias_attr: Any = None,
) -> Variable:
    """`sequence_conv` and then `sequence_pool`, as in a convolutional text classifier.

    Args:
        input: `[N, D]` floats, the rows of B sequences (LoD).
        num_filters: The width of the result.
        filter_size: The number of rows in a window.
        param_attr: For the filter, `[filter_size * D, num_filters]`.
        act: The name of the activation before pooling, or None.
        pool_type: As for `sequence_pool`.
        bias_attr: For the bias, `[num_filters]`. False leaves it out.

    Returns:
        `[B, num_filters]`.
    """
    features = layers.sequence_conv(
        input, num_filters, filter_size, param_attr=param_attr, bias_attr=bias_attr, act=act
    )
    return layers.sequence_pool(features, pool_type)


def simple_img_conv_pool(
    input: Variable,
    num_filters: int,
    filter_size: int | Sequence[int],
    pool_size: int | Sequence[int],
    pool_stride: int | Sequence[int],
    pool_padding: Any = 0,
    pool_type: str = "max",
    global_pooling: bool = False,
    conv_stride: int | Sequence[int] = 1,
    conv_padding: Any = 0,
    conv_dilation: int | Sequence[int] = 1,
    conv_groups: int = 1,
    param_attr: Any = None,
    bias_attr: Any = None,
    act: str | None = None,
    use_cudnn: bool = True,
) -> Variable:
    """`conv2d`, its activation, and then `pool2d`.

    Args:
        input: `[N, C, H, W]` floats.
        num_filters, filter_size, param_attr, bias_attr, act: As for `conv2d`.
        pool_size, pool_stride, pool_padding, pool_type, global_pooling: As for `pool2d`.
        conv_stride, conv_padding, conv_dilation, conv_groups: The `stride`, `padding`, `dilation`
            and `groups` of `conv2d`.
        use_cudnn: A hint without effect.

    Returns:
        `[N, num_filters, H', W']`.
    """
    geometry = conv_stride, conv_padding, conv_dilation, conv_groups
    features = layers.conv2d(
        input, num_filters, filter_size, *geometry, param_attr, bias_attr, act=act
    )
    return layers.pool2d(features, pool_size, pool_type, pool_stride, pool_padding, global_pooling)


def img_conv_group(
    input: Variable,
    conv_num_filter: Sequence[int],
    pool_size: int | Sequence[int],
    conv_padding: Any = 1,
    conv_filter_size: Any = 3,
    conv_act: str | None = None,
    param_attr: Any = None,
    conv_with_batchnorm: bool | Sequence[bool] = False,
    conv_batchnorm_drop_rate: float | Sequence[float] = 0.0,
    pool_stride: int | Sequence[int] = 1,
    pool_type: str = "max",
    use_cudnn: bool = True,
) -> Variable:
    """Several `conv2d` layers and then one `pool2d`, as in a block of VGG.

    Args:
        input: `[N, C, H, W]` floats.
        conv_num_filter: The number of filters of each convolution.
        pool_size, pool_stride, pool_type: As for `pool2d`.
        conv_padding, conv_filter_size, param_attr: As for `conv2d`. These and the next two are one
            value for all the convolutions, or a list with one for each.
        conv_with_batchnorm: Put `batch_norm` between a convolution and its activation.
        conv_batchnorm_drop_rate: For `dropout` after the activation, where there is a `batch_norm`.
        conv_act: The name of the activation, or None.
        use_cudnn: A hint without effect.

    Returns:
        `[N, conv_num_filter[-1], H', W']`.
    """
    count = len(conv_num_filter)
    options = {
        "conv_filter_size": conv_filter_size,
        "conv_padding": conv_padding,
        "param_attr": param_attr,
        "conv_with_batchnorm": conv_with_batchnorm,
        "conv_batchnorm_drop_rate": conv_batchnorm_drop_rate,
    }
    for name, given in options.items():
        if not isinstance(given, list | tuple):
            options[name] = [given] * count
        elif len(given) != count:
            raise ValueError(f"img_conv_group: {name} needs {count} entries, but has {len(given)}")
    x = input
    for width, size, padding, attr, is_normalized, rate in zip(
        conv_num_filter, *options.values(), strict=True
    ):
        act = None if is_normalized else conv_act
        x = layers.conv2d(x, width, size, padding=padding, param_attr=attr, act=act)
        if is_normalized:
            x = layers.batch_norm(x, act=conv_act)
            x = layers.dropout(x, rate) if rate else x
    return layers.pool2d(x, pool_size, pool_type, pool_stride)
