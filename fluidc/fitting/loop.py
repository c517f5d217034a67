"""Epochs of steps, with checkpoints and a clean stop, on one rank or several."""

import contextlib
import fcntl
import itertools
import os
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from fluidc import distributed
from fluidc.io.disk import make_folders

SECONDS_BETWEEN_CHECKPOINTS = 60

Result = TypeVar("Result")


class Loop(ABC):
    """When to step, score and save. A subclass says how, and keeps the position."""

    @abstractmethod
    def is_finished(self) -> bool: ...

    @abstractmethod
    def steps_taken(self) -> int:
        """How far the current epoch has come."""

    @abstractmethod
    def plan_epoch(self) -> Iterable[Any]:
        """The data of each step of the current epoch, from its first. It is the same each time."""

    @abstractmethod
    def step(self, data: Any) -> None: ...

    @abstractmethod
    def end_epoch(self) -> None:
        """Score the epoch, and move on to the next."""

    @abstractmethod
    def save(self) -> None: ...

    @abstractmethod
    def report_epoch(self) -> None:
        """Show the epoch that has just been saved."""

    def remaining_steps(self) -> Iterable[Any]:
        """The data of the steps of the current epoch that have not been taken."""
        return itertools.islice(self.plan_epoch(), self.steps_taken(), None)

    def run(self, is_stopped: Callable[[], bool], seconds_between_saves: float) -> None:
        """Train to the end, or until any rank is stopped. Either way, all is saved."""
        while not self.is_finished():
            saved_at = time.monotonic()
            for data in self.remaining_steps():
                is_due = time.monotonic() - saved_at > seconds_between_saves
                if distributed.any_rank(is_due or is_stopped()):
                    must_stop = distributed.any_rank(is_stopped())
                    self.save()
                    saved_at = time.monotonic()
                    if must_stop:
                        return
                self.step(data)
            self.end_epoch()
            self.save()
            self.report_epoch()


def on_primary(action: Callable[[], Result]) -> Result:
    """Do this on the first rank, and give all ranks the result. If it fails, they all stop."""
    outcome: list[Result] = []
    try:
        if distributed.is_primary():
            outcome.append(action())
    finally:
        outcome = distributed.broadcast(outcome)
    if not outcome:
        raise SystemExit(1)
    return outcome[0]


@contextlib.contextmanager
def deferred_signals(second_ctrl_c_raises: bool = False) -> Iterator[list[int]]:
    """Collect Ctrl-C and requests to terminate, so that the step under way can finish."""
    received: list[int] = []
    owner = os.getpid()

    def collect(number: int, _: object) -> None:
        if number == signal.SIGTERM and os.getpid() != owner:
            # A forked worker inherits this handler, and its pool waits for it to end.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if second_ctrl_c_raises and number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    # Only the main thread gets signals, or may set their handlers.
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.signal(number, collect) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Create the folder, and keep other training runs out of it."""
    if folder.is_file():
        raise NotADirectoryError(f"cannot train in '{folder}': it is a file, not a folder")
    make_folders(folder, [])
    # The folder itself is not locked, since the job may run under `flock DIR`.
    with (folder / ".lock").open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is training in '{folder}'") from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield
