"""Convolutions, pools and their gradients, against NumPy twins."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.nn.sliding import Slide
from fluidc.runtime import convolutions, pools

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
    taps = unfolded(x, slides)
    found = convolutions.patches(x, *slides)
    assert_array_equal(found.reshape(taps.shape), taps, strict=True)
    d = random_gradient(rng, found)
    assert_array_equal(
        convolutions.image_gradient(d, None, *slides), folded(d.reshape(taps.shape), slides)
    )


def check_convolution(x, filters, slides, groups, d_out_of):
    taps = unfolded(x, slides)
    taps = taps.reshape(*taps.shape[:5], groups, filters.shape[1])
    by_group = filters.reshape(groups, len(filters) // groups, *filters.shape[1:])
    bias = np.arange(len(filters), dtype=x.dtype)
    out = convolutions.convolve(x, filters, *slides, groups, bias, "relu")
    expected = np.einsum("nyxijgc,gfcij->nyxgf", taps, by_group).reshape(out.shape)
    assert_array_equal(out, np.maximum(expected + bias, 0), strict=True)
    d_out = d_out_of(out)
    d = d_out.reshape(*out.shape[:3], *by_group.shape[:2])
    d_taps = np.einsum("nyxgf,gfcij->nyxijgc", d, by_group).reshape(*taps.shape[:5], x.shape[3])
    assert_array_equal(
        convolutions.image_gradient(d_out, filters, *slides, groups), folded(d_taps, slides)
    )
    expected = np.einsum("nyxijgc,nyxgf->gfcij", taps, d).reshape(filters.shape)
    assert_array_equal(convolutions.filter_gradient(x, d_out, *slides, groups), expected)


@settings(max_examples=40)
@given(SEEDS)
def test_a_convolution_and_its_gradients(kernel_variant, seed):
    rng, x, slides = random_image(seed)
    groups = int(rng.choice([n for n in (1, 1, 2, 3, x.shape[3]) if x.shape[3] % n == 0]))
    shape = groups * rng.choice([1, 1, 3]), x.shape[3] // groups, slides[0].window, slides[1].window
    filters = scrambled(rng, rng.integers(-4, 5, shape).astype(x.dtype))
    check_convolution(x, filters, slides, groups, lambda out: random_gradient(rng, out))


@pytest.mark.parametrize("channels", [2, 37, 700])
@pytest.mark.parametrize("before", [0, 2, 9])
def test_each_channel_by_itself(kernel_variant, thread_count, channels, before):
    rng = np.random.default_rng(channels)
    slides = Slide(5, 2, 1, 2, before, 3 + before), Slide(21, 3, 2, 1, before, 10 + before)
    x, filters = (
        rng.integers(-4, 5, s).astype("f") for s in [(2, 5, 21, channels), (channels, 1, 2, 3)]
    )
    expected = (unfolded(x, slides, 0) * filters[:, 0].transpose(1, 2, 0)).sum((3, 4))
    assert_array_equal(convolutions.convolve(x, filters, *slides, channels), expected)
    expected = unfolded(x, slides, np.finfo("f").min).max((3, 4))
    assert_array_equal(pools.maxima(x, *slides), expected)


@pytest.mark.parametrize(("batch", "height", "width"), [(1, 1, 900), (2, 70, 9), (13, 9, 5)])
@pytest.mark.parametrize("share", [1, 0.03])
@pytest.mark.parametrize("edge", [2, np.nan])
def test_many_blocks_and_gradients_of_mostly_zeros(thread_count, batch, height, width, share, edge):
    rng, taps = np.random.default_rng(0), min(height, 3)
    slides = Slide(height, taps, 1, 1, taps // 2, height), Slide(width, 3, 2, 1, 1, width // 2)
    x, filters = (
        rng.integers(-2, 3, s).astype("f") for s in [(batch, height, width, 70), (5, 70, taps, 3)]
    )
    x[0, 0, 2, 1] = filters[1, 2, 0, 1] = edge

    def sparse(out):
        return (rng.integers(1, 4, out.shape) * (rng.random(out.shape) < share)).astype("f")

    check_convolution(x, filters, slides, 1, sparse)


@given(SEEDS)
def test_the_first_maximum_or_nan_takes_the_gradient(thread_count, seed):
    rng, x, slides = random_image(seed)
    x[x == 0], x[x == -4] = rng.choice([np.nan, np.inf, 0]), -np.inf
    taps = unfolded(x, slides, np.finfo(x.dtype).min)
    lines = taps.reshape(*taps.shape[:3], taps.shape[3] * taps.shape[4], x.shape[3])
    out, winners = pools.max_pool(x, *slides)
    assert_array_equal(out, lines.max(3), strict=True)
    assert_array_equal(pools.maxima(x, *slides), out, strict=True)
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
    found = convolutions.image_gradient(d, None, *slides)
    assert found.dtype == np.float32
    assert_allclose(found.item(), 1 + 4e-8 * (count - 1), rtol=1e-6)


IMAGE, PAIRS = np.ones((1, 4, 4, 3)), Slide(4, 2, 2, 1, 0, 2)
REFUSALS = {
    "expected the shape": lambda: convolutions.patches(IMAGE[:, 1:], PAIRS, PAIRS),
    "but got .1, 4, 4, 3.": lambda: convolutions.image_gradient(IMAGE, None, PAIRS, PAIRS),
    "must be positive": lambda: pools.max_pool(IMAGE, PAIRS._replace(stride=0), PAIRS),
    "must be in": lambda: pools.max_pool(IMAGE, PAIRS._replace(before=2**62), PAIRS),
    "may have up to": lambda: pools.max_pool(IMAGE, *[PAIRS._replace(window=2**16)] * 2),
    "4 axes": lambda: convolutions.patches(IMAGE[0], PAIRS, PAIRS),
    "float32 or float64": lambda: convolutions.patches(IMAGE.astype(int), PAIRS, PAIRS),
    "int32": lambda: pools.pool_grad(IMAGE[:, :2, :2], IMAGE, PAIRS, PAIRS),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_sizes_are_checked(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()


def test_a_pool_of_float16_stays_float16():
    x = np.float16([[[[1, 2]]]])
    out, _ = OPERATORS["pool2d"](x, False, pooling_type="max", ksize=(1, 1), paddings=(0, 0, 0, 1))
    assert_array_equal(out, np.float16([[[[1, 2, np.finfo(np.float16).min]]]]), strict=True)
