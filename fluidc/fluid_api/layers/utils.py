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
    """Whether `seq` is a container, and not a leaf.

    Args:
        seq: Any object. Lists, tuples and dicts are containers; variables, arrays and strings are
            leaves.
    """
    return isinstance(seq, list | tuple | dict)


def _children(nest: Any) -> list[Any]:
    return [nest[key] for key in sorted(nest)] if isinstance(nest, dict) else list(nest)


def flatten(nest: Any) -> list[Any]:
    """The leaves of `nest`, depth first; a dict's come in the order of its sorted keys.

    Args:
        nest: Nested lists, tuples and dicts, or a single leaf.

    Returns:
        A list.

    Example:
        >>> layers.utils.flatten([1, {"b": 2, "a": (3, 4)}])
        [1, 3, 4, 2]
    """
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
    """The inverse of `flatten`: `flat_sequence`, nested like `structure`.

    Args:
        structure: Nested lists, tuples and dicts, or a single leaf. Only its nesting is read.
        flat_sequence: A value for each leaf, in the order of `flatten`. Any other number of them is
            refused.

    Returns:
        New containers of the same types, named tuples included.
    """
    if len(flatten(structure)) != len(flat_sequence):
        raise ValueError(
            f"the structure has {len(flatten(structure))} leaves, not {len(flat_sequence)}"
        )
    return _rebuilt(structure, iter(flat_sequence))


def map_structure(func: Callable[..., Any], *structure: Any) -> Any:
    """`func` of the corresponding leaves of each structure.

    Args:
        func: Takes one leaf of each structure.
        *structure: One or more nests with the same number of leaves, which are paired in the order
            of `flatten`.

    Returns:
        The results, nested like the first structure.

    Example:
        >>> layers.utils.map_structure(max, [1, (5, 3)], [4, (2, 6)])
        [4, (5, 6)]
    """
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
    """Raise unless both are nested alike. The leaves themselves are not compared.

    Args:
        nest1, nest2: Nested lists, tuples and dicts, or single leaves.
        check_types: Whether a list is unlike a tuple.

    Raises:
        ValueError: The nesting, a length or a dict's keys differ.
        TypeError: With `check_types`, only the types of the sequences differ.
    """
    for strict, error in ((False, ValueError), (check_types, TypeError)):
        first, second = outline(nest1, strict), outline(nest2, strict)
        if first != second:
            raise error(f"the structures differ: {first} and {second}")
