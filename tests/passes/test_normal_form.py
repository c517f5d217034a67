"""Loops as Paddle spells them become plain ones, with the same values and gradients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from saved_models import PADDLE_MODELS
from support import Given, check_gradients, flags

import fluidc as fluid
from fluidc import layers


def optimized(given, fetches):
    return fluid.Executor().explain(None, given.feed, fetches).partition("After the")[2]


def with_gradients(given, outputs):
    loss = layers.sums([layers.reduce_sum(layers.sin(x)) for x in outputs if "float" in str(x)])
    sources = given.differentiable + fluid.default_main_program().all_parameters()
    return [*outputs, *(d for d in fluid.gradients(loss, sources) if d is not None)]


def assert_as_without_passes(given, fetches):
    found = given.tensors(*fetches)
    with flags(disable_passes="all"):
        for got, expected in zip(found, given.tensors(*fetches), strict=True):
            assert got.lod() == expected.lod()
            assert_allclose(np.array(got), np.array(expected), atol=1e-12)


def number(value):
    return layers.fill_constant([1], "int64", value)


def by_rank_table(given, variation):
    x, context = given.floats(7, 2, lod=[[2, 4, 1]]), given.floats(3, 2)
    table = layers.lod_rank_table(x)
    steps, limit, i = (
        layers.lod_tensor_to_array(x, table),
        layers.max_sequence_len(table),
        number(0),
    )
    ranked = layers.reorder_lod_tensor_by_rank(context, table)
    first = {"sorted": context, "spare rows": given.floats(5, 2)}.get(variation, ranked)
    states, outputs = layers.array_write(first, i), layers.create_array("float64")
    running = i < limit
    with layers.While(running).block():
        read = layers.array_read(states, i)
        read.stop_gradient = variation == "stopped"
        parts = [layers.shrink_memory(y, i, table) for y in (read, ranked)]
        new = layers.fc([layers.array_read(steps, i), *parts], 2, act="tanh")
        if variation == "reads the time":
            new = new * layers.cast(i, "float64")
        layers.array_write(new, i, outputs)
        layers.array_write(new, layers.increment(i), states)
        layers.less_than(i, limit, cond=running)
    last = [layers.array_read(states, i)] if variation == "last state" else []
    return [layers.array_to_lod_tensor(outputs, table), *last]


SCANS, OTHER_FORMS = ["plain", "sorted", "spare rows"], ["stopped", "reads the time", "last state"]


@pytest.mark.parametrize("variation", SCANS + OTHER_FORMS)
def test_a_loop_over_a_rank_table(variation):
    given = Given()
    fetches = with_gradients(given, by_rank_table(given, variation))
    assert ("= scan_grad(" in optimized(given, fetches)) == (variation in SCANS)
    assert_as_without_passes(given, fetches)


def with_arrays(given, steps, variation=""):
    i, limit = number(variation == "from 1"), number(steps)
    states, outputs = layers.array_write(given.floats(2, 3), i), layers.create_array("float64")
    running = i < limit
    with layers.While(running).block():
        new = layers.fc(layers.array_read(states, i), 3, act="tanh")
        layers.array_write(new * 2, i - 1 if variation == "from 1" else i, outputs)
        layers.array_write(new, layers.increment(i), states)
        layers.less_than(i, limit, cond=running)
    stacks = [layers.tensor_array_to_tensor(outputs, axis, use_stack=True) for axis in (0, -1)]
    fetches = [layers.array_read(states, i), layers.array_length(outputs), *(s[0] for s in stacks)]
    if variation == "earlier items":
        fetches += layers.array_read(states, number(1)), layers.array_read(outputs, number(1))
    return fetches + [stacks[0][1]] * (variation == "sizes")


@pytest.mark.parametrize("variation", ["", "from 1", "earlier items", "sizes"])
def test_arrays_at_the_counter_leave_the_loop(variation):
    given = Given()
    outputs = with_arrays(given, 4, variation)
    assert ("write_to_array(" in optimized(given, outputs)) == bool(variation)
    assert_as_without_passes(given, outputs)
    assert_as_without_passes(given, with_gradients(given, outputs))


def test_a_stack_has_a_gradient():
    given = Given()
    check_gradients(given, with_arrays(given, 3)[2:])


def test_without_a_step_there_is_a_state_but_no_stack():
    given = Given()
    state, length, stack, _ = with_arrays(given, 0)
    assert_as_without_passes(given, [state, length])
    with pytest.raises(fluid.core.EnforceNotMet, match=r"array .*is empty"):
        given.run(stack)


def test_paddles_masks_become_lengths():
    exe = fluid.Executor()
    program, _, targets = fluid.io.load_inference_model(
        PADDLE_MODELS / "varied_loops", exe, params_filename="params"
    )
    graph = exe.explain(program, fetch_list=targets).partition("After the")[2]
    assert graph.count("Lengths=lengths") == 3
    assert "sequence_mask" not in graph and "while_loop" not in graph
