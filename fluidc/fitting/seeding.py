"""One seed for all that a training script draws."""

import numbers
import random
import sys

import numpy as np

from fluidc.graph.defaults import default_main_program, default_startup_program
from fluidc.graph.program import Program
from fluidc.runtime.scope import global_scope


def seed_everything(seed: int) -> None:
    """Seed the default programs, every later one, `random`, `numpy.random` and a loaded PyTorch."""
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
