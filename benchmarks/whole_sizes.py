"""This module is `fluidc/bench/sizes.py`, read by its path: a peer must not import fluidc."""

import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path

_SOURCE = Path(__file__).resolve().parents[1] / "fluidc/bench/sizes.py"
SourceFileLoader(__name__, str(_SOURCE)).exec_module(sys.modules[__name__])
