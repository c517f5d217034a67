"""Streams of an ONNX model of one step."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fluidc.fluid_api.execution import flags
from fluidc.fluid_api.execution.scope import Scope
from fluidc.graph_compiler.ops.values import Array, Lod, describe
from fluidc.onnx import InferenceSession
from fluidc.onnx.importing.model import Model, Port
from fluidc.streaming.frames import Steps
from fluidc.streaming.model import Steppable
from fluidc.streaming.states import Arrays
from fluidc.streaming.stepped import State


class OnnxStepModel(Steppable):
    """A session runs its steps, since the graph depends on the shapes that are fed."""

    def __init__(self, session: InferenceSession, pairs: Mapping[str, str | int]) -> None:
        """`pairs` has the name or the position of each state's next value."""
        model = session.model
        inputs, outputs = {p.name: p for p in model.graph.inputs}, model.graph.outputs
        if unknown := [name for name in pairs if name not in inputs]:
            raise ValueError(f"{model.name} has no input {unknown[0]!r}, only {list(inputs)}")
        following = [_output(model, new) for new in pairs.values()]
        self.states = [
            _state(inputs[name], new, model.graph.constants.get(name))
            for name, new in zip(pairs, following, strict=True)
        ]
        fetches = [port.name for port in outputs if port not in following]
        self.state_feeds, self.fetch_count = list(pairs), len(fetches)
        self.feeds = {port.name for port in model.inputs}.difference(pairs)
        self.start_feeds = set(pairs)
        frames = [port for port in model.inputs if port.name in self.feeds]
        self.framing = _Rows(frames, [inputs[name] for name in pairs])
        self.plan = _Run(session, fetches + [port.name for port in following])
        self.seed = 0
        self.compile()

    def compile(self) -> None:
        """A session keeps the options that it was opened with."""
        self.options = flags.options

    def streams_in_start_feed(self, feed: Mapping[str, Any]) -> int:
        for state in self.states:
            shape = np.shape(feed.get(state.feed, 0))
            if state.batch_axis is not None and len(shape) == len(state.shape):
                return shape[state.batch_axis]
        return 1

    def first_states(self, count: int, feed: Mapping[str, Any], scope: Scope) -> Arrays:
        self.check_count(count)
        arrays = [state.default_for(count) for state in self.states]
        for state, array in zip(self.states, arrays, strict=True):
            if state.feed in feed:
                given = np.asarray(feed[state.feed])
                if given.shape != array.shape or not np.can_cast(given, array.dtype, "same_kind"):
                    raise ValueError(
                        f"the first state '{state.feed}' of {count} streams must be "
                        f"{describe(array)}, but is {describe(given)}"
                    )
                array[...] = given
        return arrays


class _Run:
    def __init__(self, session: InferenceSession, outputs: list[str]) -> None:
        self._session, self._outputs = session, outputs

    def run(self, feed: Mapping[str, Any], scope: Scope, seed: int) -> tuple[list[Any], list[Lod]]:
        return self._session.run(self._outputs, feed), []


class _Rows(Steps):
    """The streams lie along the axis that is named as a state's batch, or else an open one."""

    def __init__(self, frames: Sequence[Port], states: Sequence[Port]) -> None:
        names = {size for port in states for size in port.shape if type(size) is not int}
        axes = [(port.name, axis, size) for port in frames for axis, size in enumerate(port.shape)]
        named = [(name, axis) for name, axis, size in axes if size and size in names]
        unknown = [(name, axis) for name, axis, size in axes if type(size) is not int]
        self._is_fixed = not all(map(_open_axes, states))
        self._leader = next(iter(named + unknown), None)

    def prepare(self, feed: dict[str, Any]) -> tuple[int | None, bool]:
        if self._is_fixed or self._leader is None:
            return 1 if self._is_fixed else None, False
        name, axis = self._leader
        shape = np.shape(feed[name])
        # The session refuses another rank.
        return shape[axis] if axis < len(shape) else None, False


def _open_axes(port: Port) -> list[int]:
    return [axis for axis, size in enumerate(port.shape) if type(size) is not int]


def _output(model: Model, given: str | int) -> Port:
    for position, port in enumerate(model.graph.outputs):
        if given in (position, port.name):
            return port
    names = [port.name for port in model.graph.outputs]
    raise ValueError(f"{model.name} has no output {given!r}, only {names}")


def _state(old: Port, new: Port, default: Array | None) -> State:
    axes = _open_axes(old)
    if not old.has_rank or len(axes) > 1:
        raise ValueError(
            f"a state's only open size must be the batch, but '{old.name}' is {old.described}"
        )
    if new.dtype not in (old.dtype, None):
        raise ValueError(
            f"the state '{old.name}', {old.described}, cannot be followed by "
            f"'{new.name}', {new.described}"
        )
    share = tuple(size if type(size) is int else 1 for size in old.shape)
    return State(old.name, share, np.dtype(old.dtype), next(iter(axes), None), old.name, default)


def digest_of(model: Model) -> Array:
    """Of its weights. A file of states is checked against it."""
    digest = hashlib.sha256()
    for graph in model.graph.walk():
        for array in graph.constants.values():
            digest.update(np.ascontiguousarray(array).data)
    return np.frombuffer(digest.digest(), np.uint8).copy()
