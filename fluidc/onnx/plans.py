"""A model's compiled forms, one for each kind of call.

Exporters leave sizes open and branch on them, so a model is imported only once its inputs are
known. The first few shapes each get a plan in which everything is static. If they keep changing,
those that have changed become named dimensions, unless the model's structure depends on them.
"""

from __future__ import annotations

import math
import secrets
import threading
import weakref
import zlib
from collections.abc import Hashable, Mapping
from typing import Any

from fluidc._kernels.weights import are_same
from fluidc.errors import EnforceNotMet, UnsupportedError
from fluidc.graph_compiler.compiling import Function, detached
from fluidc.graph_compiler.ir.graph import Graph
from fluidc.graph_compiler.options import Options
from fluidc.graph_compiler.passes import optimize
from fluidc.onnx.importing.building import NotKnown
from fluidc.onnx.importing.graphs import LEAST_NAMED_SIZE, Argument, typed_graph
from fluidc.onnx.importing.model import Array, Model
from fluidc.runtime.size_tensors import MOST_ELEMENTS

MOST_PLANS = 32
# This many shapes get plans of their own, and so many values of the inputs that decide branches.
_EXACT_SHAPES, _FOLLOWED_VALUES = 2, 4
_SMALLEST_SHARED_BYTES = 4096

Feed = Mapping[str, Array]
Shapes = tuple[tuple[Any, ...], ...]


class Plan:
    def __init__(self, function: Function, arguments: Mapping[str, Argument]) -> None:
        self.function, self.names = function, list(arguments)
        self._contents = [
            (position, argument.contents.tobytes())
            for position, argument in enumerate(arguments.values())
            if argument.contents is not None
        ]
        self.is_exact = not any(isinstance(n, str) for a in arguments.values() for n in a.shape)
        self._has_scalars = any(not result.shape for result in function.graph.results)
        can_repeat = not self._has_scalars and not function.compiled.draws
        self._traced = function.compiled.traced if can_repeat else None
        # Its tasks check dtypes and static sizes, but would take a named size of 1.
        self._shapes: list[Any] | None = None

    def run(self, feed: Feed) -> list[Array]:
        entropy = secrets.randbits(63) if self.function.compiled.draws else 0
        values = [feed[name] for name in self.names]
        if not self.is_exact:
            self._shapes = [x.shape for x in values]
        return self.function(*values, entropy=entropy)

    def run_as_before(self, feed: Any) -> list[Array] | None:
        """None, with nothing done, unless the feed is like that of the last run."""
        try:
            values = [feed[name] for name in self.names]
            for position, contents in self._contents:
                if values[position].tobytes() != contents:
                    return None
            if not self.is_exact and [x.shape for x in values] != self._shapes:
                return None
        except (LookupError, AttributeError, TypeError):
            return None
        if self._traced is None or len(feed) != len(values):
            return None
        outcome = self._traced.call_as_before(values)
        return None if outcome is None else detached(outcome[0], values)


class Plans:
    """Threads can share it."""

    def __init__(self, model: Model, options: Options) -> None:
        self._model, self.options, self._lock = model, options, threading.Lock()
        # None where the model does not allow these named dimensions. The latest used is last.
        self._plans: dict[Hashable, Plan | None] = {}
        # The inputs whose values the graph's structure needs, and those that only decide branches.
        self._needed: set[str] = set()
        self._followed: set[str] = set()
        self._followed_values: set[Hashable] = set()
        # For each kind of call, its first shapes and the (input, axis) that have changed since.
        self._histories: dict[Hashable, tuple[list[Shapes], set[tuple[int, int]]]] = {}
        self._weights: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()

    def plan_for(self, feed: Feed) -> Plan:
        """For arrays that suit the model's declarations."""
        with self._lock:
            while True:
                try:
                    return self._plan_for(feed)
                except NotKnown as missing:
                    self._learn_from(missing, feed)

    def _plan_for(self, feed: Feed) -> Plan:
        known = self._known_inputs(feed)
        shapes = tuple(x.shape for x in feed.values())
        contents = tuple(feed[name].tobytes() for name in known)
        kind = tuple(feed), tuple(map(len, shapes)), known, contents
        for form in dict.fromkeys([self._general_form(kind, shapes), shapes]):
            key = kind, form
            if key not in self._plans:
                self._plans[key] = self._new_plan(feed, form, known, is_exact=form == shapes)
                _keep_latest(self._plans)
            plan = self._plans[key] = self._plans.pop(key)
            if plan is not None:
                break
        assert plan is not None
        return plan

    def _known_inputs(self, feed: Feed) -> tuple[str, ...]:
        """A counter that is compared with 0 must not make a plan for each of its values."""
        if self._followed:
            self._followed_values.add(
                tuple(x.tobytes() for n, x in feed.items() if n in self._followed)
            )
            if len(self._followed_values) > _FOLLOWED_VALUES:
                self._followed = set()
        names = self._needed | self._followed
        return tuple(name for name, x in feed.items() if name in names and x.size <= MOST_ELEMENTS)

    def _general_form(self, kind: Any, shapes: Shapes) -> Shapes:
        """Sizes that are equal in this call share a name."""
        first, changed = self._histories.setdefault(kind, ([], set()))
        _keep_latest(self._histories)
        if shapes not in first and len(first) < _EXACT_SHAPES:
            first.append(shapes)
        if shapes in first:
            return shapes
        names: dict[int, str] = {}
        form = []
        for position, (name, shape) in enumerate(zip(kind[0], shapes, strict=True)):
            sizes: list[Any] = list(shape)
            for axis, size in enumerate(() if name in kind[2] else shape):
                if any(earlier[position][axis] != size for earlier in first):
                    changed.add((position, axis))
                if (position, axis) in changed and size >= LEAST_NAMED_SIZE:
                    sizes[axis] = names.setdefault(size, f"{name}[{axis}]")
            form.append(tuple(sizes))
        return tuple(form)

    def _new_plan(
        self, feed: Feed, form: Shapes, known: tuple[str, ...], is_exact: bool
    ) -> Plan | None:
        arguments = {
            name: Argument(shape, x.copy() if name in known else None)
            for (name, x), shape in zip(feed.items(), form, strict=True)
        }
        try:
            graph = typed_graph(
                self._model, arguments, len(self._followed_values) <= _FOLLOWED_VALUES
            )
        except (NotKnown, ValueError) as error:
            is_about_values = isinstance(error, NotKnown) and bool(error.inputs)
            if not is_exact and not is_about_values:
                return None
            if isinstance(error, NotKnown):
                raise
            given = ", ".join(f"'{name}' {list(x.shape)}" for name, x in list(feed.items())[:8])
            raise EnforceNotMet(f"{error}\n  in {self._model.name}, given {given}") from None
        if not is_exact and any(result.shape is None for result in graph.results):
            return None
        optimize(graph, self.options)
        self._share_weights(graph)
        return Plan(Function(graph, self.options), arguments)

    def _learn_from(self, missing: NotKnown, feed: Feed) -> None:
        small = {name for name, x in feed.items() if math.prod(x.shape) <= MOST_ELEMENTS}
        integers = {name for name in small if feed[name].dtype.kind != "f"}
        names = integers if missing.inputs is None else small & missing.inputs
        learnt = self._needed if str(missing) else self._followed
        if names <= learnt:
            raise UnsupportedError(
                f"{self._model.name} computes {missing} from its data, which is not supported"
            ) from None
        learnt |= names

    def _share_weights(self, graph: Graph) -> None:
        """All plans hold one copy of a weight, and so one of its packed form."""
        for node in graph.nodes:
            array = node.attrs.get("array")
            if array is not None and array.nbytes >= _SMALLEST_SHARED_BYTES:
                earlier = self._weights.setdefault((array.shape, zlib.crc32(array)), array)
                if earlier is not array and are_same(earlier, array):
                    node.attrs["array"] = node.output().constant = earlier


def _keep_latest(cache: dict[Hashable, Any]) -> None:
    if len(cache) > MOST_PLANS:
        del cache[next(iter(cache))]
