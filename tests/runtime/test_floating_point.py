"""Denormals, the caller's floating-point mode, and NaN."""

import ctypes
import platform

import numpy as np
import pytest
import threadpoolctl
from serving import Model, batch, linux_only, run_alone, run_python
from support import Given, flags, tensor_named

import fluidc as fluid
from fluidc import layers
from fluidc._kernels import threads


def keeps_denormals():
    return bool((np.float32(2e-38) / np.float32(4)).view(np.int32))


def test_denormals_are_flushed_on_every_thread_of_a_run(thread_count):
    given = Given("float32")
    x = given.values(np.full((60, 60), 1e-39), "float32")
    for result in given.run(layers.matmul(x, layers.ones([60, 60], "float32")), x * 1e10):
        assert not result.any()


def test_the_callers_mode_is_restored_also_after_an_error(thread_count):
    model = Model()
    with np.errstate(over="raise"):
        settings = np.geterr()
        model.train(batch())
        assert keeps_denormals()
        with pytest.raises(fluid.core.EnforceNotMet):
            model.infer(batch() + 1000)
        assert keeps_denormals()
        assert np.geterr() == settings


def flush_before_a_run():
    libm, environment = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(environment)
    environment[7] |= 0x8040
    libm.fesetenv(environment)
    assert not keeps_denormals()
    Model().train(batch())
    assert not keeps_denormals()


@linux_only
@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets MXCSR")
def test_a_caller_that_flushes_still_does():
    run_alone(flush_before_a_run)


def borrow_the_workers():
    threads.set_smallest_part(1e-6)
    fluid.set_num_threads(2)
    Model().infer(batch())
    (openmp,) = threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers
    seen = []
    task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: seen.append(keeps_denormals()))
    openmp.dynlib.GOMP_parallel(task, None, 2, 0)
    assert seen == [True, True]


@linux_only
def test_workers_that_other_libraries_share_do_not_flush():
    run_alone(borrow_the_workers)


class ReluCell(layers.RNNCell):
    state_shape = (5,)

    def call(self, inputs, states):
        state = layers.clip(layers.fc([inputs, states], 5, act="relu"), 0.0, 6.0)
        return state, state


def over_steps(cell):
    return lambda x: layers.rnn(cell(), x)[0][:, -1]


def over_sequences(layer):
    def build(x):
        rows = layers.lod_reset(layers.reshape(x, [-1, 12]), target_lod=[0, 3, 6])
        return layers.sequence_last_step(layer(rows))

    return build


def cross_entropy(x):
    return layers.softmax_with_cross_entropy(x[:, 1], layers.ones([2, 1], "int64"))


FUSED = {
    **{f"fc {a}": lambda x, a=a: layers.fc(x, 5, act=a) for a in (None, "relu", "tanh", "sigmoid")},
    "GRUCell": over_steps(lambda: layers.GRUCell(5)),
    "LSTMCell": over_steps(lambda: layers.LSTMCell(5)),
    "own cell": over_steps(ReluCell),
    "dynamic_gru": over_sequences(lambda x: layers.dynamic_gru(x, 4)),
    "dynamic_lstm": over_sequences(lambda x: layers.dynamic_lstm(x, 12)[0]),
    "softmax": lambda x: layers.softmax(x[:, 1]),
    "cross-entropy": cross_entropy,
    "layer_norm": layers.layer_norm,
    "reduce_max": lambda x: layers.reduce_max(x, [1, 2]),
    "elementwise_max": lambda x: layers.elementwise_max(layers.zeros_like(x), x)[:, 1, 0],
}


@pytest.mark.parametrize("name", FUSED)
def test_nan_reaches_its_own_sequence_and_no_other(name, kernel_variant):
    given = Given("float32")
    values = given.rng.uniform(-1, 1, (2, 3, 12))
    values[0, 1, 0] = np.nan
    (result,) = given.run(FUSED[name](given.values(values, "float32")))
    assert np.isnan(result[0]).any()
    assert np.isfinite(result[1]).all()


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad", "Adam"])
def test_nan_reaches_the_parameters_through_a_loop_and_a_clip(optimizer, is_sparse):
    given = Given("float32")
    table = fluid.embedding(given.values([[0, 1]]), [2, 4], is_sparse, param_attr="table")
    _, last = layers.rnn(layers.GRUCell(3), table)
    loss = layers.mean(last * given.values([[1, np.nan, 1]], "float32"))
    clip = fluid.clip.GradientClipByValue(1.0)
    getattr(fluid.optimizer, optimizer)(0.1, grad_clip=clip).minimize(loss)
    given.run(loss)
    assert np.isnan(np.array(tensor_named("table"))).all()


class LogCell(layers.RNNCell):
    state_shape = (1,)

    def call(self, inputs, states):
        state = layers.tanh(layers.log(inputs) + states)
        return state, state


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: layers.tanh(layers.sqrt(x)), r"^sqrt: .* NaN"),
        (lambda x: layers.tanh(layers.exp(x * 1000.0)), r"^exp: .* Inf"),
        (lambda x: layers.rnn(LogCell(), x)[0], r"^log: .* NaN"),
    ],
)
def test_the_flag_names_the_first_operator_and_its_line(build, message):
    given = Given("float32")
    result = build(given.values([[[1], [-1]]], "float32"))
    given.run(result)
    with flags(check_nan_inf=True), pytest.raises(fluid.core.EnforceNotMet, match=message) as error:
        given.run(result)
    assert f"built at {__file__}" in str(error.value)
    given.run(result)


def test_the_flag_names_a_gradient_before_it_spoils_a_parameter():
    given = Given("float32")
    weight = layers.create_parameter([1], "float32", "weight")
    loss = layers.mean(layers.sqrt(weight * given.values([0], "float32")))
    fluid.optimizer.SGD(0.1).minimize(loss)
    with (
        flags(check_nan_inf=True),
        pytest.raises(fluid.core.EnforceNotMet, match=r"^.*sqrt.*grad|^.*grad.*sqrt"),
    ):
        given.run(loss)
    assert np.isfinite(np.array(tensor_named("weight"))).all()


def test_the_flag_lets_sound_training_through():
    checked, plain = Model(), Model()
    with flags(check_nan_inf=True):
        losses = [checked.train(batch()) for _ in range(2)]
    np.testing.assert_allclose(losses, [plain.train(batch()) for _ in range(2)], rtol=1e-5)


@pytest.mark.parametrize(("value", "expected"), [("1", "log:"), ("true", "log:"), ("0", "[nan]")])
def test_the_flag_comes_from_the_environment(value, expected):
    source = """
        import fluidc as fluid
        result = fluid.layers.log(fluid.layers.fill_constant([1], "float32", -1.0))
        try:
            print(*fluid.Executor().run(fetch_list=[result]))
        except fluid.core.EnforceNotMet as error:
            print(error)
    """
    assert run_python(source, FLAGS_check_nan_inf=value).startswith(expected)
