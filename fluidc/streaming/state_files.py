"""The file that holds the states of streams. docs/files.md gives the layout."""

import contextlib
import io
import json
import numbers
import os
import struct
from collections.abc import Hashable, Mapping, Sequence
from typing import BinaryIO

import numpy as np

from fluidc.io.folders import PathLike, write_files
from fluidc.io.snapshots import Snapshot, read_folder
from fluidc.io.tensor_files import TensorReader, write_tensors
from fluidc.ops.values import Item, describe
from fluidc.streaming.states import Arrays, State

SIGNATURE, VERSION = b"fluidc stream\n", 1
_HEAD = struct.Struct(f"<{len(SIGNATURE)}sI")

# None is the share of a stream that is open, but at its start.
Shares = Mapping[Hashable, Arrays | None]


def write_states(path: PathLike, states: Sequence[State], shares: Shares) -> None:
    running = {key: share for key, share in shares.items() if share is not None}
    notes = {
        "running": list(map(_plain_key, running)),
        "waiting": [_plain_key(key) for key in shares if key not in running],
        "states": [state.feed for state in states],
    }
    arrays = [np.frombuffer(json.dumps(notes).encode(), np.uint8)]
    for position, state in enumerate(states):
        stacked = np.array([share[position] for share in running.values()], state.dtype)
        arrays.append(stacked.reshape(len(running), *state.shape))

    def write(file: BinaryIO) -> None:
        file.write(_HEAD.pack(SIGNATURE, VERSION))
        write_tensors([Item(array, ()) for array in arrays], file)

    folder, name = os.path.split(path)
    write_files(folder, {name: write})


def _plain_key(key: Hashable) -> str | int:
    if isinstance(key, str):
        return key
    if isinstance(key, numbers.Integral):
        return int(key)
    raise TypeError(f"only streams whose keys are strings or integers can be saved, not {key!r}")


def read_states(path: PathLike, states: Sequence[State]) -> dict[Hashable, Arrays | None]:
    folder, name = os.path.split(path)

    def read(files: Snapshot) -> dict[Hashable, Arrays | None]:
        with files.open(name) as file:
            return _parse(file, states)

    return read_folder(folder, read)


def _parse(file: BinaryIO, states: Sequence[State]) -> dict[Hashable, Arrays | None]:
    head = file.read(_HEAD.size)
    if len(head) < _HEAD.size or not head.startswith(SIGNATURE):
        raise ValueError("it is not a file that Stream.save wrote")
    if (version := _HEAD.unpack(head)[1]) != VERSION:
        raise ValueError(f"it has version {version}, and this release reads version {VERSION}")
    reader = TensorReader(io.BytesIO(file.read()))
    running, waiting, names = _parse_notes(reader.read().array.tobytes())
    if names != (expected := [state.feed for state in states]):
        raise ValueError(f"the model has the states {expected}, but the file has {names}")
    arrays = []
    for state in states:
        array, shape = reader.read().array, (len(running), *state.shape)
        if array.shape != shape or array.dtype != state.dtype:
            raise ValueError(
                f"the state '{state.feed}' of {len(running)} streams must be "
                f"{state.dtype}{list(shape)}, but is {describe(array)}"
            )
        arrays.append(array)
    if not reader.is_at_end():
        raise ValueError("bytes follow its last state")
    shares = {key: [array[row].copy() for array in arrays] for row, key in enumerate(running)}
    return {**shares, **dict.fromkeys(waiting)}


def _parse_notes(text: bytes) -> tuple[list[Hashable], list[Hashable], list[str]]:
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"running": list(running), "waiting": list(waiting), "states": list(names)}:
                keys = running + waiting
                if all(type(key) in (str, int) for key in keys) and len(set(keys)) == len(keys):
                    return running, waiting, names
    raise ValueError("its list of streams is damaged")
