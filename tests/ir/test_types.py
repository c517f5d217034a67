"""The types that are inferred, against those that a run has."""

import importlib
import pkgutil

import gradient_samples
import numpy as np
import pytest
from support import Given, fresh_state, tensor_named

import fluidc as fluid
from fluidc import layers
from fluidc.fluid_api.execution.lowering import lower
from fluidc.graph_compiler.compiling import Function
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES
from fluidc.graph_compiler.ir.gradient_requests import gradient_requests
from fluidc.graph_compiler.ir.types import infer_types
from fluidc.graph_compiler.ops.named_sizes import NamedSizes
from fluidc.graph_compiler.options import Options
from fluidc.graph_compiler.passes.composites import expand_composites
from fluidc.runtime.dimensions import frozen, is_static


def typed(*fetches):
    graph = lower(fluid.default_main_program(), [], [each.name for each in fetches]).graph
    infer_types(graph)
    return graph


def mistyped_values(given, outputs):
    """Those whose type is certain, if the inputs' are, and differs in a run."""
    given.start()
    graph = lower(fluid.default_main_program(), [], [each.name for each in outputs]).graph
    tensors = [given.feed.get(value.name) or tensor_named(value.name) for value in graph.params]
    for value, tensor in zip(graph.params, tensors, strict=True):
        value.is_certain = len(value.static_shape) == tensor.array.ndim
    infer_types(graph)
    expand_composites(graph)
    made = [value for node in graph.nodes for value in node.writes if value.is_certain]
    graph.results = [value for value in graph.params if value.is_certain] + made
    if gradient_requests(graph):
        return []
    function = Function(graph, Options(frozenset(["fuse_steps"])))
    arrays, _ = function.run([t.array for t in tensors], [t.offsets for t in tensors])
    named, wrong = {}, []
    for value, array in zip(graph.results, arrays, strict=True):
        sizes = [
            size if is_static(size) else named.setdefault(frozen(size), actual)
            for size, actual in zip(value.shape, array.shape, strict=False)
        ]
        is_right = (len(value.shape), NUMPY_DTYPES[value.dtype]) == (array.ndim, array.dtype)
        is_right &= value.constant is None or np.array_equal(value.constant, array)
        if not is_right or tuple(sizes) != array.shape:
            wrong.append(f"{value} is {array.dtype}{list(array.shape)}")
    return wrong


@pytest.mark.parametrize(
    "family", [m.name for m in pkgutil.iter_modules(gradient_samples.__path__)]
)
def test_a_type_that_is_certain_is_that_of_the_run(family):
    wrong = []
    for build in importlib.import_module(f"gradient_samples.{family}").SAMPLES.values():
        with fresh_state():
            given = Given()
            wrong += mistyped_values(given, layers.utils.flatten(build(given)))
    assert wrong == []


def test_dimensions_pass_through_layers_and_loops():
    ids, context = fluid.data("ids", [-1, -1], "int64"), fluid.data("context", [-1, 4])
    outputs, _ = layers.rnn(layers.GRUCell(4), fluid.embedding(ids, [9, 6]), context)
    rows = layers.reshape(outputs, [-1, 4])
    again = layers.reshape(rows, [layers.shape(ids)[0], -1, 2])
    graph = typed(outputs, rows, again, context)
    batch, time = graph.params[0].shape if graph.params[0].name == "ids" else graph.params[1].shape
    shapes = [value.shape for value in graph.results]
    assert shapes == [(batch, time, 4), (batch * time, 4), (batch, 2 * time, 2), (batch, 4)]


def test_a_broadcast_does_not_make_two_sizes_one():
    x, y = fluid.data("x", [-1, 3]), fluid.data("y", [-1, 3])
    first, second, again = (value.shape[0] for value in typed(x, x + y, x * (y - x)).results)
    assert first != second == again


def test_no_result_depends_on_a_declaration():
    x = layers.data("x", [3])
    width = layers.shape(layers.tanh(x))[1:]
    assert typed(width).results[0].sizes.tolist() == [3]
    (found,) = fluid.Executor().run(feed={"x": np.zeros((2, 5), "float32")}, fetch_list=[width])
    assert found.tolist() == [5]


def test_a_long_chain_of_equal_sizes_is_followed_without_recursion():
    dimensions = NamedSizes()
    sizes = [dimensions.new_size() for _ in range(3000)]
    for position in reversed(range(1, len(sizes))):
        assert dimensions.unify(sizes[position], sizes[position - 1])
    assert all(size == sizes[0] for size in reversed(sizes))
    assert dimensions.unify(2 * sizes[5], 6) and dimensions.as_size(sizes[-1]) == 3
    assert not dimensions.unify(sizes[0], 4)
