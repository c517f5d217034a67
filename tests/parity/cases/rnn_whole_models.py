"""Steps as real Fluid programs write them."""

from graph_builders import Model
from harness import case
from lod_builders import RAGGED, Bench


@case
def attention_over_ragged_sources(fluid):
    bench, layers = Bench(fluid), fluid.layers
    target, source = (
        bench.sequences("target", 3, RAGGED),
        bench.sequences("source", 5, [2, 4, 1, 3]),
    )
    keys, boot = layers.fc(source, 4), layers.fc(layers.sequence_first_step(source), 4, act="tanh")
    rnn = layers.DynamicRNN()
    with rnn.block():
        word = rnn.step_input(target)
        values, own_keys = rnn.static_input(source), rnn.static_input(keys)
        state = rnn.memory(init=boot, need_reorder=True)
        mixed = own_keys + layers.sequence_expand(layers.fc(state, 4), own_keys)
        weights = layers.sequence_softmax(layers.fc(layers.tanh(mixed), 1, bias_attr=False))
        scaled = layers.elementwise_mul(values, layers.reshape(weights, [-1]), axis=0)
        context = layers.sequence_pool(scaled, "sum")
        new, _, _ = layers.gru_unit(layers.fc([context, word], 12), state, 12)
        rnn.update_memory(state, new)
        rnn.output(layers.fc(new, 6, act="softmax"))
    return bench.backward(out=rnn())


@case
def lstm_from_slices_with_a_fixed_batch(fluid):
    model, layers = Model(fluid), fluid.layers
    x = model.floats("x", (5, 3, 4), unknown=())
    initial = [model.floats(name, (3, 4), unknown=()) for name in "hc"]
    weight = layers.create_parameter([8, 16], "float32", name="weight")
    rnn = layers.StaticRNN()
    with rnn.step():
        step = rnn.step_input(x)
        old_h, old_c = (rnn.memory(init=value) for value in initial)
        gates = layers.matmul(layers.concat([step, old_h], 1), weight)
        i, j, f, o = (layers.slice(gates, [1], [4 * k], [4 * k + 4]) for k in range(4))
        c = old_c * layers.sigmoid(f) + layers.sigmoid(i) * layers.tanh(j)
        h = layers.reshape(layers.tanh(c) * layers.sigmoid(o), [3, -1])
        rnn.update_memory(old_h, h)
        rnn.update_memory(old_c, c)
        rnn.output(h, c)
    return model.backward(outputs=rnn())


@case
def input_feeding_decoder_with_a_transposed_mask(fluid):
    model, layers = Model(fluid), fluid.layers

    class Decoder(layers.RNNCell):
        lstm = layers.LSTMCell(4)

        def call(self, word, states, source, mask):
            lstm_states, fed = states
            out, lstm_states = self.lstm(layers.concat([word, fed], 1), lstm_states)
            memory = layers.fc(source, 4, num_flatten_dims=2, bias_attr=False)
            scores = layers.matmul(layers.unsqueeze(out, [1]), memory, transpose_y=True)
            scores = layers.elementwise_add(layers.transpose(scores, [1, 0, 2]), mask * 1e9, -1)
            context = layers.matmul(layers.softmax(layers.transpose(scores, [1, 0, 2])), memory)
            out = layers.fc(layers.concat([layers.squeeze(context, [1]), out], 1), 4, act="tanh")
            return out, [lstm_states, out]

    h, c, fed = (model.floats(name, (3, 4)) for name in ("h", "c", "fed"))
    mask = layers.sequence_mask(model.given("lengths", [6, 2, 4], "int64"), 6, "float32") - 1
    words, source = model.floats("words", (3, 5, 2)), model.floats("source", (3, 6, 5))
    outputs, _ = layers.rnn(Decoder(), words, [[h, c], fed], source=source, mask=mask)
    return model.backward(outputs=outputs)
