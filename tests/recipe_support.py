"""Made-up corpora, and ways to run the `fluidc` command."""

import contextlib
import io
import json
import os
import random
import sys
from pathlib import Path
from typing import NamedTuple

import fluidc
from fluidc import cli

COMMAND = [sys.executable, "-m", "fluidc"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(fluidc.__file__).parents[1])}
PEOPLE, PLACES = ["Ada", "Zoë", "Иван", "Mary Ann"], ["Paris", "北京", "New York"]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments):
    """Run the command in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = cli.main(list(map(str, arguments)))
    return Outcome(status, out.getvalue(), err.getvalue())


def error_of(*arguments):
    status, _, err = run(*arguments)
    assert status == 1
    assert err.startswith("fluidc: error: ") and err.count("\n") == 1
    return err


def tagged_sentences(count):
    chance = random.Random(0)

    def name(names, kind):
        words = chance.choice(names).split()
        return [(word, f"{'I' if place else 'B'}-{kind}") for place, word in enumerate(words)]

    return [
        [*name(PEOPLE, "PER"), (chance.choice(["saw", "left"]), "O"), *name(PLACES, "LOC")]
        for _ in range(count)
    ]


def write_corpus(recipe, folder, sentences=150):
    rows = tagged_sentences(sentences)
    if recipe == "lm":
        lines = [" ".join(word for word, _ in row) for row in rows]
    else:
        lines = ["".join(f"{word}\t{tag}\n" for word, tag in row) for row in rows]
    path = folder / f"{recipe}.txt"
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def metrics_of(folder):
    return json.loads((folder / "metrics.json").read_text())


def record_of(folder):
    return json.loads((folder / "recipe.json").read_bytes())


def run_of(folder):
    return json.loads((folder / "training.json").read_bytes())


def variables_of(folder):
    return (folder / "last").read_bytes()
