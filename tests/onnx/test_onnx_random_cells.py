"""The random cells of the compiler's tests, exported, and run in onnxruntime or imported again.

The tests take a share of the seeds. For any range of them:

    PYTHONPATH=tests python tests/onnx/test_onnx_random_cells.py 0 3000
"""

import random
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
from onnx_support import expected, fluidc_session, onnx_feed, onnxruntime_session
from random_steps import RandomStep
from regions.test_random_cells import BUILDERS, GivenWithEdges
from support import fresh_state

import fluidc as fluid
from fluidc import layers


class SavableStep(RandomStep):
    def as_numpy_does(self, x):
        """A model file cannot hold the operators that only other front ends use."""
        return x


def check_draw(seed, folder, dtype, runtimes=(onnxruntime_session, fluidc_session)):
    choose = random.Random(seed).choice
    given = GivenWithEdges(dtype, seed, choose(["none", "zeros and ties"]))
    with fresh_state(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        first, second = BUILDERS[seed % len(BUILDERS)](given, SavableStep(seed, dtype), choose)
        given.start()
        # A model cannot be saved with an input that no target depends on.
        program = fluid.default_main_program()
        copies = [layers.assign(program.global_block().var(name)) for name in given.feed]
        fluid.io.save_inference_model(folder, list(given.feed), first + second + copies, None)
        fluid.io.export_onnx(folder, folder / "out.onnx")
        feed, own = onnx_feed(given.feed), expected(folder, given.feed)
        results = [x for session in runtimes for x in session(folder / "out.onnx")(feed)]
        for found, wanted in zip(results, own * len(runtimes), strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            tolerance = 1e-5 if dtype == "float64" else 3e-4
            np.testing.assert_allclose(found, wanted, 0, tolerance * scale, err_msg=f"seed {seed}")


@pytest.mark.parametrize("first", range(0, 120, 10))
def test_random_cells_agree_in_onnxruntime_and_import_again(tmp_path, first):
    for seed in range(first, first + 10):
        runtimes = [onnxruntime_session] + [fluidc_session] * (seed % 5 == 0)
        check_draw(seed, tmp_path / str(seed), "float64" if seed % 2 else "float32", runtimes)


if __name__ == "__main__":
    seeds, failures = range(*map(int, sys.argv[1:])), 0
    for seed in seeds:
        try:
            with tempfile.TemporaryDirectory() as folder:
                check_draw(seed, Path(folder), "float64" if seed % 2 else "float32")
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    print(f"{len(seeds) - failures} passed, {failures} failed")
    sys.exit(bool(failures))
