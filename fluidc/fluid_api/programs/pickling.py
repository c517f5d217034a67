"""The state that pickles hold: `(version, fields, attributes that the user added)`.

Since version 2, one more field has a checksum of those that hold plain data. The first release
wrote an object's `__dict__` instead, with no version.
"""

import contextlib
import enum
import json
import zlib
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from fluidc.errors import DAMAGED, UnsupportedError

# Raise this when a field changes its name or meaning, and record the samples in
# tests/fixtures/pickles anew. A new field only needs a default on its class.
PICKLE_VERSION = 2
_CHECKSUM = "checksum"

State = tuple[int, dict[str, Any], dict[str, Any]]


def _as_plain(value: Any) -> Any:
    """What JSON is to see of a value that it does not know."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.dtype.isnative:
        return value.dtype.str, value.shape, zlib.crc32(np.ascontiguousarray(value).data)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, enum.Enum):
        return value.name
    raise TypeError


_encode = json.JSONEncoder(default=_as_plain).encode


def _checksum_of(fields: Mapping[str, Any]) -> tuple[tuple[str, ...], int]:
    """The names of the fields that hold plain data, and their CRC-32.

    Other fields refer to objects, which may still be empty when this one is unpickled. A CRC is
    quick enough for the batches that loaders pickle between processes.
    """
    texts = {}
    for name, value in fields.items():
        with contextlib.suppress(TypeError, ValueError):
            texts[name] = _encode(value)
    return tuple(texts), zlib.crc32(" ".join([*texts, *texts.values()]).encode())


def new_state(fields: dict[str, Any], added: dict[str, Any]) -> State:
    return PICKLE_VERSION, {**fields, _CHECKSUM: _checksum_of(fields)}, added


def check_state(owner: object, state: Any) -> None:
    version, fields = state[:2]
    if version > PICKLE_VERSION:
        raise UnsupportedError(
            f"this {type(owner).__name__} was pickled in version {version}, and this fluidc reads "
            f"up to version {PICKLE_VERSION}. Upgrade fluidc"
        )
    if version > 1 or _CHECKSUM in fields:
        names, expected = fields.get(_CHECKSUM, ((), None))
        if _checksum_of({name: fields.get(name) for name in names})[1] != expected:
            raise ValueError(f"cannot unpickle this {type(owner).__name__}: {DAMAGED}")


class Versioned:
    """Pickles the attributes in `_STORED`, under their names without a leading underscore."""

    _STORED: ClassVar[tuple[str, ...]] = ()
    # Attributes that can be computed again. Pickles and copies leave them out.
    _TRANSIENT: ClassVar[tuple[str, ...]] = ()

    def __getstate__(self) -> State:
        fields = {name.lstrip("_"): getattr(self, name) for name in self._STORED}
        own = self._STORED + self._TRANSIENT
        added = {name: value for name, value in vars(self).items() if name not in own}
        return new_state(fields, added)

    def __setstate__(self, state: State | dict[str, Any]) -> None:
        # Programs are full of cycles, so the objects in `state` may still be empty here.
        if isinstance(state, dict):
            state = self._from_unversioned(dict(state))
        check_state(self, state)
        _, fields, added = state
        vars(self).update(added)
        for name in self._STORED:
            if name.lstrip("_") in fields:
                vars(self)[name] = fields[name.lstrip("_")]

    def _from_unversioned(self, attributes: dict[str, Any]) -> State:
        fields = {}
        for name in self._STORED:
            # Some attributes have lost their underscore since.
            old_name = f"_{name}" if f"_{name}" in attributes else name
            if old_name in attributes:
                fields[name.lstrip("_")] = attributes.pop(old_name)
        for name in self._TRANSIENT:
            attributes.pop(name, None)
        return 1, fields, attributes

    def __copy__(self) -> Self:
        """Quicker than a round trip through the state, which matters to `Program.clone`."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        for name in self._TRANSIENT:
            vars(twin).pop(name, None)
        return twin
