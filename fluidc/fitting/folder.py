"""The folder that `Trainer.fit` writes. All its files change in one save."""

import csv
import io
import math
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, get_origin

from fluidc.fitting.state import scope_with
from fluidc.fitting.stored import json_writer, parse_json
from fluidc.graph.program import Program
from fluidc.io.checkpoints import Checkpoint, read_training_files, training_files
from fluidc.io.folders import write_files
from fluidc.io.snapshots import Snapshot, read_folder
from fluidc.io.variables import get_program_persistable_vars
from fluidc.runtime.scope import scope_guard

FORMAT, VERSION = "fluidc training", 1
RECORD, LAST, BEST, LOG = "training.json", "last", "best", "metrics.csv"


@dataclass
class Record:
    """All of a checkpoint but its variables."""

    seed: int
    # The arguments that a resumed run must repeat.
    settings: dict[str, Any]
    # A combined file does not name its tensors.
    variables: list[str]
    # The rate that the optimizer was given, or 0 for a schedule.
    learning_rate: float
    # How many epochs the Trainer had behind it when this run began.
    earlier_epochs: int
    # The scores of each finished epoch, and the loss of each step since.
    history: list[dict[str, float]] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    # How many samples those steps had.
    samples: int = 0
    # Of the batches of the first step of the latest epoch that has begun.
    checksum: int = 0
    steps_in_last_epoch: int = 0
    # From 1; 0 while there is none.
    best_epoch: int = 0

    @property
    def epochs_begun(self) -> int:
        return len(self.history) + bool(self.losses)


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


def read_run(folder: Path, program: Program) -> Saved:
    def read(files: Snapshot) -> Saved:
        if not files.has(RECORD):
            raise FileNotFoundError(f"'{folder}' holds no run of a Trainer: it has no {RECORD}")
        with files.open(RECORD) as file:
            record = _parse_record(file.read())
        if unshared := sorted(set(record.variables) ^ set(variable_names(program))):
            raise ValueError(
                f"'{folder}' holds another model or optimizer: only one of the two has "
                f"'{unshared[0]}'"
            )

        def variables(name: str) -> Checkpoint:
            found = read_training_files(files, program, name)
            return Checkpoint(found.tensors, found.step or 0, None)

        return Saved(record, variables(LAST), variables(BEST) if record.best_epoch else None)

    return read_folder(folder, read)


def _parse_record(data: bytes) -> Record:
    entries = parse_json(data, FORMAT, VERSION)
    for entry in fields(Record):
        kind: Any = get_origin(entry.type) or entry.type
        if not isinstance(entries.get(entry.name), kind):
            raise ValueError(f"it is damaged: '{entry.name}' is not a {kind.__name__}")
    record = Record(**{entry.name: entries[entry.name] for entry in fields(Record)})
    try:
        record.history = [{name: float(row[name]) for name in row} for row in record.history]
        record.losses = list(map(float, record.losses))
    except (TypeError, ValueError, IndexError):
        raise ValueError("it is damaged: a score or a loss is not a number") from None
    if not 0 <= record.best_epoch <= len(record.history):
        raise ValueError("it is damaged: 'history' and 'best_epoch' do not fit")
    return record


def write_run(folder: Path, program: Program, record: Record, new_best: Checkpoint | None) -> None:
    files = training_files(program, LAST)
    if new_best is not None:
        with scope_guard(scope_with(new_best)):
            files |= training_files(program, BEST)
    log = _as_csv(record.history).encode()
    files[LOG] = lambda file: file.write(log)
    # JSON has no numbers that are not finite.
    history = [
        {name: score if math.isfinite(score) else str(score) for name, score in row.items()}
        for row in record.history
    ]
    files[RECORD] = json_writer(FORMAT, VERSION, vars(record) | {"history": history})
    write_files(folder, files)


def _as_csv(history: list[dict[str, float]]) -> str:
    columns = dict.fromkeys(["epoch", *(name for row in history for name in row)])
    table = csv.DictWriter(text := io.StringIO(), list(columns))
    table.writeheader()
    table.writerows({"epoch": epoch, **row} for epoch, row in enumerate(history, 1))
    return text.getvalue()
