"""Scopes: where persistable variables live between runs."""

import contextlib
from collections.abc import Iterator

from fluidc.graph.pickling import State, Versioned
from fluidc.runtime.tensor import LoDTensor


class ScopeVariable:
    """A scope's entry for one name."""

    def __init__(self, tensor: LoDTensor) -> None:
        self._tensor = tensor

    def get_tensor(self) -> LoDTensor:
        return self._tensor


class Scope(Versioned):
    """Named tensors that last from run to run: parameters, and the state of optimizers.

    A program only declares these, so programs that use the same names share their values.

    Example:
        >>> _ = layers.fc(fluid.data("x", [-1, 2]), 1, param_attr="w")
        >>> _ = fluid.Executor().run(fluid.default_startup_program())
        >>> weight = fluid.global_scope().find_var("w").get_tensor()
        >>> weight.set(np.float32([[3], [4]]))
        >>> np.array(weight).tolist()
        [[3.0], [4.0]]
    """

    _STORED = ("tensors", "parent", "random_step", "_depth")

    # How many scopes `new_scope` has put above it.
    _depth = 0

    def __init__(self) -> None:
        self.tensors: dict[str, LoDTensor] = {}
        self.parent: Scope | None = None
        # How many seeded runs have drawn random numbers since the startup program ran.
        self.random_step = 0

    def __getstate__(self) -> State:
        """Pickling parent after parent would recurse once for each. So a scope first lists some of
        those above it, from the top down: as many as the largest power of two in its depth.
        """
        version, fields, added = super().__getstate__()
        above: list[Scope] = []
        scope = self.parent
        while scope is not None and len(above) < self._depth & -self._depth:
            above.append(scope)
            scope = scope.parent
        return version, {"above": above[::-1], **fields}, added

    def find_tensor(self, name: str) -> LoDTensor | None:
        scope = self
        while name not in scope.tensors and scope.parent is not None:
            scope = scope.parent
        return scope.tensors.get(name)

    def _create(self, name: str) -> LoDTensor:
        tensor = LoDTensor()
        tensor._in_scope = True
        return self.tensors.setdefault(name, tensor)

    def tensor_to_write(self, name: str) -> LoDTensor:
        """The tensor that a write to `name` goes to."""
        return self.find_tensor(name) or self._create(name)

    def var(self, name: str) -> ScopeVariable:
        """This scope's own variable `name`, created empty if need be."""
        return ScopeVariable(self._create(name))

    def find_var(self, name: str) -> ScopeVariable | None:
        """The variable `name` of this scope or of a parent; None if there is none.

        Its `get_tensor()` is the LoDTensor that holds the value.
        """
        tensor = self.find_tensor(name)
        return None if tensor is None else ScopeVariable(tensor)

    def new_scope(self) -> "Scope":
        """A child, which sees the variables of this scope as well as its own."""
        child = Scope()
        child.parent, child._depth = self, self._depth + 1
        return child

    def local_var_names(self) -> list[str]:
        """The names of this scope's own variables."""
        return list(self.tensors)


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
