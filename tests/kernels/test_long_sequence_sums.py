"""Sums over a long sequence, a frequent id or a large window keep their small terms in float32."""

import numpy as np
import pytest

import fluidc as fluid
from fluidc.graph_compiler.ops import (
    convolution,
    pooling,
    sequence_filters,
    sequence_ids,
    sequence_layout,
)
from fluidc.runtime import alignment, crf, lines, segments, tables

SIDE = 500
TERMS = SIDE * SIDE
COUNT = np.float32(TERMS)  # NumPy 1 widens a float32 array that meets so large an int.
WHOLE = np.array([0, TERMS])
SAME_ID = np.zeros(TERMS, np.int64)


def pooled_image(x):
    image = x.reshape(1, SIDE, SIDE, 2)
    return pooling.pool2d(
        image, False, pooling_type="avg", ksize=(1, 1), global_pooling=True, data_format="NHWC"
    )[0]


def conv2d_filter_gradient(x):
    filter = np.ones((1, 2, 1, 1), x.dtype)
    image = x.reshape(1, SIDE, SIDE, 2)
    out, saved = convolution.conv2d(image, filter, data_format="NHWC")
    return convolution.conv2d_grad(
        image, filter, saved, np.ones_like(out), (False, True), groups=1, data_format="NHWC"
    )[1]


def sequence_conv_filter_gradient(x):
    filter, d_out = np.ones((2, 1), x.dtype), np.ones((TERMS, 1), x.dtype)
    return sequence_filters.sequence_conv_grad(
        x, (WHOLE,), filter, d_out, (False, True), contextlength=1, contextstart=0
    )[1]


def scattered(x):
    ids, start = np.tile([0, 1], TERMS)[:, None], np.zeros((1, 2), x.dtype)
    return sequence_ids.sequence_scatter(start, ids, (2 * WHOLE,), x.reshape(-1, 1))


# Each gives the sums of the columns of a [TERMS, 2] matrix.
SUMS = {
    "sequence_pool": lambda x: sequence_filters.sequence_pool(x, (WHOLE,))[0] * COUNT,
    "sequence_expand": lambda x: sequence_layout.sequence_expand_grad(
        (1, 2), (), (WHOLE,), x, ref_level=0
    ),
    "sequence_scatter": scattered,
    "sequence_conv": sequence_conv_filter_gradient,
    "row_conv": lambda x: segments.filter_weights_grad(x, WHOLE, np.ones_like(x), 2)[0],
    "dense_embedding": lambda x: tables.sum_rows(SAME_ID, x, 1),
    "sparse_embedding": lambda x: tables.merge_rows(SAME_ID, x, 1)[1],
    "norm": lambda x: np.float32([lines.norm([np.sqrt(column)]).item() ** 2 for column in x.T]),
    "pool2d": lambda x: pooled_image(x) * COUNT,
    "conv2d": conv2d_filter_gradient,
}


@pytest.mark.parametrize("name", SUMS)
def test_equal_terms_and_small_ones_after_a_large_one(thread_count, name):
    x = np.tile(np.float32([0.1, 4e-8]), (TERMS, 1))
    x[0, 1] = 1
    found = SUMS[name](x)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found.ravel(), x.sum(0, np.float64), rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("width", [1, 3, 515])
def test_every_term_counts_once_around_the_end_of_a_run(thread_count, width, dtype):
    rng, lengths = np.random.default_rng(0), [255, 256, 0, 257, 512, 1, 700]
    offsets, ids = np.cumsum([0, *lengths]), np.repeat(np.arange(len(lengths)), lengths)
    x = rng.integers(-9, 9, (len(ids), width)).astype(dtype)
    expected = np.stack([part.sum(0) for part in np.split(x, offsets[1:-1])])
    np.testing.assert_array_equal(segments.pool(x, offsets), expected)
    d_filter = segments.filter_weights_grad(x, offsets, np.ones_like(x), 1)
    np.testing.assert_array_equal(d_filter[0], expected.sum(0))
    order = rng.permutation(len(ids))
    rows, merged = tables.merge_rows(ids[order], x[order], len(lengths))
    np.testing.assert_array_equal(merged, expected[rows])
    expected[4] = 0
    np.testing.assert_array_equal(
        tables.add_up_rows(np.where(ids == 4, -1, ids)[order], x[order], len(lengths)), expected
    )


def test_long_sums_have_the_same_bits_on_any_number_of_threads(thread_count):
    rng = np.random.default_rng(0)
    x, ids = rng.normal(size=(3000, 520)).astype("float32"), rng.integers(5, size=3000)

    def sums():
        pooled = segments.pool(x, np.array([0, 900, 2000, 3000]))
        return np.vstack([pooled, tables.sum_rows(ids, x, 5), tables.merge_rows(ids, x, 5)[1]])

    shared = sums()
    fluid.set_num_threads(1)
    np.testing.assert_array_equal(shared, sums())


def test_softmax_of_a_long_sequence():
    x, rest = np.zeros(TERMS, "float32"), (TERMS - 1) * np.exp(-17)
    x[0] = 17
    out = segments.softmax(x, WHOLE)
    assert out[0] == pytest.approx(1 / (1 + rest), rel=1e-6)
    d_x = segments.softmax_grad(out, WHOLE, np.ones_like(x))
    np.testing.assert_allclose(d_x, 0, atol=1e-6)


def test_crf_of_a_long_sequence():
    emission, weights = np.zeros((TERMS, 2), "float32"), np.zeros((4, 2), "float32")
    costs, trellis = crf.costs(emission, weights, SAME_ID, WHOLE)
    assert costs[0] == pytest.approx(TERMS * np.log(2), rel=1e-6)
    d_moves = crf.gradients(trellis, np.ones(1, "float32"))[1][2:]
    np.testing.assert_allclose(d_moves / (TERMS - 1), [[-0.75, 0.25], [0.25, 0.25]], rtol=1e-6)


def test_ctc_of_a_long_sequence():
    log_probs = np.full((TERMS, 2), np.log(0.5), "float32")
    losses, _ = alignment.ctc(
        log_probs, WHOLE, np.array([1]), np.array([0, 1]), (TERMS, 1), 0, False
    )
    alignments = TERMS * (TERMS + 1) / 2
    assert losses[0] == pytest.approx(TERMS * np.log(2) - np.log(alignments), rel=1e-6)
