"""Whole programs with all passes on against all off: values, dtypes, LoDs and trained weights.

They mix loops of every kind with integers at their limits, LoDs and sizes given as tensors. The
tests take a share of the seeds. For any range of them:

    PYTHONPATH=tests python tests/passes/test_random_graphs.py 0 5000
"""

import contextlib
import random
import sys
import warnings

import numpy as np
import pytest
from random_draws import assert_agree, check_seeds, many_threads, time_limit
from random_steps import (
    INTEGER_MOVES,
    INTEGERS,
    SMOOTH,
    UNCHECKED_MOVES,
    WideStep,
    integer_near_a_limit,
)
from support import Given, flags, fresh_state, tensor_named

import fluidc as fluid
from fluidc import layers


class RandomGraph:
    """Each value in the step's pools has a row for each token of one batch of sequences."""

    def __init__(self, seed, dtype):
        self.random, self.given = random.Random(seed), Given(dtype, seed)
        self.choose, self.dtype = self.random.choice, dtype
        self.lod = self.choose([[[1]], [[1, 1]], [[3, 0, 1, 2]], [[2, 1], [1, 4, 1]]])
        self.rows, self.step = sum(self.lod[-1]), WideStep(seed, dtype)
        self.sequences = self.given.floats(self.rows, 5, lod=self.lod)
        step = self.step
        step.pool = [self.given.floats(self.rows, 6, lod=self.some_lod()), self.sequences]
        step.integers = [self.integers(self.rows, lod=self.some_lod()) for _ in range(2)]
        step.ids = self.given.ints(self.rows, 1, high=7, lod=self.some_lod())
        step.memory = self.given.floats(self.rows, 4, 6)

    def some_lod(self):
        return self.choose([self.lod, ()])

    def integers(self, *leading, lod=()):
        dtype, shape = self.choose(INTEGERS), (*leading, self.choose([1, 3, 9]))
        numbers = [
            integer_near_a_limit(self.choose, dtype, self.step.highest)
            for _ in range(np.prod(shape))
        ]
        return self.given.values(np.array(numbers, dtype).reshape(shape), dtype, lod)

    def build(self):
        """The results to fetch, of which the first is a float."""
        step, blocks = self.step, [name for name in vars(RandomGraph) if name.startswith("do_")]
        for _ in range(self.random.randint(1, 3)):
            step.pool.append(getattr(self, self.choose(blocks))())
        others = [self.choose(step.pool + step.integers) for _ in range(2)]
        return [step.pool[-1], step.integers[-1], *others]

    def inner_step(self, integers, ids, moves=None):
        moves = moves or self.choose(
            [None, SMOOTH + 6 * UNCHECKED_MOVES, SMOOTH + 9 * ["do_lookup"]]
        )
        inner = WideStep(self.random.random(), self.dtype, moves)
        inner.integers, inner.ids, inner.highest = integers, ids, self.step.highest
        inner.memory = self.step.memory
        return inner

    def as_sequences(self, x):
        return layers.lod_reset(x, self.sequences)

    def do_layers(self):
        outputs, _ = self.step(self.step.pool, [])
        return outputs[0]

    do_more_layers = do_still_more_layers = do_layers

    def do_padded_loop(self):
        given, outer, steps = self.given, self.step, self.choose([1, 2, 5])
        inputs = [given.floats(self.rows, steps, 5), self.integers(self.rows, steps)]
        inputs.append(given.ints(self.rows, steps, *self.choose([(), (1,)]), high=7))
        lengths = self.choose([None, given.ints(self.rows, high=steps + 1)])
        inner, context = self.inner_step([], None), outer.pick()

        class Cell(layers.RNNCell):
            def call(self, inputs, states):
                x, whole, inner.ids = inputs
                inner.integers = [outer.integers[0], whole]
                (output, _), (state,) = inner([x, context, states[1]], states[:1])
                return [output, inner.integers[-1]], [state, states[1]]

        first = [outer.pick(), outer.pick()]
        outputs, finals = layers.rnn(Cell(), inputs, first, lengths, False, outer.chance())
        outer.integers.append(layers.flatten(outputs[1], 1))
        outer.pool += finals
        return self.choose([layers.reduce_sum(outputs[0], 1), finals[0]])

    def do_two_directions(self):
        x = layers.stack([self.step.pick(3), self.step.pick(3)], 1)
        lengths = self.given.ints(self.rows, high=3)
        cells = [layers.GRUCell(4, dtype=self.dtype) for _ in range(2)]
        first = self.given.floats(self.rows, 4)
        finals = [layers.rnn(c, x, first, lengths, False, c is cells[1])[1] for c in cells]
        return layers.concat(finals, 1)

    def do_ragged_loop(self):
        outer, rnn, lod = self.step, layers.DynamicRNN(), self.lod[-1:]
        count = len(lod[0])
        x = layers.lod_reset(outer.pick(), target_lod=np.cumsum([0, *lod[0]]).tolist())
        whole, ids = (
            self.integers(self.rows, lod=lod),
            self.given.ints(self.rows, 1, high=7, lod=lod),
        )
        first, memory = self.given.floats(count, 6), self.given.floats(count, 2, 6)
        with rnn.block():
            x, whole, ids = map(rnn.step_input, (x, whole, ids))
            inner = self.inner_step([whole], ids)
            inner.memory = rnn.static_input(memory)
            states = [rnn.memory(first, need_reorder=outer.chance()) for _ in range(2)]
            (output, _), (state,) = inner([x, states[0]], states[1:])
            rnn.update_memory(states[0], states[0])
            rnn.update_memory(states[1], state)
            rnn.output(output, inner.integers[-1])
        output, whole = rnn()
        outer.integers.append(whole)
        return output

    def do_sequence_layer(self):
        x, reverse = self.as_sequences(self.step.pick()), self.step.chance()
        return self.choose(
            [
                lambda: layers.dynamic_gru(layers.fc(x, 12), 4, is_reverse=reverse),
                lambda: layers.dynamic_lstm(layers.fc(x, 8), 8, dtype=self.dtype)[0],
                lambda: layers.sequence_conv(x, 3, act="tanh"),
                lambda: layers.sequence_reverse(x),
            ]
        )()

    def do_while(self, moves=None):
        outer = self.step
        counter = self.choose(["int32", "int64"])
        start = min(integer_near_a_limit(self.choose, counter), np.iinfo(counter).max - 5)
        start = self.choose([0, 0, start])
        i, limit = (
            layers.fill_constant([1], counter, start + n) for n in (0, self.choose(range(5)))
        )
        inner = self.inner_step([], outer.ids, moves)

        def body(i, x, whole, context):
            inner.integers = [whole]
            _, (new_x,) = inner([first[0], context], [x])
            last = layers.expand(inner.whole(whole.dtype)[:, -1:], [1, whole.shape[1]])
            return layers.increment(i, in_place=False), new_x, last, context

        first = [self.given.floats(self.rows, 3), self.integers(self.rows)]
        # One with a LoD would not run natively.
        first.append(outer.pick() if outer.chance(0.2) else first[0])
        variables = [i, *map(layers.assign, first)]
        _, x, whole, context = layers.while_loop(lambda i, *_: i < limit, body, variables)
        outer.integers.append(whole)
        outer.pool.append(context)
        return x

    def do_while_of_integers(self):
        return self.do_while(INTEGER_MOVES[: self.choose([2, 3, 5, 6])])

    def do_branch(self):
        outer, x = self.step, self.step.pick()

        def branch():
            inner = self.inner_step(list(outer.integers), outer.ids)
            return inner(outer.pool, [x])[1][0]

        return layers.cond(self.given.values([outer.chance()], "bool"), branch, branch)

    def do_vocabulary(self):
        logits = layers.fc(self.step.pick(), 512)
        if self.step.chance():
            logits = layers.reshape(logits, [-1, self.choose([512, 512, self.step.size(512)])])
        loss = layers.softmax_with_cross_entropy(logits, self.step.ids)
        mask = self.given.values(self.given.rng.integers(2, size=(self.rows, 1)), self.dtype)
        return self.choose([loss, loss * mask, mask * loss])

    def do_convolution(self):
        image = layers.reshape(self.step.pick(18), [-1, 2, 3, 3])
        return layers.flatten(layers.conv2d(image, 2, 2, act=self.choose([None, "tanh"])), 1)


def built(seed, dtype):
    """A draw in the default program: its inputs, and what to fetch."""
    graph, program = RandomGraph(seed, dtype), fluid.default_main_program()
    program.random_seed = 7
    fetches = graph.build()
    if seed % 3:
        loss = layers.mean(layers.tanh(fetches[0]))
        loss += layers.mean(layers.fc(graph.sequences, 1))
    if seed % 3 == 1:
        sources = graph.given.differentiable + program.all_parameters()
        fetches += [g for g in fluid.gradients(loss, sources) if g is not None]
    if seed % 3 == 2:
        fluid.optimizer.Momentum(0.1, 0.9).minimize(loss)
    return graph.given, fetches


def results_and_weights(given, fetches, first_values):
    for name, value in first_values.items():
        tensor_named(name).set(value)
    fluid.global_scope().random_step = 0
    tensors = fluid.Executor().run(None, given.feed, fetches, return_numpy=False)
    return [(np.array(t), t.lod()) for t in tensors + list(map(tensor_named, first_values))]


def check_draw(seed):
    dtype, tolerance = ("float32", 3e-4) if seed % 5 < 2 else ("float64", 1e-6)
    with fresh_state(), time_limit(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        given, fetches = built(seed, dtype)
        given.start()
        program = fluid.default_main_program()
        stored = [variable for variable in program.list_vars() if variable.persistable]
        first_values = {v.name: np.array(tensor_named(v.name)) for v in stored}
        with flags(disable_passes="all"):
            plain = results_and_weights(given, fetches, first_values)
        optimized = results_and_weights(given, fetches, first_values)
        for variable, got, expected in zip(fetches + stored, optimized, plain, strict=True):
            assert got[1] == expected[1], f"the LoD of {variable.name}"
            assert_agree(variable, got[0], expected[0], tolerance, "@GRAD" in variable.name)


@pytest.mark.parametrize("first", range(0, 150, 15))
def test_random_graphs_agree_with_and_without_the_passes(first):
    with many_threads() if first % 2 else contextlib.nullcontext():
        for seed in range(first, first + 15):
            check_draw(seed)


if __name__ == "__main__":
    sys.exit(check_seeds(check_draw, range(*map(int, sys.argv[1:]))))
