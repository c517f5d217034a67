"""One call of `Trainer.fit`."""

import contextlib
import math
import secrets
import signal
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fluidc import distributed
from fluidc.data.readers import Reader, chunks
from fluidc.errors import warn_once
from fluidc.fitting import loop
from fluidc.fitting.board import Board
from fluidc.fitting.display import epoch_line, progress_bar, say
from fluidc.fitting.folder import Record, Saved, holds_a_run, read_run, variable_names, write_run
from fluidc.fitting.seeding import preserved_generators, seed_generators
from fluidc.fitting.state import copy_of_state
from fluidc.fitting.steps import Batch, Steps, check_ranks_agree
from fluidc.io.checkpoints import Checkpoint
from fluidc.io.variables import current_values
from fluidc.runtime.scope import global_scope


@dataclass
class Run(loop.Loop):
    steps: Steps
    reader: Reader
    validate: Callable[[], dict[str, float]]
    epochs: int
    accumulate: int
    monitor: str | None
    maximize: bool
    patience: int | None
    folder: Path | None
    resume: bool
    tensorboard: bool
    verbose: bool

    def fit(self) -> list[dict[str, float]]:
        with contextlib.ExitStack() as stack:
            self._board: Board | None = None
            # The first rank's state becomes everyone's, so only it needs to see the folder.
            self._record, start, self._best = loop.on_primary(lambda: self._open(stack))
            start.restore()
            self._unsaved_best: Checkpoint | None = None
            stack.enter_context(self._own_randomness())
            if self._record.epochs_begun:
                self._take_up()
            signals = stack.enter_context(loop.deferred_signals(second_ctrl_c_raises=True))
            self._bar = stack.enter_context(progress_bar(self.verbose, unit="step", leave=False))
            try:
                self.run(lambda: bool(signals), loop.SECONDS_BETWEEN_CHECKPOINTS)
            except FloatingPointError:
                self._keep_best()
                raise
            finally:
                self.steps.epochs_done = self._record.earlier_epochs + self._record.epochs_begun
        if distributed.any_rank(signals):
            if self.folder is not None:
                self._say(f"Stopped, and saved in '{self.folder}'. Continue with resume=True.")
            if distributed.any_rank(signal.SIGTERM in signals):
                raise SystemExit(128 + signal.SIGTERM)
            raise KeyboardInterrupt
        if self.monitor is not None and self._best is None:
            warn_once(f"{self.monitor} was NaN in every epoch, so the model is left at the last")
        self._keep_best()
        return self._record.history

    def _keep_best(self) -> None:
        if self._best is not None:
            self.steps.without_rate(self._best).restore()
            self._say(f"Kept epoch {self._record.best_epoch}, which has the best {self.monitor}.")

    def _open(self, stack: contextlib.ExitStack) -> Saved:
        steps, folder = self.steps, self.folder
        names = ("accumulate", "monitor", "maximize")
        settings = {name: getattr(self, name) for name in names}
        if folder is not None:
            stack.enter_context(loop.claimed(folder))
        if folder is not None and holds_a_run(folder):
            saved = self._resumed(folder, settings)
        else:
            seed = steps.program.random_seed or 1 + secrets.randbits(31)
            variables = variable_names(steps.program)
            record = Record(seed, settings, variables, steps.given_rate, steps.epochs_done)
            saved = Saved(record, copy_of_state(steps.program), None)
        if folder is not None and self.tensorboard:
            board = Board(folder / "tensorboard", saved.record.history)
            self._board = stack.enter_context(contextlib.closing(board))
        return saved

    def _resumed(self, folder: Path, settings: dict[str, Any]) -> Saved:
        if not self.resume:
            raise FileExistsError(
                f"'{folder}' already holds a run; pass resume=True, or choose another folder"
            )
        saved = read_run(folder, self.steps.program)
        record, refusal = saved.record, f"cannot resume '{folder}'"
        if not record.history:
            # Nothing has been judged yet.
            record.settings |= {"monitor": self.monitor, "maximize": self.maximize}
        for name, value in settings.items():
            if value != (earlier := record.settings.get(name)):
                raise ValueError(f"{refusal}: its {name} was {earlier!r}, not {value!r}")
        if self.steps.program.random_seed not in (0, record.seed):
            raise ValueError(f"{refusal}: it was trained with another seed")
        if self.epochs < (begun := record.epochs_begun):
            raise ValueError(f"{refusal}: it has reached epoch {begun}, past epochs={self.epochs}")
        if (rate := self.steps.given_rate) != record.learning_rate:
            self._say(f"The learning rate changes from {record.learning_rate:g} to {rate:g}.")
            record.learning_rate = rate
            return saved._replace(last=self.steps.without_rate(saved.last))
        return saved

    def _take_up(self) -> None:
        """Say where the saved run stands, and warn if its data has changed."""
        record = self._record
        done, taken = len(record.history), len(record.losses)
        self._say(
            f"Nothing is left to train in '{self.folder}' after epoch {done}."
            if self.is_finished()
            else f"Resuming '{self.folder}' at step {taken + 1} of epoch {done + 1}."
        )
        first = next(self._read_epoch(record.epochs_begun - 1), [])
        if self.steps.checksum(first) != record.checksum and distributed.is_primary():
            warn_once(
                f"the run in '{self.folder}' was trained on other batches: the data or the batch "
                "size has changed, or the reader's order does not come from `random` and "
                "`numpy.random` alone. It goes on, but will not equal an unbroken run"
            )

    @contextlib.contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """A run can be resumed exactly only if it is seeded. The caller's seeds come back after."""
        program = self.steps.program
        seed, program.random_seed = program.random_seed, self._record.seed
        try:
            with preserved_generators():
                yield
        finally:
            program.random_seed = seed

    def is_finished(self) -> bool:
        done, best = len(self._record.history), self._record.best_epoch
        return done >= self.epochs or (self.patience is not None and done - best >= self.patience)

    def steps_taken(self) -> int:
        return len(self._record.losses)

    def _read_epoch(self, index: int) -> Iterator[list[Batch]]:
        seed_generators(f"{self._record.seed} {self._record.earlier_epochs + index}")
        return chunks(self.reader(), self.accumulate, False)

    def plan_epoch(self) -> Iterable[list[Batch]]:
        return self._read_epoch(len(self._record.history))

    def remaining_steps(self) -> Iterator[list[Batch]]:
        """The position is kept in samples, so that it holds for another batch size too."""
        record = self._record
        self._bar.set_description(f"epoch {len(record.history) + 1}/{self.epochs}", refresh=False)
        self._bar.reset(record.steps_in_last_epoch or None)
        self._bar.update(len(record.losses))
        to_skip = record.samples
        for data in self.plan_epoch():
            if to_skip > 0:
                to_skip -= sum(map(len, data))
            else:
                yield data

    def step(self, data: list[Batch]) -> None:
        record, losses = self._record, self._record.losses
        if not losses:
            record.checksum = self.steps.checksum(data)
            check_ranks_agree(record.checksum)
        if not math.isfinite(loss := self.steps.update(data)):
            raise self._diverged(f"the loss is {loss}", len(losses) + 1)
        losses.append(loss)
        record.samples += sum(map(len, data))
        self._bar.set_postfix_str(f"loss {statistics.fmean(losses[-20:]):.3f}", refresh=False)
        self._bar.update()

    def _diverged(self, problem: str, step: int) -> FloatingPointError:
        return FloatingPointError(
            f"{problem} at step {step} of epoch {len(self._record.history) + 1}. "
            "FLAGS_check_nan_inf=1 finds the operator that is the cause"
        )

    def _check_parameters(self) -> None:
        """A finite loss can have a gradient that is not, and that must not reach a checkpoint."""
        for name, item in current_values(self._trained(), global_scope()).items():
            if not np.isfinite(item.array).all():
                raise self._diverged(f"'{name}' is not finite", self.steps_taken())

    def _trained(self) -> list[Any]:
        return [p for p in self.steps.program.all_parameters() if p.trainable]

    def end_epoch(self) -> None:
        record = self._record
        if not record.losses:
            raise ValueError(
                f"the training reader gave no batches in epoch {len(record.history) + 1}; "
                "each call of it must start a new pass"
            )
        self._check_parameters()
        scores = {"train_loss": statistics.fmean(record.losses), **self.validate()}
        is_best = self._is_best(scores)
        record.history.append(scores)
        record.steps_in_last_epoch, record.losses, record.samples = len(record.losses), [], 0
        if is_best:
            record.best_epoch = len(record.history)
            self._best = self._unsaved_best = copy_of_state(self.steps.program)

    def _is_best(self, scores: dict[str, float]) -> bool:
        record = self._record
        if self.monitor is None:
            return False
        if self.monitor not in scores:
            raise ValueError(f"monitor must be one of {list(scores)}, but is {self.monitor!r}")
        value = scores[self.monitor]
        if not record.best_epoch:
            return not math.isnan(value)
        best = record.history[record.best_epoch - 1][self.monitor]
        return value > best if self.maximize else value < best

    def save(self) -> None:
        if (folder := self.folder) is None:
            return
        if self.steps_taken():
            self._check_parameters()
        program = self.steps.program
        loop.on_primary(lambda: write_run(folder, program, self._record, self._unsaved_best))
        self._unsaved_best = None

    def report_epoch(self) -> None:
        epoch, scores = len(self._record.history), self._record.history[-1]
        self._say(epoch_line(epoch, self.epochs, scores))
        if self._board is not None:
            self._board.add(epoch, scores)

    def _say(self, message: str) -> None:
        if self.verbose:
            say(message)
