"""The path, such as `/encoder/layer_1/`, under which operators are being built."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from fluidc.fluid_api.programs.guarded import Guarded

ROOT = "/"


class _NameScope(NamedTuple):
    path: str
    # How often each prefix has been used directly inside it.
    uses: Counter[str]


_current = Guarded("name scope", _NameScope(ROOT, Counter()))


def current_path() -> str:
    return _current.get().path


@contextlib.contextmanager
def name_scope(prefix: str | None = None) -> Iterator[None]:
    """Label the operators built inside, as `op.attr("op_namescope")`. No result depends on it."""
    scope = _current.get()
    if prefix:
        count = scope.uses[prefix]
        scope.uses[prefix] += 1
        label = f"{prefix}_{count}" if count else prefix
        scope = _NameScope(f"{scope.path}{label}/", Counter())
    with _current.guard(scope):
        yield
