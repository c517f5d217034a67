"""Keys for random operators: a run's key is mixed with each loop step and each operator."""

from typing import Any

import numpy as np

from fluidc._kernels import draws
from fluidc._kernels.dense import mix
from fluidc.graph_compiler.ops.values import Array

__all__ = ["generator", "key_for", "mix", "uniform"]


def key_for(entropy: int, seed: int) -> int:
    """As in Fluid, an operator with a seed of its own draws the same numbers every time."""
    return mix(seed, 0) if seed else entropy


def generator(entropy: int, seed: int = 0) -> "np.random.Generator":
    return np.random.Generator(np.random.PCG64(key_for(entropy, seed)))


def uniform(keys: Any, count: int, low: float, high: float) -> Array:
    """For each key, what its generator's `uniform` gives."""
    if not low <= high:
        raise ValueError(f"min must not exceed max, but they are {low} and {high}")
    return low + (high - low) * draws.uniform(np.array(keys, np.uint64, ndmin=1), count)
