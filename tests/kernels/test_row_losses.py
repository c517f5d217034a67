"""The operators that run the normalize and cross_entropy row kernels, against NumPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.nn import cross_entropy

matrices = given(
    rows=st.sampled_from([0, 1, 2, 13]),
    columns=st.sampled_from([1, 3, 16, 17, 131]),
    dtype=st.sampled_from(["float32", "float64"]),
    seed=st.integers(0, 99),
)


def assert_close(actual, expected, dtype):
    assert actual.dtype == dtype
    tolerance = 2e-4 if dtype == "float32" else 1e-10
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@matrices
def test_layer_norm(kernel_variant, rows, columns, dtype, seed):
    rng = np.random.default_rng(seed)
    x, d_y = rng.normal(3, 2, (2, columns, rows)).astype(dtype).swapaxes(1, 2)
    scale, bias = rng.normal(size=(2, columns)).astype(dtype)
    y, saved = OPERATORS["layer_norm"](x, scale, bias, True, epsilon=0.01)
    d_x, d_scale, d_bias = OPERATORS["layer_norm"].backward(saved, d_y, (True,) * 3)

    deviation = np.sqrt(x.var(1, keepdims=True) + 0.01)
    unit, d_unit = (x - x.mean(1, keepdims=True)) / deviation, d_y * scale
    along = d_unit.mean(1, keepdims=True) + unit * (d_unit * unit).mean(1, keepdims=True)
    assert_close(y, unit * scale + bias, dtype)
    assert_close(d_x, (d_unit - along) / deviation, dtype)
    assert_close(d_scale, (d_y * unit).sum(0), dtype)
    assert_close(d_bias, d_y.sum(0), dtype)


@matrices
def test_softmax_with_cross_entropy(kernel_variant, rows, columns, dtype, seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 5, (columns, rows)).astype(dtype).T
    label, d_loss = rng.integers(columns, size=(rows, 1)), rng.normal(size=(rows, 1)).astype(dtype)
    softmax, loss, saved = cross_entropy.softmax_with_cross_entropy(logits, label, ignore_index=2)
    d_logits = cross_entropy.softmax_with_cross_entropy_grad(
        softmax, saved, None, d_loss, soft_label=False, axis=-1
    )

    expected = np.exp(logits, dtype="float64")
    expected /= expected.sum(1, keepdims=True)
    chosen, counted = np.arange(columns) == label, label != 2
    assert_close(softmax, expected, dtype)
    assert_close(loss, -np.log(expected[chosen])[:, None] * counted, dtype)
    assert_close(d_logits, (expected - chosen) * d_loss * counted, dtype)
