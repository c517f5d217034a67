"""The `fluidc` commands in the manual's shell examples run, in the order given."""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from recipe_support import ENVIRONMENT, run, tagged_sentences, write_corpus

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "docs/recipes.md", *sorted((ROOT / "docs").glob("*.md"))]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
COMMAND = re.compile(
    r"(?:\.venv/bin/)?fluidc (?=train|predict|evaluate|export|quantize|inspect|info)"
)


def documented_commands():
    blocks = (
        b for p in PAGES for b in re.findall(r"^```sh\n(.*?)^```", p.read_text(), re.S | re.M)
    )
    lines = (line.partition("#")[0] for block in blocks for line in block.splitlines())
    parts = (part.strip() for line in lines for part in line.split("&&"))
    commands = (COMMAND.sub("fluidc ", part) for part in parts if COMMAND.search(part))
    return list(dict.fromkeys(commands))


def write_voice_detector():
    """A stand-in with the inputs of Silero's."""
    parser = pytest.importorskip("onnx.parser")
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        detector (float[batch, time] input, float[2, batch, 128] state, int64 sr)
            => (float[2, batch, 128] stateN) { stateN = Tanh(state) }
    """)
    Path("silero_vad.onnx").write_bytes(model.SerializeToString())


def run_here(command, monkeypatch):
    """`[echo TEXT |] fluidc ...`, without the cost of a new process."""
    echo, _, command = command.rpartition("|")
    text = " ".join(shlex.split(echo)[1:]) + "\n"
    stdin = io.TextIOWrapper(io.BufferedReader(io.BytesIO(text.encode())))
    monkeypatch.setattr(sys, "stdin", stdin)
    outcome = run(*shlex.split(command)[1:])
    assert outcome.status == 0, f"{command}: {outcome.err}"


def run_in_shell(command):
    done = subprocess.run(
        COMMAND.sub(f'"{sys.executable}" -m fluidc ', command),
        shell=True,
        env={**ENVIRONMENT, "PATH": PATH},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{command}: {done.stderr}"


@pytest.mark.parametrize("launcher", ["", "mpiexec"], ids=["one process", "ranks"])
def test_commands_run(tmp_path, monkeypatch, launcher):
    monkeypatch.chdir(tmp_path)
    if launcher and not shutil.which(launcher, path=PATH):
        pytest.skip("MPI is not installed")
    commands = [c for c in documented_commands() if ("mpiexec" in c) == bool(launcher)]
    assert commands
    write_corpus("lm", tmp_path).rename("book.txt")
    write_voice_detector()
    conllu = "\n".join(
        "".join(f"{i}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n" for i, (word, tag) in enumerate(row, 1))
        for row in tagged_sentences(40)
    )
    for name in ("train.conllu", "dev.conllu"):
        (tmp_path / name).write_text(conllu, encoding="utf-8")
    for command in commands:
        command += " --epochs 1 --hidden 8" if " train " in command else ""
        command = command.replace("MODEL_DIR", "fluidc-tagger")
        if launcher:
            run_in_shell(command)
        else:
            run_here(command, monkeypatch)
