"""Dropout."""

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.algebra import row_ops
from fluidc.graph_compiler.ops.algebra.pointwise import multiply, times
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.axis_rules import element_wise
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sizes import check_floats
from fluidc.graph_compiler.ops.values import Array
from fluidc.runtime.keys import dropout_mask, key_for


def dropout_factor(probability: float, implementation: str, is_test: bool) -> float:
    """What the elements that are kept are multiplied by."""
    if not 0 <= probability <= 1:
        raise ValueError(f"dropout_prob must be in [0, 1], but is {probability}")
    if implementation == "downgrade_in_infer":
        return 1 - probability if is_test else 1.0
    if implementation == "upscale_in_train":
        return 1.0 if is_test or probability == 1 else 1 / (1 - probability)
    raise ValueError(
        "dropout_implementation must be downgrade_in_infer or upscale_in_train, "
        f"but is {implementation!r}"
    )


def _dropout_spec(x: Spec, *, dropout_prob: float, dropout_implementation: str) -> Spec:
    dropout_factor(dropout_prob, dropout_implementation, False)
    return Spec(x.shape)


@operator(
    "dropout",
    "X",
    "Out saved",
    infer=_dropout_spec,
    lod="X",
    axes=element_wise(),
    spare="Mask",
    native=True,
)
def dropout(
    x: Array,
    entropy: int,
    *,
    dropout_prob: float = 0.5,
    is_test: bool = False,
    fix_seed: bool = False,
    seed: int = 0,
    dropout_implementation: str = "downgrade_in_infer",
) -> tuple[Array, Array | None]:
    kept = dropout_factor(dropout_prob, dropout_implementation, is_test)
    if kept != 1:
        check_floats(x)
    if is_test or dropout_prob == 0:
        return times(x, kept), None
    mask = dropout_mask(x, dropout_prob, kept, key_for(entropy, seed if fix_seed else 0))
    return multiply(x, mask), mask


@dropout.gradient("X")
def dropout_grad(
    saved: Array | None,
    d_out: Array,
    *,
    dropout_prob: float,
    is_test: bool,
    dropout_implementation: str,
) -> Array:
    if saved is None:
        return times(d_out, dropout_factor(dropout_prob, dropout_implementation, is_test))
    return multiply(d_out, saved)


@dropout.row_rule(maps=True)
def dropout_rows(
    x: Term,
    stream: int,
    *,
    dropout_prob: float,
    is_test: bool,
    fix_seed: bool,
    seed: int,
    dropout_implementation: str,
) -> Term:
    kept = dropout_factor(dropout_prob, dropout_implementation, is_test)
    if is_test or dropout_prob == 0:
        return x * kept
    x, region = x.per_row(), x.region
    if len(region.batch) > 1 and x.row.width == 1:
        raise NoCompiledForm("a key for each element would cost more than the mask")
    if not region.batch and x.shape[0] != 1:
        raise NoCompiledForm("each row of the batch needs a key of its own")
    region.streams[stream] = seed if fix_seed else 0, x.row.width
    key = row_ops.RowUse(
        region.token_row(row_ops.Key("keys", stream), 8 // x.dtype.itemsize), row_ops.ONE_A_ROW
    )
    mask = row_ops.compute(
        "dropout_mask", row_ops.flat(x.row.width), key, scalars=(dropout_prob, kept)
    )
    return x * x.like(mask)
