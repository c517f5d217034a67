"""Telling Paddle's kinds of file apart, so that an error can name the call that reads one.

Nothing here runs unless a load has already failed.
"""

import contextlib
import enum
import os
import re
from pathlib import Path
from typing import BinaryIO

from fluidc.graph.messages import parse_message
from fluidc.graph.serialization import later_release
from fluidc.io.tensor_files import TensorReader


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
    ONNX = ("an ONNX model", "an ONNX runtime reads it")
    ARCHIVE = ("an archive", "unpack it first")
    LFS_POINTER = ("a Git LFS pointer", "fetch the file itself with `git lfs pull`")

    def __str__(self) -> str:
        return "{}; {}".format(*self.value)


_SIGNATURES = {
    rb"PK\x03\x04|\x1f\x8b|.{257}ustar": Kind.ARCHIVE,
    rb"version https://git-lfs": Kind.LFS_POINTER,
    rb'\{\s*"base_code"': Kind.JSON_MODEL,
    rb"\x08[\x03-\x1f]\x12": Kind.ONNX,
}
_SAME_FORMAT = (
    {Kind.TENSOR, Kind.COMBINED},
    {Kind.MODEL, Kind.LATER_MODEL, Kind.PROGRAM},
    {Kind.PICKLE, Kind.DYGRAPH_STATE},
)
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|\(dp|\}q|ccollections\n")
_SUFFIXES = (".pdparams", ".pdmodel", ".json", ".pdiparams", ".pdopt")
_MOST_FILES = 40
_MOST_HINTS = 3
_TAIL_BYTES = 2**20


def kind_of(file: BinaryIO) -> Kind | None:
    """None for a file that is damaged, or of no known kind."""
    file.seek(0)
    head = file.read(512)
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return kind
    with contextlib.suppress(ValueError):
        if _PICKLE_START.match(head):
            return _pickle_kind(file)
        if head.startswith(b"\n"):
            return _program_kind(file)
        if head.startswith(bytes(4)):
            return _tensor_kind(file)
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
    file.seek(0)
    message = parse_message("ProgramDesc", file.read())
    if not message.blocks or not message.blocks[0].vars:
        return None
    if later_release(message):
        return Kind.LATER_MODEL
    has_targets = any(op.type == "fetch" for op in message.blocks[0].ops)
    return Kind.MODEL if has_targets else Kind.PROGRAM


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
    if found is None or found is expected:
        return str(error)
    if any({found, expected} <= family for family in _SAME_FORMAT):
        return f"{error}. It is {found}"
    return f"it is {found}"


def hint_at(path: Path, but: Kind | None = None) -> str:
    """Sentences to add to an error: what the file, the folder or the prefix `path` holds."""
    found: dict[Kind, Path] = {}
    for candidate in _files_at(path):
        with contextlib.suppress(OSError), candidate.open("rb") as file:
            if kind := kind_of(file):
                found.setdefault(kind, candidate)
    kinds = [kind for kind in Kind if kind in found and kind is not but]
    return "".join(f". '{found[kind]}' is {kind}" for kind in kinds[:_MOST_HINTS])


def _files_at(path: Path) -> list[Path]:
    paths = [path, *(Path(f"{path}{suffix}") for suffix in _SUFFIXES)]
    with contextlib.suppress(OSError):
        # The telling files come first, since a folder may hold thousands of tensors.
        members = sorted(path.iterdir(), key=lambda member: (_rank(member), member))
        paths += members[:_MOST_FILES]
    return list(filter(os.path.isfile, paths))


def _rank(path: Path) -> int:
    if path.suffix in _SUFFIXES:
        return _SUFFIXES.index(path.suffix)
    if "model" in path.name or "params" in path.name:
        return len(_SUFFIXES)
    return len(_SUFFIXES) + 1
