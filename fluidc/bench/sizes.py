"""Whole models, as people write them: their sizes and their data. float32 throughout.

Unlike single layers, these have vocabularies, dropout, clipping and decoding, and some have a new
shape in each batch.

The benchmarks load this file by its path, in the processes of other frameworks. So it imports
nothing of fluidc, and runs on the Python 3.7 of Paddle 1.8.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

CYCLE = 8  # different batches, timed together


class Sizes(NamedTuple):
    model: str
    width: int
    batch: int = 1
    vocabulary: int = 0
    features: int = 0
    steps: int = 0
    longest: int = 0
    beam: int = 0
    tags: int = 0
    horizon: int = 0
    filters: int = 0
    heads: int = 0
    dropout: float = 0.0
    # What the optimizer adds to the root that it divides by.
    epsilon: float = 1e-8
    is_ragged: bool = True
    # Whether GRUs apply the reset gate after the product, as PyTorch's do, and not before it.
    resets_after: bool = False


WHOLE_MODELS = {
    sizes.model: sizes
    for sizes in [
        # Two LSTM layers, dropout, a softmax over words; SGD with global-norm clipping.
        Sizes("word_lm_train", vocabulary=10000, width=200, batch=20, steps=35, dropout=0.2),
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
        Sizes("text_cnn_train", 128, 64, vocabulary=20000, steps=48, filters=100, dropout=0.5),
        # Two self-attention blocks over embeddings; Adam.
        Sizes("attention_train", vocabulary=8000, width=128, batch=32, steps=48, heads=4),
        # One frame through two GRU layers and a dense layer, the state fed back by the caller.
        Sizes("stream_step", features=40, width=96),
        # The same layers written over whole sequences, and served by a Stream that keeps the state.
        Sizes("stream_object", features=40, width=96),
        # One frame of a voice-activity detector: a spectrum, four convolutions and an LSTM step.
        Sizes("voice_step", features=576, width=128),
    ]
}
TEXT_CLASSES = 4
FILTER_SIZES = (3, 4, 5)


def voice_layers(s: Sizes) -> list[tuple[int, int, int]]:
    """The (inputs, filters, stride) of the detector's convolutions after the spectrum."""
    whole, half = s.width, s.width // 2
    return [(whole + 1, whole, 1), (whole, half, 2), (half, half, 2), (half, whole, 1)]


def lengths(s: Sizes, seed: int) -> np.ndarray[Any, Any]:
    """Each batch has another longest sequence, as bucketed data has."""
    rng = np.random.RandomState(seed)
    top = rng.randint(s.longest // 2, s.longest + 1)
    shortest = max(top // 3, 1) if s.is_ragged else top
    return np.append(rng.randint(shortest, top + 1, s.batch - 1), top).astype("int64")


def words(s: Sizes, seed: int, *shape: int) -> np.ndarray[Any, Any]:
    return (np.random.RandomState(seed).zipf(1.2, shape) % s.vocabulary).astype("int64")


def reals(seed: int, *shape: int) -> np.ndarray[Any, Any]:
    return np.random.RandomState(seed).uniform(-1, 1, shape).astype("float32")


def mask(sizes: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return np.arange(sizes.max()) < sizes[:, None]


def batches(s: Sizes) -> list[dict[str, np.ndarray[Any, Any]]]:
    """Batch-major arrays. Those of the CRF and of speech have their sequences' rows end to end."""
    return [_batch(s, seed) for seed in range(CYCLE)]


def _batch(s: Sizes, seed: int) -> dict[str, np.ndarray[Any, Any]]:
    other = seed + 50
    if s.model == "word_lm_train":
        return {"x": words(s, seed, s.batch, s.steps), "y": words(s, other, s.batch, s.steps)}
    if s.model in ("text_cnn_train", "attention_train"):
        labels = words(s, seed, s.batch, 1) % TEXT_CLASSES
        return {"x": words(s, seed, s.batch, s.steps), "y": labels}
    if s.model == "forecast_train":
        windows = reals(seed, s.batch, s.steps, s.features)
        return {"x": windows, "y": reals(seed, s.batch, s.horizon)}
    if s.model == "generate":
        return {"first": words(s, seed, s.batch), "state": reals(seed, s.batch, s.width)}
    if s.model == "stream_object":
        return {"x": reals(seed, s.batch, s.features)}
    if s.model in ("stream_step", "voice_step"):
        states = reals(other, 2, s.batch, s.width)
        return {"x": reals(seed, s.batch, s.features), "a": states[0], "b": states[1]}
    return _ragged_batch(s, seed)


def _ragged_batch(s: Sizes, seed: int) -> dict[str, np.ndarray[Any, Any]]:
    sizes = lengths(s, seed)
    if s.model == "crf_train":
        ids = words(s, seed, sizes.sum(), 1)
        return {"x": ids, "sizes": sizes, "y": ids % s.tags}
    if s.model == "speech_train":
        frames, label_sizes = reals(seed, sizes.sum(), s.features), sizes // 6
        labels = (1 + np.arange(label_sizes.sum()) % (s.tags - 1)).astype("int32")
        return {"x": frames, "sizes": sizes, "y": labels[:, None], "label_sizes": label_sizes}
    source = {"source": words(s, seed, s.batch, sizes.max()), "sizes": sizes}
    if s.model == "translate_beam":
        return source
    real = mask(lengths(s, seed + 20)).astype("float32")
    x, y = words(s, seed, *real.shape), words(s, seed + 9, *real.shape)
    return {**source, "x": x, "y": y, "real": real}


def whole_flops(s: Sizes) -> float | None:
    """Matrix-product work in a step. None where masks or maxima let an engine skip much of it."""
    n = s.width
    rows = float(np.mean([lengths(s, i).sum() for i in range(CYCLE)])) if s.longest else 0
    # Training triples a product, or doubles it if its input is data and takes no gradient.
    if s.model == "word_lm_train":
        return 6 * s.batch * s.steps * n * (16 * n + s.vocabulary)
    if s.model == "generate":
        return 2 * s.batch * s.steps * n * (6 * n + s.vocabulary)
    if s.model == "crf_train":
        return 6 * rows * n * (12 * n + 2 * s.tags)
    if s.model == "speech_train":
        return 2 * rows * n * (16 * s.features + 96 * n + 6 * s.tags)
    if s.model == "forecast_train":
        return 2 * s.batch * s.steps * n * (8 * s.features + 36 * n)
    if s.model == "attention_train":
        return 12 * s.batch * s.steps * n * (12 * n + 2 * s.steps)
    if s.model in ("stream_step", "stream_object"):
        return 2 * s.batch * n * (4 * s.features + 9 * n)
    return None
