"""Choosing between two tensors, element by element."""

from fluidc.graph_compiler.ops.algebra.formulas import formula, of_one_shape
from fluidc.graph_compiler.ops.algebra.pointwise import where
from fluidc.graph_compiler.ops.algebra.primitives import Tensor


@formula("choose", "X Y Mask", differentiable="X Y", integers=True)
def choose(x: Tensor, y: Tensor, mask: Tensor) -> Tensor:
    """Mask holds ones and zeros of the others' dtype."""
    x, y, mask = of_one_shape(x, y, mask)
    return where(mask > 0, x, y)
