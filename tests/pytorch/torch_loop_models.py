"""Random models with a Python loop over time, many of which are not quite regular.

Dynamo takes a second for each model, so `through_fx` makes the same kind of graph without it.
"""

import operator
import random

import torch
from torch import fx, nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

WIDTH, WORDS = 4, 7
# Of the model, a step's input and the state.
CELLS = [
    lambda m, x, h: torch.tanh(m.a(h) + x),
    lambda m, x, h: m.gru(x, h),
    lambda m, x, h: m.gru(m.gru(x, h), h),
    lambda m, x, h: m.norm(m.b(torch.cat([x, h], 1))),
    lambda m, x, h: torch.maximum(h - m.v.exp(), x),
    lambda m, x, h: (h.unsqueeze(2) + m.a.weight).logsumexp(1) / 2 + x,
    lambda m, x, h: torch.einsum("bi,bj,j->bi", h, x, m.v).sin() + x,
    lambda m, x, h: (h - h.mean(0, keepdim=True)).tanh() + x,
    lambda m, x, h: (m.a(x) * 1).add_(h).relu_() / 2,
    lambda m, x, h: torch.where(x > 0, h * m.v.sigmoid(), x.roll(1, 1)),
    lambda m, x, h: h.sort(1)[0] / 2 + x,
    lambda m, x, h: h / 2 + x.sort(1)[0],
    lambda m, x, h: h.detach() / 2 + m.a(x + h).softmax(1),
    lambda m, x, h: h + x,
]
# Of the model, the state and the states so far.
ODDITIES = [
    lambda m, h, past: h.detach(),
    lambda m, h, past: h * 0.5,
    lambda m, h, past: past[0],
    lambda m, h, past: past[len(past) // 2],
    lambda m, h, past: past[max(len(past) - 2, 0)],
    lambda m, h, past: h.new_zeros(m.batch, WIDTH),
    lambda m, h, past: h.flip(1),
]
READS = ["index", "unbind", "split", "narrow", "backwards", "pairs", "words", "feedback", "same"]
WRITES = ["stack", "cat", "buffer", "grow", "last", "sum", "loss", "some", "reread", "reversed"]
EXTRAS = ["none", "none", "time", "mask", "lengths", "lag", "first", "two", "periodic"]


def assign(tensor, index, value):
    if isinstance(tensor, fx.Proxy):
        tensor.tracer.create_proxy("call_function", operator.setitem, (tensor, index, value), {})
    else:
        tensor[index] = value


class Gru(nn.GRUCell):
    def forward(self, x, h):
        return torch.gru_cell(x, h, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)


class LoopModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        draw = random.Random(seed)
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.gru, self.norm = Gru(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.embed, self.head = nn.Embedding(WORDS, WIDTH, 0), nn.Linear(WIDTH, WORDS)
        self.v = nn.Parameter(torch.randn(WIDTH))
        self.batch, self.steps = draw.choice([1, 3, 4]), draw.choice([6, 11, 14])
        self.cell, self.read, self.write, self.extra = map(
            draw.choice, (CELLS, READS, WRITES, EXTRAS)
        )
        self.odd = {
            draw.randrange(self.steps): draw.choice(ODDITIES) for _ in range(draw.randrange(3))
        }
        # In one step it may read another's input.
        self.times = list(range(self.steps))
        if draw.random() < 0.3:
            self.times[draw.randrange(self.steps)] = draw.randrange(self.steps)
        self.is_learned = draw.random() < 0.3

    def inputs(self):
        x = torch.randn(self.batch, self.steps, WIDTH, requires_grad=True)
        words = torch.randint(WORDS, [self.batch, self.steps])
        return x, words, torch.randint(self.steps + 1, [self.batch])

    def reader(self, x, words, past):
        unbound, split = x.unbind(1), x.split(1, 1)
        return {
            "index": lambda t: x[:, t],
            "unbind": lambda t: unbound[t],
            "split": lambda t: split[t].squeeze(1),
            "narrow": lambda t: x.transpose(0, 1)[t : t + 1].reshape(-1, WIDTH),
            "backwards": lambda t: x[:, -1 - t],
            "pairs": lambda t: x[:, max(t - 1, 0) : t + 1].sum(1),
            "words": lambda t: self.embed(words[:, t]),
            "feedback": lambda t: self.a(past[-1]) if t > 4 else x[:, t],
            "same": lambda t: x[:, 0],
        }[self.read]

    def extended(self, t, new, past, words, lengths):
        return {
            "none": lambda: new,
            "time": lambda: past[-1] + (new - past[-1]) / (t + 1),
            "mask": lambda: new.masked_fill(words[:, t, None] == 1, 0.5),
            "lengths": lambda: torch.where((lengths > t)[:, None], new, past[-1]),
            "lag": lambda: new - past[max(t - 1, 0)] / 3,
            "first": lambda: new + past[min(t, 1)] / 3,
            "two": lambda: self.a(new).tanh(),
            "periodic": lambda: new if t % 2 else -new,
        }[self.extra]()

    def forward(self, x, words, lengths):
        h = self.v.expand(self.batch, -1) if self.is_learned else x.new_zeros(self.batch, WIDTH)
        past, buffer, total, grown = [h], torch.zeros_like(x), 0, None
        read = self.reader(x, words, past)
        for t, time in enumerate(self.times):
            if self.write == "reread" and t:
                h = buffer[:, t - 1].clone()
            if t in self.odd:
                h = self.odd[t](self, h, past)
            h = self.extended(t, self.cell(self, read(time), h), past, words, lengths)
            past.append(h)
            if self.write in ("buffer", "reread") or (self.write == "some" and t % 3):
                assign(buffer, (slice(None), t), h)
            elif self.write == "grow":
                grown = h if grown is None else torch.cat([grown, h], 1)
            elif self.write == "sum":
                total = total + h.square().sum(1)
            elif self.write == "loss":
                total = total + F.cross_entropy(self.head(h), words[:, t])
        return h, {
            "stack": lambda: torch.stack(past[1:], 1),
            "reversed": lambda: torch.stack(past[::-1]),
            "cat": lambda: torch.cat([each.unsqueeze(1) for each in past], 1),
            "grow": lambda: grown,
            "last": lambda: self.head(h),
            "sum": lambda: total,
            "loss": lambda: total,
        }.get(self.write, lambda: buffer)()


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module, name):
        return False


def through_fx(model):
    """As Dynamo gives it to the backend: with the parameters among the inputs."""
    from fluidc.torch.backend.entry import compile_graph

    graph, weights = _Tracer().trace(model), []
    first = next(iter(graph.nodes))
    for node in graph.find_nodes(op="get_attr"):
        weights.append(operator.attrgetter(node.target)(model))
        with graph.inserting_before(first):
            node.replace_all_uses_with(graph.placeholder(f"weight{len(weights)}"))
        graph.erase_node(node)
    compiled = compile_graph(fx.GraphModule(nn.Module(), graph), [])
    return lambda *inputs: compiled(*weights, *inputs)


def assert_same_results(model, compiled, inputs, **tolerances):
    """Values, strides and gradients, which are None in the same places."""
    sources = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
    results = []
    for function in (compiled, model):
        outputs = tree_leaves(function(*inputs))
        found = [outputs, [y.requires_grad for y in outputs], [y.is_contiguous() for y in outputs]]
        if terms := [(y + 0.5).sin().sum() for y in outputs if y.requires_grad]:
            found.append(torch.autograd.grad(sum(terms), sources, allow_unused=True))
        results.append(found)
    assert_close(*results, **tolerances)
