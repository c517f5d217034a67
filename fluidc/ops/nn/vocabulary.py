"""The cross-entropy of a projection onto many classes, which never holds all of its logits."""

import math
from typing import NamedTuple

import numpy as np

from fluidc._kernels import dense, gemm, rowwise
from fluidc._kernels.tables import gather_rows
from fluidc.ops.math.products import as_matrix
from fluidc.ops.nn.cross_entropy import class_numbers, loss_shape
from fluidc.ops.registry import Wanted, operator
from fluidc.ops.values import Array

# Rows are done in blocks of this many bytes of logits. The gradient computes again those that it
# finds no room to keep.
_BLOCK_BYTES, _KEPT_BLOCKS = 32 << 20, 2
# Each block reads all the weights, which fewer rows would not repay.
_FEWEST_ROWS = 128


class _Saved(NamedTuple):
    classes: Array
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


@operator("fc_cross_entropy", "X W Bias Label", "Loss saved", lod="X", internal=True)
def fc_cross_entropy(
    x: Array,
    w: Array,
    bias: Array,
    label: Array,
    training: bool,
    *,
    row_axes: int,
    ignore_index: int = -100,
) -> tuple[Array, _Saved]:
    """The loss of `softmax_with_cross_entropy(x @ w + bias, label)`."""
    rows = as_matrix(x, row_axes)
    shape = loss_shape((*x.shape[:row_axes], w.shape[1]), label.shape, row_axes, False)
    saved = _Saved(class_numbers(label, w.shape[1], ignore_index), {})
    loss = np.empty((len(rows), 1), x.dtype)
    # The kept blocks come last, so that no other block is held beside them.
    for number, block in reversed(list(enumerate(_blocks(len(rows), w)))):
        saved.kept[block.start] = _probabilities(
            rows[block], w, bias, saved.classes[block], loss[block]
        )
        if not training or number >= _KEPT_BLOCKS:
            saved.kept.clear()
    return loss.reshape(shape), saved


@fc_cross_entropy.gradient("X W Bias")
def fc_cross_entropy_grad(
    x: Array,
    w: Array,
    bias: Array,
    loss: Array,
    saved: _Saved,
    d_loss: Array,
    wanted: Wanted,
    *,
    row_axes: int,
) -> tuple[Array | None, Array | None, Array | None]:
    rows, d_loss, loss = as_matrix(x, row_axes), d_loss.reshape(-1, 1), loss.reshape(-1, 1)
    d_rows, d_w, d_bias = np.zeros(rows.shape, x.dtype), None, np.zeros(bias.shape, x.dtype)
    for block in _blocks(len(rows), w):
        d = saved.kept.pop(block.start, None)
        # A masked row adds nothing, unless it is NaN.
        counts = d_loss[block, 0] != 0
        if not counts.all():
            counts |= ~np.isfinite(loss[block, 0] + dense.sum_middle(rows[block, :, None])[:, 0])
        counted = np.flatnonzero(counts)
        chosen: slice | Array = block
        if len(counted) < 0.9 * (block.stop - block.start):
            chosen, d = counted + block.start, None if d is None else gather_rows(d, counted)
        if not len(counted):
            continue
        inputs, classes = rows[chosen], saved.classes[chosen]
        if d is None:
            d = _probabilities(inputs, w, bias, classes, np.empty(classes.shape, x.dtype))
        rowwise.apply("cross_entropy_grad", (d, d, classes, d_loss[chosen]))
        if wanted[0]:
            d_rows[chosen] = dense.product(d, w.T)
        if wanted[1]:
            d_w = gemm.product(inputs.T, d, d_w, d_w)
        if wanted[2]:
            d_bias += dense.sum_middle(d[None])[0]
    if wanted[1] and d_w is None:
        d_w = np.zeros(w.shape, x.dtype)
    return d_rows.reshape(x.shape), d_w, d_bias
