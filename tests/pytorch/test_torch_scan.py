"""`scan` against the Python loop."""

from logging import getLogger
from types import SimpleNamespace

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from fluidc.torch import scan

pytestmark = pytest.mark.filterwarnings("error:scan runs")


@pytest.fixture(autouse=True)
def in_float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class Cell(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.gain = step, 0.3
        self.a, self.b, self.norm = nn.Linear(4, 4), nn.Linear(8, 16, bias=False), nn.LayerNorm(16)
        self.vector, self.memory = nn.Parameter(torch.randn(4)), torch.randn(3, 5, 4)

    def forward(self, x, h):
        return self.step(self, x, h)


def normalized_lstm(m, x, state):
    write, forget, new, read = m.norm(m.b(torch.cat([x, state[0]], -1))).chunk(4, 1)
    c = forget.sigmoid() * state[1] + write.sigmoid() * new.tanh()
    h = read.sigmoid() * F.layer_norm(c, [4]).tanh()
    return h, (h, c)


def attending(m, x, h):
    weights = (m.memory @ m.a(h).unsqueeze(2)).squeeze(2).softmax(-1)
    return {"weights": weights}, torch.tanh(x + (weights[:, :, None] * m.memory).sum(1))


def in_place(m, x, h):
    total = m.a(x)
    total += h
    return F.relu(total, inplace=True)


STEPS = [
    normalized_lstm,
    attending,
    in_place,
    lambda m, x, h: m.a(x) + h.data * h.tanh() * m.vector.data,
    lambda m, x, h: F.selu(h) / 4 + F.celu(x, 0.5) * F.hardswish(x) + F.elu(x, 0.3).clip(-0.2, 1),
    lambda m, x, h: F.glu(torch.cat([x, h], 1)) * (h @ m.vector)[:, None] @ m.a.weight.mT,
    lambda m, x, h: torch.lerp(h, x, m.a(x).sigmoid()) * m.gain - 0.1,
    lambda m, x, h: F.gelu(x @ m.a.weight.t()) + F.silu(h) / 3 - F.elu(h, 0.5) * m.vector.exp(),
    lambda m, x, h: F.softplus(h, 2) * F.relu6(x) + F.leaky_relu(x, 0.1) ** 2 / (1 + h.abs()),
    lambda m, x, h: (
        F.rms_norm(1 - h.detach() + x, [4], m.vector).clamp(-0.7, 0.9) + h.mean(1, True)
    ),
    lambda m, x, h: torch.stack(
        [x[:, 0], h[:, -1], *(x * h).split([1, 3], 1)[1][:, 1:].unbind(1)], 1
    ),
    lambda m, x, h: (h.view(3, 2, 2).transpose(1, 2).flatten(1) + x).log_softmax(1).maximum(-x),
    lambda m, x, h: (
        F.dropout(torch.addmm(m.vector, h, m.a.weight), 0.5, False) * torch.tensor(0.5) + x
    ),
]


def by_hand(cell, x, state, lengths, reverse=False):
    outputs = []
    for time in range(len(x))[:: -1 if reverse else 1]:
        result, running = cell(x[time], state), (torch.tensor(lengths) > time)[:, None]
        has_output = len(tree_leaves(result)) > len(tree_leaves(state))
        output, new = result if has_output else (tree_leaves(result)[0], result)
        state = tree_map(lambda a, b, running=running: torch.where(running, a, b), new, state)
        outputs.append(tree_map(lambda y, running=running: y * running, output))
    return tree_map(lambda *ys: torch.stack(ys), *outputs[:: -1 if reverse else 1]), state


def assert_agree(cell, state, lengths=None, reverse=False, order=1):
    x, results = torch.randn(6, 3, 4, requires_grad=True), []
    sources = [x, *(s.requires_grad_() for s in tree_leaves(state)), *cell.parameters()]
    for result in (
        scan(cell, x, state, lengths, reverse=reverse),
        by_hand(cell, x, state, lengths or [6] * 3, reverse),
    ):
        found = tree_leaves(result)
        for remaining in reversed(range(order)):
            loss = sum(y.sin().sum() for y in found)
            found = torch.autograd.grad(
                loss, sources, create_graph=remaining > 0, materialize_grads=True
            )
        results.append([result, found])
    assert_close(*results, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("step", STEPS)
def test_cells_of_ones_own(step):
    state = (torch.randn(3, 4), torch.randn(3, 4)) if step is normalized_lstm else torch.randn(3, 4)
    assert_agree(Cell(step), state)
    assert_agree(Cell(step), state, [2, 6, 0], reverse=True)


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell, nn.RNNCell])
@pytest.mark.parametrize("order", [1, 2])
def test_pytorchs_cells(kind, order):
    state = (torch.randn(3, 5), torch.randn(3, 5)) if kind is nn.LSTMCell else torch.randn(3, 5)
    assert_agree(kind(4, 5, bias=order == 1), state, [6, 1, 3], order=order)


def test_batch_first_and_no_gradient():
    cell, x, h = nn.GRUCell(4, 5), torch.randn(3, 6, 4), torch.randn(3, 5)
    with torch.inference_mode():
        outputs, last = scan(cell, x, h, batch_first=True)
    assert_close((outputs.transpose(0, 1), last), by_hand(cell, x.transpose(0, 1), h, [6] * 3))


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


@pytest.mark.parametrize("choose", [torch.maximum, torch.minimum, torch.max, torch.min])
def test_a_tie_shares_the_gradient(choose):
    assert_agree(Cell(lambda m, x, h: choose(h, m.a(x).relu() * x)), torch.zeros(3, 4))


def test_the_keys_of_a_state_may_come_in_another_order():
    cell = Cell(lambda m, x, state: (x, {"b": state["b"] * 2, "a": state["a"] + x}))
    x, ones = torch.ones(2, 3, 4), torch.ones(3, 4)
    assert_close(scan(cell, x, {"a": ones, "b": ones})[1], {"a": ones * 3, "b": ones * 4})


def test_tracing_leaves_gradients_off():
    cell = Cell(lambda m, x, h: torch.no_grad()(m.a)(x) + h)
    with torch.no_grad(), pytest.warns(UserWarning, match="Python loop"):
        scan(cell, torch.ones(2, 3, 4), torch.ones(3, 4))
        assert not torch.is_grad_enabled()


def test_a_logger_is_no_setting():
    cell = Cell(lambda m, x, h: m.logger.debug("a step") or x + h)
    cell.logger = getLogger("cell")
    assert_agree(cell, torch.randn(3, 4))


def counting(m, x, h):
    m.gain += 1
    return x + h / m.gain


def remembering(m, x, h):
    m.memory = m.memory * 0.5 + x[:, None]
    return h + m.memory.sum(1)


def logging(m, x, h):
    m.log.append(h)
    return x + m.log[len(m.log) // 2]


@pytest.mark.parametrize("step", [counting, remembering, logging])
def test_a_cell_that_changes_itself_does_so_once_in_each_step(step):
    cell, twin, x, h = Cell(step), Cell(step), torch.randn(6, 3, 4), torch.randn(3, 4)
    cell.log, twin.log, twin.memory = [], [], cell.memory
    with pytest.warns(UserWarning, match="it changes its attribute"):
        assert_close(scan(cell, x, h), by_hand(twin, x, h, [6] * 3))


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


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clamp(-0.1, 0.1)

    @staticmethod
    def backward(ctx, seed):
        return seed


def clipping_gradients(m, x, h):
    total = x + h
    total.register_hook(lambda seed: seed.clamp(-0.1, 0.1))
    return total


def through_a_view(m, x, h):
    total = x + h
    total[:, :2].mul_(2)
    return total.tanh()


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda m, x, h: (x + h).sort(1)[0], "sort is not supported"),
        (lambda m, x, h: x if (x + h).sum() > 0 else h + x, "cannot be traced"),
        (lambda m, x, h: x + h - h.mean(0), "reduce_mean: it works along the batch axis"),
        (lambda m, x, h: StraightThrough.apply(x + h), "StraightThrough has a backward"),
        (clipping_gradients, "it calls register_hook"),
        (lambda m, x, h: x + torch.from_numpy(np.tanh(h.numpy(force=True))), "does not see"),
        (through_a_view, "mul_ is not supported"),
    ],
)
def test_what_is_not_supported_is_named_and_loops(step, reason):
    with pytest.warns(UserWarning, match=reason) as caught:
        assert_agree(Cell(step), torch.randn(3, 4))
    assert caught[0].filename == __file__


def test_dropout_in_training_draws_as_the_loop_does():
    cell, x, h = (
        Cell(lambda m, x, h: F.dropout(x + h, 0.5)),
        torch.randn(6, 3, 4),
        torch.randn(3, 4),
    )
    torch.manual_seed(1)
    with pytest.warns(UserWarning, match="dropout"):
        found = scan(cell, x, h)
    torch.manual_seed(1)
    assert_close(found, by_hand(cell, x, h, [6] * 3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(6, 3, 4), torch.ones(2, 4)), "each state needs 3 rows"),
        ((torch.ones(6, 3, 4), torch.ones(3, 4), [1, 7, 2]), "3 integers from 0 to 6"),
        ((torch.ones(0, 3, 4), torch.ones(3, 4)), "at least one"),
        ((torch.ones(6, 3, 4), torch.ones(3, 1)), r"took a state of \[\[3, 1\]\]"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        scan(
            Cell(lambda m, x, h: x + h),
            *(a.double() if torch.is_tensor(a) else a for a in arguments),
        )
