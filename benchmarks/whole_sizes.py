"""Whole models, as people write them: their sizes and their data. float32 throughout.

Unlike the layers of `workloads.py`, these have vocabularies, dropout, clipping and decoding, and
some have a new shape in each batch.
"""

from collections import namedtuple

import numpy as np

CYCLE = 8  # different batches, timed together

FIELDS = "model vocabulary features width batch steps longest beam tags horizon filters heads"
Sizes = namedtuple("Sizes", FIELDS, defaults=[None] * FIELDS.count(" "))

WHOLE_MODELS = {
    sizes.model: sizes
    for sizes in [
        # Two LSTM layers, dropout, a softmax over words; SGD with global-norm clipping.
        Sizes("word_lm_train", vocabulary=10000, width=200, batch=20, steps=35),
        # A GRU encoder and a GRU decoder with additive attention over masked sources; Adam.
        Sizes("translate_train", vocabulary=4000, width=128, batch=32, longest=40),
        # The same model, decoding with beam search for a fixed number of steps.
        Sizes("translate_beam", vocabulary=4000, width=128, batch=8, longest=40, beam=5, steps=24),
        # A GRU that feeds its likeliest character back, one sequence.
        Sizes("generate", vocabulary=100, width=256, steps=100),
        # A bidirectional GRU and a CRF over ragged sentences; Adam.
        Sizes("crf_train", vocabulary=20000, width=128, batch=32, longest=60, tags=57),
        # Two bidirectional LSTM layers and CTC over ragged utterances; Adam.
        Sizes("speech_train", features=80, width=128, batch=8, longest=250, tags=30),
        # Two LSTM layers over long windows of few features; RMSProp.
        Sizes("forecast_train", features=7, width=64, batch=32, steps=168, horizon=24),
        # Convolutions of three widths over embeddings, written with conv2d; Adagrad.
        Sizes("text_cnn_train", vocabulary=20000, width=128, batch=64, steps=48, filters=100),
        # Two self-attention blocks over embeddings; Adam.
        Sizes("attention_train", vocabulary=8000, width=128, batch=32, steps=48, heads=4),
        # One frame through two GRU layers and a dense layer, the state fed back by the caller.
        Sizes("stream_step", features=40, width=96),
        # One frame of a voice-activity detector: a spectrum, four convolutions and an LSTM step.
        Sizes("voice_step", features=576, width=128),
    ]
}


def voice_layers(s):
    """The (inputs, filters, stride) of the detector's convolutions after the spectrum."""
    whole, half = s.width, s.width // 2
    return [(whole + 1, whole, 1), (whole, half, 2), (half, half, 2), (half, whole, 1)]


def lengths(s, seed):
    """Each batch has another longest sequence, as bucketed data has."""
    rng = np.random.RandomState(seed)
    top = rng.randint(s.longest // 2, s.longest + 1)
    return np.append(rng.randint(max(top // 3, 1), top + 1, s.batch - 1), top).astype("int64")


def words(s, seed, *shape):
    return (np.random.RandomState(seed).zipf(1.2, shape) % s.vocabulary).astype("int64")


def reals(seed, *shape):
    return np.random.RandomState(seed).uniform(-1, 1, shape).astype("float32")


def mask(sizes):
    return (np.arange(sizes.max()) < sizes[:, None]).astype("float32")


def whole_flops(s):
    """Matrix-product work in a step. None where masks or maxima let an engine skip much of it."""
    n = s.width
    rows = np.mean([lengths(s, i).sum() for i in range(CYCLE)]) if s.longest else None
    # Training triples a product, or doubles it if its input is data and takes no gradient.
    if s.model == "word_lm_train":
        return 6 * s.batch * s.steps * n * (16 * n + s.vocabulary)
    if s.model == "generate":
        return 2 * s.steps * n * (6 * n + s.vocabulary)
    if s.model == "crf_train":
        return 6 * rows * n * (12 * n + 2 * s.tags)
    if s.model == "speech_train":
        return 2 * rows * n * (16 * s.features + 96 * n + 6 * s.tags)
    if s.model == "forecast_train":
        return 2 * s.batch * s.steps * n * (8 * s.features + 36 * n)
    if s.model == "attention_train":
        return 12 * s.batch * s.steps * n * (12 * n + 2 * s.steps)
    if s.model == "stream_step":
        return 2 * n * (4 * s.features + 9 * n)
    return None
