"""The folder that `Trainer.fit` writes. All its files change in one save."""

import csv
import io
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from fluidc.fluid_api.distributed.fingerprints import Fingerprint
from fluidc.fluid_api.execution.scope import private_scope_guard
from fluidc.fluid_api.io.checkpoints import (
    RANDOM_STEP,
    Checkpoint,
    read_training_files,
    training_files,
)
from fluidc.fluid_api.io.folders import Files, write_files
from fluidc.fluid_api.io.snapshots import Snapshot, read_folder
from fluidc.fluid_api.io.variables import get_program_persistable_vars
from fluidc.fluid_api.programs.program import Program
from fluidc.trainer.state import scope_with
from fluidc.trainer.stored import checksums_of, json_writer, parse_json, validated, verify_files

FORMAT, VERSION = "fluidc training", 2
RECORD, LAST, BEST, LOG = "training.json", "last", "best", "metrics.csv"
_LARGEST_COUNT = 2**63 - 1


@dataclass
class Settings:
    """The arguments that a resumed run must repeat."""

    accumulate: int
    monitor: str | None
    maximize: bool


@dataclass(kw_only=True)
class Record:
    """All of a checkpoint but its variables."""

    seed: int
    settings: Settings
    # A combined file does not name its tensors.
    variables: list[str]
    # The rate that the optimizer was given, or 0 for a schedule.
    learning_rate: float
    # How many epochs the Trainer had behind it when this run began.
    earlier_epochs: int
    # The scores of each finished epoch, and the course of its loss in a few points.
    history: list[dict[str, float]]
    curves: list[list[float]]
    # Of each step since: the loss, and its weight in `train_loss`.
    losses: list[float]
    loss_weights: list[float]
    # How many samples those steps had.
    samples: int
    steps_in_last_epoch: int
    # From 1; 0 while there is none.
    best_epoch: int
    # The samples of the first epoch, as far as it has come; those of the first step of the latest
    # epoch; and those to validate on. None where they are not known.
    training_data: Fingerprint | None = None
    first_step: Fingerprint | None = None
    validation_data: Fingerprint | None = None
    # All that version 1 knew of the data: the CRC-32 of the feeds of that first step.
    checksum: int | None = None
    # The SHA-256 of each file of variables.
    files: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        counts = (self.earlier_epochs, self.samples, self.steps_in_last_epoch, abs(self.seed) // 2)
        if not all(0 <= count <= _LARGEST_COUNT for count in counts):
            raise ValueError("a count or the seed is out of range")
        if not 0 <= self.best_epoch <= len(self.history) or len(self.curves) != len(self.history):
            raise ValueError("'history' does not fit 'best_epoch' or 'curves'")
        needed = {"train_loss", self.settings.monitor or "train_loss"}
        if not all(needed <= scores.keys() for scores in self.history):
            raise ValueError(f"an epoch in 'history' lacks one of {sorted(needed)}")
        if len(self.losses) != len(self.loss_weights) or bool(self.losses) != bool(self.samples):
            raise ValueError("'losses' does not fit 'samples' or 'loss_weights'")

    @property
    def epochs_begun(self) -> int:
        return len(self.history) + bool(self.losses)


def new_record(
    program: Program, seed: int, settings: Settings, learning_rate: float, earlier_epochs: int
) -> Record:
    return Record(
        seed=seed,
        settings=settings,
        variables=variable_names(program),
        learning_rate=learning_rate,
        earlier_epochs=earlier_epochs,
        history=[],
        curves=[],
        losses=[],
        loss_weights=[],
        samples=0,
        steps_in_last_epoch=0,
        best_epoch=0,
    )


class Saved(NamedTuple):
    record: Record
    last: Checkpoint
    best: Checkpoint | None


def variable_names(program: Program) -> list[str]:
    return sorted({variable.name for variable in get_program_persistable_vars(program)})


def holds_a_run(folder: Path) -> bool:
    """Whether a run was saved here. Files of the same names that are not a run's are refused."""

    def look(files: Snapshot) -> bool:
        if files.has(RECORD):
            return True
        for name in (LAST, BEST, LOG):
            if files.has(name) or os.path.isdir(folder / name):
                raise ValueError(f"'{folder / name}' is not a Trainer's; choose another folder")
        return False

    return read_folder(folder, look)


def read_record(files: Snapshot) -> Record:
    if not files.has(RECORD):
        raise FileNotFoundError(f"'{files.folder}' holds no run of a Trainer: it has no {RECORD}")
    with files.open(RECORD) as file:
        entries = parse_json(file.read(), FORMAT, VERSION, checksummed_from=2)
        if entries["version"] == 1:
            older = validated(_ListsOfVersion1, entries)
            entries["curves"] = [[scores.get("train_loss")] for scores in older.history]
            entries["loss_weights"] = [
                older.samples / max(len(older.losses), 1) for _ in older.losses
            ]
        return validated(Record, entries)


@dataclass
class _ListsOfVersion1:
    """What the entries that version 2 added are made from."""

    history: list[dict[str, float]]
    losses: list[float]
    samples: float


def read_run(folder: Path, program: Program) -> Saved:
    def read(files: Snapshot) -> Saved:
        record = _record_for(files, program)
        last = _variables(files, record, program, LAST)
        best = _variables(files, record, program, BEST) if record.best_epoch else None
        return Saved(record, last, best)

    return read_folder(folder, read)


def read_checkpoint(folder: Path, program: Program, name: str) -> Checkpoint:
    """LAST or BEST, which loads even if the other is damaged."""

    def read(files: Snapshot) -> Checkpoint:
        record = _record_for(files, program)
        if name == BEST and not record.best_epoch:
            raise ValueError(f"'{folder}' has no best epoch, since none was scored; load 'last'")
        return _variables(files, record, program, name)

    return read_folder(folder, read)


def _record_for(files: Snapshot, program: Program) -> Record:
    record = read_record(files)
    if unshared := sorted(set(record.variables) ^ set(variable_names(program))):
        raise ValueError(
            f"'{files.folder / RECORD}' is that of another model or optimizer: only one of the "
            f"two has '{unshared[0]}'"
        )
    return record


def _variables(files: Snapshot, record: Record, program: Program, name: str) -> Checkpoint:
    verify_files(files, [name, name + RANDOM_STEP], record.files)
    found = read_training_files(files, program, name)
    return Checkpoint(found.tensors, found.step or 0, None)


def write_run(
    folder: Path, program: Program, record: Record, new_best: Checkpoint | None, more: Files
) -> None:
    """Save the global scope's variables as the last ones, with the files in `more`."""
    files = training_files(program, LAST)
    if new_best is not None:
        with private_scope_guard(scope_with(new_best)):
            files |= training_files(program, BEST)
    unchanged = {name: digest for name, digest in record.files.items() if name not in files}
    record.files = dict(sorted((unchanged | checksums_of(files)).items()))
    log = _as_csv(record.history).encode()
    files[LOG] = lambda file: file.write(log)
    history = [storable_scores(scores) for scores in record.history]
    files[RECORD] = json_writer(FORMAT, VERSION, asdict(record) | {"history": history})
    write_files(folder, {**more, **files})


def storable_scores(scores: dict[str, float]) -> dict[str, float | str]:
    """JSON has no numbers that are not finite."""
    return {name: value if math.isfinite(value) else str(value) for name, value in scores.items()}


def _as_csv(history: list[dict[str, float]]) -> str:
    columns = dict.fromkeys(["epoch", *(name for row in history for name in row)])
    table = csv.DictWriter(text := io.StringIO(), list(columns))
    table.writeheader()
    table.writerows({"epoch": epoch, **row} for epoch, row in enumerate(history, 1))
    return text.getvalue()
