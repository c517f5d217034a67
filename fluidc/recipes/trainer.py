"""`fluidc train`: a recipe in the training loop, on one rank or several."""

import argparse
import contextlib
import math
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fluidc as fluid
from fluidc import distributed
from fluidc.fitting.display import say
from fluidc.fitting.loop import (
    SECONDS_BETWEEN_CHECKPOINTS,
    Loop,
    claimed,
    deferred_signals,
    on_primary,
)
from fluidc.fitting.state import copy_of_scope, scope_with
from fluidc.io.checkpoints import RANDOM_STEP, Checkpoint
from fluidc.io.disk import Writer
from fluidc.io.snapshots import Snapshot
from fluidc.recipes import reports
from fluidc.recipes.folder import (
    Record,
    check_fit,
    check_replaceable,
    load_variables,
    read_recipe_folder,
    read_record,
    save_checkpoint,
)
from fluidc.recipes.recipe import Corpus, Model

# A run that keeps its best epoch has that in its state's folder, where `predict` looks, and the
# variables to resume from in this subfolder.
_LAST = "last"


def train(corpus_type: type[Corpus[Any]], args: argparse.Namespace) -> int:
    """Run `fluidc train`, and return its exit status."""
    folder = Path(args.output)
    corpus, record = on_primary(lambda: _prepare(corpus_type, args, folder))
    model = corpus.model_type(record.settings, record.vocabulary)
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(deferred_signals())
        on_primary(lambda: stack.enter_context(claimed(folder)))
        run = _Run(folder, record, model, corpus, args.keep_best)
        run.start()
        run.train_until(lambda: bool(signals))
        if record.history:
            on_primary(lambda: reports.write_plot(folder, record))
    if not record.is_finished:
        say(f"Stopped, and saved in '{folder}'. Add --resume to continue.")
        return 128 + (signals[0] if signals else signal.SIGINT)
    if run.best is not None:
        run.best.restore()
        say(f"Kept epoch {reports.best_epoch(record)}, which scored best.")
    say(f"Saved in '{folder}'.")
    if showcase := corpus.showcase(model):
        say(showcase)
    return 0


def _prepare(
    corpus_type: type[Corpus[Any]], args: argparse.Namespace, folder: Path
) -> tuple[Corpus[Any], Record]:
    """Read and check everything before anything is written."""
    defaults = corpus_type.model_type.default_settings
    given = {name: value for name in defaults if (value := vars(args).get(name)) is not None}
    if not args.resume:
        check_replaceable(folder)
        corpus = corpus_type(args, settings := defaults | given)
        epochs = args.epochs or corpus.default_epochs()
        return corpus, Record(args.recipe, settings, corpus.digest, epochs, corpus.vocabulary)
    record = read_record(folder)
    refusal = f"cannot resume '{folder}'"
    if record.recipe != args.recipe:
        raise ValueError(f"{refusal}: it holds the recipe '{record.recipe}', not '{args.recipe}'")
    check_fit(folder, record, corpus_type.model_type)
    for name, value in given.items():
        if value != record.settings[name]:
            raise ValueError(
                f"{refusal}: its --{name} was {record.settings[name]!r}, not {value!r}"
            )
    corpus = corpus_type(args, record.settings)
    if corpus.digest != record.data_digest:
        raise ValueError(
            f"{refusal}: it was trained on other data; give the same files, or leave out --resume"
        )
    record.epochs = args.epochs or record.epochs
    if record.epochs < (begun := len(record.history) + bool(record.losses)):
        raise ValueError(f"{refusal}: it has reached epoch {begun}, past --epochs {record.epochs}")
    return corpus, record


def schedule(progress: float) -> float:
    """The share of the peak learning rate: a short rise, a plateau, and a long fall to zero."""
    return min(progress / 0.02, 1, (1 - progress) / 0.7)


class _Run(Loop):
    def __init__(
        self, folder: Path, record: Record, model: Model, corpus: Corpus[Any], keeps_best: bool
    ) -> None:
        self._folder, self._record, self._model, self._corpus = folder, record, model, corpus
        self._keeps_best = keeps_best
        self.best: Checkpoint | None = None

    def start(self) -> None:
        record = self._record
        say(self._corpus.summary)
        if record.state:
            # The first rank goes ahead, so that a damaged file is reported once.
            on_primary(self._load)
            if not distributed.is_primary():
                self._load()
            # The next save replaces these files.
            distributed.barrier()
            say(
                f"Nothing is left to train after {reports.last_epoch_line(record)}"
                if record.is_finished
                else f"Resuming epoch {len(record.history) + 1} after {len(record.losses)} steps."
            )
        else:
            self._model.initialize()
        self.save()

    def _load(self) -> None:
        def read(files: Snapshot, record: Record) -> tuple[Checkpoint, Checkpoint] | None:
            subfolder = f"{record.state}/{_LAST}"
            if not files.has(f"{subfolder}/variables") and not reports.best_epoch(record):
                return None
            return self._model.read(files, record.state), self._model.read(files, subfolder)

        if best_and_last := read_recipe_folder(self._folder, read):
            best, last = best_and_last
            last.restore()
            self._keeps_best = True
            self.best = best if reports.best_epoch(self._record) else None
            return
        load_variables(self._folder, self._model)
        # Of the epochs before the option was given, only one that has just ended can compete.
        if self._keeps_best and self._record.history and not self._record.losses:
            self._judge_epoch()

    def train_until(self, is_stopped: Callable[[], bool]) -> None:
        record, corpus = self._record, self._corpus
        if record.is_finished:
            return
        self._progress = reports.Progress(record, corpus.steps_per_epoch, corpus.unit)
        with contextlib.closing(self._progress):
            self.run(is_stopped, SECONDS_BETWEEN_CHECKPOINTS)

    def is_finished(self) -> bool:
        return self._record.is_finished

    def steps_taken(self) -> int:
        return len(self._record.losses)

    def plan_epoch(self) -> list[Any]:
        return self._corpus.plan(self._random(0))

    def _random(self, *key: int) -> np.random.Generator:
        """Numbers for one purpose in this epoch, which a resumed run draws alike."""
        return np.random.default_rng(
            [self._record.settings["seed"], len(self._record.history), *key]
        )

    def step(self, data: Any) -> None:
        record, started = self._record, time.perf_counter()
        step = len(record.losses)
        batch = self._corpus.batch(data, self._random(1 + step, distributed.rank()))
        epochs_done = len(record.history) + (step + 0.5) / self._corpus.steps_per_epoch
        rate = self._model.peak_learning_rate * schedule(epochs_done / record.epochs)
        record.losses.append(round(self._model.step(batch.feed, batch.own_tokens, rate), 5))
        record.tokens += batch.tokens
        record.seconds += time.perf_counter() - started
        self._progress.advance()

    def end_epoch(self) -> None:
        record = self._record
        scores = self._corpus.evaluate(self._model)
        record.history.append(reports.epoch_entry(record.losses, scores))
        record.losses = []
        if self._keeps_best:
            self._judge_epoch()

    def _judge_epoch(self) -> None:
        history = self._record.history
        quality = float(self._corpus.quality(history[-1]["scores"]))
        if math.isfinite(quality):
            history[-1]["quality"] = quality
        if reports.best_epoch(self._record) == len(history):
            self.best = copy_of_scope()

    def report_epoch(self) -> None:
        say(reports.last_epoch_line(self._record))

    def save(self) -> None:
        def write() -> None:
            save_checkpoint(self._folder, self._record, self._model_files)
            reports.write_metrics(self._folder, self._record, self._corpus.unit)

        on_primary(write)

    def _model_files(self, state: str) -> dict[str, Writer | None]:
        subfolder = f"{state}/{_LAST}"
        if not self._keeps_best:
            # An earlier run in this folder may have left these.
            stale = [f"{subfolder}/variables", f"{subfolder}/variables{RANDOM_STEP}"]
            return dict.fromkeys(stale) | self._model.files(state)
        last = self._model.files(subfolder)
        with fluid.scope_guard(
            fluid.global_scope() if self.best is None else scope_with(self.best)
        ):
            return last | self._model.files(state)
