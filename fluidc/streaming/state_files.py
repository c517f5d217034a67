"""The file that holds the states of streams. docs/files.md gives the layout."""

import contextlib
import io
import json
import numbers
import os
import struct
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from fluidc._kernels.weights import Derivation
from fluidc.fluid_api.execution.scope import Scope
from fluidc.fluid_api.io import checksums
from fluidc.fluid_api.io.disk import Writer
from fluidc.fluid_api.io.file_kinds import Kind
from fluidc.fluid_api.io.folders import PathLike, write_files
from fluidc.fluid_api.io.replacing import check_kinds
from fluidc.fluid_api.io.snapshots import Snapshot, read_folder
from fluidc.fluid_api.io.tensor_files import TensorReader, write_tensors
from fluidc.fluid_api.io.variables import checksum_of_tensor
from fluidc.graph_compiler.ops.values import Item, describe
from fluidc.streaming.states import Arrays, Shares
from fluidc.streaming.stepped import State

SIGNATURE, VERSION = b"fluidc stream\n", 2
_HEAD = struct.Struct(f"<{len(SIGNATURE)}sI")

# The checksum of each of a model's weights, by name.
Weights = Mapping[str, str]
# It is computed again only when the weight has changed.
_CHECKSUM = Derivation([0], "checksum", lambda array: checksum_of_tensor(Item(array, ())))


class _Notes(NamedTuple):
    running: list[Hashable]
    waiting: list[Hashable]
    states: list[str]
    # Version 1 has none.
    weights: Weights | None


def weight_checksums(names: Iterable[str], scope: Scope) -> dict[str, str]:
    """A weight without a value has an empty one."""
    found = dict.fromkeys(names, "")
    for name in found:
        tensor = scope.find_tensor(name)
        if tensor is not None and isinstance(tensor.array, np.ndarray):
            found[name] = _CHECKSUM.result_for([tensor.array])
    return found


def write_states(path: PathLike, states: Sequence[State], shares: Shares, weights: Weights) -> None:
    write = _writer(states, shares, weights)
    folder, name = os.path.split(path)
    check_kinds(folder, {name: Kind.STREAM})
    write_files(folder, {name: write})


def state_as_bytes(states: Sequence[State], share: Arrays | None, weights: Weights) -> bytes:
    """What a file would hold if this were the only stream, and had the key 0."""
    _writer(states, {0: share}, weights)(data := io.BytesIO())
    return data.getvalue()


def state_from_bytes(data: Any, states: Sequence[State], weights: Weights | None) -> Arrays | None:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"a state must be the bytes of get_state, but is a {type(data).__name__}")
    try:
        shares = _parse(_checked_body(bytes(data)), states, weights)
        if len(shares) != 1:
            raise ValueError(f"it holds {len(shares)} streams, not 1")
    except ValueError as error:
        raise ValueError(f"cannot load this state: {error}") from None
    return next(iter(shares.values()))


def _writer(states: Sequence[State], shares: Shares, weights: Weights) -> Writer:
    running = {key: share for key, share in shares.items() if share is not None}
    notes = {
        "running": list(map(_plain_key, running)),
        "waiting": [_plain_key(key) for key in shares if key not in running],
        "states": [state.feed for state in states],
        "weights": weights,
    }
    arrays = [np.frombuffer(json.dumps(notes).encode(), np.uint8)]
    for position, state in enumerate(states):
        stacked = np.array([share[position] for share in running.values()], state.dtype)
        arrays.append(stacked.reshape(len(running), *state.shape))

    def write_contents(file: BinaryIO) -> None:
        file.write(_HEAD.pack(SIGNATURE, VERSION))
        write_tensors([Item(array, ()) for array in arrays], file)

    def write(file: BinaryIO) -> None:
        file.write(checksums.write_with_checksum(write_contents, file).encode())

    return write


def _plain_key(key: Hashable) -> str | int:
    if isinstance(key, str):
        return key
    if isinstance(key, numbers.Integral):
        return int(key)
    raise TypeError(f"only streams whose keys are strings or integers can be saved, not {key!r}")


def read_states(path: PathLike, states: Sequence[State], weights: Weights | None) -> Shares:
    """With `weights`, the file's states must have been computed with those."""
    folder, name = os.path.split(path)

    def read(files: Snapshot) -> Shares:
        with files.open(name, Kind.STREAM) as file:
            return _parse(_checked_body(file.read()), states, weights)

    return read_folder(folder, read)


def _checked_body(data: bytes) -> bytes:
    if len(data) < _HEAD.size or not data.startswith(SIGNATURE):
        raise ValueError("it is not a file that Stream.save wrote, nor a result of get_state")
    _, version = _HEAD.unpack_from(data)
    if not 1 <= version <= VERSION:
        raise ValueError(
            f"it has version {version}, and this release reads up to version {VERSION}"
        )
    if version > 1:
        data, expected = data[: -checksums.DIGITS], data[-checksums.DIGITS :]
        checksums.verify(checksums.checksum(data), expected.decode("latin-1"))
    return data[_HEAD.size :]


def _parse(body: bytes, states: Sequence[State], weights: Weights | None) -> Shares:
    reader = TensorReader(io.BytesIO(body))
    running, waiting, names, saved_weights = _parse_notes(reader.read().array.tobytes())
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
    if running and weights is not None and saved_weights is not None:
        _check_weights(saved_weights, weights)
    shares = {key: [array[row].copy() for array in arrays] for row, key in enumerate(running)}
    return {**shares, **dict.fromkeys(waiting)}


def _check_weights(saved: Weights, own: Weights) -> None:
    """One model may have further weights, since it may fetch more than the other."""
    differing = [name for name in saved if name in own and saved[name] != own[name]]
    is_part = saved.keys() <= own.keys() or own.keys() <= saved.keys()
    if not differing and not (is_part and saved and own):
        differing = list(saved.keys() ^ own.keys())
    if differing:
        raise ValueError(
            f"its states were computed with other weights: '{min(differing)}' differs. Start the "
            "streams again, or pass check_weights=False to go on from those states"
        )


def _parse_notes(text: bytes) -> _Notes:
    with contextlib.suppress(ValueError, RecursionError):
        match notes := json.loads(text):
            case {"running": list(running), "waiting": list(waiting), "states": list(names)}:
                keys, weights = running + waiting, notes.get("weights")
                are_plain = all(type(key) in (str, int) for key in keys)
                if are_plain and len(set(keys)) == len(keys) and isinstance(weights, dict | None):
                    return _Notes(running, waiting, names, weights)
    raise ValueError("its list of streams is damaged")
