"""Launching a kernel: at once on arrays, or as a task of the function that is being traced.

A kernel's wrapper is written once for both. It allocates with `arrays.empty`, and never looks at a
value. On `Deferred` arrays it runs once, and its tasks then serve any sizes that meet its
conditions.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fluidc._kernels import (  # noqa: F401  # Importing a module registers its kernels.
    backend,
    division,
    elementwise,
    gemm,
    keys,
    lines,
    regions,
    tables,
    token_order,
    updates,
)
from fluidc._kernels.launch import launch_now
from fluidc._kernels.sizes import read_summary
from fluidc._kernels.weights import hold, is_held
from fluidc.errors import NoCompiledForm
from fluidc.runtime.dimensions import Dimensions, computed, example_of
from fluidc.runtime.views import Array, Buffer, View


class NotYetComputed(NoCompiledForm):
    """This can be traced only once the tasks so far have run."""


@dataclass(eq=False)
class Task:
    kernel: str
    outputs: list[View | None]
    inputs: list[View | None]
    integers: Sequence[int]
    numbers: Sequence[float]
    # Whose work it does.
    owner: object
    can_refuse: bool = False
    # It writes only what the tasks that have written to its outputs so far have left out.
    fills_gaps: bool = False
    # A loop keeps few threads busy, so it and what it needs go first.
    is_loop: bool = False
    # The loop whose results it reads as they appear.
    follows: Task | None = None
    # It is meant to run beside the next task, so none of its memory is reused by that one.
    overlaps_next: bool = False


class Trace:
    """The tasks that a function has launched so far.

    Of the owners in `refused`, a task has refused the data of this run.
    """

    def __init__(self, dimensions: Dimensions, refused: Collection[object] = ()) -> None:
        self.dimensions, self.refused = dimensions, refused
        self.tasks: list[Task] = []
        self.owner: object = None
        # The position of each buffer that exists before the tasks run, and its array in this run.
        self.given: dict[Buffer, tuple[int, Array]] = {}
        # Work that need not be traced twice, such as packing one weight.
        self.shared: dict[object, Any] = {}
        self.postponed: list[Callable[[], None]] | None = None
        # For `explain`: what the latest region was compiled to, or why it was not.
        self.layouts: Sequence[Any] = ()
        self.obstacle = ""
        # And for each product: its depth, its columns, and its precision in words.
        self.products: list[tuple[int, int, str]] = []
        self._constants: dict[int, tuple[Array, Buffer]] = {}
        self._updated: set[Buffer] = set()
        self._versions: dict[Buffer, int] = {}

    def view_of(self, array: Any) -> View:
        """A plain array becomes a constant."""
        if isinstance(array, View):
            return array
        if not isinstance(array, np.ndarray):
            raise NoCompiledForm(f"a task cannot read a {type(array).__name__}")
        whole = array.base if is_held(array) and array.base is not None else array
        if id(whole) not in self._constants:
            held = whole if is_held(whole) else hold(_without_repeats(whole).copy())
            buffer = Buffer(held.dtype, held.shape, is_frozen=True, constant=held)
            self._constants[id(whole)] = whole, buffer
        buffer = self._constants[id(whole)][1]
        if buffer.constant is not whole:
            return View.of_whole(buffer).broadcast_to(array.shape)
        offset = array.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
        return View(buffer, array.dtype, array.shape, array.strides, offset)

    def add(self, task: Task) -> None:
        if task.can_refuse and self._updated:
            raise NotYetComputed("a run cannot be given up once it has changed an input")
        for view in (view for view in task.outputs if view is not None):
            if view.buffer.is_frozen:
                raise NoCompiledForm("it writes to a constant")
            self._versions[view.buffer] = self.version_of(view.buffer) + 1
            if view.buffer in self.given:
                self._updated.add(view.buffer)
        self.tasks.append(task)

    def version_of(self, buffer: Buffer) -> int:
        """It changes whenever a task writes to the buffer."""
        return self._versions.get(buffer, 0)

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """If the block raises, its tasks are dropped."""
        count, postponed = len(self.tasks), len(self.postponed or ())
        try:
            yield
        except BaseException:
            self.drop_from(count)
            if self.postponed:
                del self.postponed[postponed:]
            raise

    def drop_from(self, position: int) -> None:
        if position < len(self.tasks):
            del self.tasks[position:]
            self.shared.clear()

    def summary_of(self, name: str, vectors: Sequence[View]) -> int:
        """One of `_kernels.sizes`' summaries of vectors of integers or bools, as a size."""
        for x in vectors:
            if x.dtype.kind not in "biu" or (x.dtype.kind == "u" and x.itemsize > 1):
                raise NoCompiledForm(f"it needs the value of a {x.dtype} tensor")
        places = [(x.offset, x.shape[0], x.strides[0]) for x in vectors]
        if all(x.buffer.constant is not None for x in vectors):
            return read_summary(name, [x.buffer.constant for x in vectors], places)
        if any(x.buffer not in self.given or x.buffer in self._updated for x in vectors):
            raise NotYetComputed("it needs a value that a task computes")
        positions, arrays = zip(*(self.given[x.buffer] for x in vectors), strict=True)
        example = read_summary(name, list(arrays), [[*map(example_of, place)] for place in places])
        arguments = [n for at, place in zip(positions, places, strict=True) for n in (at, *place)]
        return self.dimensions.read(name, f"value[{positions[0]}]", example, arguments)


def _without_repeats(array: Array) -> Array:
    """With a size of 1 along the axes that are only broadcast."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


class _Current(threading.local):
    trace: Trace | None = None
    # Of the factors of the products that the operator at work computes.
    precision: str = ""

    @contextlib.contextmanager
    def in_precision(self, precision: str) -> Iterator[None]:
        outer, self.precision = self.precision, precision
        try:
            yield
        finally:
            self.precision = outer


current = _Current()


@contextlib.contextmanager
def tracing_into(trace: Trace | None) -> Iterator[None]:
    """With None, kernels run at once."""
    outer, current.trace = current.trace, trace
    try:
        yield
    finally:
        current.trace = outer


def launch(
    kernel: str,
    outputs: Sequence[Any],
    inputs: Sequence[Any] = (),
    integers: Sequence[int] = (),
    numbers: Sequence[float] = (),
    **properties: Any,
) -> bool:
    """Any tensor may be None. Returns False if the kernel has run, and has refused their values.

    If it refuses as a task, the run is made again with its operator on arrays. `properties` are
    the further fields of a Task.
    """
    trace = current.trace
    if trace is None:
        return launch_now(kernel, [*outputs, *inputs], integers, numbers)
    written, read = (
        [None if array is None else trace.view_of(array) for array in arrays]
        for arrays in (outputs, inputs)
    )
    trace.add(Task(kernel, written, read, integers, numbers, trace.owner, **properties))
    return True


def by_threads(function: str, *arguments: int) -> int:
    """A size that depends on the number of threads too, so that no trace takes it for a
    constant.
    """
    if current.trace is None:
        return computed(function, *arguments)
    return current.trace.dimensions.derived(function, *arguments)


def when_convenient(launches: Callable[[], None]) -> None:
    """Call this at once, or after the loops that are being traced to run side by side."""
    trace = current.trace
    if trace is None or trace.postponed is None:
        launches()
        return
    owner = trace.owner

    def launch_later() -> None:
        trace.owner = owner
        launches()

    trace.postponed.append(launch_later)


@contextlib.contextmanager
def side_by_side(trace: Trace) -> Iterator[None]:
    """The loops that the block launches are meant to run at the same time."""
    first = len(trace.tasks)
    postponed: list[Callable[[], None]] = []
    trace.postponed = postponed
    try:
        yield
    finally:
        trace.postponed = None
        for task in trace.tasks[first:-1]:
            task.overlaps_next = True
        for launches in postponed:
            launches()
