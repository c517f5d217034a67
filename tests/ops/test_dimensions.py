"""Sizes that are polynomials in named dimensions, and the conditions that comparing them leaves."""

import numpy as np
import pytest

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.tensor.shaping import reshaped
from fluidc.runtime.dimensions import Dimensions


def arrays(*shapes):
    return [np.empty(shape) for shape in shapes]


def test_an_operators_shape_rule_applies_to_named_dimensions():
    dimensions = Dimensions()
    (batch,), (length, width) = (
        dimensions.batch(1),
        dimensions.shape_of("x", np.empty((7, 6)), (-1, 6)),
    )
    shape = reshaped((batch, length + 1, width), [0, -1, 2])
    assert repr(shape) == "(batch, 3*x[0] + 3, 2)"
    positions = dimensions.positions(shape[1:])
    sizes = dimensions.fit().measure(arrays((100, 6)), 1)
    assert [sizes[position] for position in positions] == [303, 2]


def test_a_comparison_becomes_a_condition():
    dimensions = Dimensions()
    a, b = dimensions.shape_of("x", np.empty((4, 4)), (-1, -1))
    assert a == b and a < 10
    fit = dimensions.fit()
    assert fit.measure(arrays((9, 9)), 1) == []
    for shape in [(9, 8), (10, 10), (0, 0), (9, 9, 1)]:
        assert fit.measure(arrays(shape), 1) is None
    assert fit.measure([np.empty((9, 9), "float32")], 1) is None


def test_a_division_with_a_rest_ties_the_result_to_the_present_size():
    dimensions = Dimensions()
    (length,) = dimensions.shape_of("x", np.empty(7), (-1,))
    assert length // 2 == 3
    assert [dimensions.fit().measure(arrays(n), 1) for n in (7, 6)] == [[], None]


def test_the_batch_equals_nothing_but_itself():
    dimensions = Dimensions(sequence_count=5)
    (batch,) = dimensions.batch(1)
    assert batch == batch * 6 // 6 and batch != 5 and batch != dimensions.sequence_count
    assert batch > 2**62
    with pytest.raises(NoCompiledForm):
        batch // 2
