"""Nested lists, tuples and dicts of variables, such as a cell's states."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

__all__ = [
    "assert_same_structure",
    "flatten",
    "is_sequence",
    "map_structure",
    "pack_sequence_as",
]


def is_sequence(seq: Any) -> bool:
    """Whether `seq` is a container, and not a leaf."""
    return isinstance(seq, list | tuple | dict)


def _children(nest: Any) -> list[Any]:
    return [nest[key] for key in sorted(nest)] if isinstance(nest, dict) else list(nest)


def flatten(nest: Any) -> list[Any]:
    """The leaves of `nest`; a dict's come in the order of its sorted keys."""
    if not is_sequence(nest):
        return [nest]
    return [leaf for child in _children(nest) for leaf in flatten(child)]


def _rebuilt(structure: Any, leaves: Iterator[Any]) -> Any:
    if not is_sequence(structure):
        return next(leaves)
    children = [_rebuilt(child, leaves) for child in _children(structure)]
    if isinstance(structure, dict):
        by_key = dict(zip(sorted(structure), children, strict=True))
        return type(structure)((key, by_key[key]) for key in structure)
    kind = type(structure)
    return kind(*children) if hasattr(structure, "_fields") else kind(children)


def pack_sequence_as(structure: Any, flat_sequence: Sequence[Any]) -> Any:
    """The inverse of `flatten`: `flat_sequence`, nested like `structure`."""
    if len(flatten(structure)) != len(flat_sequence):
        raise ValueError(
            f"the structure has {len(flatten(structure))} leaves, not {len(flat_sequence)}"
        )
    return _rebuilt(structure, iter(flat_sequence))


def map_structure(func: Callable[..., Any], *structure: Any) -> Any:
    """`func` of the corresponding leaves of each structure, nested like the first."""
    leaves = zip(*map(flatten, structure), strict=True)
    return pack_sequence_as(structure[0], [func(*arguments) for arguments in leaves])


def outline(nest: Any, check_types: bool = False) -> str:
    """The nesting as text, such as `[x, [x, x]]`."""
    if not is_sequence(nest):
        return "x"
    parts = [outline(child, check_types) for child in _children(nest)]
    if isinstance(nest, dict):
        return "{" + ", ".join(f"{k}: {p}" for k, p in zip(sorted(nest), parts, strict=True)) + "}"
    return f"{type(nest).__name__ if check_types else ''}[{', '.join(parts)}]"


def assert_same_structure(nest1: Any, nest2: Any, check_types: bool = True) -> None:
    """Raise unless both are nested alike; with `check_types`, a list is unlike a tuple."""
    for strict, error in ((False, ValueError), (check_types, TypeError)):
        first, second = outline(nest1, strict), outline(nest2, strict)
        if first != second:
            raise error(f"the structures differ: {first} and {second}")
