"""The operators that differentiation itself is made of. A gradient of None is all zeros.

The gradient of a slice, a gather or a lookup holds only what was read, as Pieces or SelectedRows.
It stays so until all reads of its source are added up, so that each costs its own size.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fluidc.graph_compiler.ops.algebra import pointwise
from fluidc.graph_compiler.ops.control.walks import with_ended_rows
from fluidc.graph_compiler.ops.registry import Sparse, operator
from fluidc.graph_compiler.ops.sparse_list import SparseList
from fluidc.graph_compiler.ops.values import (
    LONGEST_RUN,
    Array,
    ArrayGradient,
    Pieces,
    SelectedRows,
    Shape,
    describe,
    joined_rows,
)
from fluidc.runtime import arrays


@operator("backward", "Targets* Seeds*? Sources*", "Gradients*", sparse=Sparse.PASSED_IN)
def backward(
    *,
    stopped: list[str],
    seeded: list[int],
    clipped: Sequence[str] = (),
    lows: Sequence[float] = (),
    highs: Sequence[float] = (),
    checkpoints: Sequence[str] = (),
) -> None:
    """The gradients of Targets' sum in Sources; a pass replaces it once fusion is done.

    Seeds weight the targets whose positions `seeded` lists. No gradient passes through the
    variables that `stopped` names. Those of the `clipped` ones stay between `lows` and `highs`.
    Before the last of any `checkpoints`, only they are kept: see `passes/recomputation.py`.
    """
    raise AssertionError("the pass `differentiate` removes this operator")


@operator("shape_of", internal=True, native=True)
def shape_of(x: Any) -> Shape | None:
    return getattr(x, "shape", None)


@operator("seed_gradient", "X Seed?", internal=True, native=True)
def seed_gradient(x: Array, seed: Array | None, *, checkpoints: Sequence[str] = ()) -> Array:
    if seed is None:
        return arrays.full(x.shape, 1, x.dtype)
    if seed.shape != x.shape:
        raise ValueError(f"a target gradient must be {describe(x)}, but is {describe(seed)}")
    return seed.astype(x.dtype, copy=False)


class GradientSum:
    """Adds up gradients of any kind, each at the cost of its own size.

    A long sum would round its late terms away, so each run of terms is one term of another sum.
    """

    __slots__ = ("_dense", "_earlier_runs", "_is_own", "_items", "_pieces", "_rows", "_terms")

    def __init__(self) -> None:
        self._dense: Array | None = None
        # Whether `_dense` was made here, and so may be added to in place.
        self._is_own = False
        self._rows: list[SelectedRows] = []
        self._pieces: list[Pieces] = []
        self._items: ArrayGradient | None = None
        # How many terms `_dense` or `_items` has.
        self._terms = 0
        self._earlier_runs: GradientSum | None = None

    def add(self, part: Any) -> None:
        if part is None:
            return
        if isinstance(part, SelectedRows):
            self._rows.append(part)
        elif isinstance(part, Pieces):
            self._pieces.append(part)
        else:
            if self._terms == LONGEST_RUN:
                self._end_run()
            self._add_to_run(part)

    def add_to_first_rows(self, part: Array | None) -> None:
        """For a batch that grows: `part` has at least the rows of all parts before it."""
        if part is not None:
            self._grow(len(part))
            self.add(part)

    def _grow(self, rows: int) -> None:
        self._dense = with_ended_rows(self._dense, rows)
        if self._earlier_runs is not None:
            self._earlier_runs._grow(rows)

    def _end_run(self) -> None:
        if self._earlier_runs is None:
            self._earlier_runs = GradientSum()
        self._earlier_runs.add(self._dense if self._items is None else self._items)
        self._dense = self._items = None
        self._is_own, self._terms = False, 0

    def _add_to_run(self, part: Any) -> None:
        self._terms += 1
        if isinstance(part, SparseList):
            self._items = part if self._items is None else self._items.merged(part, add_gradients)
        elif self._dense is None:
            self._dense = part
        elif self._is_own and arrays.is_real(part) and part.shape == self._dense.shape:
            arrays.elementwise("add", (self._dense, part), out=self._dense)
        else:
            self._dense = pointwise.add(self._dense, part)
            self._is_own = True

    def result(self, whole: bool = False) -> Any:
        """Unless it must be `whole`, a sum of parts alone stays in parts."""
        if self._rows:
            rows = joined_rows(self._rows)
            self._rows = []
            if self._dense is None and not self._pieces and not whole:
                return rows
            self.add(rows.to_dense())
        if self._pieces:
            pieces = self._pieces[0]._replace(
                parts=[p for each in self._pieces for p in each.parts]
            )
            self._pieces = []
            if self._dense is None and not whole:
                return pieces
            self.add(pieces.to_dense())
        if self._earlier_runs is not None:
            self._add_to_run(self._earlier_runs.result())
            self._earlier_runs = None
        return self._dense if self._items is None else self._items


def sum_of(parts: Iterable[Any], whole: bool = False) -> Any:
    total = GradientSum()
    for part in parts:
        total.add(part)
    return total.result(whole)


def add_gradients(a: Any, b: Any) -> Any:
    if a is None or b is None:
        return b if a is None else a
    return sum_of((a, b))


@operator("accumulate", "X*", internal=True, native=True)
def accumulate(x: list[Any], *, whole: bool) -> Any:
    return sum_of(x, whole)


@operator("gradient_of", "X Gradient?", lod="X", internal=True, native=True)
def gradient_of(x: Array, gradient: Any, *, sparse: bool) -> Any:
    """A gradient as users see it: never None, with X's LoD, and sparse only if declared so."""
    if gradient is None and sparse:
        return SelectedRows(np.zeros(0, np.int64), np.zeros((0, *x.shape[1:]), x.dtype), x.shape[0])
    if gradient is None:
        return arrays.zeros(x.shape, x.dtype)
    if isinstance(gradient, Pieces) or (isinstance(gradient, SelectedRows) and not sparse):
        return gradient.to_dense()
    return gradient
