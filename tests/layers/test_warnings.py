"""Ordinary mistakes warn at the user's line, and correct programs stay silent."""

import contextlib
import itertools
import pickle
import warnings

import numpy as np
import pytest

import fluidc as fluid
from fluidc import layers
from fluidc.errors import warn_once

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@contextlib.contextmanager
def one_warning(text, action="always"):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter(action)
        yield
    assert [(w.category, w.filename) for w in seen] == [(UserWarning, __file__)]
    assert text in str(seen[0].message)


def test_a_message_is_shown_once_for_each_line():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("default")
        for origin in ("a:b.py:3", "a:b.py:3", "a:b.py:4", "c.py:3"):
            warn_once("careful", origin)
    assert [(w.filename, w.lineno) for w in seen] == [("a:b.py", 3), ("a:b.py", 4), ("c.py", 3)]
    with pytest.raises(UserWarning):
        warn_once("careful", "c.py:3")


TRUTHS = {
    "if": lambda a, b: 1 if a > 0 else 2,
    "equal": lambda a, b: 1 if a == b else 2,
    "not equal": lambda a, b: bool(a != b),
    "and": lambda a, b: (a < b) and b,
    "not": lambda a, b: not layers.less_than(a, b),
    "chained": lambda a, b: 0 < a < 1,
    "any": lambda a, b: any(a == other for other in [b]),
    "max": max,
    "min": lambda a, b: min(a, 1.0),
    "sorted": lambda a, b: sorted([a, b]),
    "logical": lambda a, b: bool(layers.logical_not(a > b)),
    "reduce_all": lambda a, b: bool(layers.reduce_all(a > b)),
    "isfinite": lambda a, b: bool(layers.isfinite(a)),
    "has_nan": lambda a, b: bool(layers.has_nan(a)),
    "fed flag": lambda a, b: bool(fluid.data("training", [1], "bool")),
}


@pytest.mark.parametrize("name", TRUTHS)
def test_the_truth_of_a_condition_warns(name):
    with one_warning("layers.cond"):
        TRUTHS[name](fluid.data("a", [-1, 3]), fluid.data("b", [-1, 3]))


def test_a_python_loop_on_a_condition_warns_once_and_stays_true():
    i, turns = layers.fill_constant([1], "int64", 9), 0
    with one_warning("while_loop", "default"):
        while i < 3 and turns < 5:
            turns += 1
    assert turns == 5


def test_tests_for_none_and_searches_are_silent():
    a, b = fluid.data("a", [1]), fluid.data("b", [1])
    assert a and a + b and fluid.data("mask", [-1, 3], "bool")
    assert layers.sequence_mask(fluid.data("lengths", [-1], "int64"), 3, "bool")
    listed = [a, b]
    assert b in listed and a not in [None, "a"]
    listed.index(b), listed.count(b), listed.remove(b)


def test_a_pickled_condition_warns():
    copied = pickle.loads(pickle.dumps(fluid.data("a", [3]) == 0))
    with one_warning("layers.cond"):
        bool(copied)


@pytest.mark.parametrize("loss", [layers.mse_loss, layers.square_error_cost])
@pytest.mark.parametrize(
    "shapes",
    [
        ([-1, 1], [-1]),
        ([-1], [-1, 1]),
        ([4, 1], [4]),
        ([-1, 1], [4]),
        ([-1, -1], [-1]),
        ([-1, -1, 1], [-1, -1]),
        ([4, 1], [1, 4]),
    ],
    ids=str,
)
def test_a_squared_error_across_rows_warns(loss, shapes):
    with one_warning("layers.reshape"):
        loss(fluid.data("p", shapes[0]), fluid.data("y", shapes[1]))


@pytest.mark.parametrize("label", [[-1, 3], [4, 3], [3], [1], [1, 3], [-1, 1]], ids=str)
def test_a_squared_error_row_by_row_is_silent(label):
    layers.mse_loss(fluid.data("p", [-1, 3]), fluid.data("y", label))


@pytest.mark.parametrize("rows", [4, -1])
@pytest.mark.parametrize("combine", [lambda p, y: p - y, lambda p, y: y * p, lambda p, y: p == y])
def test_an_operator_across_rows_warns_and_still_broadcasts(combine, rows):
    with one_warning("layers.reshape"):
        result = combine(fluid.data("p", [rows, 1]), fluid.data("y", [4]))
    y = np.arange(4, dtype="float32")
    (got,) = fluid.Executor().run(feed={"p": y[:, None], "y": y}, fetch_list=[result])
    np.testing.assert_array_equal(got, combine(y[:, None], y))


def test_deliberate_broadcasts_are_silent():
    column, flat = fluid.data("column", [-1, 1]), fluid.data("flat", [4])
    steps = layers.assign(np.arange(4, dtype="float32"))
    assert (column - fluid.data("y", [-1])).shape == (-1, 1)
    assert (column * steps).shape == (-1, 4)
    assert (steps < fluid.data("lengths", [4, 1])).shape == (4, 4)
    assert (layers.unsqueeze(flat, [1]) - flat).shape == (4, 4)
    assert (column - layers.unsqueeze(flat, [0])).shape == (-1, 4)


PAIRING_LAYERS = {
    "elementwise_add": np.add,
    "elementwise_sub": np.subtract,
    "elementwise_max": np.maximum,
    "elementwise_equal": np.equal,
    "equal": np.equal,
    "less_than": np.less,
}


@pytest.mark.parametrize("rows", [4, -1])
@pytest.mark.parametrize("name", PAIRING_LAYERS)
def test_a_layer_across_rows_warns_and_still_broadcasts(name, rows):
    with one_warning("layers.reshape"):
        result = getattr(layers, name)(fluid.data("p", [rows, 1]), fluid.data("y", [rows]))
    y = np.arange(4, dtype="float32")
    (got,) = fluid.Executor().run(feed={"p": y[:, None], "y": y}, fetch_list=[result])
    np.testing.assert_array_equal(got, PAIRING_LAYERS[name](y[:, None], y))


def test_a_layer_warns_of_weights_that_are_computed_for_each_row():
    weights = layers.sqrt(layers.reduce_sum(fluid.data("mask", [-1, 3]), 1))
    with one_warning("layers.reshape"):
        layers.elementwise_mul(fluid.data("costs", [-1, 1]), weights)


def test_deliberate_broadcasts_in_layers_are_silent():
    column, flat = fluid.data("column", [-1, 1]), fluid.data("flat", [-1])
    steps = layers.range(0, fluid.data("count", [1]), 1, "float32")
    assert layers.elementwise_mul(column, flat, axis=0).shape == (-1, 1)
    assert layers.elementwise_mul(column, flat, axis=1).shape == (-1, -1)
    assert layers.elementwise_mul(column, layers.exp(steps * -0.5)).shape == (-1, -1)
    assert layers.elementwise_sub(layers.unsqueeze(flat, [1]), flat).shape == (-1, -1)
    assert layers.elementwise_add(column, layers.create_parameter([4], "float32")).shape == (-1, 4)
    assert layers.elementwise_div(column, layers.reduce_sum(column)).shape == (-1, 1)
    assert layers.less_than(steps, column).shape == layers.equal(column, steps).shape == (-1, -1)


class Cell(layers.RNNCell):
    state_shape = (4,)

    def __init__(self, weight=None):
        self.weight = weight

    def call(self, x, h):
        h = layers.fc(x + h, 4, param_attr=self.weight, bias_attr=False)
        return h, h


class Outer(Cell):
    def __init__(self, inner):
        self.inner = inner

    def call(self, x, h):
        return self.inner(x, h)


class Derived(Cell):
    def call(self, x, h):
        return super().call(x, h)


def embed(ids):
    return fluid.embedding(ids, [4, 4], param_attr="table")


def teacher_forced(cell, x):
    helper = layers.TrainingHelper(x, fluid.data("lengths", [-1], "int64"))
    layers.dynamic_decode(layers.BasicDecoder(cell, helper), x[:, 0])


USES = {
    "rnn": layers.rnn,
    "called": lambda cell, x: cell(x[:, 0], x[:, 1]),
    "call": lambda cell, x: cell.call(x[:, 0], x[:, 1]),
    "teacher forced": teacher_forced,
    "beam search": lambda cell, x: layers.dynamic_decode(
        layers.BeamSearchDecoder(cell, 0, 1, 2, embed), x[:, 0], max_step_num=3
    ),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("make", [Cell, Derived, lambda: Outer(Cell())])
def test_a_cell_that_makes_new_weights_warns(make, use):
    cell, x = make(), fluid.data("x", [-1, 3, 4])
    layers.rnn(cell, x)
    with one_warning("param_attr"):
        USES[use](cell, x)
    names = {parameter.name for parameter in fluid.default_main_program().all_parameters()}
    assert names - {"table"} == {"fc_0.w_0", "fc_1.w_0"}


@pytest.mark.parametrize("use", USES)
def test_shared_weights_and_separate_cells_are_silent(use):
    x = fluid.data("x", [-1, 3, 4])
    for cell in (Cell("w"), layers.GRUCell(4), Outer(layers.GRUCell(4))):
        layers.rnn(cell, x)
        USES[use](cell, x)
    for _ in range(5):
        USES[use](Cell(), x)


def test_a_cell_in_a_second_program_warns_only_if_one_model_gets_other_names():
    cell = Cell()

    def build(startup=None):
        with fluid.program_guard(fluid.Program(), startup):
            layers.rnn(cell, fluid.data("x", [-1, 3, 4]))

    build()
    with fluid.unique_name.guard():
        build()
    build(fluid.Program())
    with one_warning("param_attr"):
        build()


def greedy(embedding_fn, output_fn):
    helper = layers.GreedyEmbeddingHelper(embedding_fn, fluid.data("start", [-1], "int64"), 1)
    return layers.BasicDecoder(layers.GRUCell(4), helper, output_fn)


def beams(embedding_fn, output_fn):
    return layers.BeamSearchDecoder(layers.GRUCell(4), 0, 1, 2, embedding_fn, output_fn)


def forced(embedding_fn, output_fn):
    inputs = embedding_fn(fluid.data("ids", [-1, 3], "int64"))
    helper = layers.TrainingHelper(inputs, fluid.data("lengths", [-1], "int64"))
    return layers.BasicDecoder(layers.GRUCell(4), helper, output_fn)


def projection(name=None):
    return lambda x: layers.fc(x, 4, len(x.shape) - 1, name, bias_attr=False)


def decode(decoder):
    layers.dynamic_decode(decoder, fluid.data("state", [-1, 4]), max_step_num=3)


@pytest.mark.parametrize("make", [greedy, beams])
def test_an_embedding_fn_that_makes_a_second_table_warns(make):
    with one_warning("second set of weights"):
        decode(make(lambda ids: fluid.embedding(ids, [4, 4]), None))


@pytest.mark.parametrize("make", [greedy, beams, forced])
def test_an_output_fn_with_unnamed_weights_warns_in_a_second_decoder(make):
    output_fn = projection()
    decode(forced(embed, output_fn))
    with one_warning("second set of weights"):
        decode(make(embed, output_fn))


def test_named_weights_and_separate_functions_of_decoders_are_silent():
    shared = projection("output")
    for make in (forced, greedy, beams):
        decode(make(embed, shared))
        decode(make(embed, projection()))


def heads(named=False):
    x = fluid.data("x", [2, 3])

    def head(number):
        name = f"head{number}" if named else None
        return lambda: layers.fc(x, 2, param_attr=name, bias_attr=False)

    return fluid.data("task", [1], "int32"), [head(number) for number in range(3)]


def test_switch_case_warns_where_paddle_numbers_otherwise():
    task, (a, b, c) = heads()
    with one_warning("param_attr"):
        layers.switch_case(task, [a, b], c)
    with one_warning("second set of weights"):
        layers.switch_case(task, [a, b])


def test_branches_that_paddle_numbers_alike_are_silent():
    task, (a, b, c) = heads()
    layers.cond(task == 0, a, b)
    layers.case([(task == 0, a), (task == 1, b)], c)
    layers.switch_case(task, [a], c)
    layers.switch_case(task, [(1, b), (0, a)], c)
    task, named = heads(named=True)
    layers.switch_case(task, named)


def test_a_function_may_generate_the_names():
    task, (a, b, c) = heads(named=True)
    numbers = itertools.count()
    with fluid.unique_name.guard(lambda key: f"{key}-{next(numbers)}"):
        layers.switch_case(task, [a, b], c)
        layers.rnn(Cell(), fluid.data("steps", [-1, 3, 4]))
