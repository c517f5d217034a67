"""Keys for random operators: a run's key is mixed with each loop step and each operator."""

import numpy as np

_MASK = 2**64 - 1


def mix(key: int, number: int) -> int:
    """A new 64-bit key from `key` and `number`: one round of SplitMix64."""
    z = (key + (number + 1) * 0x9E3779B97F4A7C15) & _MASK
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & _MASK
    return z ^ (z >> 31)


def key_for(entropy: int, seed: int) -> int:
    """As in Fluid, an operator with a seed of its own draws the same numbers every time."""
    return mix(seed & _MASK, 0) if seed else entropy


def generator(entropy: int, seed: int = 0) -> "np.random.Generator":
    return np.random.Generator(np.random.PCG64(key_for(entropy, seed)))
