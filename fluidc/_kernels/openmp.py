"""Letting a wheel use the OpenMP of an installed PyTorch, even if that is imported later.

A Linux wheel bundles libgomp under a name of its own. Beside PyTorch's it would be a second one,
whose idle threads spin on the cores that the other's need. Symbols that were loaded globally come
before a module's own libraries, so it is enough to load PyTorch's first, as PyTorch itself does.
"""

import ctypes
import functools
import importlib.util
import os
import sys
from pathlib import Path


@functools.cache
def share_pytorchs() -> bool:
    """Whether this was the first to load that library, which then has no threads yet."""
    is_bundled = any(Path(__file__).parents[2].glob("fluidc.libs/libgomp*"))
    spec = importlib.util.find_spec("torch") if is_bundled and "torch" not in sys.modules else None
    if spec is None or spec.origin is None:
        return False
    package = Path(spec.origin).parent
    for path in (*package.glob("lib/libgomp*"), *package.parent.glob("torch.libs/libgomp*")):
        # Another package's library of this name would serve PyTorch too.
        if _loads(path.name, os.RTLD_GLOBAL | os.RTLD_NOLOAD):
            return False
        return _loads(str(path), os.RTLD_GLOBAL)
    return False


def _loads(name: str, mode: int) -> bool:
    try:
        ctypes.CDLL(name, mode)
    except OSError:
        return False
    return True
