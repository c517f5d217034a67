"""Python's `if` and its searches, given variables."""

import pickle

import numpy as np
import pytest

import fluidc as fluid
from fluidc import layers

CONDITIONS = {
    "if": lambda a, b: 1 if a > 0 else 2,
    "equal to a number": lambda a, b: 1 if a == 0 else 2,
    "and": lambda a, b: (a < b) and b,
    "not": lambda a, b: not layers.less_than(a, b),
    "chained": lambda a, b: 0 < a < 1,
    "max": max,
    "min": lambda a, b: min(a, 1.0),
    "sorted": lambda a, b: sorted([a, b]),
    "logical": lambda a, b: bool(layers.logical_not(a == b)),
    "reduce_all": lambda a, b: bool(layers.reduce_all(a == b)),
    "has_nan": lambda a, b: bool(layers.has_nan(a)),
    "fed flag": lambda a, b: bool(fluid.data("training", [1], "bool")),
    "pickled": lambda a, b: bool(pickle.loads(pickle.dumps(a == b))),
    "kept for later": lambda a, b: bool([a == b, a + b][0]),
    "in a tensor": lambda a, b: a in b,
}


@pytest.mark.parametrize("name", CONDITIONS)
def test_a_condition_has_no_truth(name):
    with pytest.raises(TypeError, match=r"no value while the program is built.*Use layers\."):
        CONDITIONS[name](fluid.data("a", [-1, 3]), fluid.data("b", [-1, 3]))


def test_any_other_variable_is_true():
    a = fluid.data("a", [1])
    assert a and a + 1 and fluid.data("mask", [-1, 3], "bool")
    assert layers.sequence_mask(fluid.data("lengths", [-1], "int64"), 3, "bool")


def test_a_search_finds_the_variable_itself_and_leaves_the_program_alone():
    x, ids = fluid.data("x", [-1, 3]), fluid.data("ids", [-1, 3], "int64")
    out = layers.fc(layers.fc(x, 3), 5)
    program = fluid.default_main_program()
    before, parameters = str(program), program.all_parameters()
    assert x in [ids, out, x] and x not in [ids, out, None, "x"]
    assert [parameters.index(p) for p in parameters] == [0, 1, 2, 3]
    parameters.remove(parameters[2])
    assert [p.name for p in parameters] == ["fc_0.w_0", "fc_0.b_0", "fc_1.b_0"]
    assert [x, ids, x].count(x) == 2
    assert x != ids and (x, out) == (x, out)
    assert str(program) == before


def test_a_search_reaches_other_programs():
    layers.fc(fluid.data("x", [-1, 3]), 2)
    weight, bias = fluid.default_main_program().all_parameters()
    cloned = fluid.default_main_program().clone().all_parameters()
    with fluid.program_guard(fluid.Program()):
        assert (cloned.index(weight), cloned.index(bias)) == (0, 1)


def test_equality_is_still_a_tensor():
    a, b = fluid.data("a", [2]), fluid.data("b", [2])
    feed = {"a": np.float32([1, 2]), "b": np.float32([1, 3])}
    equal, unequal = fluid.Executor().run(feed=feed, fetch_list=[a == b, a != b])
    assert (equal.tolist(), unequal.tolist()) == ([True, False], [False, True])


def test_an_equality_without_a_value_says_why_when_it_is_used():
    a, b, c = fluid.data("a", [2]), fluid.data("b", [2]), fluid.data("c", [3])
    with pytest.raises(ValueError, match="do not broadcast"):
        layers.cast(a == c, "float32")
    mask = a == b
    assert not mask
    with pytest.raises(ValueError, match="use `is`"):
        layers.cast(mask, "float32")
