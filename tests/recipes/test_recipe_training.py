import errno
import importlib.util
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
from recipe_support import error_of, metrics_of, record_of, run, run_of, variables_of, write_corpus

import fluidc as fluid
from fluidc import cli
from fluidc.recipes import language_model
from fluidc.recipes import training as recipe_training
from fluidc.recipes.loading import RECIPES
from fluidc.trainer.guards import claimed
from fluidc.trainer.steps import Steps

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
    assert not err
    assert metrics_of(Path("out"))["chars_per_second"] > 0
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


def test_the_progress_bar_is_for_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert cli.main(list(map(str, training("lm", epochs=1)))) == 0
    assert "step/s" in capsys.readouterr().err


@pytest.mark.parametrize(("recipe", "steps"), [("lm", 1), ("tagger", 3)])
def test_the_rate_and_the_batch_size_apply(recipe, steps, monkeypatch):
    rates, own_feed = [], recipe_training._RecipeTask.own_feed

    def noting(*arguments):
        rates.append((feed := own_feed(*arguments))["learning_rate"].item())
        return feed

    monkeypatch.setattr(recipe_training._RecipeTask, "own_feed", noting)
    command = [*training(recipe, epochs=1), "--lr", 0.07, "--batch-size", 50]
    status, out, err = run(*command, "--json")
    assert status == 0 and json.loads(out) == metrics_of(Path("out")) and "epoch 1/1" in err
    assert len(rates) == steps and rates[steps // 2] == pytest.approx(0.07 * 0.5 / 0.7)
    assert "its --lr was 0.07, not 0.1" in error_of(*command, "--resume", "--lr", 0.1)


def test_a_text_trains_alike_however_it_was_saved():
    command = training("lm")
    run(*command)
    plain = variables_of(Path("out"))
    text = command[2].read_text(encoding="utf-8")
    command[2].write_bytes(text.replace("\n", "\r\n").replace("ë", "e\u0308").encode("utf-16"))
    assert "--encoding utf-16" in error_of(*command, "--overwrite")
    assert run(*command, "--overwrite", "--encoding", "utf-16").status == 0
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
    step, steps = Steps.update, []

    def interrupted_step(*arguments):
        steps.append(None)
        if len(steps) == 3:
            signal.raise_signal(signal.SIGINT)
        return step(*arguments)

    monkeypatch.setattr(Steps, "update", interrupted_step)
    status, out, _ = run(*training(recipe))
    assert status == 130 and "--resume" in out
    assert len(run_of(Path("out"))["losses"]) == 3
    assert run(*training(recipe)[:5], "--resume").status == 0
    assert variables_of(Path("out")) == variables_of(Path("whole"))
    assert metrics_of(Path("out"))["history"] == metrics_of(Path("whole"))["history"]
    assert "Nothing is left" in run(*training(recipe), "--resume").out


def weights_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder, "weights").iterdir()}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def scored(monkeypatch, recipe, qualities):
    """Give the epochs these scores, a higher one being better. Returns the weights of each."""
    corpus, seen = RECIPES[recipe], []

    def evaluate(self, model):
        scope = fluid.global_scope()
        seen.append(np.array(scope.find_var("weights/embedding").get_tensor()).tobytes())
        return {self.monitor: qualities[len(seen) - 1] * (1 if self.is_higher_better else -1)}

    monkeypatch.setattr(corpus, "evaluate", evaluate)
    return seen


@pytest.mark.parametrize("recipe", ["lm", "tagger"])
@pytest.mark.parametrize(
    ("qualities", "options", "kept"),
    [([1, 3, 2], [], 2), ([3, 3, 2], ["--keep-best"], 2), ([1, 3, 2], ["--no-keep-best"], 3)],
)
def test_the_best_epoch_predicts(monkeypatch, recipe, qualities, options, kept):
    seen = scored(monkeypatch, recipe, qualities)
    run(*training(recipe, epochs=2), *options)
    assert run(*training(recipe, epochs=3), "--resume").status == 0
    assert weights_of("out")["embedding"].endswith(seen[kept - 1])
    assert seen[2] in variables_of(Path("out"))
    metrics = metrics_of(Path("out"))
    assert metrics["train_loss"] == metrics["history"][kept - 1]["train_loss"]
    assert run("predict", "out", "words").status == 0


def test_a_stored_folder_with_a_best_epoch_resumes(monkeypatch):
    shutil.copytree(FIXTURES / "lm-best", "out")
    best, sample = (
        Path("out/training-state-1/variables").read_bytes(),
        run("predict", "out", "words"),
    )
    scored(monkeypatch, "lm", [-99])
    command = ["train", "lm", FIXTURES / "lm.txt", "--output", "out", "--resume", "--epochs", 3]
    assert "Kept epoch 1" in run(*command).out
    assert Path("out/best").read_bytes() == best and metrics_of(Path("out"))["epochs"] == 3
    assert run("predict", "out", "words") == sample


class Killed(BaseException):
    pass


def test_a_kill_at_any_rename_leaves_a_checkpoint_or_a_usable_folder(monkeypatch):
    run(*training("lm", "whole"))
    replace, renames = os.replace, []

    def failing_replace(*arguments):
        renames.append(Path(arguments[1]).parent.name)
        if len(renames) == fatal:
            raise Killed
        replace(*arguments)

    monkeypatch.setattr(os, "replace", failing_replace)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    fatal = 0
    run(*training("lm", "counted"))
    # The first save, and the one that replaces it, at a few of their files.
    for fatal in [n for n, name in enumerate(renames, 1) if "weights" not in name][::4]:
        renames.clear()
        out = Path(f"out{fatal}")
        with pytest.raises(Killed):
            run(*training("lm", out))
        assert run(*training("lm", out)).status == 0
        assert variables_of(out) == variables_of(Path("whole"))
        assert weights_of(out) == weights_of("whole")


def test_a_failed_save_keeps_the_record_the_state_and_the_model(monkeypatch):
    def failing_replace(source, target):
        if Path(target).name == "recipe.json":
            raise PermissionError(errno.EPERM, "Operation not permitted")
        replace(source, target)

    run(*training("tagger --crf", epochs=1))
    before, replace = contents("out"), os.replace
    monkeypatch.setattr(os, "replace", failing_replace)
    status, _, err = run(*training("lm", epochs=1), "--overwrite")
    assert status == 1 and "recipe.json" in err.splitlines()[-1]
    assert contents("out") == before


def test_a_folder_of_version_1_that_was_killed_in_a_save_resumes():
    shutil.copytree(FIXTURES / "lm", "out")
    Path("out/training-state-33/.fluidc-save").mkdir(parents=True)
    Path("out/training-state-33/.fluidc-save/0").write_bytes(b"half")
    assert run("train", "lm", FIXTURES / "lm.txt", "--output", "out", "--resume").status == 0
    assert not list(Path("out").glob("training-state-*"))


def test_training_again_replaces_a_model_only_on_request():
    first = run(*(command := training("tagger --crf")))
    before = contents("out")
    again = run(*command)
    assert (first.status, again.status) == (0, 0) and "Nothing is left" in again.out
    for other in training("lm"), training("tagger"), [*command, "--epochs", 3]:
        assert "--overwrite to replace it" in error_of(*other)
    write_corpus("tagger", Path(), sentences=151)
    assert "--overwrite to replace it" in error_of(*command)
    assert contents("out") == before
    assert run(*training("lm", epochs=1), "--overwrite", "--no-keep-best").status == 0
    assert metrics_of(Path("out"))["epochs"] == 1
    assert not Path("out/weights/transitions").exists() and not Path("out/best").exists()


@pytest.mark.parametrize("command", ["quantize", "export"])
def test_a_copy_of_a_model_replaces_nothing_unasked(command):
    if command == "export":
        pytest.importorskip("onnx.checker")
    run(*training("lm", epochs=1), "--hidden", 32)
    mine = Path("target/__model__" if command == "quantize" else "target")
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    assert "--overwrite" in error_of(command, "out", "target") and mine.read_text() == "mine"
    assert run(command, "out", "target", "--overwrite").status == 0
    assert mine.read_bytes() != b"mine"


def test_a_changed_bit_in_any_file_is_named_by_what_reads_it():
    command = [*training("tagger", epochs=1), "--resume"]
    run(*command[:-1])
    readers = {
        "recipe.json": [["predict", "out", "words"], ["inspect", "out"], command],
        "__model__": [["predict", "out", "words"], ["quantize", "out", "small"]],
        "weights/output": [["evaluate", "out", command[2]], ["export", "out", "out.onnx"]],
        **{name: [command] for name in ("training.json", "last", "best", "last@RANDOM_STEP@")},
    }
    for name, commands in readers.items():
        whole = (path := Path("out", name)).read_bytes()
        path.write_bytes(whole[:-8] + bytes([whole[-8] ^ 1]) + whole[-7:])
        for arguments in commands:
            assert re.search(f"'out/{name}': it is damaged", error_of(*arguments))
        path.write_bytes(whole)


def test_the_present_version_predicts_without_its_run_and_resumes_with_it():
    shutil.copytree(FIXTURES.with_name("recipes-v3") / "lm", "out")
    command = ["train", "lm", FIXTURES / "lm.txt", "--output", "out", "--resume", "--epochs", 3]
    earlier = run_of(Path("out"))["history"]
    assert run(*command).status == 0 and run_of(Path("out"))["history"][:2] == earlier
    sample = run("predict", "out", "words")
    for name in ("training.json", "last", "best"):
        Path("out", name).unlink()
    assert run("predict", "out", "words") == sample and sample.status == 0
    assert "holds no run" in error_of(*command)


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
        ("tagger", b"O a\nO b\n\nO c\n", "looks more like words"),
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
    earlier = [epoch["scores"] for epoch in record_of(Path("out"))["history"]]
    command = ["train", recipe, FIXTURES / f"{recipe}.txt", "--output", "out", "--resume"]
    assert run(*command).status == 0
    later = run_of(Path("out"))["history"]
    assert later[: len(earlier)] == earlier and len(later) > len(earlier)
    assert later[-1]["train_loss"] < 1.2 * earlier[-1]["train_loss"]
    assert run("predict", "out", "words", *options).out == expected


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
        ({"version": 4}, "version 4.*upgrade"),
        ({"format": "cake"}, "not a fluidc recipe file"),
        ({"state": "../elsewhere"}, "damaged"),
        ({"epochs": None}, "damaged"),
        ({"settings": {"hidden": "wide"}}, "damaged: hidden"),
        ({"history": [{"scores": {}}]}, "damaged: history.0.curve"),
        ({"vocabulary": {"characters": ["ab"]}}, "damaged"),
        ({"vocabulary": {"characters": ["a"]}}, "cannot load"),
    ],
)
def test_a_newer_or_damaged_folder_is_refused(change, message):
    shutil.copytree(FIXTURES / "lm", "out")
    Path("out/recipe.json").write_text(json.dumps(record_of(Path("out")) | change))
    assert re.search(message, error_of("predict", "out", "words"))
