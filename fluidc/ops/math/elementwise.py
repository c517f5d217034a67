"""Arithmetic and comparisons between two tensors, broadcast by Fluid's `axis` rule."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from fluidc._kernels import dense, rowwise
from fluidc.graph.dtypes import VarType
from fluidc.ops.math.reductions import summed, truncated_quotient, verdict_spec
from fluidc.ops.operands import check_same_dtype, dense_form, numeric
from fluidc.ops.registry import OpDef, Spec, Wanted, operator
from fluidc.ops.sizes import shapes_agree
from fluidc.ops.values import Array, SelectedRows, Shape

Binary = Callable[[Array, Array], Array]
Gradients = tuple[Array | None, Array | None]
# Below this many elements, one thread is enough and NumPy's call is the cheaper.
_THREADED_SIZE = 32_768


@lru_cache(maxsize=4096)
def aligned_shapes(x_shape: Shape, y_shape: Shape, axis: int) -> tuple[Shape, Shape]:
    """Both shapes at one rank, ready for NumPy's broadcasting. A size of -1 fits any other.

    The shorter one starts at `axis` of the longer; with -1 they end together.
    """
    if x_shape == y_shape:
        return x_shape, y_shape
    swapped = len(x_shape) < len(y_shape)
    longer, shorter = (y_shape, x_shape) if swapped else (x_shape, y_shape)
    rank = len(longer)
    start = rank - len(shorter) if axis == -1 else axis
    padded = (1,) * min(start, rank) + shorter + (1,) * rank
    if (
        not 0 <= start <= rank
        or any(size != 1 for size in padded[rank:])
        or any(a != b and not {a, b} & {1, -1} for a, b in zip(longer, padded, strict=False))
    ):
        raise ValueError(
            f"the shapes {list(x_shape)} and {list(y_shape)} do not broadcast with axis={axis}"
        )
    return (padded[:rank], longer) if swapped else (longer, padded[:rank])


def broadcast_shape(x_shape: Shape, y_shape: Shape, axis: int) -> Shape:
    pairs = zip(*aligned_shapes(x_shape, y_shape, axis), strict=True)
    return tuple(b if a == 1 or (a == -1 and b != 1) else a for a, b in pairs)


def _aligned(x: Array, y: Array, axis: int) -> tuple[Array, Array]:
    if x.shape == y.shape:
        return x, y
    x_shape, y_shape = aligned_shapes(x.shape, y.shape, axis)
    return x.reshape(x_shape), y.reshape(y_shape)


def _operands(x: Any, y: Any, axis: int) -> tuple[Array, Array]:
    if not (type(x) is type(y) is np.ndarray and x.dtype is y.dtype and x.dtype.char != "?"):
        x, y = numeric(x), numeric(y)
        check_same_dtype(x, y)
    return _aligned(x, y, axis)


def _threaded(kernel: str, small: np.ufunc) -> Binary:
    def compute(x: Array, y: Array) -> Array:
        if (
            x.size >= _THREADED_SIZE
            and x.shape == y.shape
            and dense.is_compiled_dtype(x)
            and x.flags.c_contiguous
            and y.flags.c_contiguous
        ):
            return rowwise.elementwise(kernel, (x, y))
        return small(x, y)

    return compute


add = _threaded("add", np.add)
subtract = _threaded("sub", np.subtract)
multiply = _threaded("mul", np.multiply)


def _division(of_floats: Binary, of_integers: Binary) -> Binary:
    def compute(x: Array, y: Array) -> Array:
        if x.dtype.kind == "f":
            return of_floats(x, y)
        if x.size and not y.all():
            raise ValueError("an integer is divided by zero")
        return of_integers(x, y)

    return compute


def _broadcast_spec(x: Spec, y: Spec, *, axis: int) -> Spec:
    return Spec(broadcast_shape(x.shape, y.shape, axis))


def _arithmetic(name: str, function: Binary) -> OpDef:
    @operator("elementwise_" + name, "X Y", infer=_broadcast_spec, lod="X")
    def compute(x: Array, y: Array, *, axis: int = -1) -> Array:
        return function(*_operands(x, y, axis))

    return compute


elementwise_add = _arithmetic("add", add)
elementwise_sub = _arithmetic("sub", subtract)
elementwise_max = _arithmetic("max", np.maximum)
elementwise_min = _arithmetic("min", np.minimum)
elementwise_pow = _arithmetic("pow", np.power)
elementwise_div = _arithmetic("div", _division(np.divide, truncated_quotient))
elementwise_mod = _arithmetic("mod", _division(np.mod, np.mod))
_arithmetic("floordiv", _division(np.floor_divide, np.floor_divide))


def _product_spec(x: Spec, y: Spec, *, axis: int) -> Spec:
    stays_sparse = x.type == VarType.SELECTED_ROWS and y.shape == (1,)
    spec = _broadcast_spec(x, y, axis=axis)
    return spec._replace(type=x.type) if stays_sparse else spec


@operator("elementwise_mul", "X Y", infer=_product_spec, lod="X")
def elementwise_mul(x: Any, y: Any, *, axis: int = -1) -> Array | SelectedRows:
    if type(x) is SelectedRows and type(y) is np.ndarray and y.shape == (1,):
        return x._replace(values=multiply(*_operands(x.values, y, -1)))
    return multiply(*_operands(x, y, axis))


@lru_cache(maxsize=4096)
def _stretched_axes(shape: Shape, full: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if size != full[axis])


def sum_to_shape(full: Array, aligned: Shape, shape: Shape) -> Array:
    """The gradient of a tensor of `shape`, which was viewed as `aligned` and then broadcast."""
    if full.shape != aligned:
        full = summed(full, _stretched_axes(aligned, full.shape))
    return full.reshape(shape)


@elementwise_add.gradient("X Y")
def elementwise_add_grad(
    x_shape: Shape, y_shape: Shape, d_out: Array, wanted: Wanted, *, axis: int
) -> Gradients:
    if x_shape == y_shape:
        return d_out, d_out
    x_aligned, y_aligned = aligned_shapes(x_shape, y_shape, axis)
    d_x = sum_to_shape(d_out, x_aligned, x_shape) if wanted[0] else None
    return d_x, sum_to_shape(d_out, y_aligned, y_shape) if wanted[1] else None


@elementwise_sub.gradient("X Y")
def elementwise_sub_grad(
    x_shape: Shape, y_shape: Shape, d_out: Array, wanted: Wanted, *, axis: int
) -> Gradients:
    d_x, d_y = elementwise_add_grad(x_shape, y_shape, d_out, wanted, axis=axis)
    return d_x, -d_y if wanted[1] else None


def _declare_gradient(
    definition: OpDef,
    in_x: Callable[[Array, Array, Array], Array],
    in_y: Callable[[Array, Array, Array], Array],
) -> None:
    """`in_x` and `in_y` give the gradients at the result's shape, from `(x, y, d_out)`."""

    @definition.gradient("X Y")
    def gradient(x: Array, y: Array, d_out: Array, wanted: Wanted, *, axis: int) -> Gradients:
        x, y = dense_form(x), dense_form(y)
        a, b = _aligned(x, y, axis)
        d_x = sum_to_shape(in_x(a, b, d_out), a.shape, x.shape) if wanted[0] else None
        return d_x, sum_to_shape(in_y(a, b, d_out), b.shape, y.shape) if wanted[1] else None


_declare_gradient(elementwise_mul, lambda x, y, d: multiply(d, y), lambda x, y, d: multiply(d, x))
_declare_gradient(elementwise_div, lambda x, y, d: d / y, lambda x, y, d: -(d / y) * (x / y))
_declare_gradient(elementwise_mod, lambda x, y, d: d, lambda x, y, d: -d * (x // y))
# As in Fluid, a tie gives the gradient to y.
_declare_gradient(
    elementwise_max, lambda x, y, d: np.where(x > y, d, 0), lambda x, y, d: np.where(x > y, 0, d)
)
_declare_gradient(
    elementwise_min, lambda x, y, d: np.where(x < y, d, 0), lambda x, y, d: np.where(x < y, 0, d)
)
_declare_gradient(
    elementwise_pow,
    lambda x, y, d: d * np.where(y == 0, 0, y * x ** (y - 1)),
    lambda x, y, d: d * np.where(x == 0, 0, x**y * np.log(x)),
)


def _boolean_spec(x: Spec, y: Spec, *, axis: int) -> Spec:
    return Spec(broadcast_shape(x.shape, y.shape, axis), VarType.BOOL)


def _predicate(type: str, function: np.ufunc) -> None:
    @operator(type, "X Y", infer=_boolean_spec, lod="X")
    def compute(x: Array, y: Array, *, axis: int = -1) -> Array:
        x, y = dense_form(x), dense_form(y)
        if not x.dtype.kind == y.dtype.kind == "i":
            check_same_dtype(x, y)
        return function(*_aligned(x, y, axis))


_predicate("equal", np.equal)
_predicate("not_equal", np.not_equal)
_predicate("less_than", np.less)
_predicate("less_equal", np.less_equal)
_predicate("greater_than", np.greater)
_predicate("greater_equal", np.greater_equal)
_predicate("logical_and", np.logical_and)
_predicate("logical_or", np.logical_or)
_predicate("logical_xor", np.logical_xor)


def _negation_spec(x: Spec) -> Spec:
    return Spec(x.shape, VarType.BOOL)


@operator("logical_not", infer=_negation_spec, lod="X")
def logical_not(x: Array) -> Array:
    return np.logical_not(dense_form(x))


def check_same_shape(x: Shape, y: Shape) -> None:
    """A size of -1 fits any other, and so does a shape that is not known at all."""
    if x != y and x and y and not shapes_agree(x, y):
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


@operator("dot", "X Y", infer=_dot_spec)
def dot(x: Array, y: Array) -> Array:
    check_same_shape(x.shape, y.shape)
    return summed(multiply(*_operands(x, y, -1)), (x.ndim - 1,))


@dot.gradient("X Y")
def dot_grad(x: Array, y: Array, d_out: Array, wanted: Wanted) -> Gradients:
    return d_out * y if wanted[0] else None, d_out * x if wanted[1] else None
