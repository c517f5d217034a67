"""Operators as native tasks against node by node: at two sizes with one trace, and when empty."""

import numpy as np
import pytest
from gradient_samples import all_samples
from support import Given, flags, python_nodes

import fluidc as fluid
from fluidc import layers

RAGGED = [[0, 3, 1, 0, 4]]


def viterbi(g, emission, label=None, length=None):
    layers.create_parameter([5, 3], g.dtype, "moves")
    return layers.crf_decoding(emission, fluid.ParamAttr("moves"), label, length)


def distances(g):
    guesses, references = (
        g.ints(8, 1, high=3, lod=RAGGED),
        g.ints(9, 1, high=3, lod=[[1, 2, 3, 3, 0]]),
    )
    return layers.edit_distance(guesses, references, normalized=False)


def padded_to_the_longest(g):
    filler = layers.fill_constant([3], g.dtype, 2)
    return layers.sequence_pad(g.floats(8, 3, lod=RAGGED), filler)


def pooled_after_unpadding(g):
    rows = layers.sequence_unpad(g.floats(3, 4, 2), g.values([2, 0, 4]))
    return layers.sequence_pool(layers.sequence_reverse(rows), "sqrt")


def traced_back(g):
    ids, parents = (layers.transpose(g.ints(2, 4, 3, high=3), [1, 0, 2]) for _ in range(2))
    return layers.gather_tree(ids, parents)


def padded_ctc(g):
    lengths = {"input_length": g.values([5, 0, 3]), "label_length": g.values([2, 0, 1])}
    logits = layers.transpose(g.floats(3, 5, 4), [1, 0, 2])
    return layers.warpctc(logits, g.values([[1, 1], [0, 0], [3, 0]]), 0, True, **lengths)


# Those that the gradient samples lack, or have only in a form whose batch cannot grow.
FURTHER_SAMPLES = {
    "viterbi": lambda g: viterbi(g, g.floats(8, 3, lod=RAGGED)),
    "padded viterbi with labels": lambda g: viterbi(
        g, g.floats(3, 4, 3), g.ints(3, 4, high=3), g.values([2, 0, 4])
    ),
    "edit_distance": distances,
    "padded ctc": padded_ctc,
    "pad to the longest": padded_to_the_longest,
    "pool after unpadding": pooled_after_unpadding,
    "mask": lambda g: layers.sequence_mask(g.values([2, 0, 4], "int32"), dtype=g.dtype),
    "mask with maxlen": lambda g: layers.sequence_mask(g.values([[2], [7]]), 5),
    "enumerate": lambda g: layers.sequence_enumerate(g.ints(8, 1, high=9, lod=RAGGED), 3, 7),
    "lod of another": lambda g: layers.lod_reset(g.floats(8, 2), g.floats(8, 1, lod=RAGGED)),
    "gather_tree": traced_back,
    "argmax": lambda g: [layers.argmax(g.floats(3, 4, 5), axis) for axis in (0, 1, -1)],
    "argmin": lambda g: [layers.argmin(g.ints(3, 4, high=3), 1), layers.argmin(g.floats(4))],
    "accuracy": lambda g: layers.accuracy(g.floats(6, 4), g.ints(6, 1, high=4), k=2),
    "positions in sequences": lambda g: layers.add_position_encoding(
        g.floats(8, 4, lod=RAGGED), 0.5, 2.0
    ),
}
SAMPLES = all_samples() | FURTHER_SAMPLES

# Python runs an operator of these, though all are declared native.
PARTLY_IN_PYTHON = {
    "extras.im2sequence": "its LoD is made in Python",
    "mathematics.clip_by_norm": "its gradient looks at the norm",
    "mathematics.clip_by_norm within the norm": "its gradient looks at the norm",
    "shaping.concat": "its axis is in a tensor",
    "recurrences.select_input": "it needs its mask as a plain number",
    "recurrences.nested sequences": "a loop over sequences of sequences is not compiled",
    "recurrences.loop in a loop": "the outer loop is not compiled",
}


def fed(rows, levels):
    return fluid.create_lod_tensor(rows, levels, fluid.CPUPlace())


def repeated(tensor, times):
    levels = [level * times for level in tensor.recursive_sequence_lengths()]
    return fed(
        np.concatenate([np.array(tensor)] * max(times, 1))[: times * tensor.shape()[0]], levels
    )


def with_empty_sequences(tensor):
    levels = tensor.recursive_sequence_lengths()
    return fed(np.array(tensor)[:0], [*levels[:-1], [0] * len(levels[-1])]) if levels else tensor


def outcome_of(feed, fetches):
    """The arrays and their LoDs, or the error's message. It leaves the scope as it was."""
    with fluid.scope_guard(copy_of_scope()):
        try:
            tensors = fluid.Executor().run(None, feed, fetches, return_numpy=False)
        except fluid.core.EnforceNotMet as error:
            return str(error)
    return [(np.array(tensor), tensor.lod()) for tensor in tensors]


def copy_of_scope():
    scope = fluid.Scope()
    for variable in fluid.default_main_program().list_vars():
        if variable.persistable and (found := fluid.global_scope().find_var(variable.name)):
            scope.var(variable.name).get_tensor().set(np.array(found.get_tensor()))
    return scope


def assert_as_node_by_node(found, feed, fetches):
    with flags(disable_passes="fuse_steps"):
        expected = outcome_of(feed, fetches)
    if isinstance(found, str) or isinstance(expected, str):
        assert found == expected
        return
    for (array, lod), (expected_array, expected_lod) in zip(found, expected, strict=True):
        np.testing.assert_allclose(array, expected_array, rtol=1e-9, atol=1e-12, strict=True)
        assert lod == expected_lod


def with_gradients(given, outputs):
    outputs = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    trained = [p for p in fluid.default_main_program().all_parameters() if p.trainable]
    targets = [layers.sin(out) for out in outputs if out.dtype == fluid.core.VarDesc.VarType.FP64]
    sources = given.differentiable + trained
    gradients = fluid.gradients(targets, sources) if targets and sources else []
    return outputs + [gradient for gradient in gradients if gradient is not None]


@pytest.mark.parametrize("name", SAMPLES)
def test_tasks_give_what_the_nodes_give(name, compilations):
    given = Given()
    fetches = with_gradients(given, SAMPLES[name](given))
    given.start()
    tensors = given.feed.items()
    double, triple, none = ({key: repeated(t, times) for key, t in tensors} for times in (2, 3, 0))

    with python_nodes() as nodes:
        found = outcome_of(double, fetches)
    can_grow = not isinstance(found, str)
    if can_grow:
        traces = len(compilations)
        found = outcome_of(triple, fetches)
        assert len(compilations) == traces
    else:
        assert name not in FURTHER_SAMPLES, found
        with python_nodes() as nodes:
            found = outcome_of(given.feed, fetches)
    assert_as_node_by_node(found, triple if can_grow else given.feed, fetches)
    if all(node.op.native for node in nodes) and name not in PARTLY_IN_PYTHON:
        assert nodes == []

    assert_as_node_by_node(outcome_of(none, fetches), none, fetches)
    if any(tensor.lod() for _, tensor in tensors):
        empty = {key: with_empty_sequences(tensor) for key, tensor in tensors}
        assert_as_node_by_node(outcome_of(empty, fetches), empty, fetches)
