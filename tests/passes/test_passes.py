"""Each optional pass fires, can be switched off, and changes no value."""

import numpy as np
import pytest
from support import Given, flags, tensor_named

import fluidc as fluid
from fluidc import layers
from fluidc.graph_compiler.passes import OPTIONAL_PASSES


class Cell(layers.RNNCell):
    def __init__(self, step):
        self.call = lambda x, h: (step(x, h),) * 2

    @property
    def state_shape(self):
        return [3]


def fused_fc(g):
    return layers.fc(g.floats(2, 4, 5), 3, num_flatten_dims=2, act="relu")


def fused_conv(g):
    return layers.conv2d(g.floats(2, 4, 5, 3), 6, [3, 2], padding=1, groups=2, act="relu")


def identities(g):
    kept = layers.dropout(g.floats(2, 3), 0.5, True, dropout_implementation="upscale_in_train")
    return layers.tanh(layers.assign(layers.scale(kept)))


def invariant(g):
    context = g.floats(2, 5)
    return layers.rnn(Cell(lambda x, h: h * x + layers.fc(context, 3)), g.floats(2, 4, 3))[0]


def fixed_states(g):
    class WithContext(layers.RNNCell):
        def call(self, x, states):
            context, h = states
            return h, [context, layers.tanh(h * x + context)]

    outputs, (context, h) = layers.rnn(WithContext(), g.floats(2, 4, 3), [g.floats(2, 3)] * 2)
    first, limit = (layers.fill_constant([1], "int64", n) for n in (0, 3))
    _, context, h = layers.while_loop(
        lambda i, *_: i < limit, lambda i, c, h: [i + 1, c, h * c], [first, context, h]
    )
    return layers.reduce_sum(outputs, 1) + context + h


def lookups(g):
    def step(ids, h):
        column = layers.unsqueeze(ids, [1])
        return layers.tanh(h + layers.embedding(column, [7, 3], is_sparse=True, dtype="float64"))

    ids = g.ints(2, 4, high=7)
    return layers.rnn(Cell(step), ids, Cell(step).get_initial_states(ids, dtype="float64"))[0]


def projection(g):
    return layers.dynamic_gru(layers.fc(g.floats(6, 2, lod=[[4, 2]]), 9), 3)


def unpadded(g):
    lengths, cell = g.values([1, 4]), layers.GRUCell(3, dtype="float64")
    return layers.sequence_unpad(layers.rnn(cell, g.floats(2, 4, 2), None, lengths)[0], lengths)


def vocabulary(g):
    logits = layers.reshape(layers.fc(g.floats(2, 3, 4), 600, num_flatten_dims=2), [-1, 600])
    return layers.softmax_with_cross_entropy(logits, g.ints(6, 1, high=600))


def direct_cell(g):
    return layers.GRUCell(3, dtype="float64")(g.floats(4, 2), g.floats(4, 3))[0]


def two_directions(g):
    x = g.floats(6, 2, lod=[[4, 2]])
    return layers.concat([layers.dynamic_gru(layers.fc(x, 9), 3, is_reverse=r) for r in (0, 1)], 1)


def constants(g):
    ramp = layers.range(0, 3, 1, "float64")
    return layers.elementwise_mul(g.floats(2, 3), layers.exp(ramp))


def duplicates(g):
    x = g.floats(2, 3)
    return layers.concat([layers.softmax(x), layers.softmax(x), layers.softmax(x, axis=0)])


# The pass, a program, and what `explain` says only if the pass is on.
CASES = [
    ("fold_constants", constants, "-1 exp"),
    ("merge_duplicates", duplicates, "merge_duplicates: -1 softmax"),
    ("fuse_fc", fused_fc, "activation='relu'"),
    ("fuse_conv", fused_conv, "+1 biased_conv2d"),
    ("drop_identities", identities, "-1 dropout, -1 scale, -1 assign"),
    ("hoist_fixed_states", fixed_states, "+1 without_lod"),
    ("hoist_invariants", invariant, "hoist_invariants: "),
    ("hoist_lookups", lookups, "-1 lookup_table in a body"),
    ("sink_projections", projection, "+1 fc in a body"),
    ("skip_padding", unpadded, "skip_padding=True"),
    ("compile_loops", projection, "in each step: "),
    ("fuse_steps", direct_cell, "In Python: nothing"),
    ("fuse_vocabulary", vocabulary, "+1 fc_cross_entropy"),
    ("pair_loops", two_directions, "side by side"),
    ("fuse_maps", lambda g: layers.elu(g.floats(4, 5) * g.floats(4, 1)), ": fused, on "),
]


@pytest.mark.parametrize(("name", "build", "sign"), CASES, ids=[case[0] for case in CASES])
def test_pass_fires_and_values_hold(name, build, sign):
    g = Given()
    out = build(g)
    sources = g.differentiable + fluid.default_main_program().all_parameters()
    fetches = [out, *fluid.gradients(layers.reduce_sum(layers.sin(out)), sources)]
    assert sign in fluid.Executor().explain(None, g.feed, fetches)
    with_pass = g.run(*fetches)
    with flags(disable_passes=name):
        assert sign not in fluid.Executor().explain(None, g.feed, fetches)
        for got, expected in zip(with_pass, g.run(*fetches), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-10, atol=1e-12)


def test_every_optional_pass_has_a_case():
    # These have tests of their own.
    assert {case[0] for case in CASES} == set(OPTIONAL_PASSES) - {
        "group_updates",
        "recompute",
        "restore_dynamic_rnns",
        "unpack_arrays",
        "sparsify_tables",
    }


@pytest.mark.parametrize("optimizer", [fluid.optimizer.SGD, fluid.optimizer.Adam])
def test_a_large_table_is_updated_by_rows_to_the_same_values(optimizer):
    g = Given()
    ids = g.ints(30, high=9)
    words = fluid.embedding(ids, [5000, 3], padding_idx=2, param_attr="table", dtype="float64")
    optimizer(0.1).minimize(layers.reduce_sum(layers.sin(words)))
    tables = []
    for disabled in ("", "sparsify_tables"):
        with flags(disable_passes=disabled):
            assert ("sparse=True" in fluid.Executor().explain()) == (not disabled)
            g.rng = np.random.default_rng(1)
            g.start()
            for first in (0, 4, 8):
                g.feed[ids.name] = g.rng.integers(first, first + 9, 30)
                (table,) = g.run("table")
            tables.append(table)
    np.testing.assert_allclose(*tables, rtol=1e-12)


def test_an_unknown_pass_is_refused():
    with pytest.raises(ValueError, match="fuse_everything"):
        fluid.set_flags({"FLAGS_disable_passes": "fuse_everything"})


def test_a_fetched_intermediate_or_its_gradient_is_not_fused_away():
    g = Given()
    out = layers.fc(g.floats(2, 5), 3, act="tanh")
    fluid.append_backward(layers.reduce_sum(out))
    total, d_total, out = g.run("fc_0.tmp_1", "fc_0.tmp_1@GRAD", out)
    np.testing.assert_allclose(np.tanh(total), out)
    np.testing.assert_allclose(d_total, 1 - out**2)


@pytest.mark.parametrize(
    ("cell", "kernels"),
    [
        (layers.GRUCell, ["gru_reset", "In Python: nothing"]),
        (layers.LSTMCell, ["lstm", "lstm_grad"]),
    ],
)
def test_built_in_cells_fuse_their_gates_and_project_before_the_loop(cell, kernels):
    outputs, _ = layers.rnn(cell(8), fluid.data("x", [-1, -1, 5]))
    fluid.optimizer.SGD(0.1).minimize(layers.mean(outputs))
    report = fluid.Executor().explain().partition("After the passes")[0]
    assert "before the loop: gather, product" in report
    assert all(kernel in report for kernel in kernels)
    assert "sigmoid" not in report and "tanh" not in report


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda x, h: layers.argsort(x + h)[0], "argsort at "),
        (lambda x, h: x + h - layers.reduce_mean(h, 0, keep_dim=True), "along the batch axis"),
    ],
)
def test_explain_says_why_a_loop_is_not_compiled(step, reason):
    layers.rnn(Cell(step), fluid.data("x", [-1, 4, 3]))
    report = fluid.Executor().explain()
    assert "general path" in report and reason in report and __file__ in report


def test_a_captured_size_that_equals_the_batch_by_chance():
    x = fluid.data("x", [-1, 4, 3])
    outputs, _ = layers.rnn(Cell(lambda x, h: layers.fc(x + h, 3, act="tanh")), x)
    g = Given("float32")
    for batch in (3, 5, 1, 3):
        g.feed["x"] = g.rng.uniform(-1, 1, (batch, 4, 3)).astype("float32")
        with flags(disable_passes="all"):
            (expected,) = g.run(outputs)
        np.testing.assert_allclose(g.run(outputs)[0], expected, atol=1e-6)


def test_a_cell_that_reshapes_its_ids_by_a_size_from_a_tensor():
    g, values = Given(), np.arange(15).reshape(3, 5) % 9
    ids, first = g.values(values), g.floats(3, 3)
    batch = layers.shape(first)[0]

    def step(word, h):
        return layers.embedding(
            layers.reshape(word, [batch, 1]), [9, 3], False, False, None, "table", "float64"
        )

    (found,) = g.run(layers.rnn(Cell(step), ids, first)[0])
    np.testing.assert_array_equal(found, np.array(tensor_named("table"))[values])


def test_a_cell_whose_integer_input_is_the_depth_of_a_code():
    g = Given("float32")
    depths, ids = g.values([[3, 3]], "int32"), g.values([[2]])
    outputs, _ = layers.rnn(
        Cell(lambda depth, h: layers.one_hot(ids, depth)), depths, g.floats(1, 3)
    )
    assert g.run(outputs)[0].tolist() == [[[0, 0, 1]] * 2]
