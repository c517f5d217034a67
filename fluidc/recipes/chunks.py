"""Scores the chunks that tags such as `B-PER` mark, with `layers.chunk_eval`."""

import re
from collections.abc import Sequence

import numpy as np

import fluidc as fluid
from fluidc import layers

_CHUNK_TAG = re.compile(r"O|[BIESLU](-.+)?")
# BIO, BIOES and BILOU are all read as the scheme "IOBES", which numbers a chunk's words so.
_POSITIONS = {"B": 0, "I": 1, "E": 2, "L": 2, "S": 3, "U": 3}
_TAGS_PER_TYPE = 4


def marks_chunks(tags: Sequence[str]) -> bool:
    """Whether these are BIO tags, or those of a variant with ends and singles (BIOES, BILOU)."""
    return all(map(_CHUNK_TAG.fullmatch, tags)) and any(tag[0] in "BI" for tag in tags)


def count_chunks(guesses: Sequence[list[str]], labels: Sequence[list[str]]) -> list[int]:
    """The guessed, true and matching chunks of these sentences. An I tag may begin a chunk."""
    if not labels:
        return [0, 0, 0]
    tags = {tag for sentence in (*guesses, *labels) for tag in sentence}
    types = sorted({tag.partition("-")[2] for tag in tags})
    ids = {tag: _tag_id(tag, types) for tag in tags}
    feed = {"guesses": _encoded(guesses, ids), "labels": _encoded(labels, ids)}
    program = fluid.Program()
    with fluid.program_guard(program, fluid.Program()), fluid.unique_name.guard():
        guessed, true = (fluid.data(name, [-1, 1], "int64", lod_level=1) for name in feed)
        _, _, _, *counts = layers.chunk_eval(guessed, true, "IOBES", len(types))
    results = fluid.Executor().run(program, feed, counts, scope=fluid.Scope())
    return [count.item() for count in results]


def _tag_id(tag: str, types: list[str]) -> int:
    role, _, chunk_type = tag.partition("-")
    if role == "O":
        return len(types) * _TAGS_PER_TYPE
    # Held-out data may have a tag of no scheme, which counts as a chunk of one word.
    return types.index(chunk_type) * _TAGS_PER_TYPE + _POSITIONS.get(role, _POSITIONS["S"])


def _encoded(sentences: Sequence[list[str]], ids: dict[str, int]) -> fluid.LoDTensor:
    rows = np.array([[ids[tag]] for sentence in sentences for tag in sentence], np.int64)
    return fluid.create_lod_tensor(rows, [list(map(len, sentences))], fluid.CPUPlace())
