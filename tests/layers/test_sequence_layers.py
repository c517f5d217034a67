"""Sequence layers as users meet them: memory, empty batches, and errors that teach."""

import tracemalloc

import numpy as np
import pytest
from support import Given, fresh_state

import fluidc as fluid
from fluidc import layers

WIDTH = 8


def ctc_of_first_ids(x, ids):
    firsts = layers.sequence_first_step(ids)
    return layers.warpctc(x, layers.sequence_expand_as(firsts, first_rows(ids)))


def first_rows(x):
    ones = layers.ones_like(layers.cast(layers.sequence_first_step(x), "int64"))[:, :1]
    return layers.sequence_slice(x, ones - 1, ones)


def padded_and_back(x, ids):
    return layers.sequence_unpad(*layers.sequence_pad(x, layers.zeros([1], "float32")))


# Each takes `[N, WIDTH]` floats and `[N, 1]` ids with one LoD.
LAYERS = {
    **{
        kind: lambda x, ids, kind=kind: layers.sequence_pool(x, kind)
        for kind in ("sum", "average", "sqrt", "max", "first", "last")
    },
    "softmax": lambda x, ids: layers.sequence_softmax(layers.fc(x, 1)),
    "conv": lambda x, ids: layers.sequence_conv(x, WIDTH),
    "row_conv": lambda x, ids: layers.row_conv(x, 3),
    "concat": lambda x, ids: layers.sequence_concat([x, x]),
    "slice": lambda x, ids: first_rows(x),
    "expand": lambda x, ids: layers.sequence_expand(first_rows(x), ids),
    "expand_as": lambda x, ids: layers.sequence_expand_as(layers.sequence_last_step(x), ids),
    "reshape": lambda x, ids: layers.sequence_reshape(x, 2),
    "reverse": lambda x, ids: layers.sequence_reverse(x),
    "scatter": lambda x, ids: layers.sequence_scatter(layers.sequence_last_step(x), ids, x[:, :1]),
    "enumerate": lambda x, ids: layers.sequence_enumerate(ids, 3),
    "crf": lambda x, ids: layers.linear_chain_crf(x, ids),
    "viterbi": lambda x, ids: layers.crf_decoding(
        x, layers.create_parameter([WIDTH + 2, WIDTH], "float32")
    ),
    "ctc": ctc_of_first_ids,
    "edit_distance": lambda x, ids: layers.edit_distance(ids, ids, False, [1])[0],
    "chunk_eval": lambda x, ids: layers.chunk_eval(ids, ids, "IOB", WIDTH)[2],
}


def prepared(build, lengths):
    """A runner, and the layer's result with its gradient, if it has one."""
    g = Given("float32")
    x = g.floats(sum(lengths), WIDTH, lod=[lengths])
    out = build(x, g.ints(sum(lengths), 1, high=WIDTH, lod=[lengths]))
    is_real = out.dtype == x.dtype
    return g, [out, *(d for d in (fluid.gradients(out, x) if is_real else []) if d is not None)]


def peak_bytes_per_token(build, lengths):
    with fresh_state():
        g, fetches = prepared(build, lengths)
        g.run(*fetches)
        tracemalloc.start()
        try:
            g.run(*fetches)
            return tracemalloc.get_traced_memory()[1] / sum(lengths)
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("name", LAYERS)
def test_memory_is_linear_in_tokens(name):
    """Padding the last batch would take 130 times its tokens."""
    usual = peak_bytes_per_token(LAYERS[name], [10] * 200)
    for lengths in ([10] * 2000, [100] * 200, [10] * 100 + [4000] + [10] * 100):
        assert peak_bytes_per_token(LAYERS[name], lengths) < 2 * usual + 64


@pytest.mark.parametrize("build", [*LAYERS.values(), padded_and_back], ids=[*LAYERS, "pad"])
def test_a_batch_without_sequences(build):
    g, fetches = prepared(build, [])
    assert not any(value.any() for value in g.run(*fetches))


def test_the_marker_of_an_empty_ctc_result_is_not_a_token():
    g = Given("float32")
    guess = layers.ctc_greedy_decoder(g.values([[1, 0]] * 3, "float32", lod=[[2, 1]]), blank=0)
    label = g.values([[1], [1], [2]], lod=[[1, 2]])
    plain, erased = (layers.edit_distance(guess, label, False, skip)[0] for skip in (None, [2]))
    assert [v.ravel().tolist() for v in g.run(guess, plain, erased)] == [[-1], [1, 2], [1, 1]]


def test_edit_distance_ignores_tokens_in_a_padded_batch():
    g = Given()
    guess, label = g.values([[1, 0, 2, 7], [0, 3, 7, 7]]), g.values([[1, 2], [4, 0]])
    distance, _ = layers.edit_distance(guess, label, False, [0], g.values([3, 2]), g.values([2, 2]))
    assert g.run(distance)[0].tolist() == [[0], [1]]


def test_lod_append_regroups_the_outer_level():
    g = Given()
    nested = layers.lod_append(g.floats(6, 2, lod=[[2, 4]]), [0, 2, 3, 6])
    [out] = fluid.Executor().run(None, g.feed, [nested], return_numpy=False)
    assert out.recursive_sequence_lengths() == [[1, 2], [2, 1, 3]]


def ragged(g):
    return g.floats(5, 3, lod=[[2, 3]])


MISTAKES = {
    "add up to 1 rows, but it has 4": lambda g: layers.sequence_pool(
        layers.elementwise_add(g.floats(1, 3, lod=[[1]]), g.floats(4, 3)), "sum"
    ),
    r"offsets \(not lengths\)": lambda g: layers.lod_reset(ragged(g), target_lod=[2, 3]),
    "wherever a sequence of X ends": lambda g: layers.lod_append(ragged(g), [0, 1, 5]),
    "from 0 to the 3 steps": lambda g: layers.sequence_unpad(g.floats(2, 3), g.values([4, 1])),
    "no 1 from offset -1": lambda g: layers.sequence_slice(
        ragged(g), g.values([0, -1]), g.values([1, 1])
    ),
    r"id must be in \[0, 3\)": lambda g: layers.sequence_scatter(
        g.floats(1, 3), g.values([[-1]], lod=[[1]]), g.floats(1, 1)
    ),
    "same lengths": lambda g: layers.linear_chain_crf(
        ragged(g), g.ints(5, 1, high=3, lod=[[3, 2]])
    ),
    r"label must be in \[0, 3\)": lambda g: layers.warpctc(
        ragged(g), g.values([[1], [3]], lod=[[1, 1]])
    ),
    "both input_length and label_length": lambda g: layers.warpctc(
        g.floats(2, 1, 3), g.values([[1]]), input_length=g.values([2])
    ),
    r"parent must be in \[0, 1\)": lambda g: layers.gather_tree(
        g.values([[[0]], [[0]]]), g.values([[[0]], [[1]]])
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_explained(message):
    g = Given()
    with pytest.raises(ValueError, match=message):
        g.run(MISTAKES[message](g))


class TestErrorsThatTeach:
    """Each message names the feed and the fix, in a few lines."""

    IDS = np.array([[1], [2], [3], [4], [5]])

    def message(self, words, fetch="pooled"):
        embedded = fluid.embedding(fluid.data("words", [None, 1], "int64", lod_level=1), [9, 4])
        fetches = {"embedded": embedded, "pooled": layers.sequence_pool(embedded, "sum")}
        executor = fluid.Executor()
        executor.run(fluid.default_startup_program())
        with pytest.raises((ValueError, RuntimeError)) as caught:
            executor.run(feed={"words": words()}, fetch_list=[fetches[fetch]])
        assert len(str(caught.value).splitlines()) <= 6
        return str(caught.value)

    def tensor(self, ids=IDS, offsets=(0, 2, 5)):
        tensor = fluid.LoDTensor()
        tensor.set(ids, fluid.CPUPlace())
        tensor.set_lod([list(offsets)])
        return tensor

    def test_a_plain_array_where_sequences_are_needed(self):
        message = self.message(lambda: self.IDS)
        assert "'words'" in message and "create_lod_tensor" in message

    def test_lengths_given_to_set_lod(self):
        message = self.message(lambda: self.tensor(offsets=[2, 3]))
        assert "'words'" in message and "set_recursive_sequence_lengths" in message

    def test_lengths_that_do_not_add_up(self):
        message = self.message(lambda: self.tensor(offsets=[0, 2, 4]))
        assert "'words'" in message and "add up to 4" in message and "summing to 5" in message

    def test_an_id_outside_the_table(self):
        message = self.message(lambda: self.tensor(self.IDS + 37))
        assert "'words'" in message and "9" in message and ("38" in message or "42" in message)

    def test_fetching_sequences_as_numpy(self):
        message = self.message(self.tensor, fetch="embedded")
        assert "embedding_0" in message and "return_numpy=False" in message
