"""The cross-entropy of a projection onto many classes, which never holds all of its logits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fluidc.graph_compiler.ops.algebra.pointwise import both, either, not_equal
from fluidc.graph_compiler.ops.algebra.products import as_matrix
from fluidc.graph_compiler.ops.nn.cross_entropy import class_numbers, loss_shape
from fluidc.graph_compiler.ops.registry import Wanted, operator
from fluidc.graph_compiler.ops.tensor.shaping import reshaped
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime import arrays, lines, tables
from fluidc.runtime.products import Limit, product, weight_gradient

# Rows are done in blocks of this many bytes of logits. The gradient computes again those that it
# finds no room to keep.
_BLOCK_BYTES, _KEPT_BLOCKS = 32 << 20, 2
# Each block reads all the weights, which fewer rows would not repay.
_FEWEST_ROWS = 128


class _Block(NamedTuple):
    start: int
    size: int
    # How many of its rows are computed, in an array; None for all.
    computed: Array | None
    # Its probabilities, if they are kept. A gradient takes them, to work in place.
    kept: list[Array]

    def of(self, rows: Array) -> Array:
        return arrays.narrowed(rows, 0, self.start, self.size)

    def limit(self, of_depth: bool = False) -> Limit | None:
        return None if self.computed is None else Limit(self.computed, of_depth)


class _Saved(NamedTuple):
    # Which rows were computed, or None for all; then their inputs and labels.
    choice: tables.Choice | None
    rows: Array
    classes: Array
    blocks: list[_Block]


def _blocks(rows: int, w: Array, choice: tables.Choice | None) -> list[_Block]:
    """Their number is a power of two, so that few batches need tasks of their own."""
    most, number = max(_BLOCK_BYTES // (w.shape[1] * w.itemsize), _FEWEST_ROWS), 1
    while rows > number * most:
        number *= 2
    blocks = []
    for index in range(number):
        start = rows * index // number
        count = None if choice is None else choice.total - start
        blocks.append(_Block(start, rows * (index + 1) // number - start, count, []))
    return blocks


def _probabilities(saved: _Saved, block: _Block, w: Array, bias: Array, loss: Array) -> Array:
    logits = product(block.of(saved.rows), w, bias, limit=block.limit())
    inputs = logits, block.of(saved.classes)
    lines.along_lines("cross_entropy", (logits, loss), inputs, limit=block.computed)
    return logits


def _rows_that_count(rows: Array, weights: list[Array]) -> tables.Choice | None:
    """A row of weight 0 adds nothing, unless it is not finite."""
    if not weights:
        return None
    counts = both(weights[0], weights[-1])
    total = lines.sum_middle(rows[..., None])[:, 0]
    return tables.choose_rows(either(counts, not_equal(total - total, 0)))


def _chosen(rows: Array, choice: tables.Choice | None) -> Array:
    return rows if choice is None else tables.take_rows(rows, choice.chosen)


def _in_their_places(rows: Array, choice: tables.Choice | None) -> Array:
    """The chosen rows, among zeros."""
    return rows if choice is None else tables.take_rows(rows, choice.places)


@operator(
    "fc_cross_entropy", "X W Bias Label Mask?", "Loss saved", lod="X", internal=True, native=True
)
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
    weights = [classes.ravel() >= 0] if ignore_index >= 0 else []
    if mask is not None and mask.shape == (
        reshaped(shape, masked_shape) if masked_shape else shape
    ):
        weights.append(not_equal(mask.ravel(), 0))
    choice = _rows_that_count(rows, weights)
    blocks = _blocks(math.prod(shape), w, choice)
    saved = _Saved(choice, _chosen(rows, choice), _chosen(classes, choice), blocks)
    losses = [arrays.empty((block.size, 1), x.dtype) for block in blocks]
    # The kept blocks come last, so that no other block is held beside them.
    for index in reversed(range(len(blocks))):
        blocks[index].kept.append(_probabilities(saved, blocks[index], w, bias, losses[index]))
        if not training or index >= _KEPT_BLOCKS:
            blocks[index].kept.clear()
    loss = losses[0] if len(losses) == 1 else arrays.concatenate(losses, 0)
    return _in_their_places(loss, choice).reshape(shape), saved


def _logits_gradient(saved: _Saved, block: _Block, w: Array, bias: Array, d_loss: Array) -> Array:
    if not block.kept:
        unused = arrays.empty((block.size, 1), w.dtype)
        d_logits = probabilities = _probabilities(saved, block, w, bias, unused)
    elif isinstance(block.kept[0], np.ndarray) or arrays.can_overwrite(block.kept[0]):
        d_logits = probabilities = block.kept.pop()
    else:
        d_logits, probabilities = arrays.empty(block.kept[0].shape, w.dtype), block.kept[0]
    inputs = probabilities, block.of(saved.classes), block.of(d_loss)
    lines.along_lines("cross_entropy_grad", [d_logits], inputs, limit=block.computed)
    return d_logits


@fc_cross_entropy.gradient("X W Bias")
def fc_cross_entropy_grad(
    x_shape: Shape, w: Array, bias: Array, saved: _Saved, d_loss: Array, wanted: Wanted
) -> tuple[Array | None, Array | None, Array | None]:
    d_loss = _chosen(d_loss.reshape(saved.classes.shape), saved.choice)
    d_rows, d_w, d_bias = arrays.empty(saved.rows.shape, w.dtype), None, None
    for block in saved.blocks:
        d_logits = _logits_gradient(saved, block, w, bias, d_loss)
        if wanted[0]:
            product(d_logits, w.T, out=block.of(d_rows), limit=block.limit())
        if wanted[1]:
            d_w = weight_gradient(block.of(saved.rows), d_logits, w, d_w, block.limit(True))
        if wanted[2]:
            part = lines.sum_middle(d_logits[None], block.computed).reshape(bias.shape)
            d_bias = part if d_bias is None else d_bias + part
    d_x = _in_their_places(d_rows, saved.choice).reshape(x_shape) if wanted[0] else None
    return d_x, d_w, d_bias
