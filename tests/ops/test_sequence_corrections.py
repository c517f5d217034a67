"""Where Fluid's sequence layers and decoders are wrong or fail, and fluidc is not."""

import numpy as np
import pytest
from support import Given, check_gradients, tensor_named

import fluidc as fluid
from fluidc import layers


def test_conv_filter_gradient_when_the_window_starts_past_a_single_row():
    g = Given()
    check_gradients(g, layers.sequence_conv(g.floats(5, 2, lod=[[1, 3, 1]]), 3, padding_start=1))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_conv_window_that_lies_wholly_before_its_row(dtype):
    g = Given(dtype)
    x = g.floats(7, 2, lod=[[5, 2]])
    out = layers.sequence_conv(x, 3, padding_start=-4, bias_attr=False, param_attr="w")
    rows, found = g.run(x, out)
    padded = np.concatenate([np.zeros((4, 2)), rows[:5]])
    expected = np.zeros((7, 3))
    expected[:5] = [padded[t : t + 3].ravel() @ np.array(tensor_named("w")) for t in range(5)]
    assert found.dtype == dtype
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_reverse_straight_into_dynamic_gru_has_a_gradient():
    g = Given()
    check_gradients(g, layers.dynamic_gru(layers.sequence_reverse(g.floats(5, 6, lod=[[2, 3]])), 2))


def test_concat_of_two_levels_has_a_valid_lod():
    g = Given()
    first = g.values([1, 2, 3, 4], lod=[[2, 1], [1, 2, 1]])
    second = g.values([5, 6, 7], lod=[[1, 2], [2, 0, 1]])
    joined = layers.sequence_concat([first, second])
    [out] = fluid.Executor().run(None, g.feed, [joined], return_numpy=False)
    assert np.array(out).tolist() == [1, 2, 3, 5, 6, 4, 7]
    assert out.recursive_sequence_lengths() == [[3, 3], [1, 2, 2, 1, 0, 1]]


def test_beam_search_without_lod_is_a_clear_error():
    g = Given()
    ids, _ = layers.beam_search(g.ints(2, 1, high=9), g.floats(2, 1), None, g.floats(2, 3), 2, 1)
    with pytest.raises(ValueError, match=r"beam_search: scores is a plain tensor.*LoD"):
        g.run(ids)


def test_edit_distance_of_unequal_batches_is_a_clear_error():
    g = Given()
    distance, _ = layers.edit_distance(
        g.ints(3, 1, high=9, lod=[[1, 2]]), g.values([[1]], lod=[[1]])
    )
    with pytest.raises(ValueError, match="there are 2 input sequences, but 1 labels"):
        g.run(distance)


@pytest.mark.parametrize(("impute_finished", "sums"), [(False, [4, 12]), (True, [2, 12])])
def test_flags_lengths_and_frozen_states_follow_their_beams(impute_finished, sums):
    """At step 1 the second beam ends; at step 2 it overtakes the first, which must go on."""
    start, end, table = 0, 1, np.full((6, 6), 1e-9, "float32")
    table[start, [3, 2]] = 0.6, 0.4
    table[2, end] = table[3, 4] = table[5, end] = 1
    table[4, [5, 3, 2]] = 0.5, 0.25, 0.25

    class Bigrams(layers.RNNCell):
        def call(self, ids, total):
            logits = layers.gather(layers.assign(np.log(table)), ids)
            return logits, total + layers.cast(ids, "float32")

    g = Given("float32")
    ids, states, lengths = layers.dynamic_decode(
        layers.BeamSearchDecoder(Bigrams(), start, end, beam_size=2),
        g.values([0], "float32"),
        impute_finished=impute_finished,
        return_length=True,
    )
    ids, totals, finished, lengths = g.run(ids, states.cell_states, states.finished, lengths)
    assert ids[0].T.tolist() == [[2, end, end, end], [3, 4, 5, end]]
    assert lengths.tolist() == [[2, 4]] and finished.all()
    assert totals.tolist() == [sums]
