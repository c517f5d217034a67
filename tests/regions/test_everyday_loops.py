"""The loops of every saved model, example and recipe are compiled, or the reason is listed here."""

import importlib
import re
from pathlib import Path

import pytest
from recipe_support import run, write_corpus

import fluidc as fluid
from fluidc.fluid_api.execution.explain import explain
from fluidc.fluid_api.execution.plan import Plan

TESTS = Path(__file__).parents[1]
EXAMPLES = TESTS.parent / "examples"
MODELS = {
    path.parent.relative_to(TESTS).as_posix(): path
    for name in ("__model__", "model")
    for path in TESTS.rglob(name)
}
NOT_COMPILED = {
    # Paddle spells a step of beam search out, in operators that index across the batch.
    "parity/models/beam_search_decoder": ["general path, because top_k has no compiled form"],
}


def verdicts(report):
    return re.findall(r"^Loop .*?: (compiled|general path.*)", report, re.MULTILINE)


@pytest.mark.parametrize("name", sorted(MODELS))
def test_a_saved_model(name):
    path, exe = MODELS[name], fluid.Executor()
    params = "params" if path.with_name("params").exists() else None
    program, _, targets = fluid.io.load_inference_model(path.parent, exe, path.name, params)
    found = verdicts(exe.explain(program, fetch_list=targets))
    assert [line for line in found if line != "compiled"] == NOT_COMPILED.get(name, [])


@pytest.fixture
def plans(monkeypatch):
    made, make = [], Plan.__init__
    monkeypatch.setattr(Plan, "__init__", lambda *given: make(*given) or made.append(given[0]))
    return made


def check_plans(plans):
    found = {line for plan in plans for line in verdicts(explain(plan, {}))}
    assert found == {"compiled"}


# For each example: a small file, the options that come before its name, and what it imports.
INPUTS = {
    "classify": ("text,label\n" + "".join(f"word {n},{n % 2}\n" for n in range(30)), [], "sklearn"),
    "g2p": (
        "".join(f"{a}{b} A B\n" for a in "abcdefgh" for b in "abcdefgh"),
        ["--hidden=32", "--lexicon"],
        "numpy",
    ),
}


USE_FLUIDC = {p.stem for p in EXAMPLES.glob("*.py") if "import fluidc" in p.read_text("utf-8")}


# The server has no model of its own.
@pytest.mark.parametrize("name", sorted(USE_FLUIDC - {"serve"}))
def test_an_example(name, plans, tmp_path, monkeypatch):
    text, options, package = INPUTS[name]
    pytest.importorskip(package)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(fluid.Program, "first_seed", 0)
    monkeypatch.chdir(tmp_path)
    Path("data.csv").write_text(text)
    importlib.import_module(name).main(["--epochs=1", *options, "data.csv"])
    check_plans(plans)


@pytest.mark.parametrize("recipe", ["lm", "tagger"])
def test_a_recipe(recipe, plans, tmp_path):
    corpus, folder = write_corpus(recipe, tmp_path, 60), tmp_path / "model"
    assert run("train", recipe, corpus, "--output", folder, "--hidden=8", "--epochs=1").status == 0
    (tmp_path / "text").write_text("Ada saw Paris\n")
    assert run("predict", folder, tmp_path / "text").status == 0
    check_plans(plans)


def test_the_forecaster(plans, tmp_path):
    pytest.importorskip("pandas")
    (table := tmp_path / "t.csv").write_text("t,y\n" + "".join(f"{n},{n % 5}\n" for n in range(60)))
    options = ["--time=t", "--target=y", "--horizon=2", "--hidden=8", "--epochs=1"]
    assert run("train", "forecaster", table, "--output", tmp_path / "model", *options).status == 0
    assert run("predict", tmp_path / "model", table).status == 0
    check_plans(plans)
