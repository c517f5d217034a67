"""Pickles of every version open whole, and compute what they did when they were written."""

import io
import pickle
import runpy
import zipfile
from pathlib import Path

import numpy as np
import pytest

import fluidc as fluid
from fluidc.fluid_api.execution.attached import RANK
from fluidc.fluid_api.programs import pickling

FOLDER = Path(__file__).parent.parent / "fixtures" / "pickles"
SAMPLES = runpy.run_path(str(FOLDER / "record.py"))["read_samples"]()
VERSIONS = ["unversioned", *(f"version_{n + 1}" for n in range(pickling.PICKLE_VERSION))]


def names_in(version):
    with zipfile.ZipFile(FOLDER / f"{version}.zip") as archive:
        return [name for name in SAMPLES if f"{name}.pickle" in archive.namelist()]


def stored(version, name):
    with zipfile.ZipFile(FOLDER / f"{version}.zip") as archive:
        return archive.read(name)


def test_each_version_since_the_first_release_has_every_sample():
    assert all(names_in(version) == list(SAMPLES) for version in VERSIONS[1:])


@pytest.mark.parametrize(("version", "name"), [(v, n) for v in VERSIONS for n in names_in(v)])
def test_a_stored_pickle_computes_the_same(version, name):
    _, use = SAMPLES[name]
    results = use(*pickle.loads(stored(version, f"{name}.pickle")))
    expected = np.load(io.BytesIO(stored(version, f"{name}.npz"))).values()
    for result, wanted in zip(results, expected, strict=True):
        result = np.asarray(result)
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind == "f":
            # Other instruction sets round otherwise.
            np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-6)
        else:
            np.testing.assert_array_equal(result, wanted)


def test_what_the_first_release_lacked_gets_its_default():
    loss, _, startup, scope, *_ = pickle.loads(stored("unversioned", "training.pickle"))
    assert (startup.is_startup, RANK.get(startup), scope.random_step) == (None, 0, 2)
    # No attribute of the old layout is taken for one of the user's.
    assert [each.__getstate__()[2] for each in (loss, loss.block, startup, scope)] == [{}] * 4


def test_a_newer_version_is_refused():
    loss, weight, startup, scope, *_ = pickle.loads(stored("version_1", "training.pickle"))
    predictor, *_ = pickle.loads(stored("version_1", "predictor.pickle"))
    parts = loss, weight, loss.block, loss.block.ops[0]
    for each in (*parts, startup, scope, fluid.LoDTensor(), predictor):
        assert each.__getstate__()[0] == pickling.PICKLE_VERSION
        with pytest.raises(NotImplementedError, match=r"pickled in version 99.*Upgrade fluidc"):
            each.__setstate__((99, "of another form"))
