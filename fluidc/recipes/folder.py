"""What a recipe adds to a Trainer's folder: `recipe.json`, and the inference model.

Those two are all that `predict` needs, and hold no state of training. They change in the same save
as the Trainer's own files.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fluidc.fluid_api.io.disk import Writer
from fluidc.fluid_api.io.folders import Files
from fluidc.fluid_api.io.snapshots import Snapshot, read_folder
from fluidc.recipes.recipe import WEIGHTS_FOLDER, Model, Settings, Vocabulary
from fluidc.trainer.stored import checksums_of, json_writer, parse_json, validated, verify_files

FORMAT, VERSION = "fluidc recipe", 3
DESCRIPTION, METRICS, PLOT = "recipe.json", "metrics.json", "loss.png"


@dataclass
class Description:
    """The model, and the command that trains it."""

    recipe: str
    settings: Settings
    data_digest: str
    epochs: int
    keeps_best: bool
    # The time that the steps have taken so far.
    seconds: float
    # The SHA-256 of each file of the inference model.
    files: dict[str, str]
    vocabulary: Vocabulary


def read_entries(files: Snapshot) -> dict[str, Any]:
    """Those of `recipe.json`, of any version."""
    if not files.has(DESCRIPTION):
        raise ValueError(
            f"'{files.folder}' is not what `fluidc train` writes: it has no {DESCRIPTION}"
        )
    with files.open(DESCRIPTION) as file:
        return parse_entries(file.read())


def parse_entries(data: bytes) -> dict[str, Any]:
    return parse_json(data, FORMAT, VERSION, checksummed_from=3)


def model_for(description: Description, model_type: type[Model]) -> Model:
    """The model that is described, without its weights."""
    settings = validated(model_type.settings_type, description.settings)
    vocabulary = validated(model_type.vocabulary_type, description.vocabulary)
    return model_type(vars(settings), vars(vocabulary))


def served_files(description: Description, model: Model) -> Files:
    """The inference model with the global scope's weights, and its description."""
    files = model.inference_files()
    return {**files, DESCRIPTION: description_writer(description, files)}


def description_writer(description: Description, model_files: Files) -> Writer:
    return json_writer(FORMAT, VERSION, asdict(description) | {"files": checksums_of(model_files)})


def verify_inference_model(folder: Path) -> None:
    """Refuse a recipe's model whose files are damaged. Any other folder passes."""

    def verify(files: Snapshot) -> None:
        if files.has(DESCRIPTION):
            expected = read_entries(files).get("files", {})
            verify_files(files, expected, expected)

    if folder.is_dir():
        read_folder(folder, verify)


def holds_a_recipe(folder: Path) -> bool:
    """Whether `fluidc train` has saved here. A folder with other files is refused."""
    return folder.is_dir() and read_folder(folder, _holds_a_recipe)


def _holds_a_recipe(files: Snapshot) -> bool:
    if files.has(DESCRIPTION):
        return True
    for path in sorted(files.folder.iterdir()):
        if path.name.startswith("."):
            continue
        # A first save that was killed leaves files that do not count, and this subfolder.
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
    return False
