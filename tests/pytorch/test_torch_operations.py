"""Each operation that `scan` takes against PyTorch's, in values and in gradients.

The tables hold Python expressions, and the checks know only `scan` and its warning. So they do
not depend on how an operation is carried out.
"""

import itertools
import math
import warnings
from operator import itemgetter

import pytest

torch = pytest.importorskip("torch")
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from fluidc.torch import scan
from fluidc.torch.graphs import nodes
from fluidc.torch.graphs.building import Graph
from fluidc.torch.graphs.memory import Memory
from fluidc.torch.graphs.programs import Part
from fluidc.torch.graphs.recurrence import Step
from fluidc.torch.graphs.stepping import Plan
from fluidc.torch.graphs.tracing import Layout, traced

INF, NAN = math.inf, math.nan
TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-11}
# Each kink, bound and threshold of the expressions below is among these.
SIZES = [0, 1e-30, 1e-8, 1e-3, 0.1, 0.5, 0.999, 1, 2, 3, 6, 19, 20, 21, 50, 100, 1e4, 1e15, INF]
NUMBERS = [*SIZES, *(-float(size) for size in SIZES), NAN]


def each(pattern, *choices):
    return [pattern.format(*chosen) for chosen in itertools.product(*choices)]


SCALARS = ["0", "1", "-1", "2", "0.1", "-3.7", "1e-20", "1e20", "True"]
BOUNDS = ["None", "-1", "0", "0.1", "2", "INF", "-INF"]
BOTH = [f"{low}, {high}" for low, high in itertools.product(BOUNDS, BOUNDS)][1:]

# Of x, for each of NUMBERS.
OF_ONE = {
    "functions": each(
        "x.{}()", ["abs", "acos", "asin", "atan", "cos", "erf", "exp", "log", "log1p"]
    )
    + each("x.{}()", ["neg", "reciprocal", "relu", "rsqrt", "sigmoid", "sin", "sqrt", "square"])
    + each("x.{}()", ["tanh", "detach", "clone", "contiguous"]),
    "activations": [
        *each("F.{}(x)", ["relu6", "hardswish", "selu", "gelu", "silu", "mish"]),
        "F.hardsigmoid(x)",
        "F.logsigmoid(x)",
        "F.gelu(x, approximate='tanh')",
        "x.data",
    ],
    "sums": each("x {} {}", "+-", SCALARS[:-1]) + each("{} - x", SCALARS[:-1]),
    "factors": each("x {} {}", "*/", SCALARS) + each("{} / x", SCALARS),
    "scaled numbers": each("torch.{}(x, 0.3, alpha={})", ["add", "sub", "rsub"], [0, -2, 0.1]),
    "powers": each("x ** {}", [0, 1, 2, 3, 4, 5, -1, -2, -3, 0.5, -0.5, 1.5, 0.1, -0.3, 2.0]),
    "bases": each("({}) ** x", [0, 1, 2, 0.1, -2]),
    "clamp": each("x.clamp({})", BOTH),
    "one bound": [*each("x.clamp_{}({})", ["min", "max"], BOUNDS[1:]), "x.clip(-0.5, 3)"],
    "hardtanh": each("F.hardtanh(x, {}, {})", [-1, -0.1, 0, "-INF"], [0.1, 1, 6, "INF"]),
    "leaky_relu": each("F.leaky_relu(x, {})", [0, 0.01, 1, 3, -0.5]),
    "elu": each("F.{}(x, {})", ["elu", "celu"], [1, 0.1, 0.5, 3]) + each("F.elu(x, {})", [0, -1]),
    "softplus": each("F.softplus(x, {}, {})", [1, 2, 0.1, -1, 100], [20, 50, 1, 0, -3]),
    "dropout": ["F.dropout(x, 0.5, False)", "F.dropout(x, 0, True)"],
    "in place": each("(x * 1).{}", ["relu_()", "sigmoid_()", "mul_(3)", "clamp_(0, 1)", "pow_(2)"])
    + each(
        "F.{}(x * 1, inplace=True)",
        ["relu", "relu6", "elu", "selu", "silu", "leaky_relu", "hardtanh"],
    ),
}

# Of x and y, for each pair of NUMBERS.
OF_TWO = {
    "arithmetic": each("x {} y", ["+", "-", "*", "/", "**"]),
    "alpha": each("torch.{}(x, y, alpha={})", ["add", "sub", "rsub"], [0, -2, 0.1]),
    "extremes": each("torch.{}(x, y)", ["maximum", "minimum", "max", "min"]),
    "bounds": [
        "x.clamp(y)",
        "x.clamp(None, y)",
        "x.clamp_min(y)",
        "x.clamp_max(y)",
        "x.clamp(y, y)",
        "x.clamp(-y, y)",
        "x.clamp(y, y * 2)",
    ],
    "lerp": each("torch.lerp(x, y, {})", [0, 1, 0.1, 0.5, 0.999, -2, 3, "y.sigmoid()"]),
    "addcmul": each("torch.addcmul(x, x, y, value={})", [1, 0, -0.1]),
}

AXES = [1, 2, 3, -1, -2, -3]
SLICES = [
    ":",
    "1:",
    ":-1",
    "-2:",
    "::2",
    "1::3",
    "-99:99",
    "2:99",
    "-3:-1",
    "0:1",
    "::99",
    "0",
    "-1",
]
OPERANDS = ["x", "x[:,:1]", "x[:,:,:1]", "x[...,:1]", "x[:,:1,:1,:1]"]
OPERANDS += ["s", "v", "m", "m[:,:1]", "m[:1]", "t", "t[:,:1]", "t[None]", "p"]

# Of x [3, 3, 4, 6] and h [3, 6], which vary, and of the weights s [], v [6], m [4, 6], w [6, 6],
# t [3, 4, 6] and p [3, 1, 1, 6]. The batch is as large as another axis, to show any mix-up.
OF_SHAPES = {
    "broadcasts": each("x {} {}", "+*", OPERANDS) + each("{} {} x", OPERANDS, "-/"),
    "outer broadcasts": each("x[...,:1] {} {}", "-*", ["v", "m", "t", "x[:,:1,:1]"])
    + each("h[:,:1] {} {}", "-*", ["v", "h", "s", "v[:3]"])
    + ["h[:,0] * v[:3]", "h[:,0] + s", "h[:,:,None] * h[:,None]"],
    "other broadcasts": each("torch.maximum(x, {})", ["s", "v", "t"])
    + each("x.clamp({0}, {0} + 1)", ["s", "v"])
    + each("torch.lerp({})", ["x, v, s", "v, x, m", "v, m, x", "s, x, 0.3"])
    + ["torch.addcmul(v, x, m)", "torch.addcmul(x, s, v, value=2)", "x.abs() ** s", "s.abs() ** x"],
    "reductions": each("x.{}({}, keepdim={})", ["sum", "mean"], AXES, [False, True]),
    "several axes": each("x.{}({})", ["sum", "mean"], [(1, 2), (3, 1), (-1, -2), [1, 2, 3], [2]]),
    "softmax": [
        *each("(x * {}).{}({})", [1, 300], ["softmax", "log_softmax"], AXES),
        "F.softmax(x, dim=2)",
        "F.log_softmax(h, 1)",
        "h[:,:1].softmax(1)",
    ],
    "layer_norm": each("F.layer_norm(x, [6], {}, {})", ["None", "v"], ["None", "v * 2"])
    + each("F.layer_norm({}, [6], eps={})", ["h", "h / 1000"], [0, 1e-12, 1e-5, 0.1, 3])
    + ["F.layer_norm(x, [4, 6], m, m)", "F.layer_norm(x, [3, 4, 6], t)"],
    "rms_norm": [
        *each("F.rms_norm({}, [6], v, {})", ["x", "h / 1e4"], [None, 0, 1e-06, 0.1]),
        "F.rms_norm(x, [4, 6])",
        "F.rms_norm(x, [3, 4, 6], t)",
    ],
    "glu": each("F.glu(x, {})", [2, 3, -1, -2]),
    "linear": [
        *each("F.linear({}, m, {})", ["x", "h"], ["None", "v[:4]", "v[:1]"]),
        "F.linear(h, v)",
        "F.linear(h, m[:1])",
        "F.linear(h[:,:1], m[:,:1])",
    ],
    "matmul": [
        *each("{} @ {}", ["x", "h", "x[:,0]"], ["w", "v", "m.T", "w[:,:1]"]),
        "x[:,0] @ x[:,1].mT",
        "x @ x.mT",
        "torch.mm(h, w)",
        "torch.mv(h, v)",
        "torch.bmm(t, h[:,:,None])",
        "torch.bmm(h[:,:,None], h[:,None])",
    ],
    "addmm": each("torch.addmm({}, h, w)", ["v", "h", "s", "h[:,:1]"])
    + each("torch.addmm(v, h, w, beta={}, alpha={})", [1, 0.3], [1, -2]),
    "cat": [
        *each("torch.{}([x, x * 2, x], {})", ["cat", "stack"], AXES),
        "torch.stack([h, h], 2)",
        "torch.cat([h], 1)",
        "torch.concat([h, t[:,0]], -1)",
    ],
    "chunk": each("x.chunk({}, {})", [1, 2, 3, 4, 5, 9], [2, -1]),
    "split": [*each("x.split({}, -1)", [1, 4, 6, 9, [6], [1, 2, 3]]), "x.split([1, 2], 1)"],
    "unbind": [*each("x.unbind({})", AXES), "h.unbind(1)", "h[:,:1].unbind(1)"],
    "slices": each("x[:, :, {}]", SLICES)
    + each("h[..., {}]", SLICES)
    + ["x[:, 1, None, ::2, -1]", "x[:]", "x[...]", "x.select(-2, -4)"],
    "views": [
        "x.view(3, -1)",
        "x.reshape(-1, 12, 6)",
        "x.view(3, 2, 36)",
        "x.view_as(x)",
        "x.flatten(1)",
        "x.flatten(1, 2)",
        "x.flatten(-2)",
        "h.unflatten(1, (2, -1))",
        *each("h.unsqueeze({})", [1, 2, -1, -2]),
        "x[:,:1,:,:1].squeeze()",
        "x[:,:1].squeeze(1)",
        "x.squeeze(2)",
        "h[:,:1].squeeze(-1)",
    ],
    "transposes": [
        *each("x.transpose({}, {})", [1, 2, -1], [1, -2, 3]),
        "x.mT",
        "x.permute(0, 3, 1, 2)",
        "x.permute(-4, -1, -2, -3)",
        "x.mT.reshape(3, -1)",
    ],
    "choices": [
        *each("torch.where(x {} v, x, {})", ["<", ">="], ["m", "0.5"]),
        "x.masked_fill((x > 0) & ~(m < 0) | (x == 1), -INF).log_softmax(-1).clamp_min(-1e30)",
        *[
            "(x > 0) * x + x.sign()",
            "x * (x > 0).to(x.dtype).sum(1, True)",
            "x * (x > 0).any(2, True)",
        ],
        *["x.tril(1)", "x.triu(-1)", "torch.ones_like(h) - h", "h + h.new_full([3, 1], 2)"],
    ],
    "extremes": [
        *each("x.round().add(x * 0).{}({})", ["amax", "amin", "logsumexp"], [1, (1, 3)]),
        *each(
            "(x + x.round().detach() - x.detach()).round().add(x - x.detach()).{}(2)[0]",
            ["max", "min"],
        ),
        "(x.masked_fill(x > 0, -INF) + x * 0).amax(3).clamp_min(-9)",
        "x * (x.argmax(2, True) == 1)",
    ],
    "statistics": [
        *each("x.{}(-1)", ["var", "std", "cumsum"]),
        *each("(x * {}).norm({}, 2)", [0, 1], [1, 2]),
        *["F.normalize(x, dim=2)", "F.group_norm(x[:,0], 2, v[:4], v[2:])", "x.var(1, False)"],
        *["F.mse_loss(h, h * v, reduction='none')", "F.cosine_similarity(x, x + m, 2)"],
        *["torch.addcdiv(h, h, v, value=2)", "F.softsign(h)", "F.tanhshrink(h)"],
    ],
    "einsum": [
        "torch.einsum('bi,ij->bj', h, w)",
        "torch.einsum('ji,bi->bj', m, h)",
        "torch.einsum('bhij,bj->bih', x, h)",
        "torch.einsum('bhij,hkj->bhik', x, t)",
        "torch.einsum('bi,bj->bij', h, h)",
        "torch.einsum('...j,ij', x, m)",
        "torch.einsum('bi,ij,bj->b', h, w, h)",
        "torch.einsum('bhij,bhkj->bhik', x, x)",
        "torch.einsum('bhij->bj', x)",
    ],
    "copies": [
        *["h[:,None].expand(-1, 2, 6)", "h.repeat(1, 2)", "x.repeat(1, 2, 1, 2)", "x.flip(2, 3)"],
        *each("x.roll({}, {})", [1, -7], [2, -1]),
        *each("F.pad(x, {}, value=2)", [(1, 0), (0, 0, 1, -1), (-2, 3, 1, 1)]),
    ],
    "cells": [
        *each(
            "torch.{}_cell(x[:,0,0], h, w, w.T{})",
            ["rnn_tanh", "rnn_relu"],
            ["", ", v, v", ", None, v"],
        ),
        "torch.gru_cell(h, h[:,:2], w, w[:,:2], v, v * 2)",
        "torch.lstm_cell(h, (h[:,:1], h[:,1:2]), m, m[:,:1], v[:4])",
    ],
}

# Of the same tensors. These may run as a Python loop.
UNUSUAL = [
    *each("x - x.{}({})", ["sum", "mean"], ["", "0", "[]", "None", "(0, 1)", "0, True"]),
    *each("x.{}(1, dtype=torch.{})", ["sum", "mean", "softmax"], ["float32", "float64"]),
    *each("torch.div(x, {}, rounding_mode={!r})", ["v", 0.3], ["floor", "trunc", None]),
    *each("torch.cat([h, h[:, {}]], 1)", ["3:3", "4:2", "9:", ":-9"]),
    *each("x.{}(1)[0]", ["max", "min"]),
    *["x - x.max()", "x.softmax(0)", "h[:,0].softmax(0)", "torch.cat([h, h])[2:5]", "h + h[0]"],
    *["h.t().t()", "(w @ h.T).T", "h.reshape(6, 3).sum(0)", "h @ h.T", "x.transpose(0, 1)"],
    *["h[:,:3] * h[:,0]", "h[:,:1] * h[:,0]", "x * x[:,0]", "h.view(-1).view(3, 6)", "m @ x.mT"],
    *["x @ t.mT", "t @ w @ x.mT", "v @ x.mT", "v[:3] @ h[:,:3]", "w[:3,:3] @ h", "h + h[:,0] @ h"],
    *["h[None][0]", "torch.stack([h, h * 2]).sum(0)", "h.unbind()[1][:3]", "h.chunk(3)[0] + h"],
    *["F.layer_norm(h, [3, 6])", "F.layer_norm(h, [6], h[0])", "F.rms_norm(h, [3, 6])"],
    *["h.split([0, 6], 1)[1]", "h[:, [0, 2]]", "h[:, True]", "h.view(torch.int32) * 1.0"],
    *["F.linear(h, h)", "F.linear(v, h)", "F.linear(h, m, s)", "(h * 1j).imag", "h + h.sum() * s"],
    *["h * torch.tensor(0.1, dtype=torch.float64)", "h * torch.tensor(2)", "h * (v > 0)"],
    *["h.add(h, alpha=s.item())", "F.leaky_relu(h, s.detach())", "h[:, : torch.tensor(2)]"],
    *["torch.cat([h, torch.empty(0)], 1)", "(h * 1).unsqueeze_(1)", "(x * 1).transpose_(1, 2)"],
    *["(h * 1).detach_()", "(h * 1).add_(v)", "(h + 1).t().mul_(2).t()", "t[:,0] * 1", "h.sum()"],
    *["h.clamp(NAN, 1)", "h * NAN", "h + INF", "h.abs() ** INF", "h * 1e300", "h / 1e-300"],
    *["F.celu(h, -1)", "torch.addmm(v * NAN, h, w, beta=0)", "torch.addmm(v, h, w, alpha=0)"],
    *["torch.ops.aten.elu(h, 0.5, 2, 3)", "F.softplus(h, 0)", "F.layer_norm(h[:,:1], [1])"],
]

# Of the same tensors, and of i [3, 4], which is from 0 to 2. These run only outside a loop.
OUTSIDE = {
    "indices": [
        *each("x[{}]", ["i", ":, i", ":, i, i", "i, :, i - 4", "..., i[0]", "i[:,:1], i[0]"]),
        *["x.gather(1, i[:,None,:,None])", "h.gather(-1, i)", "x.index_select(2, i[0])"],
        *["F.embedding(i, w)", "F.embedding(i, w, 1)", "F.one_hot(i, 6) * v", "h[:, [0, 2]]"],
    ],
    "losses": [
        *each(
            "F.cross_entropy(h, i[:,0], {}, ignore_index={}, reduction={!r})",
            ["None", "v.detach().abs()"],
            [-100, 1],
            ["mean", "sum", "none"],
        ),
        *[
            "F.nll_loss(h, i[:,0])",
            "F.cross_entropy(x[..., 0], i)",
            "F.cross_entropy(h[0], i[0,0])",
        ],
        *["F.cross_entropy(h, i[:,0] * 0, ignore_index=0)", "F.smooth_l1_loss(h, h * v)"],
        *["F.cross_entropy(h, h.softmax(1))", "F.huber_loss(h, h * v)", "F.l1_loss(h, h * v)"],
    ],
    "whole tensors": [
        *each("x.{}()", ["sum", "mean", "max", "min", "norm", "std"]),
        *["x.softmax(0)", "x.cumsum(0)", "h.roll(2)", "h.flip(0)", "x.max(0)[0]", "s * 2", "v @ v"],
        *["m @ x.mT", "v @ x.mT", "x @ t.mT", "x[:,:1] @ t.mT", "w @ v", "v @ w", "h @ h.T"],
        *[
            "i.sum(0) * s",
            "(i * 2 - 1) / 3 * s",
            "(i > 0.5) * s",
            "i.cumsum(1) * s",
            "s.expand(2, 3)",
        ],
        *["F.layer_norm(v, [6], v)", "torch.arange(6) * v", "torch.tensor([1.5]) * v"],
        *["torch.einsum('ij,bj->ib', m, h)", "torch.einsum('hij,bhij->hb', t, x)"],
    ],
}
CONVOLUTIONS = [
    "F.conv1d(t, x[:,0,:,:3], v[:3], 2, 1)",
    "F.conv1d(t, m[:,None,:2], None, 1, 2, 2, 4)",
    "F.conv1d(m, x[:,0,:,:3], padding='same')",
]


class Cell(nn.Module):
    """Its outputs are the values of some expressions, each of its own inputs and weights."""

    def __init__(self, expressions, weights):
        super().__init__()
        self.codes = [compile(expression, "<table>", "eval") for expression in expressions]
        self.weights = weights

    def forward(self, inputs, state):
        if state.dtype == torch.float32:
            # The state is 1. What does not depend on it may be computed outside the loop.
            inputs = tree_map(lambda x: x * state.view(-1, *[1] * (x.dim() - 1)), inputs)
        names = {"torch": torch, "F": F, "INF": INF, "NAN": NAN}
        parts = zip(self.codes, inputs, self.weights, strict=True)
        values = [eval(code, names | own | weights) for code, own, weights in parts]
        return [list(value) if isinstance(value, tuple) else [value] for value in values], state**2


def by_scan_and_by_pytorch(expressions, inputs, weights, must_compile=True):
    """For each expression, twice: its values, and its gradient for each input and weight."""
    inputs, weights = (
        [{name: x.clone().requires_grad_() for name, x in tensors.items()} for _ in expressions]
        for tensors in (inputs, weights)
    )
    cell, x = Cell(expressions, weights), inputs[0]["x"]
    state = x.new_ones(x.shape[1], 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error" if must_compile else "ignore")
        found = scan(cell, inputs, state)[0]
    steps = [cell(tree_map(itemgetter(time), inputs), state)[0] for time in range(len(x))]
    wanted = tree_map(lambda *parts: torch.stack(parts), *steps)
    sources = [own | more for own, more in zip(inputs, weights, strict=True)]
    return [zip(values, gradients(values, sources), strict=True) for values in (found, wanted)]


def gradients(values, sources):
    torch.manual_seed(1)
    outputs = [y for y in tree_leaves(values) if y.requires_grad]
    seeds = [torch.rand(y.shape, dtype=y.dtype) + 0.5 for y in outputs]
    flat, tree = tree_flatten(sources)
    return tree.unflatten(torch.autograd.grad(outputs, flat, seeds, allow_unused=True))


def differences(expression, inputs, found, wanted, counts, tolerance):
    is_wrong = counts & ~torch.isclose(found, wanted, tolerance, tolerance / 20, equal_nan=True)
    for place in map(tuple, is_wrong.nonzero()[:3].tolist()):
        given = [x[place].item() for x in inputs.values()]
        yield f"{expression} at {given} is {found[place].item()}, not {wanted[place].item()}"


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("group", [*OF_ONE, *OF_TWO])
def test_element_wise(group, dtype):
    x, expressions = torch.tensor(NUMBERS, dtype=dtype), (OF_ONE | OF_TWO)[group]
    inputs = {"x": x.expand(2, 1, -1)}
    if group in OF_TWO:
        inputs = {"x": x.expand(2, len(x), -1), "y": x[:, None].expand(2, -1, len(x))}
    are_finite = torch.stack(list(inputs.values())).isfinite().all(0)
    wrong = []
    for expression, ([found], ours), ([wanted], theirs) in zip(
        expressions, *by_scan_and_by_pytorch(expressions, inputs, {}), strict=True
    ):
        tolerance = TOLERANCES[dtype]
        wrong += differences(expression, inputs, found, wanted, True, tolerance)
        if "hardsigmoid" in expression or "celu" in expression:
            # PyTorch's own gradient has a constant in float32.
            tolerance = max(tolerance, 1e-7)
        for name, gradient in theirs.items():
            assert (ours[name] is None) == (gradient is None), expression
            if gradient is not None:
                counts = are_finite & wanted.isfinite() & ~gradient.isnan()
                if "hardswish" in expression and torch.__version__ < "2.8":
                    # It takes the other side of these kinks.
                    counts &= inputs["x"].abs() != 3
                what = f"d({expression})/d{name}"
                wrong += differences(what, inputs, ours[name], gradient, counts, tolerance)
    assert not wrong, "\n".join(wrong)


def assert_agree_on_shapes(expressions, dtype, must_compile):
    torch.manual_seed(0)
    inputs = {"x": torch.randn(2, 3, 3, 4, 6, dtype=dtype), "h": torch.randn(2, 3, 6, dtype=dtype)}
    shapes = {"s": [], "v": [6], "m": [4, 6], "w": [6, 6], "t": [3, 4, 6], "p": [3, 1, 1, 6]}
    weights = {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}
    found, wanted = (
        dict(zip(expressions, results, strict=True))
        for results in by_scan_and_by_pytorch(expressions, inputs, weights, must_compile)
    )
    tolerance = 10 * TOLERANCES[dtype]
    torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("group", OF_SHAPES)
def test_shapes_and_axes(group, dtype):
    assert_agree_on_shapes(OF_SHAPES[group], dtype, must_compile=True)


@pytest.mark.parametrize("expression", UNUSUAL)
def test_unusual_arguments(expression):
    dtype = torch.float32 if "float32" in expression else torch.float64
    assert_agree_on_shapes([expression, "h * 2"], dtype, must_compile=False)


@pytest.mark.parametrize(
    "group", [*OUTSIDE, "convolutions", "einsum", "copies", "extremes", "matmul"]
)
def test_outside_a_loop(group, in_float64):
    """On fluidc, on PyTorch, and for two steps at once."""
    expressions = (OF_SHAPES | OUTSIDE | {"convolutions": CONVOLUTIONS})[group]
    shapes = {
        "x": [3, 3, 4, 6],
        "h": [3, 6],
        "s": [],
        "v": [6],
        "m": [4, 6],
        "w": [6, 6],
        "t": [3, 4, 6],
    }
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes.values()]
    tensors.append(torch.randint(3, [3, 4]))

    def function(*given):
        names = {
            "torch": torch,
            "F": F,
            "INF": INF,
            **dict(zip([*shapes, "i"], given, strict=True)),
        }
        return [eval(expression, names) for expression in expressions]

    layouts, memory = list(map(Layout.of, tensors)), Memory(Graph())
    with torch.inference_mode():
        trace = traced(function, [layout.zeros() for layout in layouts])
    inputs = [memory.graph.input(layout.shape, layout.dtype) for layout in layouts]
    results = list(map(memory.read, memory.replay(trace, list(map(memory.new, inputs, layouts)))))
    part = Part([], inputs, results)
    ways = [part(*tensors), nodes.on_pytorch(dict(zip(inputs, tensors, strict=True)), results)]
    assert part.function.refusal is None
    if group != "convolutions":
        graph = Graph()
        steps = [graph.input((2, *x.shape), x.dtype) for x in inputs]
        outputs = Plan(Step(inputs, [], [], results, []), True).build(graph, 2, steps, [], [])[0]
        twice = [torch.stack([x.detach() * 0, x]) for x in tensors]
        ways.append([y[1] for y in nodes.on_pytorch(dict(zip(steps, twice, strict=True)), outputs)])
    wanted = function(*tensors)
    for found in ways:
        named = (dict(zip(expressions, each, strict=True)) for each in (found, wanted))
        torch.testing.assert_close(*named, equal_nan=True)
        first, second = (
            torch.autograd.grad(
                sum(y.sin().sum() for y in each),
                tensors[:-1],
                retain_graph=True,
                materialize_grads=True,
            )
            for each in ([y.nan_to_num() for y in found], [y.nan_to_num() for y in wanted])
        )
        torch.testing.assert_close(first, second)
