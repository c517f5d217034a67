"""Giving the core's classes and modules the further names that Fluid's have."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def members_of(owner: Any) -> Callable[[type[T]], type[T]]:
    """Copies the decorated class's members to `owner`, whose own ones come first."""

    def copy(source: type[T]) -> type[T]:
        for name, member in vars(source).items():
            if not name.startswith("__") and name not in vars(owner):
                # A module takes the plain function of a static method.
                setattr(owner, name, member if isinstance(owner, type) else getattr(source, name))
        return source

    return copy


class computed:
    """As a read-only `property`, but a program may still keep a value of its own by that name."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function, self.__doc__ = function, function.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self._function(instance)
