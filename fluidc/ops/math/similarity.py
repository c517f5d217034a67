"""Scores for pairs of vectors."""

import numpy as np

from fluidc._kernels import dense
from fluidc.ops.registry import Spec, Wanted, operator
from fluidc.ops.sizes import check_floats, check_shape
from fluidc.ops.tensor.shaping import flattened
from fluidc.ops.values import Array, Shape

# As in Fluid, no row counts as shorter than this, so a row of zeros has a cosine of 0.
_SHORTEST = 1e-4

# Rows of unit length, and the reciprocals of the lengths that they had.
Directions = tuple[Array, Array]


def _directions(x: Array) -> Directions:
    rows = x.reshape(flattened(x.shape, 1))
    inverse = 1 / np.maximum(np.sqrt((rows * rows).sum(1, keepdims=True)), _SHORTEST)
    return rows * inverse, inverse


@operator(
    "cos_sim",
    "X Y",
    "Out saved",
    infer=lambda x: Spec((x.shape[0], 1)),
    lod="X",
    spare="XNorm YNorm",
)
def cos_sim(x: Array, y: Array) -> tuple[Array, tuple[Directions, Directions]]:
    check_floats(x, y)
    check_shape("Y", y.shape, (1 if len(y) == 1 else len(x), *x.shape[1:]))
    saved = _directions(x), _directions(y)
    return (saved[0][0] * saved[1][0]).sum(1, keepdims=True), saved


@cos_sim.gradient("X Y")
def cos_sim_grad(
    x_shape: Shape, y_shape: Shape, out: Array, saved: tuple[Directions, Directions], d_out: Array
) -> tuple[Array, Array]:
    (a, a_inverse), (b, b_inverse) = saved
    d_x, d_y = (b - a * out) * (d_out * a_inverse), (a - b * out) * (d_out * b_inverse)
    return d_x.reshape(x_shape), (d_y.sum(0) if len(b) == 1 else d_y).reshape(y_shape)


def _bilinear_spec(x: Spec, y: Spec, weight: Spec) -> Spec:
    check_shape("the weight", weight.shape, (-1, -1, -1))
    check_shape("x", x.shape, (-1, weight.shape[1]))
    check_shape("y", y.shape, (x.shape[0], weight.shape[2]))
    return Spec((x.shape[0], weight.shape[0]))


@operator("bilinear_tensor_product", "X Y Weight Bias?", "Out saved", infer=_bilinear_spec, lod="X")
def bilinear_tensor_product(
    x: Array, y: Array, weight: Array, bias: Array | None
) -> tuple[Array, Array]:
    check_floats(x, y, weight, bias)
    _bilinear_spec(Spec(x.shape), Spec(y.shape), Spec(weight.shape))
    size, x_width, y_width = weight.shape
    mapped = dense.product(y, weight.reshape(size * x_width, y_width).T)
    mapped = mapped.reshape(len(y), size, x_width)
    out = dense.batched_product(mapped, x[:, :, None])[:, :, 0]
    return out if bias is None else out + bias.reshape(size), mapped


@bilinear_tensor_product.gradient("X Y Weight Bias")
def bilinear_tensor_product_grad(
    x: Array, y: Array, weight: Array, bias_shape: Shape, saved: Array, d_out: Array, wanted: Wanted
) -> tuple[Array | None, ...]:
    matrix = weight.reshape(flattened(weight.shape, 2))
    d_mapped = (d_out[:, :, None] * x[:, None]).reshape(len(x), len(matrix))
    return (
        dense.batched_product(d_out[:, None], saved)[:, 0] if wanted[0] else None,
        dense.product(d_mapped, matrix) if wanted[1] else None,
        dense.product(d_mapped.T, y).reshape(weight.shape) if wanted[2] else None,
        d_out.sum(0).reshape(bias_shape) if wanted[3] else None,
    )
