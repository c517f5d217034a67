"""What `dynamic_decode` does beyond the cases recorded from Fluid."""

import numpy as np
import pytest
from support import Given, flags, fresh_state, tensor_named

import fluidc as fluid
from fluidc import layers


class OwnHelper(layers.TrainingHelper):
    """A subclass takes the general loop."""


def teacher_forced(helper, lengths, time_major=False, **options):
    """The operator types, and all results and gradients."""
    with fresh_state():
        g, batch = Given(), len(lengths)
        x, initial = g.floats(*((5, batch) if time_major else (batch, 5)), 3), g.floats(batch, 4)
        decoder = layers.BasicDecoder(
            layers.GRUCell(4, dtype="float64"),
            helper(x, g.values(lengths, "int32"), time_major),
            lambda hidden: layers.fc(hidden, 6),
        )
        outputs, state, steps = layers.dynamic_decode(
            decoder, initial, return_length=True, **options
        )
        loss = layers.reduce_sum(layers.sin(outputs.cell_outputs)) + layers.reduce_sum(state)
        program = fluid.default_main_program()
        gradients = fluid.gradients(loss, [x, initial, *program.all_parameters()])
        return {op.type for op in program.global_block().ops}, g.run(
            *outputs, state, steps, *gradients
        )


@pytest.mark.parametrize("impute_finished", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"max_step_num": 1}, {"time_major": True}, {"pad_finished": True}]
)
def test_teacher_forcing_as_a_recurrence_equals_the_general_loop(options, impute_finished):
    options = {"lengths": [2, 0, 4, 3], "impute_finished": impute_finished, **options}
    fast_types, fast = teacher_forced(layers.TrainingHelper, **options)
    general_types, general = teacher_forced(OwnHelper, **options)
    assert "while" in general_types - fast_types
    for found, expected in zip(fast, general, strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("helper", [layers.TrainingHelper, OwnHelper])
def test_teacher_forcing_refuses_a_length_beyond_the_inputs(helper):
    with pytest.raises(ValueError, match="gather"):
        teacher_forced(helper, [6, 1])


class FixedLogits(layers.RNNCell):
    def call(self, inputs, logits):
        return logits, logits


def sampled(probabilities, **options):
    """A runner, and ids `[500, 8]` that never reach the end token."""
    g = Given("float32")
    helper = layers.SampleEmbeddingHelper(lambda ids: ids, g.values([0] * 500), 9, **options)
    logits = g.values(np.log([probabilities] * 500), "float32")
    decoder = layers.BasicDecoder(FixedLogits(), helper)
    return g, layers.dynamic_decode(decoder, logits, max_step_num=7)[0].sample_ids


@pytest.mark.parametrize("seed", [None, 5])
def test_sampling_follows_the_tempered_distribution_anew_at_each_step(seed):
    fluid.default_main_program().random_seed = 1
    g, ids = sampled([0.1, 0.9], softmax_temperature=2.0, seed=seed)
    [first], [second] = g.run(ids), g.run(ids)
    assert first.shape == (500, 8)
    assert first.mean() == pytest.approx(0.75, abs=0.03)
    assert np.mean(first[:, 1:] == first[:, :-1]) == pytest.approx(0.75**2 + 0.25**2, abs=0.04)
    assert np.array_equal(first, second) == (seed is not None)


def test_states_that_trade_places_and_inits_that_stay_untouched():
    class Swapping(layers.Decoder):
        def initialize(self, inits):
            return inits[0], inits, inits[0] < 0

        def step(self, time, inputs, states):
            return inputs, states[::-1], states[1], inputs < 0

    g = Given()
    inits = [g.values([1]), g.values([2])]
    outputs, states = layers.dynamic_decode(Swapping(), inits, max_step_num=2, is_test=True)
    found = [value.tolist() for value in g.run(outputs, *states, *inits)]
    assert found == [[[1, 2, 1]], [2], [1], [1], [2]]


def test_beam_search_of_an_empty_batch():
    g = Given()
    ids, _ = layers.dynamic_decode(layers.BeamSearchDecoder(FixedLogits(), 0, 1, 3), g.floats(0, 5))
    assert g.run(ids)[0].shape == (0, 1, 3)


def test_an_end_token_outside_the_vocabulary():
    g = Given()
    ids, _ = layers.dynamic_decode(layers.BeamSearchDecoder(FixedLogits(), 0, 5, 3), g.floats(2, 5))
    with pytest.raises(ValueError, match=r"end_token must be in \[0, 5\)"):
        g.run(ids)


class NextWord(layers.RNNCell):
    """The logits are the last word's embedding, plus a state that fades."""

    def call(self, word, state):
        return word + state, state * 0.5


def plain_beam_search(table, bias, size, penalty, steps):
    """The best `(log-probability, words)` pairs. Words start from 0, and end with 1."""
    beams = [(0.0, [])]
    for step in range(steps):
        candidates = []
        for total, words in beams:
            if words[-1:] == [1]:
                candidates.append((total, words))
                continue
            logits = table[words[-1] if words else 0] + bias / 2**step
            scores = logits - np.log(np.exp(logits).sum())
            candidates += [(total + score, [*words, word]) for word, score in enumerate(scores)]
        candidates.sort(key=lambda beam: -beam[0] / ((5 + len(beam[1])) / 6) ** penalty)
        beams = candidates[:size]
    return beams


@pytest.mark.parametrize("disabled", ["", "all"])
def test_a_length_penalty_ranks_as_a_plain_search_does(disabled):
    g, total_lengths = Given(), []
    biases = g.floats(6, 5)

    def embed(ids):
        return fluid.embedding(ids, [5, 5], param_attr="table", dtype="float64")

    decoders = [layers.BeamSearchDecoder(NextWord(), 0, 1, 3, embed, None, p) for p in (0, 0.6, 2)]
    searches = [layers.dynamic_decode(decoder, biases, 7) for decoder in decoders]
    g.start()
    table = np.array(tensor_named("table")) * 3 + np.eye(5)[1]
    tensor_named("table").set(table)
    for decoder, (ids, final) in zip(decoders, searches, strict=True):
        assert ": compiled\n" in fluid.Executor().explain(None, g.feed, [ids])
        with flags(disable_passes=disabled):
            rows, ids, totals, lengths = g.run(biases, ids, final.log_probs, final.lengths)
        for row, bias in enumerate(rows):
            expected = plain_beam_search(table, bias, 3, np.float32(decoder.length_penalty), 8)
            for beam, (total, words) in enumerate(expected):
                assert ids[row, : lengths[row, beam], beam].tolist() == words
                assert totals[row, beam] == pytest.approx(total, rel=1e-12)
        total_lengths.append(lengths.sum())
    assert total_lengths[0] < total_lengths[2]


@pytest.mark.parametrize("penalty", [-1, float("nan"), 99, "1", None])
def test_a_bad_length_penalty(penalty):
    with pytest.raises(ValueError, match="length_penalty must be a number from 0"):
        layers.BeamSearchDecoder(FixedLogits(), 0, 1, 3, length_penalty=penalty)


def test_beam_search_refuses_to_pad():
    decoder = layers.BeamSearchDecoder(FixedLogits(), 0, 1, 3)
    with pytest.raises(ValueError, match="pad_finished"):
        layers.dynamic_decode(decoder, Given().floats(2, 5), pad_finished=True)
