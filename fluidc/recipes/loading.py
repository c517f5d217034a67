"""The recipes by name, and the model in a recipe's folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import fluidc as fluid
from fluidc.fluid_api.io import variables
from fluidc.fluid_api.io.inference import read_parameters, read_program
from fluidc.fluid_api.io.quantization import use_quantized_weights
from fluidc.fluid_api.io.snapshots import Snapshot, blaming, read_folder
from fluidc.recipes.exported import Export
from fluidc.recipes.folder import DESCRIPTION, Description, model_for, parse_entries, read_entries
from fluidc.recipes.forecasting.corpus import Readings
from fluidc.recipes.language_model import Text
from fluidc.recipes.older_folders import OlderFolder, older_folder
from fluidc.recipes.recipe import Corpus, Model
from fluidc.recipes.treebank import Treebank
from fluidc.trainer.stored import validated, verify_files

RECIPES: dict[str, type[Corpus[Any]]] = {"lm": Text, "tagger": Treebank, "forecaster": Readings}

Result = TypeVar("Result")


class Stored(NamedTuple):
    """What `recipe.json` says."""

    description: Description
    model: Model
    older: OlderFolder | None


def read_recipe(folder: Path, read: Callable[[Snapshot, Stored], Result]) -> Result:
    """What `read` makes of `recipe.json`, and of the files that were saved with it."""
    if not folder.is_dir():
        raise ValueError(f"'{folder}' is not what `fluidc train` writes: there is no such folder")

    def read_all(files: Snapshot) -> Result:
        entries = read_entries(files)
        with blaming(f"'{folder / DESCRIPTION}'"):
            stored = _stored(entries)
        return read(files, stored)

    return read_folder(folder, read_all)


def _stored(entries: dict[str, Any]) -> Stored:
    older = older_folder(entries)
    description = validated(Description, entries) if older is None else older.description()
    if description.recipe not in RECIPES:
        raise ValueError(f"it holds the unknown recipe {description.recipe[:60]!r}")
    model = model_for(description, RECIPES[description.recipe].model_type)
    # With the defaults of those that an older folder lacks.
    description.settings, description.vocabulary = model.settings, model.vocabulary
    return Stored(description, model, older)


def load_model(path: Path) -> Model:
    """The trained model in a folder or an ONNX file."""
    if not path.is_file():
        return load(path).model
    with blaming(f"'{path}'"):
        export = Export(path)
        model = _stored(parse_entries(export.description)).model
        export.take_over(model)
    return model


def load(folder: Path) -> Stored:
    """With the model's weights, in a scope of its own."""
    return read_recipe(folder, _with_weights)


def _with_weights(files: Snapshot, stored: Stored) -> Stored:
    description, model, older = stored
    if older is not None:
        tensors = older.kept_variables(files, model).tensors
    else:
        verify_files(files, description.files, description.files)
        saved = read_parameters(files, read_program(files, None), None)
        tensors = saved.tensors
        for program in model.inference_programs():
            use_quantized_weights(program, saved.program)
    model.scope = fluid.Scope()
    variables.assign(tensors, model.scope)
    return stored
