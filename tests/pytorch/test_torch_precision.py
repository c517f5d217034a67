"""bfloat16 for PyTorch's layers and cells, by autocast, by an argument and by the flag."""

import copy
import itertools

import pytest

torch = pytest.importorskip("torch")
from support import bfloat16_kernel, flags
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils._pytree import tree_leaves

from fluidc.torch import accelerate, report, scan

pytestmark = pytest.mark.filterwarnings("ignore:.*oneDNN")
BOTH = (torch.float32, torch.bfloat16)


@pytest.fixture(autouse=True)
def portable_kernel():
    torch.manual_seed(0)
    with bfloat16_kernel():
        yield


def error_of(found, exact):
    return float((found.detach().float() - exact.detach()).norm() / exact.detach().norm())


def tensors_of(result):
    output, finals = result
    return tree_leaves([output.data if isinstance(output, PackedSequence) else output, finals])


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"), [(nn.GRU, {}), (nn.RNN, {}), (nn.LSTM, {}), (nn.LSTM, {"proj_size": 3})]
)
def test_autocast_gives_pytorchs_dtypes(kind, options, is_packed, native_calls, monkeypatch):
    # Without bfloat16 in the CPU, oneDNN's LSTM fails under autocast.
    monkeypatch.setattr(
        torch.backends.mkldnn, "enabled", torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
    plain = kind(4, 5, **options)
    fast = accelerate(copy.deepcopy(plain))
    for x_dtype, h_dtype in itertools.product(BOTH, (None, *BOTH)):
        x = torch.randn(3, 2, 4, dtype=x_dtype)
        x = pack_padded_sequence(x, [3, 2]) if is_packed else x
        h = h_dtype and torch.randn(1, 2, plain.proj_size or 5, dtype=h_dtype)
        if h_dtype and kind is nn.LSTM:
            h = h, torch.randn(1, 2, 5, dtype=h_dtype)
        with torch.autocast("cpu"):
            found, expected = tensors_of(fast(x, h)), tensors_of(plain(x, h))
        torch.testing.assert_close(found, expected, atol=0.03, rtol=0.03)
    assert len(native_calls) == 6


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="it needs oneDNN")
def test_autocast_gives_the_dtypes_of_the_fused_lstm_and_leaves_float64_alone():
    layer, x = accelerate(nn.LSTM(4, 5)), torch.randn(3, 2, 4)
    with torch.autocast("cpu"):
        assert {y.dtype for y in tensors_of(layer(x))} == {torch.bfloat16}
        found = layer.double()(x.double())[0]
    assert torch.equal(found, layer(x.double())[0])


def results_of(run, module, x):
    y = run(x)
    return [y, *torch.autograd.grad(y.float().sin().sum(), [x, *module.parameters()])]


@pytest.mark.parametrize("way", ["autocast", "argument", "flag"])
def test_each_way_rounds_the_layer_and_its_gradients_unless_it_is_left_out(way):
    model = nn.ModuleDict({"a": nn.GRU(16, 16), "b": nn.Sequential(nn.GRU(16, 16))})
    x = torch.randn(5, 3, 16, requires_grad=True)

    def results():
        return [results_of(lambda x, m=m: m(x)[0], m, x) for m in model.values()]

    accelerate(model)
    exact = results()
    accelerate(model, "bfloat16" if way == "argument" else None, precision_exclude="b")
    assert ("a: accelerated, in bfloat16" in report(model)) == (way == "argument")
    precision = "bfloat16" if way == "flag" else "float32"
    with torch.autocast("cpu", enabled=way == "autocast"), flags(precision=precision):
        rounded, left_out = results()
    for found, expected in zip(rounded, exact[0], strict=True):
        assert found.dtype == torch.float32 and 1e-4 < error_of(found, expected) < 0.01
    assert all(map(torch.equal, left_out, exact[1]))
    with pytest.raises(ValueError, match="no layer or parameter 'c'"):
        accelerate(model, "bfloat16", "c")


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_a_single_step_of_a_float32_layer_is_not_left_to_autocast(kind):
    layer, x = accelerate(kind(16, 16), "float32"), torch.randn(1, 3, 16)
    with torch.autocast("cpu"):
        found = layer(x)[0]
    assert error_of(found.float(), layer(x)[0].to(found.dtype).float()) < 1e-4


class Mixed(nn.Module):
    """Under autocast its first state becomes bfloat16 at once, and its second a step later."""

    def __init__(self):
        super().__init__()
        self.a = nn.Linear(16, 16)

    def forward(self, x, state):
        new = torch.tanh(self.a(x + state[0] + state[1] + state[2]))
        return new, (new, state[0] / 2, state[2] / 2 + new)


@pytest.mark.parametrize("lengths", [None, [6, 2, 4]])
@pytest.mark.parametrize("dtype", BOTH)
def test_a_cell_of_ones_own_is_compiled_under_autocast(dtype, lengths, native_calls):
    cell, x = Mixed(), torch.randn(6, 3, 16, dtype=dtype, requires_grad=True)
    state = tuple(torch.randn(3, 3, 16))
    exact = results_of(lambda x: scan(cell, x.float(), state, lengths)[0], cell, x)
    with torch.autocast("cpu"):
        before = len(native_calls)
        found = tree_leaves(scan(cell, x, state, lengths))
        assert len(native_calls) == before + 1
        rounded = results_of(lambda x: scan(cell, x, state, lengths)[0], cell, x)
        cell.register_forward_hook(lambda *_: None)
        with pytest.warns(UserWarning, match="as a Python loop"):
            expected = tree_leaves(scan(cell, x, state, lengths))
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0.03)
    assert all(1e-4 < error_of(*pair) < 0.02 for pair in zip(rounded, exact, strict=True))
