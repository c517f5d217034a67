"""`fluidc train`: a recipe's model and corpus, given to a Trainer."""

import argparse
import contextlib
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import fluidc as fluid
from fluidc import distributed
from fluidc.fluid_api.io.checkpoints import RANDOM_STEP
from fluidc.fluid_api.io.folders import Files
from fluidc.fluid_api.io.snapshots import Snapshot
from fluidc.recipes import reports
from fluidc.recipes.folder import (
    METRICS,
    PLOT,
    Description,
    holds_a_recipe,
    served_files,
)
from fluidc.recipes.loading import Stored, read_recipe
from fluidc.recipes.older_folders import remove_older_state
from fluidc.recipes.recipe import WEIGHTS_FOLDER, Array, Corpus, Model
from fluidc.recipes.text import print_json
from fluidc.trainer.display import say
from fluidc.trainer.folder import BEST, Record, Saved, Settings, holds_a_run, new_record, read_run
from fluidc.trainer.guards import on_primary
from fluidc.trainer.resuming import refusal
from fluidc.trainer.steps import Batch, Steps
from fluidc.trainer.task import Task


def train(corpus_type: type[Corpus[Any]], args: argparse.Namespace) -> None:
    folder = Path(args.output)
    with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
        _train(corpus_type, args, folder)
    if args.json and distributed.is_primary():
        print_json(json.loads((folder / METRICS).read_bytes()))


def _train(corpus_type: type[Corpus[Any]], args: argparse.Namespace, folder: Path) -> None:
    corpus, description, resumes = on_primary(lambda: _prepare(corpus_type, args, folder))
    say(corpus.summary)
    model = corpus.model_type(description.settings, description.vocabulary)
    trainer = _RecipeTrainer(model, corpus, description, args.overwrite)
    task = trainer.task
    try:
        trainer.fit(
            task.batches,
            description.epochs,
            score=lambda: corpus.evaluate(model),
            monitor=task.settings.monitor,
            maximize=task.settings.maximize,
            folder=folder,
            resume=resumes,
        )
    finally:
        if (record := task.saved_record) is not None and record.history:
            reports.write_plot(folder, record, corpus.loss_unit)
    say(f"Saved in '{folder}'.")
    if showcase := corpus.showcase(model):
        say(showcase)


def _prepare(
    corpus_type: type[Corpus[Any]], args: argparse.Namespace, folder: Path
) -> tuple[Corpus[Any], Description, bool]:
    """Read and check everything before anything is written. The flag says whether to resume."""
    defaults = vars(corpus_type.model_type.settings_type())
    given = {name: value for name in defaults if (value := vars(args).get(name)) is not None}
    if args.resume:
        return *_resumed(corpus_type, args, folder, given), True
    is_taken = holds_a_recipe(folder) and not args.overwrite
    corpus = corpus_type(args, settings := defaults | given)
    description = Description(
        recipe=args.recipe,
        settings=settings,
        data_digest=corpus.digest,
        epochs=args.epochs or corpus.default_epochs(),
        keeps_best=corpus.keeps_best if args.keep_best is None else args.keep_best,
        seconds=0.0,
        files={},
        vocabulary=corpus.vocabulary,
    )
    if not is_taken:
        return corpus, description, False
    # The same command again would give the same model, so it takes up what is there.
    earlier = read_recipe(folder, lambda _, stored: stored.description)
    if _command(earlier, corpus) != _command(description, corpus):
        raise FileExistsError(
            f"'{folder}' already holds a model, from other data or options. Choose another "
            "--output, or add --resume to train it further, or --overwrite to replace it"
        )
    return corpus, earlier, True


def _command(description: Description, corpus: Corpus[Any]) -> Description:
    """What the data and the options decide."""
    settings = description.settings | dict.fromkeys(corpus.model_type.reading_options)
    return replace(description, settings=settings, seconds=0.0, files={}, vocabulary={})


def _resumed(
    corpus_type: type[Corpus[Any]], args: argparse.Namespace, folder: Path, given: dict[str, Any]
) -> tuple[Corpus[Any], Description]:
    description, model, older = read_recipe(folder, lambda _, stored: stored)
    if description.recipe != args.recipe:
        raise refusal(folder, f"it holds the recipe '{description.recipe}', not '{args.recipe}'")
    if older is not None:
        description.keeps_best = args.keep_best is not False
    if args.keep_best is not None:
        given = given | {"keep_best": args.keep_best}
    earlier = description.settings | {"keep_best": description.keeps_best}
    for name, value in given.items():
        if name in model.reading_options:
            description.settings[name] = value
        elif value != earlier[name]:
            option = name.replace("_", "-")
            raise refusal(folder, f"its --{option} was {earlier[name]!r}, not {value!r}")
    corpus = corpus_type(args, description.settings)
    if corpus.digest != description.data_digest:
        raise refusal(
            folder,
            "it was trained on other data; give the same files, or leave out --resume "
            "and choose another --output",
        )
    description.epochs = args.epochs or description.epochs
    return corpus, description


def schedule(progress: float) -> float:
    """The share of the peak learning rate: a short rise, a plateau, and a long fall to zero."""
    return min(progress / 0.02, 1, (1 - progress) / 0.7)


class _RecipeTrainer(fluid.Trainer):
    def __init__(
        self, model: Model, corpus: Corpus[Any], description: Description, overwrites: bool
    ) -> None:
        self._task_arguments = model, corpus, description, overwrites
        with fluid.program_guard(model.program, model.startup), fluid.unique_name.guard():
            tokens = fluid.data("token_count", [1])
            adam = fluid.optimizer.Adam(
                fluid.data("learning_rate", [1]),
                beta2=0.99,
                grad_clip=fluid.clip.GradientClipByGlobalNorm(1.0),
                lazy_mode=True,
            )
            super().__init__(model.total_cost() / tokens, adam, [], weight=tokens)
        model.set_pretrained_weights()

    def _task_for(self, steps: Steps) -> Task:
        self.task = _RecipeTask(steps, *self._task_arguments)
        return self.task


class _RecipeTask(Task):
    """A batch has a row for each sample: its number in the corpus, the epoch and the step.

    So what a step draws, and its learning rate, depend on the seed and on the batch alone.
    """

    # A small held-out set scores many epochs alike, and the later ones have learnt more.
    prefers_later_epochs = True
    how_to_resume = "Add --resume to continue."

    def __init__(
        self,
        steps: Steps,
        model: Model,
        corpus: Corpus[Any],
        description: Description,
        overwrites: bool,
    ) -> None:
        super().__init__(steps)
        self._model, self._corpus, self._description = model, corpus, description
        self._overwrites = overwrites
        # Files of the model that is being replaced.
        self._stale: list[str] = []
        self.saved_record: Record | None = None
        self.settings = Settings(accumulate=1, monitor=None, maximize=False)
        if description.keeps_best:
            self.settings = Settings(1, corpus.monitor, corpus.is_higher_better)

    def _random(self, *key: int) -> np.random.Generator:
        return np.random.default_rng([self._description.settings["seed"], *key])

    def before_pass(self, epoch: int) -> None:
        self._epoch = epoch

    def batches(self) -> list[Array]:
        plan = self._corpus.plan(self._random(self._epoch, 0))
        return [
            np.column_stack([samples, np.full((len(samples), 2), (self._epoch, step))])
            for step, samples in enumerate(plan)
        ]

    def own_feed(self, batch: Batch) -> dict[str, Any]:
        rows = np.asarray(batch)
        samples, (epoch, step) = rows[:, 0], rows[0, 1:].tolist()
        feed, tokens = self._corpus.batch(
            samples, self._random(epoch, 1 + step, distributed.rank())
        )
        epochs_done = epoch + (step + 0.5) / self._corpus.steps_per_epoch
        rate = self._model.settings["lr"] * schedule(epochs_done / self._description.epochs)
        scalars = {"token_count": tokens, "learning_rate": rate}
        return feed | {name: np.array([value], np.float32) for name, value in scalars.items()}

    def saved_run(self, folder: Path, resume: bool) -> Saved | None:
        if resume:
            saved = read_recipe(folder, self._read_run)
            if (begun := saved.record.epochs_begun) > (epochs := self._description.epochs):
                raise refusal(folder, f"it has reached epoch {begun}, past --epochs {epochs}")
            return saved
        if not self._overwrites:
            return super().saved_run(folder, resume)
        weights = (path for path in (folder / WEIGHTS_FOLDER).glob("*") if path.is_file())
        self._stale = [BEST, BEST + RANDOM_STEP, PLOT]
        self._stale += [f"{WEIGHTS_FOLDER}/{path.name}" for path in weights]
        return None

    def _read_run(self, files: Snapshot, stored: Stored) -> Saved:
        program, folder = self.steps.program, files.folder
        if stored.older is None:
            return read_run(folder, program)
        if holds_a_run(folder):
            raise refusal(folder, "a Trainer has saved another run in it")
        new = new_record(program, program.random_seed, self.settings, 0.0, 0)
        return stored.older.saved_run(files, self._model, self._corpus, new)

    def more_files(self, record: Record) -> Files:
        seconds = self._description.seconds + self.steps.seconds
        description = replace(self._description, seconds=seconds)
        metrics = reports.metrics(description, record, self._corpus)
        files: dict[str, Any] = dict.fromkeys(self._stale)
        files |= self._corpus.more_files()
        files |= served_files(description, self._model)
        files[METRICS] = lambda file: file.write(metrics)
        return files

    def after_saving(self, folder: Path, record: Record) -> None:
        self._stale, self.saved_record = [], record
        remove_older_state(folder)
