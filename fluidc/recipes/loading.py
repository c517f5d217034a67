"""The recipes by name, and the model in a recipe's folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import fluidc as fluid
from fluidc.fluid_api.io import variables
from fluidc.fluid_api.io.inference import read_parameters, read_program
from fluidc.fluid_api.io.snapshots import Snapshot, blaming, read_folder
from fluidc.recipes.folder import DESCRIPTION, Description, model_for, read_entries
from fluidc.recipes.forecasting.corpus import Readings
from fluidc.recipes.language_model import Text
from fluidc.recipes.older_folders import OlderFolder, older_folder
from fluidc.recipes.recipe import Corpus, Model
from fluidc.recipes.treebank import Treebank
from fluidc.trainer.stored import validated, verify_files

RECIPES: dict[str, type[Corpus[Any]]] = {"lm": Text, "tagger": Treebank, "forecaster": Readings}

Result = TypeVar("Result")


class Stored(NamedTuple):
    """What `recipe.json` says. The model has no weights yet."""

    description: Description
    model: Model
    older: OlderFolder | None


def read_recipe(folder: Path, read: Callable[[Snapshot, Stored], Result]) -> Result:
    """What `read` makes of `recipe.json`, and of the files that were saved with it."""
    if not folder.is_dir():
        raise ValueError(f"'{folder}' is not what `fluidc train` writes: there is no such folder")
    return read_folder(folder, lambda files: read(files, _stored(files)))


def _stored(files: Snapshot) -> Stored:
    entries = read_entries(files)
    with blaming(f"'{files.folder / DESCRIPTION}'"):
        older = older_folder(entries)
        description = validated(Description, entries) if older is None else older.description()
        if description.recipe not in RECIPES:
            raise ValueError(f"it holds the unknown recipe {description.recipe[:60]!r}")
    model = model_for(files.folder, description, RECIPES[description.recipe].model_type)
    # With the defaults of those that an older folder lacks.
    description.settings = model.settings
    return Stored(description, model, older)


def load_model(folder: Path) -> Model:
    """The trained model, in a scope of its own."""
    return read_recipe(folder, _with_weights)


def _with_weights(files: Snapshot, stored: Stored) -> Model:
    description, model, older = stored
    if older is not None:
        tensors = older.kept_variables(files, model).tensors
    else:
        verify_files(files, description.files, description.files)
        tensors = read_parameters(files, read_program(files, None), None).tensors
    model.scope = fluid.Scope()
    variables.assign(tensors, model.scope)
    return model
