"""`fluidc bench`, on a clock that the tests control."""

import itertools

import pytest
from recipe_support import error_of, run

import fluidc as fluid
from fluidc import bench
from fluidc._kernels import backend, ceiling, cores
from fluidc.bench import timing, workloads
from fluidc.bench.models import model_step
from fluidc.bench.sizes import CYCLE, WHOLE_MODELS


def test_the_ceiling_counts_the_multiply_adds_that_it_did(kernel_variant):
    lanes = {"avx512": 16, "avx2": 8}.get(backend.selected()[0], 4)
    each_round = ceiling.multiply_adds(1, 1)
    assert each_round in (12 * lanes, 24 * lanes)
    assert ceiling.multiply_adds(ceiling.MOST_ROUNDS, 3) == 3 * ceiling.MOST_ROUNDS * each_round


@pytest.mark.parametrize(("rounds", "parts"), [(-1, 1), (ceiling.MOST_ROUNDS + 1, 1), (1, 0)])
def test_the_ceiling_refuses_what_it_cannot_count(rounds, parts):
    with pytest.raises(ValueError, match="cannot run"):
        ceiling.multiply_adds(rounds, parts)


def test_thread_counts_double_and_end_with_all_cores():
    assert [timing.doubling_up_to(n) for n in (1, 4, 6)] == [[1], [1, 2, 4], [1, 2, 4, 6]]


@pytest.fixture
def table(monkeypatch):
    """Runs the command. Each sample takes a millisecond on one thread, and half of that on two."""
    ticks = itertools.count()
    monkeypatch.setattr(timing, "perf_counter", lambda: next(ticks) / 1e3 / fluid.get_num_threads())
    monkeypatch.setattr(ceiling, "multiply_adds", lambda rounds, parts: 4096000 * parts)
    monkeypatch.setattr(cores, "allowed_cpus", lambda: {0, 1})

    def rows(*arguments):
        status, out, _ = run("bench", "--seconds", 0, *arguments)
        assert status == 0 and f"instruction set: {backend.selected()[0]}" in out
        return [" ".join(line.split()) for line in out.splitlines()[4:]]

    return rows


def test_each_workload_gets_a_line_for_each_thread_count(table, monkeypatch):
    def idle():
        return lambda: None

    timed = [
        workloads.Workload("layer", "1x2", 4096000, idle),
        workloads.Workload("ragged", "batch 3", None, idle, cycle=4, is_whole_training=True),
        workloads.Workload("other", "batch 3", None, idle, is_whole_training=True),
    ]
    monkeypatch.setattr(bench, "chosen", lambda names, factor: timed)
    assert table("--threads", 2, 1) == [
        "FMA ceiling 1 - 8.2 100% 1.00x",
        "FMA ceiling 2 - 32.8 100% 4.00x",
        "layer 1x2 1 1.000 4.1 50% 1.00x",
        "layer 1x2 2 0.500 8.2 25% 2.00x",
        "ragged batch 3 1 0.250 - - 1.00x",
        "ragged batch 3 2 0.125 - - 2.00x",
        "other batch 3 1 1.000 - - 1.00x",
        "other batch 3 2 0.500 - - 2.00x",
        "mean of 2 training models 1 - - - 1.00x",
        "mean of 2 training models 2 - - - 2.00x",
    ]


def test_a_workload_is_picked_by_name_and_its_batch_multiplied(table):
    rows = table("--threads", 1, "--workloads", "stream_object", "--batches", 8)
    assert rows[1:] == ["stream_object batch 8 1 1.000 1.6 19% 1.00x"]


def test_the_layers_and_the_seven_training_models_are_the_default():
    usual = bench.chosen(None, 2)
    assert [w.sizes for w in usual[:2]] == ["8192x1024x1024", "512x32x128"]
    assert len(usual) == 13 and sum(w.is_whole_training for w in usual) == 7


def test_an_unknown_workload_is_refused_with_the_known_ones():
    assert "no workload 'gru'; choose from product, gru_infer" in error_of(
        "bench", "--workloads", "gru"
    )


def test_the_single_layers_run():
    assert workloads._product(3, 4).new_step()()[0].shape == (3, 4)
    assert workloads._recurrence("gru", "infer", 2, 3, 4).new_step()()[0].shape == (2, 3, 4)
    train = workloads._recurrence("lstm", "train", 2, 3, 4).new_step()
    assert train()[0] > train()[0]


@pytest.mark.parametrize("name", [name for name in WHOLE_MODELS if name.endswith("_train")])
def test_a_whole_model_learns(name):
    small = {"width": 8, "batch": 2, "vocabulary": 20, "steps": 6, "longest": 12, "dropout": 0}
    step = model_step(WHOLE_MODELS[name]._replace(**small))
    losses = [step()[0] for _ in range(3 * CYCLE + 1)]
    assert sum(losses[-CYCLE:]) < sum(losses[:CYCLE])


def test_more_threads_than_cpus_are_refused():
    assert "this process may use" in error_of("bench", "--threads", len(cores.allowed_cpus()) + 1)
