"""The tokens that a scan runs over, and the order in which it visits them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fluidc._kernels import token_order
from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.control.walks import PACKED, Operands, Settings
from fluidc.graph_compiler.ops.values import Lod, Shape
from fluidc.graph_compiler.regions.launching import Division, Extent
from fluidc.runtime import arrays, keys
from fluidc.runtime.dimensions import smaller
from fluidc.runtime.tables import take_rows
from fluidc.runtime.tracing import launch


class Batch(NamedTuple):
    layout: int
    size: int
    # The rows of all sequences, or the length of a padded batch.
    steps: int
    is_time_major: bool = False
    # The lengths at which the sequences end, or their offsets; None if all take every step.
    ends: Any = None
    lod: Lod = ()
    # The lengths past which a row goes on, but keeps its state.
    masked_lengths: Any = None

    @property
    def is_padded(self) -> bool:
        return self.layout == token_order.PADDED

    @property
    def leading(self) -> Shape:
        """The first axes of inputs and outputs."""
        if not self.is_padded:
            return (self.steps,)
        return (self.steps, self.size) if self.is_time_major else (self.size, self.steps)

    @property
    def extent(self) -> Extent:
        if self.is_padded:
            return Extent(self.size, self.size * self.steps, self.steps)
        # The longest is not known until it runs, and only the division of work depends on it.
        return Extent(self.size, self.steps, smaller(self.steps, 2 * self.steps // self.size))

    @property
    def skips_tokens(self) -> bool:
        return self.is_padded and self.ends is not None

    def new_tokens(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        """An array with a row of `shape` for each token. Those that the loop skips hold zeros."""
        return (arrays.zeros if self.skips_tokens else arrays.empty)((*self.leading, *shape), dtype)

    def as_outer(self, array: Any) -> Any:
        """`[sequences, steps, ...]` or `[rows, 1, ...]`."""
        if not self.is_padded:
            return array[:, None]
        return array.swapaxes(0, 1) if self.is_time_major else array

    def mask(self) -> Any:
        return arrays.positions(self.steps) < self.masked_lengths[:, None]


def _lengths(given: Any, size: int) -> Any:
    """Dense int64. Any that are not whole are rounded up."""
    if given.size != size:
        raise NoCompiledForm("it does not have one length for each sequence")
    lengths = arrays.deferred(given).reshape((size,))
    if lengths.dtype.kind != "f":
        return arrays.contiguous(arrays.converted(lengths, np.int64))
    return arrays.checked_integers(arrays.elementwise("ceil", [lengths]), -(2**62), 2**62)


def batch_of(operands: Operands, settings: Settings) -> Batch:
    first, lengths = operands.inputs[0], operands.lengths
    if 0 in first.shape:
        raise NoCompiledForm("the batch is empty")
    if settings.layout == "sequences":
        return _sequences(operands, settings.level)
    if settings.layout == PACKED:
        assert lengths is not None
        return Batch(
            token_order.PACKED, lengths.size, first.shape[0], ends=_lengths(lengths, lengths.size)
        )
    if first.ndim < 2:
        raise NoCompiledForm("an input has no batch axis")
    is_time_major = settings.layout == "time_major"
    size, steps = first.shape[1::-1] if is_time_major else first.shape[:2]
    batch = Batch(token_order.PADDED, size, steps, is_time_major)
    if lengths is None:
        return batch
    if settings.skip_padding:
        return batch._replace(ends=_lengths(lengths, size))
    return batch._replace(masked_lengths=_lengths(lengths, size))


def _sequences(operands: Operands, level: int) -> Batch:
    lod = operands.input_lods[0]
    if not lod or not -len(lod) <= level < len(lod):
        raise NoCompiledForm("its input has no sequences to step along")
    is_nested = max(map(len, operands.input_lods)) > level % len(lod) + 1
    if is_nested or (level >= 0 and any(operands.state_lods + operands.static_lods)):
        raise NoCompiledForm("its steps, states or static inputs are sequences themselves")
    offsets = arrays.contiguous(lod[-1])
    for other in operands.input_lods[1:]:
        if len(other) == len(lod) and other[-1] is not lod[-1]:
            if other[-1].shape != offsets.shape:
                raise NoCompiledForm("its inputs differ in their sequences")
            arrays.checked_integers(offsets - other[-1], 0, 0)
    return Batch(
        token_order.END_TO_END,
        offsets.shape[0] - 1,
        operands.inputs[0].shape[0],
        ends=offsets,
        lod=lod,
    )


class TokenOrder:
    """See `_kernels/token_order.pyx`. Several loops can share one."""

    def __init__(self, batch: Batch, division: Division, is_reversed: bool) -> None:
        self.batch, self.division = batch, division
        self.table = arrays.empty((2 * division.parts + 3 * batch.extent.tokens + 4,), np.int64)
        self._orders = None
        if batch.ends is not None:
            self._orders = arrays.empty((token_order.ORDER_ROWS, batch.size), np.int64)
        integers = batch.size, batch.steps, batch.layout, is_reversed, division.parts
        outputs = self.table, self._orders
        launch("order_tokens", outputs, [batch.ends], integers, can_refuse=not batch.is_padded)

    @property
    def tensors(self) -> list[Any]:
        return [self.table, self._orders]

    @property
    def token_count(self) -> Any:
        return self.table[:1]

    def _reordered(self, rows: Any, order: int) -> Any:
        return rows if self._orders is None else take_rows(rows, self._orders[order])

    def in_loop_order(self, rows: Any) -> Any:
        """`rows`, which has one for each sequence, in the order of a SEQUENCE buffer."""
        return self._reordered(rows, token_order.ORDER)

    def working_copy(self, rows: Any) -> Any:
        """As `in_loop_order`, in memory of its own."""
        return arrays.deferred(rows).copy() if self._orders is None else self.in_loop_order(rows)

    def in_given_order(self, rows: Any) -> Any:
        return self._reordered(rows, token_order.PLACE)

    def longest_first(self, rows: Any) -> Any:
        return self._reordered(rows, token_order.RANKED)

    def from_longest_first(self, rows: Any) -> Any:
        return self._reordered(rows, token_order.RANK)

    def dropout_keys(self, key: Any, stream: int, seed: int) -> Any:
        """Each token's key, as an OUTER array: the one that the general path gives its row."""
        batch = self.batch
        if batch.layout == token_order.PACKED:
            raise NoCompiledForm("it draws random numbers for packed sequences")
        tokens = batch.as_outer(arrays.empty((*batch.leading, 1), np.uint64))
        places = [None, None]
        if self._orders is not None and not batch.is_padded:
            places = [batch.ends, self._orders[token_order.RANK]]
        first_key = keys.as_array(keys.key_for(key, seed))
        launch("token_keys", [tokens[..., 0]], [first_key, *places], (stream, bool(seed)))
        return tokens
