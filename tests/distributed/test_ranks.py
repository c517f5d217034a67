"""Real MPI ranks on this machine."""

import functools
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
from fluidc.graph_compiler.ops.optim import collectives

SEARCHED = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
MPIEXEC = shutil.which("mpiexec", path=SEARCHED)

pytestmark = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and mpiexec"
)


# Shared memory only. The rest lets Open MPI run as the tests do: maybe as root, on few cores.
OPEN_MPI_SETTINGS = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


@functools.cache
def is_hydra():
    return "HYDRA" in subprocess.run([MPIEXEC, "--version"], capture_output=True, text=True).stdout


def run_ranks(arguments, folder, ranks=2, options=(), **variables):
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    folders = [str(Path(fluidc.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    if not is_hydra():
        options = ["--oversubscribe", "--bind-to", "none", *options]
        environment |= OPEN_MPI_SETTINGS
    return subprocess.run(
        [MPIEXEC, *options, "-n", str(ranks), sys.executable, *map(str, arguments)],
        cwd=folder,
        env={**environment, "MPIEXEC_TIMEOUT": "150", **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )


def launch(job, folder, ranks=2, script=rank_jobs.__file__, **settings):
    return run_ranks([script, job, folder], folder, ranks, **settings)


def results_of(job, folder, ranks=2, **settings):
    finished = launch(job, folder, ranks, **settings)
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


def test_every_exchange_travels_in_pieces(tmp_path):
    sparse = rank_jobs.Tagger().train()
    dense = rank_jobs.Tagger(optimizer="adam", sparse=False).train()
    for result in results_of("in pieces", tmp_path, 3):
        assert result["largest"] == 68
        for variant, expected in {"sparse": sparse, "dense": dense}.items():
            for name, value in expected.items():
                np.testing.assert_allclose(result[variant][name], value, rtol=1e-9, err_msg=name)
        assert result["sum"].tolist() == result["numbers"] + list(range(60, 300, 3))
        assert result["broadcast"] == [0, *range(100)]
        assert result["rows"][0].tolist() == [[1] * 3] * 7 + [[2] * 3] * 14
        assert result["rows"][1].shape == (0, 2)


def test_ranks_join_when_the_launcher_does_not_state_their_number(tmp_path):
    if not is_hydra():
        pytest.skip("an option of MPICH's launcher")
    options = ["-pmi-port", "-localhost", "127.0.0.1"]
    results = results_of("services", tmp_path, options=options)
    assert [result["identity"] for result in results] == [(0, 2), (1, 2)]
    assert launch("fails early", tmp_path, options=options).returncode != 0


def test_a_helper_process_fails_by_itself(tmp_path):
    assert results_of("helpers", tmp_path) == [([1, 1], 2), ([1, 1, 1, 1, 0], 2)]


@pytest.mark.parametrize("start", ["", "distributed.barrier()"], ids=["without MPI", "with MPI"])
def test_a_pytest_run_that_ends_on_an_expected_failure_passes(tmp_path, start):
    (tmp_path / "test_it.py").write_text(
        f"import pytest\nfrom fluidc import distributed\n{start}\n"
        "@pytest.mark.xfail\ndef test_it(): assert False\n"
    )
    arguments = ["-m", "pytest", "-p", "no:cacheprovider", "test_it.py"]
    finished = run_ranks(arguments, tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert finished.stdout.count("1 xfailed") == 2


def test_a_chosen_thread_count_stays(tmp_path):
    results = results_of("services", tmp_path, OMP_NUM_THREADS="3")
    assert [result["threads"] for result in results] == [3, 3]


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("fails early", "absent.txt"),
        ("fails alone", "absent.txt"),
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


def test_rank_zeros_checkpoint_restores_every_ranks_random_stream(tmp_path):
    results = results_of("resumed with dropout", tmp_path)
    for uninterrupted, resumed in results:
        assert resumed == uninterrupted
        assert resumed[0] != resumed[1]
    assert results[0] != results[1]


def test_the_documented_script_learns(tmp_path):
    page = (Path(__file__).parents[2] / "docs/distributed.md").read_text(encoding="utf-8")
    script = tmp_path / "train.py"
    script.write_text(page.split("```python")[1].split("```")[0])
    assert launch("", tmp_path, script=script).stdout == "loss 0.0000\n"
    assert (tmp_path / "model/final.pdparams").exists()
