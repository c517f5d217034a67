"""Real MPI ranks on this machine."""

import importlib.util
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rank_jobs

import fluidc
from fluidc._kernels import cores
from fluidc.ops import collectives

SEARCHED = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
MPIEXEC = shutil.which("mpiexec", path=SEARCHED)

pytestmark = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and mpiexec"
)


def launch(job, folder, ranks=2, script=rank_jobs.__file__, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    environment["PYTHONPATH"] = str(Path(fluidc.__file__).parents[1])
    return subprocess.run(
        [MPIEXEC, "-n", str(ranks), sys.executable, str(script), job, str(folder)],
        cwd=folder,
        env={**environment, "MPIEXEC_TIMEOUT": "150", **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )


def results_of(job, folder, ranks=2, **variables):
    finished = launch(job, folder, ranks, **variables)
    assert finished.returncode == 0, finished.stderr
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(ranks)]


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_equal_one_process_on_the_joined_batch(tmp_path, ranks, monkeypatch):
    monkeypatch.setattr(collectives, "BUCKET_BYTES", collectives.BUCKET_BYTES)
    first, *others = results_of("training", tmp_path, ranks)
    for variant, expected in rank_jobs.training(tmp_path).items():
        for name, value in expected.items():
            label = f"{variant}: {name}"
            np.testing.assert_allclose(first[variant][name], value, rtol=1e-9, err_msg=label)
            assert np.isfinite(value).all()
            for other in others:
                np.testing.assert_array_equal(other[variant][name], first[variant][name], label)


def test_what_ranks_share_and_what_they_do_not(tmp_path):
    first, second = results_of("services", tmp_path)
    assert (first["identity"], second["identity"]) == ((0, 2), (1, 2))
    for result in (first, second):
        assert result["sums"] == (2**61 + 1, [1, 1])
        assert result["flags"] == (True, False)
        assert result["broadcast"] == {"from": 0}
        assert result["threads"] == max(1, cores.usable_cores() // 2)
    assert (first["lockstep"], second["lockstep"]) == ([[0], [], []], [[1]] * 3)
    assert first["mask"] != second["mask"]
    assert [path.name for path in tmp_path.glob("saved by *")] == ["saved by 0"]


def test_a_chosen_thread_count_stays(tmp_path):
    results = results_of("services", tmp_path, OMP_NUM_THREADS="3")
    assert [result["threads"] for result in results] == [3, 3]


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("fails early", "absent.txt"),
        ("raises", "lookup_table"),
        ("exits", "1 of 2 ranks exited"),
        ("strays", "out of step"),
    ],
)
def test_one_rank_going_wrong_ends_the_job(tmp_path, job, message):
    finished = launch(job, tmp_path)
    assert finished.returncode != 0
    assert message in finished.stderr


def test_a_job_that_lost_a_rank_fails_and_resumes_from_its_checkpoint(tmp_path):
    assert launch("interrupted", tmp_path).returncode != 0
    expected = rank_jobs.Tagger(optimizer="adam").train()
    expected["losses"] = expected["losses"][2:]
    for result in results_of("resumed", tmp_path):
        for name, value in expected.items():
            np.testing.assert_allclose(result[name], value, rtol=1e-9, err_msg=name)


def test_the_documented_script_learns(tmp_path):
    page = (Path(__file__).parents[2] / "docs/distributed.md").read_text(encoding="utf-8")
    script = tmp_path / "train.py"
    script.write_text(page.split("```python")[1].split("```")[0])
    assert launch("", tmp_path, script=script).stdout == "loss 0.0000\n"
    assert (tmp_path / "model/final.pdparams").exists()
