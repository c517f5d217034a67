"""One seed for all that a training script draws."""

import contextlib
import numbers
import random
import sys
from collections.abc import Iterator

import numpy as np

from fluidc.fluid_api import distributed
from fluidc.fluid_api.execution.scope import global_scope
from fluidc.fluid_api.programs.defaults import default_main_program, default_startup_program
from fluidc.fluid_api.programs.program import Program


def seed_everything(seed: int) -> None:
    """Seed initial weights, dropout and shuffling. Call it before anything is drawn.

    It seeds the default programs, every later `Program`, `random`, `numpy.random`, and PyTorch if
    that is imported.

    Args:
        seed: An integer from 0 to `2**32 - 1`.
    """
    if not isinstance(seed, numbers.Integral) or not 0 <= seed < 2**32:
        raise ValueError(f"seed must be an integer from 0 to 2**32 - 1, but is {seed!r}")
    seed = int(seed)
    random.seed(seed)
    np.random.seed(seed)
    if (torch := sys.modules.get("torch")) is not None:
        torch.manual_seed(seed)
    # To a program, a seed of 0 means none.
    Program.first_seed = seed + 1
    default_main_program().random_seed = default_startup_program().random_seed = seed + 1
    global_scope().random_step = 0


@contextlib.contextmanager
def preserved_generators() -> Iterator[None]:
    """Afterwards, `random` and `numpy.random` are as they are now."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def shared_generators() -> Iterator[None]:
    """Inside, `random` and `numpy.random` draw the same on all ranks."""
    if distributed.world_size() == 1:
        yield
        return
    seed = distributed.broadcast(random.getrandbits(64))
    with preserved_generators():
        seed_generators(str(seed))
        yield


def seed_generators(key: str) -> None:
    random.seed(key)
    np.random.seed(random.getrandbits(32))
