"""One call of `Trainer.fit`: epochs of steps, with checkpoints and a clean stop."""

import contextlib
import itertools
import math
import secrets
import signal
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fluidc.fluid_api import distributed
from fluidc.fluid_api.data.readers import Reader, chunks
from fluidc.fluid_api.distributed.fingerprints import Fingerprint
from fluidc.fluid_api.execution.scope import global_scope, private_scope_guard
from fluidc.fluid_api.io.variables import current_values
from fluidc.trainer import resuming
from fluidc.trainer.board import Board
from fluidc.trainer.display import epoch_line, progress_bar, say
from fluidc.trainer.folder import BEST, Saved, Settings, new_record, write_run
from fluidc.trainer.guards import claimed, deferred_signals, on_primary
from fluidc.trainer.seeding import preserved_generators, seed_generators
from fluidc.trainer.state import copy_of_state, scope_with
from fluidc.trainer.steps import Batch, Steps, check_ranks_agree, checked_batch
from fluidc.trainer.task import Task

SECONDS_BETWEEN_CHECKPOINTS = 60
_CURVE_POINTS = 20


@dataclass
class Run:
    steps: Steps
    task: Task
    train: Reader
    valid: Reader | None
    score: Callable[[], dict[str, float]] | None
    epochs: int
    settings: Settings
    patience: int | None
    folder: Path | None
    resume: bool
    tensorboard: bool
    verbose: bool

    def fit(self) -> list[dict[str, float]]:
        self.steps.starter.refuse_weights_of_others()
        with contextlib.ExitStack() as stack:
            # The first rank's state becomes everyone's, so only it needs to see the folder.
            self._record, start, self._best = on_primary(lambda: self._open(stack))
            self._is_best_saved = BEST in self._record.files
            stack.enter_context(self._own_randomness())
            if self.folder is not None and self._record.epochs_begun:
                self._take_up(self.folder)
            self._board: Board | None = None
            on_primary(lambda: self._open_board(stack))
            start.restore()
            stack.callback(self.steps.starter.note_trained)
            with deferred_signals() as signals:
                self._train(signals)
            if distributed.any_rank(signals):
                self._stop(signals)
            self._keep_best()
        if self.settings.monitor is not None and self._best is None:
            raise FloatingPointError(
                f"{self.settings.monitor} was NaN in every epoch, so there is no best one, and the "
                "model is left at the last. Mend that score, or monitor another"
            )
        return self._record.history

    def _open(self, stack: contextlib.ExitStack) -> Saved:
        steps, folder = self.steps, self.folder
        if folder is not None:
            stack.enter_context(claimed(folder))
            if (saved := self.task.saved_run(folder, self.resume)) is not None:
                return self._with_new_arguments(folder, saved)
        seed = steps.program.random_seed or 1 + secrets.randbits(31)
        record = new_record(steps.program, seed, self.settings, steps.given_rate, steps.epochs_done)
        return Saved(record, copy_of_state(steps.program), None)

    def _with_new_arguments(self, folder: Path, saved: Saved) -> Saved:
        self._record = record = saved.record
        if not record.history:
            # Nothing has been judged yet.
            record.settings = replace(self.settings, accumulate=record.settings.accumulate)
        seed = self.steps.program.random_seed
        resuming.check_arguments(folder, record, self.settings, seed, self.epochs)
        if (rate := self.steps.given_rate) == record.learning_rate:
            return saved
        change = f"from {record.learning_rate:g} to {rate:g}"
        if self._is_finished():
            raise resuming.refusal(
                folder,
                f"the learning rate has changed {change}, but nothing is left to train. Allow "
                "more epochs, or choose another folder",
            )
        self._say(f"The learning rate changes {change}.")
        record.learning_rate = rate
        return saved._replace(last=self.steps.without_rate(saved.last))

    def _open_board(self, stack: contextlib.ExitStack) -> None:
        if self.folder is not None and self.tensorboard:
            board = Board(self.folder / "tensorboard", self._record.history)
            self._board = stack.enter_context(contextlib.closing(board))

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

    def _take_up(self, folder: Path) -> None:
        """Refuse a saved run whose data or model has changed, or else say where it stands."""
        record = self._record
        done = len(record.history)
        self._check_training_data(folder)
        self._check_validation(folder)
        if record.losses and (first_step := record.first_step) is not None:
            batches = map(checked_batch, self._pass(done))
            if done and resuming.fingerprint_of(batches, first_step.samples) != first_step:
                self._say(f"The samples come in another order, so epoch {done + 1} begins again.")
                record.losses, record.loss_weights, record.samples = [], [], 0
        self._say(
            f"Nothing is left to train in '{folder}' after epoch {done}."
            if self._is_finished()
            else f"Resuming '{folder}' at step {len(record.losses) + 1} of epoch {done + 1}."
        )

    def _check_training_data(self, folder: Path) -> None:
        record = self._record
        if record.checksum is not None:
            latest = map(checked_batch, self._pass(record.epochs_begun - 1))
            first_step = itertools.islice(latest, self.settings.accumulate)
            resuming.check_data_of_version_1(folder, record.checksum, first_step, self.steps.feeder)
        seen = None if record.history else record.samples
        found = resuming.fingerprint_of(map(checked_batch, self._pass(0)), seen)
        resuming.check_data(folder, "training", record.training_data, found)
        record.training_data, record.checksum = found, None

    def _check_validation(self, folder: Path) -> None:
        record = self._record
        if self.valid is None or self._best is None or record.validation_data is None:
            return
        with private_scope_guard(scope_with(self._best)):
            scores, found = self._validate(self.valid, takes_fingerprint=True)
        resuming.check_data(folder, "validation", record.validation_data, found)
        # A `score` function may have set variables between the validation and the save.
        if self.score is None and not self.steps.scorer.is_random:
            resuming.check_model(folder, record.history[record.best_epoch - 1], scores)

    def _train(self, signals: list[int]) -> None:
        """Train to the end, or until any rank has a signal. Either way, all is saved."""
        try:
            with progress_bar(self.verbose, unit="step", leave=False) as self._bar:
                while not self._is_finished() and self._train_epoch(signals):
                    self._end_epoch()
                    self._save()
                    self._report_epoch()
        except FloatingPointError:
            self._keep_best()
            raise
        finally:
            self.steps.epochs_done = self._record.earlier_epochs + self._record.epochs_begun

    def _train_epoch(self, signals: list[int]) -> bool:
        """False if it was stopped."""
        saved_at = time.monotonic()
        for batches in self._remaining_steps():
            is_due = time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS
            if distributed.any_rank(is_due or signals):
                must_stop = distributed.any_rank(signals)
                self._save()
                saved_at = time.monotonic()
                if must_stop:
                    return False
            self._step(batches)
        return True

    def _stop(self, signals: list[int]) -> None:
        if self.folder is not None:
            self._say(f"Stopped, and saved in '{self.folder}'. {self.task.how_to_resume}")
        if distributed.any_rank(signal.SIGTERM in signals):
            raise SystemExit(128 + signal.SIGTERM)
        raise KeyboardInterrupt

    def _keep_best(self) -> None:
        if self._best is not None:
            self.steps.without_rate(self._best).restore()
            epoch, monitor = self._record.best_epoch, self.settings.monitor
            self._say(f"Kept epoch {epoch}, which has the best {monitor}.")

    def _is_finished(self) -> bool:
        done, best = len(self._record.history), self._record.best_epoch
        return done >= self.epochs or (self.patience is not None and done - best >= self.patience)

    def _pass(self, epoch: int) -> Iterable[Batch]:
        """The batches of an epoch of this run, counted from 0. They are the same each time."""
        epoch += self._record.earlier_epochs
        seed_generators(f"{self._record.seed} {epoch}")
        self.task.before_pass(epoch)
        return self.train()

    def _remaining_steps(self) -> Iterator[list[Batch]]:
        record, accumulate = self._record, self.settings.accumulate
        batches = self._pass(len(record.history))
        count = record.steps_in_last_epoch
        if isinstance(batches, Sized):
            count = math.ceil(len(batches) / accumulate)
        self._bar.set_description(f"epoch {len(record.history) + 1}/{self.epochs}", refresh=False)
        self._bar.reset(count or None)
        self._bar.update(len(record.losses))
        remaining = resuming.after_samples(map(checked_batch, batches), record.samples)
        return chunks(remaining, accumulate, False)

    def _step(self, batches: list[Batch]) -> None:
        record, losses = self._record, self._record.losses
        if self.folder is not None or distributed.world_size() > 1:
            self._note_data(batches)
        loss, weight = self.steps.update(batches, self.task.own_feed)
        if not math.isfinite(loss):
            raise self._diverged(f"the loss is {loss}", len(losses) + 1)
        losses.append(loss)
        record.loss_weights.append(weight)
        record.samples += sum(map(len, batches))
        self._bar.set_postfix_str(f"loss {statistics.fmean(losses[-20:]):.3f}", refresh=False)
        self._bar.update()

    def _note_data(self, batches: list[Batch]) -> None:
        record = self._record
        if not record.losses:
            record.first_step = resuming.fingerprint_of(batches)
            check_ranks_agree(record.first_step)
        if not record.history:
            so_far = record.training_data or Fingerprint()
            record.training_data = so_far.adding(itertools.chain.from_iterable(batches))

    def _diverged(self, problem: str, step: int) -> FloatingPointError:
        return FloatingPointError(
            f"{problem} at step {step} of epoch {len(self._record.history) + 1}. "
            "FLAGS_check_nan_inf=1 finds the operator that is the cause"
        )

    def _check_parameters(self) -> None:
        """A finite loss can have a gradient that is not, and that must not reach a checkpoint."""
        trained = [p for p in self.steps.program.all_parameters() if p.trainable]
        for name, item in current_values(trained, global_scope()).items():
            if not np.isfinite(item.array).all():
                raise self._diverged(f"'{name}' is not finite", len(self._record.losses))

    def _end_epoch(self) -> None:
        record = self._record
        if not record.losses:
            raise ValueError(
                f"the training reader gave no batches in epoch {len(record.history) + 1}; "
                "each call of it must start a new pass"
            )
        check_ranks_agree(record.training_data)
        self._check_parameters()
        scores = self._scores()
        is_best = self._is_best(scores)
        record.history.append(scores)
        parts = np.array_split(record.losses, min(len(record.losses), _CURVE_POINTS))
        record.curves.append([float(f"{part.mean():.5g}") for part in parts])
        record.steps_in_last_epoch = len(record.losses)
        record.losses, record.loss_weights, record.samples = [], [], 0
        if is_best:
            record.best_epoch = len(record.history)
            self._best, self._is_best_saved = copy_of_state(self.steps.program), False

    def _scores(self) -> dict[str, float]:
        record = self._record
        weights = record.loss_weights if any(record.loss_weights) else None
        scores = {"train_loss": statistics.fmean(record.losses, weights)}
        if self.valid is not None:
            is_unknown = self.folder is not None and record.validation_data is None
            found, fingerprint = self._validate(self.valid, takes_fingerprint=is_unknown)
            scores |= found
            if is_unknown:
                record.validation_data = fingerprint
        if self.score is not None:
            scores |= self.score()
        # The ranks must agree on when to stop.
        return distributed.broadcast(scores)

    def _validate(
        self, valid: Reader, takes_fingerprint: bool
    ) -> tuple[dict[str, float], Fingerprint]:
        fingerprint = Fingerprint()

        def noting() -> Iterator[Batch]:
            nonlocal fingerprint
            for batch in map(checked_batch, valid()):
                fingerprint = fingerprint.adding(batch)
                yield batch

        # A reader that draws its samples gives every epoch the same ones to compete on.
        with preserved_generators():
            seed_generators(f"{self._record.seed} validation")
            scores = self.steps.evaluate(noting if takes_fingerprint else valid)
        return {f"valid_{name}": value for name, value in scores.items()}, fingerprint

    def _is_best(self, scores: dict[str, float]) -> bool:
        record, monitor = self._record, self.settings.monitor
        if monitor is None:
            return False
        if monitor not in scores:
            raise ValueError(f"monitor must be one of {list(scores)}, but is {monitor!r}")
        value = scores[monitor]
        if not record.best_epoch:
            return not math.isnan(value)
        best = record.history[record.best_epoch - 1][monitor]
        if value == best:
            return self.task.prefers_later_epochs
        return value > best if self.settings.maximize else value < best

    def _save(self) -> None:
        if (folder := self.folder) is None:
            return
        if self._record.losses:
            self._check_parameters()
        on_primary(lambda: self._write(folder))
        self._is_best_saved = True

    def _write(self, folder: Path) -> None:
        with private_scope_guard(global_scope() if self._best is None else scope_with(self._best)):
            more = self.task.more_files(self._record)
        new_best = None if self._is_best_saved else self._best
        write_run(folder, self.steps.program, self._record, new_best, more)
        self.task.after_saving(folder, self._record)

    def _report_epoch(self) -> None:
        epoch, scores = len(self._record.history), self._record.history[-1]
        self._say(epoch_line(epoch, self.epochs, scores))
        if self._board is not None:
            self._board.add(epoch, scores)

    def _say(self, message: str) -> None:
        if self.verbose:
            say(message)
