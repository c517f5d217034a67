"""What keeps a run whole: one rank that writes, signals that wait, and a lock on the folder."""

import contextlib
import fcntl
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from fluidc.fluid_api import distributed
from fluidc.fluid_api.io.disk import make_folders

Result = TypeVar("Result")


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
def deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and requests to terminate, so that the step under way can finish.

    A second Ctrl-C does not wait.
    """
    received: list[int] = []
    owner = os.getpid()

    def collect(number: int, _: object) -> None:
        if number == signal.SIGTERM and os.getpid() != owner:
            # A forked worker inherits this handler, and its pool waits for it to end.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if number == signal.SIGINT and number in received:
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
