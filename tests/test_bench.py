"""`fluidc bench`, on a clock that the tests control."""

import itertools

import pytest
from recipe_support import error_of, run

import fluidc as fluid
from fluidc import bench
from fluidc._kernels import backend, ceiling, cores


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
    assert [bench.doubling_up_to(n) for n in (1, 4, 6)] == [[1], [1, 2, 4], [1, 2, 4, 6]]


def test_each_workload_gets_a_line_for_each_thread_count(monkeypatch):
    small = {"rows": 8, "batch": 4, "steps": 2, "width": 16}
    workloads = {
        name: workload._replace(**{k: v for k, v in small.items() if k in workload._fields})
        for name, workload in bench.WORKLOADS.items()
    }
    ticks = itertools.count()
    monkeypatch.setattr(bench, "WORKLOADS", workloads)
    # Every step takes a microsecond on one thread, and half of that on two.
    monkeypatch.setattr(bench, "perf_counter", lambda: next(ticks) / 1e6 / fluid.get_num_threads())
    monkeypatch.setattr(ceiling, "multiply_adds", lambda rounds, parts: 4096 * parts)
    monkeypatch.setattr(cores, "allowed_cpus", lambda: {0, 1})
    status, out, _ = run("bench", "--threads", 2, 1, "--seconds", 0)
    assert status == 0 and f"instruction set: {backend.selected()[0]}" in out
    rows = [line.rsplit(maxsplit=4) for line in out.splitlines()[4:]]
    assert [row[:2] for row in rows] == [[n, t] for n in ("FMA ceiling", *workloads) for t in "12"]
    assert [row[2:] for row in rows[:4]] == [
        ["8.2", "100%", "1.00x"],
        ["32.8", "100%", "4.00x"],
        ["4.1", "50%", "1.00x"],
        ["8.2", "25%", "2.00x"],
    ]


def test_more_threads_than_cpus_are_refused():
    assert "this process may use" in error_of("bench", "--threads", len(cores.allowed_cpus()) + 1)
