"""What a model carries from step to step, and each stream's share of it."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fluidc._kernels.frames import Batch
from fluidc.fluid_api.execution.locks import fork_safe_lock
from fluidc.graph_compiler.ops.values import Array
from fluidc.streaming.stepped import State

# An array for each state of the model, for one stream or for a batch.
Arrays = list[Array]
Keys = tuple[Hashable, ...]
# For each stream, its states. None is the share of one that is open, but at its start.
Shares = Mapping[Hashable, Arrays | None]

# It is never held while a model computes.
bookkeeping = fork_safe_lock()


def split(states: Sequence[State], batch: Arrays, count: int) -> list[Arrays]:
    """Each stream's share. They are copies, so an idle stream keeps no batch alive."""
    if count == 1:
        return [batch]
    return [
        [
            array if state.batch_axis is None else array.take([row], state.batch_axis)
            for state, array in zip(states, batch, strict=True)
        ]
        for row in range(count)
    ]


def join(states: Sequence[State], shares: Sequence[Arrays]) -> Arrays:
    if len(shares) == 1:
        return shares[0]
    by_state = zip(states, zip(*shares, strict=True), strict=True)
    return [np.concatenate(arrays, state.batch_axis) for state, arrays in by_state]


class _Share(NamedTuple):
    arrays: Arrays | None
    # That of the step or the reset that made these states.
    stamp: object


_NO_BATCH = Batch((), [], False)


class OpenStreams:
    """The states that streams have reached. Threads can share it.

    A step reads states and their stamps, computes without a lock, and then asks to `advance`. That
    fails if another thread has changed one of its streams meanwhile. No array is ever written to.
    """

    def __init__(self, states: Sequence[State]) -> None:
        self._states = states
        # The streams of the last step stay joined, as the same ones often come next.
        self.last = _NO_BATCH
        # Where a stream is in both, `last` has its newer state.
        self._resting: dict[Hashable, _Share] = {}

    def keys(self) -> list[Hashable]:
        with bookkeeping:
            return list(self._resting | dict.fromkeys(self.last.keys))

    def shares(self, keys: Keys | None = None) -> Shares:
        """By default of all open streams."""
        with bookkeeping:
            self._rest()
            if missing := [key for key in keys or () if key not in self._resting]:
                raise KeyError(f"no stream {missing[0]!r} is open")
            return {key: self._resting[key].arrays for key in keys or self._resting}

    def begin(self, keys: Keys) -> tuple[Arrays | None, list[Arrays | None], list[object]]:
        """For a step: the states as they are still joined, or else the shares; and the stamps."""
        last = self.last
        if keys == last.keys:
            return last.arrays, [], [last.stamp] * len(keys)
        return None, *self._read(keys)

    def _read(self, keys: Keys) -> tuple[list[Arrays | None], list[object]]:
        """The share and the stamp of each of these streams. Both are None if it is not open."""
        with bookkeeping:
            self._rest()
            found = [self._resting.get(key, _Share(None, None)) for key in keys]
        return [share.arrays for share in found], [share.stamp for share in found]

    def advance(self, keys: Keys, arrays: Arrays, is_unnamed: bool, stamps: list[object]) -> bool:
        """Keep the joined states of these streams, if they still have these stamps."""
        with bookkeeping:
            last = self.last
            if last.keys == keys:
                is_current = stamps.count(last.stamp) == len(stamps)
            else:
                is_current = self._read(keys)[1] == stamps
            if is_current and is_unnamed and not self.last.is_unnamed:
                is_current = set(keys).issuperset(OpenStreams.keys(self))
            if is_current:
                self.last = Batch(keys, arrays, is_unnamed)
            return is_current

    def put(self, shares: Shares, closes_others: bool) -> None:
        stamp = object()
        given = {key: _Share(arrays, stamp) for key, arrays in shares.items()}
        with bookkeeping:
            if closes_others:
                self._resting, self.last = given, _NO_BATCH
            else:
                self._rest()
                self._resting.update(given)

    def close(self, key: Hashable) -> None:
        with bookkeeping:
            if key in self.last.keys:
                self._rest()
            if key not in self._resting:
                raise KeyError(f"no stream {key!r} is open")
            del self._resting[key]

    def _rest(self) -> None:
        """Split up the last batch."""
        last = self.last
        shares = split(self._states, last.arrays, len(last.keys))
        for key, arrays in zip(last.keys, shares, strict=True):
            self._resting[key] = _Share(arrays, last.stamp)
        self.last = _NO_BATCH
