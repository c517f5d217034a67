"""The workloads on other frameworks. An engine returns one step, or None if it cannot."""

import itertools

import numpy as np
from workloads import (
    CLASSES,
    VOCABULARY,
    attended_memory,
    dense_batch,
    initial_states,
    ragged_batches,
)


def torch(w, threads, fuse=lambda function: function):
    import torch
    from torch import nn

    torch.set_num_threads(threads)
    n = w.width
    if w.model == "tagger":
        embed, head = nn.Embedding(VOCABULARY, n), nn.Linear(2 * n, CLASSES)
        net = nn.GRU(n, n, num_layers=2, bidirectional=True)
        modules, batches = [embed, net, head], []
        for words, tags, lengths in ragged_batches(w):
            pairs = torch.tensor(np.stack([words, tags], 1)).split(lengths.tolist())
            packed = nn.utils.rnn.pack_sequence(pairs, enforce_sorted=False)
            batches.append((packed, packed.data[:, 1]))

        def forward(packed):
            return head(net(packed._replace(data=embed(packed.data[:, 0])))[0].data)
    else:
        x, y = dense_batch(w)
        batches = [(torch.tensor(x).transpose(0, 1).contiguous(), torch.tensor(y))]
        head = nn.Linear(n, CLASSES)
        states = [torch.tensor(state)[None] for state in initial_states(w).values()]
        initial = states[0] if len(states) == 1 else tuple(states) or None
        if w.model == "custom":
            modules = [nn.Linear(2 * n, 2 * n), nn.LayerNorm(2 * n), head]

            def net(x, initial):
                h, outputs = torch.zeros(w.batch, n) if initial is None else initial[0], []
                for row in x:
                    gate, candidate = modules[1](modules[0](torch.cat([row, h], 1))).chunk(2, 1)
                    h = torch.lerp(candidate.tanh(), h, gate.sigmoid())
                    outputs.append(h)
                return torch.stack(outputs), h
        elif w.model == "attending_cell":
            modules = [nn.Linear(n, n), nn.GRUCell(2 * n, n), head]
            source = torch.tensor(attended_memory(w))

            def net(x, initial):
                h = torch.zeros(w.batch, n) if initial is None else initial[0]
                outputs, memory = [], modules[0](source)
                for row in x:
                    weights = torch.bmm(h[:, None], memory.transpose(1, 2)).softmax(-1)
                    h = modules[1](torch.cat([row, torch.bmm(weights, memory)[:, 0]], 1), h)
                    outputs.append(h)
                return torch.stack(outputs), h
        else:
            net = (nn.LSTM if w.model == "lstm" else nn.GRU)(n, n)
            modules = [net, head]

        @fuse
        def forward(x):
            outputs = net(x, initial)[0]
            return head(outputs.mean(0)) if w.train else outputs

    adam = torch.optim.Adam(nn.ModuleList(modules).parameters(), 1e-3, fused=True)
    batches = itertools.cycle(batches)

    def step():
        x, y = next(batches)
        if not w.train:
            with torch.inference_mode():
                return forward(x)
        adam.zero_grad()
        nn.functional.cross_entropy(forward(x), y).backward()
        adam.step()

    return step


def torch_compile(w, threads):
    """Only for cells written in Python: torch.compile leaves nn.GRU and nn.LSTM as they are."""
    if w.model not in ("custom", "attending_cell"):
        return None
    from torch import compile as fuse

    return torch(w, threads, fuse)


def jax(w, threads):
    if w.model not in ("gru", "lstm", "custom"):
        return None
    import jax
    import jax.numpy as jnp

    n, gates = w.width, {"gru": 3, "lstm": 4, "custom": 2}[w.model]
    rng = np.random.RandomState(1)
    shapes = {"wx": (n, gates * n), "wh": (n, gates * n), "b": gates * n, "head": (n, CLASSES)}
    shapes.update(gain=gates * n, shift=gates * n)
    params = {k: jnp.asarray(rng.uniform(-0.05, 0.05, s), "float32") for k, s in shapes.items()}
    x, y = dense_batch(w)
    # The states are arguments, like the sequences, or XLA would compute with them beforehand.
    x = [jnp.asarray(array) for array in (x.transpose(1, 0, 2), *initial_states(w).values())]
    y = jnp.asarray(y.astype("int32"))
    sigmoid = jax.nn.sigmoid

    def forward(p, inputs):
        x, *states = inputs
        gate_weight, candidate_weight = p["wh"][:, : 2 * n], p["wh"][:, 2 * n :]

        def cell(state, a):
            h, c = state
            if w.model == "gru":
                r, u = jnp.split(sigmoid(a[:, : 2 * n] + h @ gate_weight), 2, 1)
                h = u * h + (1 - u) * jnp.tanh(a[:, 2 * n :] + (r * h) @ candidate_weight)
            elif w.model == "lstm":
                i, j, f, o = jnp.split(a + h @ p["wh"], 4, 1)
                c = c * sigmoid(f + 1) + sigmoid(i) * jnp.tanh(j)
                h = jnp.tanh(c) * sigmoid(o)
            else:
                mixed = jax.nn.standardize(a + h @ p["wh"]) * (1 + p["gain"]) + p["shift"]
                u = sigmoid(mixed[:, :n])
                h = u * h + (1 - u) * jnp.tanh(mixed[:, n:])
            return (h, c), h

        zeros = jnp.zeros((w.batch, n))
        return jax.lax.scan(cell, (*states, zeros, zeros)[:2], x @ p["wx"] + p["b"])[1]

    if not w.train:
        infer = jax.jit(forward)
        return lambda: infer(params, x).block_until_ready()

    def loss(p, x):
        return -jax.nn.log_softmax(forward(p, x).mean(0) @ p["head"])[jnp.arange(w.batch), y].mean()

    def adam(state, x):
        p, m, v = state
        g = jax.grad(loss)(p, x)
        m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, g)
        v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, g)
        return jax.tree.map(lambda p, m, v: p - 1e-3 * m / (v**0.5 + 1e-8), p, m, v), m, v

    update = jax.jit(adam, donate_argnums=0)
    state = [(params, jax.tree.map(jnp.zeros_like, params), jax.tree.map(jnp.ones_like, params))]

    def step():
        state[0] = jax.block_until_ready(update(state[0], x))

    return step


def keras(w, threads):
    """Keras on TensorFlow, compiled by XLA."""
    if w.model not in ("gru", "lstm"):
        return None
    import keras
    import tensorflow as tf

    x, y = dense_batch(w)
    layer = {"gru": keras.layers.GRU, "lstm": keras.layers.LSTM}[w.model]
    head = [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(CLASSES)] if w.train else []
    arrays = [x, *initial_states(w).values()]
    inputs = [keras.Input(array.shape[1:]) for array in arrays]
    out = layer(w.width, return_sequences=True)(inputs[0], initial_state=inputs[1:] or None)
    for part in head:
        out = part(out)
    net = keras.Model(inputs, out)
    adam = keras.optimizers.Adam()
    adam.build(net.trainable_variables)

    @tf.function(jit_compile=True)
    def step(x):
        if not w.train:
            return net(x)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, net(x)))
        adam.apply(tape.gradient(loss, net.trainable_variables))
        return loss

    x = [tf.constant(array) for array in arrays]
    return lambda: step(x).numpy()


def onnx_model(w):
    """The inference workload as serialized ONNX, with its feeds."""
    from onnx import TensorProto, helper, numpy_helper

    rng, n, node = np.random.RandomState(1), w.width, helper.make_node
    constants = []

    def constant(value):
        constants.append(numpy_helper.from_array(value, f"c{len(constants)}"))
        return constants[-1].name

    def weight(*shape):
        return constant(rng.uniform(-0.05, 0.05, shape).astype("float32"))

    def recurrence(source, target, size, ways, *optional):
        kind, rows = ("LSTM", 4 * n) if w.model == "lstm" else ("GRU", 3 * n)
        weights = [weight(ways, rows, size), weight(ways, rows, n), weight(ways, 2 * rows)]
        direction = "forward" if ways == 1 else "bidirectional"
        return node(
            kind, [source, *weights, *optional], [target], hidden_size=n, direction=direction
        )

    declare = helper.make_tensor_value_info
    if w.model != "tagger":
        states = {name: state[None] for name, state in initial_states(w).items()}
        nodes = [recurrence("x", "out", n, 1, *(["", *states] if states else []))]
        feeds = [{"x": np.ascontiguousarray(dense_batch(w)[0].transpose(1, 0, 2)), **states}]
        inputs = [declare(name, TensorProto.FLOAT, x.shape) for name, x in feeds[0].items()]
    else:
        nodes = [node("Gather", [weight(VOCABULARY, n), "words"], ["h0"])]
        for i in range(2):
            nodes += [
                recurrence(f"h{i}", f"g{i}", n * (i + 1), 2, "lengths"),
                node("Transpose", [f"g{i}"], [f"t{i}"], perm=[0, 2, 1, 3]),
                node("Reshape", [f"t{i}", constant(np.array([0, 0, 2 * n]))], [f"h{i + 1}"]),
            ]
        nodes.append(node("MatMul", ["h2", weight(2 * n, CLASSES)], ["out"]))
        inputs = [
            declare("words", TensorProto.INT64, ["steps", w.batch]),
            declare("lengths", TensorProto.INT32, [w.batch]),
        ]
        feeds = []
        for words, _, lengths in ragged_batches(w):
            padded = np.zeros((w.batch, lengths.max()), "int64")
            padded[np.arange(lengths.max()) < lengths[:, None]] = words
            feeds.append({"words": padded.T.copy(), "lengths": lengths.astype("int32")})
    graph = helper.make_graph(
        nodes, "net", inputs, [declare("out", TensorProto.FLOAT, None)], constants
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString(), itertools.cycle(feeds)


def onnxruntime(w, threads):
    return None if w.train else onnxruntime_step(*onnx_model(w), threads)


def openvino(w, threads):
    return None if w.train else openvino_step(*onnx_model(w), threads)


def onnxruntime_step(model, feeds, threads):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, next(feeds))


def openvino_step(model, feeds, threads):
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda: request.infer(next(feeds), share_inputs=True, share_outputs=True)
