"""The state that pickles hold: `(version, fields, attributes that the user added)`.

The first release wrote an object's `__dict__` instead, with no version.
"""

from typing import Any, ClassVar, Self

from fluidc.errors import UnsupportedError

# Raise this when a field changes its name or meaning, and record the samples in
# tests/fixtures/pickles anew. A new field only needs a default on its class.
PICKLE_VERSION = 1

State = tuple[int, dict[str, Any], dict[str, Any]]


def check_version(owner: object, version: int) -> None:
    if version > PICKLE_VERSION:
        raise UnsupportedError(
            f"this {type(owner).__name__} was pickled in version {version}, and this fluidc reads "
            f"up to version {PICKLE_VERSION}. Upgrade fluidc"
        )


class Versioned:
    """Pickles the attributes in `_STORED`, under their names without a leading underscore."""

    _STORED: ClassVar[tuple[str, ...]] = ()
    # Attributes that can be computed again. Pickles and copies leave them out.
    _TRANSIENT: ClassVar[tuple[str, ...]] = ()

    def __getstate__(self) -> State:
        fields = {name.lstrip("_"): getattr(self, name) for name in self._STORED}
        own = self._STORED + self._TRANSIENT
        added = {name: value for name, value in vars(self).items() if name not in own}
        return PICKLE_VERSION, fields, added

    def __setstate__(self, state: State | dict[str, Any]) -> None:
        # Programs are full of cycles, so the objects in `state` may still be empty here.
        if isinstance(state, dict):
            state = self._from_unversioned(dict(state))
        check_version(self, state[0])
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
        return PICKLE_VERSION, fields, attributes

    def __copy__(self) -> Self:
        """Quicker than a round trip through the state, which matters to `Program.clone`."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        for name in self._TRANSIENT:
            vars(twin).pop(name, None)
        return twin
