"""Choosing between two tensors, element by element."""

from collections.abc import Iterator

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.algebra.axes import sum_to_shape
from fluidc.graph_compiler.ops.algebra.formulas import formula, of_one_shape
from fluidc.graph_compiler.ops.algebra.pointwise import where
from fluidc.graph_compiler.ops.algebra.primitives import Tensor
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.axis_rules import AxisLink, Use, broadcast
from fluidc.graph_compiler.ops.operands import check_same_dtype
from fluidc.graph_compiler.ops.registry import Spec, Wanted, operator
from fluidc.graph_compiler.ops.sizes import broadcast_shapes
from fluidc.graph_compiler.ops.values import Array, Shape, describe


@formula("choose", "X Y Mask", differentiable="X Y", integers=True)
def choose(x: Tensor, y: Tensor, mask: Tensor) -> Tensor:
    """Mask holds ones and zeros of the others' dtype."""
    x, y, mask = of_one_shape(x, y, mask)
    return where(mask > 0, x, y)


def _selected_spec(condition: Spec, x: Spec, y: Spec) -> Spec:
    return Spec(broadcast_shapes(condition.shape, x.shape, y.shape), x.dtype)


def _selected_axes(use: Use) -> Iterator[AxisLink]:
    operands = use.given("Condition X Y")
    shape = broadcast_shapes(*(operand.shape for operand in operands))
    return broadcast(use, {each: len(shape) - len(each.shape) for each in operands}, shape)


@operator(
    "select",
    "Condition X Y",
    infer=_selected_spec,
    lod="X",
    axes=_selected_axes,
    internal=True,
    native=True,
)
def select(condition: Array, x: Array, y: Array) -> Array:
    """As NumPy's `where`: Condition holds bools, and all three broadcast."""
    if condition.dtype != bool:
        raise ValueError(f"the condition must hold bools, but is {describe(condition)}")
    check_same_dtype(x, y)
    return where(condition, x, y)


@select.gradient("X Y")
def select_grad(
    condition: Array, x_shape: Shape, y_shape: Shape, d_out: Array, wanted: Wanted
) -> tuple[Array | None, Array | None]:
    zero = d_out.dtype.type(0)
    d_x = sum_to_shape(where(condition, d_out, zero), x_shape) if wanted[0] else None
    d_y = sum_to_shape(where(condition, zero, d_out), y_shape) if wanted[1] else None
    return d_x, d_y


@select.row_rule(any_dtype=True, maps=True)
def select_rows(condition: Term, x: Term, y: Term) -> Term:
    if condition.dtype != bool or x.dtype != y.dtype:
        raise NoCompiledForm("its operands differ in dtype")
    out = where(condition, x, y)
    return out if out.dtype == x.dtype else out.seen_as(x.dtype)
