"""Running readers in forked processes."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from fluidc.fluid_api.data.worker_seeds import WorkerSeeds

_SAMPLE, _END, _FAILURE = range(3)
_SECONDS_BETWEEN_CHECKS = 0.25


def _serve(
    reader: Callable[[], Iterable[Any]],
    position: int,
    seeds: WorkerSeeds | None,
    pipe: Connection,
    unused: list[Connection],
) -> None:
    # With these open, a send would wait for ever once the parent has been killed.
    for receiver in unused:
        receiver.close()
    try:
        if seeds is not None:
            seeds.apply(position)
        for sample in reader():
            pipe.send((_SAMPLE, sample))
        pipe.send((_END, None))
    except Exception:
        pipe.send((_FAILURE, traceback.format_exc()))


def read_in_processes(
    readers: Sequence[Callable[[], Iterable[Any]]],
    seeds: WorkerSeeds | None,
    title: str = "multiprocess_reader: reader",
    in_turn: bool = False,
    timeout: float = 0,
) -> Generator[Any, None, None]:
    """Yield the readers' samples as they arrive, or one from each `in_turn`.

    The processes end when the iteration does. A `timeout` limits the seconds of each wait.
    """

    def failure(position: int, reason: str) -> ValueError:
        return ValueError(f"{title} {position} failed: {reason}")

    context = multiprocessing.get_context("fork")
    receivers: list[Any] = []
    processes = []
    try:
        for position, reader in enumerate(readers):
            receiver, sender = context.Pipe(duplex=False)
            receivers.append(receiver)
            arguments = reader, position, seeds, sender, receivers
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            processes.append(process)
            sender.close()
        active = list(receivers)
        next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        waiting_since = time.monotonic()
        while active:
            if time.monotonic() >= next_check:
                # A dead reader's pipe stays open while any process that it forked lives.
                for position, receiver in enumerate(receivers):
                    is_dead = receiver in active and not processes[position].is_alive()
                    if is_dead and not receiver.poll():
                        raise failure(position, "its process died")
                next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
            arrived = wait(active[:1] if in_turn else active, _SECONDS_BETWEEN_CHECKS)
            if not arrived and 0 < timeout < time.monotonic() - waiting_since:
                raise failure(receivers.index(active[0]), f"it gave nothing for {timeout} seconds")
            for ready in arrived:
                position = receivers.index(ready)
                try:
                    kind, payload = receivers[position].recv()
                except (EOFError, OSError):
                    kind, payload = _FAILURE, "its process died"
                if kind == _FAILURE:
                    raise failure(position, payload)
                if kind == _END:
                    active.remove(ready)
                else:
                    if in_turn:
                        active.append(active.pop(0))
                    yield payload
                waiting_since = time.monotonic()
    finally:
        for process in processes:
            process.kill()
            process.join()
        for receiver in receivers:
            receiver.close()
