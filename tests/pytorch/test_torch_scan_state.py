"""`scan` reads a cell and its surroundings anew in each call, and leaves them as a loop would."""

import gc
import itertools
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from logging import getLogger
from types import SimpleNamespace

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from torch_cells import Cell, assert_agree, by_hand

from fluidc.torch import scan

pytestmark = [pytest.mark.filterwarnings("error:scan runs"), pytest.mark.usefixtures("in_float64")]
GAIN, CALLS = 0.5, 0


def test_a_changed_weight_or_attribute_is_seen():
    cell, h = Cell(lambda m, x, h: m.a(x + h).tanh() * m.gain + m.memory.sum(1)), torch.randn(3, 4)
    assert_agree(cell, h)
    cell.a.weight.data.mul_(2)
    cell.memory = cell.memory + 1
    assert_agree(cell, h)
    cell.gain = 0.7
    assert_agree(cell, h)


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (np.float32, float),
        (lambda n: {"gain": n}, lambda held: held["gain"]),
        (lambda n: [[n]], lambda held: held[0][0]),
        (lambda n: {"gain": torch.tensor(n)}, lambda held: held["gain"]),
        (lambda n: SimpleNamespace(gain=n), lambda held: held.gain),
        (lambda n: np.array([n]), lambda held: held[0]),
        (lambda n: lambda: n, lambda held: held()),
    ],
)
def test_any_kind_of_attribute_is_seen(make, read):
    cell = Cell(lambda m, x, h: x + h * read(m.gain))
    for gain in (0.5, 0.25, 0.75):
        # The next one may get the same address.
        del cell.gain
        cell.gain = make(gain)
        assert_agree(cell, torch.randn(3, 4))


def test_a_setting_that_changes_in_place_is_seen():
    cell = Cell(lambda m, x, h: x + h * m.config.gains["state"])
    cell.config = SimpleNamespace(gains={})
    for cell.config.gains["state"] in (0.5, 0.25):
        assert_agree(cell, torch.randn(3, 4))


def test_globals_closures_and_far_settings_are_seen(monkeypatch):
    table, deep, activation, memory = [0.5] * 1000, [[[[[[0.5]]]]]], torch.tanh, torch.ones(4)
    cell = Cell(
        lambda m, x, h: activation(x + h * GAIN * table[7] * deep[0][0][0][0][0][0]) * memory
    )
    h = torch.randn(3, 4)
    assert_agree(cell, h)
    monkeypatch.setitem(globals(), "GAIN", 0.25)
    assert_agree(cell, h)
    table[7] = deep[0][0][0][0][0][0] = 2
    assert_agree(cell, h)
    activation = torch.sigmoid
    assert_agree(cell, h)
    memory = torch.randn(4)
    assert_agree(cell, h)
    monkeypatch.setattr(Cell, "forward", lambda m, x, h: x - h)
    assert_agree(cell, h)


def test_a_tensor_in_a_closure_gets_its_gradient():
    source, x, h = torch.randn(3, 4, requires_grad=True), torch.randn(6, 3, 4), torch.randn(3, 4)
    cell = Cell(lambda m, x, h: (x + h * source).tanh())
    results = scan(cell, x, h)[0], by_hand(cell, x, h, [6] * 3)[0]
    assert_close(*(torch.autograd.grad(y.sum(), source) for y in results))


@pytest.mark.parametrize(
    "constrain", [parametrizations.weight_norm, parametrizations.spectral_norm]
)
def test_cached_parametrizations_are_current(constrain):
    cell, x, h = Cell(lambda m, x, h: m.a(x + h).tanh()), torch.randn(6, 3, 4), torch.randn(3, 4)
    constrain(cell.a)
    weights = list(cell.a.parameters())
    for _ in range(3):
        with parametrize.cached():
            results = scan(cell, x, h)[0], by_hand(cell, x, h, [6] * 3)[0]
        found = [torch.autograd.grad(y.sum(), weights, retain_graph=True) for y in results]
        assert_close((results[0], found[0]), (results[1], found[1]))
        for weight in weights:
            weight.data.add_(torch.randn_like(weight))


def test_a_power_iteration_outside_the_cache_runs_in_each_step():
    cell, x, h = Cell(lambda m, x, h: m.a(x + h)), torch.randn(6, 3, 4), torch.randn(3, 4)
    parametrizations.spectral_norm(cell.a)
    with parametrize.cached():
        scan(cell, x, h)
    with pytest.warns(UserWarning, match="changes a tensor in place"):
        scan(cell, x, h)


def test_the_cell_keeps_its_own_parameters_while_threads_share_it():
    def step(m, x, h):
        assert m.a.weight is weight
        return m.a(x + h).tanh()

    def serve(batch):
        x, h = torch.randn(3, batch, 4), torch.randn(batch, 4)
        with torch.no_grad():
            assert_close(scan(cell, x, h), by_hand(cell, x, h, [3] * batch))

    cell, interval = Cell(step), sys.getswitchinterval()
    weight = cell.a.weight
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(serve, [*range(1, 9)] * 2))
    finally:
        sys.setswitchinterval(interval)
    assert cell.a.weight is weight


def test_no_cell_or_weight_is_kept_alive():
    cell = Cell(lambda m, x, h: m.a(x + h))
    scan(cell, torch.randn(6, 3, 4), torch.randn(3, 4))
    references = [weakref.ref(cell), weakref.ref(cell.a.weight)]
    del cell
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_logger_is_no_setting():
    cell = Cell(lambda m, x, h: m.logger.debug("a step") or x + h)
    cell.logger = getLogger("cell")
    assert_agree(cell, torch.randn(3, 4))


def counting(m, x, h):
    m.gain += 1
    return x + h / m.gain


def switching_late(m, x, h):
    global CALLS
    CALLS += 1
    return x + h if CALLS < 4 else x - h


def counting_in_a_tensor(m, x, h):
    m.memory.add_(1)
    return x + h


def remembering(m, x, h):
    m.memory = m.memory * 0.5 + x[:, None]
    return h + m.memory.sum(1)


def logging(m, x, h):
    m.log.append(h)
    return x + m.log[len(m.log) // 2]


def counting_far_away(m, x, h):
    m.far[0][0][0][0][0][0] += 1
    return x + h * torch.tensor(m.far[0][0][0][0][0][0])


def drawing_from_an_iterator():
    times = itertools.count()
    return lambda m, x, h: x + h if next(times) < 4 else x - h


def drawing_from_a_generator():
    generator = np.random.default_rng(0)
    return lambda m, x, h: x + h if generator.random() < 0.8 else x - h


@pytest.mark.parametrize(
    ("make_step", "reason"),
    [
        (lambda: counting, "changes gain"),
        (lambda: switching_late, "changes CALLS"),
        (lambda: counting_in_a_tensor, "changes a tensor in place"),
        (lambda: remembering, "changes memory"),
        (lambda: logging, "changes log"),
        (lambda: counting_far_away, "does not repeat"),
        (drawing_from_an_iterator, "reach times"),
        (drawing_from_a_generator, "the generator"),
        (lambda: lambda m, x, h: x + h if random.random() < 0.9 else x, "the generator"),
        (lambda: lambda m, x, h: x + h if np.random.rand() < 0.9 else x, "the generator"),
        (lambda: lambda m, x, h: x + h if torch.rand(1) < 0.9 else x, "into Python"),
        (lambda: lambda m, x, h: F.rrelu(x + h, training=True), "rrelu"),
        (lambda: lambda m, x, h: x + h * torch.randperm(4), "random numbers"),
        (lambda: lambda m, x, h: m.batch_norm(x + h), "not supported"),
    ],
)
def test_a_side_effect_happens_once_in_each_step(make_step, reason, monkeypatch):
    def twice(run):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(1)
        monkeypatch.setitem(globals(), "CALLS", 0)
        cell, x, h = Cell(make_step()), torch.randn(6, 3, 4), torch.randn(3, 4)
        cell.log, cell.far, cell.batch_norm = [], [[[[[[0.0]]]]]], nn.BatchNorm1d(4)
        results = [run(cell, x, h, [6] * 3) for _ in range(2)]
        return results, cell.state_dict(), cell.memory, cell.log, CALLS, torch.rand(1)

    with pytest.warns(UserWarning, match=reason):
        assert_close(twice(scan), twice(by_hand))


def test_a_side_effect_that_is_switched_on_later_is_seen():
    def step(m, x, h):
        if m.is_logging:
            log.append(h)
        return x + h

    cell, log, x, h = Cell(step), [], torch.randn(6, 3, 4), torch.randn(3, 4)
    cell.is_logging = False
    scan(cell, x, h)
    cell.is_logging = True
    with pytest.warns(UserWarning, match="changes log"):
        scan(cell, x, h)
    assert len(log) == 6


@pytest.mark.parametrize(
    "register",
    [
        lambda cell: cell.a.register_full_backward_pre_hook(lambda _, seeds: (seeds[0] * 2,)),
        lambda _: nn.modules.module.register_module_forward_hook(lambda _, given, y: y * 0.5),
    ],
)
def test_a_later_hook_is_run(register):
    cell = Cell(lambda m, x, h: m.a(x + h))
    assert_agree(cell, torch.randn(3, 4))
    with register(cell), pytest.warns(UserWarning, match="a hook"):
        assert_agree(cell, torch.randn(3, 4))
