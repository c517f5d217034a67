"""The path, such as `/encoder/layer_1/`, under which operators are being built."""

import contextlib
from collections import Counter
from collections.abc import Iterator

ROOT = "/"

_path = ROOT
# How often each prefix has been used directly inside the current scope.
_uses: Counter[str] = Counter()


def current_path() -> str:
    return _path


@contextlib.contextmanager
def name_scope(prefix: str | None = None) -> Iterator[None]:
    """Label the operators built inside, as `op.attr("op_namescope")`. No result depends on it."""
    global _path, _uses
    outer = _path, _uses
    if prefix:
        _path += f"{prefix}_{_uses[prefix]}/" if _uses[prefix] else f"{prefix}/"
        _uses[prefix] += 1
        _uses = Counter()
    try:
        yield
    finally:
        _path, _uses = outer
