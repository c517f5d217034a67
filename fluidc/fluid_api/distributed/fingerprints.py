"""Telling whether two ranks, or two runs, read the same samples."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

_BYTES = 8


@dataclass(frozen=True)
class Fingerprint:
    """Of some samples. Their order does not count, nor how they are divided into batches."""

    samples: int = 0
    # The sum of the samples' hashes.
    total: int = 0

    def adding(self, samples: Iterable[Any]) -> "Fingerprint":
        count, total = self.samples, self.total
        for sample in samples:
            _add(digest := hashlib.blake2b(digest_size=_BYTES), sample)
            count += 1
            total += int.from_bytes(digest.digest())
        return Fingerprint(count, total % 256**_BYTES)


def _add(digest: Any, value: Any) -> None:
    if isinstance(value, Mapping):
        value = tuple(value.items())
    array = None if isinstance(value, tuple) else _as_array(value)
    if array is not None:
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        digest.update(array.tobytes())
    elif isinstance(value, tuple | list | np.ndarray):
        digest.update(f"[{len(value)}]".encode())
        for part in value:
            _add(digest, part)


def _as_array(value: Any) -> np.ndarray[Any, Any] | None:
    """None for sequences of unequal lengths, and for objects, whose bytes are only addresses."""
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    return None if array.dtype.hasobject else array
