"""Other names for things that still exist, which NumPy and Python have dropped since Fluid 1.8."""

import collections
import collections.abc

import numpy as np

_NUMPY = {
    "int": int,
    "float": float,
    "complex": complex,
    "object": object,
    "str": str,
    "float_": np.float64,
    "string_": np.bytes_,
    "unicode_": np.str_,
    "Inf": np.inf,
    "NINF": -np.inf,
    "NaN": np.nan,
    "product": np.prod,
}
_CONTAINERS = "Callable Iterable Iterator Mapping MutableMapping MutableSequence Sequence Set Sized"


def restore_old_spellings() -> None:
    """Make `np.int`, `collections.Sequence` and the like work in this process."""
    for name, value in _NUMPY.items():
        vars(np).setdefault(name, value)
    for name in _CONTAINERS.split():
        vars(collections).setdefault(name, getattr(collections.abc, name))
