"""The built-in layers on Keras and TensorFlow, compiled by XLA."""

import itertools

import keras
import numpy as np
import tensorflow as tf
import weights
from workloads import CLASSES, dense_batches, initial_states


def keras_step(w, threads):
    n = w.width
    if w.model == "gru":
        layer = keras.layers.GRU(n, return_sequences=True)
        gates = weights.reset_after_gru("cell", n, n, "urc")
        bias = np.stack([gates.input_bias, gates.state_bias])
    elif w.model == "lstm":
        layer = keras.layers.LSTM(n, return_sequences=True)
        gates = weights.lstm_cell("cell", n, n, "ifco")
        bias = gates.input_bias
    else:
        return None
    states = list(initial_states(w).values())
    inputs = [keras.Input((w.steps, n)), *(keras.Input((n,)) for _ in states)]
    out = layer(inputs[0], initial_state=inputs[1:] or None)
    values = [gates.of_input, gates.of_state, bias]
    if w.train:
        out = keras.layers.Dense(CLASSES)(keras.layers.GlobalAveragePooling1D()(out))
        values += weights.dense("head", n, CLASSES)
    net = keras.Model(inputs, out)
    net.set_weights(values)
    adam = keras.optimizers.Adam(1e-3, epsilon=w.epsilon)
    adam.build(net.trainable_variables)

    @tf.function(jit_compile=True)
    def run(x, y):
        if not w.train:
            return net(x)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, net(x)))
        adam.apply(tape.gradient(loss, net.trainable_variables))
        return loss

    arrays = [([x, *states], y) for x, y in dense_batches(w)]
    batches = itertools.cycle(tf.nest.map_structure(tf.constant, arrays))
    return lambda: run(*next(batches)).numpy()
