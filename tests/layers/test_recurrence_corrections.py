"""Where Fluid 1.8.5's recurrences, loops and inputs fail or are wrong."""

import numpy as np
import pytest
from support import Given, check_gradients, flags, tensor_named

import fluidc as fluid
from fluidc import layers


@pytest.fixture(params=["", "all"], ids=["compiled", "general"], autouse=True)
def both_paths(request):
    with flags(disable_passes=request.param):
        yield


def cell_of(step, shape=None):
    class Cell(layers.RNNCell):
        state_shape = shape

        def call(self, inputs, states):
            return step(inputs, states)

    return Cell()


def accumulating(combine):
    return cell_of(lambda x, total: (total + combine(x),) * 2, [2])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("container", [list, tuple])
def test_lstm_takes_initial_states(container):
    g = Given()
    x, h, c = g.floats(2, 1, 3), g.floats(2, 4), g.floats(2, 4)
    cell = layers.LSTMCell(4, dtype="float64")
    looped = layers.rnn(cell, x, container([h, c]))[1]
    direct = cell(x[:, 0], [h, c])[1]
    np.testing.assert_allclose(g.run(*looped), g.run(*direct))


@pytest.mark.parametrize("pack", [lambda a, b: [a, b], lambda a, b: {0: a, 1: b}])
def test_nested_inputs_get_float64_default_states(pack):
    g = Given()
    a, b = g.floats(3, 4, 2), g.floats(3, 4, 2)
    _, total = layers.rnn(accumulating(lambda x: x[0] * x[1]), pack(a, b))
    got, a, b = g.run(total, a, b)
    np.testing.assert_allclose(got, (a * b).sum(1), rtol=1e-12)


def test_rnn_inside_cond():
    g = Given()
    x, always = g.floats(3, 4, 2), layers.fill_constant([1], "bool", True)
    out = layers.cond(always, lambda: layers.rnn(accumulating(layers.tanh), x)[1], lambda: x[:, 0])
    np.testing.assert_allclose(g.run(out)[0], np.tanh(g.run(x)[0]).sum(1))
    check_gradients(g, out)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [(4, [(3, 4)]), ((4, 2), [(3, 4, 2)]), ([[4], ([2], [1, 5])], [(3, 4), (3, 2), (3, 1, 5)])],
)
def test_initial_states_of_any_shape(shape, expected):
    g = Given("float32")
    states = layers.RNNCell().get_initial_states(g.floats(3, 2), shape, dtype=None, init_value=2)
    values = g.run(*layers.utils.flatten(states))
    assert [v.shape for v in values] == expected
    assert all(v.dtype == "float32" and (v == 2).all() for v in values)


@pytest.mark.parametrize(
    ("cell", "names"), [(layers.GRUCell, ["w_gate", "w_candidate"]), (layers.LSTMCell, ["w"])]
)
def test_cell_without_bias_and_with_a_name(cell, names):
    g = Given()
    outputs, _ = layers.rnn(cell(3, "w", False, dtype="float64"), g.floats(2, 3, 2))
    assert [p.name for p in fluid.default_main_program().all_parameters()] == names
    check_gradients(g, outputs)


def test_constants_in_the_step_do_not_break_backward():
    g = Given()
    data, gain = g.values(np.ones((4, 3, 2)), "float64"), g.values([[2.0, 3.0]], "float64")
    frozen = fluid.ParamAttr(trainable=False)

    def step(x, h):
        return (layers.tanh(layers.fc(x * gain, 2, param_attr=frozen) + layers.fc(h, 2)),) * 2

    check_gradients(g, layers.rnn(cell_of(step, [2]), data, time_major=True)[0])


def test_one_tensor_as_two_inputs_and_closed_over():
    g = Given()
    x = g.floats(4, 3, 2)
    cell = accumulating(lambda pair: pair[0] * pair[1] + layers.reduce_sum(x, 0))
    _, total = layers.rnn(cell, [x, x], time_major=True)
    got, values = g.run(total, x)
    np.testing.assert_allclose(got, (values**2).sum(0) + 4 * values.sum(0))
    check_gradients(g, total)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("reads_outputs", [False, True])
def test_nan_in_the_padding_leaves_the_state_frozen(reverse, reads_outputs):
    g = Given()
    x, lengths = g.floats(2, 4, 3), g.values([2, 4])
    cell = layers.GRUCell(3, dtype="float64")
    outputs, state = layers.rnn(cell, x, sequence_length=lengths, is_reverse=reverse)
    fetches = [state, outputs] if reads_outputs else [state]
    clean = g.run(*fetches)[0]
    values = np.array(g.feed[x.name])
    values[0, 2:] = np.nan
    g.feed[x.name] = values
    np.testing.assert_array_equal(g.run(*fetches)[0], clean)


def test_lstm_cell_applies_its_activations():
    g = Given()
    x, zero = g.floats(2, 1, 3), np.zeros((2, 4))
    cell = layers.LSTMCell(4, "w", False, layers.tanh, layers.sigmoid, dtype="float64")
    got, x = g.run(layers.rnn(cell, x)[1][0], x)
    write, candidate, _, read = np.split(np.hstack([x[:, 0], zero]) @ tensor_named("w"), 4, 1)
    np.testing.assert_allclose(got, sigmoid(np.tanh(write) * sigmoid(candidate)) * np.tanh(read))


def test_gru_unit_applies_its_activations():
    g = Given()
    x, h = g.floats(2, 9), g.values(np.zeros((2, 3)), "float64")
    new = layers.gru_unit(x, h, 9, bias_attr=False, activation="relu", gate_activation="tanh")[0]
    got, x = g.run(new, x)
    np.testing.assert_allclose(got, np.tanh(x[:, :3]) * np.maximum(x[:, 6:], 0))


def test_lstmp_with_relu_and_a_name():
    g = Given()
    x = g.floats(5, 12, lod=[[2, 3]])
    options = {"param_attr": "w", "dtype": "float64", "proj_activation": "relu"}
    (got,) = g.run(layers.dynamic_lstmp(x, 12, 4, **options)[0])
    assert got.min() == 0 < got.max()
    assert (tensor_named("w").shape(), tensor_named("w_proj").shape()) == ([4, 12], [3, 4])


def test_basic_lstm_initialises_reverse_biases_from_bias_attr():
    weights, biases = (fluid.initializer.Constant(value) for value in (0.5, 2.0))
    fluid.contrib.layers.basic_lstm(
        fluid.data("x", [-1, 3, 2]), None, None, 2, 1, None, 0, True, True, weights, biases
    )
    fluid.Executor().run(fluid.default_startup_program())
    assert (np.array(tensor_named("basic_lstm_reverse_layers_0/BasicLSTMUnit_0.b_0")) == 2).all()


@pytest.mark.parametrize("kind", ["SELECTED_ROWS", "NCCL_ID"])
def test_data_of_the_other_types(kind):
    kind = getattr(fluid.core.VarDesc.VarType, kind)
    variable = layers.data("x", [3], type=kind)
    assert (variable.type, variable.shape) == (kind, (-1, 3))


def test_dynamic_lstm_cell_output_and_empty_sequence_gradients():
    g = Given()
    x, h_0, c_0 = g.floats(4, 8, lod=[[3, 0, 1]]), g.floats(3, 2), g.floats(3, 2)
    _, cell = layers.dynamic_lstm(x, 8, h_0, c_0, dtype="float64")
    (gradient,) = g.run(*fluid.gradients(cell, h_0))
    assert not gradient[1].any() and gradient[0].all()
    check_gradients(g, cell)


def index(value):
    return layers.fill_constant([1], "int64", value)


def test_while_loop_variables_have_gradients():
    g = Given()
    x = g.floats(3)
    initial = [index(0), x * 2, layers.zeros([3], "float64")]
    _, _, total = layers.while_loop(
        lambda i, *_: i < 3, lambda i, y, total: [i + 1, y * x, total + y], initial
    )
    gradient, x = g.run(*fluid.gradients(total, x), x)
    np.testing.assert_allclose(gradient, 2 + 4 * x + 6 * x**2)


def test_while_loop_swaps():
    _, a, b = layers.while_loop(
        lambda i, *_: i < 1, lambda i, a, b: [i + 1, b, a], [index(0), index(1), index(2)]
    )
    assert Given().run(a, b) == [2, 1]


def test_while_that_never_runs_gives_zero_gradients():
    g = Given()
    x = g.floats(2, 3)
    _, y = layers.while_loop(
        lambda i, y: i < 0, lambda i, y: [i + 1, layers.fc(y, 3)], [index(0), x * 2]
    )
    pairs = fluid.append_backward(layers.reduce_sum(y))
    d_x, *d_parameters = g.run(x.grad_name, *(gradient for _, gradient in pairs))
    np.testing.assert_array_equal(d_x, np.full((2, 3), 2.0))
    assert [(d.shape, d.any()) for d in d_parameters] == [((3, 3), False), ((3,), False)]


def test_array_read_past_the_end():
    g = Given()
    item = layers.array_read(layers.array_write(g.floats(2), index(0)), index(1))
    with pytest.raises(ValueError, match="index 1 of an array of length 1"):
        g.run(item)
