"""Long chains, many branches, deep scopes and long arrays give the right values."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest

import fluidc as fluid
from fluidc import layers
from fluidc.fluid_api.programs.program import MOST_NESTING


def integer(value):
    return layers.fill_constant([1], "int64", value)


def variable(shape):
    x = fluid.data("x", shape)
    x.stop_gradient = False
    return x


def run(fetches, program=None, **feed):
    return [found.tolist() for found in fluid.Executor().run(program, feed, fetches)]


def test_a_long_chain_is_copied_and_differentiated():
    y = x = variable([1])
    for _ in range(1500):
        y = layers.scale(y, -1, 1)
    names = [y.name, fluid.gradients(y, x)[0].name]
    program = pickle.loads(pickle.dumps(fluid.default_main_program().clone()))
    assert run(names, program, x=np.float32([3])) == [[3], [1]]


def test_many_branches_do_not_nest():
    x, index = variable([1]), fluid.data("index", [1], "int64")
    y = layers.switch_case(index, [partial(layers.scale, x, i) for i in range(300)], lambda: -x)
    fetches = [y, *fluid.gradients(y, x)]
    assert {block.parent_idx for block in fluid.default_main_program().blocks} == {-1, 0}
    for chosen, factor in [(0, 0), (1, 1), (299, 299), (300, -1)]:
        assert run(fetches, x=np.float32([2]), index=np.array([chosen])) == [[2 * factor], [factor]]


def test_case_ignores_the_predicates_after_the_one_that_holds():
    x = fluid.data("x", [-1])
    pairs = [(layers.is_empty(x), partial(integer, 1)), (x > 0, partial(integer, 2))]
    y = layers.case(pairs, partial(integer, 3))
    assert [run([y], x=np.float32(x)) for x in ([], [5], [-5])] == [[[1]], [[2]], [[3]]]


@pytest.mark.parametrize("name", [None, "choice"])
def test_case_numbers_variables_as_nested_conds_do(name):
    def nested(pairs, default, name):
        rest = partial(nested, pairs[1:], default, name) if pairs[1:] else default
        return layers.cond(*pairs[0], rest, name)

    def names(choose):
        with fluid.program_guard(fluid.Program()), fluid.unique_name.guard():
            holds = integer(0) < integer(1)
            results = choose(
                [(holds, lambda: [integer(1), integer(2)])] * 3, lambda: [integer(3)] * 2, name
            )
            later = layers.cond(holds, lambda: holds, lambda: holds, name), layers.assign(holds)
            later += layers.logical_not(holds), layers.cast(holds, "int32")
            return [v.name for v in (*results, *later, holds.block.create_var())]

    assert names(layers.case) == names(nested)


def nested_conds(depth, holds, x):
    if depth == 0:
        return x * 3
    return layers.cond(holds, partial(nested_conds, depth - 1, holds, x), lambda: x)


def test_the_deepest_nesting_is_read_back_and_runs(monkeypatch):
    monkeypatch.setattr("fluidc.graph_compiler.passes.verifies_each_pass", False)
    y = nested_conds(MOST_NESTING, integer(0) < integer(1), variable([1]))
    program = fluid.Program.parse_from_string(fluid.default_main_program().serialize_to_string())
    assert run([y.name], program, x=np.float32([2])) == [[6]]


def test_deeper_nesting_is_refused():
    with pytest.raises(ValueError, match="nest 201 deep, and the limit is 200"):
        nested_conds(MOST_NESTING + 1, integer(0) < integer(1), variable([1]))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_deep_scopes_are_searched_and_copied(copied):
    scope = root = fluid.Scope()
    root.var("x").get_tensor().set(np.float32([7]), fluid.CPUPlace())
    for _ in range(2047):
        scope = scope.new_scope()
    scope, root = copied((scope, root))
    assert scope.find_var("x").get_tensor() is root.find_var("x").get_tensor()
    assert np.array(scope.find_var("x").get_tensor()).tolist() == [7]
    assert scope.find_var("y") is None


def test_an_array_written_in_any_order_and_overwritten_has_the_right_gradient():
    x, array = variable([60, 1]), layers.create_array("float32")
    places = [*np.random.default_rng(0).permutation(40).tolist(), *range(0, 40, 2)]
    values, expected, last, loss = np.arange(60, dtype="float32"), np.zeros(60), {}, 0
    for row, place in enumerate(places):
        layers.array_write(x[row], integer(place), array)
        last[place] = row
        loss += layers.array_read(array, integer(places[row // 2]))
        expected[last[places[row // 2]]] += 1
    joined, _ = layers.tensor_array_to_tensor(array, 0)
    loss += layers.reduce_sum(joined * layers.assign(values[:40]))
    rows = [last[place] for place in range(40)]
    expected[rows] += values[:40]
    found = run([joined, *fluid.gradients(loss, x)], x=values[:, None])
    assert found == [rows, expected[:, None].tolist()]


def test_metrics_keep_small_batches_after_large_ones():
    accuracy, edits = fluid.metrics.Accuracy(), fluid.metrics.EditDistance()
    for amount in (2**24, 1, 1):
        accuracy.update(np.float32([1]), amount)
        edits.update(np.float32([[amount]]), 1)
    assert accuracy.eval().tolist() == [1]
    assert edits.eval() == ((2**24 + 2) / 3, 1)
