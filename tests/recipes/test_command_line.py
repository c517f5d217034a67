"""The command as a process: pipes, signals and MPI ranks."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from recipe_support import COMMAND, ENVIRONMENT, metrics_of, run, variables_of, write_corpus

import fluidc as fluid

TAGGER = Path(__file__).parents[1] / "fixtures" / "recipes-v1" / "tagger"
SEARCHED = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
MPIEXEC = shutil.which("mpiexec", path=SEARCHED)
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and mpiexec"
)
# The command, but the last rank gets a signal in its 15th step, and saves come at every step.
SIGNALLED = """
import itertools, signal, sys
from fluidc import distributed
from fluidc.trainer import run, steps
from fluidc import cli

step, count = steps.Steps.update, itertools.count(1)

def signalled_step(*arguments):
    if next(count) == 15 and distributed.rank() == distributed.world_size() - 1:
        signal.raise_signal(int(sys.argv[1]))
    return step(*arguments)

steps.Steps.update, run.SECONDS_BETWEEN_CHECKPOINTS = signalled_step, 0
sys.exit(cli.main(sys.argv[2:]))
"""


def finish(*command):
    return subprocess.run(
        list(map(str, command)),
        env={**ENVIRONMENT, "MPIEXEC_TIMEOUT": "100"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_info():
    out = run("info").out
    assert f"fluidc {fluid.__version__}" in out and f"threads: {fluid.get_num_threads()}" in out
    assert "instruction set: " in out and "BLAS: " in out


@pytest.mark.parametrize(
    "option", ["--epochs=0", "--epochs=x", "--seed=-1", "--lr=0", "--lr=nan", "--encoding=hex"]
)
def test_a_bad_option_is_a_usage_error(option):
    with pytest.raises(SystemExit, match="2"):
        run("train", "lm", option)


def test_a_script_keeps_its_traceback(tmp_path):
    (script := tmp_path / "script.py").write_text("raise ValueError('mine')")
    finished = finish(*COMMAND, "run", script)
    assert finished.returncode == 1
    assert "Traceback" in finished.stderr and "ValueError: mine" in finished.stderr


@pytest.mark.parametrize("ending", [signal.SIGPIPE, signal.SIGINT])
def test_tags_stream_until_the_pipe_closes_or_ctrl_c(ending):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        [*COMMAND, "predict", TAGGER],
        env={**ENVIRONMENT, "PYTHONIOENCODING": "ascii"},
        bufsize=0,
        # A test run that was started in the background has inherited "ignore".
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes,
    ) as process:
        process.stdin.write("Zoë left Paris\r\n".encode("utf-8-sig"))
        lines = [process.stdout.readline().decode() for _ in range(4)]
        assert lines == ["Zoë\tB-PER\n", "left\tO\n", "Paris\tB-LOC\n", "\n"]
        if ending == signal.SIGPIPE:
            process.stdout.close()
            process.stdin.write(b"Ada\n")
        else:
            process.send_signal(ending)
        assert (process.wait(60), process.stderr.read()) == (128 + ending, b"")


@needs_mpi
@pytest.mark.parametrize(
    ("recipe", "ending"), [("lm", signal.SIGKILL), ("tagger --crf", signal.SIGINT)]
)
def test_ranks_resume_after_one_is_stopped(tmp_path, recipe, ending):
    name, *options = recipe.split()
    corpus, ranks = write_corpus(name, tmp_path), [MPIEXEC, "-n", 2]
    command = ["train", name, corpus, *options, "--hidden", 8, "--epochs", 2, "--output"]
    whole = finish(*ranks, *COMMAND, *command, tmp_path / "whole")
    assert whole.returncode == 0, whole.stderr
    assert whole.stdout.count("epoch 2/2") == 1
    out = tmp_path / "out"
    assert finish(*ranks, sys.executable, "-c", SIGNALLED, int(ending), *command, out).returncode
    assert not metrics_of(out)["finished"]
    assert finish(*ranks, *COMMAND, *command, out, "--resume").returncode == 0
    assert variables_of(out) == variables_of(tmp_path / "whole")


@needs_mpi
@pytest.mark.parametrize(("recipe", "sentences"), [("lm", 40), ("tagger", 3)])
def test_a_rank_may_be_left_without_data(tmp_path, recipe, sentences):
    corpus, out = write_corpus(recipe, tmp_path, sentences), tmp_path / "out"
    command = ["train", recipe, corpus, "--hidden", 8, "--epochs", 2, "--output", out]
    finished = finish(MPIEXEC, "-n", 4, *COMMAND, *command)
    assert finished.returncode == 0, finished.stderr
    assert 0 < metrics_of(out)["train_loss"] < 10


@needs_mpi
def test_ranks_report_bad_input_once(tmp_path):
    finished = finish(MPIEXEC, "-n", 2, *COMMAND, "train", "lm", tmp_path / "absent")
    assert finished.returncode != 0
    assert finished.stderr.count("No such file") == 1 and "Traceback" not in finished.stderr
