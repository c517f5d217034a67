"""Running readers in forked processes."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

_SAMPLE, _END, _FAILURE = range(3)
_SECONDS_BETWEEN_CHECKS = 0.25


def _serve(reader: Callable[[], Iterable[Any]], pipe: Connection, unused: list[Connection]) -> None:
    # With these open, a send would wait for ever once the parent has been killed.
    for receiver in unused:
        receiver.close()
    try:
        for sample in reader():
            pipe.send((_SAMPLE, sample))
        pipe.send((_END, None))
    except Exception:
        pipe.send((_FAILURE, traceback.format_exc()))


def _failure(position: int, reason: str) -> ValueError:
    return ValueError(f"multiprocess_reader: reader {position} failed: {reason}")


def read_in_processes(readers: Sequence[Callable[[], Iterable[Any]]]) -> Iterator[Any]:
    """Yield the readers' samples as they arrive. The processes end when the iteration does."""
    context = multiprocessing.get_context("fork")
    receivers: list[Any] = []
    processes = []
    try:
        for reader in readers:
            receiver, sender = context.Pipe(duplex=False)
            receivers.append(receiver)
            process = context.Process(target=_serve, args=(reader, sender, receivers), daemon=True)
            process.start()
            processes.append(process)
            sender.close()
        active = list(receivers)
        next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        while active:
            if time.monotonic() >= next_check:
                # A dead reader's pipe stays open while any process that it forked lives.
                for position, receiver in enumerate(receivers):
                    is_dead = receiver in active and not processes[position].is_alive()
                    if is_dead and not receiver.poll():
                        raise _failure(position, "its process died")
                next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
            for ready in wait(active, _SECONDS_BETWEEN_CHECKS):
                position = receivers.index(ready)
                try:
                    kind, payload = receivers[position].recv()
                except (EOFError, OSError):
                    kind, payload = _FAILURE, "its process died"
                if kind == _FAILURE:
                    raise _failure(position, payload)
                if kind == _END:
                    active.remove(ready)
                else:
                    yield payload
    finally:
        for process in processes:
            process.kill()
            process.join()
        for receiver in receivers:
            receiver.close()
