"""The cases in parity/, against the results that PaddlePaddle 1.8.5 gave."""

import importlib
import sys
from pathlib import Path

import pytest

import fluidc as fluid

ROOT = Path(__file__).parent / "parity"
sys.path[:0] = [str(ROOT), str(ROOT / "cases")]
runner = importlib.import_module("run")

CASES = {
    f"{source.stem}.{name}": function
    for source in sorted((ROOT / "cases").glob("*.py"))
    for name, function in vars(importlib.import_module(source.stem)).items()
    if hasattr(function, "parity")
}


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    module, case = name.split(".")
    expected = runner.load_expected(ROOT / "expected" / f"{module}.npz").get(case)
    outcome = runner.run_case(fluid, CASES[name])
    assert runner.judge(CASES[name], outcome, expected, on_paddle=False) is None
