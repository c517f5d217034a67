"""One call of `Trainer.fit`."""

import contextlib
import math
import random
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
from fluidc.fitting import loop
from fluidc.fitting.display import epoch_line, progress_bar, say
from fluidc.fitting.folder import Record, Saved, holds_a_run, read_run, variable_names, write_run
from fluidc.fitting.state import copy_of_state
from fluidc.fitting.steps import Batch, Steps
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
            self._board: Any = None
            # The first rank's state becomes everyone's, so only it needs to see the folder.
            self._record, start, self._best = loop.on_primary(lambda: self._open(stack))
            start.restore()
            self._unsaved_best: Checkpoint | None = None
            stack.enter_context(self._own_randomness())
            signals = stack.enter_context(loop.deferred_signals(second_ctrl_c_raises=True))
            self._bar = stack.enter_context(progress_bar(self.verbose, unit="step", leave=False))
            self.run(lambda: bool(signals), loop.SECONDS_BETWEEN_CHECKPOINTS)
        if distributed.any_rank(signals):
            if self.folder is not None:
                self._say(f"Stopped, and saved in '{self.folder}'. Continue with resume=True.")
            if distributed.any_rank(signal.SIGTERM in signals):
                raise SystemExit(128 + signal.SIGTERM)
            raise KeyboardInterrupt
        if self._best is not None:
            self._best.restore()
            self._say(f"Kept epoch {self._record.best_epoch}, which has the best {self.monitor}.")
        return self._record.history

    def _open(self, stack: contextlib.ExitStack) -> Saved:
        program, folder = self.steps.program, self.folder
        writer_type = _summary_writer() if self.tensorboard else None
        names = ("accumulate", "monitor", "maximize")
        settings = {name: getattr(self, name) for name in names}
        if folder is not None:
            stack.enter_context(loop.claimed(folder))
        if folder is not None and holds_a_run(folder):
            saved = self._resumed(folder, settings)
        else:
            seed = program.random_seed or 1 + secrets.randbits(31)
            record = Record(seed, settings, variable_names(program))
            saved = Saved(record, copy_of_state(program), None)
        if folder is not None and writer_type is not None:
            self._board = stack.enter_context(writer_type(str(folder / "tensorboard")))
        return saved

    def _resumed(self, folder: Path, settings: dict[str, Any]) -> Saved:
        if not self.resume:
            raise FileExistsError(
                f"'{folder}' already holds a run; pass resume=True, or choose another folder"
            )
        saved = read_run(folder, self.steps.program)
        record, refusal = saved.record, f"cannot resume '{folder}'"
        for name, value in settings.items():
            if value != (earlier := record.settings.get(name)):
                raise ValueError(f"{refusal}: its {name} was {earlier!r}, not {value!r}")
        if self.steps.program.random_seed not in (0, record.seed):
            raise ValueError(f"{refusal}: it was trained with another seed")
        if self.epochs < (begun := len(record.history) + bool(record.losses)):
            raise ValueError(f"{refusal}: it has reached epoch {begun}, past epochs={self.epochs}")
        return saved

    @contextlib.contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """A run can be resumed exactly only if it is seeded. The caller's seeds come back after."""
        program = self.steps.program
        seed, python_state = program.random_seed, random.getstate()
        numpy_state = np.random.get_state()
        program.random_seed = self._record.seed
        try:
            yield
        finally:
            program.random_seed = seed
            random.setstate(python_state)
            np.random.set_state(numpy_state)

    def is_finished(self) -> bool:
        done, best = len(self._record.history), self._record.best_epoch
        return done >= self.epochs or (self.patience is not None and done - best >= self.patience)

    def steps_taken(self) -> int:
        return len(self._record.losses)

    def plan_epoch(self) -> Iterable[list[Batch]]:
        record = self._record
        random.seed(f"{record.seed} {len(record.history)}")
        np.random.seed(random.getrandbits(32))
        self._bar.set_description(f"epoch {len(record.history) + 1}/{self.epochs}", refresh=False)
        self._bar.reset(record.steps_in_last_epoch or None)
        self._bar.update(len(record.losses))
        return chunks(self.reader(), self.accumulate, False)

    def step(self, data: list[Batch]) -> None:
        losses = self._record.losses
        if not math.isfinite(loss := self.steps.update(data)):
            raise self._diverged(f"the loss is {loss}", len(losses) + 1)
        losses.append(loss)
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
        record.steps_in_last_epoch, record.losses = len(record.losses), []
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
            for name, value in scores.items():
                self._board.add_scalar(name, value, epoch)
            self._board.flush()

    def _say(self, message: str) -> None:
        if self.verbose:
            say(message)


def _summary_writer() -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        raise ImportError(
            "tensorboard=True needs tensorboardX: pip install tensorboardX"
        ) from error
    return SummaryWriter
