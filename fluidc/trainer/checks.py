"""Checks of the arguments that several public names have in common."""

import numbers
import re
from typing import Any

import numpy as np


def check_count(value: Any, name: str) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} must be an integer of at least 1, but is {value!r}")


def check_reader(reader: Any, name: str) -> None:
    if not callable(reader):
        raise TypeError(
            f"{name} must be a reader, a function that returns the batches of one pass, but is a "
            f"{type(reader).__name__}; see fluid.io.batch and fluid.batch_by_length"
        )


def check_flag(value: Any, name: str) -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but is {value!r}")


def check_score_name(name: Any) -> None:
    """Names head the columns of a CSV file, where a spreadsheet would run `=...` as a formula."""
    if not isinstance(name, str) or not re.fullmatch(r"[^\W\d][\w ./@%()-]*", name):
        raise ValueError(
            f"a score's name must be a letter and then letters, digits, spaces or _./@%()-, "
            f"but is {name!r}"
        )
