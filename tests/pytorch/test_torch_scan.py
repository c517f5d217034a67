"""`scan` against the Python loop."""

import warnings

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch_cells import Cell, assert_agree, by_hand

from fluidc.torch import bridge, scan
from fluidc.torch.loops import PythonLoop

pytestmark = [pytest.mark.filterwarnings("error:scan runs"), pytest.mark.usefixtures("in_float64")]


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


def through_a_view(m, x, h):
    total = x + h
    total[:, :2].mul_(2)
    total[:, 3] = h[:, 0]
    return total.tanh()


STEPS = [
    through_a_view,
    lambda m, x, h: x + h * (m.vector > 0),
    normalized_lstm,
    attending,
    in_place,
    lambda m, x, h: torch.no_grad()(m.a)(x + h) + h * m.vector,
    # PyTorch computes whatever does not depend on the step.
    lambda m, x, h: (x + h @ torch.matrix_exp(m.a.weight.triu() / 9)) * (m.vector > 0).double(),
    lambda m, x, h: x + h * StraightThrough.apply(m.vector) * m.vector.max().item(),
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


@pytest.mark.parametrize("step", STEPS)
def test_cells_of_ones_own(step, native_calls):
    state = (torch.randn(3, 4), torch.randn(3, 4)) if step is normalized_lstm else torch.randn(3, 4)
    assert_agree(Cell(step), state)
    assert_agree(Cell(step), state, [2, 6, 0], reverse=True)
    assert len(native_calls) == 2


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


def test_the_keys_of_a_state_may_come_in_another_order():
    cell = Cell(lambda m, x, state: (x, {"b": state["b"] * 2, "a": state["a"] + x}))
    x, ones = torch.ones(2, 3, 4), torch.ones(3, 4)
    assert_close(scan(cell, x, {"a": ones, "b": ones})[1], {"a": ones * 3, "b": ones * 4})


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clamp(-0.1, 0.1)

    @staticmethod
    def backward(ctx, seed):
        return seed


def test_integers_and_bools_with_padding(native_calls):
    embed, gru = nn.Embedding(5, 4), nn.GRUCell(4, 4)
    cell = Cell(
        lambda m, x, h: gru(embed(x[0]), h.masked_fill(x[1][:, None] | (x[0][:, None] == 2), 0))
    )
    words, ends, h = torch.randint(5, [6, 3]), torch.rand(6, 3) < 0.3, torch.randn(3, 4)
    padded = words.masked_fill(torch.arange(6)[:, None] >= torch.tensor([6, 2, 4]), -1)
    results = (
        scan(cell, (padded, ends), h, [6, 2, 4]),
        by_hand(cell, list(zip(words, ends, strict=True)), h, [6, 2, 4]),
    )
    assert_close(*((y, torch.autograd.grad(y[0].sin().sum(), embed.weight)) for y in results))
    assert len(native_calls) == 1


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (lambda h: F.dropout(h * 0 + 1, 0.2), 1, 0.5),
        (lambda h: F.dropout(torch.ones(500, 4), 0.2), 1, 0.5),
        (lambda h: torch.randn_like(h), 0, 1),
        (lambda h: torch.rand(h.shape), 0.5, 12**-0.5),
        (lambda h: h.new_empty(h.shape).bernoulli_(0.2), 0.2, 0.4),
        (lambda h: torch.bernoulli(h * 0 + 0.2), 0.2, 0.4),
        (lambda h: torch.normal(h.detach() * 0 + 2, 3), 2, 3),
    ],
)
def test_random_numbers_follow_the_seed(draw, mean, deviation):
    cell, x, results = Cell(lambda m, x, h: x + h * 0 + draw(h)), torch.zeros(6, 500, 4), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(scan(cell, x, x[0])[0])
    y = results[0]
    assert torch.equal(y, results[1]) and not torch.equal(y, results[2])
    assert len(y.unique(dim=0)) == 6
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=deviation / 20)


def remembering(m, x, memory):
    """Each of two heads has a matrix, and all share a key."""
    key, value = x[:, None, :, None], x[:, None, None, :] * m.memory[0, :2, None]
    memory = memory * m.vector.sigmoid() + key * value
    return (memory @ x[:, None, :, None].expand(-1, 2, -1, -1)).flatten(2), memory


@pytest.mark.parametrize("reverse", [False, True])
def test_large_states_are_computed_again_and_heads_are_rows(reverse, monkeypatch, native_calls):
    for name in ("_MOST_KEPT_BYTES", "_STRETCH_BYTES", "_LARGE_STATE"):
        monkeypatch.setattr(f"fluidc.torch.graphs.recurrence.{name}", 0)
    monkeypatch.setattr("fluidc.torch.graphs.heads._FEWEST_ELEMENTS", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    rows, run = [], bridge.run
    monkeypatch.setattr(
        bridge, "run", lambda *given: rows.append(given[1][0].shape[1]) or run(*given)
    )
    cell, x, results = Cell(remembering), torch.randn(6, 3, 4, requires_grad=True), []
    first, lengths = torch.randn(3, 2, 4, 4, requires_grad=True), torch.tensor([6, 1, 3])
    loop = PythonLoop([x], [first], lengths, reverse)
    plain = loop.finish(lambda x, old: (cell(*x, *old)[0], [cell(*x, *old)[1]]))
    for result in (scan(cell, x, first, lengths, reverse=reverse), plain):
        loss = sum(y.sin().sum() for y in tree_leaves(result))
        results.append([*tree_leaves(result), torch.autograd.grad(loss, [x, first, cell.vector])])
    assert_close(*results)
    # Three stretches, each of them twice, with a row for each head.
    assert rows == [6] * 3 and len(native_calls) == 6


def clipping_gradients(m, x, h):
    total = x + h
    total.register_hook(lambda seed: seed.clamp(-0.1, 0.1))
    return total


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, seed):
        return -seed


def straight_through_in_place(m, x, h):
    total = x + h
    with torch.no_grad():
        total.clamp_(-1, 1)
    return total


def halved(x):
    return x / 2


def filling(m, x, h):
    total = torch.zeros(3, 4)
    total[:, :2] = h[:, 2:]
    return total + x


def changing_a_mask_between_uses(m, x, h):
    mask = torch.ones(4)
    first = x + mask
    return first + (h + mask.mul_(2))


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda m, x, h: (x + h).sort(1)[0], "sort is not supported"),
        (lambda m, x, h: x if (x + h).sum() > 0 else h + x, "into Python, with __bool__"),
        (lambda m, x, h: x + h - h.mean(0), "reduce_mean: it works along the batch axis"),
        (lambda m, x, h: StraightThrough.apply(x + h), "an autograd.Function"),
        (clipping_gradients, "it calls register_hook"),
        (lambda m, x, h: x + torch.from_numpy(np.tanh(h.numpy(force=True))), "with numpy"),
        (straight_through_in_place, "clamp_ is not supported"),
        (lambda m, x, h: x + torch.autocast("cpu")(m.a)(h), "autocast is on inside it"),
        (filling, "assigns to a part"),
        (changing_a_mask_between_uses, "changes a tensor in place"),
        (lambda m, x, h: x + Reversed.apply(h), "an autograd.Function"),
        (lambda m, x, h: x + nn.Parameter(h).detach() + h, "wraps a tensor anew"),
        (lambda m, x, h: x + torch.jit.script(halved)(h), "from TorchScript"),
        (lambda m, x, h: x + h * (m.vector > 0).byte(), "torch.uint8"),
    ],
)
def test_what_is_not_supported_is_named_and_loops(step, reason):
    with pytest.warns(UserWarning, match=reason) as caught:
        assert_agree(Cell(step), torch.randn(3, 4))
    (ours,) = (warning for warning in caught if "scan runs" in str(warning.message))
    assert ours.filename == assert_agree.__code__.co_filename


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(6, 3, 4), torch.ones(2, 4)), "each state needs 3 rows"),
        ((torch.ones(6, 3, 4), torch.ones(3, 4), [1, 7, 2]), "3 integers from 0 to 6"),
        ((torch.ones(6, 3, 4), torch.ones(3, 4), [True] * 3), "3 integers"),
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


def test_nested_keys_may_come_in_another_order():
    cell = Cell(lambda m, x, s: (x, ({"b": s[0]["b"] * 2, "a": s[0]["a"] + x},)))
    x, ones = torch.ones(2, 3, 4), torch.ones(3, 4)
    assert_close(scan(cell, x, ({"a": ones, "b": ones},))[1], ({"a": ones * 3, "b": ones * 4},))


def test_one_tensor_may_be_two_states_and_a_weight():
    cell = Cell(lambda m, x, s: (s[0] * m.first + x, s[1] / 2 - s[0]))
    cell.first = torch.randn(3, 4)
    assert_agree(cell, (cell.first, cell.first))


def delaying(m, x, s):
    """`vector` only feeds the output, and `norm` reaches the last state in the third step."""
    first = m.a(x).detach() + s[0] * m.norm.weight[:4]
    return s[2] * m.vector, (first, s[0], s[1], s[3].detach() + 1)


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("used", [0, 1, 3])
def test_a_gradient_is_none_where_it_is_in_a_loop(count, used):
    cell, x, states = Cell(delaying), torch.randn(count, 3, 4), tuple(torch.randn(4, 3, 4))
    found, outputs, last = tree_leaves(scan(cell, x, states)), [], states
    for row in x:
        output, last = cell(row, last)
        outputs.append(output)
    wanted = [torch.stack(outputs), *last]
    assert [y.requires_grad for y in found] == [y.requires_grad for y in wanted]
    if wanted[used].requires_grad:
        weights = list(cell.parameters())
        assert_close(
            *(
                torch.autograd.grad(y[used].sum(), weights, allow_unused=True)
                for y in (found, wanted)
            )
        )


def test_a_cell_may_write_to_its_state():
    x, h = torch.randn(6, 3, 4), torch.zeros(3, 4)
    with pytest.warns(UserWarning, match="add_ is not supported on an input"):
        assert_close(scan(Cell(lambda m, x, h: h.add_(x)), x, h)[0], x.cumsum(0))
    assert not h.any()


def test_an_unused_output_spoils_no_gradient():
    cell = Cell(lambda m, x, h: ((h * m.vector).abs().log(), m.a(x + h)))
    x, h = torch.randn(2, 3, 4), torch.zeros(3, 4)
    results = scan(cell, x, h)[1], cell(x[1], cell(x[0], h)[1])[1]
    assert_close(*(torch.autograd.grad(last.sum(), cell.a.weight) for last in results))


@pytest.mark.parametrize("last", [torch.tanh, lambda y: y.sort(1)[0]])
def test_padding_reaches_no_gradient(last):
    warnings.simplefilter("ignore")
    cell = Cell(lambda m, x, h: last(h + m.a(x / x.abs().sum(1, True))))
    x, h, lengths = torch.randn(6, 3, 4), torch.randn(3, 4), [2, 6, 0]
    padded = torch.where(torch.arange(6)[:, None, None] < torch.tensor(lengths)[:, None], x, np.nan)
    results = scan(cell, padded, h, lengths)[0], by_hand(cell, x, h, lengths)[0]
    assert_close(*(torch.autograd.grad(y.square().sum(), cell.a.weight) for y in results))


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, h: m.a(x + h).tanh(),
        lambda m, x, h: m.a(x + h).sort(1)[0],
        lambda m, x, h: m.a(x + h) - h.mean(0),
        lambda m, x, h: m.a(x + h) * torch.randperm(4),
    ],
)
def test_the_first_call_may_be_under_checkpoint(step):
    warnings.simplefilter("ignore")
    cell, x, h, results = Cell(step), torch.randn(6, 3, 4), torch.randn(3, 4), []
    for run in (lambda *given: checkpoint(scan, *given, use_reentrant=False), by_hand):
        torch.manual_seed(1)
        results.append(torch.autograd.grad(run(cell, x, h, [6, 2, 3])[0].sum(), cell.a.weight))
    assert_close(*results)


def test_a_python_loop_notices_a_saved_tensor_that_has_changed():
    cell = Cell(lambda m, x, h: (x * m.vector + h).sort(1)[0])
    x = torch.randn(2, 3, 4)
    with pytest.warns(UserWarning, match="sort"):
        first = scan(cell, x, torch.ones(3, 4))[0][0]
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        first.sum().backward()


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, h):
        return torch.tanh(x + self.linear(h))


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
@pytest.mark.parametrize(
    ("convert", "reason"),
    [
        (torch.jit.script, "TorchScript"),
        (torch.ao.quantization.quantize_dynamic, "not supported|gives PyTorch"),
        (lambda cell: torch.compile(cell, backend="eager"), "torch.compile"),
    ],
)
def test_a_converted_cell_runs_as_a_loop(convert, reason):
    cell = convert(Wrapped().float())
    x, h = torch.randn(6, 3, 4).float(), torch.randn(3, 4).float()
    with pytest.warns(UserWarning, match=reason):
        assert_close(scan(cell, x, h), by_hand(cell, x, h, [6] * 3))


def test_a_complex_state_runs_as_a_loop():
    cell, x, h = Cell(lambda m, x, h: h * 1j + x), torch.randn(6, 3, 4), torch.ones(3, 4) + 0j
    with pytest.warns(UserWarning, match="complex128"):
        assert_close(scan(cell, x, h), by_hand(cell, x, h, [6] * 3))
