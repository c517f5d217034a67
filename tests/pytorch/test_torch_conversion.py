"""An accelerated layer stays PyTorch's own for whatever copies, saves, traces or converts it."""

import copy
import io
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from torch_pickle_samples import Derived, Wider

import fluidc.torch
from fluidc.torch import accelerate, report, restore

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
FIXTURE = Path(__file__).parent.parent / "fixtures/pytorch/converted_classes.pt"
X = torch.linspace(-1, 1, 30).reshape(5, 2, 3)


class Doubling(nn.GRU):
    def forward(self, x):
        return super().forward(2 * x)


def saved(model):
    torch.save(model, file := io.BytesIO())
    return file.getvalue()


def reloaded(model):
    with torch.serialization.safe_globals([type(model)]):
        return torch.load(io.BytesIO(saved(model)), weights_only=True)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.GRU(3, 4),
        lambda: nn.RNN(3, 4),
        lambda: Wider(3),
        lambda: Doubling(3, 4),
        lambda: Derived(3, 4),
    ],
)
@pytest.mark.parametrize(
    "twin_of", [copy.copy, copy.deepcopy, reloaded, lambda m: m._replicate_for_data_parallel()]
)
def test_a_copy_keeps_the_type_and_its_own_setting(build, twin_of, native_calls):
    model = restore(build())
    expected, kind, plain = model(X), type(model), twin_of(model)
    twin = twin_of(accelerate(model))
    restore(model)
    for each in (twin, plain):
        assert type(each) is kind
        assert_close(each(X), expected)
    assert len(native_calls) == 1


def test_a_pickle_names_no_module_of_fluidcs():
    model = nn.Sequential(accelerate(nn.LSTM(3, 4), "int8"), fluidc.torch.GRU(3, 4))
    named = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(saved(model)))
    assert {name.partition(".")[0] for name in named} == {"torch"}
    assert report(reloaded(model[0])) == "LSTM: accelerated, in int8"


def test_pickles_of_converted_classes_open(native_calls):
    stored = torch.load(FIXTURE, weights_only=False)
    model = stored["model"]
    assert [type(layer) for layer in model.values()] == [nn.GRU, nn.LSTM, nn.RNN, Wider, Derived]
    for name, layer in copy.deepcopy(model).items():
        with torch.no_grad():
            assert_close(layer(stored["x"])[0], stored["outputs"][name])
        assert ("in int8" in report(layer)) == (name in ("int8", "wider"))
    assert len(native_calls) == 5 and b"fluidc.torch" not in saved(model)


def test_the_classes_make_and_recognise_accelerated_layers(native_calls):
    layer = fluidc.torch.LSTM(3, 4, proj_size=2, batch_first=True)
    assert type(layer) is nn.LSTM and layer(X)[0].shape == (5, 2, 2) and native_calls
    assert isinstance(layer, fluidc.torch.LSTM) and not isinstance(layer, fluidc.torch.GRU)
    assert not isinstance(restore(layer), fluidc.torch.LSTM)


def test_other_layers_run_as_before(native_calls):
    accelerate(nn.GRU(3, 4))
    layer = nn.GRU(3, 4)
    layer.precision = "int8"
    wanted = torch.gru(X, torch.zeros(1, 2, 4), layer._flat_weights, True, 1, 0, True, False, False)
    assert_close(layer(input=X, hx=None), wanted, rtol=0, atol=0)
    assert not native_calls


def test_a_parametrization_comes_and_goes(native_calls):
    original = parametrizations.weight_norm(nn.GRU(3, 4), "weight_hh_l0")
    twin = accelerate(copy.deepcopy(original))
    assert_close(twin(X), original(X))
    assert_close(parametrize.remove_parametrizations(twin, "weight_hh_l0")(X), original(X))
    assert type(twin) is nn.GRU and len(native_calls) == 2


def test_symbolic_trace_keeps_a_pruned_layer_whole(native_calls):
    model = nn.Sequential(prune.l1_unstructured(nn.LSTM(3, 4), "weight_hh_l0", 0.3))
    expected = model(X)
    assert_close(torch.fx.symbolic_trace(accelerate(model))(X), expected)
    assert_close(nn.DataParallel(model)(X), expected)
    assert len(native_calls) == 2


class Packing(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, packed: nn.utils.rnn.PackedSequence):
        return self.layer(x)[0], self.layer(packed)[0].data


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN, fluidc.torch.LSTM])
def test_scripting_leaves_the_model_as_it_is(kind):
    model, packed = Packing(kind(3, 4)), pack_sequence([X[:, 0], X[:2, 1]])
    expected, verdict = model(X, packed), report(model)
    assert_close(torch.jit.script(model)(X, packed), expected)
    assert report(model) == verdict


def test_quantize_dynamic_finds_the_layer():
    plain = nn.Sequential(nn.LSTM(3, 4))
    models = plain, accelerate(copy.deepcopy(plain))
    assert_close(*(torch.ao.quantization.quantize_dynamic(m)(X) for m in models), rtol=0, atol=0)


@pytest.mark.parametrize("build", [lambda: nn.GRU(3, 4), lambda: Doubling(3, 4)])
def test_torch_compile(build, native_calls):
    plain = nn.Sequential(nn.Tanh(), build())
    fast = accelerate(copy.deepcopy(plain))
    torch.compiler.reset()
    for model in (plain, fast, plain, fast):
        assert_close(torch.compile(model, backend="eager")(X), plain(X))
    assert len(native_calls) == 2
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        for model in (plain, fast):
            assert_close(torch.compile(model, backend="eager", fullgraph=True)(X), plain(X))
    torch.compiler.reset()


def test_report_waits_for_a_subclass_to_call_pytorchs_forward():
    model = accelerate(Doubling(3, 4))
    assert "which it has not done yet" in report(model)
    model(X)
    assert report(model) == "Doubling: accelerated"


def test_a_subclass_that_changes_the_inside_of_forward_stays_on_pytorch():
    class Halving(nn.GRU):
        def permute_hidden(self, hx, permutation):
            return hx / 2

    model = Halving(3, 4)
    expected = model(X)
    assert_close(accelerate(model)(X), expected)
    assert report(model) == "Halving: on PyTorch, because it has a permute_hidden of its own"


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: torch.jit.script(nn.LSTM(3, 4)), "it is TorchScript"),
        (lambda: torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.GRU(3, 4))), "quantized"),
        (lambda: nn.LSTMCell(3, 4), "it is a cell"),
        (lambda: nn.Linear(3, 4), "there is no nn.GRU"),
    ],
)
def test_converting_nothing_is_explained(build, reason):
    with pytest.warns(UserWarning, match=f"has changed nothing: .*{reason}"):
        assert reason in report(accelerate(build()))
