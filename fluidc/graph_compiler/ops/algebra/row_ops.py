"""A region as one row of the batch sees it: each value is a flat row, made by a RowOp."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from fluidc.graph_compiler.ops.algebra.primitives import Primitive


class Grid(NamedTuple):
    """The three axes as which an operation sees a row."""

    planes: int
    lines: int
    cols: int


class Presence(NamedTuple):
    """Which axes of a grid an operand has. It broadcasts along the others."""

    planes: bool = True
    lines: bool = True
    cols: bool = True


ALL = Presence()
ONE_A_LINE = Presence(cols=False)
SAME_IN_EACH_LINE = Presence(lines=False)
SAME_IN_EACH_PLANE = Presence(planes=False)
ONE_A_ROW = Presence(planes=False, lines=False, cols=False)


class Key(NamedTuple):
    """Names an array that a run supplies, such as `Key("input", 0)` or `Key("d_state", 1)`."""

    role: str
    position: int


@dataclass(eq=False)
class Row:
    """Made by an operation, or else stored in the array `key`, or else one number."""

    width: int
    maker: RowOp | None = None
    key: Key | None = None
    # For a stored row: whether each sequence, or each row of a map, has its own.
    is_own: bool = False
    number: float | None = None


class RowUse(NamedTuple):
    """A row as one operation reads or writes it."""

    row: Row
    axes: Presence = ALL


@dataclass(frozen=True, eq=False)
class Weight:
    """A block of a captured tensor, which is seen as a matrix of `matrix_width` columns."""

    captured: int
    matrix_width: int
    top: int
    height: int
    left: int
    width: int
    transposed: bool
    precision: str = ""

    @property
    def area(self) -> int:
        return self.height * self.width

    def overlaps(self, other: Weight) -> bool:
        in_rows = self.top < other.top + other.height and other.top < self.top + self.height
        return (
            in_rows and self.left < other.left + other.width and other.left < self.left + self.width
        )


class Window(NamedTuple):
    """Elements of a row, by their strides along a grid."""

    offset: int
    strides: tuple[int, ...]


class Columns(NamedTuple):
    """Where a slice starts, among the columns of its input."""

    start: int
    among: int


class Transposed(NamedTuple):
    """For each factor of a matmul."""

    left: bool
    right: bool


Detail = Key | Weight | Window | Columns | Transposed | None


@dataclass(eq=False)
class RowOp:
    """A kernel by its name, or one of the types below, with what `detail` holds.

    gather, scatter  a token's row of an outer array: its Key
    read, write      a state
    store            the row of a map's result
    add_to           a stored row, which belongs to the sequence or to all of them
    keep             rows that must outlive the loop
    product          inputs[0] @ weight (+ inputs[1]), for each plane: the Weight
    matmul           of two rows: which are Transposed
    slice, concat    along cols: for a slice, its Columns
    pick, place      reading a Window of the input, and writing one of an output of zeros
    stop             the same row, without a gradient
    """

    type: str
    grid: Grid
    inputs: list[RowUse]
    outputs: list[RowUse]
    scalars: tuple[float, ...] = ()
    detail: Detail = None
    primitive: Primitive | None = None

    @property
    def key(self) -> Key:
        return cast(Key, self.detail)

    @property
    def weight(self) -> Weight:
        return cast(Weight, self.detail)

    @property
    def window(self) -> Window:
        return cast(Window, self.detail)

    @property
    def columns(self) -> Columns:
        return cast(Columns, self.detail)

    @property
    def transposed(self) -> Transposed:
        return cast(Transposed, self.detail)

    @property
    def reads(self) -> list[Row]:
        return [use.row for use in self.inputs]

    @property
    def writes(self) -> list[Row]:
        return [use.row for use in self.outputs]

    @property
    def is_flat(self) -> bool:
        """Whether its operands match element for element."""
        return all(use.axes == ALL for use in self.inputs + self.outputs)

    @property
    def is_view(self) -> bool:
        return self.type in ("slice", "stop") and self.grid.lines == 1


def flat(width: int) -> Grid:
    return Grid(1, 1, width)


def sizes_along(grid: Grid, axes: Presence) -> Grid:
    planes, line_count, cols = (
        size if present else 1 for size, present in zip(grid, axes, strict=True)
    )
    return Grid(planes, line_count, cols)


def make(
    kind: str | Primitive,
    grid: Grid,
    inputs: Iterable[Row | RowUse],
    scalars: Sequence[float] = (),
    detail: Detail = None,
    outputs: Sequence[Presence] = (ALL,),
) -> RowOp:
    uses = [given if isinstance(given, RowUse) else RowUse(given) for given in inputs]
    if isinstance(kind, str):
        row_op = RowOp(kind, grid, uses, [], tuple(scalars), detail)
    else:
        row_op = RowOp(kind.name, grid, uses, [], tuple(scalars), detail, kind)
    row_op.outputs = [
        RowUse(Row(math.prod(sizes_along(grid, axes)), row_op), axes) for axes in outputs
    ]
    return row_op


def compute(
    kind: str | Primitive,
    grid: Grid,
    *inputs: Row | RowUse,
    scalars: Sequence[float] = (),
    detail: Detail = None,
) -> Row:
    return make(kind, grid, inputs, scalars, detail).writes[0]


def elementwise(kind: str | Primitive, *rows: Row) -> Row:
    return compute(kind, flat(rows[0].width), *rows)


def filled(width: int, value: float = 0.0) -> Row:
    return compute("fill", flat(width), scalars=(value,))


def gathered(key: tuple[str, int], width: int) -> Row:
    return compute("gather", flat(width), detail=Key(*key))


def sliced(row: Row, line_count: int, start: int, size: int) -> Row:
    cols = row.width // line_count
    return (
        row
        if size == cols
        else compute("slice", Grid(1, line_count, size), row, detail=Columns(start, cols))
    )


def joined(rows: Sequence[Row], line_count: int = 1) -> Row:
    cols = sum(row.width for row in rows) // line_count
    return rows[0] if len(rows) == 1 else compute("concat", Grid(1, line_count, cols), *rows)


def underlying(row: Row) -> Row:
    """The row that this one is a view of."""
    while row.maker and row.maker.is_view:
        row = row.maker.reads[0]
    return row


def product(row: Row, weight: Weight, planes: int = 1) -> Row:
    cols = weight.height if weight.transposed else weight.width
    return compute("product", Grid(planes, 1, cols), row, detail=weight)


def sink(type: str, *rows: Row, target: Row | None = None, detail: Detail = None) -> RowOp:
    outputs = [] if target is None else [RowUse(target)]
    return RowOp(type, flat(rows[0].width), [RowUse(row) for row in rows], outputs, detail=detail)
