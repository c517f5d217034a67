"""Steps composed at random from every operator that compiles, nested in any order."""

import random

import numpy as np

from fluidc import layers
from fluidc.fluid_api.layers.builder import emit
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES
from fluidc.layer_helper import LayerHelper

UNARY = """abs acos asin atan brelu ceil cos elu erf exp floor gelu hard_shrink hard_sigmoid
    hard_swish leaky_relu log log1p logsigmoid mish reciprocal relu relu6 round rsqrt selu sigmoid
    sign sin soft_relu softplus softshrink softsign sqrt square stanh swish tanh tanh_shrink
    thresholded_relu assign zeros_like ones_like""".split()  # noqa: SIM905
ARITHMETIC = ["add", "sub", "mul", "div", "max", "min", "pow", "mod", "floordiv"]
COMPARISONS = ["equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal"]
# Spellings of one gate.
BLENDS = [
    lambda z, a, b: z * a + (1 - z) * b,
    lambda z, a, b: b * (1 - z) + a * z,
    lambda z, a, b: b + z * (a - b),
    lambda z, a, b: a - (1 - z) * (a - b),
    lambda z, a, b: layers.sums([z * a, b, -(z * b)]),
]


class RandomStep:
    """Applies randomly chosen layers to a pool of `[batch, width]` values."""

    def __init__(self, seed, dtype, moves=None):
        self.random, self.dtype, self.pool, self.memory = random.Random(seed), dtype, [], None
        self.moves = moves or MOVES
        self.choose = self.random.choice

    def __call__(self, inputs, states):
        self.pool = [*inputs, *states]
        for _ in range(self.random.randint(1, 7)):
            self.pool.append(getattr(self, self.choose(self.moves))())
        new_states = [self.pick(state.shape[1]) for state in states]
        new_states = [s if self.chance(0.3) else layers.tanh(s) for s in new_states]
        return [self.pool[-1], self.pick()], new_states

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def pick(self, width=None):
        x = self.choose(self.pool[-3:] if self.chance(0.7) else self.pool)
        if width in (None, x.shape[1]):
            return x
        if self.chance():
            return layers.fc(x, width)
        # Unlike a product, this keeps zeros and infinities as they are.
        return layers.expand(x, [1, -(-width // x.shape[1])])[:, :width]

    def pair(self):
        x = self.pick()
        return x, x if self.chance(0.2) else self.pick(x.shape[1])

    def width(self):
        return self.choose([1, 2, 3, 6, 17, 34, 70])

    def cube(self, sizes=None):
        rows, cols = sizes or self.choose([(2, 3), (3, 1), (1, 4), (5, 17)])
        return layers.reshape(self.pick(rows * cols), [-1, rows, cols])

    def any_tensor(self):
        return self.cube() if self.chance() else self.pick()

    def axis(self, x):
        return self.choose([-1, *range(1, len(x.shape))])

    def flat(self, x):
        if self.chance():
            return layers.flatten(x, 1)
        return layers.reshape(x, [0, int(np.prod(x.shape[1:]))])

    def real(self, x):
        return layers.cast(x, self.dtype)

    def parameter(self, *shape):
        return layers.create_parameter(shape, self.dtype)

    def operator(self, type, inputs, shape, output="Out", **attrs):
        """One that no layer builds, but that Paddle's models have."""
        helper = LayerHelper(type)
        out = helper.create_variable_for_type_inference(self.dtype)
        helper.append_op(type=type, inputs=inputs, outputs={output: out}, attrs=attrs)
        out.shape = tuple(shape)
        return out

    def condition(self, width):
        x = self.pick(width)
        return getattr(layers, self.choose(COMPARISONS))(x, self.pick(self.choose([width, 1])))

    def do_fc(self):
        inputs = [self.pick() for _ in range(self.random.randint(1, 3))]
        return layers.fc(inputs, self.width(), act=self.choose([None, "tanh", "relu", "swish"]))

    def do_product_of_concat(self):
        x, width, flip = layers.concat(list(self.pair()), 1), self.width(), self.chance()
        weight = self.parameter(*[x.shape[1], width][:: -1 if flip else 1])
        again = layers.matmul(layers.tanh(x), weight, transpose_y=flip)
        return layers.matmul(x, weight, transpose_y=flip, alpha=0.5) + again

    def do_activation(self):
        return getattr(layers, self.choose(UNARY))(self.pick())

    do_another_activation = do_a_third_activation = do_a_fourth_activation = do_activation

    def do_activation_with_settings(self):
        x = self.pick()
        return self.choose(
            [
                lambda: layers.gelu(x, approximate=True),
                lambda: layers.pow(x, self.choose([-2, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3])),
                lambda: layers.clip(x, -0.5, 1),
                lambda: layers.scale(x, self.choose([0, -2]), 0.5, self.chance()),
                lambda: layers.prelu(x, self.choose(["all", "channel", "element"])),
                lambda: layers.mish(x, self.choose([-1, 0.75])),
                lambda: layers.full_like(x, 0.5, dtype=self.dtype),
                lambda: layers.fill_constant_batch_size_like(x, [-1, 3], self.dtype, -1),
                lambda: self.operator("rnn_memory_helper", {"X": x}, x.shape),
            ]
        )()

    def do_gate_itself(self):
        x = self.pick()
        return x * getattr(layers, self.choose(["sigmoid", "tanh", "exp"]))(x)

    def do_arithmetic(self):
        x, y = self.pair()
        others = [y, self.pick(1), self.parameter(x.shape[1]), self.parameter(1)]
        return getattr(layers, "elementwise_" + self.choose(ARITHMETIC))(x, self.choose(others))

    def do_sums(self):
        x, y = self.pair()
        return layers.sums([self.choose([x, y, x * y]) for _ in range(self.random.randint(1, 5))])

    def do_mask(self):
        x = self.pick()
        mask = self.condition(x.shape[1])
        if self.chance():
            combine = getattr(layers, "logical_" + self.choose(["and", "or", "xor"]))
            mask = combine(mask, layers.logical_not(self.condition(x.shape[1])))
        if self.chance(0.3):
            mask = self.choose([layers.reduce_all, layers.reduce_any])(mask, 1, keep_dim=True)
        if self.chance(0.4):
            return layers.where(mask, x, self.choose([self.pick(x.shape[1]), 0.5]))
        return x * self.real(mask)

    def do_integers(self):
        x = self.pick()
        whole = self.choose(
            [
                lambda: layers.cast(x, self.choose(["bool", "int32", "int64"])),
                lambda: layers.unsqueeze(self.choose([layers.argmax, layers.argmin])(x, 1), [1]),
                lambda: layers.sequence_mask(layers.argmax(x, 1), 3),
            ]
        )()
        return self.real(whole)

    def do_blend(self):
        gate = layers.sigmoid(self.pick())
        first, second = self.pick(gate.shape[1]), layers.tanh(self.pick(gate.shape[1]))
        self.pool += [gate, second]
        return self.choose(BLENDS)(gate, *[first, second][:: self.choose([1, -1])])

    def do_concat(self):
        return layers.concat([self.pick() for _ in range(3)], -1)

    def do_split(self):
        x = self.pick(6)
        parts = layers.split(self.choose([x, layers.sigmoid(x)]), self.choose([2, [1, 3, 2]]), 1)
        self.pool += parts
        return parts[0]

    def do_slices(self):
        x = self.pick(17)
        strided = layers.strided_slice(x, [1], [-2], [0], [-2])
        return x[:, 1:9] * self.choose([x[:, 4:12], strided, layers.unsqueeze(x[:, -3], [1])])

    def do_along_an_axis(self):
        x = self.any_tensor()
        axis = self.axis(x)
        return self.flat(
            self.choose(
                [
                    lambda: layers.softmax(x, axis=axis),
                    lambda: layers.log_softmax(x, axis),
                    lambda: layers.cumsum(x, axis, self.chance(), self.chance()),
                    lambda: layers.l2_normalize(x, axis, 0.1),
                    lambda: layers.maxout(self.cube((6, 2)), self.choose([2, 3])),
                ]
            )()
        )

    def do_normalize(self):
        if self.chance():
            x = self.any_tensor()
            return self.flat(layers.layer_norm(x, begin_norm_axis=len(x.shape) - 1, epsilon=0.1))
        x = layers.reshape(self.pick(16), [-1, 4, 1, 4])
        layout = self.choose(["NCHW", "NHWC"])
        return self.flat(layers.group_norm(x, self.choose([1, 2]), 0.1, data_layout=layout))

    def do_reduce(self):
        reduce = getattr(layers, "reduce_" + self.choose(["sum", "mean", "max", "min", "prod"]))
        return self.flat(reduce(self.cube(), self.choose([1, -1, [1, 2]]), keep_dim=True))

    def do_compare_rows(self):
        x, y = self.pair()
        label = self.pick(x.shape[1])
        return self.choose(
            [
                lambda: layers.dot(x, y),
                lambda: layers.cos_sim(x, y),
                lambda: layers.huber_loss(x, y, 0.75),
                lambda: layers.smooth_l1(x, y, label, label, 2),
                lambda: layers.log_loss(x, y),
                lambda: layers.kldiv_loss(x, y, "none"),
                lambda: layers.sigmoid_cross_entropy_with_logits(x, y, ignore_index=-1),
                lambda: layers.rank_loss(label, x, y),
                lambda: layers.margin_rank_loss(label, x, y),
                lambda: layers.label_smooth(layers.assign(x), dtype=self.dtype),
            ]
        )()

    def do_rearrange(self):
        x = self.cube()
        rows, cols = x.shape[1:]
        return self.flat(
            self.choose(
                [
                    lambda: layers.concat([x, layers.expand(x, [1, 2, 2])[:, :rows]], 2)[:, :, 1:],
                    lambda: layers.transpose(layers.stack([x, x * x], 1), [0, 2, 1, 3]),
                    lambda: layers.transpose(layers.stack([x, -x], 3), [0, 3, 2, 1]),
                    lambda: layers.unstack(x, self.axis(x))[-1],
                    lambda: layers.expand_as(self.cube((1, cols)), x),
                    lambda: layers.pad(x, [0, 0, 1, 0, 0, 2], 0.5),
                    lambda: layers.reverse(x, [1]),
                    lambda: self.as_numpy_does(x),
                    lambda: layers.flip(x, [1, 2]),
                    lambda: layers.roll(x, [-1], [2]),
                    lambda: self.choose([layers.tril, layers.triu])(x, self.choose([-1, 0, 1])),
                    lambda: layers.reshape(
                        layers.fc(layers.reshape(x, [-1, cols]), 2), [-1, rows, 2]
                    ),
                ]
            )()
        )

    def as_numpy_does(self, x):
        column = emit("drop_axes", {"X": layers.unsqueeze(x[:, :, :1], [1])}, axes=[1])
        return emit("select", {"Condition": column > 0, "X": x, "Y": column})

    def do_pad_image(self):
        x = layers.reshape(self.pick(24), [-1, 2, 3, 4])
        margins = [self.choose([0, 1]) for _ in range(2)] + [self.choose([0, 2]) for _ in range(2)]
        mode, layout = self.choose(["constant", "reflect", "edge"]), self.choose(["NCHW", "NHWC"])
        return self.flat(layers.pad2d(x, margins, mode, 0.5, layout))

    def do_freeze(self):
        new, old = self.pair()
        finished = layers.squeeze(self.condition(1), [1])
        return self.operator(
            "freeze_finished", {"New": new, "Old": old, "Finished": finished}, new.shape
        )

    def do_batched_products(self):
        x, flip = self.cube(), self.chance()
        gram = layers.matmul(x, self.choose([x, layers.tanh(x)]), flip, not flip, alpha=0.3)
        return layers.fc(layers.fc(gram, self.choose([1, 3]), num_flatten_dims=2), 3)

    def do_attention(self):
        query = layers.unsqueeze(self.pick(self.memory.shape[2]), [1])
        if self.chance():
            scores = layers.matmul(query, self.memory, transpose_y=True)
            masked = layers.elementwise_add(layers.transpose(scores, [1, 0, 2]), self.pick(1))
            weights = layers.softmax(layers.transpose(masked, [1, 0, 2]))
            return layers.squeeze(layers.matmul(weights, self.memory), [1])
        scores = layers.fc(layers.tanh(self.memory + query), 1, num_flatten_dims=2)
        weights = layers.softmax(layers.squeeze(scores, [2]))
        return layers.reduce_sum(layers.elementwise_mul(self.memory, weights, axis=0), 1)

    def do_dropout(self):
        how = self.choose(["upscale_in_train", "downgrade_in_infer"])
        x = layers.dropout(self.any_tensor(), 0.3, self.chance(0.2), dropout_implementation=how)
        return self.flat(x)

    def do_stop_gradient(self):
        x = layers.tanh(self.pick())
        x.stop_gradient = True
        return x

    def do_gru(self):
        h = self.pick()
        if self.chance():
            return layers.GRUCell(h.shape[1], dtype=self.dtype)(self.pick(), h)[0]
        x, size = self.pick(3 * h.shape[1]), 3 * h.shape[1]
        return layers.gru_unit(x, h, size, origin_mode=self.chance())[0]

    def do_lstm(self):
        states = list(self.pair())
        _, (h, c) = layers.LSTMCell(states[0].shape[1], dtype=self.dtype)(self.pick(), states)
        self.pool.append(c)
        return h

    def do_lstm_by_hand(self):
        """Any gate may look at the new cell, and any value may serve twice."""
        old = self.pick()
        forget, write, candidate = (self.pick(old.shape[1]) for _ in range(3))
        cell = layers.sigmoid(forget) * old + layers.tanh(candidate) * layers.sigmoid(write)
        self.pool.append(cell)
        return layers.tanh(cell) * layers.sigmoid(self.pick(old.shape[1]))


MOVES = [name for name in vars(RandomStep) if name.startswith("do_")]
# Rounding must not decide a choice, so nothing here jumps. Dropout has keys for whole examples.
_ROUGH = ("activation", "arithmetic", "mask", "integers", "freeze", "compare_rows", "dropout")
SMOOTH = [move for move in MOVES if not any(word in move for word in _ROUGH)]

INTEGERS = ["uint8", "int8", "int16", "int32", "int32", "int32", "int64", "int64", "int64"]
# Where a dtype wraps around, or a float stops holding every integer; and factors that get there.
LIMITS = [2**bits for bits in (7, 8, 15, 24, 31, 53, 63, 4, 12, 16, 27, 32)]


def integer_near_a_limit(choose, dtype, highest=2**63):
    """Or a small one, so that not every run gives up on compiled rows at once."""
    own = np.iinfo(dtype)
    limit = choose([limit for limit in LIMITS if limit <= highest] + [0] * 4)
    return min(max(choose([1, 1, -1]) * limit + choose(range(-3, 4)), own.min), own.max)


class WideStep(RandomStep):
    """Also computes in integers of each width, takes sizes from tensors and regroups rows.

    Its steps need not compile. `integers` is a pool of its own, and `ids` are in `range(7)`.
    """

    def __init__(self, seed, dtype, moves=None):
        super().__init__(seed, dtype, moves or SMOOTH + 3 * WIDE_MOVES)
        self.integers, self.ids, self.highest = [], None, self.choose(LIMITS[2:7])

    def whole(self, dtype=None):
        x = self.choose(self.integers[-2:] if self.chance(0.7) else self.integers)
        return x if dtype in (None, x.dtype) else layers.cast(x, dtype)

    def number_like(self, x):
        number = integer_near_a_limit(self.choose, NUMPY_DTYPES[x.dtype], self.highest)
        return layers.fill_constant([1], x.dtype, number or 1)

    def kept(self, whole):
        """Adds to the integers, and returns floats that show which of them are positive."""
        self.integers.append(whole)
        return self.real(layers.greater_than(whole, layers.fill_constant([1], whole.dtype, 0)))

    def size(self, number):
        return layers.fill_constant([1], "int32", number)

    def do_integer_arithmetic(self):
        x, name = self.whole(), self.choose(["add", "sub", "mul", "mul", "max", "min"])
        y = self.choose([self.number_like(x), self.whole(x.dtype)[:, :1], x])
        return self.kept(getattr(layers, "elementwise_" + name)(x, y))

    def do_integer_division(self):
        x, name = self.whole(), self.choose(["mod", "mod", "floordiv", "floordiv", "div"])
        return self.kept(getattr(layers, "elementwise_" + name)(x, self.number_like(x)))

    def do_integer_scaling(self):
        factor, bias = (float(self.choose([1, -1, 3, 4097, 65599, 2**24])) for _ in range(2))
        return self.kept(layers.scale(self.whole(), factor, bias, self.chance()))

    def do_integer_cast(self):
        if self.chance(0.6):
            return self.kept(layers.cast(self.whole(), self.choose(INTEGERS)))
        # A power of two scales exactly, so both paths round the same numbers.
        scaled = layers.scale(self.pool[0], float(self.choose(LIMITS)))
        return self.kept(layers.cast(scaled, self.choose(["int32", "int64"])))

    def do_integer_comparison(self):
        x = self.whole()
        y = self.choose([self.number_like(x), self.whole(x.dtype)[:, :1]])
        verdict = getattr(layers, self.choose(COMPARISONS))(x, y)
        return self.kept(layers.cast(verdict, self.choose(INTEGERS)))

    def do_integer_rearranging(self):
        x = self.whole()
        return self.kept(
            self.choose(
                [
                    lambda: layers.concat([x, self.whole(x.dtype)], 1),
                    lambda: layers.reverse(layers.expand(x, [1, 2]), [1])[:, 1:],
                    lambda: layers.flatten(layers.stack([x, x], 2), 1),
                    lambda: layers.reduce_sum(x, 1, keep_dim=True),
                    lambda: layers.reduce_max(x, 1, keep_dim=True),
                    lambda: layers.cumsum(x, 1),
                ]
            )()
        )

    def do_lookup(self):
        batch, ids = layers.shape(self.choose([self.pool[0], self.memory]))[0], self.ids
        column = self.choose(
            [
                lambda: layers.reshape(ids, [-1, 1]),
                lambda: layers.reshape(ids, [batch, 1]),
                lambda: layers.reshape(ids, [-1, 1], layers.concat([batch, self.size(1)])),
                lambda: layers.unsqueeze(layers.reshape(ids, [-1]), self.choose([[1], [-1]])),
                lambda: layers.cast(layers.cast(layers.reshape(ids, [0, 1]), "int8"), "int64"),
            ]
        )()
        if self.chance(0.3):
            codes = layers.one_hot(column, self.choose([7, self.size(7)]))
            return layers.reshape(self.real(codes), [0, 7])
        size = [self.choose([7, 5000]), 3]
        padding = self.choose([None, 2])
        return layers.embedding(column, size, self.chance(), False, padding, dtype=self.dtype)

    def do_sizes_in_tensors(self):
        x, size = self.pick(6), self.size
        batch = layers.shape(x)[0]
        result = self.choose(
            [
                lambda: layers.softmax(layers.reshape(x, [batch, size(2), 3])),
                lambda: layers.expand(x[:, :3], [1, size(2)]),
                lambda: layers.slice(layers.concat([x, x], size(1)), [1], [size(2)], [size(8)]),
                lambda: layers.strided_slice(x, [1], [size(5)], [-7], [size(-1)]),
                lambda: layers.concat(layers.split(x, [size(2), 4], 1)[::-1], 1),
                lambda: x + layers.fill_constant([batch, 6], self.dtype, 0.5),
                lambda: layers.scale(x, layers.fill_constant([1], self.dtype, 1.0)),
                lambda: layers.unsqueeze(x, size(1)),
            ]
        )()
        return layers.reshape(result, [0, 6])

    def do_regroup_rows(self):
        """Whether a LoD survives depends on the number of rows at each point."""
        x = layers.fc(self.pick(), 6)
        between = self.choose(
            [
                lambda: layers.squeeze(x, []),
                lambda: layers.unsqueeze(x, [0]),
                lambda: layers.reshape(x, [-1, 3]),
                lambda: layers.reshape(x, [-1]),
                lambda: layers.flatten(layers.reshape(x, [0, 2, 3]), self.choose([0, 1, 2])),
                lambda: layers.stack([x], self.choose([0, 1])),
            ]
        )()
        return layers.reshape(layers.tanh(between), [-1, 6])


WIDE_MOVES = [name for name in vars(WideStep) if name.startswith("do_")]
# These compile in a recurrence too, which cannot check its integers as a `While` does.
UNCHECKED_MOVES = ["do_integer_cast", "do_integer_comparison", "do_integer_rearranging"]
INTEGER_MOVES = [name for name in WIDE_MOVES if name.startswith("do_integer")]
