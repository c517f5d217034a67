"""Telling kinds of file apart: to name the call that reads one, or to see what a save replaces."""

import contextlib
import enum
import os
import re
from pathlib import Path
from typing import BinaryIO

from fluidc.fluid_api.io.tensor_files import TensorReader
from fluidc.fluid_api.programs.messages import parse_message
from fluidc.fluid_api.programs.serialization import SEAL_TAG, later_release


class Kind(enum.Enum):
    """What a file is, and how it is read. They are in the order in which hints list them."""

    LATER_MODEL = (
        "a model from Paddle 2",
        "fluidc reads those of Fluid 1.x, so use paddle.static.load_inference_model",
    )
    JSON_MODEL = (
        "a model from Paddle 3, in JSON",
        "fluidc reads those of Fluid 1.x, so use paddle.static.load_inference_model",
    )
    MODEL = (
        "the program of an inference model",
        "fluid.io.load_inference_model(folder, exe, model_filename=...) reads it",
    )
    INT8_MODEL = (
        "the program of a quantized model",
        "fluid.io.load_inference_model(folder, exe, model_filename=...) reads it",
    )
    DYGRAPH_STATE = (
        "a pickled state dict of dygraph or of Paddle 2",
        "fluid.load_program_state(path) reads it, and fluid.set_program_state takes its arrays "
        "once they have the program's names",
    )
    PICKLE = (
        "a pickle, like the .pdparams and .pdopt of fluid.save",
        "fluid.load(program, path) or fluid.load_program_state(path) reads those",
    )
    COMBINED = (
        "a combined file of several tensors",
        "name it as params_filename to fluid.io.load_inference_model, or as filename to "
        "load_params or load_persistables, whichever matches the save",
    )
    TENSOR = (
        "a file of one tensor",
        "fluid.io.load_params, load_persistables or load_vars reads its folder, with no filename",
    )
    PROGRAM = (
        "a program without feeds and targets, like the .pdmodel of fluid.save",
        "build the program again, and call fluid.load(program, path) for the weights beside it",
    )
    SELECTED_ROWS = (
        "a SELECTED_ROWS variable (some rows of a sparse table)",
        "no call here reads it, so leave it out with load_vars or var_list",
    )
    PARAMETER_NOTES = (
        "the notes that Paddle's jit.save keeps on its parameters",
        "it has no weights, and only paddle.jit.load reads it",
    )
    STREAM = ("the states of streams", "Stream.restore reads it")
    VOCABULARY = ("a vocabulary", "Vocabulary.load reads it")
    RECORD = ("a record of training", "Trainer or fluidc.trained reads its folder")
    NUMPY = ("an array of NumPy's", "numpy.load reads it")
    ONNX = ("an ONNX model", "an ONNX runtime reads it")
    ARCHIVE = ("an archive", "unpack it first")
    LFS_POINTER = ("a Git LFS pointer", "fetch the file itself with `git lfs pull`")

    @property
    def noun(self) -> str:
        return self.value[0]

    def __str__(self) -> str:
        return "{}; {}".format(*self.value)


_SIGNATURES = {
    rb"PK\x03\x04|\x1f\x8b|.{257}ustar": Kind.ARCHIVE,
    rb"version https://git-lfs": Kind.LFS_POINTER,
    rb'\{\s*"base_code"': Kind.JSON_MODEL,
    rb"\x08[\x03-\x1f]\x12": Kind.ONNX,
    rb"fluidc stream\n": Kind.STREAM,
    rb'\{\s*"format": "fluidc vocabulary': Kind.VOCABULARY,
    rb'\{\s*"format": "fluidc ': Kind.RECORD,
    rb"\x93NUMPY": Kind.NUMPY,
}
_SAME_FORMAT = (
    {Kind.TENSOR, Kind.COMBINED},
    {Kind.MODEL, Kind.INT8_MODEL, Kind.LATER_MODEL, Kind.PROGRAM},
    {Kind.PICKLE, Kind.DYGRAPH_STATE},
)
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|\(dp|\}q|ccollections\n")
_SUFFIXES = (".pdparams", ".pdmodel", ".json", ".pdiparams", ".pdopt")
_MOST_FILES = 40
_MOST_HINTS = 3
_TAIL_BYTES = 2**20
# A longer file that starts like a program is a text whose first line is empty.
_MOST_PROGRAM_BYTES = 2**26


def kind_of(file: BinaryIO, skips_tensors: bool = False) -> Kind | None:
    """None for a file that is damaged, or of no known kind."""
    file.seek(0)
    head = file.read(512)
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return kind
    with contextlib.suppress(ValueError):
        if _PICKLE_START.match(head):
            return _pickle_kind(file)
        if head.startswith((b"\n", SEAL_TAG)):
            return _program_kind(file)
        if head.startswith(bytes(4)) and not skips_tensors:
            return _tensor_kind(file)
    return None


def kind_at(path: Path, skips_tensors: bool = False) -> Kind | None:
    """None also if there is no file to read."""
    if not os.path.isfile(path):
        return None
    try:
        with path.open("rb") as file:
            return kind_of(file, skips_tensors)
    except OSError:
        return None


def _pickle_kind(file: BinaryIO) -> Kind:
    file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
    tail = file.read()
    if b"StructuredToParameterName@@" in tail:
        return Kind.DYGRAPH_STATE
    if b"stop_gradient" in tail and b"numpy" not in tail:
        return Kind.PARAMETER_NOTES
    return Kind.PICKLE


def _program_kind(file: BinaryIO) -> Kind | None:
    if file.seek(0, os.SEEK_END) > _MOST_PROGRAM_BYTES:
        return None
    file.seek(0)
    message = parse_message("ProgramDesc", file.read())
    if not message.blocks or not message.blocks[0].vars:
        return None
    if later_release(message):
        return Kind.LATER_MODEL
    types = {op.type for op in message.blocks[0].ops}
    if "fetch" not in types:
        return Kind.PROGRAM
    return Kind.INT8_MODEL if "dequantize_weight" in types else Kind.MODEL


def _tensor_kind(file: BinaryIO) -> Kind:
    try:
        count = TensorReader(file).count()
    except ValueError:
        TensorReader(file).skip_selected_rows()
        return Kind.SELECTED_ROWS
    return Kind.TENSOR if count == 1 else Kind.COMBINED


def explained(error: Exception, file: BinaryIO, expected: Kind) -> str:
    """The reader's error, or what the file is if it was not meant for that reader."""
    found = kind_of(file)
    if found is None or found is expected or (found, expected) == (Kind.INT8_MODEL, Kind.MODEL):
        return str(error)
    if any({found, expected} <= family for family in _SAME_FORMAT):
        return f"{error}. It is {found}"
    return f"it is {found}"


def hint_at(path: Path, but: Kind | None = None) -> str:
    """Sentences to add to an error: what the file, the folder or the prefix `path` holds."""
    found: dict[Kind, Path] = {}
    for candidate in _files_at(path):
        if kind := kind_at(candidate):
            found.setdefault(kind, candidate)
    kinds = [kind for kind in Kind if kind in found and kind is not but]
    return "".join(f". '{found[kind]}' is {kind}" for kind in kinds[:_MOST_HINTS])


def _files_at(path: Path) -> list[Path]:
    paths = [path, *(Path(f"{path}{suffix}") for suffix in _SUFFIXES)]
    with contextlib.suppress(OSError):
        # The telling files come first, since a folder may hold thousands of tensors.
        members = sorted(path.iterdir(), key=lambda member: (_rank(member), member))
        paths += members[:_MOST_FILES]
    return paths


def _rank(path: Path) -> int:
    if path.suffix in _SUFFIXES:
        return _SUFFIXES.index(path.suffix)
    if "model" in path.name or "params" in path.name:
        return len(_SUFFIXES)
    return len(_SUFFIXES) + 1
