"""The 64-bit keys that random operators draw from.

A key is an int, or in a trace an array of one uint64, since each run has another.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fluidc.runtime import arrays, lines
from fluidc.runtime.tracing import launch

_ALL_BITS = 2**64 - 1


def mix(key: Any, number: Any) -> Any:
    """A new key: one round of SplitMix64. It also takes vectors and matrices of 64-bit numbers."""
    if arrays.is_deferred(key, number):
        key, number = as_array(key), np.array(number) if isinstance(number, int) else number
        mixed = arrays.empty(arrays.broadcast_shapes((1,), key.shape, number.shape), np.uint64)
        matrices = [arrays.broadcast_to(x, mixed.shape) for x in (mixed, key, number)]
        matrices = [x[None] if mixed.ndim == 1 else x for x in matrices]
        launch("mix_keys", matrices[:1], matrices[1:])
        return mixed
    z = (key + ((number + 1) * 0x9E3779B97F4A7C15 & _ALL_BITS)) & _ALL_BITS
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & _ALL_BITS
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & _ALL_BITS
    return z ^ (z >> 31)


def key_for(entropy: Any, seed: int) -> Any:
    """As in Fluid, an operator with a seed of its own draws the same numbers every time."""
    return mix(seed, 0) if seed else entropy


def as_array(key: Any) -> Any:
    return np.array([key], np.uint64) if isinstance(key, int) else key


def uniform(keys: Any, count: int, low: float, high: float) -> Any:
    """For each key, the `count` float64 that NumPy's PCG64 generator gives for `uniform`."""
    if not low <= high:
        raise ValueError(f"min must not exceed max, but they are {low} and {high}")
    keys = arrays.contiguous(as_array(keys))
    draws = arrays.empty((keys.shape[0], count), np.float64)
    launch("uniform", [draws], [keys], numbers=(low, high))
    return draws


def generator(entropy: int, seed: int = 0) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(key_for(entropy, seed)))


def row_keys(key: Any, rows: int, pieces: int = 1, width: int = 0) -> Any:
    """A column of keys for the kernel `dropout_mask`, which draws the same for a row in
    `pieces`.
    """
    keys = arrays.empty((rows, pieces), np.uint64)
    launch("row_keys", [keys], [as_array(key)], (width,))
    return keys.reshape((rows * pieces, 1))


def dropout_mask(like: Any, probability: float, kept: float, key: Any) -> Any:
    """Zero with `probability`, else `kept`. Each entry depends on `key`, its row and its column."""
    mask = arrays.empty(like.shape, like.dtype)
    rows = like.shape[0] if like.ndim else 1
    if mask.size:
        matrix = mask.reshape((rows, mask.size // rows))
        lines.along_lines("dropout_mask", [matrix], [row_keys(key, rows)], (probability, kept))
    return mask
