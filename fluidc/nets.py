"""Small networks made of a few layers."""

from collections.abc import Sequence
from typing import Any

from fluidc import layers
from fluidc.graph.variable import Variable
from fluidc.layers.builder import check_variable

__all__ = ["glu", "scaled_dot_product_attention", "sequence_conv_pool", "simple_img_conv_pool"]


def glu(input: Variable, dim: int = -1) -> Variable:
    """`a * sigmoid(b)`, where `a` and `b` are the halves of `input` along `dim`."""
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
    """`softmax(Q @ K.T / sqrt(d)) @ V`: `[N, S, D]`, `[N, T, D]` and `[N, T, E]` give `[N, S, E]`.

    With several heads, each input first goes through an `fc` of its own, and `d = D / num_heads`.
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
    """`sequence_conv` and then `sequence_pool`: a row of `num_filters` for each sequence."""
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
    """`conv2d` and then `pool2d`."""
    geometry = conv_stride, conv_padding, conv_dilation, conv_groups
    features = layers.conv2d(
        input, num_filters, filter_size, *geometry, param_attr, bias_attr, act=act
    )
    return layers.pool2d(features, pool_size, pool_type, pool_stride, pool_padding, global_pooling)
