"""The peers compute what fluidc does, and the check fails where they do not. Nothing is timed."""

import sys

import agreement
import compare
import engines
import numpy as np
import pytest
from agreement import Disagreement, require_same
from report import counterpart
from whole_sizes import WHOLE_MODELS
from workloads import WORKLOADS, workload

SMALL = {"width": 16, "batch": 3, "vocabulary": 50, "steps": 6, "longest": 12}
# The other workloads differ from one of these only in their sizes.
MODELS = [*{(w.model, w.train): name for name, w in WORKLOADS.items()}.values(), *WHOLE_MODELS]


def small(name):
    w = workload(name)
    w = w._replace(**{size: value for size, value in SMALL.items() if getattr(w, size, None)})
    return w._replace(features=64) if w.model == "voice_step" else w


def record(engine, name):
    return engines.record(engine, small(name), 1)


@pytest.mark.parametrize("name", MODELS)
def test_the_peers_that_start_quickly_agree(name):
    records = {e: engines.record(e, small(name), 1) for e in ("torch", "onnxruntime")}
    if not any(records.values()):
        pytest.skip("no peer of this model is installed")
    for engine, theirs in records.items():
        if theirs:
            require_same(record(counterpart(engine, name), name), theirs)


@pytest.mark.parametrize("name", ["gru_infer", "gru_train", "generate"])
def test_the_other_gru_is_found_out(name):
    with pytest.raises(Disagreement, match="output 1"):
        require_same(record("fluidc", name), record(engines.RESET_AFTER, name))


def test_another_optimizer_shows_in_a_later_loss(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(
        "peers.torch_layers.adam",
        lambda modules, epsilon: torch.optim.Adamax(
            torch.nn.ModuleList(modules).parameters(), 1e-3
        ),
    )
    with pytest.raises(Disagreement, match=r"in step [2-9]"):
        require_same(record("fluidc", "custom_train"), record("torch", "custom_train"))


@pytest.mark.parametrize(
    ("ours", "theirs"), [([1, 2], [1, np.nan]), ([1, np.inf], [1, 2]), ([1, 1], [1])]
)
def test_values_that_are_missing_or_not_finite_never_agree(ours, theirs):
    with pytest.raises(Disagreement):
        require_same([[np.float32(ours)]], [[np.float32(theirs)]])


def test_an_engine_that_stops_computing_while_it_is_timed_is_found_out(monkeypatch):
    step = engines.new_step("fluidc", small("gru_infer"), 1)
    stale = step()
    agreement.require_fresh(step, 1)
    monkeypatch.setattr(engines, "new_step", lambda *arguments: lambda: stale)
    with pytest.raises(Disagreement, match="same outputs"):
        engines.milliseconds("openvino", small("gru_infer"), 1, seconds=0)


def test_the_command_stops_before_it_times_a_peer_that_disagrees(monkeypatch):
    def in_child(job, engine, names, args):
        assert job == "record"
        return {name: [[np.float32([1 if engine == "fluidc" else 1.001])]] for name in names}

    monkeypatch.setattr(compare, "in_child", in_child)
    monkeypatch.setattr(sys, "argv", ["compare.py", "lstm_train", "--engines", "fluidc,jax"])
    with pytest.raises(SystemExit, match="lstm_train: jax does not compute what fluidc does: in"):
        compare.main()
