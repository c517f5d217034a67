"""The folder that a recipe writes.

`recipe.json` names the subfolder that holds its variables. A save fills a new subfolder, and then
replaces `recipe.json` by a rename, so the checkpoint changes as one whole.
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_origin

from fluidc.recipes.recipe import WEIGHTS_FOLDER, Model, Settings, Vocabulary

FORMAT, VERSION = "fluidc recipe", 1
RECORD, METRICS, PLOT = "recipe.json", "metrics.json", "loss.png"

_STATE = re.compile(r"training-state-([0-9]+)")


@dataclass
class Record:
    """All of a checkpoint but its variables."""

    recipe: str
    settings: Settings
    data_digest: str
    epochs: int
    vocabulary: Vocabulary
    # An entry for each finished epoch, and the loss of each step since.
    history: list[dict[str, Any]] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    tokens: int = 0
    seconds: float = 0.0
    state: str = ""

    @property
    def is_finished(self) -> bool:
        return len(self.history) >= self.epochs


def read_record(folder: Path) -> Record:
    path = folder / RECORD
    if not path.is_file():
        problem = f"it has no {RECORD}" if folder.is_dir() else "there is no such folder"
        raise ValueError(f"'{folder}' is not what `fluidc train` writes: {problem}")
    try:
        entries = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"'{path}' is damaged: {error}") from None
    if not isinstance(entries, dict) or entries.get("format") != FORMAT:
        raise ValueError(f"'{path}' is not a file that `fluidc train` wrote")
    if (version := entries.get("version")) != VERSION:
        raise ValueError(
            f"'{path}' has format version {version}, but this fluidc reads only up to {VERSION}; "
            "upgrade fluidc"
        )
    for entry in fields(Record):
        kind: Any = get_origin(entry.type) or entry.type
        if not isinstance(entries.get(entry.name), kind):
            raise ValueError(f"'{path}' is damaged: '{entry.name}' is not a {kind.__name__}")
    if not _STATE.fullmatch(entries["state"]):
        raise ValueError(f"'{path}' is damaged: 'state' is {entries['state']!r}")
    return Record(**{entry.name: entries[entry.name] for entry in fields(Record)})


def check_fit(folder: Path, record: Record, model_type: type[Model]) -> None:
    """Refuse a record from which this model cannot be built."""

    def types(values: dict[str, Any]) -> dict[str, type]:
        return {name: type(value) for name, value in values.items()}

    if (
        types(record.settings) != types(model_type.default_settings)
        or types(record.vocabulary) != dict.fromkeys(model_type.vocabulary_parts, list)
        or any(set(map(type, part)) != {str} for part in record.vocabulary.values())
    ):
        raise ValueError(f"'{folder / RECORD}' is damaged: its settings or vocabulary do not fit")


def check_replaceable(folder: Path) -> None:
    """Refuse a folder that holds anything but a recipe's files."""
    if (folder / RECORD).exists():
        read_record(folder)
    elif folder.exists():
        # Hidden files are left alone, and a state is what a first save left when it was killed.
        names = (path.name for path in folder.iterdir())
        if others := sorted(n for n in names if not n.startswith(".") and not _STATE.fullmatch(n)):
            raise ValueError(
                f"'{folder}' holds files that `fluidc train` did not write, such as "
                f"'{others[0]}'; choose another --output"
            )


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Create the folder, and keep other training runs out of it."""
    folder.mkdir(parents=True, exist_ok=True)
    # The folder itself is not locked, since `fluid.io` locks it to save and to load.
    with (folder / ".lock").open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is training in '{folder}'") from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield


def save_checkpoint(folder: Path, record: Record, model: Model) -> None:
    """Replace the checkpoint, and then the inference model, which is derived from it."""
    earlier = [match for path in folder.iterdir() if (match := _STATE.fullmatch(path.name))]
    is_first = not record.state
    record.state = f"training-state-{max((int(match[1]) for match in earlier), default=0) + 1}"
    model.save(folder / record.state)
    write_json(folder / RECORD, {"format": FORMAT, "version": VERSION, **vars(record)})
    for match in earlier:
        shutil.rmtree(folder / match[0])
    if is_first:
        for name in ("__model__", METRICS, PLOT):
            (folder / name).unlink(missing_ok=True)
        shutil.rmtree(folder / WEIGHTS_FOLDER, ignore_errors=True)
    model.save_for_inference(folder)


def write_json(path: Path, entries: dict[str, Any]) -> None:
    write_whole(path, (json.dumps(entries, indent=1, ensure_ascii=False) + "\n").encode())


def write_whole(path: Path, data: bytes) -> None:
    """Replace a file all at once, and durably."""
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    descriptor = os.open(path.parent, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
        os.fsync(descriptor)
    os.close(descriptor)
