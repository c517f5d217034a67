"""Cross-entropy of probabilities and of logits, against class numbers or distributions."""

from collections.abc import Iterator

from fluidc.graph_compiler.ops.algebra import axes
from fluidc.graph_compiler.ops.algebra.moves import checked_indices
from fluidc.graph_compiler.ops.algebra.pointwise import equal, log, minimum, where
from fluidc.graph_compiler.ops.algebra.primitives import as_lines
from fluidc.graph_compiler.ops.axis_rules import AxesRule, AxisLink, Use
from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sizes import check_floats, check_shape, with_size
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime import arrays, lines, tables

# The row kernels skip a label outside the classes.
_IGNORED = -1
# As in Fluid, a probability of 0 costs this much instead of infinity.
_HIGHEST_COST = 1e20


def class_numbers(label: Array, classes: int, ignore_index: int) -> Array:
    """The labels as an int64 column, each a class or `_IGNORED`."""
    return checked_indices(label, classes, "label", ignore_index).reshape((label.size, 1))


def loss_shape(scores: Shape, label: Shape, axis: int, soft_label: bool) -> Shape:
    """Checks the label too. Class numbers may leave out their axis of 1, if it is the last."""
    if not soft_label and len(label) == axis == len(scores) - 1:
        check_shape("the label", label, scores[:-1])
        return scores[:-1]
    shape = with_size(scores, axis, 1)
    # Fluid reads class numbers in order, so more axes of 1 make no difference to it.
    if (
        not soft_label
        and axis == len(scores) - 1
        and all(size == 1 for size in label[len(shape) :])
    ):
        label = label[: len(shape)]
    check_shape("the label", label, scores if soft_label else shape)
    return shape


def _cross_entropy_spec(x: Spec, label: Spec, *, soft_label: bool) -> Spec:
    if -1 not in x.shape + label.shape:
        return Spec(loss_shape(x.shape, label.shape, len(x.shape) - 1, soft_label))
    return Spec(x.shape[:-1] if len(label.shape) < len(x.shape) else (*x.shape[:-1], 1))


def _over_the_classes(slot: str) -> AxesRule:
    def rule(use: Use) -> Iterator[AxisLink]:
        classes = checked_axis(use.attrs.get("axis", -1), use.rank(slot))
        kept = {axis: axis for axis in range(use.rank(slot)) if axis != classes}
        for operand in use.given(f"{slot} Label"):
            yield from use.links(operand, kept)

    return rule


def _cost(probabilities: Array) -> Array:
    return minimum(-log(probabilities), probabilities.dtype.type(_HIGHEST_COST))


@operator(
    "cross_entropy",
    "X Label",
    "Y saved",
    infer=_cross_entropy_spec,
    lod="X",
    axes=_over_the_classes("X"),
    native=True,
)
def cross_entropy(
    x: Array, label: Array, *, soft_label: bool = False, ignore_index: int = -100
) -> tuple[Array, tuple[Array, Array]]:
    """Saves the labels and the probabilities that they weigh."""
    shape = loss_shape(x.shape, label.shape, x.ndim - 1, soft_label)
    check_floats(x, label if soft_label else None)
    if soft_label:
        return axes.line_total(label * _cost(x)), (label, x)
    classes = class_numbers(label, x.shape[-1], ignore_index).ravel()
    is_ignored = equal(classes, _IGNORED)
    places = where(
        is_ignored, tables.NO_ROW, arrays.positions(classes.size) * x.shape[-1] + classes
    )
    picked = where(is_ignored, x.dtype.type(1), tables.take_rows(x.ravel(), places))
    return _cost(picked).reshape(shape), (classes, picked)


@cross_entropy.gradient("X")
def cross_entropy_grad(
    x_shape: Shape, saved: tuple[Array, Array], d_y: Array, *, soft_label: bool
) -> Array:
    label, picked = saved
    zero = d_y.dtype.type(0)
    if soft_label:
        return where(equal(label, 0), zero, -d_y * label / picked)
    is_label = equal(label[:, None], arrays.positions(x_shape[-1]))
    return where(is_label, (-d_y.ravel() / picked)[:, None], zero).reshape(x_shape)


cross_entropy.also_named("cross_entropy2", spare="MatchX XShape")


def _softmax_with_cross_entropy_specs(logits: Spec, label: Spec, *, axis: int) -> tuple[Spec, Spec]:
    axis = checked_axis(axis, len(logits.shape))
    is_bare = len(label.shape) == axis == len(logits.shape) - 1
    return Spec(logits.shape), Spec(
        logits.shape[:-1] if is_bare else with_size(logits.shape, axis, 1)
    )


@operator(
    "softmax_with_cross_entropy",
    "Logits Label",
    "Softmax Loss saved",
    infer=_softmax_with_cross_entropy_specs,
    lod="Logits",
    axes=_over_the_classes("Logits"),
    native=True,
)
def softmax_with_cross_entropy(
    logits: Array,
    label: Array,
    *,
    soft_label: bool = False,
    ignore_index: int = -100,
    axis: int = -1,
) -> tuple[Array, Array, Array]:
    """Saves the labels, with the classes along their last axis."""
    axis = checked_axis(axis, logits.ndim)
    shape = loss_shape(logits.shape, label.shape, axis, soft_label)
    if axis != logits.ndim - 1:
        softmax, loss, saved = softmax_with_cross_entropy(
            logits.swapaxes(axis, -1),
            label.swapaxes(axis, -1),
            soft_label=soft_label,
            ignore_index=ignore_index,
        )
        return softmax.swapaxes(axis, -1), loss.swapaxes(axis, -1), saved
    if soft_label:
        check_floats(logits, label)
        logs = axes.log_softmax(logits)
        softmax = axes.softmax(logits)
        return softmax, -axes.line_total(label * logs), label
    classes = class_numbers(label, logits.shape[-1], ignore_index)
    rows = as_lines(logits)
    softmax, loss = arrays.empty(rows.shape, rows.dtype), arrays.empty(classes.shape, rows.dtype)
    if rows.size:
        lines.along_lines("cross_entropy", (softmax, loss), (rows, classes))
    return softmax.reshape(logits.shape), loss.reshape(shape), classes


def _logits_grad(softmax: Array, label: Array, d_loss: Array, soft_label: bool) -> Array:
    if soft_label:
        return (softmax * axes.line_total(label) - label) * d_loss
    rows = as_lines(softmax)
    d_rows = arrays.empty(rows.shape, rows.dtype)
    if rows.size:
        lines.along_lines(
            "cross_entropy_grad", [d_rows], (rows, label, d_loss.reshape(label.shape))
        )
    return d_rows.reshape(softmax.shape)


@softmax_with_cross_entropy.gradient("Logits")
def softmax_with_cross_entropy_grad(
    softmax: Array,
    saved: Array,
    d_softmax: Array | None,
    d_loss: Array | None,
    *,
    soft_label: bool,
    axis: int,
) -> Array:
    terms, moved = [], softmax.swapaxes(axis, -1)
    if d_loss is not None:
        d_loss = d_loss.swapaxes(axis, -1) if d_loss.ndim == softmax.ndim else d_loss
        terms.append(_logits_grad(moved, saved, d_loss, soft_label))
    if d_softmax is not None:
        terms.append(axes.softmax_grad(moved, d_softmax.swapaxes(axis, -1)))
    return sum(terms[1:], terms[0]).swapaxes(axis, -1)
