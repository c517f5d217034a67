"""Accelerated layers against PyTorch's own."""

import copy
import gc
import random
import subprocess
import sys

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fluidc as fluid
import fluidc.torch
from fluidc._kernels import threads
from fluidc.torch import accelerate, bridge, report, restore

pytestmark = pytest.mark.filterwarnings("ignore:.*(oneDNN|deprecated|dropout option)")


def leaves(value):
    if isinstance(value, PackedSequence):
        return [value.data]
    return [value] if torch.is_tensor(value) else [leaf for item in value for leaf in leaves(item)]


def loss_of(result):
    return sum((leaf + 0.5).sin().sum() for leaf in leaves(result))


def pair(kind=nn.GRU, *sizes, **options):
    torch.manual_seed(0)
    plain = kind(*(sizes or (3, 4)), **options)
    return plain, accelerate(copy.deepcopy(plain))


@pytest.mark.parametrize("seed", range(45))
def test_random_layers(seed, native_calls):
    choose = random.Random(seed).choice
    kind, dtype = [nn.GRU, nn.LSTM, nn.RNN][seed % 3], choose([torch.float32, torch.float64])
    options = {key: choose([False, True]) for key in ("bias", "batch_first", "bidirectional")}
    options |= {"proj_size": choose([0, 1, 3])} if kind is nn.LSTM else {}
    options |= {"nonlinearity": choose(["tanh", "relu"])} if kind is nn.RNN else {}
    depth, width = choose([1, 2]), choose([4, 17])
    models = pair(kind, 5, width, depth, dropout=choose([0, 0.3]), dtype=dtype, **options)
    form, batch, steps = choose(["padded", "sorted", "unsorted", "unbatched"]), choose([1, 6]), 4
    leading = (batch, steps) if options["batch_first"] else (steps, batch)
    x = torch.randn(*(leading if form != "unbatched" else [steps]), 10, dtype=dtype)[..., ::2]
    lengths = torch.randint(1, steps + 1, [batch])
    lengths = lengths.sort(descending=True)[0] if form == "sorted" else lengths
    first = [torch.randn_like(state) for state in leaves(models[0](x)[1])] * choose([0, 1])
    frozen, results = choose([None, "weight_hh_l0"]), []
    for model in models:
        sources = [tensor.detach().requires_grad_() for tensor in (x, *first)]
        inputs, *states = sources
        if form.endswith("sorted"):
            inputs = pack_padded_sequence(inputs, lengths, options["batch_first"], form == "sorted")
        for name, parameter in model.named_parameters():
            sources += [parameter] if parameter.requires_grad_(name != frozen).requires_grad else []
        torch.manual_seed(1)
        result = model(inputs, tuple(states) if states[1:] else next(iter(states), None))
        results.append([*leaves(result), *torch.autograd.grad(loss_of(result), sources)])
    tolerance = 1e-4 if dtype == torch.float32 else 1e-11
    assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)
    assert len(native_calls) == depth


def test_conversion_keeps_the_objects_and_can_be_undone():
    model = nn.ModuleDict({"a": nn.GRU(3, 4), "b": nn.Sequential(nn.LSTM(3, 4), nn.RNN(4, 2))})
    before = model.state_dict(keep_vars=True)
    assert accelerate(model) is model and isinstance(model.b[0], fluidc.torch.LSTM)
    assert all(before[key] is value for key, value in model.state_dict(keep_vars=True).items())
    assert report(accelerate(model)) == "a: accelerated\nb.0: accelerated\nb.1: accelerated"
    assert [type(m) for m in (model.a, *model.b)] == [nn.GRU, nn.LSTM, nn.RNN]
    assert report(restore(model)).count("accelerate has not seen it") == 3
    assert vars(model.a).keys() == vars(nn.GRU(3, 4)).keys()
    with pytest.raises(TypeError, match="must be a torch"):
        accelerate([model])


def drop_weight(model):
    raw = model._parameters.pop("weight_hh_l0", None)
    model.raw = model.raw if raw is None else raw
    model.weight_hh_l0 = nn.functional.dropout(model.raw, 0.5)


CHANGES = [
    lambda model: model.weight_hh_l0.data.mul_(0.5),
    lambda model: model.load_state_dict(nn.GRU(3, 4).state_dict()),
    lambda model: torch.optim.SGD(model.parameters(), 0.1).step(),
    lambda model: parametrizations.weight_norm(model, "weight_ih_l0"),
    lambda model: model.parametrizations.weight_ih_l0.original0.data.add_(1),
    lambda model: parametrize.remove_parametrizations(model, "weight_ih_l0"),
    drop_weight,
    drop_weight,
]


def test_no_weight_is_ever_stale(native_calls):
    models, x = pair(), torch.randn(5, 2, 3)
    for seed, change in enumerate(CHANGES):
        results = []
        for model in models:
            torch.manual_seed(seed)
            change(model)
            model.zero_grad()
            loss_of(result := model(x)).backward()
            results.append([result, [p.grad for p in model.parameters()]])
        assert_close(*results)
    assert len(native_calls) == len(CHANGES)


def twice_then_retained(model, x):
    total = loss_of(model(x)) + loss_of(model(x[:2] * 2))
    total.backward(retain_graph=True)
    total.backward()
    # Gradients that shared their memory would be scaled twice.
    return [p.grad.mul_(0.5) for p in model.parameters()]


def second_derivative(model, x):
    (d_x,) = torch.autograd.grad(loss_of(model(x.requires_grad_())), x, create_graph=True)
    return torch.autograd.grad(d_x.square().sum(), list(model.parameters()))


def packed_second_derivative(model, x):
    return second_derivative(_Packing(model), x)


class _Packing(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(pack_padded_sequence(x, [2, 5], enforce_sorted=False))


def inference(model, x):
    with torch.inference_mode():
        return model(x * 1)


def checkpointed(model, x):
    loss = checkpoint(lambda x: loss_of(model(x)), x, use_reentrant=False)
    return torch.autograd.grad(loss, list(model.parameters()))


def checkpointed_reentrantly(model, x):
    checkpoint(lambda x: loss_of(model(x)), x.requires_grad_(), use_reentrant=True).backward()
    return [p.grad for p in model.parameters()]


def with_saved_tensors_scaled(model, x):
    def pack(tensor):
        scale = 2 ** tensor.detach().abs().max().clamp(min=1).log2().ceil()
        return tensor.detach() / scale, scale

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0] * packed[1]):
        loss = loss_of(model(pack_padded_sequence(x, [5, 2])))
    return torch.autograd.grad(loss, list(model.parameters()))


def with_a_default_device(model, x):
    with torch.device("cpu"):
        return torch.autograd.grad(loss_of(model(x)), list(model.parameters()))


def jacobian(model, x):
    return torch.autograd.functional.jacobian(lambda x: model(x)[0][-1], x, vectorize=True)


def changed_in_place(model, x):
    output = model(x)[0]
    output = output.mul_(2) if isinstance(model, fluidc.torch.LSTM) else output * 2
    return torch.autograd.grad(loss_of(output), list(model.parameters()))


@pytest.mark.parametrize(
    "use",
    [
        twice_then_retained,
        second_derivative,
        packed_second_derivative,
        inference,
        checkpointed,
        checkpointed_reentrantly,
        with_saved_tensors_scaled,
        with_a_default_device,
        jacobian,
        changed_in_place,
    ],
)
def test_ways_to_use_autograd(use, native_calls):
    plain, fast = pair(nn.LSTM, 3, 4, 2, bidirectional=True, dtype=torch.float64)
    x = torch.randn(5, 2, 3, dtype=torch.float64)
    assert_close(use(fast, x.clone()), use(plain, x.clone()))
    assert native_calls


def test_what_the_backward_pass_needs_is_kept_once_and_then_freed(native_calls):
    (_, fast), x = pair(), torch.randn(5, 2, 3)
    gc.collect()
    kept = len(bridge._keepers)
    loss = loss_of(fast(x))
    assert len(bridge._keepers) == kept + 1
    loss.backward()
    assert len(bridge._keepers) == kept and len(native_calls) == 1
    loss = checkpoint(lambda x: loss_of(fast(x)), x, use_reentrant=False)
    assert len(bridge._keepers) == kept
    loss.backward()
    assert len(native_calls) == 3


class _Caller(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


def under_autocast(model, x):
    with torch.autocast("cpu", torch.float16):
        return model(x)


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (under_autocast, "autocast"),
        (lambda model, x: model.bfloat16()(x.bfloat16()), "bfloat16"),
        (lambda model, x: model.to("meta")(x.to("meta"))[0].shape, "meta"),
        (lambda model, x: model(x[:, :0]), "empty"),
        (lambda model, x: make_fx(lambda x: model(x), pre_dispatch=True)(x)(x + 1), "traced"),
        (lambda model, x: make_fx(lambda x: model(x))(x)(x + 1), "traced"),
        (lambda model, x: torch.export.export(model, (x,), strict=True).module()(x + 1), ""),
        (lambda model, x: torch.jit.trace(model, x, check_trace=False)(x + 1), "traced"),
        (lambda model, x: torch.func.grad(lambda x: loss_of(model(x)))(x), "transform"),
        (lambda model, x: torch.jit.script(_Caller(model))(x), ""),
        pytest.param(
            lambda model, x: torch.export.export(model, (x,), strict=False).module()(x + 1),
            "",
            marks=pytest.mark.skipif(torch.__version__ < "2.9", reason="it may refuse any RNN"),
        ),
    ],
)
def test_what_it_cannot_serve_runs_on_pytorch(use, reason, native_calls):
    (plain, fast), x = pair(), torch.randn(5, 2, 3)
    assert_close(use(fast, x), use(plain, x))
    assert not native_calls and reason in report(fast)


def test_the_input_and_the_output_may_change_in_place():
    results = []
    for model in pair(nn.GRU, 4, 4, batch_first=True):
        x = torch.linspace(-1, 1, 24).reshape(2, 3, 4)
        x += model(x)[0]
        results.append([torch.autograd.grad(loss_of(x), list(model.parameters()))])
        results[-1].append(model(x)[0].detach_())
    assert_close(*results)


@pytest.mark.parametrize(
    "arguments",
    [(torch.ones(5, 2, 9),), (torch.ones(5, 2, 3), torch.ones(1, 3, 4)), (torch.ones(3),)],
)
def test_bad_input_gets_pytorchs_error(arguments):
    errors = []
    for model in pair():
        with pytest.raises((RuntimeError, ValueError)) as caught:
            model(*arguments)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


def test_weights_that_do_not_fit_get_pytorchs_error():
    (_, fast), x = pair(), torch.randn(5, 2, 3)
    fast.weight_hh_l0 = nn.Parameter(torch.ones(12, 3))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(x)


def test_it_follows_pytorchs_thread_count():
    model, x, before = pair(nn.GRU, 64, 64)[1], torch.randn(20, 32, 64), torch.get_num_threads()
    fluid.set_num_threads(2)
    torch.set_num_threads(1)
    try:
        threads.take_most_threads_run()
        loss_of(model(x)).backward()
        assert threads.take_most_threads_run() == 1 and fluid.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
        fluid.set_num_threads(None)


RANKS = """
import sys, fluidc
assert "torch" not in sys.modules
import copy, torch, fluidc.torch
from torch import distributed, nn

torch.manual_seed(0)
plain, x = nn.GRU(3, 4), torch.randn(5, 4, 3)
fast = fluidc.torch.accelerate(copy.deepcopy(plain))
fast(x)
batches = torch.utils.data.DataLoader(x, None, num_workers=1, collate_fn=lambda x: fast(x)[1].data)
torch.testing.assert_close(next(iter(batches)), plain(x[0])[1])
(plain(x)[0].sum() / 2).backward()


def train(rank):
    distributed.init_process_group("gloo", "file://" + sys.argv[1], world_size=2, rank=rank)
    wrapped = nn.parallel.DistributedDataParallel(fast)
    wrapped(x[:, rank::2])[0].sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (fast, plain)))


torch.set_num_threads(1)
torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and names Linux's loopback")
def test_loader_workers_and_data_parallel_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-c", RANKS, str(tmp_path / "meeting")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.GRU(3, 4),
        lambda: nn.LSTM(3, 4, bias=False, proj_size=2),
        lambda: nn.RNN(3, 4, 1, "relu"),
    ],
)
def test_a_layer_as_a_cell_of_a_fluid_program(build):
    layer, x = build(), torch.randn(5, 2, 3)
    outputs, _ = fluid.layers.rnn(
        fluidc.torch.as_cell(layer), fluid.data("x", [-1, -1, 3]), time_major=True
    )
    exe = fluid.Executor()
    exe.run(fluid.default_startup_program())
    np.testing.assert_allclose(
        exe.run(None, {"x": x.numpy()}, [outputs])[0], layer(x)[0].detach(), atol=1e-6
    )


def test_as_cell_picks_a_layer_and_a_direction():
    layer, x = nn.GRU(3, 4, 2, bidirectional=True, batch_first=True), torch.randn(2, 5, 3)
    h = fluid.data("x", [-1, -1, 3])
    for number in range(2):
        cells = [fluidc.torch.as_cell(layer, number, reverse) for reverse in (False, True)]
        h = fluid.layers.concat(
            [fluid.layers.rnn(c, h, is_reverse=c is cells[1])[0] for c in cells], 2
        )
    exe = fluid.Executor()
    exe.run(fluid.default_startup_program())
    np.testing.assert_allclose(
        exe.run(None, {"x": x.numpy()}, [h])[0], layer(x)[0].detach(), atol=1e-6
    )
    with pytest.raises(ValueError, match=r"layer must be one of \[0, 1\]"):
        fluidc.torch.as_cell(layer)


def test_as_cell_refuses_what_a_copy_of_the_weights_would_lose():
    with pytest.raises(ValueError, match="hooks of this GRU"):
        fluidc.torch.as_cell(prune.l1_unstructured(nn.GRU(3, 4), "weight_hh_l0", 0.3))
    with pytest.raises(ValueError, match="the forward of Scaled"):
        fluidc.torch.as_cell(type("Scaled", (nn.GRUCell,), {"forward": lambda *_: None})(3, 4))
    with pytest.raises(ValueError, match=r"not torch\.bfloat16"):
        fluidc.torch.as_cell(nn.GRU(3, 4).bfloat16())


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "handle_of",
    [
        lambda w: w.data,
        lambda w: w.detach()[1:],
        lambda w: w.detach().numpy(),
        lambda w: w.share_memory_().data,
    ],
)
def test_int8_sees_a_write_through_any_handle(handle_of, when):
    fast, x = accelerate(nn.GRU(8, 8), precision="int8").requires_grad_(False), torch.randn(1, 1, 8)
    handle = handle_of(fast.weight_ih_l0) if when == "before" else None
    fast(x)
    handle = handle_of(fast.weight_ih_l0) if handle is None else handle
    for _ in range(2):
        before = fast(x)[0]
        handle *= -2
        assert not torch.equal(fast(x)[0], before)
        assert torch.equal(fast(x)[0], copy.deepcopy(fast)(x)[0])


def test_int8_reads_unchanged_weights_only_once(monkeypatch):
    fast, x = accelerate(nn.LSTM(8, 8), precision="int8"), torch.randn(1, 1, 8)
    first = fast(x)[0]
    monkeypatch.setattr("fluidc.torch.precision.are_same", None)
    assert torch.equal(fast(x)[0], first)


def test_one_frame_stays_on_pytorch(native_calls):
    (plain, fast), x = pair(nn.GRU, 3, 4, 2, batch_first=True), torch.randn(5, 1, 3)
    assert_close(fast(x), plain(x))
    assert not native_calls and "too few steps" in report(fast)


def test_int8_is_for_inference_and_is_never_stale():
    (plain, fast), x = pair(nn.LSTM, 40, 48, 2, bidirectional=True), torch.randn(5, 3, 40)
    assert report(accelerate(fast, precision="int8")) == "LSTM: accelerated, in int8"
    for _ in range(2):
        with torch.no_grad():
            exact, found = plain(x)[0], fast(x)[0]
        assert 1e-3 < (found - exact).norm() / exact.norm() < 0.03
        for model in (plain, fast):
            model.weight_ih_l1.data.mul_(-2)
    with pytest.raises(RuntimeError, match="has no gradients"):
        fast(x)[0].sum().backward()
    assert_close(accelerate(fast)(x), plain(x))
    with pytest.raises(ValueError, match="int8 needs float32"):
        accelerate(fast.double(), "int8")
