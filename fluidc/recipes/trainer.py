"""The training loop of every recipe, on one rank or several."""

import argparse
import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fluidc import distributed
from fluidc.recipes import reports
from fluidc.recipes.folder import (
    Record,
    check_fit,
    check_replaceable,
    claimed,
    load_variables,
    read_record,
    save_checkpoint,
)
from fluidc.recipes.recipe import Corpus, Model

SECONDS_BETWEEN_CHECKPOINTS = 60

Result = TypeVar("Result")


def train(corpus_type: type[Corpus[Any]], args: argparse.Namespace) -> int:
    """Run `fluidc train`, and return its exit status."""
    folder = Path(args.output)
    corpus, record = on_primary(lambda: _prepare(corpus_type, args, folder))
    model = corpus.model_type(record.settings, record.vocabulary)
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(_deferred_signals())
        on_primary(lambda: stack.enter_context(claimed(folder)))
        run = _Run(folder, record, model, corpus)
        run.start()
        run.train_until(lambda: bool(signals))
        if record.history:
            on_primary(lambda: reports.write_plot(folder, record))
    if not record.is_finished:
        reports.say(f"Stopped, and saved in '{folder}'. Add --resume to continue.")
        return 128 + (signals[0] if signals else signal.SIGINT)
    reports.say(f"Saved in '{folder}'.")
    if showcase := corpus.showcase(model):
        reports.say(showcase)
    return 0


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


def _prepare(
    corpus_type: type[Corpus[Any]], args: argparse.Namespace, folder: Path
) -> tuple[Corpus[Any], Record]:
    """Read and check everything before anything is written."""
    defaults = corpus_type.model_type.default_settings
    given = {name: value for name in defaults if (value := getattr(args, name)) is not None}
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


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and requests to terminate, so that the step under way can finish."""
    received: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def schedule(progress: float) -> float:
    """The share of the peak learning rate: a short rise, a plateau, and a long fall to zero."""
    return min(progress / 0.02, 1, (1 - progress) / 0.7)


class _Run:
    def __init__(self, folder: Path, record: Record, model: Model, corpus: Corpus[Any]) -> None:
        self._folder, self._record, self._model, self._corpus = folder, record, model, corpus
        self._saved_at = time.monotonic()

    def start(self) -> None:
        record = self._record
        reports.say(self._corpus.summary)
        if record.state:
            # The first rank goes ahead, so that a damaged file is reported once.
            on_primary(lambda: load_variables(self._folder, self._model))
            if not distributed.is_primary():
                load_variables(self._folder, self._model)
            # The next save replaces these files.
            distributed.barrier()
            reports.say(
                f"Nothing is left to train after {reports.last_epoch_line(record)}"
                if record.is_finished
                else f"Resuming epoch {len(record.history) + 1} after {len(record.losses)} steps."
            )
        else:
            self._model.initialize()
        self._save()

    def train_until(self, is_stopped: Callable[[], bool]) -> None:
        record, corpus = self._record, self._corpus
        if record.is_finished:
            return
        progress = reports.Progress(record, corpus.steps_per_epoch, corpus.unit)
        with contextlib.closing(progress):
            while not record.is_finished:
                plan = corpus.plan(self._random(0))
                for samples in plan[len(record.losses) :]:
                    is_due = time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS
                    if distributed.any_rank(is_due or is_stopped()):
                        must_stop = distributed.any_rank(is_stopped())
                        self._save()
                        if must_stop:
                            return
                    self._step(samples)
                    progress.advance()
                scores = corpus.evaluate(self._model)
                record.history.append(reports.epoch_entry(record.losses, scores))
                record.losses = []
                self._save()
                reports.say(reports.last_epoch_line(record))

    def _random(self, *key: int) -> np.random.Generator:
        """Numbers for one purpose in this epoch, which a resumed run draws alike."""
        return np.random.default_rng(
            [self._record.settings["seed"], len(self._record.history), *key]
        )

    def _step(self, samples: Any) -> None:
        record, started = self._record, time.perf_counter()
        step = len(record.losses)
        batch = self._corpus.batch(samples, self._random(1 + step, distributed.rank()))
        epochs_done = len(record.history) + (step + 0.5) / self._corpus.steps_per_epoch
        rate = self._model.peak_learning_rate * schedule(epochs_done / record.epochs)
        record.losses.append(round(self._model.step(batch.feed, batch.own_tokens, rate), 5))
        record.tokens += batch.tokens
        record.seconds += time.perf_counter() - started

    def _save(self) -> None:
        def write() -> None:
            save_checkpoint(self._folder, self._record, self._model)
            reports.write_metrics(self._folder, self._record, self._corpus.unit)

        on_primary(write)
        self._saved_at = time.monotonic()
