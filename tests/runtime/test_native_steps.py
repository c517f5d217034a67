"""The benchmark models, the recipes and the examples run as native tasks alone."""

import importlib
import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from recipe_support import run, write_corpus
from support import python_nodes

import fluidc as fluid
from fluidc import layers, optimizer

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "benchmarks"))
whole_fluid, whole_sizes, fluid_models, workloads = map(
    importlib.import_module, ["whole_fluid", "whole_sizes", "fluid_models", "workloads"]
)
sys.path.remove(str(ROOT / "benchmarks"))

# Python starts a decoding loop, and also runs these around it.
DECODING = {"while_loop", "is_empty", "expand", "tensor_array_to_tensor"}
EXCEPTIONS = {
    **dict.fromkeys(["translate_beam", "generate", "lm", "g2p"], DECODING),
    "voice_step": {"pad2d"},
}


@pytest.fixture
def in_python(monkeypatch):
    """The types of the operators that `explain` lists, or that Python runs, in runs with a feed."""
    found, explained, run = set(), set(), fluid.Executor.run

    def watched(executor, program=None, feed=None, fetch_list=None, *others, **options):
        with python_nodes() as nodes:
            results = run(executor, program, feed, fetch_list, *others, **options)
        if feed:
            found.update(node.type for node in nodes)
        if feed and program not in explained:
            explained.add(program)
            text = executor.explain(program, feed, fetch_list)
            listed = text.partition("In Python:")[2].partition("After the passes")[0]
            assert listed.strip()
            found.update(re.findall(r"^  (\w+) \(", listed, re.MULTILINE))
        return results

    monkeypatch.setattr(fluid.Executor, "run", watched)
    return found


@pytest.mark.parametrize("name", whole_sizes.WHOLE_MODELS)
def test_a_whole_model(name, in_python, compilations):
    sizes = whole_sizes.WHOLE_MODELS[name]
    smaller = {"vocabulary": 60, "width": 16, "batch": 3, "steps": 6, "longest": 24, "filters": 5}
    if name != "voice_step":
        sizes = sizes._replace(**{key: n for key, n in smaller.items() if getattr(sizes, key)})
    step = whole_fluid.fluidc_step(sizes, 1)
    compilations.clear()
    with python_nodes() as nodes:
        for _ in range(3):
            step()
    in_python.update(node.type for node in nodes)
    assert in_python <= EXCEPTIONS.get(name, set())
    # A stream's first step starts from other states.
    assert in_python or len(compilations) == (2 if name == "stream_object" else 1)


KINDS = {(w.model, w.train): w for w in workloads.WORKLOADS.values()}


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_workload(kind, in_python, compilations):
    step = fluid_models.fluidc(KINDS[kind]._replace(batch=3, steps=7, width=8), 1)
    compilations.clear()
    for _ in range(3):
        step()
    assert (in_python, len(compilations)) == (set(), 1)


@pytest.mark.parametrize("recipe", ["lm", "tagger", "tagger --crf", "forecaster"])
def test_a_recipe(recipe, in_python, tmp_path, monkeypatch, compilations):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    name, *options = recipe.split()
    model, asked = tmp_path / "model", tmp_path / "asked"
    if name == "forecaster":
        asked.write_text("\n".join(["step,sales", *(f"{t},{t % 7 + t / 9}" for t in range(150))]))
        corpus, options = asked, ["--time", "step", "--target", "sales", "--horizon", 3]
    else:
        asked.write_text("Mary Ann saw Paris\n")
        corpus = write_corpus(name, tmp_path, sentences=40)
    options += ["--output", model, "--hidden", 8, "--epochs", 1]
    assert run("train", name, corpus, *options).status == 0
    assert run("predict", model, asked).status == 0
    assert compilations and in_python <= EXCEPTIONS.get(name, set())


@pytest.mark.parametrize("name", ["classify", "g2p"])
def test_an_example(name, in_python, tmp_path, monkeypatch, compilations):
    chance = random.Random(0)
    words = ["".join(chance.choices("abot", k=chance.randint(2, 5))) for _ in range(200)]
    if name == "classify":
        pytest.importorskip("sklearn")
        options, rows = [], ["text,label", *(f"{' '.join(word)} so,{word < 'o'}" for word in words)]
    else:
        options, rows = ["--hidden=32", "--lexicon"], [f"{w} {' '.join(w.upper())}" for w in words]
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "data").write_text("\n".join(rows))
    importlib.import_module(name).main(["--epochs=1", *options, str(path)])
    assert compilations and in_python <= EXCEPTIONS.get(name, set())


RATES = {
    "exponential": lambda: layers.exponential_decay(0.1, 2, 0.5, staircase=True),
    "natural_exp": lambda: layers.natural_exp_decay(0.1, 2, 0.5),
    "inverse_time": lambda: layers.inverse_time_decay(0.1, 2, 0.5),
    "polynomial": lambda: layers.polynomial_decay(0.1, 2, power=2.0, cycle=True),
    "piecewise": lambda: layers.piecewise_decay([1, 3], [0.1, 0.01, 0.001]),
    "noam": lambda: layers.noam_decay(16, 2),
    "warm cosine": lambda: layers.linear_lr_warmup(layers.cosine_decay(0.1, 1, 5), 2, 0.0, 0.1),
}
CLIPS = [
    lambda: fluid.clip.GradientClipByValue(0.1),
    lambda: fluid.clip.GradientClipByNorm(0.1),
    lambda: fluid.clip.GradientClipByGlobalNorm(0.1),
]


@pytest.mark.parametrize(("number", "rate"), list(enumerate(RATES)))
def test_no_rate_clip_decay_metric_or_average_divides_a_step(number, rate, in_python, compilations):
    ids, label = fluid.data("ids", [-1, 1], "int64", 1), fluid.data("label", [-1, 1], "int64")
    pooled = layers.sequence_pool(layers.embedding(ids, [9, 4], is_sparse=number % 2), "sum")
    chances = layers.fc(layers.batch_norm(pooled), 2, act="softmax")
    loss = layers.mean(layers.cross_entropy(chances, label))
    metrics = [layers.accuracy(chances, label), *layers.auc(chances, label)[:2]]
    decay = (fluid.regularizer.L1Decay, fluid.regularizer.L2Decay)[number // 2 % 2](0.01)
    clip = CLIPS[number % len(CLIPS)]()
    optimizer.Adam(RATES[rate](), regularization=decay, grad_clip=clip).minimize(loss)
    steps = layers.autoincreased_step_counter()
    optimizer.ExponentialMovingAverage(0.9, thres_steps=steps).update()
    optimizer.ModelAverage(0.5, 1, 3)
    executor = fluid.Executor()
    executor.run(fluid.default_startup_program())
    for lengths in ([2, 1], [3, 0, 2], [1, 1, 4, 2]):
        tokens = fluid.create_lod_tensor(np.arange(sum(lengths))[:, None], [lengths], None)
        feed = {"ids": tokens, "label": np.arange(len(lengths))[:, None] % 2}
        executor.run(None, feed, [loss, *metrics])
    assert (in_python, len(compilations)) == (set(), 1)
