import numpy as np

import fluidc as fluid
from fluidc import layers

LENGTHS = [[3, 0, 1, 2]]


def padded(cell, **options):
    def build(g):
        lengths = g.values([4, 0, 2])
        outputs, states = layers.rnn(cell(), g.floats(3, 4, 2), sequence_length=lengths, **options)
        return [outputs, *layers.utils.flatten(states)]

    return build


def lstm(layer, width, **options):
    def build(g):
        x, h_0, c_0 = g.floats(6, 12, lod=LENGTHS), g.floats(4, width), g.floats(4, 3)
        return layer(x, 12, h_0=h_0, c_0=c_0, dtype="float64", **options)

    return build


def nested_sequences(g):
    x, source = g.floats(7, 2, lod=[[2, 1], [3, 2, 2]]), g.floats(5, 2, lod=[[1, 4]])
    rnn = layers.DynamicRNN()
    with rnn.block():
        sentence = layers.sequence_pool(rnn.step_input(x), "sum")
        summary = layers.sequence_pool(rnn.static_input(source), "average")
        previous = rnn.memory(shape=[3], dtype="float64")
        rnn.update_memory(
            previous, hidden := layers.fc([sentence, summary, previous], 3, act="tanh")
        )
        rnn.output(hidden)
    return rnn()


def loop_in_a_loop(g):
    x = g.floats(3, 4, 2, 5)
    rnn = layers.StaticRNN()
    with rnn.step():
        rnn.step_output(layers.rnn(layers.GRUCell(3, dtype="float64"), rnn.step_input(x))[1])
    return rnn()


def while_with_arrays(g):
    i = layers.fill_constant([1], "int64", 0)
    x = g.floats(2, 3)

    def body(i, total, states):
        state = layers.fc(layers.array_read(states, i), 3, act="tanh") * total
        return [i + 1, total + state, layers.array_write(state, i + 1, states)]

    _, total, states = layers.while_loop(
        lambda i, *_: i < 3, body, [i, x * 1.5, layers.array_write(x, i)]
    )
    joined = (layers.tensor_array_to_tensor(states, use_stack=stack)[0] for stack in (False, True))
    return [total, *joined]


def branches(g):
    x, y = g.floats(2, 3), g.floats(2, 3)
    choices = (layers.fill_constant([1], "bool", value) for value in (True, False))
    return [layers.cond(c, lambda: layers.tanh(x) * y, lambda: layers.fc(y, 3)) for c in choices]


def python_function(g):
    x = g.floats(2, 3)
    out = x.block.create_var(shape=x.shape, dtype=x.dtype)
    return layers.py_func(
        lambda x: np.array(x) ** 3, x, out, lambda x, y, dy: 3 * np.array(x) ** 2 * np.array(dy)
    )


def by_hand(type, g, **inputs):
    """Operators that only Paddle's saved models have."""
    block = fluid.default_main_program().current_block()
    block.append_op(type, inputs, {"Out": (out := block.create_var(shape=[2, 3], dtype=g.dtype))})
    return out


SAMPLES = {
    "GRUCell": padded(lambda: layers.GRUCell(3, dtype="float64")),
    "LSTMCell": padded(lambda: layers.LSTMCell(3, dtype="float64"), is_reverse=True),
    "basic_gru": lambda g: fluid.contrib.layers.basic_gru(
        g.floats(3, 4, 2), None, 3, 2, g.values([4, 0, 2]), bidirectional=True, dtype="float64"
    ),
    "gru": lambda g: layers.dynamic_gru(
        layers.fc(g.floats(6, 2, lod=LENGTHS), 9), 3, h_0=g.floats(4, 3), is_reverse=True
    ),
    "lstm": lstm(layers.dynamic_lstm, 3),
    "lstm without peepholes": lstm(layers.dynamic_lstm, 3, use_peepholes=False),
    "lstmp": lstm(layers.dynamic_lstmp, 2, proj_size=2, cell_clip=0.4, proj_clip=0.05),
    "gru_unit": lambda g: layers.gru_unit(g.floats(2, 9), g.floats(2, 3), 9),
    "lstm_unit": lambda g: layers.lstm_unit(g.floats(2, 4), g.floats(2, 3), g.floats(2, 3), 0.5),
    "nested sequences": nested_sequences,
    "loop in a loop": loop_in_a_loop,
    "while": while_with_arrays,
    "cond": branches,
    "py_func": python_function,
    "Print": lambda g: layers.Print(g.floats(2, 3), first_n=1),
    "rnn_memory_helper": lambda g: by_hand("rnn_memory_helper", g, X=g.floats(2, 3)),
    "select_input": lambda g: by_hand(
        "select_input", g, X=[g.floats(2, 3), g.floats(2, 3)], Mask=g.values([1], "int32")
    ),
}
