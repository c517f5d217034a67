"""Random numbers in forked workers, which would otherwise all repeat their parent's next ones."""

import gc
import random
import sys
from typing import Any

import numpy as np


class WorkerSeeds:
    """Seeds for one pass. Each library's are drawn from its global generator, so its seed decides.

    With `reaches_objects`, generators such as a dataset's `self.rng` are seeded anew as well.
    """

    def __init__(self, reaches_objects: bool) -> None:
        self._python = random.getrandbits(64)
        self._numpy = int.from_bytes(np.random.bytes(8))
        torch = sys.modules.get("torch")
        self._torch = None if torch is None else torch.randint(2**62, (), device="cpu").item()
        self._objects = _generator_objects() if reaches_objects else []

    def apply(self, worker: int) -> None:
        """Call this in the worker's process."""
        for generator in self._objects:
            # What it would have drawn next keeps it apart from the worker's other generators.
            if isinstance(generator, random.Random):
                generator.seed(f"{self._numpy} {worker} {generator.random()}")
            else:
                seed = [self._numpy, worker, generator.random_raw()]
                generator.state = type(generator)(seed).state
        random.seed(f"{self._python} {worker}")
        np.random.seed(np.random.SeedSequence([self._numpy, worker]).generate_state(4))
        if self._torch is not None:
            sys.modules["torch"].default_generator.manual_seed(self._torch + worker)


def _generator_objects() -> list[Any]:
    # A dataset may reach one through a closure or a global, so only the collector knows them all.
    kinds = {random.Random, *np.random.BitGenerator.__subclasses__()}
    return [each for each in gc.get_objects() if type(each) in kinds]
