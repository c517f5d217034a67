"""What `fluidc quantize` and `fluidc export` make of a recipe's folder, and of a Trainer's."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from recipe_support import error_of, run, write_corpus

import fluidc as fluid
from fluidc import layers, trained
from fluidc.trainer.predictions import outputs_before

FIXTURES = Path(__file__).parents[1] / "fixtures"
SENTENCES = ["Mary Ann saw Donaudampfschifffahrt in New York.", "☃ left"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for recipe, options in ("lm", []), ("tagger", ["--epochs", 3, "--lr", 0.02]):
        corpus = write_corpus(recipe, root, 40)
        options = ["--hidden", 32, "--epochs", 1, "--output", root / recipe, *options]
        assert run("train", recipe, corpus, *options).status == 0
    return root


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def onnx():
    pytest.importorskip("onnxruntime")
    return pytest.importorskip("onnx.checker").onnx


def assert_tag_alike(folder, copy, tolerance):
    expected, found = (trained.Tagger(path).tag_all(SENTENCES) for path in (folder, copy))
    for one, other in zip(expected, found, strict=True):
        assert (one.words, one.tags) == (other.words, other.tags)
        assert one.confidences == pytest.approx(other.confidences, abs=tolerance)
    return expected != found


def outputs_of(folder, feed):
    program, _, outputs = fluid.io.load_inference_model(folder, executor := fluid.Executor())
    return executor.run(program, feed, outputs)


def test_a_quantized_tagger_tags(folders):
    names = json.loads(run("quantize", folders / "tagger", "int8", "--json").out)["quantized"]
    assert "weights/gru1_forward" in names and not Path("int8/weights/gru1_forward").exists()
    assert assert_tag_alike(folders / "tagger", "int8", 0.05)
    assert "accuracy 1.0000" in run("evaluate", "int8", folders / "tagger.txt").out
    assert "'int8' is quantized already" in error_of("quantize", "int8", "again")


def test_a_quantized_language_model_generates_what_its_inference_model_gives(folders):
    assert run("quantize", folders / "lm", "int8").status == 0
    text = "\nAda" + trained.LanguageModel("int8").generate("Ada", 5, temperature=0)
    characters = json.loads(Path("int8/recipe.json").read_bytes())["vocabulary"]["characters"]
    ids = np.array([[characters.index(character) + 1 for character in text]])
    logits, _ = outputs_of("int8", {"characters": ids, "state": np.zeros((1, 32), "float32")})
    assert (1 + logits[0, 3:-1, 1:].argmax(1)).tolist() == ids[0, 4:].tolist()


def test_a_quantized_copy_replaces_only_another(folders):
    shutil.copytree(folders / "lm", "lm")
    shutil.copytree(FIXTURES / "recipes-v2/tagger", "older")
    for target in "lm", "older":
        assert "another folder" in error_of("quantize", folders / "tagger", target, "--overwrite")
    run("quantize", "lm", "int8")
    assert "--overwrite" in error_of("quantize", folders / "tagger", "int8")
    assert run("quantize", folders / "tagger", "int8", "--overwrite").status == 0
    assert not list(Path("int8/weights").glob("gru_gate*")) and trained.Tagger("int8")


@pytest.mark.parametrize("name", ["tagger", "recipes-v1/tagger", "recipes-v2/tagger"])
def test_an_exported_tagger_tags(folders, onnx, name):
    folder = FIXTURES / name if "/" in name else folders / name
    assert run("export", folder, "out.onnx", "--output-names", "tags").status == 0
    onnx.checker.check_model("out.onnx")
    assert [output.name for output in onnx.load("out.onnx").graph.output] == ["tags"]
    assert_tag_alike(folder, "out.onnx", 1e-4)


def test_an_exported_language_model_generates(folders, onnx):
    run("export", folders / "lm", "out.onnx")
    Path("prompt").write_text("Ada")
    outcomes = [run("predict", m, "prompt", "--length", 9) for m in (folders / "lm", "out.onnx")]
    assert outcomes[0] == outcomes[1] and len(outcomes[0].out) == 13
    assert "--overwrite" in error_of("export", folders / "lm", "out.onnx")
    assert "it is a " in error_of("export", folders / "lm", folders / "lm/last", "--overwrite")
    data = bytearray(Path("out.onnx").read_bytes())
    data[len(data) // 2] ^= 1
    Path("out.onnx").write_bytes(data)
    assert "'out.onnx': it is damaged" in error_of("predict", "out.onnx", "prompt")
    assert "'prompt': it is" in error_of("predict", "prompt", "prompt")


def test_a_forecaster_s_copies_forecast(onnx):
    pytest.importorskip("pandas")
    rows = (f"2024-01-{day:02},{10 + day % 7 + day % 3}\n" for day in range(1, 32))
    Path("sales.csv").write_text("day,sold\n" + "".join(rows))
    options = ["--time", "day", "--target", "sold", "--horizon", 2]
    options += ["--hidden", 32, "--epochs", 1, "--output", "float"]
    assert run("train", "forecaster", "sales.csv", *options).status == 0
    assert run("quantize", "float", "int8").status == run("export", "float", "f.onnx").status == 0
    expected = trained.Forecaster("float").predict("sales.csv")
    for copy in "int8", "f.onnx":
        found = trained.Forecaster(copy).predict("sales.csv")
        np.testing.assert_allclose(found["sold_p90"], expected["sold_p90"], rtol=0.01)


def fit(gives_outputs=False):
    x, y = fluid.data("x", [-1, 40]), fluid.data("y", [-1, 1], "int64")
    logits = layers.fc(layers.dropout(layers.fc(x, 40), 0.5), 2)
    outputs = [layers.softmax(logits)] if gives_outputs else []
    loss = layers.softmax_with_cross_entropy(logits, y).mean()
    trainer = fluid.Trainer(loss, fluid.optimizer.Adam(0.01), [x, y], outputs=outputs)
    scores, rows = iter([1, 0]), np.eye(40, dtype="float32")[:4]
    batch = [(row, [number % 2]) for number, row in enumerate(rows)]
    best = {"score": lambda: {"mine": next(scores)}, "monitor": "mine", "maximize": True}
    trainer.fit(lambda: [batch], 2, folder="run", verbose=False, **best)
    fluid.Vocabulary(["no", "yes"]).save("run/labels.json")
    feed = {"x": rows, "y": np.zeros((4, 1), "int64")}
    return {"x": rows}, fluid.Executor().run(trainer.test_program, feed, outputs or [logits])[0]


@pytest.mark.parametrize("gives_outputs", [False, True])
def test_a_trainer_s_folder_is_quantized_with_its_vocabulary(gives_outputs):
    feed, expected = fit(gives_outputs)
    assert run("quantize", "run", "int8").status == 0
    np.testing.assert_allclose(outputs_of("int8", feed)[0], expected, atol=0.01)
    assert fluid.Vocabulary.load("int8/labels.json").tokens == ("no", "yes")
    Path("run/training.model").unlink()
    assert "outputs=[...]" in error_of("quantize", "run", "other")


def test_a_trainer_s_folder_is_exported_at_its_best_epoch(onnx):
    feed, expected = fit()
    assert run("export", "run", "out.onnx").status == 0
    session = pytest.importorskip("onnxruntime").InferenceSession("out.onnx")
    np.testing.assert_allclose(session.run(None, feed)[0], expected, atol=1e-5)
    notes = session.get_modelmeta().custom_metadata_map
    assert json.loads(notes["labels.json"])["tokens"] == ["no", "yes"]


def test_the_outputs_are_what_meets_the_labels():
    x, lengths = fluid.data("x", [-1, 5, 3]), fluid.data("lengths", [-1], "int64")
    states, _ = layers.rnn(layers.GRUCell(4), x, sequence_length=lengths)
    guess, program = layers.fc(states, 3, 2), fluid.default_main_program()
    errors = layers.square(guess - fluid.data("y", [-1, 5, 3])) * fluid.data("mask", [-1, 5, 1])
    penalty = layers.square(program.all_parameters()[0]).sum() + layers.square(states).mean()
    assert outputs_before((errors.mean() + penalty).name, program) == [guess.name]
    assert outputs_before(layers.square(guess - x).mean().name, program) == []
    scores = layers.fc(fluid.data("words", [-1, 3], lod_level=1), 3)
    costs = layers.linear_chain_crf(scores, fluid.data("tags", [-1, 1], "int64", lod_level=1))
    assert outputs_before(costs.mean().name, program) == []


def test_a_trainer_s_copy_takes_the_lengths_that_it_padded_by():
    x, y = fluid.data("x", [-1, -1, 32]), fluid.data("y", [-1, 1])
    lengths = fluid.data("lengths", [-1], "int64")
    guess = layers.fc(layers.rnn(layers.GRUCell(32), x, sequence_length=lengths)[1], 1)
    sgd = fluid.optimizer.SGD(0.1)
    trainer = fluid.Trainer(layers.mse_loss(guess, y), sgd, [x, y], lengths={x: lengths})
    trainer.fit(lambda: [[(np.ones((n, 32)), [n]) for n in (1, 3)]], 1, folder="run", verbose=False)
    feed = {"x": np.ones((2, 3, 32), "float32"), "lengths": np.int64([1, 3])}
    expected = fluid.Executor().run(trainer.test_program, feed, [guess])
    assert run("quantize", "run", "int8").status == 0
    np.testing.assert_allclose(outputs_of("int8", feed), expected, atol=0.05)
