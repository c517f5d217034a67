"""Each kind of file that an earlier fluidc wrote opens, and computes what it did then.

`PYTHONPATH=tests python tests/io/test_stored_files.py NAME.zip` records an archive with the fluidc
that Python finds.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from saved_models import FIXTURES, state, trainer
from support import Given, fresh_state

import fluidc as fluid
from fluidc import layers

ARCHIVES = sorted((FIXTURES / "files").glob("*.zip"))
SIGNAL = np.sin(np.arange(2 * 4 * 8, dtype="float32")).reshape(2, 4, 8)


def write_models(root):
    x = fluid.data("x", [-1, -1, 8])
    hidden, _ = layers.rnn(layers.GRUCell(2), layers.fc(x, 128, 2, act="tanh"))
    Given().start()
    fluid.io.save_inference_model(root / "model", ["x"], [hidden], None)
    fluid.io.quantize_model(root / "model", root / "int8")
    stream = fluid.Stream.from_model(root / "model")
    stream.step({"x": SIGNAL[:, :3]}, ["Zoë", 7])
    stream.reset(["new"])
    stream.save(root / "stream")


def write_checkpoints(root):
    step = trainer()
    step()
    fluid.save(fluid.default_main_program(), root / "pickled")
    fluid.io.save_persistables(None, root / "separate")
    fluid.io.save_persistables(None, root, filename="combined")
    fluid.io.save_persistables(None, root / "interrupted")
    step()
    # The files move, and the process ends before the commit.
    with mock.patch("fluidc.io.folders._commit"), mock.patch("fluidc.io.staging.Staging.settle"):
        fluid.io.save_persistables(None, root / "interrupted")


def run_model(folder):
    program, _, targets = fluid.io.load_inference_model(folder, None)
    return fluid.Executor().run(program, {"x": SIGNAL}, targets)[0]


def resume_streams(root):
    stream = fluid.Stream.from_model(root / "model")
    stream.restore(root / "stream")
    return stream.step({"x": SIGNAL[[0, 1, 1], 3]}, ["Zoë", 7, "new"])[0]


def loaded(load):
    trainer()
    load(fluid.default_main_program())
    values, step = state()
    return np.hstack([*map(np.ravel, values.values()), step])


USES = {
    "model": lambda root: run_model(root / "model"),
    "int8": lambda root: run_model(root / "int8"),
    "stream": resume_streams,
    "pickled": lambda root: loaded(lambda main: fluid.load(main, root / "pickled")),
    "separate": lambda root: loaded(lambda main: fluid.load(main, root / "separate")),
    "combined": lambda root: loaded(
        lambda main: fluid.io.load_persistables(None, root, main, "combined")
    ),
    "interrupted": lambda root: loaded(
        lambda main: fluid.io.load_persistables(None, root / "interrupted", main)
    ),
}


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.stem)
@pytest.mark.parametrize("kind", USES)
def test_a_stored_file_gives_the_same(tmp_path, archive, kind):
    shutil.unpack_archive(archive, tmp_path)
    with np.load(tmp_path / "expected.npz") as expected:
        np.testing.assert_allclose(USES[kind](tmp_path), expected[kind], rtol=1e-5, atol=1e-5)


def record(archive):
    with tempfile.TemporaryDirectory() as folder:
        root, expected = Path(folder), {}
        for write in (write_models, write_checkpoints):
            with fresh_state():
                write(root)
        for kind, use in USES.items():
            with fresh_state():
                expected[kind] = use(root)
        np.savez(root / "expected.npz", **expected)
        shutil.make_archive(str(archive.resolve().with_suffix("")), "zip", root)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
