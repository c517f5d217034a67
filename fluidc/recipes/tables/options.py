"""What the user says about a table."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

SEPARATORS = {"tab": "\t", "space": " ", "comma": ",", "semicolon": ";"}


@dataclass
class TableOptions:
    """A column goes by its name, or its number from 1. The file decides what is not given."""

    column: str = ""
    word_column: str = ""
    sentence_column: str = ""
    number_column: str = ""
    separator: str = ""
    # The line with the columns' names, or the last of a title. 0 says that there is none.
    heading: int | None = None
    ragged: bool = False


TABLE_OPTIONS = tuple(field.name for field in fields(TableOptions))


def given_options(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Those among a command's arguments or a model's settings that say something."""
    found = {name: values.get(prefix + name) for name in TABLE_OPTIONS}
    defaults = vars(TableOptions())
    return {name: value for name, value in found.items() if value not in (None, defaults[name])}
