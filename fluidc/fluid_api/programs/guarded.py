"""Defaults that a `with` block replaces, such as the global scope and the default programs.

A block holds for the thread or the asyncio task that entered it. A thread without a block of its
own follows the main thread's, if it was started inside that, as a program's reader threads are:

    with scope_guard(a):            # the main thread sees a
        Thread(target=read).start() # so does this thread, until it enters a guard itself
                                    # a thread that was running before sees the default
"""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
from collections.abc import Iterator
from typing import Generic, TypeVar

from fluidc.fluid_api.programs import quirks

T = TypeVar("T")


class _Block(Generic[T]):
    """One `with` block."""

    def __init__(self, value: T, outer: _Block[T] | None) -> None:
        self.value, self.outer = value, outer
        self.thread = threading.current_thread()
        self.earlier_threads = frozenset(threading.enumerate())
        # Tasks take turns, so a thread that starts meanwhile may be working for any of them.
        self.leads_threads = self.thread is threading.main_thread() and not _is_in_event_loop()
        # A generator may leave its block on another thread, or before a later block is left.
        self.was_left_out_of_turn = False


def _is_in_event_loop() -> bool:
    # Importing asyncio is slow, and without it there is no loop.
    asyncio = sys.modules.get("asyncio")
    try:
        return asyncio is not None and asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


class Guarded(Generic[T]):
    """A value for the whole process, and the blocks that replace it."""

    def __init__(self, name: str, default: T) -> None:
        self._default = default
        self._innermost = contextvars.ContextVar[_Block[T] | None](name, default=None)
        # Of all threads, oldest first.
        self._open: list[_Block[T]] = []

    def get(self) -> T:
        if not self._open and self._innermost.get() is None:
            return self._default
        block = self._own_block() or self._followed_block()
        return self._default if block is None else block.value

    def unguarded(self) -> T | None:
        """The value, unless a block is open here or on another thread."""
        return None if self._open or self._innermost.get() else self._default

    def switch(self, value: T) -> T:
        """Replace the value until its block ends, and return the one that was."""
        block = self._own_block() or self._followed_block()
        if block is None:
            previous, self._default = self._default, value
        else:
            previous, block.value = block.value, value
        return previous

    @contextlib.contextmanager
    def guard(self, value: T, is_private: bool = False) -> Iterator[None]:
        """No other thread follows a private block, or takes it for a rival."""
        block = _Block(value, self._own_block())
        self._innermost.set(block)
        try:
            if not is_private:
                self._open.append(block)
            yield
        finally:
            if self._own_block() is block:
                self._innermost.set(block.outer)
            else:
                block.was_left_out_of_turn = True
            if block in self._open:
                self._open.remove(block)

    def has_own(self) -> bool:
        """Whether this thread or task is inside a block of its own."""
        return self._own_block() is not None

    def rivals(self) -> list[T]:
        """For a thread without a block of its own, the values of others that it may need.

        Nothing says who started a thread, or for whom a thread of a pool is working just now.
        """
        if not self._open:
            return []
        me, followed = threading.current_thread(), self._followed_block()
        blocks = [block for block in self._open.copy() if block.thread.is_alive()]
        hidden = {block.outer for block in blocks}
        return [
            block.value
            for block in blocks
            if block is not followed
            and block not in hidden
            and block.thread is not me
            and (block.thread is threading.main_thread() or me not in block.earlier_threads)
        ]

    def _own_block(self) -> _Block[T] | None:
        block = self._innermost.get()
        while block is not None and block.was_left_out_of_turn:
            block = block.outer
        return block

    def _followed_block(self) -> _Block[T] | None:
        if not self._open:
            return None
        me = threading.current_thread()
        for block in self._open[::-1]:
            is_bound = me not in block.earlier_threads or quirks.active.guards_reach_older_threads
            if block.leads_threads and is_bound and block.thread is not me:
                return block
        return None
