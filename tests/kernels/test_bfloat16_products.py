"""The bfloat16 products against a plain NumPy twin, on each kernel that runs here."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import bfloat16_kernel, in_bfloat16

from fluidc._kernels import bfloat16, weights
from fluidc.runtime import products
from fluidc.runtime.tracing import current

SIZES = st.sampled_from([1, 2, 3, 7, 16, 17, 31, 32, 33, 64, 67, 130])


@pytest.fixture(params=bfloat16.choice.usable)
def kernel(request, monkeypatch):
    """It takes every product, even one that it gains nothing on."""
    for threshold in ("_NARROWEST_ROUNDED", "_FEWEST_ROWS_ROUNDED", "_LEAST_WORK_ROUNDED"):
        monkeypatch.setattr(products, threshold, 0)
    with bfloat16_kernel(request.param), current.in_precision("bfloat16"):
        yield


def assert_is_twins(found, a, b, addend=0):
    a, b = (in_bfloat16(x).astype(np.float64) for x in (a, b))
    assert (np.abs(found - (a @ b + addend)) <= 1e-6 * (np.abs(a) @ np.abs(b) + 3)).all()


def check_product(m, k, n, orders, is_weight):
    rng = np.random.default_rng([m, k, n])
    a = rng.normal(size=(m, k)).astype(np.float32, orders[0])
    b = rng.normal(size=(k, n)).astype(np.float32, orders[1])
    if is_weight:
        b = weights.hold(b) if orders[1] == "C" else weights.hold(b.T).T
    addend = rng.normal(size=(rng.choice([1, m]), n)).astype(np.float32)
    assert_is_twins(products.product(a, b, addend), a, b, addend)


@settings(max_examples=15)
@given(SIZES, SIZES, SIZES, st.text("CF", min_size=2, max_size=2), st.booleans())
def test_against_the_twin(kernel, thread_count, m, k, n, orders, is_weight):
    check_product(m, k, n, orders, is_weight)


@pytest.mark.parametrize(
    "sizes", [(200, 530, 20), (9, 40, 1600), (2, 9000, 5), (3, 70000, 2), (4, 0, 3)]
)
def test_products_of_several_blocks_or_none(kernel, sizes):
    check_product(*sizes, "CF", is_weight=True)
    check_product(*sizes, "FC", is_weight=False)


def test_batched_shared_and_limited_products(kernel, thread_count):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 3, 21, 21)).astype(np.float32)
    assert_is_twins(products.batched_product(a, b.swapaxes(1, 2)), a, b.swapaxes(1, 2))
    outs, limit = np.ones_like(a), products.Limit(np.array([13]), of_depth=True)
    products.shared_products([x.T for x in a], b[0], list(outs), adds=True, limit=limit)
    assert_is_twins(outs, a[:, :13].swapaxes(1, 2), b[0, :13], 1)


def test_each_factor_goes_to_the_nearest_even(kernel):
    low_nan = np.uint32([0x7F800001, 0xFFFFFFFF]).view(np.float32)
    pairs = {
        257: 256,
        259: 260,
        257.001: 258,
        -257: -256,
        3.4e38: np.inf,
        -np.inf: -np.inf,
        1e-40: 0,
    }
    x = np.concatenate([np.float32(list(pairs)), low_nan])[:, None]
    expected, one = [*pairs.values(), np.nan, np.nan], np.ones((1, 1), np.float32)
    assert_array_equal(products.product(x, one)[:, 0], expected)
    assert_array_equal(products.product(one, x.T)[0], expected)


@pytest.mark.parametrize("edge", [np.nan, np.inf])
def test_an_edge_stays_in_its_row_and_its_column(kernel, edge):
    a, b = np.ones((19, 35), np.float32), np.ones((35, 37), np.float32)
    a[18, 34] = b[34, 36] = edge
    expected = np.full((19, 37), 35.0)
    expected[18] = expected[:, 36] = edge
    assert_array_equal(products.product(a, b), expected)


def test_float64_is_never_rounded(kernel):
    assert products.product(np.full((1, 1), 257.0), np.ones((1, 1))).item() == 257


def test_every_kernel_passes_its_trial_and_no_slow_one_is_the_default():
    assert all(map(bfloat16.choice.passes_trial, bfloat16.choice.usable[:-1]))
    assert bfloat16.choice.selected() in ("amx", "avx512_bf16", "neon_bf16", "none")
    with pytest.raises(ValueError, match="FLUIDC_BFLOAT16 is 'abacus'"):
        bfloat16.choice.select("abacus")
