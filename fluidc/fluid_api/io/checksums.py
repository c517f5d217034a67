"""Checksums for fluidc's own formats: SHA-256, as hexadecimal text.

Errors speak of the file as "it". `Snapshot.open` and `blaming` put its path in front.
"""

import hashlib
import io
import json
from collections.abc import Mapping
from typing import Any, BinaryIO

from fluidc.errors import DAMAGED
from fluidc.fluid_api.io.disk import Writer

# The entry in which a JSON object holds the checksum of its other entries.
JSON_KEY = "sha256"
DIGITS = 64


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def checksum_of_file(file: BinaryIO) -> str:
    """Of the whole file, which is then at its start again."""
    file.seek(0)
    digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
    file.seek(0)
    return digest.hexdigest()


def checksum_of_writer(writer: Writer) -> str:
    """Of the file that `writer` would write. Its bytes are not kept."""
    return write_with_checksum(writer, None)


def write_with_checksum(writer: Writer, file: BinaryIO | None) -> str:
    """Let `writer` write to `file`, and return the checksum of what it wrote."""
    sink = _Digesting(file)
    writer(sink)  # type: ignore[arg-type]
    return sink.digest.hexdigest()


def verify(found: str, expected: object) -> None:
    if found != expected:
        raise ValueError(DAMAGED)


def with_checksum(entries: Mapping[str, Any]) -> dict[str, Any]:
    """A JSON object, with one more entry. Spacing and the order of keys do not count."""
    return {**entries, JSON_KEY: _checksum_of_entries(entries)}


def verified_entries(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that `with_checksum` was given. Its own entry must be there, and must fit."""
    others = {key: value for key, value in entries.items() if key != JSON_KEY}
    verify(_checksum_of_entries(others), entries.get(JSON_KEY))
    return others


def _checksum_of_entries(entries: Mapping[str, Any]) -> str:
    # Keys are sorted as a reader will see them, which is as text.
    as_read = json.loads(json.dumps(entries))
    return checksum(json.dumps(as_read, sort_keys=True).encode())


class _Digesting(io.RawIOBase):
    def __init__(self, file: BinaryIO | None) -> None:
        self.digest, self._file = hashlib.sha256(), file

    def write(self, data: Any) -> int:
        self.digest.update(data)
        if self._file is not None:
            self._file.write(data)
        return memoryview(data).nbytes
