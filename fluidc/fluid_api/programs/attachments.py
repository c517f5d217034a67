"""What higher packages keep for each program, without the program knowing what it is.

The owner declares an Attachment or a ProgramCache, and only that object reaches the values. They
hang on the program so that they die with it. A table with weak keys would keep programs alive,
since a plan or a loader can refer to its program through a user's function.
"""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from fluidc.fluid_api.programs.program import Program

T = TypeVar("T")


class Attachment(Generic[T]):
    """An immutable value for each program. Clones share it, and pickles hold it under `name`."""

    def __init__(self, name: str, default: T) -> None:
        self._name, self._default = name, default

    def get(self, program: Program) -> T:
        return program._attached.get(self._name, self._default)

    def set(self, program: Program, value: T) -> None:
        program._attached = {**program._attached, self._name: value}


class ProgramSlot(Generic[T]):
    """One value computed from each program, until it changes."""

    def get(self, program: Program) -> T | None:
        caches = program._caches
        return caches.get(self) if caches else None

    def fill(self, program: Program, build: Callable[[], T]) -> T:
        # Taken first, so that the value is dropped if the program changes while it is built.
        caches = program._caches = program._caches or {}
        caches[self] = None
        caches[self] = value = build()
        return value


class ProgramCache(Generic[T]):
    """Up to `capacity` values computed from each program, until it changes. Thread-safe."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    def entries(self, program: Program) -> OrderedDict[Hashable, T]:
        """The program's entries, from the least recently used on."""
        caches = program._caches
        if caches is None:
            caches = program._caches = {}
        return caches.get(self) or caches.setdefault(self, OrderedDict())

    def get(self, program: Program, key: Hashable) -> T | None:
        entries = self.entries(program)
        try:
            entries.move_to_end(key)
            return entries[key]
        except KeyError:
            return None

    def add(self, program: Program, key: Hashable, build: Callable[[], T]) -> T:
        # Taken first, so that a value is dropped if the program changes while it is built.
        entries = self.entries(program)
        entries[key] = value = build()
        if len(entries) > self.capacity:
            # Other threads may have evicted in the meantime.
            with contextlib.suppress(KeyError):
                entries.popitem(last=False)
        return value
