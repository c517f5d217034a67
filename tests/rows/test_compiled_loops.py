"""The loop compiler against the general path, on cells composed at random."""

import random

import numpy as np
import pytest
from support import Given, flags, fresh_state, tensor_named

import fluidc as fluid
from fluidc import layers
from fluidc._kernels import threads
from fluidc._kernels.schedule import Schedule
from fluidc.rows.activations import ACTIVATIONS
from fluidc.rows.division import Costs, divide

POSITIVE_ONLY = ("log", "sqrt", "rsqrt", "reciprocal")
UNARY = sorted(set(ACTIVATIONS) & set(layers.__dict__) - {"clip", *POSITIVE_ONLY})


class RandomStep:
    """Applies randomly chosen layers to a pool of `[batch, width]` values."""

    def __init__(self, seed, dtype):
        self.random, self.dtype, self.pool, self.memory = random.Random(seed), dtype, [], None

    def pick(self, width=None):
        x = self.random.choice(self.pool[-4:] if self.random.random() < 0.6 else self.pool)
        return x if width in (None, x.shape[1]) else layers.fc(x, width)

    def width(self):
        return self.random.choice([1, 2, 3, 6, 17, 34, 70])

    def cube(self):
        rows, cols = self.random.choice([(2, 3), (3, 1), (1, 4), (5, 17)])
        return layers.reshape(self.pick(rows * cols), [-1, rows, cols])

    def flat(self, x):
        return layers.reshape(x, [0, int(np.prod(x.shape[1:]))])

    def do_fc(self):
        inputs = [self.pick() for _ in range(self.random.randint(1, 3))]
        return layers.fc(inputs, self.width(), act=self.random.choice([None, "tanh", "relu"]))

    def do_product_of_concat(self):
        x, width = layers.concat([self.pick(), self.pick()], 1), self.width()
        flip = self.random.random() < 0.5
        shape = [x.shape[1], width][:: -1 if flip else 1]
        weight = layers.create_parameter(shape, self.dtype)
        again = layers.matmul(layers.tanh(x), weight, transpose_y=flip)
        return layers.matmul(x, weight, transpose_y=flip, alpha=0.5) + again

    def do_activation(self):
        name = self.random.choice([*UNARY, *POSITIVE_ONLY])
        x = layers.tanh(self.pick())
        return getattr(layers, name)(x + 2 if name in POSITIVE_ONLY else x)

    def do_binary(self):
        name, x = self.random.choice(["add", "sub", "mul", "div", "max", "min", "pow"]), self.pick()
        y = self.random.choice(
            [
                lambda: self.pick(x.shape[1]),
                lambda: self.pick(1),
                lambda: layers.create_parameter([x.shape[1]], self.dtype),
                lambda: layers.create_parameter([1], self.dtype),
            ]
        )()
        if name in ("div", "pow"):
            x, y = layers.sigmoid(x) + 1, layers.sigmoid(y) + 1
        return getattr(layers, "elementwise_" + name)(x, y)

    def do_blend(self):
        gate = layers.sigmoid(self.pick())
        first, second = self.pick(gate.shape[1]), layers.tanh(self.pick(gate.shape[1]))
        self.pool += [gate, second]
        return gate * first + (1 - gate) * second

    def do_concat(self):
        return layers.concat([self.pick() for _ in range(3)], -1)

    def do_split(self):
        parts = layers.split(layers.sigmoid(self.pick(6)), self.random.choice([2, [1, 3, 2]]), 1)
        self.pool += parts
        return parts[0]

    def do_slices(self):
        x = self.pick(17)
        return x[:, 1:9] * x[:, 4:12]

    def do_softmax(self):
        softmax = self.random.choice([layers.softmax, layers.log_softmax])
        return self.flat(softmax(self.cube(), axis=self.random.choice([1, 2])))

    def do_layer_norm(self):
        x = self.random.choice([self.cube, lambda: self.pick(6)])()
        return self.flat(layers.layer_norm(x, begin_norm_axis=len(x.shape) - 1, epsilon=0.1))

    def do_reduce(self):
        reduce = getattr(layers, "reduce_" + self.random.choice(["sum", "mean", "max", "min"]))
        return self.flat(reduce(self.cube(), self.random.choice([1, -1, [1, 2]]), keep_dim=True))

    def do_rearrange(self):
        x = self.cube()
        x = layers.concat([x, layers.expand(x, [1, 1, 2])], 2)[:, :, 1:]
        x = layers.transpose(layers.stack([x, x * x], 1), [0, 2, 1, 3])
        return layers.fc(x, 3)

    def do_batched_products(self):
        x = self.cube()
        flip = self.random.random() < 0.5
        gram = layers.matmul(x, layers.tanh(x), flip, not flip, alpha=0.3)
        return layers.fc(layers.fc(gram, self.random.choice([1, 3]), num_flatten_dims=2), 3)

    def do_attention(self):
        query = layers.unsqueeze(self.pick(self.memory.shape[2]), [1])
        if self.random.random() < 0.5:
            scores = layers.matmul(query, self.memory, transpose_y=True)
            masked = layers.elementwise_add(layers.transpose(scores, [1, 0, 2]), self.pick(4))
            weights = layers.softmax(layers.transpose(masked, [1, 0, 2]))
            return layers.squeeze(layers.matmul(weights, self.memory), [1])
        scores = layers.fc(layers.tanh(self.memory + query), 1, num_flatten_dims=2)
        weights = layers.softmax(layers.squeeze(scores, [2]))
        return layers.reduce_sum(layers.elementwise_mul(self.memory, weights, axis=0), 1)

    def do_dropout(self):
        how = self.random.choice(["upscale_in_train", "downgrade_in_infer"])
        is_test = self.random.random() < 0.2
        return layers.dropout(self.pick(), 0.3, is_test, dropout_implementation=how)

    def do_stop_gradient(self):
        x = layers.tanh(self.pick())
        x.stop_gradient = True
        return x

    def do_gru(self):
        h = self.pick()
        return layers.GRUCell(h.shape[1], dtype=self.dtype)(self.pick(), h)[0]

    def do_lstm(self):
        h = self.pick()
        _, (h, c) = layers.LSTMCell(h.shape[1], dtype=self.dtype)(
            self.pick(), [h, self.pick(h.shape[1])]
        )
        self.pool.append(c)
        return h

    def __call__(self, inputs, states):
        self.pool = [*inputs, *states]
        moves = [getattr(self, name) for name in dir(self) if name.startswith("do_")]
        for _ in range(self.random.randint(1, 7)):
            self.pool.append(self.random.choice(moves)())
        new_states = [self.pick(state.shape[1]) for state in states]
        new_states = [s if self.random.random() < 0.3 else layers.tanh(s) for s in new_states]
        return [self.pool[-1], self.pick()], new_states


def padded_loop(given, step, choose):
    batch, steps, time_major = choose([1, 3, 6, 17]), choose([1, 4, 30]), choose([False, True])
    leading = (steps, batch) if time_major else (batch, steps)
    x, ids = given.floats(*leading, 5), given.ints(*leading, high=7)
    states = [given.floats(batch, choose([1, 6, 17])) for _ in range(choose([1, 2]))]
    lengths = choose([None, given.ints(batch, high=steps + 1)])
    step.memory = given.floats(batch, 4, 6)

    class Cell(layers.RNNCell):
        def call(self, inputs, states):
            word = fluid.embedding(inputs[1], [7, 3], dtype=given.dtype)
            return step([inputs[0], word], states)

    outputs, finals = layers.rnn(
        Cell(), [x, ids], states, lengths, time_major, choose([False, True])
    )
    return choose([outputs + finals, outputs[:1], finals])


def ragged_loop(given, step, choose):
    lengths = [choose([0, 1, 2, 5, 40]) for _ in range(choose([0, 4, 9]))] + [3]
    x = given.floats(sum(lengths), 5, lod=[lengths])
    memory, row = given.floats(len(lengths), 4, 6), given.floats(len(lengths), 2)
    initial = given.floats(len(lengths), 6)
    rnn = layers.DynamicRNN()
    with rnn.block():
        inputs = [rnn.step_input(x), rnn.static_input(row)]
        step.memory = rnn.static_input(memory)
        states = [
            rnn.memory(initial, need_reorder=choose([False, True])),
            rnn.memory(shape=[3], value=0.5, dtype=given.dtype),
        ]
        outputs, new_states = step(inputs, states)
        for old, new in zip(states, new_states, strict=True):
            rnn.update_memory(old, new)
        rnn.output(*outputs)
    return rnn()


def results_of(build, seed, dtype, disabled):
    with fresh_state(), flags(disable_passes=disabled):
        given = Given(dtype, seed)
        fluid.default_main_program().random_seed = 7
        outputs = build(given, RandomStep(seed, dtype), random.Random(seed).choice)
        forward = given.run(*outputs)
        loss = layers.sums([layers.reduce_sum(layers.sin(output)) for output in outputs])
        sources = given.differentiable + fluid.default_main_program().all_parameters()
        fetches = outputs + [g for g in fluid.gradients(loss, sources) if g is not None]
        return forward + given.run(*fetches), fluid.Executor().explain(None, given.feed, fetches)


def assert_paths_agree(build, seed, dtype, tolerance):
    compiled, report = results_of(build, seed, dtype, "")
    general, _ = results_of(build, seed, dtype, "all")
    assert ": compiled" in report, report.partition("After the passes")[0]
    for got, expected in zip(compiled, general, strict=True):
        assert got.dtype == expected.dtype
        scale = np.abs(expected).max(initial=1)
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize("build", [padded_loop, ragged_loop])
@pytest.mark.parametrize("seed", range(60))
def test_random_cell_agrees_with_the_general_path(build, seed, thread_count):
    assert_paths_agree(build, seed, "float64", 1e-6)


@pytest.mark.parametrize("build", [padded_loop, ragged_loop])
@pytest.mark.parametrize("seed", range(100, 104))
def test_random_cell_in_float32_on_each_variant(build, seed, kernel_variant):
    assert_paths_agree(build, seed, "float32", 3e-4)


@pytest.mark.parametrize("count", [8, 32, 64])
def test_many_threads_get_equal_shares_of_a_ragged_batch(count):
    lengths = np.clip(np.random.default_rng(0).gamma(1.9, 8.6, 512).astype("int64") + 1, 1, 100)
    starts = np.concatenate([[0], np.cumsum(lengths)])
    schedule = Schedule(512, starts[-1], lengths, starts, 0, False, count, count)
    tokens, steps = np.array(schedule.work_per_part()).T
    assert len(tokens) == count and tokens.sum() == lengths.sum()
    shares = tokens + steps
    assert max(shares) <= 1.03 * np.mean(shares)


@pytest.mark.parametrize("count", [8, 32, 64])
def test_work_is_divided_by_sequence_or_by_column(count):
    narrow, wide = Costs(1000, 750, 4), Costs(63000, 126000, 4)
    fluid.set_num_threads(count)
    try:
        assert divide(narrow, 512, 512 * 32, 32) == (count, count)
        assert divide(wide, 2, 64, 32) == (1, count)
        assert divide(Costs(20, 10, 4), 1, 32, 32) == (1, 1)
    finally:
        fluid.set_num_threads(None)


@pytest.mark.parametrize("count", [8, 32, 64])
@pytest.mark.parametrize("batch", [1, 3, 70])
def test_many_threads_give_the_results_of_one(count, batch):
    given = Given("float32")
    x, lengths = given.floats(batch, 5, 40), given.ints(batch, high=6)
    outputs, _ = layers.rnn(layers.LSTMCell(100), x, sequence_length=lengths)
    _, state = layers.rnn(layers.GRUCell(70), outputs, sequence_length=lengths, is_reverse=True)
    pairs = fluid.append_backward(layers.reduce_sum(layers.fc(state, 200, act="tanh")))
    fetches = [state, x.grad_name, *(gradient for _, gradient in pairs)]
    previous = threads.set_smallest_part(1)
    try:
        fluid.set_num_threads(1)
        expected = given.run(*fetches)
        fluid.set_num_threads(count)
        first, second = given.run(*fetches), given.run(*fetches)
    finally:
        fluid.set_num_threads(None)
        threads.set_smallest_part(previous)
    for got, again, wanted in zip(first, second, expected, strict=True):
        np.testing.assert_array_equal(got, again)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max(initial=1))


def test_help_from_a_finished_thread_changes_no_bit(kernel_variant):
    given = Given("float32")
    # One thread's share is far longer than the others', so they are soon free to help it.
    x, lengths = given.floats(13, 60, 24), fluid.data("lengths", [13], "int64")
    given.feed["lengths"] = np.array([60] * 5 + [9] * 8)
    outputs, _ = layers.rnn(layers.LSTMCell(72), x, sequence_length=lengths)
    pairs = fluid.append_backward(layers.reduce_sum(layers.sin(outputs)))
    fetches = [outputs, *(gradient for _, gradient in pairs)]
    first = given.run(*fetches)
    for _ in range(10):
        for got, expected in zip(given.run(*fetches), first, strict=True):
            np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("cell", [layers.GRUCell, layers.LSTMCell])
def test_a_nan_weight_shows_in_the_first_step_from_a_state_of_zeros(kernel_variant, cell):
    given = Given("float32")
    outputs, _ = layers.rnn(cell(19), given.floats(5, 1, 3))
    given.start()
    for parameter in fluid.default_main_program().all_parameters():
        if len(parameter.shape) == 2:
            weight = np.array(tensor_named(parameter.name))
            weight[3:] = np.nan
            tensor_named(parameter.name).set(weight)
    assert np.isnan(given.run(outputs)[0]).all()
