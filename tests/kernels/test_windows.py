"""Patches, pools and their gradients, against NumPy twins."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fluidc._kernels import windows
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.nn.sliding import Slide
from fluidc.runtime import pools, products

SEEDS = st.integers(0, 2**32)


def random_slide(rng):
    if rng.random() < 0.2:
        return Slide(1, 1, 1, 1, 0, 1)
    return Slide(*map(int, rng.integers([1, 1, 1, 1, 0, 1], [10, 5, 4, 3, 4, 7])))


def scrambled(rng, x):
    """The same values, with the axes in any order in memory and perhaps one reversed."""
    order = rng.permutation(4) if rng.random() < 0.5 else np.arange(4)
    axes = tuple(np.flatnonzero(rng.random(4) < 0.1))
    stored = np.flip(x, axes).transpose(order).copy()
    return np.flip(stored.transpose(np.argsort(order)), axes)


def random_image(seed):
    """Small integers, so that maxima tie and sums are exact."""
    rng = np.random.default_rng(seed)
    down, across = random_slide(rng), random_slide(rng)
    shape = rng.choice([0, 1, 2, 3, 3]), down.size, across.size, rng.choice([1, 2, 6, 9, 130])
    x = rng.integers(-4, 5, shape).astype(rng.choice(["f", "d"]))
    return rng, scrambled(rng, x), (down, across)


def random_gradient(rng, out):
    return scrambled(rng, rng.integers(-4, 5, out.shape).astype(out.dtype))


def tapped(slides):
    """An index of `[N, rows, columns, height, width, C]`. Padding is the pixel past the end."""
    pixels = []
    for size, window, stride, dilation, before, positions in slides:
        at = np.arange(positions)[:, None] * stride - before + np.arange(window) * dilation
        pixels.append(np.where((at >= 0) & (at < size), at, size))
    return slice(None), pixels[0][:, None, :, None], pixels[1][None, :, None, :]


def unfolded(x, slides, fill=0):
    return np.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)], constant_values=fill)[tapped(slides)]


def folded(d, slides):
    total = np.zeros((len(d), slides[0].size + 1, slides[1].size + 1, d.shape[-1]))
    np.add.at(total, tapped(slides), d)
    return total[:, :-1, :-1]


@given(SEEDS)
def test_patches(thread_count, seed):
    rng, x, slides = random_image(seed)
    groups = rng.choice([n for n in (1, 2, 3, x.shape[3]) if x.shape[3] % n == 0])
    taps = unfolded(x, slides)
    expected = np.moveaxis(taps.reshape(*taps.shape[:5], groups, x.shape[3] // groups), 5, 3)
    found = windows.patches(x, *slides, groups)
    assert_array_equal(found.reshape(expected.shape), expected, strict=True)
    d = random_gradient(rng, found)
    d_taps = np.moveaxis(d.reshape(expected.shape), 3, 5).reshape(taps.shape)
    assert_array_equal(windows.patches_grad(d, *slides, groups), folded(d_taps, slides))


@given(SEEDS)
def test_the_first_maximum_or_nan_takes_the_gradient(thread_count, seed):
    rng, x, slides = random_image(seed)
    x[x == 0], x[x == -4] = rng.choice([np.nan, np.inf, 0]), -np.inf
    taps = unfolded(x, slides, np.finfo(x.dtype).min)
    lines = taps.reshape(*taps.shape[:3], taps.shape[3] * taps.shape[4], x.shape[3])
    out, winners = pools.max_pool(x, *slides)
    assert_array_equal(out, lines.max(3), strict=True)
    assert_array_equal(winners, lines.argmax(3))
    d, d_lines = random_gradient(rng, out), np.zeros(lines.shape)
    np.put_along_axis(d_lines, winners[:, :, :, None], d[:, :, :, None], 3)
    expected = folded(d_lines.reshape(taps.shape), slides)
    assert_array_equal(pools.pool_grad(d, winners, *slides), expected)


@given(SEEDS, st.booleans())
def test_averages(thread_count, seed, exclusive):
    rng, x, slides = random_image(seed)
    taps, tolerance = unfolded(x, slides), 100 * np.finfo(x.dtype).eps
    counts = np.maximum(unfolded(np.ones(x.shape), slides, not exclusive).sum((3, 4)), 1)
    out = pools.average_pool(x, *slides, exclusive)
    assert_allclose(out, taps.sum((3, 4)) / counts, atol=tolerance, rtol=0)
    d = random_gradient(rng, out)
    expected = folded(np.broadcast_to((d / counts)[:, :, :, None, None], taps.shape), slides)
    found = pools.pool_grad(d, None, *slides, exclusive)
    assert_allclose(found, expected, atol=tolerance, rtol=0)


def test_many_windows_on_one_pixel_keep_their_small_terms(thread_count):
    count = 2000
    d = np.full((1, 1, count, count), 4e-8, np.float32)
    d[0, 0, 0] = 1
    slides = Slide(1, 1, 1, 1, 0, 1), Slide(1, count, 1, 1, count - 1, count)
    found = windows.patches_grad(d, *slides)
    assert found.dtype == np.float32
    assert_allclose(found.item(), 1 + 4e-8 * (count - 1), rtol=1e-6)


IMAGE, PAIRS = np.ones((1, 4, 4, 3)), Slide(4, 2, 2, 1, 0, 2)
REFUSALS = {
    "expected the shape": lambda: windows.patches(IMAGE[:, 1:], PAIRS, PAIRS),
    "but got .1, 4, 4, 3.": lambda: windows.patches_grad(IMAGE, PAIRS, PAIRS),
    "equal groups": lambda: windows.patches(IMAGE, PAIRS, PAIRS, 2),
    "must be positive": lambda: pools.max_pool(IMAGE, PAIRS._replace(stride=0), PAIRS),
    "must be in": lambda: pools.max_pool(IMAGE, PAIRS._replace(before=2**62), PAIRS),
    "may have up to": lambda: pools.max_pool(IMAGE, *[PAIRS._replace(window=2**16)] * 2),
    "4 axes": lambda: windows.patches(IMAGE[0], PAIRS, PAIRS),
    "float32 or float64": lambda: windows.patches(IMAGE.astype(int), PAIRS, PAIRS),
    "int32": lambda: pools.pool_grad(IMAGE[:, :2, :2], IMAGE, PAIRS, PAIRS),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_sizes_are_checked(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()


@pytest.mark.parametrize("batch", [1, 9], ids=["the filter's order", "channels last"])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_in_either_order_of_its_patches(thread_count, batch, groups):
    rng = np.random.default_rng(0)
    x, filter = rng.normal(size=(batch, 3, 3, 4)), rng.normal(size=(6, 4 // groups, 3, 2))
    out, _ = OPERATORS["conv2d"](x, filter, groups=groups, data_format="NHWC")
    taps = unfolded(x, (Slide(3, 3, 1, 1, 0, 1), Slide(3, 2, 1, 1, 0, 2)))
    pairs = zip(np.split(taps, groups, 5), np.split(filter, groups), strict=True)
    assert_allclose(out, np.concatenate([np.einsum("nyxijc,fcij->nyxf", *p) for p in pairs], 3))


def test_a_pool_of_float16_stays_float16():
    x = np.float16([[[[1, 2]]]])
    out, _ = OPERATORS["pool2d"](x, pooling_type="max", ksize=(1, 1), paddings=(0, 0, 0, 1))
    assert_array_equal(out, np.float16([[[[1, 2, np.finfo(np.float16).min]]]]), strict=True)


@pytest.mark.parametrize("edge", [0.5, np.inf, np.nan])
def test_a_gradient_of_mostly_zeros_gives_the_same(thread_count, monkeypatch, edge):
    rng, conv = np.random.default_rng(0), OPERATORS["conv2d"]
    x, filter = rng.normal(size=(3, 2, 40, 5)), rng.normal(size=(7, 2, 3, 5))
    x[1, 1, 9, 2] = edge
    out, saved = conv(x, filter)
    d_out = rng.normal(size=out.shape) * (rng.random(out.shape) < 0.03)
    assert products.is_mostly_zeros(d_out.transpose(0, 2, 3, 1).reshape(-1, 7))
    arguments, options = (filter, saved, d_out, (True, True)), {"groups": 1, "data_format": "NCHW"}
    sparse = conv.backward(*arguments, **options)
    monkeypatch.setattr(products, "is_mostly_zeros", lambda _: False)
    for got, expected in zip(sparse, conv.backward(*arguments, **options), strict=True):
        assert_allclose(got, expected, atol=1e-12)
