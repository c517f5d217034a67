"""How a model file encodes the attributes of operators."""

from typing import Any

import numpy as np

from fluidc.errors import UnsupportedError
from fluidc.fluid_api.programs.messages import checked_text

# The field that holds each type of attribute, in the order of the types' numbers.
_FIELDS = (
    "i", "f", "s", "ints", "floats", "strings", "b", "bools",
    "block_idx", "l", "blocks_idx", "longs",
)  # fmt: skip
_SCALAR_FIELDS = {bool: "b", int: "i", float: "f", str: "s"}
_LIST_FIELDS = {bool: "bools", int: "ints", float: "floats", str: "strings"}


def write_attribute(message: Any, name: str, value: Any, kind: type | None = None) -> None:
    """Fill an Attr message. `kind` tells `1` from `1.0`, and gives an empty list a type."""
    is_list = isinstance(value, list | tuple | np.ndarray)
    items = value.ravel().tolist() if isinstance(value, np.ndarray) else value
    items = list(items) if is_list else [items]
    kind = kind or _kind_of(name, items)
    items = [kind(item) for item in items]
    field = (_LIST_FIELDS if is_list else _SCALAR_FIELDS)[kind]
    if name == "sub_block":
        field = "block_idx"
    elif kind is int and not all(-(2**31) <= item < 2**31 for item in items):
        field = "longs" if is_list else "l"
    elif kind is float:
        exact, items = items, _single_precision(items)
        if not np.array_equal(exact, items, equal_nan=True):
            message.doubles.extend(exact)
    message.name, message.type = name, _FIELDS.index(field)
    if is_list:
        getattr(message, field).extend(items)
    else:
        setattr(message, field, items[0])


def read_attribute(message: Any) -> Any:
    if not 0 <= message.type < len(_FIELDS):
        raise ValueError(f"the attribute {message.name!r} has the unknown type {message.type}")
    field = _FIELDS[message.type]
    is_list = field in (*_LIST_FIELDS.values(), "blocks_idx", "longs")
    items = list(getattr(message, field)) if is_list else [getattr(message, field)]
    if field in ("s", "strings"):
        items = list(map(checked_text, items))
    elif message.doubles:
        # Another tool may have changed the value, and left our exact copy of the old one.
        exact = list(message.doubles)
        if field in ("f", "floats") and np.array_equal(_single_precision(exact), items, True):
            items = exact
    return items if is_list else items[0]


def _single_precision(numbers: list[float]) -> list[float]:
    with np.errstate(all="ignore"):
        return np.array(numbers, np.float32).tolist()


def _kind_of(name: str, items: list[Any]) -> type:
    for kind, accepted in (
        (int if not items else bool, bool | np.bool_),
        (int, int | np.integer),
        (float, int | float | np.number),
        (str, str),
    ):
        if all(isinstance(item, accepted) for item in items):
            return kind
    raise UnsupportedError(f"the attribute '{name}' cannot be saved: it holds {items[0]!r}")
