"""The 8-bit products against a plain NumPy twin, on each kernel that runs here."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fluidc._kernels import formats, int8, weights
from fluidc.runtime import products
from fluidc.runtime.codes import Coded
from fluidc.runtime.products import FROM_CODES, product
from fluidc.runtime.tracing import current

SIZES = st.sampled_from([1, 2, 3, 7, 8, 9, 16, 17, 63, 64, 65, 130])


@pytest.fixture(params=int8.choice.usable)
def kernel(request, thread_count):
    int8.select(request.param)
    with current.in_precision("int8"):
        yield request.param
    int8.select(None)


def in_8_bits(b):
    return weights.hold(np.array(b, np.float32))


def on_a_grid(rng, k, n):
    return rng.integers(-64, 65, (k, n)) * rng.uniform(0.01, 3, n).astype(np.float32)


def steps_by_rows(a):
    fours = np.pad(a, [(0, 0), (0, -a.shape[1] % 8)]).reshape(len(a), -1, 2, 2, 2)
    sums = np.maximum(fours.clip(0).sum((2, 4)), (-fours).clip(0).sum((2, 4))).max((1, 2))
    size, for_fours = np.abs(a).max(1), sums * 127 / 253
    return np.where(for_fours <= 1.25 * size, np.maximum(for_fours, size), size)[:, None] / 127


def steps_by_eights(a):
    """As in c/int8_eights.h, with each multiple rounded a little down and a little up."""
    (m, k), padded = a.shape, np.pad(a, [(0, 0), (0, -a.shape[1] % 16)])
    eights = (padded.reshape(m, -1, 2, 8) * [[1], [-1]]).reshape(m, -1, 4, 2, 2)
    over = {"axis": (2, 4), "keepdims": True}
    sums = np.maximum(eights.clip(0).sum(**over), (-eights).clip(0).sum(**over))
    bounds = np.maximum(np.abs(eights).max(**over), sums * 127 / 251)
    bounds = np.broadcast_to(bounds, eights.shape).reshape(m, -1)[:, :k]
    most = min(2**13, 2 ** int(np.log2(2**19 / padded.shape[1])))
    unit = bounds.max(1, keepdims=True) / most
    return [np.ceil(bounds / unit * by).clip(1, most) * unit / 127 for by in (1 - 1e-6, 1 + 1e-6)]


def rounded_rows(a, kernel):
    """What `a` stands for once it has codes, and by how much float32's rounding may change that."""
    step, other_step = steps_by_eights(a) if kernel == "avx2_eights" else [steps_by_rows(a)] * 2
    is_doubtful = (np.abs(a / step % 1 - 0.5) < 1e-4) | (step != other_step)
    return np.rint(a / step) * step, is_doubtful * other_step + 1e-6 * np.abs(a)


@settings(max_examples=15)
@given(
    st.sampled_from([1, 2, 3, 4, 7, 16, 17, 50]),
    SIZES,
    SIZES,
    st.text("CF", min_size=2, max_size=2),
)
def test_against_the_twin(kernel, m, k, n, orders):
    rng = np.random.default_rng([m, k, n])
    draw = rng.choice([rng.standard_normal, rng.random, lambda size: rng.uniform(-1, 1, size)])
    a = draw((m, k)).astype(np.float32, orders[0])
    codes = rng.integers(-64, 65, (k, n)).astype(np.int8, orders[1])
    scales = rng.uniform(0.01, 3, n).astype(np.float32)
    balance = np.ldexp(np.float32(1), rng.integers(-2, 3, k)) if rng.random() < 0.5 else None
    addend = rng.normal(size=(rng.choice([1, m]), n)).astype(np.float32)
    found = product(a, Coded(codes, balance, scales), addend)
    a, b = a if balance is None else a * balance, codes * scales
    rounded, doubt = rounded_rows(a.astype(np.float64), kernel)
    slack = doubt @ np.abs(b) + 1e-6
    assert (np.abs(found - (rounded @ b + addend)) <= slack).all()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "row",
    [
        [1],
        [1] * 8 + [-1] * 8,
        [1, -1],
        [1, 0.5, 0, 0, -0.49],
        [1, 1, 0, 0, 0, 0, 0, 0],
        [1, 0.5, 0, 0, 0.5, 0.49, 0, 0],
    ],
)
@pytest.mark.parametrize("depth", [64, 1008, int8.DEEPEST])
def test_the_largest_codes_do_not_saturate(kernel, row, sign, depth):
    a = sign * np.tile(np.resize(np.float32(row), depth), (5, 1))
    b = np.where(a[0] < 0, -1, 1)[:, None] * np.tile([1, -1], 9)
    assert_allclose(product(a, in_8_bits(b)), a @ b, rtol=0.015)


@pytest.mark.parametrize("draw", ["normal", "uniform", "exponential", "laplace", "lognormal"])
def test_rows_of_one_sign_or_with_long_tails_keep_their_precision(kernel, draw):
    rng = np.random.default_rng(0)
    a, b = getattr(rng, draw)(size=(20, 500)).astype(np.float32), on_a_grid(rng, 500, 40)
    assert np.linalg.norm(product(a, in_8_bits(b)) - a @ b) < 0.02 * np.linalg.norm(a @ b)


@pytest.mark.parametrize("size", [0, 1e-30, 1e-10, 1e30, np.inf, -np.inf, np.nan])
def test_extreme_rows_come_out_and_leave_the_others_alone(kernel, size):
    rng = np.random.default_rng(0)
    a, b = rng.uniform(0.5, 1, (6, 21)).astype(np.float32), on_a_grid(rng, 21, 40)
    held = in_8_bits(b)
    alone = [product(row[None], held)[0] for row in a]
    a[2, slice(None) if np.isfinite(size) else 20] *= size
    found = product(a, held)
    with np.errstate(invalid="ignore"):
        expected = (a[2, :, None].astype(np.float64) * b).sum(0)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    assert_allclose(found[2], expected, atol=0.02 * scale)
    assert_array_equal(np.delete(found, 2, 0), np.delete(alone, 2, 0))


@pytest.mark.parametrize(("of_a", "of_b"), [(1e-19, 1e-13), (1e19, 1e15), (1e-19, 1e25)])
def test_scales_near_the_limits_of_float32(kernel, of_a, of_b):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(3, 40)) * of_a, on_a_grid(rng, 40, 20) * of_b
    found = product(a.astype(np.float32), in_8_bits(b))
    assert np.linalg.norm(found - a @ b) < 0.02 * np.linalg.norm(a @ b)


@pytest.mark.parametrize("k", [70, 1500, 4032, 4033])
def test_a_row_has_the_same_bits_alone_and_in_a_batch(kernel, k):
    rng = np.random.default_rng(k)
    a, held = rng.normal(size=(50, k)).astype(np.float32), in_8_bits(on_a_grid(rng, k, 83))
    bias = rng.normal(size=83).astype(np.float32)
    alone = [product(row[None], held, bias)[0] for row in a]
    assert_array_equal(product(a, held, bias), alone)


@pytest.mark.parametrize("factor", [1e-6, 1e-2, 30, 1e6])
def test_a_weight_in_floats_is_balanced_against_inputs_on_another_scale(kernel, factor):
    a, b = np.random.default_rng(0).normal(size=(2, 70, 70)).astype(np.float32)
    exact = a @ b
    a[:, 3:9] *= factor
    b[3:9] /= factor
    assert np.linalg.norm(product(a, in_8_bits(b)) - exact) < 0.025 * np.linalg.norm(exact)


def test_weights_that_have_no_codes_stay_float(kernel):
    a = np.random.default_rng(0).normal(size=(2, int8.DEEPEST + 1)).astype(np.float32)
    b = np.ones((a.shape[1], 3))
    assert_allclose(product(a, in_8_bits(b)), a @ b, rtol=1e-4)
    assert np.isnan(product(a[:, :1], in_8_bits([[1, np.nan]]))).tolist() == [[0, 1]] * 2


def test_the_deepest_product_fits_on_a_small_stack():
    script = f"""if True:
        import threading, numpy as np
        from fluidc._kernels import int8
        a, b = np.ones((9, {int8.DEEPEST}), "f"), np.ones(({int8.DEEPEST}, 3), "f")
        threading.stack_size(128 << 10)
        for name in int8.choice.usable:
            thread = threading.Thread(target=int8.choice.multiply_by, args=(name, a, b))
            thread.start(), thread.join()
    """
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@settings(max_examples=10)
@given(
    st.sampled_from([1, 2, 3, 7, 50]), st.sampled_from([1, 7, 96, 97, 300]), SIZES, st.booleans()
)
def test_a_weight_that_is_decoded_in_slices(kernel_variant, thread_count, m, k, n, has_addend):
    rng = np.random.default_rng([m, k, n])
    a, addend = rng.normal(size=(m, k)).astype(np.float32), rng.normal(size=n).astype(np.float32)
    b = in_8_bits(rng.integers(-127, 128, (k, n)) * rng.uniform(0.001, 0.01, n))
    with current.in_precision(FROM_CODES), mock.patch.object(products, "_SMALLEST_DECODED", 0):
        assert products.factor_of(b).precision == formats.DECODED
        found = product(a, b, addend if has_addend else None)
    assert_allclose(found, a.astype(np.float64) @ b + has_addend * addend, atol=1e-4)


def test_rounding_by_rows_is_the_same_whichever_kernel_is_chosen(kernel):
    rng = np.random.default_rng(0)
    a, held = rng.normal(size=(9, 70)).astype(np.float32), in_8_bits(on_a_grid(rng, 70, 40))
    with current.in_precision(products.BY_ROWS):
        found = product(a, held)
    int8.select("plain")
    assert_allclose(found, product(a, held), rtol=1e-6)


def test_the_default_is_the_best_that_agrees_with_the_plain_kernel():
    assert int8.choice.selected() == int8.choice.usable[0]
    with pytest.raises(ValueError, match="FLUIDC_INT8 is 'abacus'"):
        int8.select("abacus")
