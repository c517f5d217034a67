"""The cross-entropy of a projection onto many classes, which never holds all of its logits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fluidc._kernels import copies, dense, gemm, rowwise
from fluidc._kernels.tables import gather_rows, sum_rows
from fluidc.graph_compiler.ops.math.products import as_matrix
from fluidc.graph_compiler.ops.nn.cross_entropy import class_numbers, loss_shape
from fluidc.graph_compiler.ops.registry import Wanted, operator
from fluidc.graph_compiler.ops.tensor.shaping import reshaped
from fluidc.graph_compiler.ops.values import Array, Shape

# Rows are done in blocks of this many bytes of logits. The gradient computes again those that it
# finds no room to keep.
_BLOCK_BYTES, _KEPT_BLOCKS = 32 << 20, 2
# Each block reads all the weights, which fewer rows would not repay.
_FEWEST_ROWS = 128
# With a larger share of the rows left, picking them out costs more than it saves.
_WORTH_CHOOSING = 0.9


class _Saved(NamedTuple):
    # The rows that were computed, or None for all; then their inputs, labels and losses.
    chosen: Array | None
    rows: Array
    classes: Array
    loss: Array
    # The probabilities of some blocks, by first row. A gradient takes them, to work in place.
    kept: dict[int, Array]


def _blocks(rows: int, w: Array) -> list[slice]:
    most = max(_BLOCK_BYTES // (w.shape[1] * w.itemsize), _FEWEST_ROWS)
    count = math.ceil(rows / most)
    return [slice(rows * i // count, rows * (i + 1) // count) for i in range(count)]


def _probabilities(x: Array, w: Array, bias: Array, classes: Array, loss: Array) -> Array:
    logits = dense.product(x, w, bias)
    rowwise.apply("cross_entropy", (logits, loss, logits, classes))
    return logits


def _may_count(weights: Array, rows: Array) -> Array:
    """A row of weight 0 adds nothing, unless it is not finite."""
    counts = weights != 0
    return (
        counts if counts.all() else counts | ~np.isfinite(dense.sum_middle(rows[..., None])[:, 0])
    )


def _unmasked(rows: Array, mask: Array | None, shape: Shape) -> Array | None:
    """The rows to compute; None for all. With none at all, a NaN in the weights would not show."""
    if mask is None or mask.shape != shape:
        return None
    counted = np.flatnonzero(_may_count(mask.reshape(-1), rows))
    return counted if 0 < len(counted) < _WORTH_CHOOSING * len(rows) else None


@operator("fc_cross_entropy", "X W Bias Label Mask?", "Loss saved", lod="X", internal=True)
def fc_cross_entropy(
    x: Array,
    w: Array,
    bias: Array,
    label: Array,
    mask: Array | None,
    training: bool,
    *,
    row_axes: int,
    ignore_index: int = -100,
    masked_shape: Sequence[int] = (),
) -> tuple[Array, _Saved]:
    """The loss of `softmax_with_cross_entropy(x @ w + bias, label)`.

    A mask is what it will be multiplied by, once it is reshaped to any `masked_shape`.
    """
    rows = as_matrix(x, row_axes)
    shape = loss_shape((*x.shape[:row_axes], w.shape[1]), label.shape, row_axes, False)
    classes = class_numbers(label, w.shape[1], ignore_index)
    chosen = _unmasked(rows, mask, reshaped(shape, masked_shape) if masked_shape else shape)
    if chosen is not None:
        rows, classes = gather_rows(rows, chosen), classes[chosen]
    loss = np.empty((len(rows), 1), x.dtype)
    saved = _Saved(chosen, rows, classes, loss, {})
    # The kept blocks come last, so that no other block is held beside them.
    for number, block in reversed(list(enumerate(_blocks(len(rows), w)))):
        saved.kept[block.start] = _probabilities(rows[block], w, bias, classes[block], loss[block])
        if not training or number >= _KEPT_BLOCKS:
            saved.kept.clear()
    return _in_place(loss, chosen, shape), saved


def _in_place(rows: Array, chosen: Array | None, shape: Shape) -> Array:
    """The chosen rows, among zeros."""
    if chosen is not None:
        rows = sum_rows(chosen, rows, math.prod(shape) // rows.shape[1])
    return rows.reshape(shape)


@fc_cross_entropy.gradient("X W Bias")
def fc_cross_entropy_grad(
    x_shape: Shape, w: Array, bias: Array, saved: _Saved, d_loss: Array, wanted: Wanted
) -> tuple[Array | None, Array | None, Array | None]:
    rows, d_loss = saved.rows, d_loss.reshape(-1, 1)
    if saved.chosen is not None:
        d_loss = d_loss[saved.chosen]
    d_rows, d_w, d_bias = copies.zeros(rows.shape, w.dtype), None, np.zeros(bias.shape, w.dtype)
    for block in _blocks(len(rows), w):
        d = saved.kept.pop(block.start, None)
        counts = _may_count(d_loss[block, 0], rows[block]) | ~np.isfinite(saved.loss[block, 0])
        counted = np.flatnonzero(counts)
        chosen: slice | Array = block
        if len(counted) < _WORTH_CHOOSING * (block.stop - block.start):
            chosen, d = counted + block.start, None if d is None else gather_rows(d, counted)
        if not len(counted):
            continue
        inputs, classes = rows[chosen], saved.classes[chosen]
        if d is None:
            d = _probabilities(inputs, w, bias, classes, np.empty(classes.shape, w.dtype))
        rowwise.apply("cross_entropy_grad", (d, d, classes, d_loss[chosen]))
        if wanted[0] and chosen is block:
            gemm.product(d, w.T, out=d_rows[block])
        elif wanted[0]:
            d_rows[chosen] = dense.product(d, w.T)
        if wanted[1]:
            d_w = gemm.product(inputs.T, d, d_w, d_w)
        if wanted[2]:
            d_bias += dense.sum_middle(d[None])[0]
    if wanted[1] and d_w is None:
        d_w = np.zeros(w.shape, w.dtype)
    return _in_place(d_rows, saved.chosen, x_shape), d_w, d_bias
