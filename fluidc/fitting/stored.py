"""JSON files that name their format and version."""

import json
from collections.abc import Mapping
from typing import Any

from fluidc.io.disk import Writer


def json_writer(format: str, version: int, entries: Mapping[str, Any]) -> Writer:
    text = json.dumps({"format": format, "version": version, **entries}, indent=1)
    return lambda file: file.write(f"{text}\n".encode())


def parse_json(data: bytes, format: str, version: int) -> dict[str, Any]:
    """The other entries. Errors speak of the file as "it", for the caller to name."""
    try:
        entries = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON: {error}") from None
    if not isinstance(entries, dict) or entries.pop("format", None) != format:
        raise ValueError(f"it is not a {format} file")
    if (found := entries.pop("version", None)) != version:
        raise ValueError(
            f"it has format version {found}, but this fluidc reads only up to {version}; "
            "upgrade fluidc"
        )
    return entries
