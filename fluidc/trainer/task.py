"""How a run feeds its batches, and what its folder holds. A ready-made model changes these."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fluidc.errors import UnsupportedError
from fluidc.fluid_api import distributed
from fluidc.fluid_api.io.disk import Writer
from fluidc.fluid_api.io.folders import Files
from fluidc.trainer.folder import Record, Saved, holds_a_run, read_run
from fluidc.trainer.predictions import PREDICTIONS, outputs_before, program_writer
from fluidc.trainer.steps import Batch, Steps


class Task:
    """What `Trainer.fit` does for a model of the user's. The recipes have a subclass."""

    # Whether an epoch that only equals the best score becomes the best.
    prefers_later_epochs = False
    how_to_resume = "Continue with resume=True."

    def __init__(self, steps: Steps, loss: str = "", outputs: Sequence[str] = ()) -> None:
        self.steps, self._loss = steps, loss
        if outputs:
            self._predictions = program_writer(outputs, steps.feeder.all_names, steps.test_program)

    @functools.cached_property
    def _predictions(self) -> Writer | None:
        """If no outputs were given. A model that cannot be saved still trains."""
        program, feeds = self.steps.test_program, self.steps.feeder.all_names
        try:
            outputs = outputs_before(self._loss, program)
            return program_writer(outputs, feeds, program) if outputs else None
        except (ValueError, UnsupportedError):
            return None

    def before_pass(self, epoch: int) -> None:
        """Called before the training reader is, with the epoch's number from 0."""

    def own_feed(self, batch: Batch) -> dict[str, Any]:
        """The feed for this rank's share of a batch."""
        return self.steps.feeder.feed(
            batch, slice(distributed.rank(), None, distributed.world_size())
        )

    def saved_run(self, folder: Path, resume: bool) -> Saved | None:
        """The run to continue, or None to begin one. No other run can be using the folder."""
        if not holds_a_run(folder):
            return None
        if not resume:
            raise FileExistsError(
                f"'{folder}' already holds a run; pass resume=True, or choose another folder"
            )
        return read_run(folder, self.steps.program)

    def more_files(self, record: Record) -> Files:
        """Files for the same save. The global scope holds the best epoch, or else the last step."""
        return {} if self._predictions is None else {PREDICTIONS: self._predictions}

    def after_saving(self, folder: Path, record: Record) -> None:
        """Called on the first rank, after each save that succeeded."""
