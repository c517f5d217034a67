"""Reading the recipe folders of versions 1 and 2, whose `recipe.json` also held the run.

Their variables are in the subfolder that `state` names. If the run kept its best epoch, that is the
one there, and the variables to resume from are in a further subfolder, `last`.
"""

import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import fluidc as fluid
from fluidc.fluid_api.io.checkpoints import Checkpoint, read_training_files
from fluidc.fluid_api.io.snapshots import Snapshot, blaming
from fluidc.recipes.folder import DESCRIPTION, Description
from fluidc.recipes.recipe import Corpus, Model, Settings, Vocabulary
from fluidc.trainer.folder import Record, Saved
from fluidc.trainer.stored import validated

_STATE = re.compile(r"training-state-[0-9]+")
# What the tagger gained in version 2, as it was before.
_FIRST_SETTINGS = {"word_column": "", "missing": "", "vectors": "", "design": 1}
_LATER_PARTS = ("usual_tags", "characters", "column", "illegal", "vector_words", "vector_width")


@dataclass
class _Epoch:
    scores: dict[str, float]
    curve: list[float]
    # Only a run that kept its best epoch has it. The highest is the best.
    quality: float | None = None


@dataclass
class OlderFolder:
    version: int
    recipe: str
    settings: Settings
    data_digest: str
    epochs: int
    vocabulary: Vocabulary
    history: list[_Epoch]
    # The loss of each step since the last finished epoch.
    losses: list[float]
    seconds: float
    state: str

    def __post_init__(self) -> None:
        if not _STATE.fullmatch(self.state):
            raise ValueError(f"'state' is {self.state[:60]!r}")

    def description(self) -> Description:
        settings, vocabulary = self.settings, self.vocabulary
        if self.recipe == "tagger" and self.version == 1:
            settings = settings | _FIRST_SETTINGS
            vocabulary = vocabulary | {part: [] for part in _LATER_PARTS}
        return Description(
            recipe=self.recipe,
            settings=settings,
            data_digest=self.data_digest,
            epochs=self.epochs,
            keeps_best=True,
            seconds=self.seconds,
            files={},
            vocabulary=vocabulary,
        )

    def kept_variables(self, files: Snapshot, model: Model) -> Checkpoint:
        """Those that the folder predicts with."""
        return _variables(files, model, self.state)

    def saved_run(self, files: Snapshot, model: Model, corpus: Corpus[Any], new: Record) -> Saved:
        """`new` is the record of a run that has not begun."""
        qualities = {n: e.quality for n, e in enumerate(self.history, 1) if e.quality is not None}
        best_epoch = max(qualities, key=qualities.__getitem__, default=0)
        has_last = bool(best_epoch) or files.has(f"{self.state}/last/variables")
        if not has_last and not self.losses:
            # Of the epochs so far, only the one that has just ended can compete.
            best_epoch = len(self.history)
        if new.settings.monitor is None:
            best_epoch = 0
        # The sizes of the steps are the same in every plan.
        taken = corpus.plan(np.random.default_rng(0))[: len(self.losses)]
        with blaming(f"'{files.folder / DESCRIPTION}'"):
            record = replace(
                new,
                history=[epoch.scores for epoch in self.history],
                curves=[epoch.curve for epoch in self.history],
                losses=self.losses,
                loss_weights=[corpus.tokens_per_epoch / corpus.steps_per_epoch] * len(taken),
                samples=sum(map(len, taken)),
                best_epoch=best_epoch,
            )
        last = _variables(files, model, f"{self.state}/last" if has_last else self.state)
        return Saved(record, last, self.kept_variables(files, model) if best_epoch else None)


def older_folder(entries: dict[str, Any]) -> OlderFolder | None:
    return validated(OlderFolder, entries) if entries["version"] < 3 else None


def remove_older_state(folder: Path) -> None:
    """Call it once the folder has been saved in the present version."""
    for path in folder.iterdir():
        if _STATE.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)


def _variables(files: Snapshot, model: Model, subfolder: str) -> Checkpoint:
    """The file names no tensors. It has the parameters, and Adam's state for the trained ones."""
    program = fluid.Program()
    for parameter in model.program.all_parameters():
        shapes = {"": parameter.shape}
        if parameter.trainable:
            shapes |= dict.fromkeys(["_moment1_0", "_moment2_0"], parameter.shape)
            shapes |= dict.fromkeys(["_beta1_pow_acc_0", "_beta2_pow_acc_0"], (1,))
        for suffix, shape in shapes.items():
            program.global_block().create_var(
                parameter.name + suffix, shape=shape, persistable=True
            )
    found = read_training_files(files, program, f"{subfolder}/variables")
    return Checkpoint(found.tensors, found.step or 0, None)
