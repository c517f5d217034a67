"""The public face: streams that come and go, and the states that they have reached."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from fluidc.graph.dtypes import VarType
from fluidc.graph.program import Program, name_of
from fluidc.graph.variable import Variable
from fluidc.io.folders import PathLike
from fluidc.io.inference import read_model
from fluidc.io.variables import assign
from fluidc.ops.values import describe
from fluidc.runtime import flags
from fluidc.runtime.executor import plain_program
from fluidc.runtime.scope import Scope, global_scope
from fluidc.streaming.one_step import one_step_model
from fluidc.streaming.state_files import read_states, write_states
from fluidc.streaming.states import Arrays, join, split
from fluidc.streaming.whole_sequences import whole_sequence_model

Keys = tuple[Hashable, ...]
Name = Variable | str


class _Batch(NamedTuple):
    """The streams of the last step. Their states stay joined, as the same ones often come next."""

    keys: Keys
    arrays: Arrays
    # Whether they were given no keys, and so are all that is open.
    is_unnamed: bool


_NO_BATCH = _Batch((), [], False)


class Stream:
    """Runs a model on frames as they arrive, and carries its states from call to call.

    In a program over whole sequences, the states of recurrences and causal convolutions are found.
    One thread at a time may use a Stream; `clone` makes one for another.

    Args:
        program: The model. It runs in inference mode.
        fetch_list: The variables, or names, that each step returns.
        states: For a program of one step, a dict from each state's feed to its next value.
        scope: Where the weights are. By default the global scope.

    Example:
        >>> x, total = fluid.data("x", [-1, 1]), fluid.data("total", [-1, 1])
        >>> new = total + x
        >>> stream = fluid.Stream(fluid.default_main_program(), [new], states={total: new})
        >>> [stream.step({"x": np.float32([[n]])})[0].item() for n in (1, 2, 3)]
        [1.0, 3.0, 6.0]
    """

    # Where a stream is in both, the batch has its newer state. None is the state at the start.
    _resting: dict[Hashable, Arrays | None]
    _batch: _Batch

    def __init__(
        self,
        program: Program,
        fetch_list: Name | Sequence[Name],
        states: Mapping[Name, Name] | None = None,
        scope: Scope | None = None,
    ) -> None:
        program = plain_program(program)
        if scope is not None and not isinstance(scope, Scope):
            raise TypeError(f"scope must be a Scope, but is a {type(scope).__name__}")
        fetches = _fetch_names(program, fetch_list)
        if states is not None:
            pairs = {name_of(old): name_of(new) for old, new in _checked(states).items()}
            self._model = one_step_model(program, fetches, pairs)
        else:
            self._model = whole_sequence_model(program, fetches)
        self._scope = scope or global_scope()
        self._keep({})

    @classmethod
    def from_model(
        cls,
        dirname: PathLike,
        states: Mapping[str, str | int] | None = None,
        model_filename: str | None = None,
        params_filename: str | None = None,
    ) -> Stream:
        """A Stream of a saved inference model, with weights of its own.

        Args:
            dirname, model_filename, params_filename: As for `io.load_inference_model`.
            states: For a model of one step, a dict from each state's feed to the name or the
                position of the output that is its next value. The other outputs are fetched.
        """
        program, _, targets, tensors = read_model(dirname, model_filename, params_filename)
        scope = Scope()
        assign(tensors, scope)
        if states is None:
            return cls(program, targets, scope=scope)
        pairs: dict[Name, Name] = {}
        for old, new in _checked(states).items():
            if isinstance(new, int) and not 0 <= new < len(targets):
                raise ValueError(f"the model has {len(targets)} targets, so none at position {new}")
            pairs[old] = targets[new] if isinstance(new, int) else name_of(new)
        return cls(program, [name for name in targets if name not in pairs.values()], pairs, scope)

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
        model, batch = self._model, self._batch
        if (type(feed) is not dict and not isinstance(feed, Mapping)) or feed.keys() != model.feeds:
            _reject_feed(feed, model.feeds, "step")
        feed = dict(feed)
        count, is_frame = model.framing.prepare(feed)
        if keys is None and batch.is_unnamed and count in (len(batch.keys), None):
            names, old = batch.keys, batch.arrays
        else:
            names = self._name_rows(keys, count)
            old = batch.arrays if names == batch.keys else self._gather(names, feed)
        feed.update(zip(model.state_feeds, old, strict=True))
        if model.options is not flags.options:
            model.compile()
        results, lods = model.plan.run(feed, self._scope, model.seed)
        new = results[model.fetch_count :]
        for before, after, state in zip(old, new, model.states, strict=True):
            if before.shape != after.shape:
                raise ValueError(
                    f"the state '{state.feed}' went from {describe(before)} to {describe(after)}"
                )
        results = model.framing.finish(results[: model.fetch_count], lods, is_frame)
        self._batch = _Batch(names, new, keys is None)
        return results

    def keys(self) -> list[Hashable]:
        """The streams that are open."""
        return list(self._resting | dict.fromkeys(self._batch.keys))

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
        self._keep(fresh if keys is None else self._shares() | fresh)

    def close(self, key: Hashable) -> None:
        """Forget a stream. A later step with this key starts a new one."""
        if key in self._batch.keys:
            self._rest_batch()
        if key not in self._resting:
            raise KeyError(f"no stream {key!r} is open")
        del self._resting[key]

    def save(self, path: PathLike) -> None:
        """Write the states of all open streams to a file, wholly or not at all."""
        write_states(path, self._model.states, self._shares())

    def restore(self, path: PathLike) -> None:
        """Replace all streams with those that `save` wrote for the same model."""
        self._keep(read_states(path, self._model.states))

    def clone(self) -> Stream:
        """A Stream with the same weights and plan, and no open streams."""
        twin = copy.copy(self)
        twin._keep({})
        return twin

    def _keep(self, shares: dict[Hashable, Arrays | None]) -> None:
        self._resting, self._batch = shares, _NO_BATCH

    def _rest_batch(self) -> None:
        keys, arrays, _ = self._batch
        self._resting.update(zip(keys, split(self._model.states, arrays, len(keys)), strict=True))
        self._batch = _NO_BATCH

    def _shares(self) -> dict[Hashable, Arrays | None]:
        self._rest_batch()
        return self._resting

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

    def _gather(self, keys: Keys, feed: Mapping[str, Any]) -> Arrays:
        model, known = self._model, self._shares()
        model.check_count(len(keys))
        shares = [known.get(key) for key in keys]
        first: list[Arrays] = []
        if None in shares:
            first = split(model.states, model.first_states(len(keys), feed, self._scope), len(keys))
        return join(model.states, [first[n] if s is None else s for n, s in enumerate(shares)])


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


def _reject_feed(feed: Any, expected: set[str], method: str) -> NoReturn:
    if not isinstance(feed, Mapping):
        raise TypeError(f"feed must be a dict of names to values, but is a {type(feed).__name__}")
    raise ValueError(f"{method} takes the feeds {sorted(expected)}, but got {list(feed)}")
