"""The public face: streams that come and go, and the states that they have reached."""

from __future__ import annotations

import copy
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from fluidc._kernels.frames import FeedForm, Shortcut, first_reshaped, with_states
from fluidc.errors import UnsupportedError
from fluidc.fluid_api.execution import flags
from fluidc.fluid_api.execution.executor import plain_program
from fluidc.fluid_api.execution.loaded_models import note_use, scope_for
from fluidc.fluid_api.execution.precision import set_precision
from fluidc.fluid_api.execution.scope import Scope
from fluidc.fluid_api.io.folders import PathLike
from fluidc.fluid_api.io.inference import read_model
from fluidc.fluid_api.io.onnx_files import write_onnx
from fluidc.fluid_api.io.pruning import pruned_for_inference
from fluidc.fluid_api.io.variables import assign, get_program_persistable_vars
from fluidc.fluid_api.programs.program import Program, name_of
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ops.values import Array, Item, describe
from fluidc.graph_compiler.options import PRECISIONS
from fluidc.streaming.expiry import Limits, checked_limits, open_streams
from fluidc.streaming.model import StepModel, Steppable
from fluidc.streaming.onnx_steps import step_as_onnx
from fluidc.streaming.programs import needed_part, stepped_graph
from fluidc.streaming.state_files import (
    read_states,
    state_as_bytes,
    state_from_bytes,
    weight_checksums,
    write_states,
)
from fluidc.streaming.states import Arrays, Keys, OpenStreams, bookkeeping, join, split

Name = Variable | str


class Stream:
    """Runs a model on frames as they arrive, and carries its states from call to call.

    In a program over whole sequences, the states of recurrences and causal convolutions are found.
    Threads can share a Stream, and steps for different keys run at the same time.

    Args:
        program: The model. It runs in inference mode.
        fetch_list: The variables, or names, that each step returns.
        states: For a program of one step, a dict from each state's feed to its next value.
        scope: Where the weights are. By default the global scope.
        precision: `"float32"`, `"bfloat16"` or `"int8"`, for its products. By default the
            program's own, or as `FLAGS_precision` says.
        precision_exclude: The layers or parameters, as in `fc_0`, whose products stay in float32.
        idle_timeout: A stream expires after this many seconds without a step. By default never.
        max_streams: Beyond this many, the stream that has waited longest expires.
        restart_expired: With either limit, only `reset`, `restore` and `set_state` open streams,
            and a step on any other key raises `ExpiredStreamError`. True starts it afresh instead.

    Example:
        >>> x, total = fluid.data("x", [-1, 1]), fluid.data("total", [-1, 1])
        >>> new = total + x
        >>> stream = fluid.Stream(fluid.default_main_program(), [new], states={total: new})
        >>> [stream.step({"x": np.float32([[n]])})[0].item() for n in (1, 2, 3)]
        [1.0, 3.0, 6.0]
    """

    def __init__(
        self,
        program: Program,
        fetch_list: Name | Sequence[Name],
        states: Mapping[Name, Name] | None = None,
        scope: Scope | None = None,
        *,
        precision: str | None = None,
        precision_exclude: str | Iterable[str] = (),
        idle_timeout: float | None = None,
        max_streams: int | None = None,
        restart_expired: bool = False,
    ) -> None:
        limits = checked_limits(idle_timeout, max_streams, restart_expired)
        program = plain_program(program)
        if scope is not None and not isinstance(scope, Scope):
            raise TypeError(f"scope must be a Scope, but is a {type(scope).__name__}")
        fetches = _fetch_names(program, fetch_list)
        own, pairs = program.clone(), {}
        set_precision(own, precision, precision_exclude, PRECISIONS)
        if states is not None:
            pairs = {name_of(old): name_of(new) for old, new in _checked(states).items()}
        part = needed_part(own, fetches, pairs)
        model = StepModel(stepped_graph(part, fetches, pairs), part)
        needed = pruned_for_inference(program, [], [*fetches, *pairs.values()])
        scope = scope_for(program, scope)
        note_use(needed, scope)
        self._serve(model, scope, [v.name for v in get_program_persistable_vars(needed)], limits)

    def _serve(self, model: Steppable, scope: Scope, weights: list[str], limits: Limits) -> None:
        """A file of states holds the checksums of `weights`."""
        self._model, self._scope, self._weights, self._limits = model, scope, weights, limits
        self._streams = open_streams(model.states, limits)
        self._form: FeedForm | None = None
        self._shortcut: Shortcut | None = None
        self._shortcut_options = flags.options

    @classmethod
    def from_model(
        cls,
        dirname: PathLike,
        states: Mapping[str, str | int] | None = None,
        model_filename: str | None = None,
        params_filename: str | None = None,
        *,
        precision: str | None = None,
        precision_exclude: str | Iterable[str] = (),
        idle_timeout: float | None = None,
        max_streams: int | None = None,
        restart_expired: bool = False,
    ) -> Stream:
        """A Stream of a saved inference model, with weights of its own.

        Args:
            dirname, model_filename, params_filename: As for `io.load_inference_model`.
                `dirname` may also be an ONNX file, of one step.
            states: For a model of one step, a dict from each state's feed to the name or the
                position of the output that is its next value. The other outputs are fetched.
            precision, precision_exclude: As for `Stream`.
            idle_timeout, max_streams, restart_expired: As for `Stream`.
        """
        if _is_onnx_file(dirname):
            if states is None or model_filename is not None or params_filename is not None:
                raise ValueError(
                    "an ONNX file takes no file names, but needs states: for each state's input, "
                    "the output that is its next value, as in states={'h': 'hn'}"
                )
            kept = checked_limits(idle_timeout, max_streams, restart_expired)
            return _stream_of_onnx(dirname, _checked(states), precision, precision_exclude, kept)
        program, _, targets, tensors = read_model(dirname, model_filename, params_filename)
        set_precision(program, precision, precision_exclude, PRECISIONS)
        scope = Scope()
        assign(tensors, scope)
        limits = Limits(idle_timeout, max_streams, restart_expired)._asdict()
        if states is None:
            return cls(program, targets, scope=scope, **limits)
        pairs: dict[Name, Name] = {}
        for old, new in _checked(states).items():
            if isinstance(new, int) and not 0 <= new < len(targets):
                raise ValueError(f"the model has {len(targets)} targets, so none at position {new}")
            pairs[old] = targets[new] if isinstance(new, int) else name_of(new)
        fetches = [name for name in targets if name not in pairs.values()]
        return cls(program, fetches, pairs, scope, **limits)

    def step(self, feed: Mapping[str, Any], keys: Iterable[Hashable] | None = None) -> list[Any]:
        """Advance some streams by a frame, or a chunk. If it raises, no state has changed.

        Args:
            feed: For each input, a frame `[batch, ...]`, or a chunk: `[batch, time, ...]`, or a
                LoDTensor if the input has a LoD.
            keys: Row i of the batch belongs to the stream `keys[i]`, and a new key opens a stream.
                Without keys, the rows are the streams 0, 1... and no others may be open.

        Returns:
            A list with a value for each fetch. Those of a frame have no time axis.
        """
        shortcut = self._shortcut
        if shortcut is not None and self._shortcut_options is flags.options:
            results: list[Any] | bool | None = shortcut.step(self._streams, feed, keys)
            if type(results) is list:
                return results
            if results is False and keys is None:
                _reject_shared_use()
        return self._any_step(feed, keys)

    def keys(self) -> list[Hashable]:
        """The streams that are open."""
        return self._streams.keys()

    def reset(
        self, keys: Iterable[Hashable] | None = None, feed: Mapping[str, Any] | None = None
    ) -> None:
        """Put these streams at their start, and open them if need be. Without `keys`, close all.

        `feed` has what the first states are computed from, with a row for each stream. Without
        `keys`, those streams are then 0, 1...
        """
        model = self._model
        names = () if keys is None else _distinct(keys, name_rows=feed is not None)
        fresh: dict[Hashable, Arrays | None] = dict.fromkeys(names)
        if feed is not None:
            if not isinstance(feed, Mapping) or not feed.keys() <= model.start_feeds:
                _reject_feed(feed, model.start_feeds, "reset")
            names = names or tuple(range(model.streams_in_start_feed(feed)))
            first = model.first_states(len(names), feed, self._scope)
            fresh = dict(zip(names, split(model.states, first, len(names)), strict=True))
        self._streams.put(fresh, closes_others=keys is None)

    def close(self, key: Hashable) -> None:
        """Forget a stream. A later step with this key starts a new one."""
        self._streams.close(key)

    def save(self, path: PathLike) -> None:
        """Write the states of all open streams to a file, wholly or not at all."""
        write_states(path, self._model.states, self._streams.shares(), self._weight_checksums())

    def restore(self, path: PathLike, check_weights: bool = True) -> None:
        """Replace all streams with those that `save` wrote for the same model and weights.

        Args:
            path: The file.
            check_weights: False also takes states that other weights computed.
        """
        weights = self._weight_checksums() if check_weights else None
        self._streams.put(read_states(path, self._model.states, weights), closes_others=True)

    def get_state(self, key: Hashable) -> bytes:
        """One open stream's state, for `set_state` in this process or another. It stays open."""
        share = self._streams.shares((key,))[key]
        return state_as_bytes(self._model.states, share, self._weight_checksums())

    def set_state(self, key: Hashable, state: bytes, check_weights: bool = True) -> None:
        """Open or replace one stream, so that it goes on from a state of the same model.

        Args:
            key: The stream's key here, which may differ from the one that it had.
            state: A result of `get_state`.
            check_weights: False also takes a state that other weights computed.
        """
        weights = self._weight_checksums() if check_weights else None
        share = state_from_bytes(state, self._model.states, weights)
        self._streams.put({key: share}, closes_others=False)

    def export_onnx(
        self, path: PathLike, output_names: Sequence[str] | None = None
    ) -> dict[str, str]:
        """Write the step as an ONNX file, with the states as further inputs and outputs.

        Args:
            path: The file.
            output_names: A name for each fetch. By default they keep theirs.

        Returns:
            For each state's input, the output that is its next value, as `from_model` takes them.
        """
        if not isinstance(self._model, StepModel):
            raise UnsupportedError("this Stream runs an ONNX file already")
        contents, states = step_as_onnx(self._model, self._scope, output_names)
        write_onnx(path, contents)
        return states

    def clone(self) -> Stream:
        """A Stream with the same weights, plan and limits, and no open streams."""
        twin = copy.copy(self)
        twin._streams = open_streams(self._model.states, self._limits)
        return twin

    def _weight_checksums(self) -> dict[str, str]:
        return weight_checksums(self._weights, self._scope)

    def _name_rows(self, keys: Iterable[Hashable] | None, count: int | None) -> Keys:
        if count == 0:
            raise ValueError("a step needs at least 1 stream, but the feed has no rows")
        if keys is not None:
            names = _distinct(keys)
            if count not in (len(names), None):
                raise ValueError(f"there are {len(names)} keys, but the feed has {count} streams")
            return names
        known = self.keys()
        names = tuple(range(count or len(known) or 1))
        if known and set(known) != set(names):
            raise ValueError(
                f"the feed has {len(names)} streams without keys, but {known!s:.80} are open: "
                "give keys, or call reset()"
            )
        return names

    def _any_step(self, feed: Mapping[str, Any], keys: Iterable[Hashable] | None) -> list[Any]:
        streams, form = self._streams, self._form
        prepared = None if form is None else form.prepare(feed)
        if form is None or prepared is None:
            form, prepared = self._checked_feed(feed)
        last = streams.last
        if keys is None and last.is_unnamed and form.count in (len(last.keys), None):
            names = last.keys
        else:
            names = self._name_rows(keys, form.count)
        while True:
            old, shares, stamps = streams.begin(names)
            if old is None:
                old = self._joined(shares, prepared)
            results, new = self._compute(prepared, old, form.is_frame)
            if streams.advance(names, new, keys is None, stamps):
                break
            if keys is None:
                _reject_shared_use()
        if names == last.keys and form is self._form and type(streams) is OpenStreams:
            self._make_shortcut(form, results)
        return results

    def _make_shortcut(self, form: FeedForm, results: list[Any]) -> None:
        """The same streams have come twice, so they are likely to come again."""
        model, scope = self._model, self._scope
        if any(type(result) is not np.ndarray for result in results):
            return
        options, run = model.options, model.plan.run
        indices = model.framing.first_frames if form.is_frame else [None] * len(results)
        self._shortcut = Shortcut(
            form, model.state_feeds, indices, run, (scope, model.seed), bookkeeping
        )
        self._shortcut_options = options

    def _checked_feed(self, feed: Any) -> tuple[FeedForm, dict[str, Any]]:
        """Its form, and the feed as the model takes it."""
        model = self._model
        if not isinstance(feed, Mapping) or feed.keys() != model.feeds:
            _reject_feed(feed, model.feeds, "step")
        given, prepared = dict(feed), dict(feed)
        count, is_frame = model.framing.prepare(prepared)
        if any(type(value) is not np.ndarray for value in (*given.values(), *prepared.values())):
            return FeedForm({}, {}, count, is_frame), prepared
        self._form = form = FeedForm(given, prepared, count, is_frame)
        return form, prepared

    def _joined(self, shares: list[Arrays | None], feed: Mapping[str, Any]) -> Arrays:
        """The states of a batch. A stream without a share is at its start."""
        model, count = self._model, len(shares)
        model.check_count(count)
        first: list[Arrays] = []
        if None in shares:
            first = split(model.states, model.first_states(count, feed, self._scope), count)
        known = [first[row] if share is None else share for row, share in enumerate(shares)]
        return join(model.states, known)

    def _compute(
        self, feed: dict[str, Any], old: Arrays, is_frame: bool
    ) -> tuple[list[Any], Arrays]:
        """The fetches and the next states."""
        model = self._model
        if model.options is not flags.options:
            model.compile()
        feed = with_states(feed, model.state_feeds, old)
        results, lods = model.plan.run(feed, self._scope, model.seed)
        new = results[model.fetch_count :]
        if (changed := first_reshaped(old, new)) >= 0:
            raise ValueError(
                f"the state '{model.states[changed].feed}' went from {describe(old[changed])} to "
                f"{describe(new[changed])}"
            )
        return model.framing.finish(results[: model.fetch_count], lods, is_frame), new


def stream_of(model: Steppable, weights: Mapping[str, Array], limits: Limits) -> Stream:
    """A Stream without a program. `weights` has an array for each weight of the model's graphs."""
    scope, stream = Scope(), Stream.__new__(Stream)
    assign({name: Item(array, ()) for name, array in weights.items()}, scope)
    stream._serve(model, scope, list(weights), limits)
    return stream


def _stream_of_onnx(
    path: PathLike, states: Mapping[str, Any], precision: str | None, exclude: Any, limits: Limits
) -> Stream:
    # The importer loads only when it is needed.
    from fluidc.onnx import InferenceSession
    from fluidc.streaming.onnx_models import OnnxStepModel, digest_of

    session = InferenceSession(path, precision=precision, precision_exclude=exclude)
    weights = {"the ONNX model": digest_of(session.model)}
    return stream_of(OnnxStepModel(session, states), weights, limits)


def _is_onnx_file(path: Any) -> bool:
    if not isinstance(path, str | os.PathLike) or os.path.isdir(path):
        return False
    return os.fspath(path).lower().endswith(".onnx")


def _fetch_names(program: Program, fetch_list: Any) -> list[str]:
    names = list(map(name_of, fetch_list if isinstance(fetch_list, list | tuple) else [fetch_list]))
    for variable in map(program.global_block().var, names):
        if variable.type != VarType.LOD_TENSOR:
            raise ValueError(f"a stream fetches only tensors, but one fetch is {variable}")
    return names


def _checked(states: Any) -> Mapping[Any, Any]:
    if not isinstance(states, Mapping) or not states:
        raise TypeError(f"states must map each state's feed to its next value, but is {states!r}")
    return states


def _distinct(keys: Iterable[Hashable], name_rows: bool = True) -> Keys:
    if name_rows and isinstance(keys, set | frozenset) and len(keys) > 1:
        raise TypeError("keys must be a list in the order of the feed's rows, but is a set")
    if isinstance(keys, str | bytes) or not hasattr(keys, "__iter__"):
        raise TypeError(f"keys must be a list with a key for each stream, but is {keys!r}")
    names = tuple(keys)
    if not names or len(set(names)) < len(names):
        raise ValueError(f"keys must name at least 1 stream, and none twice, but are {names!s:.80}")
    return names


def _reject_shared_use() -> NoReturn:
    raise RuntimeError(
        "another thread used this Stream during a step without keys. Give each signal a key of "
        "its own, or each thread a clone()"
    )


def _reject_feed(feed: Any, expected: set[str], method: str) -> NoReturn:
    if not isinstance(feed, Mapping):
        raise TypeError(f"feed must be a dict of names to values, but is a {type(feed).__name__}")
    raise ValueError(f"{method} takes the feeds {sorted(expected)}, but got {list(feed)}")
