"""The scores of a run, as TensorBoard's events."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


class Board:
    """Begins with the epochs so far, which replace whatever earlier events say of them."""

    def __init__(self, folder: Path, history: Sequence[Mapping[str, float]]) -> None:
        try:
            # SummaryWriter hands events to a thread, and its `flush` does not wait for that.
            from tensorboardX.event_file_writer import EventsWriter
            from tensorboardX.proto.event_pb2 import SessionLog
        except ImportError as error:
            raise ImportError(
                "tensorboard=True needs tensorboardX: pip install tensorboardX"
            ) from error
        folder.mkdir(exist_ok=True)
        self._writer = EventsWriter(str(folder / "events"))
        self._write(1, session_log=SessionLog(status=SessionLog.START))
        for epoch, scores in enumerate(history, 1):
            self.add(epoch, scores)

    def add(self, epoch: int, scores: Mapping[str, float]) -> None:
        from tensorboardX.summary import scalar

        for name, value in scores.items():
            self._write(epoch, summary=scalar(name, value))

    def _write(self, epoch: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._writer.write_event(Event(wall_time=time.time(), step=epoch, **content))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
