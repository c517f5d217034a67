"""Scores for pairs of vectors."""

from fluidc.graph_compiler.ops.algebra.axes import line_total, total
from fluidc.graph_compiler.ops.algebra.formulas import formula, of_one_shape
from fluidc.graph_compiler.ops.algebra.pointwise import maximum, sqrt
from fluidc.graph_compiler.ops.algebra.primitives import Tensor
from fluidc.graph_compiler.ops.axis_rules import row_by_row
from fluidc.graph_compiler.ops.registry import Spec, Wanted, operator
from fluidc.graph_compiler.ops.sizes import check_floats, check_shape
from fluidc.graph_compiler.ops.tensor.shaping import flattened
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime.products import batched_product, product

# As in Fluid, no row counts as shorter than this, so a row of zeros has a cosine of 0.
_SHORTEST = 1e-4


def _directions(x: Tensor) -> Tensor:
    rows = x.reshape(flattened(x.shape, 1))
    return rows / sqrt(maximum(line_total(rows * rows), _SHORTEST**2))


@formula(
    "cos_sim",
    "X Y",
    differentiable="X Y",
    infer=lambda x: Spec((x.shape[0], 1)),
    spare="XNorm YNorm",
)
def cos_sim(x: Tensor, y: Tensor) -> Tensor:
    if y.shape[0] == 1:
        check_shape("Y", y.shape, (1, *x.shape[1:]))
    else:
        x, y = of_one_shape(x, y)
    return line_total(_directions(x) * _directions(y))


def _bilinear_spec(x: Spec, y: Spec, weight: Spec) -> Spec:
    check_shape("the weight", weight.shape, (-1, -1, -1))
    check_shape("x", x.shape, (-1, weight.shape[1]))
    check_shape("y", y.shape, (x.shape[0], weight.shape[2]))
    return Spec((x.shape[0], weight.shape[0]))


@operator(
    "bilinear_tensor_product",
    "X Y Weight Bias?",
    "Out saved",
    infer=_bilinear_spec,
    lod="X",
    axes=row_by_row("X Y"),
)
def bilinear_tensor_product(
    x: Array, y: Array, weight: Array, bias: Array | None
) -> tuple[Array, Array]:
    check_floats(x, y, weight, bias)
    _bilinear_spec(Spec(x.shape), Spec(y.shape), Spec(weight.shape))
    size, x_width, y_width = weight.shape
    mapped = product(y, weight.reshape(size * x_width, y_width).T)
    mapped = mapped.reshape(len(y), size, x_width)
    out = batched_product(mapped, x[:, :, None])[:, :, 0]
    return out if bias is None else out + bias.reshape(size), mapped


@bilinear_tensor_product.gradient("X Y Weight Bias")
def bilinear_tensor_product_grad(
    x: Array, y: Array, weight: Array, bias_shape: Shape, saved: Array, d_out: Array, wanted: Wanted
) -> tuple[Array | None, ...]:
    matrix = weight.reshape(flattened(weight.shape, 2))
    d_mapped = (d_out[:, :, None] * x[:, None]).reshape(len(x), len(matrix))
    return (
        batched_product(d_out[:, None], saved)[:, 0] if wanted[0] else None,
        product(d_mapped, matrix) if wanted[1] else None,
        product(d_mapped.T, y).reshape(weight.shape) if wanted[2] else None,
        total(d_out, (0,)).reshape(bias_shape) if wanted[3] else None,
    )
