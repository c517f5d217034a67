"""The compiled forms of one region, and what loops and maps share in running them.

Sizes that a program leaves unknown stay unknown in the compiled form, so a new one costs no
compilation. A region gets another form only where its structure changes, as when a size becomes 1.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from fluidc._kernels import launch, loop
from fluidc._kernels.fit import Fit
from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES
from fluidc.graph_compiler.ir.dead_code import drop_dead_code
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ir.row_form import without_maps
from fluidc.graph_compiler.ops.algebra.checked import exact_limit
from fluidc.graph_compiler.ops.algebra.steps import Key, Row, Step, sink
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.graph_compiler.regions.layout import Buffer, Layout
from fluidc.runtime.dimensions import Dimensions

Compiled = TypeVar("Compiled")
_MOST_VARIANTS = 64


class Argument(NamedTuple):
    """An operand as a compilation sees it."""

    shape: Shape
    dtype: np.dtype[Any]


class Variants(Generic[Compiled]):
    """The most recently used come first. A failure is remembered too, as its reason."""

    def __init__(
        self, values: Sequence[Value], compile: Callable[[Dimensions, list[Argument]], Compiled]
    ) -> None:
        self._values, self._compile = values, compile
        # Replaced and never changed, since other threads may be reading it.
        self._entries: list[tuple[Fit, Compiled | str]] = []

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, arrays: list[Any], sequence_count: int = 1) -> tuple[Compiled | str, list[int]]:
        """The form for these arrays, or why there is none; and the sizes that it needs."""
        entries = self._entries
        for entry in entries:
            sizes = entry[0].measure(arrays, sequence_count)
            if sizes is not None:
                if entry is not entries[0]:
                    self._entries = [entry, *(other for other in entries if other is not entry)]
                return entry[1], sizes
        if not all(isinstance(array, np.ndarray) for array in arrays):
            return "it reads something other than a tensor", []
        dimensions = Dimensions(sequence_count)
        arguments = [
            Argument(dimensions.shape_of(value.name, array, value.shape), array.dtype)
            for value, array in zip(self._values, arrays, strict=True)
        ]
        try:
            form: Compiled | str = self._compile(dimensions, arguments)
        except NoCompiledForm as reason:
            form = str(reason)
        fit = dimensions.fit()
        self._entries = [(fit, form), *entries[: _MOST_VARIANTS - 1]]
        return form, fit.measure(arrays, sequence_count) or []


def forward_body(node: Node) -> Graph:
    """The body without what it returns for the general path's gradient, and without inner maps."""
    (full,) = node.bodies
    count = node.recording.results if node.recording else len(full.results)
    body = Graph(full.params, list(without_maps(full.nodes)), full.results[:count])
    if not any(inner.body for inner in body.nodes):
        drop_dead_code(body)
    return body


def real_dtype(arguments: Sequence[Argument], body: Graph) -> np.dtype[Any]:
    """The dtype that a region's rows hold: that of the first floats among its values."""
    dtypes = [argument.dtype for argument in arguments]
    dtypes += [NUMPY_DTYPES[node.writes[0].dtype] for node in body.nodes]
    dtype = next((dtype for dtype in dtypes if dtype.kind == "f"), np.dtype(np.float64))
    if dtype.char not in "fd" or any(0 in argument.shape for argument in arguments):
        raise NoCompiledForm(f"it computes in {dtype}, or an input is empty")
    return dtype


def by_rows_or_whole(
    rows: int, arguments: list[Argument], compile: Callable[[Shape, list[Argument]], Compiled]
) -> Compiled:
    """`compile(extent, arguments)` for separate rows, or failing that with the batch as one row."""
    if rows != 1:
        with contextlib.suppress(NoCompiledForm):
            return compile((rows,), arguments)
    # The gates of a single row are found only if its size is known to be 1.
    ones = [(tuple(1 if s == 1 else s for s in shape[:1]) + shape[1:], d) for shape, d in arguments]
    return compile((), [Argument(*argument) for argument in ones])


def stored(row: Row, role: str, position: int) -> Step:
    return sink("store", row, target=Row(row.width, key=(role, position), is_own=True))


def numbered(**counts: int) -> list[Key]:
    return [(role, index) for role, count in counts.items() for index in range(count)]


def binding(
    layout: Layout, given: Sequence[Key | Buffer], backward: bool = False
) -> launch.Binding:
    """Runs `layout` on a list with an array for each of `given`, which starts with the captured."""
    positions: dict[object, int] = {key: position for position, key in enumerate(given)}
    roles = [buffer.key[0] if buffer.key else "" for buffer in layout.buffers]
    return launch.Binding(
        layout.call_list(),
        [positions.get(buffer, positions.get(buffer.key, -1)) for buffer in layout.buffers],
        {number for number, role in enumerate(roles) if role in ("state", "d_state")},
        [(weight.captured, weight[1:]) for weight in layout.weights],
        backward,
    )


def keys_read(*layouts: Layout | None) -> set[Key | None]:
    return {buffer.key for layout in layouts if layout for buffer in layout.buffers}


def as_floats(array: Array, dtype: np.dtype[Any]) -> Array | None:
    """Bools or integers as rows hold them; None if that would round one."""
    largest = exact_limit(dtype)
    if array.dtype.kind != "b" and not -largest <= int(array.min()) <= int(array.max()) <= largest:
        return None
    return array.astype(dtype)


def converted(layout: Layout, captured: Sequence[Argument]) -> list[int]:
    """The captured values that the rows read, and that are bools or integers."""
    read, dtype = keys_read(layout), layout.region.dtype
    return [
        i for i, value in enumerate(captured) if value.dtype != dtype and ("captured", i) in read
    ]


def convert(arrays: list[Any], positions: Sequence[int], dtype: np.dtype[Any]) -> bool:
    """Replace these by floats; False if that would round one."""
    for position in positions:
        arrays[position] = as_floats(arrays[position], dtype)
        if arrays[position] is None:
            return False
    return True


def summed_over_threads(partial_sums: Array, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """The gradient of a shared tensor, from a buffer of the kind `PARTIAL_SUM`."""
    total = partial_sums[0] if len(partial_sums) == 1 else np.add.reduce(partial_sums)
    return total[: math.prod(shape)].astype(dtype).reshape(shape)


def shared_sums(layout: Layout) -> list[tuple[int, int]]:
    """(buffer, captured position) for each gradient that `summed_over_threads` finishes."""
    buffers = enumerate(layout.buffers)
    return [(n, b.key[1]) for n, b in buffers if b.key and b.kind == loop.PARTIAL_SUM]
