"""Scopes: where persistable variables live between runs."""

import contextlib
from collections.abc import Iterator

from fluidc.runtime.tensor import LoDTensor


class ScopeVariable:
    """A scope's entry for one name."""

    def __init__(self, tensor: LoDTensor) -> None:
        self._tensor = tensor

    def get_tensor(self) -> LoDTensor:
        return self._tensor


class Scope:
    """Named tensors. A scope made by `new_scope` also sees its parent's."""

    def __init__(self) -> None:
        self._tensors: dict[str, LoDTensor] = {}
        self._parent: Scope | None = None
        # How many seeded runs have drawn random numbers since the startup program ran.
        self._random_step = 0

    def _find(self, name: str) -> LoDTensor | None:
        tensor = self._tensors.get(name)
        return self._parent._find(name) if tensor is None and self._parent else tensor

    def _create(self, name: str) -> LoDTensor:
        tensor = LoDTensor()
        tensor._in_scope = True
        return self._tensors.setdefault(name, tensor)

    def _tensor(self, name: str) -> LoDTensor:
        """The tensor that a write to `name` goes to."""
        return self._find(name) or self._create(name)

    def var(self, name: str) -> ScopeVariable:
        """This scope's own variable `name`, created empty if need be."""
        return ScopeVariable(self._create(name))

    def find_var(self, name: str) -> ScopeVariable | None:
        """The variable `name` of this scope or of a parent; None if there is none."""
        tensor = self._find(name)
        return None if tensor is None else ScopeVariable(tensor)

    def new_scope(self) -> "Scope":
        child = Scope()
        child._parent = self
        return child

    def local_var_names(self) -> list[str]:
        return list(self._tensors)


_current = Scope()


def global_scope() -> Scope:
    """The scope that `Executor.run` uses unless it is given another."""
    return _current


@contextlib.contextmanager
def scope_guard(scope: Scope) -> Iterator[None]:
    """Make `scope` the global scope, for every thread, inside the `with` block."""
    global _current
    if not isinstance(scope, Scope):
        raise TypeError(f"scope must be a Scope, but is a {type(scope).__name__}")
    previous, _current = _current, scope
    try:
        yield
    finally:
        _current = previous
