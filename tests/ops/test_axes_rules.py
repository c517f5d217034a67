"""Where an operator links two axes, a part of the inputs gives that part of the results."""

from dataclasses import replace

import numpy as np
import pytest
from gradient_samples import all_samples
from support import Given, flags

import fluidc as fluid
from fluidc import layers
from fluidc.fluid_api.execution.lowering import lower
from fluidc.graph_compiler.ir.axes import links_of
from fluidc.graph_compiler.ir.constants import constant_results
from fluidc.graph_compiler.ir.graph import Value
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.axis_rules import Kind
from fluidc.graph_compiler.ops.sizes import with_size


def without_gradients(g):
    x, ids = g.floats(3, 4, 5), g.ints(3, 4, 1, high=5)
    positions = [layers.argmax(x, 1), layers.argmin(x, 0), layers.hash(g.ints(3, 2, high=9), 7, 2)]
    codes = [layers.one_hot(ids, 5), fluid.one_hot(ids, 5), layers.shard_index(ids, 5, 2, 0)]
    return [*positions, *codes, layers.reduce_any(layers.logical_not(x < g.floats(3, 4, 1)), 1)]


SAMPLES = {n: build for n, build in all_samples().items() if not n.startswith("recurrences.")}
SAMPLES["without gradients"] = without_gradients


def given_arrays(node, arrays, open_axes=()):
    """The node, with values of its own that hold these arrays."""
    twins = {}
    for value in node.reads:
        array = arrays[value]
        twins[value] = twin = Value(value.name, array.shape, value.dtype, constant=array)
        for _, number in filter(lambda axis: axis.value.name == value.name, open_axes):
            twin.shape = with_size(twin.shape, number, -1)
    return replace(node, inputs={s: [twins[v] for v in vs] for s, vs in node.inputs.items()})


def sources_of(node, target):
    links = [link for link in links_of(node) if link.kind is Kind.PLACES]
    return [link.source for link in links if link.target == target]


def check_links(node, arrays):
    whole_node = given_arrays(node, arrays)
    whole = constant_results(whole_node)
    for target in {link.target for link in links_of(whole_node)} if whole else ():
        open_node = given_arrays(node, arrays, sources_of(whole_node, target))
        cut = {axis.value.name: axis.number for axis in sources_of(open_node, target)}
        places = range(1, whole[target.value].shape[target.number])
        if cut and places:
            parts = {
                v: x.take(places, cut[v.name]) if v.name in cut else x for v, x in arrays.items()
            }
            found = constant_results(given_arrays(node, parts))[target.value]
            expected = whole[target.value].take(places, target.number)
            np.testing.assert_allclose(found, expected, 1e-9, 1e-12, err_msg=node.type, strict=True)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_part_gives_a_part(name):
    given = Given()
    SAMPLES[name](given)
    nodes = lower(fluid.default_main_program(), (), ()).graph.nodes
    nodes = [node for node in nodes if node.op.axes and node.is_pure and not node.op.composite]
    values = list({value for node in nodes for value in node.reads if value.is_tensor})
    with flags(disable_passes="all"):
        arrays = dict(zip(values, given.run(*(value.name for value in values)), strict=True))
    for node in nodes:
        if all(value.is_tensor and not value.lod_level for value in node.reads):
            check_links(node, {value: arrays[value] for value in node.reads})


@pytest.mark.parametrize(
    ("build", "kept"),
    [
        (lambda x: layers.softmax(x, axis=1), {0: 0, 2: 2}),
        (lambda x: layers.layer_norm(x, begin_norm_axis=2), {0: 0, 1: 1}),
        (lambda x: layers.transpose(x, [1, 2, 0]), {0: 2, 1: 0, 2: 1}),
        (lambda x: layers.reshape(x, [0, 0, 2, 2]), {0: 0, 1: 1}),
        (lambda x: layers.reshape(x, [-1, 4]), {2: 1}),
        (lambda x: layers.reshape(x, [0, 6, 4]), {0: 0}),
        (lambda x: layers.cos_sim(x, x + 1), {0: 0}),
        (lambda x: layers.roll(x, 1, 1), {0: 0, 2: 2}),
        (lambda x: layers.tril(x), {0: 0}),
        (lambda x: layers.squeeze(x, []), {}),
        (lambda x: layers.matmul(x, x, transpose_y=True), {0: 0}),
        (lambda x: layers.sigmoid_cross_entropy_with_logits(x, x), {0: 0, 1: 1, 2: 2}),
        (lambda x: layers.sigmoid_cross_entropy_with_logits(x, x, normalize=True), {}),
    ],
)
def test_the_axes_that_are_kept(build, kept):
    x = fluid.data("x", [-1, -1, 4])
    build(x)
    links = links_of(lower(x.block.program, (), ()).graph.nodes[-1])
    assert {s.number: t.number for s, t, _ in links if s.value.name == "x"} == kept


def test_what_compiles_by_rows_has_a_rule():
    lacking = {type for type, op in OPERATORS.items() if op.rows and not op.axes}
    # These hold one number, or serve a decoder's own loop.
    assert lacking == {
        "increment",
        "beam_step",
        "gather_beams",
        "freeze_finished",
        "seeded_sampling_id",
    }
