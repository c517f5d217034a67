"""A Python function on arrays that runs as one native call.

    double = TracedFunction(lambda values, lods: values[0] * 2, [Input("x", (-1, 8))])
    double.call([np.ones((3, 8))])

It is called once, on Deferred arrays, and later runs repeat its tasks. Sizes that an `Input` leaves
open stay open, so a new one costs nothing. It is traced again only where its structure changes, as
when a size becomes 1.

Its result may nest lists, tuples and slices. A `Continuation` in it comes out as a `Paused` run,
which goes on, with further inputs, from the arrays that this one has made.
"""

from __future__ import annotations

import functools
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fluidc._kernels import signatures, variants
from fluidc._kernels.runtime import run_isolated
from fluidc._kernels.variants import Dispatcher, Template
from fluidc.runtime.arrays import Deferred
from fluidc.runtime.dimensions import Dimensions, Shape, Size, Symbol, is_static
from fluidc.runtime.linking import Linker
from fluidc.runtime.tracing import Trace, tracing_into
from fluidc.runtime.views import Array, Buffer, View

Lods = Sequence[Sequence[Any]]
Function = Callable[[list[Any], list[Any]], Any]
_MOST_VARIANTS = 64

# A function and its continuations share their dimensions. Tracing holds the GIL anyway.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class Input(NamedTuple):
    """What is expected of an input. A size that turns out otherwise is left open."""

    name: str = "input"
    shape: Shape = ()
    is_weight: bool = False
    is_frozen: bool = False


class Opaque(NamedTuple):
    """An input that no task can read, such as a tensor array. It can only be handed on."""

    buffer: Buffer


class Continuation(ABC):
    """The rest of a traced function."""

    inputs: Sequence[Input] = ()

    @abstractmethod
    def held(self) -> Any:
        """Whatever it will read of the trace so far, nested as a result may be."""

    @abstractmethod
    def resume(self, values: list[Any], lods: list[Any]) -> Any: ...


class Paused:
    """A run that has reached a Continuation. It can be resumed any number of times."""

    __slots__ = ("_function", "_state")

    def __init__(self, function: TracedFunction, state: tuple[Array, list[Any]]) -> None:
        self._function, self._state = function, state

    def resume(self, values: list[Any], lods: list[Any] | None = None) -> Any:
        return self._function.call(values, lods, self._state)

    def held(self) -> list[Any]:
        """The arrays that the rest of the run reads."""
        return self._state[1]


class _Origin(NamedTuple):
    """What a trace begins with."""

    dimensions: Dimensions
    symbols: Sequence[Symbol] = ()
    buffers: Sequence[Buffer] = ()


class TracedFunction(Dispatcher):
    """`function(values, lods)` must depend on nothing else that changes. Threads can share it."""

    def __init__(
        self,
        function: Function,
        inputs: Sequence[Input] = (),
        origin: _Origin | None = None,
        refused: frozenset[object] = frozenset(),
    ) -> None:
        self._function, self._inputs, self._refused = function, inputs, refused
        self._origin = origin or _Origin(Dimensions())
        self._retries: dict[object, TracedFunction] = {}

    def trace(self, values: list[Any], lods: Lods | None, state: Any) -> Any:
        with _lock:
            variant = run_isolated(self._new_variant, values, lods or [()] * len(values), state)
            self.variants = [variant, *self.variants[: _MOST_VARIANTS - 1]]
        return variant

    def without(self, variant: Any, task: int) -> TracedFunction:
        """The function to run instead, now that this task has refused its data."""
        owner = variant.tasks[task].owner
        if owner in self._refused:
            raise RuntimeError(f"the task {variant.tasks[task].kernel} has refused its data twice")
        retry = TracedFunction(self._function, self._inputs, self._origin, self._refused | {owner})
        return self._retries.setdefault(owner, retry)

    def _new_variant(self, values: list[Any], lods: Lods, state: Any) -> Any:
        dimensions, symbols, earlier_buffers = self._origin
        examples, earlier_arrays = (state[0].tolist(), state[1]) if state else ([], [])
        dimensions.restart(symbols, examples)
        trace = Trace(dimensions, self._refused)
        codes, stand_ins, stand_in_lods = [], [], []
        for position, (value, lod) in enumerate(zip(values, lods, strict=True)):
            expected = self._inputs[position] if position < len(self._inputs) else Input()
            levels = [Input(f"{expected.name}.lod[{level}]") for level in range(len(lod))]
            pairs = [
                stand_in_for(trace, *pair)
                for pair in zip([expected, *levels], [value, *lod], strict=True)
            ]
            codes.append([code for code, _ in pairs])
            stand_ins.append(pairs[0][1])
            stand_in_lods.append(tuple(offsets for _, offsets in pairs[1:]))
        for buffer, array in zip(earlier_buffers, earlier_arrays, strict=True):
            trace.given[buffer] = len(trace.given), array
        with tracing_into(trace):
            result = self._function(stand_ins, stand_in_lods)
        return _Results(trace, result).variant(signatures.Signature(codes))


def stand_in_for(trace: Trace, expected: Input, value: Any) -> tuple[list[int], Any]:
    """The code that a Signature checks `value` by, and what the function is given for it."""
    kind, dimensions = signatures.kind_of(value), trace.dimensions
    if kind in (signatures.OTHER, signatures.ABSENT):
        buffer = Buffer(np.dtype(object), (), is_input=True)
        trace.given[buffer] = len(trace.given), value
        return [kind], None if value is None else Opaque(buffer)
    code = [kind, value.dtype.num, value.ndim]

    def open_size(name: str, example: int, least: int | None) -> int:
        code.append(~len(dimensions.symbols))
        return dimensions.named(name, example, least)

    declared = expected.shape if len(expected.shape) == value.ndim else (-1,) * value.ndim
    shape = []
    for axis, size in enumerate(value.shape):
        if size == 0 or (is_static(declared[axis]) and size == declared[axis]):
            code.append(size)
            shape.append(size)
        else:
            shape.append(open_size(f"{expected.name}[{axis}]", size, 1))
    is_frozen = expected.is_frozen and kind == signatures.DENSE
    buffer = Buffer(value.dtype, tuple(shape), True, expected.is_weight, is_frozen)
    trace.given[buffer] = len(trace.given), value
    array = Deferred.of_whole(buffer)
    if kind == signatures.STRIDED:
        steps = [
            open_size(f"{expected.name}.stride", s // value.itemsize, None) for s in value.strides
        ]
        array = array.strided(shape, [step * value.itemsize for step in steps])
    return code, array


def leaves_of(item: Any) -> Iterator[Any]:
    pending = [item]
    while pending:
        item = pending.pop()
        if isinstance(item, list | tuple) and not isinstance(item, Opaque):
            pending += reversed(item)
        else:
            yield item


class _Results:
    """Links a trace, with a template for what its function returned."""

    def __init__(self, trace: Trace, result: Any) -> None:
        self._trace, self._result = trace, result
        leaves = list(leaves_of(result))
        continuations = [leaf for leaf in leaves if isinstance(leaf, Continuation)]
        self._kept = self._held_by(continuations) if continuations else None
        views = [leaf for leaf in leaves if isinstance(leaf, View | Opaque)]
        # Such a buffer is made in the shape that the result has, which is then an array of its own.
        self._wholes: dict[Buffer, View] = {}
        for view in views:
            if isinstance(view, View) and view.buffer not in self._wholes and _is_new(view, trace):
                view.buffer.shape, self._wholes[view.buffer] = view.shape, view
        outliving = dict.fromkeys([*(view.buffer for view in views), *(self._kept or ())])
        self._linker = Linker(trace, outliving)

    def _held_by(self, continuations: list[Continuation]) -> list[Buffer]:
        buffers: dict[Buffer, None] = {}
        seen = set(map(id, continuations))
        for continuation in continuations:
            for leaf in leaves_of(continuation.held()):
                if isinstance(leaf, Continuation) and id(leaf) not in seen:
                    seen.add(id(leaf))
                    continuations.append(leaf)
                elif isinstance(leaf, View | Opaque):
                    preparation = leaf.buffer.preparation
                    buffers.update(
                        dict.fromkeys(preparation.sources if preparation else [leaf.buffer])
                    )
        return [buffer for buffer in buffers if buffer.constant is None]

    def variant(self, signature: Any) -> Any:
        template = self._template(self._result)
        return self._linker.variant(signature, template, self._kept)

    def _template(self, item: Any) -> Template:
        linker = self._linker
        if isinstance(item, Opaque):
            return Template(variants.ARRAY, linker.sources[item.buffer])
        if isinstance(item, View):
            return self._view_template(item)
        if isinstance(item, Size):
            return Template(variants.SIZE, linker.position(item))  # type: ignore[arg-type]
        if isinstance(item, Continuation):
            dimensions = self._trace.dimensions
            origin = _Origin(dimensions, tuple(dimensions.symbols), self._kept or ())
            build = functools.partial(Paused, TracedFunction(item.resume, item.inputs, origin))
            return Template(variants.CALL, build, [Template(variants.STATE)])
        if isinstance(item, slice):
            return Template(
                variants.CALL, slice, list(map(self._template, (item.start, item.stop, item.step)))
            )
        if isinstance(item, np.ndarray):
            # Every run returns it, so none may write to it.
            item = item.view()
            item.flags.writeable = False
        elif isinstance(item, list | tuple) and not _is_settled(item):
            children = list(map(self._template, item))
            if isinstance(item, list):
                return Template(variants.LIST, None, children)
            if hasattr(item, "_fields"):
                return Template(variants.CALL, getattr(item, "from_run", type(item)), children)
            return Template(variants.CALL, tuple, [Template(variants.LIST, None, children)])
        return Template(variants.CONSTANT, item)

    def _view_template(self, view: View) -> Template:
        linker, buffer = self._linker, view.buffer
        source = linker.sources[buffer]
        is_as_given = buffer.is_input and view.shape is buffer.shape and view.is_whole
        if is_as_given or self._wholes.get(buffer) is view:
            return Template(variants.ARRAY, source)
        shape, strides = linker.positions(view.shape), linker.positions(view.strides)
        geometry = variants.Shape(view.dtype, shape, strides, source, linker.position(view.offset))
        return Template(variants.VIEW, geometry)


def _is_settled(item: Any) -> bool:
    """Whether it is a tuple that every run can share."""
    return type(item) is tuple and all(type(x) is int or _is_settled(x) for x in item)


def _is_new(view: View, trace: Trace) -> bool:
    return view.buffer not in trace.given and not view.buffer.is_frozen and view.is_whole
