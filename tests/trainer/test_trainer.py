import csv
import importlib.util
import json
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fitting_models
import numpy as np
import pytest
from fitting_models import (
    ROWS,
    SAMPLES,
    SEQUENCES,
    batches,
    contents,
    disturbed,
    make_trainer,
    shuffled,
    weights,
)
from recipe_support import ENVIRONMENT

import fluidc as fluid
from fluidc import layers
from fluidc.trainer import guards, run

MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
KINDS_OF_DATA = [(False, SAMPLES), (True, SEQUENCES), ("weighted", SEQUENCES)]

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def errors_of(parameters):
    return ROWS @ parameters[:3] + parameters[3] - ROWS.sum(1)


def test_steps_are_those_of_gradient_descent():
    trainer = make_trainer(optimizer=fluid.optimizer.SGD(0.1))
    expected, losses = weights(), []
    for _ in range(3):
        errors = errors_of(expected)
        losses.append(np.mean(errors**2))
        expected = expected - 0.2 * np.append(errors @ ROWS, errors.sum()) / len(ROWS)
    history = trainer.fit(batches(23), 3)
    np.testing.assert_allclose(weights(), expected, rtol=1e-5)
    np.testing.assert_allclose([epoch["train_loss"] for epoch in history], losses, rtol=1e-5)


@pytest.mark.parametrize(("tokens", "samples"), KINDS_OF_DATA)
def test_scores_are_means_over_all_data_whatever_the_batches(tokens, samples):
    scores = make_trainer(tokens=tokens).evaluate(batches(5, samples))
    errors = errors_of(weights())
    expected = {"loss": np.mean(errors**2), "error": np.abs(errors).mean()}
    assert scores == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("tokens", "samples"), KINDS_OF_DATA)
def test_accumulating_equals_larger_batches(tokens, samples):
    large = make_trainer(tokens=tokens).fit(batches(6, samples), 2)
    expected = weights()
    small = make_trainer(tokens=tokens, accumulate=3).fit(batches(2, samples), 2)
    np.testing.assert_allclose(weights(), expected, rtol=1e-4)
    assert small[1] == pytest.approx(large[1], rel=1e-4)


def test_accumulating_updates_a_moving_average_once_a_step():
    def averaged(size, accumulate):
        with fluid.program_guard(fluid.Program(), fluid.Program()), fluid.unique_name.guard():
            fluid.default_startup_program().random_seed = 1
            x, y = fluid.data("x", [-1, 3]), fluid.data("y", [-1, 1])
            loss = layers.mse_loss(layers.fc(x, 1, param_attr="w", bias_attr="b"), y)
            trainer = fluid.Trainer(
                loss, fluid.optimizer.SGD(0.1), [x, y], accumulate=accumulate, warm_start=False
            )
            (average := fluid.optimizer.ExponentialMovingAverage(0.5)).update()
            fluid.Executor().run(fluid.default_startup_program())
            trainer.fit(batches(size), 1)
            with average.apply(fluid.Executor()):
                return weights()

    np.testing.assert_allclose(averaged(2, 3), averaged(6, 1), rtol=1e-4)


@pytest.mark.parametrize("sign", [1, -1])
def test_early_stopping_keeps_the_best_epoch(tmp_path, sign):
    values, seen = iter([np.nan, 3, 1, 2, 1, 0]), []

    def score():
        seen.append(weights())
        return {"cost": sign * next(values)}

    trainer = make_trainer()
    options = {"score": score, "monitor": "cost", "maximize": sign < 0, "folder": tmp_path}
    history = trainer.fit(batches(8), 9, valid=batches(8), patience=2, **options)
    assert len(history) == 5 and np.array_equal(weights(), seen[2])
    trainer.load(tmp_path, "last")
    assert np.array_equal(weights(), seen[4])
    trainer.load(tmp_path)
    assert np.array_equal(weights(), seen[2])
    rows = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    assert list(rows[0]) == ["epoch", "train_loss", "valid_loss", "valid_error", "cost"]
    assert {name: float(cell) for name, cell in rows[4].items()} == {"epoch": 5, **history[4]}


@pytest.mark.parametrize(
    ("ending", "error", "accumulate"),
    [(signal.SIGINT, KeyboardInterrupt, 1), (signal.SIGTERM, SystemExit, 2)],
)
def test_resuming_after_a_signal_equals_unbroken_training(tmp_path, ending, error, accumulate):
    def fit(reader, name, seed):
        trainer = make_trainer(0.3, seed, accumulate=accumulate)
        return trainer.fit(reader, 3, valid=batches(8), folder=tmp_path / name, resume=True)

    handler = signal.getsignal(ending)
    with pytest.raises(error):
        fit(disturbed(shuffled(4), 10, lambda: signal.raise_signal(ending)), "broken", 0)
    record = json.loads((tmp_path / "broken/training.json").read_text())
    assert len(record["history"]) == 1 and record["losses"] and signal.getsignal(ending) is handler
    assert fit(shuffled(4), "broken", 0) == fit(shuffled(4), "whole", record["seed"])
    assert contents(tmp_path / "broken") == contents(tmp_path / "whole")


def test_a_crash_loses_only_the_steps_since_the_last_save(tmp_path, monkeypatch):
    make_trainer(0.3).fit(shuffled(4), 1)
    expected = weights()
    monkeypatch.setattr(run, "SECONDS_BETWEEN_CHECKPOINTS", -1)
    with pytest.raises(ZeroDivisionError):
        make_trainer(0.3).fit(disturbed(shuffled(4), 5, lambda: 1 / 0), 1, folder=tmp_path)
    assert len(json.loads((tmp_path / "training.json").read_text())["losses"]) == 3
    make_trainer(0.3).fit(shuffled(4), 1, folder=tmp_path, resume=True)
    assert np.array_equal(weights(), expected)


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    def insist():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the reader went on")

    with pytest.raises(KeyboardInterrupt):
        make_trainer().fit(disturbed(batches(4), 2, insist), 1, folder=tmp_path)


def test_each_epoch_is_shuffled_anew_and_the_callers_generators_are_left_alone(capsys):
    draws, before = [], (random.getstate(), np.random.get_state()[1].tolist())

    def reader():
        draws.extend([random.random(), np.random.rand()])
        return [SAMPLES]

    with ThreadPoolExecutor() as pool:
        pool.submit(make_trainer().fit, reader, 2, verbose=False).result()
    assert len(set(draws)) == 4 and capsys.readouterr() == ("", "")
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


def test_divergence_never_reaches_a_checkpoint(tmp_path):
    make_trainer().fit(batches(8), 1, folder=tmp_path)
    before = contents(tmp_path)
    passes = iter([SAMPLES, [*SAMPLES[:8], (ROWS[0], [np.nan])]])
    spoilt = fluid.io.batch(lambda: next(passes), 8)
    with pytest.raises(FloatingPointError, match="loss is nan at step 2 of epoch 2"):
        make_trainer().fit(spoilt, 2, folder=tmp_path, resume=True)
    assert contents(tmp_path) == before
    with pytest.raises(FloatingPointError, match="is not finite"):
        make_trainer(optimizer=fluid.optimizer.SGD(np.inf)).fit(batches(23), 1)


def test_divergence_leaves_the_model_at_its_best_epoch():
    passes, trainer = iter([[SAMPLES], [[(ROWS[0], [np.nan])]]]), make_trainer()
    with pytest.raises(FloatingPointError):
        trainer.fit(lambda: next(passes), 2, valid=batches(8))
    kept = weights()
    make_trainer().fit(batches(23), 1)
    assert np.array_equal(kept, weights())


def test_scores_that_are_not_finite_are_reported_and_saved_as_json(tmp_path):
    def fit(epochs):
        def score():
            return {"cost": np.array([np.nan]), "F1 (macro)": -np.inf}

        options = {"score": score, "monitor": "cost", "maximize": False, "resume": True}
        with pytest.raises(FloatingPointError, match="cost was NaN in every epoch"):
            make_trainer().fit(batches(8), epochs, folder=tmp_path, **options)

    fit(1)
    json.loads((tmp_path / "training.json").read_text(), parse_constant=pytest.fail)
    fit(2)
    first = json.loads((tmp_path / "training.json").read_text())["history"][0]
    assert (first["cost"], first["F1 (macro)"]) == ("nan", "-inf")


def test_two_calls_of_fit_equal_one_of_two_epochs(tmp_path):
    make_trainer(0.3).fit(shuffled(4), 3)
    expected, trainer = weights(), make_trainer(0.3)
    trainer.fit(shuffled(4), 1)
    trainer.fit(shuffled(4), 1, folder=tmp_path)
    make_trainer(0.3).fit(shuffled(4), 2, folder=tmp_path, resume=True)
    assert np.array_equal(weights(), expected)


def test_a_new_learning_rate_applies_after_resuming_or_loading(tmp_path):
    make_trainer(optimizer=fluid.optimizer.SGD(0.1)).fit(batches(23), 1, folder=tmp_path)
    errors = errors_of(start := weights())
    expected = start - 0.02 * np.append(errors @ ROWS, errors.sum()) / len(ROWS)
    (trainer := make_trainer(optimizer=fluid.optimizer.SGD(0.01))).load(tmp_path, "last")
    trainer.fit(batches(23), 1)
    np.testing.assert_allclose(weights(), expected, rtol=1e-5)
    trainer = make_trainer(optimizer=fluid.optimizer.SGD(0.01))
    trainer.fit(batches(23), 2, folder=tmp_path, resume=True)
    np.testing.assert_allclose(weights(), expected, rtol=1e-5)


def test_a_rate_set_during_a_run_is_resumed(tmp_path):
    def halt():
        fluid.global_scope().find_var("learning_rate_0").get_tensor().set(np.zeros(1, "float32"))
        return {}

    options = {"folder": tmp_path, "resume": True}
    make_trainer(optimizer=fluid.optimizer.SGD(0.1)).fit(batches(8), 1, score=halt, **options)
    expected = weights()
    make_trainer(optimizer=fluid.optimizer.SGD(0.1)).fit(batches(8), 2, **options)
    assert np.array_equal(weights(), expected)


def test_a_mistyped_monitor_can_be_corrected(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "SECONDS_BETWEEN_CHECKPOINTS", -1)
    options = {"score": lambda: {"f1": 1}, "maximize": True, "folder": tmp_path, "resume": True}
    with pytest.raises(ValueError, match="monitor must be one of"):
        make_trainer().fit(batches(8), 1, monitor="F1", **options)
    assert make_trainer().fit(batches(8), 1, monitor="f1", **options)[0]["f1"] == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_process_forked_during_training_can_be_terminated():
    def score():
        context = multiprocessing.get_context("fork")
        started = context.Event()
        worker = context.Process(target=lambda: (started.set(), time.sleep(20)))
        worker.start()
        started.wait()
        worker.terminate()
        worker.join()
        return {"status": worker.exitcode}

    assert make_trainer().fit(batches(23), 1, score=score)[0]["status"] == -signal.SIGTERM


def test_a_failed_save_leaves_the_run_and_other_files_as_they_were(tmp_path, monkeypatch):
    def full_disk(file):
        raise OSError(28, "No space left on device")

    (tmp_path / "notes.txt").write_text("mine")
    make_trainer().fit(batches(8), 1, valid=batches(8), folder=tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr("fluidc.trainer.folder.json_writer", lambda *_: full_disk)
    with pytest.raises(OSError, match="No space"):
        make_trainer().fit(batches(8), 2, valid=batches(8), folder=tmp_path, resume=True)
    assert contents(tmp_path) == before and before["notes.txt"] == b"mine"
    with pytest.raises(NotADirectoryError, match="it is a file"):
        make_trainer().fit(batches(8), 1, folder=tmp_path / "notes.txt")
    with pytest.raises(FileNotFoundError, match="holds no run"):
        make_trainer().load(tmp_path.parent)


def test_a_trainer_refuses_to_be_pickled_without_its_weights():
    with pytest.raises(TypeError, match="weights are in the scope"):
        pickle.dumps(make_trainer())


def test_a_saved_run_is_never_replaced_by_another(tmp_path):
    make_trainer().fit(batches(8), 2, folder=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="resume=True"):
        make_trainer().fit(batches(8), 3, folder=tmp_path)
    for model, epochs, message in [
        ({"accumulate": 2}, 3, "accumulate was 1, not 2"),
        ({"seed": 2}, 3, "another seed"),
        ({"optimizer": fluid.optimizer.Adam()}, 3, "another model or optimizer"),
        ({}, 1, "past epochs=1"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_trainer(**model).fit(batches(8), epochs, folder=tmp_path, resume=True)
    with pytest.raises(ValueError, match="no best epoch"):
        make_trainer().load(tmp_path)
    with guards.claimed(tmp_path), pytest.raises(ValueError, match="another run"):
        make_trainer().fit(batches(8), 3, folder=tmp_path, resume=True)
    assert contents(tmp_path) == before
    (tmp_path / "training.json").unlink()
    with pytest.raises(ValueError, match="is not a Trainer's"):
        make_trainer().fit(batches(8), 1, folder=tmp_path)


def test_tensorboard_has_an_epoch_before_the_next_begins(tmp_path):
    pytest.importorskip("tensorboardX")
    seen = []

    def reader():
        (events,) = (tmp_path / "tensorboard").iterdir()
        seen.append(events.read_bytes().count(b"train_loss"))
        return [SAMPLES]

    make_trainer().fit(reader, 3, folder=tmp_path, tensorboard=True)
    assert seen == [0, 1, 2]


def test_tensorboard_gets_each_score_of_a_resumed_run(tmp_path):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    for epochs in (1, 2, 3):
        options = {"folder": tmp_path, "resume": True, "tensorboard": epochs > 1}
        history = make_trainer().fit(batches(8), epochs, **options)
    data, found = max((tmp_path / "tensorboard").iterdir()).read_bytes(), {}
    # Each record is a length, a checksum, an event and another checksum.
    while data:
        end = 12 + int.from_bytes(data[:8], "little")
        event, data = events.Event.FromString(data[12:end]), data[end + 4 :]
        found |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    expected = {(epoch, "train_loss"): row["train_loss"] for epoch, row in enumerate(history, 1)}
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": [SAMPLES]}, "train must be a reader"),
        ({"train": lambda: SAMPLES}, "list of samples, but is a tuple"),
        ({"train": lambda: []}, "no batches in epoch 1"),
        ({"valid": lambda: []}, "no samples"),
        ({"epochs": 0}, "epochs must be"),
        ({"patience": 2}, "give valid or monitor"),
        ({"valid": batches(8), "maximize": True}, "worst valid_loss"),
        ({"monitor": "valid_loss"}, r"one of \['train_loss'\]"),
        ({"valid": batches(8), "monitor": "valid_error"}, "needs maximize=True"),
        ({"valid": batches(8), "monitor": "valid_error", "maximize": "min"}, "True or False"),
        ({"resume": "other/run"}, "True or False"),
        ({"score": lambda: {"f1": [0.1, 0.2]}}, "one number for 'f1'"),
        ({"resume": True}, "need a folder"),
        ({"score": lambda: {"=1+1": 0}}, "score's name"),
        ({"score": lambda: {"epoch": 0}}, "itself uses"),
    ],
)
def test_bad_arguments_of_fit(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_trainer().fit(**{"train": batches(8), "epochs": 1} | options)


def test_bad_models():
    ids, sgd = fluid.data("ids", [-1], "int64"), fluid.optimizer.SGD(0.1)
    rows = fluid.embedding(ids, [5, 2], is_sparse=True)
    with pytest.raises(ValueError, match=r"loss must have shape \[1\]"):
        fluid.Trainer(rows, sgd, [ids])
    with pytest.raises(TypeError, match="feed_list must be a list"):
        fluid.Trainer(rows.mean(), sgd, ids)
    with pytest.raises(ValueError, match="is sparse"):
        fluid.Trainer(rows.mean(), sgd, [ids], accumulate=2)
    fluid.Trainer(loss := rows.sum(), sgd, [ids])
    with pytest.raises(ValueError, match="already has an optimizer"):
        fluid.Trainer(loss, sgd, [ids])


@pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and mpiexec"
)
def test_two_ranks_train_and_resume_as_one_does(tmp_path):
    done = subprocess.run(
        [MPIEXEC, "-n", "2", sys.executable, fitting_models.__file__, tmp_path],
        env={**ENVIRONMENT, "MPIEXEC_TIMEOUT": "400"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("epoch 2/2") == 6
    first, second = (pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in (0, 1))
    assert first == second
    np.testing.assert_allclose(first, fitting_models.job(tmp_path / "alone"), rtol=1e-4, atol=1e-6)
