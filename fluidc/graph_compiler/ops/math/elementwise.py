"""Arithmetic and comparisons between two tensors, broadcast by Fluid's `axis` rule."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ops.algebra import pointwise
from fluidc.graph_compiler.ops.algebra.axes import line_total, sum_to_shape
from fluidc.graph_compiler.ops.algebra.checked import arithmetic
from fluidc.graph_compiler.ops.algebra.formulas import formula, of_one_shape
from fluidc.graph_compiler.ops.algebra.primitives import Pointwise, Tensor
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.axis_rules import AxisLink, Use, broadcast, element_wise
from fluidc.graph_compiler.ops.math.reductions import truncated_quotient, verdict_spec
from fluidc.graph_compiler.ops.operands import check_same_dtype, dense_form, numeric
from fluidc.graph_compiler.ops.registry import OpDef, Spec, Wanted, operator
from fluidc.graph_compiler.ops.sizes import broadcast_shapes, broadcast_size, shapes_agree
from fluidc.graph_compiler.ops.values import Array, SelectedRows, Shape
from fluidc.runtime import arrays

Binary = Callable[[Tensor, Tensor], Tensor]
Gradients = tuple[Array | None, Array | None]


def _mismatch(x_shape: Shape, y_shape: Shape, axis: int) -> ValueError:
    return ValueError(
        f"the shapes {list(x_shape)} and {list(y_shape)} do not broadcast with axis={axis}"
    )


def _at_one_rank(x_shape: Shape, y_shape: Shape, axis: int) -> tuple[Shape, Shape]:
    """The shorter one starts at `axis` of the longer; with -1 they end together."""
    if len(x_shape) == len(y_shape) and (axis in (-1, 0) or x_shape == y_shape):
        return x_shape, y_shape
    swapped = len(x_shape) < len(y_shape)
    longer, shorter = (y_shape, x_shape) if swapped else (x_shape, y_shape)
    rank = len(longer)
    start = rank - len(shorter) if axis == -1 else axis
    padded = (1,) * min(start, rank) + shorter + (1,) * rank
    if not 0 <= start <= rank or any(size != 1 for size in padded[rank:]):
        raise _mismatch(x_shape, y_shape, axis)
    return (padded[:rank], longer) if swapped else (longer, padded[:rank])


def aligned_shapes(x_shape: Shape, y_shape: Shape, axis: int) -> tuple[Shape, Shape]:
    """Both shapes at one rank, ready for NumPy's broadcasting. A size of -1 fits any other."""
    shapes = _at_one_rank(x_shape, y_shape, axis)
    if any(broadcast_size(a, b) is None for a, b in zip(*shapes, strict=True)):
        raise _mismatch(x_shape, y_shape, axis)
    return shapes


def broadcast_shape(x_shape: Shape, y_shape: Shape, axis: int) -> Shape:
    return broadcast_shapes(*aligned_shapes(x_shape, y_shape, axis))


def both_stretch(x_shape: Shape, y_shape: Shape, axis: int) -> bool:
    """Whether they broadcast to a table, as a column and a row do."""
    try:
        pairs = list(zip(*aligned_shapes(x_shape, y_shape, axis), strict=True))
    except ValueError:
        return False
    return any(a == 1 and b != 1 for a, b in pairs) and any(b == 1 and a != 1 for a, b in pairs)


def _aligned(x: Array, y: Array, axis: int) -> tuple[Array, Array]:
    if x.shape == y.shape:
        return x, y
    x_shape, y_shape = aligned_shapes(x.shape, y.shape, axis)
    return x.reshape(x_shape), y.reshape(y_shape)


def _aligned_terms(x: Term, y: Term, axis: int) -> tuple[Term, Term]:
    x_shape, y_shape = _at_one_rank(x.shape, y.shape, axis)
    return x.reshape(x_shape), y.reshape(y_shape)


def _broadcast_spec(x: Spec, y: Spec, *, axis: int) -> Spec:
    return Spec(broadcast_shape(x.shape, y.shape, axis))


def _broadcast_axes(use: Use) -> Iterator[AxisLink]:
    (x,), (y,), axis = use.inputs["X"], use.inputs["Y"], use.attrs["axis"]
    shape, starts = broadcast_shape(x.shape, y.shape, axis), {}
    for operand in (x, y):
        spare = len(shape) - len(operand.shape)
        starts[operand] = axis if spare and axis != -1 else spare
    if len(x.shape) == len(y.shape) and axis > 0 and x.shape != y.shape:
        starts[y] = axis
    return broadcast(use, starts, shape)


def _product_spec(x: Spec, y: Spec, *, axis: int) -> Spec:
    stays_sparse = x.type == VarType.SELECTED_ROWS and y.shape == (1,)
    spec = _broadcast_spec(x, y, axis=axis)
    return spec._replace(type=x.type) if stays_sparse else spec


def _arithmetic(primitive: Pointwise, of_integers: Binary | None = None) -> OpDef:
    """Declare `elementwise_<name>`. `of_integers` is for the operators that divide."""
    is_product = primitive is pointwise.multiply
    infer = _product_spec if is_product else _broadcast_spec

    @operator(
        "elementwise_" + primitive.name,
        "X Y",
        infer=infer,
        lod="X",
        axes=_broadcast_axes,
        native=True,
    )
    def compute(x: Any, y: Any, *, axis: int = -1) -> Any:
        if not (type(x) is type(y) is np.ndarray and x.dtype is y.dtype and x.dtype.char != "?"):
            if is_product and type(x) is SelectedRows and getattr(y, "shape", ()) == (1,):
                return x._replace(values=compute(x.values, y))
            x, y = numeric(x), numeric(y)
            check_same_dtype(x, y)
        operands = (x, y) if x.shape == y.shape else _aligned(x, y, axis)
        if of_integers is None or x.dtype.kind == "f" or arrays.is_deferred(x, y):
            return primitive.compute(operands)
        if x.size and not y.all():
            raise ValueError("an integer is divided by zero")
        return of_integers(*operands)

    @compute.row_rule(any_dtype=True, maps=True)
    def rows(x: Term, y: Term, *, axis: int) -> Term:
        is_exact = primitive not in (pointwise.divide, pointwise.power)
        return arithmetic(primitive, *_aligned_terms(x, y, axis), of_integers=is_exact)

    def of_shapes(
        x_shape: Shape, y_shape: Shape, d_out: Array, wanted: Wanted, *, axis: int, **known: Array
    ) -> Gradients:
        found: list[Any] = [None, None]
        for position, aligned in enumerate(aligned_shapes(x_shape, y_shape, axis)):
            if wanted[position]:
                full = primitive.gradient(position, d=d_out, **known)
                found[position] = sum_to_shape(full, aligned).reshape((x_shape, y_shape)[position])
        return found[0], found[1]

    def of_values(x: Array, y: Array, d_out: Array, wanted: Wanted, *, axis: int) -> Gradients:
        x, y = dense_form(x), dense_form(y)
        a, b = _aligned(x, y, axis)
        return of_shapes(x.shape, y.shape, d_out, wanted, axis=axis, x=a, y=b)

    if any(primitive.gradients):
        # A sum's gradient keeps neither operand alive.
        compute.gradient("X Y")(of_shapes if primitive.needs == {"d"} else of_values)
    return compute


elementwise_add = _arithmetic(pointwise.add)
elementwise_sub = _arithmetic(pointwise.subtract)
elementwise_mul = _arithmetic(pointwise.multiply)
_arithmetic(pointwise.maximum)
_arithmetic(pointwise.minimum)
_arithmetic(pointwise.power)
elementwise_div = _arithmetic(pointwise.divide, truncated_quotient)
_arithmetic(pointwise.modulo, np.mod)
_arithmetic(pointwise.floor_divide, np.floor_divide)


def _boolean_spec(x: Spec, y: Spec, *, axis: int) -> Spec:
    return Spec(broadcast_shape(x.shape, y.shape, axis), VarType.BOOL)


def _are_comparable(x: Tensor, y: Tensor) -> bool:
    return x.dtype == y.dtype or x.dtype.kind == y.dtype.kind == "i"


def _predicate(type: str, holds: Binary) -> OpDef:
    @operator(type, "X Y", infer=_boolean_spec, lod="X", axes=_broadcast_axes, native=True)
    def compute(x: Array, y: Array, *, axis: int = -1) -> Array:
        x, y = dense_form(x), dense_form(y)
        if not _are_comparable(x, y):
            check_same_dtype(x, y)
        return holds(*_aligned(x, y, axis))

    @compute.row_rule(any_dtype=True, maps=True)
    def rows(x: Term, y: Term, *, axis: int) -> Term:
        if not _are_comparable(x, y):
            raise NoCompiledForm("its operands differ in dtype")
        return holds(*_aligned_terms(x, y, axis))

    return compute


equal = _predicate("equal", pointwise.equal)
not_equal = _predicate("not_equal", pointwise.not_equal)
less_than = _predicate("less_than", lambda x, y: x < y)
less_equal = _predicate("less_equal", lambda x, y: x <= y)
greater_than = _predicate("greater_than", lambda x, y: x > y)
greater_equal = _predicate("greater_equal", lambda x, y: x >= y)
COMPARISONS = (equal, not_equal, less_than, less_equal, greater_than, greater_equal)

logical_and = _predicate("logical_and", pointwise.both)
logical_or = _predicate("logical_or", pointwise.either)
_predicate("logical_xor", lambda x, y: pointwise.not_equal(_is_false(x), _is_false(y)))


def _is_false(x: Tensor) -> Tensor:
    return pointwise.equal(x, 0)


@operator(
    "logical_not",
    infer=lambda x: Spec(x.shape, VarType.BOOL),
    lod="X",
    axes=element_wise(),
    native=True,
)
def logical_not(x: Array) -> Array:
    return _is_false(dense_form(x))


logical_not.row_rule(any_dtype=True, maps=True)(_is_false)


def check_same_shape(x: Shape, y: Shape) -> None:
    """A size of -1 fits any other, and so does a shape that is not known at all."""
    if x and y and not shapes_agree(x, y):
        raise ValueError(f"the shapes {list(x)} and {list(y)} differ")


@operator("allclose", "Input Other", infer=verdict_spec)
def allclose(
    input: Array, other: Array, *, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Array:
    input, other = dense_form(input), dense_form(other)
    check_same_shape(input.shape, other.shape)
    check_same_dtype(input, other)
    return np.array([np.allclose(input, other, rtol, atol, equal_nan)])


def _dot_spec(x: Spec, y: Spec) -> Spec:
    check_same_shape(x.shape, y.shape)
    return Spec((*x.shape[:-1], 1))


@formula("dot", "X Y", differentiable="X Y", integers=True, infer=_dot_spec, lod="")
def dot(x: Tensor, y: Tensor) -> Tensor:
    x, y = of_one_shape(x, y)
    return line_total(x * y)
