"""Keys for random operators: a run's key is mixed with each loop step and each operator."""

import numpy as np

from fluidc._kernels.dense import mix

__all__ = ["generator", "key_for", "mix"]


def key_for(entropy: int, seed: int) -> int:
    """As in Fluid, an operator with a seed of its own draws the same numbers every time."""
    return mix(seed, 0) if seed else entropy


def generator(entropy: int, seed: int = 0) -> "np.random.Generator":
    return np.random.Generator(np.random.PCG64(key_for(entropy, seed)))
