"""What a save may not replace: a file of another kind, or the weights of another model.

A file of no known kind is replaced, as `open` would do it: it may be a damaged earlier save.
"""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np

from fluidc.fluid_api.io import variables
from fluidc.fluid_api.io.file_kinds import Kind, kind_at
from fluidc.fluid_api.io.folders import PathLike
from fluidc.fluid_api.io.snapshots import Snapshot, read_folder
from fluidc.fluid_api.programs import quirks
from fluidc.fluid_api.programs.program import Program
from fluidc.fluid_api.programs.serialization import parse_into
from fluidc.runtime.mpi.ranks import may_save

_TENSORS = {Kind.TENSOR, Kind.COMBINED, Kind.SELECTED_ROWS}
# What a new file of each kind may replace, beside one of that very kind.
_MAY_REPLACE = {
    Kind.TENSOR: _TENSORS,
    Kind.COMBINED: _TENSORS,
    Kind.PICKLE: {Kind.DYGRAPH_STATE},
    Kind.MODEL: {Kind.LATER_MODEL, Kind.PROGRAM},
}
# The records of training, and the files beside each that only the same training may replace.
_RECORDS = {
    "training.json": ("a Trainer's run", {"last", "best"}),
    "recipe.json": ("what `fluidc train` wrote", {"__model__"}),
}
_REMEDY = "Save to another place, or remove it first"


def check_kinds(folder: PathLike, kinds: Mapping[str, Kind]) -> None:
    """Refuse to write these files, each of the given kind, over files of other kinds."""
    if not may_save():
        return
    folder = Path(folder)
    for name, kind in kinds.items():
        # Telling one file of tensors from another would take reading all of it.
        found = kind_at(folder / name, skips_tensors=kind in _TENSORS)
        if found is not None and found not in (kind, *_MAY_REPLACE.get(kind, ())):
            raise FileExistsError(f"cannot save '{folder / name}': it is {found.noun}. {_REMEDY}")
    for record, (owner, names) in _RECORDS.items():
        taken = [name for name in kinds if name in names and os.path.isfile(folder / name)]
        if taken and kind_at(folder / record) is Kind.RECORD:
            raise FileExistsError(
                f"cannot save '{folder / taken[0]}': it is part of {owner}. Save to another place"
            )


def check_other_models(
    folder: PathLike,
    tensors: variables.Tensors,
    combined: str | None,
    model_name: str | None = None,
) -> None:
    """Refuse to save `tensors`, as a checkpoint or for `model_name`, if that spoils a model.

    New values of the same shapes are an update, unless they are another model's, or the old ones
    have checksums.
    """
    folder, names = Path(folder), set(tensors) if combined is None else {combined}
    replaces_some = any(os.path.isfile(folder / name) for name in names)
    if not may_save() or not replaces_some or quirks.active.weights_go_by_name:
        return
    is_another = model_name is not None and not os.path.isfile(folder / model_name)
    for name, kind in _models_in(folder, but={*names, model_name}):
        old = _weights_of(folder, name, combined)
        if combined is None:
            pairs = [(old[key].array, tensors[key].array) for key in old if key in tensors]
        else:
            pairs = [(a.array, b.array) for a, b in zip(old.values(), tensors.values())]  # noqa: B905
        fits = all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs)
        fits = fits and (combined is None or len(old) in (0, len(tensors)))
        is_update = kind is Kind.MODEL and not is_another
        if not fits or not (is_update or all(np.array_equal(a, b) for a, b in pairs)):
            raise FileExistsError(
                f"cannot save to '{folder}': that would replace weights of the model "
                f"'{folder / name}'. {_REMEDY}"
            )


def _models_in(folder: Path, but: Collection[str | None]) -> Iterator[tuple[str, Kind]]:
    try:
        names = sorted(os.listdir(folder))
    except PermissionError:
        names = ["__model__"]
    for name in names:
        if name not in but:
            kind = kind_at(folder / name, skips_tensors=True)
            if kind is Kind.MODEL or kind is Kind.INT8_MODEL:
                yield name, kind


def _weights_of(folder: Path, model_name: str, combined: str | None) -> variables.Tensors:
    """None of them, if the model does not load from such files as it is."""

    def read(files: Snapshot) -> variables.Tensors:
        with files.open(model_name) as file:
            program = parse_into(Program(), file.read())
        return variables.read_tensors(
            files, variables.get_program_persistable_vars(program), combined
        )

    with contextlib.suppress(OSError, ValueError, NotImplementedError):
        return read_folder(folder, read)
    return {}
