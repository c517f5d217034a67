import subprocess
import sys

import pytest
from saved_models import PADDLE_MODELS

from fluidc import cli

LAUNCHER = """
import argparse, sys
from fluidc.fluid_api.compat.commands import add_commands
add_commands((parser := argparse.ArgumentParser()).add_subparsers())
sys.exit((args := parser.parse_args()).handler(args))
"""
SCRIPT = """
import sys, neighbour
import paddle.fluid as fluid
from paddle.fluid.layers.nn import fc
print(__name__, fluid.__name__, sys.argv[1:])
sys.exit(3)
"""


def command(*words):
    assert cli.main(list(map(str, words))) == 0


@pytest.mark.parametrize("start", [["old.py"], ["-m", "old"]])
def test_run_gives_a_script_paddle_and_its_arguments(tmp_path, start):
    (tmp_path / "old.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").touch()
    options = ["--help", "-m", "x"]
    words = [sys.executable, "-P", "-c", LAUNCHER, "run", *start, *options]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, f"__main__ fluidc {options}\n"), done.stderr


@pytest.mark.parametrize("words", [[], ["-m"], ["absent.py"]])
def test_run_needs_something_to_run(words):
    with pytest.raises(SystemExit, match="2"):
        command("run", *words)


def test_inspect_lists_a_model(capsys):
    command("inspect", PADDLE_MODELS / "crf_tagger")
    printed = capsys.readouterr().out
    for line in ("words: int64[-1, 1] lod_level=1", "transitions: float32[6, 4]", "gru: 2"):
        assert f"  {line}\n" in printed


def test_export_writes_a_file(tmp_path):
    # Without the package, plain "onnx" would find the folder tests/onnx.
    pytest.importorskip("onnx.checker")
    import onnx

    files = ["--model-filename", "model", "--params-filename", "params"]
    command("export", PADDLE_MODELS / "lstm_combined", tmp_path / "out.onnx", *files)
    command("export", PADDLE_MODELS / "crf_tagger", tmp_path / "b.onnx", "--output-names", "a", "b")
    assert [x.name for x in onnx.load(tmp_path / "b.onnx").graph.output] == ["a", "b"]
    assert [x.name for x in onnx.load(tmp_path / "out.onnx").graph.input] == ["ids", "lengths"]
