"""Scopes: where persistable variables live between runs."""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from fluidc.fluid_api.execution.tensor import LoDTensor
from fluidc.fluid_api.programs.guarded import Guarded
from fluidc.fluid_api.programs.pickling import State, Versioned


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
    _TRANSIENT = ("initial", "shares")

    # How many scopes `new_scope` has put above it.
    _depth = 0

    def __init__(self) -> None:
        self.tensors: dict[str, LoDTensor] = {}
        self.parent: Scope | None = None
        # How many seeded runs have drawn random numbers since the startup program ran.
        self.random_step = 0

    @cached_property
    def initial(self) -> dict[str, Any]:
        """This and `shares` belong to loaded_models.py, and say where values came from."""
        return {}

    @cached_property
    def shares(self) -> dict[str, Any]:
        return {}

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

    def holder_of(self, name: str) -> "Scope":
        """The nearest scope that has the variable `name`; this one if none has."""
        scope: Scope | None = self
        while scope is not None and name not in scope.tensors:
            scope = scope.parent
        return self if scope is None else scope

    def find_tensor(self, name: str) -> LoDTensor | None:
        return self.holder_of(name).tensors.get(name)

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


SCOPES = Guarded[Scope | str]("scope", Scope())


def global_scope() -> Scope:
    """The scope that `Executor.run` uses unless it is given another."""
    scope = SCOPES.get()
    if isinstance(scope, str):
        raise TypeError(
            f"scope_guard was given the text {scope!r:.60}, which holds no variables. To run, save "
            "or load inside it, give it a fluid.Scope()"
        )
    return scope


@contextlib.contextmanager
def scope_guard(scope: Scope | str) -> Iterator[None]:
    """Make `scope` the global scope inside the `with` block, for this thread or asyncio task.

    Threads that the main thread starts inside the block have it too. As in Fluid, `scope` may be
    a text if the block only builds layers.
    """
    if not isinstance(scope, Scope | str):
        raise TypeError(f"scope must be a Scope, but is a {type(scope).__name__}")
    with SCOPES.guard(scope):
        yield


def private_scope_guard(scope: Scope) -> contextlib.AbstractContextManager[None]:
    """For fluidc's own use, so that the user's other threads go on as before."""
    return SCOPES.guard(scope, is_private=True)
