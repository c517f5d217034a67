"""JSON files that name their format and version, and hold checksums of themselves and of others.

Errors speak of the file as "it". `Snapshot.open` puts its path in front.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from fluidc.fluid_api.io import checksums
from fluidc.fluid_api.io.disk import Writer
from fluidc.fluid_api.io.folders import Files
from fluidc.fluid_api.io.snapshots import Snapshot

Entries = TypeVar("Entries")


def json_writer(format: str, version: int, entries: Mapping[str, Any]) -> Writer:
    whole = checksums.with_checksum({"format": format, "version": version, **entries})
    # A lone surrogate, as in a badly decoded word, becomes the escape that JSON has for it.
    data = (json.dumps(whole, indent=1, ensure_ascii=False) + "\n").encode(
        errors="backslashreplace"
    )
    return lambda file: file.write(data)


def parse_json(data: bytes, format: str, newest: int, checksummed_from: int) -> dict[str, Any]:
    """The entries, with `version` but without `format` and the checksum."""
    try:
        entries = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is damaged, or is not JSON: {error}") from None
    if not isinstance(entries, dict) or entries.get("format") != format:
        raise ValueError(f"it is damaged, or is not a {format} file")
    version = entries.get("version")
    if type(version) is not int or version < 1:
        raise ValueError("it is damaged: its version is not a number from 1")
    if version > newest:
        raise ValueError(
            f"it has format version {version}, but this fluidc reads only up to {newest}; "
            "upgrade fluidc"
        )
    if version >= checksummed_from or checksums.JSON_KEY in entries:
        entries = checksums.verified_entries(entries)
    return {key: value for key, value in entries.items() if key != "format"}


def validated(kind: type[Entries], entries: Any) -> Entries:
    """An instance of the dataclass `kind`. Entries that it has no field for are passed over."""
    import pydantic

    try:
        return pydantic.TypeAdapter(kind).validate_python(entries)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))[:60]
        problem = first["msg"].removeprefix("Value error, ")
        raise ValueError(f"it is damaged: {f'{place}: ' if place else ''}{problem}") from None


def checksums_of(files: Files) -> dict[str, str]:
    return {name: checksums.checksum_of_writer(writer) for name, writer in files.items() if writer}


def verify_files(files: Snapshot, names: Iterable[str], expected: Mapping[str, str]) -> None:
    """Refuse any of these files that has a checksum in `expected`, and is missing or differs."""
    for name in filter(expected.__contains__, names):
        with files.open(name) as file:
            checksums.verify(checksums.checksum_of_file(file), expected[name])
