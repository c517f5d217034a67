"""The folder that a recipe writes.

`recipe.json` names the subfolder that holds its variables. Those and the inference model change
in one save of `fluidc.io.folders`, so they always belong together.
"""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar, get_origin

from fluidc.io.disk import Writer
from fluidc.io.folders import write_files
from fluidc.io.snapshots import Snapshot, read_folder
from fluidc.recipes.recipe import WEIGHTS_FOLDER, Model, Settings, Vocabulary

FORMAT, VERSION = "fluidc recipe", 2
RECORD, METRICS, PLOT = "recipe.json", "metrics.json", "loss.png"

_STATE = re.compile(r"training-state-([0-9]+)")

Result = TypeVar("Result")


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


def read_recipe_folder(folder: Path, read: Callable[[Snapshot, Record], Result]) -> Result:
    """What `read` makes of the record and of the files that were saved with it."""
    if not folder.is_dir():
        raise ValueError(f"'{folder}' is not what `fluidc train` writes: there is no such folder")
    return read_folder(folder, lambda files: read(files, _parse_record(files)))


def read_record(folder: Path) -> Record:
    return read_recipe_folder(folder, lambda _, record: record)


def load_variables(folder: Path, model: Model) -> None:
    read_recipe_folder(folder, lambda files, record: model.read(files, record.state)).restore()


def _parse_record(files: Snapshot) -> Record:
    path = files.folder / RECORD
    if not files.has(RECORD):
        raise ValueError(f"'{files.folder}' is not what `fluidc train` writes: it has no {RECORD}")
    with files.open(RECORD) as file:
        data = file.read()
    try:
        entries = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"'{path}' is damaged: {error}") from None
    if not isinstance(entries, dict) or entries.get("format") != FORMAT:
        raise ValueError(f"'{path}' is not a file that `fluidc train` wrote")
    version = entries.get("version")
    # Only the tagger has changed since version 1.
    newest = VERSION if entries.get("recipe") == "tagger" else 1
    if version not in range(1, newest + 1):
        raise ValueError(
            f"'{path}' has format version {version}, but this fluidc reads only up to {newest}; "
            "upgrade fluidc"
        )
    for entry in fields(Record):
        kind: Any = get_origin(entry.type) or entry.type
        if not isinstance(entries.get(entry.name), kind):
            raise ValueError(f"'{path}' is damaged: '{entry.name}' is not a {kind.__name__}")
    if not _STATE.fullmatch(entries["state"]):
        raise ValueError(f"'{path}' is damaged: 'state' is {entries['state']!r}")
    if version != newest:
        entries["settings"] |= {"word_column": "", "missing": "", "vectors": "", "design": 1}
        added = "usual_tags", "characters", "column", "illegal", "vector_words", "vector_width"
        entries["vocabulary"] |= {part: [] for part in added}
    return Record(**{entry.name: entries[entry.name] for entry in fields(Record)})


def check_fit(folder: Path, record: Record, model_type: type[Model]) -> None:
    """Refuse a record from which this model cannot be built."""

    def types(values: dict[str, Any]) -> dict[str, type]:
        return {name: type(value) for name, value in values.items()}

    if (
        types(record.settings) != types(model_type.default_settings)
        or types(record.vocabulary) != dict.fromkeys(model_type.vocabulary_parts, list)
        or not all(record.vocabulary[name] for name in model_type.vocabulary_parts[:2])
        or any(set(map(type, part)) - {str} for part in record.vocabulary.values())
    ):
        raise ValueError(f"'{folder / RECORD}' is damaged: its settings or vocabulary do not fit")


def check_replaceable(folder: Path) -> None:
    """Refuse a folder that holds anything but a recipe's files."""
    if folder.exists():
        read_folder(folder, _check_contents)


def _check_contents(files: Snapshot) -> None:
    if files.has(RECORD):
        _parse_record(files)
        return
    for path in sorted(files.folder.iterdir()):
        # Hidden files are left alone, and a first save that was killed leaves these subfolders.
        if path.name.startswith(".") or _STATE.fullmatch(path.name):
            continue
        if path.name == WEIGHTS_FOLDER and path.is_dir():
            is_foreign = any(files.has(f"{path.name}/{inner.name}") for inner in path.iterdir())
            is_foreign = is_foreign or any(inner.is_dir() for inner in path.iterdir())
        else:
            is_foreign = files.has(path.name) or not path.is_file()
        if is_foreign:
            raise ValueError(
                f"'{files.folder}' holds files that `fluidc train` did not write, such as "
                f"'{path.name}'; choose another --output"
            )


def save_checkpoint(
    folder: Path, record: Record, model_files: Callable[[str], dict[str, Writer | None]]
) -> None:
    """Replace the record, the variables and the inference model, all at once."""
    state = record.state or "training-state-1"
    files: dict[str, Writer | None] = {}
    if not record.state:
        # Nothing of an earlier run in this folder stays.
        weights = filter(Path.is_file, (folder / WEIGHTS_FOLDER).glob("*"))
        files = dict.fromkeys([METRICS, PLOT, *(f"{WEIGHTS_FOLDER}/{p.name}" for p in weights)])
    files |= model_files(state)
    version = VERSION if record.recipe == "tagger" else 1
    entries = {"format": FORMAT, "version": version, **vars(record), "state": state}
    files[RECORD] = lambda file: file.write(_json_bytes(entries))
    write_files(folder, files)
    record.state = state
    for path in folder.iterdir():
        if _STATE.fullmatch(path.name) and path.name != state:
            shutil.rmtree(path, ignore_errors=True)


def _json_bytes(entries: dict[str, Any]) -> bytes:
    return (json.dumps(entries, indent=1, ensure_ascii=False) + "\n").encode()


def write_json(path: Path, entries: dict[str, Any]) -> None:
    write_whole(path, _json_bytes(entries))


def write_whole(path: Path, data: bytes) -> None:
    write_files(path.parent, {path.name: lambda file: file.write(data)})
