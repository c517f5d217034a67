import errno
import importlib.util
import itertools
import json
import math
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from recipe_support import error_of, metrics_of, record_of, run, variables_of, write_corpus

import fluidc as fluid
from fluidc import cli
from fluidc.fitting.loop import claimed
from fluidc.recipes import language_model
from fluidc.recipes.recipe import Model
from fluidc.recipes.trainer import train

FIXTURES = Path(__file__).parents[1] / "fixtures" / "recipes-v1"
TAGGED = "Mary\tB-PER\nAnn\tI-PER\nsaw\tO\n北京\tB-LOC\n\nZoë\tB-PER\nleft\tO\nParis\tB-LOC\n\n"
EACH_MODEL = pytest.mark.parametrize("recipe", ["lm", "tagger", "tagger --crf"])


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    Path("words").write_text("Mary Ann\tsaw 北京\n\n Zoë left Paris", encoding="utf-8")
    if "plot" not in request.node.name:
        monkeypatch.setitem(sys.modules, "matplotlib.figure", None)


def training(recipe, output="out", epochs=2):
    name, *options = recipe.split()
    corpus = write_corpus(name, Path())
    return ["train", name, corpus, "--output", output, "--hidden", 16, "--epochs", epochs, *options]


def test_a_language_model_learns_and_plots():
    status, out, err = run(*training("lm", epochs=20))
    assert status == 0 and "Sample:" in out
    assert "loss" in err and "chars/s" in err and "left" in err
    assert metrics_of(Path("out"))["valid_bits_per_char"] < 1.5
    if importlib.util.find_spec("matplotlib"):
        assert Path("out/loss.png").read_bytes().startswith(b"\x89PNG")
    Path("prompt").write_text("☃\nAda saw New Y\r\n", encoding="utf-8")
    assert run("predict", "out", "prompt", "--temperature", 0, "--length", 3).out == (
        "☃\nAda saw New York\n"
    )
    samples = [run("predict", "out", "prompt", "--seed", seed).out for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]


def test_bits_per_char_are_those_of_reading_the_last_tenth():
    text = write_corpus("lm", Path()).read_text(encoding="utf-8") + "☃☂"
    Path("text").write_text(text, encoding="utf-8")
    run("train", "lm", "text", "--hidden", 16, "--epochs", 2)
    out = Path("fluidc-lm")
    characters = record_of(out)["vocabulary"]["characters"]
    ids = language_model.encode(text[-(len(text) // 10) - 1 :], characters).astype(np.int64)
    executor = fluid.Executor()
    program, _, outputs = fluid.io.load_inference_model(out, executor)
    feed = {"characters": ids[None, :-1], "state": np.zeros((1, 16), np.float32)}
    logits = executor.run(program, feed, outputs)[0][0]
    nats = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), ids[1:]]
    # Each of the two unknown characters takes one more bit to tell from the other.
    expected = (nats.sum() / math.log(2) + 2) / len(nats)
    assert metrics_of(out)["valid_bits_per_char"] == pytest.approx(expected, rel=1e-4)


def test_without_a_text_the_python_reference_is_used(monkeypatch):
    reference = language_model.python_reference()
    assert len(reference) > 100_000
    monkeypatch.setattr(language_model, "python_reference", lambda: reference[:3000])
    assert "reference manual: 2,700" in run("train", "lm", "--hidden", 8, "--epochs", 1).out


def test_a_text_trains_alike_however_it_was_saved():
    command = training("lm")
    run(*command)
    plain = variables_of(Path("out"))
    text = command[2].read_text(encoding="utf-8")
    command[2].write_bytes(text.replace("\n", "\r\n").replace("ë", "e\u0308").encode("utf-16"))
    assert run(*command).status == 0
    assert variables_of(Path("out")) == plain


@pytest.mark.parametrize("recipe", ["tagger", "tagger --crf"])
def test_a_tagger_learns(recipe):
    assert run(*training(recipe, epochs=5)).status == 0
    metrics = metrics_of(Path("out"))
    assert (metrics["dev_accuracy"], metrics["dev_chunk_f1"]) == (1, 1)
    assert run("predict", "out", "words").out == TAGGED
    assert "for a language model" in error_of("predict", "out", "words", "--length", 3)


def test_scores_on_a_dev_file_with_a_new_tag():
    Path("dev").write_text(TAGGED.replace("Paris\tB-LOC", "Paris\tB-ORG"), encoding="utf-8")
    run(*training("tagger", epochs=5), "--dev", "dev")
    metrics = metrics_of(Path("out"))
    assert (metrics["dev_accuracy"], metrics["dev_chunk_f1"]) == (6 / 7, 3 / 4)


@pytest.mark.parametrize("recipe", ["lm", "tagger"])
def test_the_folder_is_an_inference_model(recipe):
    run(*training(recipe, epochs=1))
    assert "weights/embedding" in run("inspect", "out").out
    # Without the package, plain "onnx" would find the folder tests/onnx.
    pytest.importorskip("onnx.checker")
    assert run("export", "out", "out.onnx").status == 0


@EACH_MODEL
def test_resuming_after_ctrl_c_equals_unbroken_training(recipe, monkeypatch):
    run(*training(recipe, "whole"))
    step, steps = Model.step, []

    def interrupted_step(*arguments):
        steps.append(None)
        if len(steps) == 3:
            signal.raise_signal(signal.SIGINT)
        return step(*arguments)

    monkeypatch.setattr(Model, "step", interrupted_step)
    status, out, _ = run(*training(recipe))
    assert status == 130 and "--resume" in out
    assert len(record_of(Path("out"))["losses"]) == 3
    assert run(*training(recipe)[:5], "--resume").status == 0
    assert variables_of(Path("out")) == variables_of(Path("whole"))
    assert metrics_of(Path("out"))["history"] == metrics_of(Path("whole"))["history"]
    assert "Nothing is left" in run(*training(recipe), "--resume").out


def keep_best(monkeypatch, is_given=True):
    """Ask for the best epoch, by a measure that the first one wins."""

    def train_with_option(corpus_type, args):
        monkeypatch.setattr(
            corpus_type, "quality", lambda self, scores: scores["train_loss"], raising=False
        )
        args.keep_best = is_given
        return train(corpus_type, args)

    monkeypatch.setattr(cli, "train", train_with_option)


def weights_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder, "weights").iterdir()}


def interrupt_after_an_epoch(monkeypatch, folder, steps):
    step, count = Model.step, itertools.count(1)

    def interrupted_step(*arguments):
        if record_of(Path(folder))["history"] and next(count) == steps:
            signal.raise_signal(signal.SIGINT)
        return step(*arguments)

    monkeypatch.setattr(Model, "step", interrupted_step)


@pytest.mark.parametrize("recipe", ["lm", "tagger"])
def test_the_best_epoch_predicts_and_the_last_resumes(recipe, monkeypatch):
    keep_best(monkeypatch, is_given=False)
    run(*training(recipe, "plain"))
    keep_best(monkeypatch)
    after_first, evaluated = {}, fluid.Executor.run

    def note_first_epoch(*arguments, **options):
        is_saved = Path("out/recipe.json").exists() and record_of(Path("out"))["history"]
        if is_saved and not after_first:
            after_first.update(weights=weights_of("out"), state=variables_of(Path("out")))
        return evaluated(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(fluid.Executor, "run", note_first_epoch)
        interrupt_after_an_epoch(patch, "out", 2)
        assert run(*training(recipe)).status == 130
    # Like any option, it keeps its value when it is left out.
    keep_best(monkeypatch, is_given=False)
    assert "Kept epoch 1" in run(*training(recipe), "--resume").out
    out = Path("out")
    last = out / record_of(out)["state"] / "last" / "variables"
    assert last.read_bytes() == variables_of(Path("plain"))
    assert weights_of(out) == after_first["weights"] != weights_of("plain")
    assert variables_of(out) == after_first["state"]
    metrics = metrics_of(out)
    assert metrics["best_epoch"] == 1 and metrics["history"] == metrics_of(Path("plain"))["history"]
    assert metrics["train_loss"] == metrics["history"][0]["train_loss"]
    assert run("predict", "out", "words").status == 0
    run(*training(recipe, epochs=1))
    assert not last.exists()


def test_the_best_epoch_can_be_asked_for_on_resuming(monkeypatch):
    keep_best(monkeypatch, is_given=False)
    run(*training("lm", epochs=1))
    first = weights_of("out")
    keep_best(monkeypatch)
    assert "Kept epoch 1" in run(*training("lm"), "--resume").out
    assert weights_of("out") == first and metrics_of(Path("out"))["epochs"] == 2


def test_a_stored_folder_with_a_best_epoch_resumes(monkeypatch):
    shutil.copytree(FIXTURES / "lm-best", "out")
    best = variables_of(Path("out"))
    keep_best(monkeypatch, is_given=False)
    command = ["train", "lm", FIXTURES / "lm.txt", "--output", "out", "--resume", "--epochs", 3]
    assert "Kept epoch 1" in run(*command).out
    assert variables_of(Path("out")) == best and metrics_of(Path("out"))["epochs"] == 3


class Killed(BaseException):
    pass


def test_a_kill_at_any_rename_leaves_a_checkpoint_or_a_usable_folder(monkeypatch):
    run(*training("lm", "whole", 1))
    replace, renames = os.replace, []

    def failing_replace(*arguments):
        renames.append(Path(arguments[1]).parent.name)
        if len(renames) == fatal:
            raise Killed
        replace(*arguments)

    monkeypatch.setattr(os, "replace", failing_replace)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    fatal = 0
    run(*training("lm", "counted", 1))
    # The first save, and the one that replaces it, but not each weight's file.
    for fatal in [n for n, name in enumerate(renames, 1) if "weights" not in name]:
        renames.clear()
        out = Path(f"out{fatal}")
        with pytest.raises(Killed):
            run(*training("lm", out, 1))
        resume = ["--resume"] * (out / "recipe.json").exists()
        assert run(*training("lm", out, 1), *resume).status == 0
        assert variables_of(out) == variables_of(Path("whole"))
        assert len(list(out.glob("training-state-*"))) == 1


def test_a_failed_save_keeps_the_record_the_state_and_the_model(monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}

    def failing_replace(source, target):
        if Path(target).name == "recipe.json":
            raise PermissionError(errno.EPERM, "Operation not permitted")
        replace(source, target)

    run(*training("tagger --crf", epochs=1))
    before, replace = contents(), os.replace
    monkeypatch.setattr(os, "replace", failing_replace)
    assert "recipe.json" in error_of(*training("lm", epochs=1))
    assert contents() == before


def test_a_folder_of_version_1_that_was_killed_in_a_save_resumes():
    shutil.copytree(FIXTURES / "lm", "out")
    Path("out/training-state-33/.fluidc-save").mkdir(parents=True)
    Path("out/training-state-33/.fluidc-save/0").write_bytes(b"half")
    assert run("train", "lm", FIXTURES / "lm.txt", "--output", "out", "--resume").status == 0
    assert [path.name for path in Path("out").glob("training-state-*")] == ["training-state-32"]


def test_training_again_starts_afresh():
    run(*training("tagger --crf"))
    assert run(*training("lm", epochs=1)).status == 0
    assert metrics_of(Path("out"))["epochs"] == 1
    assert not Path("out/weights/transitions").exists()


def test_resuming_something_else_is_refused():
    assert "no such folder" in error_of(*training("lm"), "--resume")
    run(*(command := training("lm")))
    before = record_of(Path("out"))
    assert "holds the recipe 'lm'" in error_of(*training("tagger"), "--resume")
    assert "--hidden was 16, not 8" in error_of(*command, "--resume", "--hidden", 8)
    assert "past --epochs 1" in error_of(*command, "--resume", "--epochs", 1)
    write_corpus("lm", Path(), sentences=151)
    assert "other data" in error_of(*command, "--resume")
    assert record_of(Path("out")) == before


def test_a_folder_in_other_use_is_left_alone():
    with claimed(Path("out")):
        assert "another run" in error_of(*training("lm"))
    Path("out/metrics.json").write_text("mine")
    assert "did not write" in error_of(*training("lm"))
    assert Path("out/metrics.json").read_text() == "mine"
    assert "no recipe.json" in error_of("predict", "out", "words")


@pytest.mark.parametrize(
    ("recipe", "content", "message"),
    [
        ("lm", None, "data: No such file"),
        ("lm", b"", "but got 0"),
        ("lm", b"hello\n", "but got 5"),
        ("lm", bytes(range(256)) * 9, "data:2: this is not UTF-8"),
        ("tagger", b"a X\nb Y\n\nc\n", "data:4: expected 2 columns"),
        ("tagger", b"a X\nb Y\n", "none to hold out"),
        ("tagger", b"a _\n\nb _\n", "every word has the tag '_'"),
        ("tagger", b"O a\nO b\n\nO c\n", "the word must come first"),
    ],
)
def test_bad_data_gets_one_line_and_no_folder(recipe, content, message):
    if content is not None:
        Path("data").write_bytes(content)
    assert message in error_of("train", recipe, "data", "--output", "out")
    assert not Path("out").exists()


@pytest.mark.parametrize("recipe", ["lm", "tagger"])
def test_a_folder_of_version_1_predicts_and_resumes(recipe):
    shutil.copytree(FIXTURES / recipe, "out")
    options = ["--temperature", 0, "--length", 1] if recipe == "lm" else []
    expected = Path("words").read_text(encoding="utf-8") + "\n\n" if options else TAGGED
    assert run("predict", "out", "words", *options).out == expected
    earlier = record_of(Path("out"))["history"]
    command = ["train", recipe, FIXTURES / f"{recipe}.txt", "--output", "out", "--resume"]
    assert run(*command).status == 0
    later = record_of(Path("out"))["history"]
    assert later[: len(earlier)] == earlier and len(later) > len(earlier)
    assert later[-1]["scores"]["train_loss"] < 1.2 * earlier[-1]["scores"]["train_loss"]


@pytest.mark.parametrize(("prompt", "temperature"), [("", 0.7), ("Ada saw", 4.0)])
def test_a_sample_is_what_the_saved_model_gives_one_character_at_a_time(prompt, temperature):
    run(*training("lm"))
    characters = record_of(Path("out"))["vocabulary"]["characters"]
    stream = fluid.Stream.from_model("out")
    random, length = np.random.default_rng(5), language_model.CHARACTERS_PER_RUN + 9
    text = unread = "\n" + prompt
    for _ in range(length):
        logits, _ = stream.step({"characters": [[characters.index(c) + 1 for c in unread]]})
        scores = logits[0, -1, 1:] + temperature * random.gumbel(size=len(characters))
        text += (unread := characters[scores.argmax()])
    Path("prompt").write_text(prompt)
    options = ["--length", length, "--temperature", temperature, "--seed", 5]
    assert run("predict", "out", "prompt", *options).out == text[1:] + "\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2.*upgrade"),
        ({"format": "cake"}, "not a file that"),
        ({"state": "../elsewhere"}, "damaged"),
        ({"epochs": None}, "damaged"),
        ({"settings": {}}, "damaged"),
        ({"vocabulary": {"characters": ["a"]}}, "cannot load"),
    ],
)
def test_a_newer_or_damaged_folder_is_refused(change, message):
    shutil.copytree(FIXTURES / "lm", "out")
    Path("out/recipe.json").write_text(json.dumps(record_of(Path("out")) | change))
    assert re.search(message, error_of("predict", "out", "words"))
