"""The `fluidc` commands in the manual's shell examples run, in the order given."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from recipe_support import ENVIRONMENT, tagged_sentences, write_corpus

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "docs/recipes.md", *sorted((ROOT / "docs").glob("*.md"))]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
COMMAND = re.compile(r"(?:\.venv/bin/)?fluidc (?=train|predict|evaluate|export|inspect|info)")


def documented_commands():
    blocks = (
        b for p in PAGES for b in re.findall(r"^```sh\n(.*?)^```", p.read_text(), re.S | re.M)
    )
    lines = (line.partition("#")[0] for block in blocks for line in block.splitlines())
    parts = (part.strip() for line in lines for part in line.split("&&"))
    commands = (COMMAND.sub("fluidc ", part) for part in parts if COMMAND.search(part))
    return list(dict.fromkeys(commands))


@pytest.mark.parametrize("launcher", ["", "mpiexec"], ids=["one process", "ranks"])
def test_commands_run(tmp_path, launcher):
    if launcher and not shutil.which(launcher, path=PATH):
        pytest.skip("MPI is not installed")
    commands = [c for c in documented_commands() if ("mpiexec" in c) == bool(launcher)]
    assert commands
    text = write_corpus("lm", tmp_path)
    for name in ("book.txt", "ewt.txt"):
        shutil.copy(text, tmp_path / name)
    conllu = "\n".join(
        "".join(f"{i}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n" for i, (word, tag) in enumerate(row, 1))
        for row in tagged_sentences(40)
    )
    for name in ("train.conllu", "dev.conllu"):
        (tmp_path / name).write_text(conllu, encoding="utf-8")
    for command in commands:
        command += " --epochs 1 --hidden 8" if " train " in command else ""
        command = command.replace("MODEL_DIR", "fluidc-tagger")
        done = subprocess.run(
            COMMAND.sub(f'"{sys.executable}" -m fluidc ', command),
            shell=True,
            cwd=tmp_path,
            env={**ENVIRONMENT, "PATH": PATH},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"{command}: {done.stderr}"
