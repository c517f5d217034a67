"""The CRF, CTC, edit distance and beam kernels, against enumeration or plain NumPy."""

import functools
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, logsumexp

from fluidc.graph_compiler.ops.values import offsets_of
from fluidc.runtime import alignment, beams, crf

pytestmark = pytest.mark.usefixtures("thread_count")

generators = st.integers(0, 999).map(np.random.default_rng)
dtypes = st.sampled_from(["float32", "float64"])


def batches(longest):
    return st.lists(st.integers(0, longest), max_size=5).map(offsets_of)


def spans(offsets):
    return [slice(*pair) for pair in itertools.pairwise(offsets)]


def viterbi(emission, weights):
    scores, origins = weights[0] + emission[0], []
    for x in emission[1:]:
        moves = scores[:, None] + weights[2:]
        origins.append(moves.argmax(0))
        scores = moves.max(0) + x
    path = [(scores + weights[1]).argmax()]
    for origin in reversed(origins):
        path.append(origin[path[-1]])
    return path[::-1]


@given(batches(12), st.sampled_from([1, 3, 4, 9, 49]), st.booleans(), dtypes, generators)
def test_viterbi(offsets, tags, has_ties, dtype, rng):
    emission = rng.normal(size=(offsets[-1], tags)).round(0 if has_ties else 9).astype(dtype)
    weights = rng.normal(size=(tags + 2, tags)).round(0 if has_ties else 9).astype(dtype)
    paths = [viterbi(emission[s], weights) for s in spans(offsets) if s.start < s.stop]
    assert crf.viterbi(emission, weights, offsets).tolist() == [*itertools.chain(*paths)]


def crf_by_enumeration(emission, weights, labels):
    """The cost of one sequence, and its gradients."""
    steps, tags = emission.shape

    def used_weights(path):
        return [0, *(np.array(path[:-1], int) + 2), 1], [*path, path[-1]]

    def score(path):
        return emission[range(steps), path].sum() + weights[used_weights(path)].sum()

    paths = [list(path) for path in itertools.product(range(tags), repeat=steps)]
    total = logsumexp([score(path) for path in paths])
    d_emission, d_weights = np.zeros(emission.shape), np.zeros(weights.shape)
    for path, share in [*((p, np.exp(score(p) - total)) for p in paths), (labels, -1)]:
        d_emission[range(steps), path] += share
        np.add.at(d_weights, used_weights(path), share)
    return total - score(labels), d_emission, d_weights


def crf_results(emission, weights, labels, offsets, seeds):
    costs, trellis = crf.costs(emission, weights, labels, offsets)
    return costs, *crf.gradients(trellis, seeds)


@pytest.mark.parametrize("spread", [1, 60, 120, 400])
def test_crf_of_many_tags_that_goes_in_and_out_of_logarithms(spread):
    """The tokens after the sequence are unused."""
    rng, steps, tags = np.random.default_rng(spread), 40, 19
    emission, weights = (
        rng.normal(0, spread, (steps, tags)),
        rng.normal(0, spread, (tags + 2, tags)),
    )
    labels, moves = rng.integers(0, tags, steps + 2), weights[2:]
    alphas, betas = [weights[0] + emission[0]], [weights[1]]
    for t in range(1, steps):
        alphas.append(logsumexp(alphas[-1][:, None] + moves, 0) + emission[t])
        betas.insert(0, logsumexp(moves + emission[-t] + betas[0], 1))
    alphas, betas, used = np.array(alphas), np.array(betas), labels[:steps]
    total = logsumexp(alphas[-1] + weights[1])
    d_emission = np.exp(alphas + betas - total) - np.eye(tags)[used]
    d_moves = np.exp(alphas[:-1, :, None] + moves + (emission + betas)[1:, None] - total).sum(0)
    np.add.at(d_moves, (used[:-1], used[1:]), -1)
    score = (
        emission[range(steps), used].sum()
        + weights[[0, *used[:-1] + 2, 1], [*used, used[-1]]].sum()
    )
    padded = np.vstack([emission, np.full((2, tags), np.nan)])
    found = crf_results(padded, weights, labels, offsets_of([steps]), np.ones(1))
    np.testing.assert_allclose(found[0], total - score, rtol=1e-12)
    np.testing.assert_allclose(found[1][:steps], d_emission, atol=1e-9)
    np.testing.assert_allclose(found[2], np.vstack([d_emission[[0, -1]], d_moves]), atol=1e-9)


@pytest.mark.parametrize("spreads", [(1, 1), (2000, 1), (1, 2000), (2000, 2000)])
@given(offsets=batches(4), tags=st.integers(1, 3), dtype=dtypes, rng=generators)
def test_crf_cost_and_gradients(spreads, offsets, tags, dtype, rng):
    emission = rng.normal(0, spreads[0], (offsets[-1], tags)).astype(dtype)
    weights = rng.normal(0, spreads[1], (tags + 2, tags)).astype(dtype)
    labels, seeds = (
        rng.integers(0, tags, offsets[-1]),
        rng.normal(size=len(offsets) - 1).astype(dtype),
    )
    costs, d_emission, d_weights = (
        np.zeros(len(seeds)),
        np.zeros(emission.shape),
        np.zeros(weights.shape),
    )
    for i, s in enumerate(spans(offsets)):
        if s.start < s.stop:
            exact = emission[s].astype(float), weights.astype(float), labels[s]
            costs[i], d_rows, d_own = crf_by_enumeration(*exact)
            d_emission[s], d_weights = seeds[i] * d_rows, d_weights + seeds[i] * d_own
    found = crf_results(emission, weights, labels, offsets, seeds)
    for value, expected in zip(found, (costs, d_emission, d_weights), strict=True):
        assert value.dtype == dtype
        np.testing.assert_allclose(value, expected, rtol=1e-6, atol=1e-9)


def test_crf_with_forbidden_moves_and_tags():
    emission, weights = np.arange(12.0).reshape(4, 3) % 5, np.ones((5, 3))
    weights[0, 2] = weights[2:, 0] = weights[3, 2] = emission[2, 2] = -np.inf
    found = crf_results(emission, weights, np.array([0, 2, 1, 1]), offsets_of([4]), np.ones(1))
    expected = crf_by_enumeration(emission, weights, [0, 2, 1, 1])
    for value, exact in zip(found, expected, strict=True):
        np.testing.assert_allclose(value, exact, atol=1e-12, equal_nan=False)


def ctc_by_enumeration(log_probs, target, blank):
    frames, classes = log_probs.shape
    total, visits = 0.0, np.zeros(log_probs.shape)
    for path in itertools.product(range(classes), repeat=frames):
        if frames and [c for c, _ in itertools.groupby(path) if c != blank] == list(target):
            probability = np.exp(log_probs[range(frames), path].sum())
            total += probability
            visits[range(frames), path] += probability
    return (-np.log(total), np.exp(log_probs) - visits / total) if total else (0, visits)


@given(batches(5), st.integers(0, 2), dtypes, generators)
def test_ctc(frames, blank, dtype, rng):
    log_probs = log_softmax(rng.normal(0, 3, (frames[-1] + 1, 3)), 1)[1:].astype(dtype)
    targets = offsets_of(rng.integers(0, 4, len(frames) - 1))
    labels = (blank + rng.integers(1, 3, targets[-1])) % 3
    losses, gradient = alignment.ctc(log_probs, frames, labels, targets, (5, 3), blank, True)
    assert losses.dtype == gradient.dtype == dtype
    for loss, rows, target in zip(losses, spans(frames), spans(targets), strict=True):
        expected = ctc_by_enumeration(log_probs[rows].astype(float), labels[target], blank)
        # A float32 probability near 1 is rounded by up to 6e-8.
        np.testing.assert_allclose(loss, expected[0], rtol=1e-6, atol=3e-7 * (dtype == "float32"))
        np.testing.assert_allclose(gradient[rows], expected[1], atol=1e-6)
    alone, nothing = alignment.ctc(log_probs, frames, labels, targets, (5, 3), blank, False)
    assert nothing is None and np.array_equal(alone, losses)


@pytest.mark.parametrize("spread", [1, 30, 300])
def test_ctc_of_long_and_unlikely_targets(spread):
    rng, frames = np.random.default_rng(spread), 400
    log_probs, labels = log_softmax(rng.normal(0, spread, (frames, 5)), 1), rng.integers(1, 5, 90)
    classes = np.insert(np.zeros(91, int), range(1, 91), labels)
    skips = np.where(classes[2:] != classes[:-2], 0, -np.inf)

    def paths(emitted, skips):
        rows = [np.r_[emitted[0, :2], np.full(179, -np.inf)]]
        for row in emitted[1:]:
            last = np.r_[-np.inf, -np.inf, rows[-1]]
            rows.append(row + logsumexp([last[2:], last[1:-1], last[:-2] + np.r_[0, 0, skips]], 0))
        return np.array(rows)

    emitted = np.maximum(log_probs[:, classes], np.log(np.finfo(float).tiny))
    alpha, beta = paths(emitted, skips), paths(emitted[::-1, ::-1], skips[::-1])[::-1, ::-1]
    likelihood = logsumexp(alpha[-1, -2:])
    visits = np.exp(alpha + beta - emitted - likelihood) @ np.eye(5)[classes]
    loss, gradient = alignment.ctc(
        log_probs, offsets_of([frames]), labels, offsets_of([90]), (frames, 90), 0, True
    )
    np.testing.assert_allclose(loss, -likelihood, rtol=1e-12)
    np.testing.assert_allclose(gradient, np.exp(log_probs) - visits, atol=1e-8)


@functools.cache
def levenshtein(a, b):
    if not a or not b:
        return len(a) + len(b)
    replaced = levenshtein(a[1:], b[1:]) + (a[0] != b[0])
    return min(replaced, levenshtein(a[1:], b) + 1, levenshtein(a, b[1:]) + 1)


@given(st.lists(st.tuples(st.text("abc", max_size=9), st.text("abc", max_size=9)), max_size=6))
def test_edit_distances(pairs):
    arguments = []
    for side in (0, 1):
        arguments.append(np.array([ord(c) for pair in pairs for c in pair[side]], np.int32))
        arguments.append(offsets_of([len(pair[side]) for pair in pairs]))
    assert alignment.edit_distances(*arguments).tolist() == [levenshtein(*p) for p in pairs]


@given(st.integers(0, 4), st.integers(1, 6), st.sampled_from([1, 2, 37]), dtypes, generators)
def test_beam_step(batch, width, words, dtype, rng):
    log_probs = rng.normal(size=(batch, width, words)).round(1).astype(dtype)
    totals, finished = log_probs.min(2), rng.random((batch, width)) < 0.3
    lengths, end = rng.integers(0, 9, (batch, width)), words - 1
    ended = np.where(np.arange(words) == end, 0, beams.IMPOSSIBLE).astype(dtype)
    scores = totals[..., None] + np.where(finished[..., None], ended, log_probs)
    scores = scores.reshape(batch, width * words)
    best, rows = np.argsort(-scores, kind="stable")[:, :width], np.arange(batch)[:, None]
    parents, tokens = np.divmod(best, words)
    had_ended = finished[rows, parents]
    flags, counts = had_ended | (tokens == end), lengths[rows, parents] + ~had_ended
    found = beams.step(log_probs, totals, finished, lengths, end)
    expected = scores[rows, best], tokens, parents, flags, counts
    for value, exact in zip(found, expected, strict=True):
        np.testing.assert_array_equal(value, exact, strict=True)


def test_beam_step_passes_on_nan():
    log_probs = np.array([[[-1, -2], [-3, np.nan]]])
    totals = beams.step(
        log_probs, np.zeros((1, 2)), np.zeros((1, 2), bool), np.zeros((1, 2), int), 0
    )[0]
    np.testing.assert_array_equal(totals, [[np.nan, -1]])


@given(batches(4), st.integers(1, 5), st.integers(1, 7), dtypes, generators)
def test_select(offsets, width, count, dtype, rng):
    scores = rng.normal(size=(offsets[-1], width)).astype(dtype)
    ended = rng.random(offsets[-1]) < 0.3
    for found, s in zip(beams.select(scores, offsets, ended, count), spans(offsets), strict=True):
        everything = range(s.start * width, s.stop * width)
        candidates = [i for i in everything if i % width == 0 or not ended[i // width]]
        assert (
            found[found >= 0].tolist() == sorted(candidates, key=lambda i: -scores.flat[i])[:count]
        )


@given(st.integers(0, 5), st.integers(0, 3), st.integers(1, 4), generators)
def test_trace_back(steps, batch, width, rng):
    ids, parents = (rng.integers(0, high, (steps, batch, width)) for high in (99, width))
    expected, beam, rows = ids.copy(), np.arange(width), np.arange(batch)[:, None]
    for t in reversed(range(steps)):
        expected[t], beam = ids[t][rows, beam], parents[t][rows, beam]
    np.testing.assert_array_equal(beams.trace_back(ids, parents), expected)
