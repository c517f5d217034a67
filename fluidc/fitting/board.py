"""The scores of a run, as TensorBoard's events."""

from collections.abc import Mapping, Sequence
from pathlib import Path


class Board:
    """Begins with the epochs so far, which replace whatever earlier events say of them."""

    def __init__(self, folder: Path, history: Sequence[Mapping[str, float]]) -> None:
        try:
            from tensorboardX import SummaryWriter
        except ImportError as error:
            raise ImportError(
                "tensorboard=True needs tensorboardX: pip install tensorboardX"
            ) from error
        self._writer = SummaryWriter(str(folder), purge_step=1)
        for epoch, scores in enumerate(history, 1):
            self.add(epoch, scores)

    def add(self, epoch: int, scores: Mapping[str, float]) -> None:
        for name, value in scores.items():
            self._writer.add_scalar(name, value, epoch)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
