"""Sizes that are polynomials in named dimensions, and the conditions that comparing them leaves."""

import numpy as np
import pytest

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.tensor.shaping import reshaped
from fluidc.runtime.dimensions import Dimensions, Undecided
from fluidc.runtime.traced import Input, TracedFunction


def of_shape(rule):
    """`rule` of an array's shape, traced."""
    function = TracedFunction(lambda values, _: rule(*values[0].shape), [Input("x", (-1, -1))])
    return function, lambda *shape: function.call([np.empty(shape)])


def test_an_operators_shape_rule_applies_to_named_dimensions():
    dimensions = Dimensions()
    (batch,), length = dimensions.batch(1), dimensions.named("length", 7, least=1)
    assert repr(reshaped((batch, length + 1, 6), [0, -1, 2])) == "(batch, 3*length + 3, 2)"


def test_each_run_computes_the_sizes_anew():
    function, call = of_shape(lambda a, b: [3 * a * b + 1, a // 2, (a + b) % 3, abs(a - b)])
    for a, b in [(7, 2), (100, 6), (1, 9)]:
        assert call(a, b) == [3 * a * b + 1, a // 2, (a + b) % 3, abs(a - b)]
    assert len(function.variants) == 1


def test_a_comparison_becomes_a_condition():
    function, call = of_shape(lambda a, b: a == b and a < 10)
    assert call(4, 4) and call(9, 9) and len(function.variants) == 1
    assert not (call(9, 8) or call(10, 10)) and len(function.variants) == 3
    assert call(0, 0)


def test_without_examples_only_what_always_holds_is_known():
    dimensions = Dimensions()
    a, b = dimensions.named("a", least=1), dimensions.named("b", least=1)
    assert a != b and a + b > a
    with pytest.raises(Undecided):
        assert a < b


def test_the_batch_equals_nothing_but_itself():
    dimensions = Dimensions()
    (batch,) = dimensions.batch(1)
    assert batch == batch * 6 // 6 and batch != 5 and batch != dimensions.named("rows", 5)
    assert batch > 2**62
    with pytest.raises(NoCompiledForm):
        batch // 2
