"""Padded batches, batches that come as feeds, and loaded inference models."""

import numpy as np
import pytest
from fitting_models import SAMPLES, SEQUENCES, make_trainer

import fluidc as fluid
from fluidc import layers
from fluidc.trainer.padding import PaddingFeeder

CPU = fluid.CPUPlace()


def weights():
    names = sorted(p.name for p in fluid.default_main_program().all_parameters()) or ["w", "b"]
    return [np.array(fluid.global_scope().find_var(name).get_tensor()) for name in names]


def padded_model():
    x, y = fluid.data("x", [-1, -1, 3]), fluid.data("y", [-1, -1, 1])
    length = fluid.data("length", [-1], "int64")
    states, _ = layers.rnn(layers.GRUCell(4), x, sequence_length=length, is_reverse=True)
    mask = layers.unsqueeze(layers.sequence_mask(length, dtype="float32"), [2])
    loss = (layers.square(layers.fc(states, 1, 2) - y) * mask).sum() / mask.sum()
    return loss, x, y, length


@pytest.mark.parametrize("size, accumulate", [(1, 7), (3, 3), (7, 1)])
def test_padding_changes_neither_scores_nor_updates(size, accumulate):
    def outcome(size, accumulate):
        programs = fluid.program_guard(fluid.Program(), fluid.Program())
        with programs, fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
            fluid.default_startup_program().random_seed = 1
            loss, x, y, length = padded_model()
            options = {"lengths": {x: length, "y": "length"}, "accumulate": accumulate}
            trainer = fluid.Trainer(loss, fluid.optimizer.SGD(0.1), [x, y], **options)
            reader = fluid.io.batch(lambda: SEQUENCES, size)
            (scores,) = trainer.fit(reader, 1, valid=reader, verbose=False)
            assert scores["valid_loss"] < scores["train_loss"]
            return [*scores.values(), *weights()]

    # One sequence at a time needs no padding.
    for found, expected in zip(outcome(size, accumulate), outcome(1, 7), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def test_the_feed_of_a_share_is_padded_as_the_whole_batch():
    words, fixed = fluid.data("words", [-1, -1], "int64"), fluid.data("fixed", [-1, 4, 1])
    length = fluid.data("length", [-1, 1], "int32")
    feeder = PaddingFeeder([words, fixed], {words: length, fixed: length})
    batch = [([7, 8, 9], [1, 2, 3]), ([5], [4]), ([], [])]
    feed = feeder.feed(batch, slice(1, None))
    assert {name: np.array(value).tolist() for name, value in feed.items()} == {
        "words": [[5, 0, 0], [0, 0, 0]],
        "fixed": [[[4], [0], [0], [0]], [[0]] * 4],
        "length": [[1], [0]],
    }
    for sample, message in [
        (([1], [1, 2]), r"share their lengths, but in sample 0 of a batch they have \[1, 2\]"),
        (([1] * 5, [1] * 5), "'fixed' has 4 steps, but a sample's has 5"),
        ((1, [1]), "'words' is to be padded, but a sample's is no sequence"),
        (([1.5], [1]), "the samples of 'words' do not fit"),
        (([1], [[1, 2]]), r"each step of 'fixed' must have the shape \[1\]"),
        (([1],), "a sample needs 2 fields"),
    ]:
        with pytest.raises(ValueError, match=message):
            feeder.feed([sample])


def test_wrong_lengths_are_refused_before_the_program_changes():
    loss, x, y, length = padded_model()
    sgd = fluid.optimizer.SGD(0.1)
    with pytest.raises(TypeError, match="lengths must be a dict"):
        fluid.Trainer(loss, sgd, [x, y], lengths=length)
    with pytest.raises(ValueError, match="the first and not the second"):
        fluid.Trainer(loss, sgd, [x, y, length], lengths={x: length})
    with pytest.raises(ValueError, match="'y' gets lengths, so it must be int32 or int64"):
        fluid.Trainer(loss, sgd, [x], lengths={x: y})
    trainer = fluid.Trainer(loss, sgd, [x, y, length])
    with pytest.raises(ValueError, match="Trainer's lengths"):
        trainer.evaluate(lambda: [[(*sample, len(sample[0])) for sample in SEQUENCES]])


def loader_of(kind, tokens):
    samples = SEQUENCES if tokens else SAMPLES
    with fluid.program_guard(fluid.Program()):
        inputs = [fluid.data(n, [-1, w], lod_level=int(tokens)) for n, w in (("x", 3), ("y", 1))]
    if kind in ("dataset", "lists", "workers"):
        more = {"return_list": kind == "lists", "num_workers": 2 * (kind == "workers")}
        return fluid.io.DataLoader(samples, inputs, CPU, batch_size=4, **more)
    if kind == "feeds":
        return fluid.DataFeeder(inputs, CPU).decorate_reader(
            fluid.io.batch(lambda: samples, 4), False
        )
    places = [CPU, CPU] if kind == "two places" else [CPU]
    loader = fluid.io.DataLoader.from_generator(inputs, drop_last=False)
    loader.set_sample_generator(lambda: samples, 4 // len(places), False, places)
    return (lambda: iter(loader)) if kind == "wrapped" else loader


@pytest.mark.parametrize(
    "kind, tokens",
    [(kind, False) for kind in ("dataset", "lists", "workers", "wrapped")]
    + [(kind, True) for kind in ("generator", "two places", "feeds")],
)
def test_a_loader_trains_and_resumes_as_its_samples_do(kind, tokens, tmp_path):
    reader = fluid.io.batch(lambda: SEQUENCES if tokens else SAMPLES, 4)
    expected = make_trainer(tokens=tokens).fit(reader, 2, valid=reader, verbose=False), weights()
    loader, options = loader_of(kind, tokens), {"folder": tmp_path, "resume": True}
    for epochs in (1, 2):
        trainer = make_trainer(tokens=tokens)
        history = trainer.fit(loader, epochs, valid=loader, verbose=False, **options)
    np.testing.assert_equal((history, weights()), expected)
    assert trainer.evaluate(loader) == trainer.evaluate(reader)


def test_a_feed_needs_a_row_of_each_input_for_each_sample():
    trainer, x = make_trainer(), np.zeros((2, 3))
    with pytest.raises(ValueError, match=r"but has \['x'\]"):
        trainer.evaluate(lambda: [{"x": x}])
    with pytest.raises(ValueError, match="'x': 2, 'y': 1"):
        trainer.evaluate(lambda: [{"x": x, "y": [[1]]}])


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_loaded_inference_model_stays_fixed_under_new_layers(tmp_path, accumulate):
    exe, features = fluid.Executor(), layers.fc(fluid.data("x", [-1, 3]), 8, name="old")
    exe.run(fluid.default_startup_program())
    fluid.io.save_inference_model(tmp_path, ["x"], [features], exe)
    saved = weights()
    program, _, (features,) = fluid.io.load_inference_model(tmp_path, exe)
    with fluid.program_guard(program, fluid.Program()):
        y, sgd = fluid.data("y", [-1, 1]), fluid.optimizer.SGD(0.05)
        with pytest.raises(ValueError, match="loaded inference model are fixed"):
            fluid.Trainer(features.mean(), sgd, ["x"])
        loss = layers.mse_loss(layers.fc(features, 1, name="new"), y)
        trainer = fluid.Trainer(loss, sgd, ["x", y], accumulate=accumulate)
    reader = fluid.io.batch(lambda: SAMPLES, 4)
    before = trainer.evaluate(reader)["loss"]
    history = trainer.fit(reader, 10, valid=reader, folder=tmp_path / "run", verbose=False)
    assert history[-1]["valid_loss"] < before / 10
    np.testing.assert_equal(weights(), saved)
