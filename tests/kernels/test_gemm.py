"""Matrix products against NumPy's, in float64."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fluidc._kernels.weights import hold
from fluidc.graph_compiler.ops.algebra import pointwise
from fluidc.runtime import arrays, products

DTYPES = st.sampled_from(["float32", "float64"])
SIZES = st.sampled_from([0, 1, 2, 5, 6, 7, 13, 16, 17, 33, 64, 65, 130])
LAYOUTS = st.sampled_from(["rows", "columns", "window", "stepped", "reversed", "repeated"])


def laid_out(layout, shape, dtype, seed):
    """Random values of `shape`, whose last two axes lie in memory as `layout` says."""
    *batch, m, n = shape
    room = np.random.default_rng(seed).uniform(-1, 1, (*batch, 2 * m + 1, 2 * n + 1)).astype(dtype)
    window = room[..., 1 : m + 1, 1 : n + 1]
    return {
        "rows": window.copy(),
        "columns": window.swapaxes(-1, -2).copy().swapaxes(-1, -2),
        "window": window,
        "stepped": room[..., 1::2, 1::2],
        "reversed": window[..., ::-1, ::-1],
        "repeated": np.broadcast_to(room[..., :1, :n], shape),
    }[layout]


def held(b):
    """A weight, which is packed once."""
    return hold(b.copy())


def check(result, a, b, addend=0.0, alpha=1.0):
    expected = alpha * (a.astype(np.float64) @ b.astype(np.float64)) + addend
    assert (result.shape, result.dtype) == (expected.shape, a.dtype)
    tolerance = 4 * np.finfo(a.dtype).eps * (a.shape[-1] + 1)
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("prepare", [np.asarray, held], ids=["plain", "prepared"])
@pytest.mark.parametrize("addend_rows", ["none", "one", "all"])
@given(m=SIZES, k=SIZES, n=SIZES, layouts=st.tuples(LAYOUTS, LAYOUTS, LAYOUTS), dtype=DTYPES)
def test_product(kernel_variant, prepare, addend_rows, m, k, n, layouts, dtype):
    a, b = laid_out(layouts[0], (m, k), dtype, 0), laid_out(layouts[1], (k, n), dtype, 1)
    addends = laid_out(layouts[2], (m + 1, n), dtype, 2)
    addend = {"none": None, "one": addends[0], "all": addends[1:]}[addend_rows]
    check(products.product(a, prepare(b), addend), a, b, 0.0 if addend is None else addend)


@pytest.mark.parametrize(
    "layouts", [("rows", "columns"), ("columns", "rows"), ("stepped", "window")]
)
@pytest.mark.parametrize("sizes", [(1213, 41, 35), (67, 809, 531), (259, 263, 1061)])
def test_product_of_many_blocks(kernel_variant, layouts, sizes):
    m, k, n = sizes
    a, b = laid_out(layouts[0], (m, k), "float32", 0), laid_out(layouts[1], (k, n), "float32", 1)
    out = laid_out("rows", (m, n), "float32", 2)
    addend = out.copy()
    check(products.product(a, b, out, out), a, b, addend)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_product_at_each_shallow_depth(kernel_variant, layout, dtype):
    for k in range(1, 67):
        a, b = laid_out(layout, (223, k), dtype, 0), laid_out("rows", (k, 70), dtype, 1)
        check(products.product(a, b), a, b)


def test_shallow_product_needs_less_room_than_its_input(kernel_variant):
    a, b, out = (np.ones(shape, "float32") for shape in [(4000, 8), (8, 8), (4000, 8)])
    tracemalloc.start()
    try:
        products.product(a, b, None, out)
        assert tracemalloc.get_traced_memory()[1] < a.nbytes
    finally:
        tracemalloc.stop()
    assert (out == 8).all()


@given(m=SIZES, k=SIZES, n=SIZES, layouts=st.tuples(LAYOUTS, LAYOUTS), dtype=DTYPES)
def test_products_over_two_batch_axes(kernel_variant, m, k, n, layouts, dtype):
    a = laid_out(layouts[0], (3, 2, m, k), dtype, 0).swapaxes(0, 1)
    b = laid_out(layouts[1], (2, 3, k, n), dtype, 1)
    check(products.batched_product(a, b, -0.5), a, b, alpha=-0.5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("sizes", [(1, 1100, 70), (7, 300, 1100), (500, 600, 3)])
def test_product_larger_than_a_packed_block(kernel_variant, dtype, sizes):
    m, k, n = sizes
    a, b = laid_out("columns", (m, k), dtype, 0), laid_out("rows", (k, n), dtype, 1)
    for right in (b, held(b)):
        check(products.product(a, right, b[0]), a, b, b[0])


@given(m=SIZES, k=SIZES, n=SIZES, dtype=DTYPES)
def test_product_adds_into_a_window_and_touches_nothing_else(kernel_variant, m, k, n, dtype):
    a, b = laid_out("rows", (m, k), dtype, 0), laid_out("rows", (k, n), dtype, 1)
    room = np.ones((m + 2, n + 2), dtype)
    out = room[1:-1, 1:-1]
    check(products.product(a, b, out, out), a, b, 1.0)
    out[:] = 1
    assert (room == 1).all()


def test_nan_reaches_its_own_row_and_column_only(kernel_variant):
    a, b = np.ones((7, 5), "float32"), np.ones((5, 19), "float32")
    a[6, 4] = b[0, 18] = np.nan
    expected = np.full((7, 19), 5.0)
    expected[6] = expected[:, 18] = np.nan
    np.testing.assert_array_equal(products.product(a, b), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((2, 3)), np.ones((4, 2))), "cannot multiply"),
        ((np.ones(3), np.ones((3, 2))), "cannot multiply"),
        ((np.ones((2, 3), "float32"), np.ones((3, 2))), "one dtype"),
        ((np.ones((2, 3), "int64"), np.ones((3, 2), "int64")), "float32 or float64"),
        ((np.ones((2, 3)), np.ones((3, 2)), np.ones(3)), "cannot add"),
        ((np.ones((2, 3)), np.ones((3, 2)), None, np.ones((2, 3))), "cannot hold"),
    ],
)
def test_product_refuses(arguments, message):
    with pytest.raises(ValueError, match=message):
        products.product(*arguments)


@pytest.mark.parametrize("alpha", [1.0, -0.5])
@given(
    batch=st.integers(0, 4),
    sizes=st.tuples(SIZES, SIZES, SIZES),
    layouts=st.tuples(LAYOUTS, LAYOUTS),
    dtype=DTYPES,
)
def test_batched_product(kernel_variant, alpha, batch, sizes, layouts, dtype):
    m, k, n = sizes
    a = laid_out(layouts[0], (batch, m, k), dtype, 0)
    b = laid_out(layouts[1], (batch, k, n), dtype, 1)
    check(products.batched_product(a, b, alpha), a, b, alpha=alpha)


@pytest.mark.parametrize(("depth", "width"), [(0, 5), (3, 1), (129, 70), (300, 333)])
@pytest.mark.parametrize("adds", [False, True])
def test_products_that_share_a_factor(kernel_variant, depth, width, adds):
    rng = np.random.default_rng(depth)
    b = rng.random((depth, width + 3), "float32")[:, 2:-1]
    lefts = [rng.random((depth, rows), "float32").T for rows in (1, 7, 0, 50)]
    outs = [np.ones((len(a), width), "float32") for a in lefts]
    products.shared_products(lefts, b, outs, adds)
    for a, out in zip(lefts, outs, strict=True):
        np.testing.assert_allclose(out, a @ b + adds, rtol=1e-5)


@pytest.mark.parametrize("count", [-3, 0, 1, 70, 999])
def test_a_limit_on_the_rows_or_on_the_depth(kernel_variant, count):
    a, b = laid_out("rows", (130, 300), "float32", 0), laid_out("rows", (300, 33), "float32", 1)
    limit, kept, out = np.array([count]), max(count, 0), np.full((130, 33), 7, "float32")
    products.product(a, b, out=out, limit=products.Limit(limit))
    check(out[:kept], a[:kept], b)
    assert (out[kept:] == 7).all()
    check(products.product(a, b, limit=products.Limit(limit, of_depth=True)), a[:, :kept], b[:kept])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_large_sums_and_concatenations(kernel_variant, axis):
    x = np.random.default_rng(0).random((37, 31, 33), "float32")
    parts = [x, x.take([], axis), x.take([3], axis), x[::-1, :, ::-1]]
    np.testing.assert_array_equal(arrays.concatenate(parts, axis), np.concatenate(parts, axis))
    np.testing.assert_array_equal(pointwise.add(x, x * 2), x + x * 2)


def test_a_deep_product_adds_to_its_output(kernel_variant):
    rng = np.random.default_rng(0)
    a, b, out = (
        rng.integers(-3, 4, s).astype("float32") for s in [(70_001, 3), (70_001, 5), (3, 5)]
    )
    expected = out + a.T.astype("float64") @ b
    np.testing.assert_array_equal(products.product(a.T, b, out, out), expected)


def test_a_long_product_in_blocks_of_rows():
    """Each column of `b` picks one of `a`, so the expected result costs nothing."""
    rng = np.random.default_rng(0)
    a, addend = rng.integers(-9, 9, (2, 1601, 2400)).astype("float64")
    picks = rng.permutation(2400)
    b = held(np.eye(2400)[:, picks])
    np.testing.assert_array_equal(products.product(a, b, addend), a[:, picks] + addend)
