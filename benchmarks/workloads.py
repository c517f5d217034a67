"""The recurrent layers that the engines run. float32 throughout; training steps include Adam."""

import json
from collections import namedtuple

import numpy as np
from whole_sizes import WHOLE_MODELS, Sizes, whole_flops

# The last two fields are as in Sizes.
FIELDS = "model train batch steps width has_state epsilon resets_after"
Workload = namedtuple("Workload", FIELDS, defaults=[False, 1e-8, False])

CLASSES = 16
VOCABULARY = 10000
SOURCE_STEPS = 16

# model: gru and lstm are one dense layer whose input and hidden sizes are both `width`;
# custom is a user-written cell (a GRU-like cell with layer normalisation); tagger is an
# embedding, two bidirectional GRU layers and a per-token softmax over ragged sentences.
# hand_gru is a GRU written with fc, sigmoid and tanh; attending_cell is a GRU decoder that attends
# to a projected source of SOURCE_STEPS rows.
WORKLOADS = {
    "gru_infer": Workload("gru", False, 64, 32, 128),
    "gru_latency": Workload("gru", False, 1, 32, 128),
    "lstm_latency": Workload("lstm", False, 1, 100, 256),
    "gru_tiny_train": Workload("gru", True, 2, 4, 16),
    "gru_train": Workload("gru", True, 64, 32, 128),
    "gru_wide_train": Workload("gru", True, 64, 32, 512),
    "lstm_train": Workload("lstm", True, 64, 32, 256),
    "custom_train": Workload("custom", True, 64, 32, 128),
    "tagger_train": Workload("tagger", True, 64, None, 128),
    "tagger_infer": Workload("tagger", False, 64, None, 128),
    "hand_gru_train": Workload("hand_gru", True, 64, 32, 128),
    "attending_cell_train": Workload("attending_cell", True, 64, 32, 128),
}
WITH_A_GRU = {"gru", "tagger", "hand_gru", "attending_cell", "translate_train", "translate_beam"}
WITH_A_GRU |= {"generate", "crf_train", "stream_step", "stream_object"}


def sweep():
    """Each of width, batch and length varied around a middle point, and the corners."""
    shapes = [(32, 32, width) for width in (16, 32, 64, 100, 128, 200, 256, 300, 512, 1024)]
    shapes += [(batch, 32, 128) for batch in (1, 2, 4, 8, 17, 128, 512)]
    shapes += [(32, steps, 128) for steps in (1, 4, 200, 1000)]
    shapes += [(1, 1, 16), (1, 1000, 16), (512, 1, 16), (512, 100, 16), (1, 1, 1024)]
    shapes += [(1, 100, 300), (1, 100, 1024), (4, 32, 512), (512, 1, 1024)]
    return [
        f"{model}_{mode}:{batch}x{steps}x{width}"
        for model in ("gru", "lstm")
        for mode in ("infer", "train")
        for batch, steps, width in shapes
    ]


def workload(name):
    """A name, `lstm_train:BATCHxSTEPSxWIDTH`, or a whole model as `generate:width=64,steps=9`."""
    if name in WORKLOADS:
        return WORKLOADS[name]
    kind, _, sizes = name.partition(":")
    if kind in WHOLE_MODELS:
        changes = (pair.split("=") for pair in sizes.split(",") if pair)
        return WHOLE_MODELS[kind]._replace(**{size: json.loads(value) for size, value in changes})
    model, _, mode = kind.rpartition("_")
    # From a state of zeros, an engine could skip half the work of a one-step shape.
    return Workload(model, mode == "train", *map(int, sizes.split("x")), has_state=True)


def is_training(w):
    return w.model.endswith("_train") if isinstance(w, Sizes) else w.train


def initial_states(w):
    """The arrays that a dense model starts from: none for zeros, or else h, and an LSTM's c."""
    names = ("hc" if w.model == "lstm" else "h") if w.has_state else ""
    rng = np.random.RandomState(2)
    return {name: rng.uniform(-1, 1, (w.batch, w.width)).astype("float32") for name in names}


def dense_batches(w):
    """Inference has two, so that an engine which only repeats its last outputs is found out."""
    rng = np.random.RandomState(0)
    for _ in range(1 if w.train else 2):
        x = rng.uniform(-1, 1, (w.batch, w.steps, w.width)).astype("float32")
        yield x, rng.randint(0, CLASSES, w.batch).astype("int64")


def attended_memory(w):
    shape = (w.batch, SOURCE_STEPS, w.width)
    return np.random.RandomState(1).uniform(-1, 1, shape).astype("float32")


def ragged_batches(w, count=8):
    """(words, tags, lengths) batches, with lengths spread like English sentences (mean 16)."""
    rng = np.random.RandomState(0)
    for _ in range(count):
        lengths = np.clip(rng.gamma(1.9, 8.6, w.batch).astype("int64") + 1, 1, 100)
        words = np.minimum(rng.zipf(1.2, lengths.sum()), VOCABULARY - 1).astype("int64")
        yield words, words % CLASSES, lengths


def flops(w):
    """Matrix-product work that one step needs; a dense model's input takes no gradient."""
    if isinstance(w, Sizes):
        return whole_flops(w)
    square = 2 * w.width * w.width
    if w.model == "tagger":
        tokens = np.mean([lengths.sum() for _, _, lengths in ragged_batches(w)])
        return tokens * 2 * 3 * (2 + 3) * square * (3 if w.train else 1)
    if w.model == "attending_cell":
        per_step = 3 * square * 8 + 3 * 4 * SOURCE_STEPS * w.width
        return w.batch * (w.steps * per_step + 2 * SOURCE_STEPS * square)
    gates = {"gru": 3, "hand_gru": 3, "lstm": 4, "custom": 2}[w.model]
    return w.batch * w.steps * gates * square * (5 if w.train else 2)
