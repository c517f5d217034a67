"""The recipes by name, and the model in a recipe's folder."""

import threading
from pathlib import Path
from typing import Any

import fluidc as fluid
from fluidc.io import variables
from fluidc.io.snapshots import Snapshot
from fluidc.recipes.folder import Record, check_fit, read_recipe_folder
from fluidc.recipes.language_model import Text
from fluidc.recipes.recipe import Corpus, Model
from fluidc.recipes.treebank import Treebank

RECIPES: dict[str, type[Corpus[Any]]] = {"lm": Text, "tagger": Treebank}

# Layers add to the default program, which all threads share.
_building = threading.Lock()


def load_model(folder: Path) -> Model:
    """The trained model, in a scope of its own."""
    with _building:
        return read_recipe_folder(folder, _read_model)


def _read_model(files: Snapshot, record: Record) -> Model:
    if record.recipe not in RECIPES:
        raise ValueError(f"'{files.folder}' holds the unknown recipe '{record.recipe}'")
    model_type = RECIPES[record.recipe].model_type
    check_fit(files.folder, record, model_type)
    model: Model = model_type(record.settings, record.vocabulary)
    model.scope = fluid.Scope()
    variables.assign(model.read(files, record.state).tensors, model.scope)
    return model
