"""Resuming notices what has changed, and stored folders open or are named as damaged."""

import json
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from fitting_models import (
    ROWS,
    SAMPLES,
    batches,
    contents,
    disturbed,
    make_trainer,
    shuffled,
    weights,
)

import fluidc as fluid
from fluidc import layers

FIXTURES = Path(__file__).parents[1] / "fixtures"
ONE_LABEL_CHANGED = [*SAMPLES[:-1], (ROWS[-1], [ROWS[-1].sum() + 1e-3])]
LABELS_SWAPPED = [*SAMPLES[:-2], (ROWS[-2], SAMPLES[-1][1]), (ROWS[-1], SAMPLES[-2][1])]


def stop(reader, before_batch, epochs, folder):
    stopping = disturbed(reader, before_batch, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        make_trainer().fit(stopping, epochs, folder=folder)


@pytest.mark.parametrize("purpose", ["training", "validation"])
@pytest.mark.parametrize("epochs", [2, 3], ids=["finished", "unfinished"])
def test_any_changed_sample_is_refused(tmp_path, purpose, epochs):
    make_trainer().fit(batches(8), 2, valid=batches(8), folder=tmp_path)
    before, trainer = contents(tmp_path), make_trainer()
    untrained = weights()
    for samples in ONE_LABEL_CHANGED, LABELS_SWAPPED, SAMPLES[:-1], SAMPLES + SAMPLES[:1]:
        readers = {"training": batches(8), "validation": batches(8), purpose: batches(8, samples)}
        train, valid = readers.values()
        with pytest.raises(ValueError, match=f"its {purpose} data has changed.*trainer.load"):
            trainer.fit(train, epochs, valid=valid, folder=tmp_path, resume=True)
    assert contents(tmp_path) == before and np.array_equal(weights(), untrained)


def test_in_the_first_epoch_only_the_samples_so_far_count(tmp_path):
    stop(batches(4), 3, 1, tmp_path)
    with pytest.raises(ValueError, match="training data has changed"):
        make_trainer().fit(batches(4, SAMPLES[1:]), 1, folder=tmp_path, resume=True)
    make_trainer().fit(batches(4, ONE_LABEL_CHANGED), 1, folder=tmp_path, resume=True)
    resumed = weights()
    make_trainer().fit(batches(4, ONE_LABEL_CHANGED), 1)
    assert np.array_equal(resumed, weights())


@pytest.mark.parametrize("epochs", [1, 2])
def test_another_batch_size_goes_on_at_the_same_sample(tmp_path, epochs):
    stop(batches(4), 6 * epochs - 3, epochs, tmp_path)
    make_trainer().fit(batches(10), epochs, folder=tmp_path, resume=True)
    resumed, trainer = weights(), make_trainer()
    if epochs == 2:
        trainer.fit(batches(4), 1)
    trainer.fit(lambda: [SAMPLES[a:b] for a, b in [(0, 4), (4, 8), (8, 10), (10, 20), (20, 23)]], 1)
    assert np.array_equal(resumed, weights())


def test_an_order_that_cannot_be_repeated_begins_the_epoch_again(tmp_path, capsys):
    own_generator = random.Random(0)
    reader = fluid.io.batch(lambda: own_generator.sample(SAMPLES, len(SAMPLES)), 4)
    stop(reader, 9, 2, tmp_path)
    make_trainer().fit(reader, 2, folder=tmp_path, resume=True)
    assert "epoch 2 begins again" in capsys.readouterr().out
    assert json.loads((tmp_path / "training.json").read_text())["steps_in_last_epoch"] == 6


def test_a_reader_that_draws_validation_samples_resumes(tmp_path):
    def valid():
        return [random.sample(SAMPLES, 5)]

    for epochs in (2, 2, 3):
        history = make_trainer().fit(shuffled(8), epochs, valid=valid, folder=tmp_path, resume=True)
    assert history == make_trainer().fit(shuffled(8), 3, valid=valid)


def test_a_finished_run_is_not_passed_off_as_that_of_another_model_or_rate(tmp_path):
    def fit(activation=None, rate=0.1):
        with fluid.program_guard(fluid.Program(), fluid.Program()), fluid.unique_name.guard():
            x, y = fluid.data("x", [-1, 3]), fluid.data("y", [-1, 1])
            loss = layers.mse_loss(layers.fc(x, 1, act=activation), y)
            trainer = fluid.Trainer(loss, fluid.optimizer.SGD(rate), [x, y], warm_start=False)
        return trainer.fit(batches(8), 2, valid=batches(8), folder=tmp_path, resume=True)

    assert fit() == fit()
    with pytest.raises(ValueError, match="the model or its loss has changed"):
        fit(activation="tanh")
    with pytest.raises(ValueError, match="nothing is left to train"):
        fit(rate=0.2)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_folder_loads_and_resumes(tmp_path, version):
    folder = shutil.copytree(FIXTURES / f"training-v{version}" / "run", tmp_path / "run")
    earlier = json.loads((folder / "training.json").read_text())["history"]
    (trainer := make_trainer(0.3)).load(folder)
    assert trainer.evaluate(batches(8))["loss"] == pytest.approx(earlier[0]["valid_loss"], rel=1e-5)
    options = {"valid": batches(8), "folder": folder, "resume": True}
    with pytest.raises(ValueError, match="training data"):
        trainer.fit(batches(4, SAMPLES[1:]), 2, **options)
    history = trainer.fit(batches(4), 2, **options)
    whole = make_trainer(0.3).fit(batches(4), 2, valid=batches(8))
    assert history[0] == earlier[0] and history[1] == pytest.approx(whole[1], rel=1e-4)
    assert {"best", "last"} < json.loads((folder / "training.json").read_text())["files"].keys()
    assert make_trainer(0.3).fit(batches(4), 2, **options) == history


def test_a_changed_bit_anywhere_is_refused_by_the_name_of_its_file(tmp_path):
    folder = shutil.copytree(FIXTURES / "training-v2", tmp_path / "copy")
    trainer = make_trainer(0.3)

    def load_all():
        trainer.load(folder / "run", "best")
        trainer.load(folder / "run", "last")
        fluid.Vocabulary.load(folder / "vocabulary.json")

    for path in [*(folder / "run").glob("[blt]*"), folder / "vocabulary.json"]:
        whole = path.read_bytes()
        for place in range(0, len(whole), 7):
            path.write_bytes(whole[:place] + bytes([whole[place] ^ 2]) + whole[place + 1 :])
            with pytest.raises(ValueError, match=f"{path.name}': it is damaged") as refusal:
                load_all()
            assert len(str(refusal.value)) < len(str(path)) + 150
        path.unlink()
        with pytest.raises(FileNotFoundError, match=path.name):
            load_all()
        path.write_bytes(whole)
    (folder / "run/last").write_bytes(b"")
    trainer.load(folder / "run", "best")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "upgrade"),
        ({"version": 2}, "checksum"),
        ({"losses": 1}, "damaged"),
        ({"losses": [10**400]}, "damaged"),
        ({"samples": 10**400}, "damaged"),
        ({"steps_in_last_epoch": 10**400}, "damaged"),
        ({"variables": [1, "a"]}, "damaged"),
        ({"settings": {}}, "damaged"),
        ({"history": [{"valid_loss": None}]}, "damaged"),
        ({"history": [{"train_loss": 1.0}]}, "damaged"),
        ({"best_epoch": 7}, "damaged"),
    ],
)
def test_a_newer_or_damaged_folder_of_version_1_is_refused(tmp_path, change, message):
    record = shutil.copytree(FIXTURES / "training-v1/run", tmp_path / "run") / "training.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    with pytest.raises(ValueError, match=f"training.json.*{message}"):
        make_trainer(0.3).load(record.parent)
