"""`torch.compile(backend="fluidc")` against eager PyTorch."""

import copy
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import pytest

torch = pytest.importorskip("torch")
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_loop_models import LoopModel, assert_same_results, assign, through_fx

from fluidc.torch import accelerate, report
from fluidc.torch.backend.entry import compile_graph
from fluidc.torch.backend.periods import Repeat, repeats_in

pytestmark = [
    pytest.mark.filterwarnings("error:the backend"),
    pytest.mark.usefixtures("in_float64"),
]
STEPS = 8


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.v = nn.Linear(4, 4), nn.Parameter(torch.randn(4))
        self.filters, self.table = (
            nn.Parameter(torch.randn(4, 1, 3)),
            nn.Parameter(torch.randn(600, 4)),
        )

    def loop(self, x, step=lambda m, x, h: torch.tanh(m.a(h) + x), first=None):
        states = [torch.zeros_like(x[0]) if first is None else first]
        for t in range(STEPS):
            states.append(step(self, x[t], states[-1]))
        return torch.stack(states[1:])

    def forward(self, x, words):
        return self.function(self, x, words)


def inputs(batch=3):
    return torch.randn(STEPS, batch, 4, requires_grad=True), torch.randint(4, [STEPS, batch])


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend=compile_graph)


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert resolve_name(project["entry-points"]["torch_dynamo_backends"]["fluidc"]) is compile_graph


def test_the_longest_repeat_comes_first():
    found = repeats_in("x" + "aabb" * 4 + "y" + "cccccd" * 5, 4, 100)
    assert found[:2] == [Repeat(18, 48, 6), Repeat(1, 17, 4)]


@pytest.mark.parametrize("first", [0, 12])
def test_random_loops(first, native_calls):
    for seed in range(first, first + 12):
        model = LoopModel(seed)
        assert_same_results(model, through_fx(model), model.inputs())
    assert len(native_calls) > 3


def selective(m, x, words):
    u = F.conv1d(x.permute(1, 2, 0), m.filters, m.v, padding=2, groups=4)[..., :STEPS].transpose(
        1, 2
    )
    kept = torch.exp(-u.square()[..., None] * m.a.weight.exp())
    added = torch.einsum("btd,btn->btdn", u, m.a(u))
    state, outputs = torch.zeros_like(kept[:, 0]), []
    for t in range(STEPS):
        state = kept[:, t] * state + added[:, t]
        outputs.append(torch.einsum("bdn,bn->bd", state, u[:, t]))
    return torch.stack(outputs, 1)


def conditional_field(m, x, words):
    paths, gold, rows = x[0], 0, x.new_ones(3).long().cumsum(0) - 1
    for t in range(1, STEPS):
        longer = torch.logsumexp(paths.unsqueeze(2) + m.a.weight, 1) + x[t]
        paths = torch.where(words[t, :, None] > 0, longer, paths)
        gold = gold + m.a.weight[words[t - 1], words[t]] + x[t, rows, words[t] - 4]
    return (paths.logsumexp(1) - gold).mean()


def with_a_decoder(m, x, words):
    logits = F.linear(m.loop(F.embedding(words, m.table) + x), m.table)
    return F.cross_entropy(logits.permute(0, 2, 1), words * 100, ignore_index=200)


def sharing_memory(m, x, words):
    y = m.loop(x).transpose(0, 1)
    return y, y[:, -1], y.clone(), x[1], y.detach()


def writing_through_views(m, x, words):
    y = m.loop(x)
    before, row = y * 1, y.permute(2, 0, 1)[1]
    row.mul_(2)
    assign(y, (slice(None, None, 2), 0), 5.0)
    y.diagonal().add_(1)
    return before, row + 1, m.loop(y)


WHOLE = [
    selective,
    conditional_field,
    with_a_decoder,
    lambda m, x, words: m.loop(x[:, 0], lambda m, x, h: (m.a.weight @ h + x).tanh()),
    lambda m, x, words: m.loop(x[:, None], lambda m, x, h: (m.a(h) + x).tanh()),
    lambda m, x, words: m.loop(x, lambda m, x, h: h - h.mean(0) + x * m.v),
    lambda m, x, words: m.loop(m.loop(x).flip(0)),
    lambda m, x, words: m.loop(x, lambda m, x, h: h ^ (x > 0), words[0, :, None] > m.v) * x,
]


@pytest.mark.parametrize("function", WHOLE)
def test_a_model_is_one_call(function, native_calls, monkeypatch):
    # So that independent channels become rows.
    monkeypatch.setattr("fluidc.torch.graphs.heads._FEWEST_ELEMENTS", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    model = Model(function)
    fast = through_fx(model)
    assert_same_results(model, fast, inputs())
    assert len(native_calls) == 1
    assert "steps: on fluidc" in report(model) and "because" not in report(model)


@pytest.mark.parametrize(
    "function",
    [
        sharing_memory,
        writing_through_views,
        lambda m, x, words: m.loop(m.loop(x).sort(2)[0].cumprod(0)),
        lambda m, x, words: m.loop(x) + m.loop(x, lambda m, x, h: (h + x).sort(1)[0]),
    ],
)
def test_the_rest_stays_with_pytorch(function, native_calls):
    model = Model(function)
    assert_same_results(model, through_fx(model), inputs())
    assert native_calls


def test_results_share_memory_as_in_pytorch():
    x, words = inputs()
    with torch.no_grad():
        y, last, own, row, _ = through_fx(Model(sharing_memory))(x, words)
        y.zero_()
        row.zero_()
    assert not last.any() and own.all() and not x[1].any()


def test_writing_to_a_result_spoils_no_gradient():
    model = Model(lambda m, x, words: (m.loop(x) * m.v).tanh().exp())
    x, words = inputs()
    y = through_fx(model)(x, words)
    y += 1
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, model(x, words))))


def test_second_derivatives():
    model, (x, words) = Model(selective), inputs()
    results = []
    for function in (through_fx(model), model):
        (first,) = torch.autograd.grad(function(x, words).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), model.v))
    assert_close(*results)


def test_a_bad_index_gives_pytorchs_error_and_does_no_harm(native_calls):
    model, (x, words) = Model(with_a_decoder), inputs()
    fast = through_fx(model)
    for bad in (words - 4, words + 600):
        with pytest.raises(IndexError):
            fast(x, bad)
    assert_same_results(model, fast, (x, words))
    assert len(native_calls) == 3


def test_draws_follow_the_seed_and_differ_in_each_step(native_calls):
    model = Model(lambda m, x, words: m.loop(x, lambda m, x, h: F.dropout(h * 0 + x, 0.25)))
    fast, x, results = through_fx(model), torch.ones(STEPS, 200, 4, requires_grad=True), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(fast(x, x))
    y = results[0]
    assert torch.equal(y, results[1]) and not torch.equal(y, results[2])
    assert y.unique().tolist() == pytest.approx([0, 4 / 3]) and abs(y.mean() - 1) < 0.03
    assert len(y.unique(dim=0)) == STEPS and len(native_calls) == 3
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, seed):
        return -seed


class Stateful(nn.Module):
    """It has what only Dynamo can trace."""

    def __init__(self):
        super().__init__()
        self.norm, self.encoder = nn.BatchNorm1d(4), nn.LSTM(4, 2, 2, bidirectional=True)
        self.decoder = nn.GRU(4, 4, batch_first=True)
        self.register_buffer("memory", torch.zeros(4))

    def forward(self, x):
        before = self.memory + self.norm.running_mean
        x = self.encoder(self.norm(x.flatten(0, 1)).view(x.shape))[0]
        y, h, outputs = Reversed.apply(x[-1])[:, None] + before, None, []
        for _ in range(5):
            y, h = self.decoder(y, h)
            outputs.append(y)
        with torch.no_grad():
            self.memory.copy_(h.mean((0, 1)))
        return torch.cat(outputs, 1) + self.memory + self.norm.running_mean, h


def test_through_dynamo_with_buffers_layers_and_new_sizes(native_calls):
    plain = Stateful()
    model = copy.deepcopy(plain)
    fast = compiled(model)
    for batch in (3, 3, 2):
        x, results = torch.randn(5, batch, 4), []
        for function, own in ((fast, model), (plain, plain)):
            y, h = function(x)
            gradients = torch.autograd.grad(y.sin().sum() + h.sum(), list(own.parameters()))
            results.append((y, h, gradients, copy.deepcopy(own.state_dict())))
            for parameter in own.parameters():
                parameter.data.mul_(0.9)
        assert_close(*results)
    assert len(native_calls) == 3 * 2
    assert "steps at test_torch_backend.py" in report(fast) and "LSTM x2" in report(fast)
    assert not torch._dynamo.config.allow_rnn


def test_a_graph_without_a_loop_is_left_alone(native_calls):
    model = Model(lambda m, x, words: m.a(x).tanh())
    fast = through_fx(model)
    assert_same_results(model, fast, inputs())
    assert not native_calls and "no loop" in report(model)


def test_packed_sequences_stay_accelerated(native_calls):
    plain, x = nn.Sequential(nn.GRU(4, 4)), pack_padded_sequence(torch.randn(3, 2, 4), [3, 1])
    assert_close(compiled(accelerate(copy.deepcopy(plain)))(x)[1], plain(x)[1])
    assert len(native_calls) == 1


def test_an_associative_scan_is_a_loop_for_this_backend_only(native_calls):
    from torch._higher_order_ops.associative_scan import associative_scan

    def scanned(m, x, words):
        pair = x.sigmoid()[..., None] * m.v, x[..., None] * m.v
        settings = {"dim": 0, "reverse": True, "combine_mode": "generic"}
        states = associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), pair, **settings)[
            1
        ]
        return states @ x[..., None]

    model, given = Model(scanned), inputs()
    fast = compiled(model)
    tree = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(fast(*given), tree(*given))
    assert len(native_calls) == 1 and "7 steps at" in report(fast)


def test_a_loop_under_checkpoint_with_a_weight_that_each_step_computes(native_calls):
    def step(m, x, h):
        return torch.tanh(h @ torch.matrix_exp(m.a.weight) + x)

    model = Model(lambda m, x, words: checkpoint(m.loop, x, step, use_reentrant=False) * 2)
    assert_same_results(model, compiled(model), inputs())
    assert len(native_calls) == 2 and "matrix_exp is not supported\n" in report(model) + "\n"


def test_under_autocast(native_calls):
    model = Model(lambda m, x, words: m.a(m.loop(x))).float()
    x, words = inputs()
    with torch.autocast("cpu"):
        assert_close(
            compiled(model)(x.float(), words), model(x.float(), words), atol=0.03, rtol=0.03
        )
    assert len(native_calls) == 1
