"""`fluidc quantize` and `fluidc export`: copies of a model that keep its vocabulary."""

import contextlib
import io
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import fluidc as fluid
from fluidc.fluid_api.io.file_kinds import Kind, kind_at
from fluidc.fluid_api.io.folders import Files, write_files
from fluidc.fluid_api.io.inference import ModelFiles, read_model
from fluidc.fluid_api.io.replacing import check_kinds
from fluidc.recipes import exported
from fluidc.recipes.folder import DESCRIPTION, description_writer
from fluidc.recipes.loading import Stored, load
from fluidc.recipes.recipe import WEIGHTS_FOLDER, Model
from fluidc.trainer.folder import RECORD
from fluidc.trainer.predictions import read_predictions

_MODEL = "__model__"


class Source(NamedTuple):
    folder: Path
    model_filename: str | None = None
    params_filename: str | None = None

    def recipe(self) -> Stored | None:
        if not (self.folder / DESCRIPTION).is_file():
            return None
        if self.model_filename not in (None, _MODEL) or self.params_filename:
            return None  # The user has saved another model beside it.
        return load(self.folder)

    def vocabularies(self) -> list[Path]:
        paths = sorted(self.folder.iterdir())
        return [path for path in paths if kind_at(path, skips_tensors=True) is Kind.VOCABULARY]

    @contextlib.contextmanager
    def inference_model(self) -> Iterator[Path]:
        """The folder itself, unless it has only a Trainer's run."""
        has_model = (self.folder / (self.model_filename or _MODEL)).exists()
        if has_model or self.model_filename or not (self.folder / RECORD).is_file():
            yield self.folder
            return
        model = read_predictions(self.folder)
        files = ModelFiles.of(model.program, _MODEL, model.tensors, self.params_filename)
        with self.stand_in(files.writers()) as folder:
            yield folder

    @contextlib.contextmanager
    def stand_in(self, files: Files) -> Iterator[Path]:
        """A temporary folder of these files. Errors name the source in its place."""
        with tempfile.TemporaryDirectory() as folder:
            write_files(folder, files)
            try:
                yield Path(folder)
            except ValueError as error:
                raise ValueError(str(error).replace(folder, str(self.folder))) from None


def quantize(source: Source, target: Path, exclude: Sequence[str]) -> list[str]:
    """The names of the weights that are now in 8 bits."""
    if (recipe := source.recipe()) is not None:
        return _quantize_recipe(source, recipe, target, exclude)
    with source.inference_model() as folder:
        paths = source.vocabularies() if folder.is_dir() else []
        vocabularies = {path.name: fluid.Vocabulary.load(path) for path in paths}
        check_kinds(target, dict.fromkeys(vocabularies, Kind.VOCABULARY))
        names = fluid.io.quantize_model(folder, target, exclude, *source[1:])
    for name, vocabulary in vocabularies.items():
        vocabulary.save(target / name)
    return names


def _quantize_recipe(
    source: Source, recipe: Stored, target: Path, exclude: Sequence[str]
) -> list[str]:
    with source.stand_in(_files_of(recipe.model)) as folder:
        names = fluid.io.quantize_model(folder, folder / "int8", exclude)
        model = read_model(folder / "int8")
    files = ModelFiles.of(model.program, _MODEL, model.tensors, None).writers()
    files[DESCRIPTION] = description_writer(recipe.description, files)
    if (target / DESCRIPTION).is_file() and kind_at(target / _MODEL) is Kind.INT8_MODEL:
        earlier = (f"{WEIGHTS_FOLDER}/{path.name}" for path in target.glob(f"{WEIGHTS_FOLDER}/*"))
        files = dict.fromkeys(earlier) | files
    else:
        for name in (*files, RECORD):
            if (kind := kind_at(target / name)) is not None:
                raise FileExistsError(
                    f"cannot save to '{target}': '{name}' is {kind.noun}. Choose another folder"
                )
    write_files(target, files)
    return names


def _files_of(model: Model, more_outputs: Sequence[fluid.Variable] = ()) -> Files:
    assert model.scope is not None
    with fluid.scope_guard(model.scope):
        return model.inference_files(more_outputs)


def export(source: Source, path: Path, output_names: list[str] | None) -> None:
    notes, hidden = {}, []
    with contextlib.ExitStack() as stack:
        if (recipe := source.recipe()) is None:
            folder = stack.enter_context(source.inference_model())
        else:
            hidden = exported.hidden_names(recipe.model)
            count = len(recipe.model.network.outputs)
            files = _files_of(recipe.model, recipe.model.inner_values)
            folder = stack.enter_context(source.stand_in(files))
            output_names = output_names or read_model(folder).targets[:count]
            if len(output_names) != count:
                raise ValueError(f"--output-names needs {count}, but has {len(output_names)}")
            output_names = [*output_names, *hidden]
            description_writer(recipe.description, {})(text := io.BytesIO())
            notes[DESCRIPTION] = text.getvalue().decode()
        bare = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.onnx")
        fluid.io.export_onnx(folder, bare, *source[1:], output_names=output_names)
        notes |= {own.name: own.read_text(encoding="utf-8") for own in source.vocabularies()}
        data = exported.with_notes(bare, notes, len(hidden))
    check_kinds(path.parent, {path.name: Kind.ONNX})
    write_files(path.parent, {path.name: lambda file: file.write(data)})
