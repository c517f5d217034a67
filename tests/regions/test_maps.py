"""Chains of row-wise operators outside loops."""

import numpy as np
import pytest
from support import Given, flags

import fluidc as fluid
from fluidc import layers

# The inputs' shapes, the chain, and the rows that it runs on.
CHAINS = {
    "one activation": ([(5, 6, 7)], layers.swish, "6, 7] rows"),
    "a mask and a bias": (
        [(5, 6, 7), (5, 6, 1), (1, 1, 7)],
        lambda x, m, b: x * m + b,
        ", 6] rows",
    ),
    "attention": (
        [(3, 2, 6, 6), (3, 1, 1, 6)],
        lambda scores, mask: layers.dropout(layers.softmax(scores + mask * 5), 0.3),
        "[0]] rows",
    ),
    "dropout on many axes": (
        [(3, 5, 6, 7)],
        lambda x: layers.layer_norm(x + layers.dropout(x, 0.5), begin_norm_axis=3),
        ", 5, 6] rows",
    ),
    "a root mean square": (
        [(5, 6, 7)],
        lambda x: x * layers.rsqrt(layers.reduce_mean(x * x, -1, keep_dim=True) + 0.1),
        ", 6] rows",
    ),
    "slices, read in place": (
        [(5, 3, 32)],
        lambda x: layers.softmax(x[:, :, :16] * x[:, :, 16:]),
        ", 3] rows",
    ),
    "a transposed input": ([(9, 9)], lambda x: layers.elu(layers.transpose(x, [1, 0]) + x), "rows"),
    "a bias as long as the batch": (
        [(9, 9), (9,)],
        lambda x, b: layers.tanh(layers.elementwise_add(x, b)),
        "rows",
    ),
    "one row": ([(1, 4, 9), (1, 1, 9)], lambda x, b: layers.swish(x - b), "rows"),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_one_map_and_equals_its_operators(name, thread_count):
    (shapes, chain, rows), given = CHAINS[name], Given()
    inputs = [given.floats(*shape) for shape in shapes]
    for variable, shape in zip(inputs, shapes, strict=True):
        variable.shape = variable.shape if shape[0] == shapes[0][0] and shape[1:] else shape
    out = chain(*inputs)
    fluid.default_main_program().random_seed = 3
    sources = inputs + fluid.default_main_program().all_parameters()
    seed = given.values(given.rng.uniform(-1, 1, shapes[0][:-1] + out.shape[-1:]), "float64")
    fetches = [out, *fluid.gradients(out, sources, seed)]
    report = fluid.Executor().explain(None, given.feed, fetches)
    assert report.count("\nMap ") == 1 and rows in report and "  backward: " in report
    fused = given.run(*fetches)
    fluid.global_scope().random_step = 0
    with flags(disable_passes="fuse_maps"):
        for found, expected in zip(fused, given.run(*fetches), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-12)


def test_sequences_keep_their_lod_and_compile_once(compilations):
    x = fluid.data("x", [-1, 8], lod_level=1)
    out = layers.reduce_sum(layers.elu(x) * x, 1, keep_dim=True)
    for lengths in ([2, 3], [7], [1, 0, 30]):
        rows = fluid.create_lod_tensor(np.ones((sum(lengths), 8), "float32"), [lengths], None)
        (found,) = fluid.Executor().run(feed={"x": rows}, fetch_list=[out], return_numpy=False)
        assert found.recursive_sequence_lengths() == [lengths]
        assert (np.array(found) == 8).all()
    assert len(compilations) == 1


def test_an_error_in_a_map_names_its_own_operator():
    out = layers.elu(layers.elementwise_mul(fluid.data("x", [-1, -1]), fluid.data("y", [-1, -1])))
    feed = {"x": np.ones((2, 3), "float32"), "y": np.ones((2, 4), "float32")}
    with pytest.raises(fluid.core.EnforceNotMet, match=r"^elementwise_mul: the shapes \[2, 3\]"):
        fluid.Executor().run(feed=feed, fetch_list=[out])
