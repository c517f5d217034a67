"""A step as seen by one sequence: every value is a flat row, and the batch axis is implied."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# A step sees a row as (folds, mids, cols). An operand may lack some of those axes: it broadcasts.
Grid = tuple[int, int, int]
Axes = tuple[bool, bool, bool]
ALL: Axes = (True, True, True)
# Names an array that a run supplies, such as ("input", 0) or ("d_state", 1).
Key = tuple[str, int]
VIEWS = ("slice", "stop")


class Unsupported(Exception):
    """Why a body cannot be compiled."""


@dataclass(eq=False)
class Row:
    """Made by a step, or else stored in the array `key`."""

    width: int
    maker: Step | None = None
    key: Key | None = None
    # For a stored row: whether each sequence has its own.
    per_sequence: bool = False


class Use(NamedTuple):
    row: Row
    axes: Axes = ALL


class Weight(NamedTuple):
    """A block of a captured matrix."""

    captured: int
    top: int
    bottom: int
    left: int
    right: int
    transposed: bool

    @property
    def area(self) -> int:
        return (self.bottom - self.top) * (self.right - self.left)

    def overlaps(self, other: Weight) -> bool:
        in_rows = self.top < other.bottom and other.top < self.bottom
        return in_rows and self.left < other.right and other.left < self.right


@dataclass(eq=False)
class Step:
    """A row kernel by its name, or one of the kinds below, with what `detail` holds.

    gather, scatter      a token's row of an outer array: its Key
    read, write, add_to  a stored row that belongs to the sequence, or for add_to to all of them
    keep                 rows that must outlive the loop
    product              inputs[0] @ weight (+ inputs[1]), for each fold: the Weight
    matmul               of two rows: whether each is transposed
    slice, concat        along cols: for a slice, its first column and the input's cols
    permute              swaps folds and mids
    stop                 the same row, without a gradient
    """

    kind: str
    grid: Grid
    inputs: list[Use]
    outputs: list[Use]
    scalars: tuple[float, ...] = ()
    detail: Any = None

    @property
    def rows(self) -> list[Row]:
        return [use.row for use in self.inputs]

    @property
    def is_flat(self) -> bool:
        """Whether its operands match element for element."""
        return all(use.row.width == math.prod(self.grid) for use in self.inputs + self.outputs)

    def produce(self, *rows: Row) -> Step:
        """Make this the step that computes `rows`, which other steps may already use."""
        for position, row in enumerate(rows):
            self.outputs[position] = Use(row, self.outputs[position].axes)
            row.maker = self
        return self


@dataclass
class Program:
    """The steps that `sinks` need. `given` rows were computed by an earlier program."""

    sinks: list[Step] = field(default_factory=list)
    given: Collection[Row] = frozenset()

    def maker(self, row: Row) -> Step | None:
        return None if row in self.given else row.maker

    def steps(self) -> list[Step]:
        """In an order that computes each row just before it is first needed."""
        done: dict[Step, None] = {}
        pending = [(sink, False) for sink in reversed(self.sinks)]
        while pending:
            step, is_ready = pending.pop()
            if is_ready:
                done[step] = None
            elif step not in done:
                makers = filter(None, map(self.maker, reversed(step.rows)))
                pending += [(step, True), *((maker, False) for maker in makers)]
        return list(done)

    def use_counts(self) -> Counter[Row]:
        return Counter(row for step in self.steps() for row in step.rows)


def width_of(grid: Grid, axes: Axes) -> int:
    return math.prod(size for size, present in zip(grid, axes, strict=True) if present)


def flat(width: int) -> Grid:
    return 1, 1, width


def make(
    kind: str,
    grid: Grid,
    inputs: Iterable[Row | Use],
    scalars: tuple[float, ...] = (),
    detail: Any = None,
    outputs: Sequence[Axes] = (ALL,),
) -> Step:
    uses = [given if isinstance(given, Use) else Use(given) for given in inputs]
    step = Step(kind, grid, uses, [], scalars, detail)
    step.outputs = [Use(Row(width_of(grid, axes), step), axes) for axes in outputs]
    return step


def compute(
    kind: str,
    grid: Grid,
    *inputs: Row | Use,
    scalars: tuple[float, ...] = (),
    detail: Any = None,
    axes: Axes = ALL,
) -> Row:
    return make(kind, grid, inputs, scalars, detail, (axes,)).outputs[0].row


def pointwise(kind: str, *rows: Row, scalars: tuple[float, ...] = ()) -> Row:
    return compute(kind, flat(rows[0].width), *rows, scalars=scalars)


def scaled(row: Row, factor: float, offset: float = 0.0) -> Row:
    return row if (factor, offset) == (1, 0) else pointwise("scale", row, scalars=(factor, offset))


def filled(width: int, value: float = 0.0) -> Row:
    return compute("fill", flat(width), scalars=(value,))


def gathered(key: Key, width: int) -> Row:
    return compute("gather", flat(width), detail=key)


def sliced(row: Row, mids: int, start: int, size: int) -> Row:
    cols = row.width // mids
    return row if size == cols else compute("slice", (1, mids, size), row, detail=(start, cols))


def joined(rows: Sequence[Row], mids: int = 1) -> Row:
    cols = sum(row.width for row in rows) // mids
    return rows[0] if len(rows) == 1 else compute("concat", (1, mids, cols), *rows)


def summed(rows: Sequence[Row]) -> Row:
    total = rows[0]
    for row in rows[1:]:
        total = pointwise("add", total, row)
    return total


def reduced(kind: str, row: Row, before: int, size: int, after: int, scale: float = 1.0) -> Row:
    """The `sum` or `max` over the middle axis of `[before, size, after]`."""
    if after == 1:
        kind, grid, axes = kind + "_cols", (1, before, size), (True, True, False)
    else:
        kind, grid, axes = kind + "_mids", (before, size, after), (True, False, True)
    return compute(kind, grid, row, scalars=(scale,), axes=axes)


def is_view(step: Step) -> bool:
    return step.kind in VIEWS and step.grid[1] == 1


def product(row: Row, weight: Weight, folds: int = 1) -> Row:
    base = row
    while base.maker and is_view(base.maker):
        base = base.maker.rows[0]
    if base.maker is None:
        # The weight's gradient needs this factor once for each token.
        row = pointwise("copy", row)
    cols = weight.bottom - weight.top if weight.transposed else weight.right - weight.left
    return compute("product", (folds, 1, cols), row, detail=weight)


def sink(kind: str, *rows: Row, target: Row | None = None, detail: Any = None) -> Step:
    outputs = [] if target is None else [Use(target)]
    return Step(kind, flat(rows[0].width), [Use(row) for row in rows], outputs, detail=detail)
