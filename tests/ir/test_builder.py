"""Graphs that are built and compiled without a program."""

import numpy as np
import pytest

from fluidc._kernels.weights import hold
from fluidc.graph_compiler.compiling import compile
from fluidc.graph_compiler.ir.builder import Builder
from fluidc.graph_compiler.options import Options
from fluidc.graph_compiler.passes import OPTIONAL_PASSES
from fluidc.runtime import products

RNG = np.random.default_rng(0)


@pytest.fixture(params=[(), OPTIONAL_PASSES], ids=["compiled", "plain"])
def finish(request):
    return lambda build, results: compile(build.finish(results), Options(frozenset(request.param)))


def floats(*shape, dtype=np.float64):
    return RNG.uniform(-1, 1, shape).astype(dtype)


def types_in(function):
    return [node.type for node in function.graph.nodes]


def recurrence(build, weight):
    x = build.input("x", ["time", "batch", 3], "float64")
    h = build.input("h", ["batch", 3], "float64")

    def step(inputs, states):
        new = build("tanh", inputs[0] + states[0] @ build.like(weight, x))
        return [2 * new - 1], [new]

    (outputs,), (last,) = build.scan(step, [x], [h])
    return x, h, outputs, last


def by_hand(x, h, weight):
    outputs = []
    for step in x:
        h = np.tanh(step + h @ weight)
        outputs.append(2 * h - 1)
    return np.array(outputs), h


def test_a_scan_is_traced_once_for_any_sizes(compilations):
    build, weight = Builder(), floats(3, 3)
    _x, _h, outputs, last = recurrence(build, weight)
    assert repr((outputs.shape, last.shape)) == "((time, batch, 3), (batch, 3))"
    assert outputs.is_certain
    function = compile(build.finish([outputs, last]))
    for time, batch in [(4, 2), (7, 5), (3, 3)]:
        given = floats(time, batch, 3), floats(batch, 3)
        for found, expected in zip(function(*given), by_hand(*given, weight), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-12)
    assert len(compilations) == 1


def test_gradients_follow_a_pause_any_number_of_times(finish):
    build = Builder()
    weight = build.weight("w", [3, 3], "float64")
    unused = build.input("unused", [1], "float64")
    _x, h, outputs, _ = recurrence(build, weight)
    outputs = outputs + build.stop_gradient(h) * 0
    assert build.depends_on([outputs], [weight, unused]) == [True, False]
    function = finish(build, build.gradients([outputs], [weight, unused], build.pause([outputs])))
    w, given = floats(3, 3), (floats(4, 2, 3), floats(2, 3))
    paused = function.run([w, floats(1), *given])
    np.testing.assert_allclose(paused.values[0], by_hand(*given, w)[0], rtol=1e-12)
    for seed in (floats(4, 2, 3), floats(4, 2, 3)):
        (d_w, d_unused), _ = function.resume(paused, [seed])
        way = floats(3, 3)
        ahead, behind = (by_hand(*given, w + step * way)[0] for step in (1e-6, -1e-6))
        assert np.sum(d_w * way) == pytest.approx(np.sum((ahead - behind) * seed) / 2e-6, 1e-6)
        assert d_unused.tolist() == [0]


def test_a_while_may_grow_what_it_carries(finish):
    build = Builder()
    x, limit = build.input("x", [2]), build.input("limit", [], "int64")
    zero = build.constant(0, "int64")

    def step(carried):
        count, so_far, fixed = carried
        assert build("shape", so_far).constant is None
        return [count + 1, build("concat", [so_far, fixed]), fixed * 2], count + 1 < limit

    count, joined, fixed = build.while_loop(zero < limit, step, [zero, x, x], changing=[1])
    assert (count.shape, joined.static_shape, fixed.shape) == ((), (-1,), (2,))
    function = finish(build, [count, joined])
    count, joined = function(np.float32([1, 3]), np.array(2))
    assert (count.shape, count.item(), joined.tolist()) == ((), 2, [1, 3, 1, 3, 2, 6])
    assert function(np.float32([1, 3]), np.array(0))[1].tolist() == [1, 3]


def test_a_state_that_changes_its_shape_unannounced_is_refused():
    build = Builder()
    x, go = build.input("x", [2]), build.input("go", [1], "bool")
    with pytest.raises(ValueError, match=r"took the state .*\[2\], but gave .*\[4\]"):
        build.while_loop(go, lambda carried: ([build("concat", carried * 2)], go), [x])


def test_the_sides_of_a_branch_may_differ_in_shape(finish):
    build = Builder()
    x, is_first = build.input("x", [4, 2]), build.input("is_first", [], "bool")
    (y,) = build.branch(
        is_first, lambda: [build("slice", x, axes=[0], starts=[0], ends=[1])], lambda: [-x]
    )
    assert y.static_shape == (-1, 2)
    function, values = finish(build, [y, build("shape", y)]), floats(4, 2, dtype=np.float32)
    for choice, expected in [(True, values[:1]), (False, -values)]:
        found, shape = function(values, np.array(choice))
        assert np.array_equal(found, expected) and tuple(shape) == expected.shape


def test_tensors_of_rank_0(finish):
    build = Builder()
    x, n = build.input("x", ["rows", 3], "float64"), build.input("n", [], "int64")
    rows = build("take", build("cast", build("shape", x), out_dtype=3), build.constant(0))
    assert (rows.shape, repr(rows.sizes.item())) == ((), "rows")
    total = build("drop_axes", build("reduce_sum", x, reduce_all=True), axes=[0])
    results = [rows * n, build("exp", total) * 2, build("take", x, n), build("reshape_to", n, [1])]
    values = floats(4, 3)
    found = finish(build, results)(values, np.array(2))
    expected = [np.array(8), np.array(2 * np.exp(values.sum())), values[2], np.array([2])]
    for got, wanted in zip(found, expected, strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted)


def test_sizes_that_are_certain_are_folded():
    build = Builder()
    x, open_x = build.input("x", [2, 6]), build.input("open", ["n", 6])
    halves = []
    for each in (x, open_x):
        width = build("slice", build("shape", each), axes=[0], starts=[1], ends=[2]) / 2
        halves.append(build("reshape_to", each, [-1, width]))
    assert repr([half.shape for half in halves]) == "[(4, 3), (2*n, 3)]"
    function = compile(build.finish(halves))
    assert types_in(function).count("reshape_to") == 2 == len(set(types_in(function)))
    given = floats(2, 6, dtype=np.float32), floats(5, 6, dtype=np.float32)
    assert [half.shape for half in function(*given)] == [(4, 3), (10, 3)]


def test_a_size_that_was_only_learnt_is_not_folded():
    build = Builder()
    x = build.input("x", ["a", 2])
    build("concat", [x, build.input("y", [5, 1])], axis=1)
    shape = build("shape", x + 1)
    assert shape.sizes.tolist() == [5, 2] and shape.constant is None
    (found,) = compile(build.finish([shape]))(np.zeros((3, 2), "f"), np.zeros((5, 1), "f"))
    assert found.tolist() == [3, 2]


@pytest.mark.parametrize(
    "wrong", [floats(2, 4), floats(3, 3), floats(2, 3, 1), floats(2, 3, dtype=np.float32), None]
)
def test_each_run_is_held_to_the_declarations(finish, wrong):
    build = Builder()
    x, y = (build.input(name, ["rows", 3], "float64") for name in "xy")
    function = finish(build, [x + y])
    assert function(floats(2, 3), floats(2, 3))[0].shape == (2, 3)
    with pytest.raises(ValueError, match=r"expected the input 'y', float64\[rows, 3\]"):
        function(floats(2, 3), wrong)


@pytest.mark.parametrize("is_constant", [True, False])
def test_a_large_constant_is_packed_once_as_a_held_weight_is(monkeypatch, is_constant):
    packed, pack = [], products._pack
    monkeypatch.setattr(products, "_pack", lambda *given: packed.append(1) or pack(*given))
    build, half = Builder(), hold(floats(700, 1000, dtype=np.float32))
    x = build.input("x", ["rows", 1000])
    part = build.constant(half) if is_constant else build.weight("w", half.shape)
    weight = build("transpose2", build("concat", [part, -part]), axis=[1, 0])
    function = compile(build.finish([x @ weight]))
    for rows in (3, 3, 1, 40):
        values = floats(rows, 1000, dtype=np.float32)
        (found,) = function(values) if is_constant else function(values, half)
        np.testing.assert_allclose(found, values @ np.concatenate([half, -half]).T, atol=1e-3)
    assert len(packed) == 1


def test_a_constant_cannot_be_changed_from_outside(finish):
    build, array = Builder(), np.arange(4.0)
    function = finish(build, [build.constant(array), build.input("x", [1])])
    array[0] = 9
    function(np.zeros(1, "f"))[0][1] = 9
    assert function(np.zeros(1, "f"))[0].tolist() == [0, 1, 2, 3]


def test_a_wrong_call_is_refused_as_it_is_made():
    build = Builder()
    x = build.input("x", ["n", 3])
    with pytest.raises(ValueError, match=r"matmul of 'x', float32\[n, 3\], .*inner sizes 3 and 4"):
        x @ build.input("w", [4, 2])
    with pytest.raises(TypeError, match="softmax has no attribute or input named dim"):
        build("softmax", x, dim=0)
    with pytest.raises(TypeError, match="matmul needs the input Y"):
        build("matmul", x)
