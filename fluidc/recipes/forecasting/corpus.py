"""`fluidc train forecaster`: a table, as the corpus of a recipe."""

import argparse
import hashlib
import math
import shlex
from dataclasses import asdict
from pathlib import Path

import numpy as np

from fluidc.fluid_api.io.folders import Files
from fluidc.recipes.forecasting import sample
from fluidc.recipes.forecasting.design import design_for
from fluidc.recipes.forecasting.lessons import Lessons
from fluidc.recipes.forecasting.model import Forecaster
from fluidc.recipes.forecasting.panel import Panel
from fluidc.recipes.forecasting.results import BOUNDS
from fluidc.recipes.forecasting.steps import Step
from fluidc.recipes.recipe import Array, Batch, Corpus, Settings, digest_of

# What all epochs together may cost by default, in steps of a GRU.
_WORK = 16_000_000
# More forecasts of each reading than this are learnt by heart.
_LESSONS_PER_READING = 30
_FEWEST_WINDOWS = 3000
_COLUMN_OPTIONS = ("time", "target", "series", "past", "known")


class Readings(Corpus[Forecaster]):
    model_type = Forecaster
    unit, loss_unit = "forecasts", "pinball loss"
    usual_epochs = 10
    monitor, is_higher_better = "valid_loss", False
    # One held-out period is too short a test to choose an epoch by.
    keeps_best = False

    def __init__(self, args: argparse.Namespace, settings: Settings) -> None:
        from fluidc.recipes.forecasting.tables.table import Options, Table

        self._is_sample = args.table is None
        if self._is_sample:
            if any(vars(args)[name] for name in _COLUMN_OPTIONS):
                raise ValueError("options name columns, but no TABLE is given before them")
            settings |= sample.COLUMNS
        _check_columns(settings)
        data = sample.sales() if self._is_sample else args.table
        table = Table(data, settings, Options(args.encoding, args.date_format, args.decimal))
        settings["horizon"] = table.panel.horizon
        self._output = Path(args.output)
        self.learn_from(table.panel, table.step, settings, table.source)
        if self._is_sample:
            table.source = "made-up sales"
        self.summary = f"{table.summary}\n{self.summary}"

    def learn_from(self, panel: Panel, step: Step, settings: Settings, source: str) -> None:
        horizon = panel.horizon
        if settings["design"] is None:
            settings["design"] = design_for(panel, step, horizon, settings["season"])
        design = settings["design"]
        self._lessons = lessons = Lessons(panel, design)
        if not len(lessons.origins):
            raise ValueError(
                f"{source}: training needs a series of at least 5 readings, without long gaps "
                "between them"
            )
        content = hashlib.sha256(panel.values.data).hexdigest()
        self.digest = digest_of([content, panel.first_ticks.tolist(), asdict(step)])
        self.vocabulary = {}
        seasons = " and ".join(map(str, design.seasons)) or "none"
        self.summary = (
            f"horizon {horizon}, season {seasons}, context {design.context}; "
            f"{lessons.readings_trained:,} readings to train on, "
            f"{lessons.readings_held_out:,} held out"
        )

        # The baseline's share of the work is small for each step of the context.
        work = design.steps_read + horizon + design.context / 6
        useful = max(_LESSONS_PER_READING * lessons.readings_trained / horizon, _FEWEST_WINDOWS)
        self._windows = math.ceil(min(_WORK / work, useful) / self.usual_epochs)
        batch_size = settings["batch_size"] or min(max(self._windows // 50, 16), 64)
        self.steps_per_epoch = math.ceil(self._windows / batch_size)
        self.tokens_per_epoch = self._windows * horizon

    def default_epochs(self) -> int:
        return self.usual_epochs

    def plan(self, random: np.random.Generator) -> list[Array]:
        return np.array_split(self._lessons.draw(self._windows, random), self.steps_per_epoch)

    def batch(self, samples: Array, random: np.random.Generator) -> Batch:
        return self._lessons.batch(samples, random)

    def evaluate(self, model: Forecaster) -> dict[str, float]:
        return self._lessons.calibrate(model)

    def more_files(self) -> Files:
        if not self._is_sample:
            return {}
        text = sample.sales().to_csv(index=False, lineterminator="\n")
        return {sample.FILE_NAME: lambda file: file.write(text.encode())}

    def showcase(self, model: Forecaster) -> str:
        if not self._is_sample:
            return ""
        paths = (str(self._output), str(self._output / sample.FILE_NAME))
        return f"Try: {shlex.join(['fluidc', 'predict', *paths])}"


def _check_columns(settings: Settings) -> None:
    time, target = settings["time"], settings["target"]
    if not time.strip() or not target.strip():
        raise ValueError(
            "name the column of dates with --time, and the one to forecast with --target"
        )
    given = [time, target, *settings["series"], *settings["past"], *settings["known"]]
    names = [name.strip().casefold() for name in [*given, *(target + end for end in BOUNDS)]]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"the column {repeated[0]!r} can have only one role, but is given two")
