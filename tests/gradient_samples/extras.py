import numpy as np

import fluidc as fluid
from fluidc import contrib, layers
from fluidc.fluid_api.layers.builder import emit


def frozen(outputs, *words):
    """Leave out of the check the parameters that hold statistics, and so have no gradient."""
    for parameter in fluid.default_main_program().all_parameters():
        if any(word in parameter.name for word in words):
            parameter.trainable = False
    return outputs


def embedded_diagonal(g):
    out = layers.diag_embed(g.floats(2, 3), 1, 0, 2)
    out.stop_gradient = False
    return out


def data_norm(g):
    out = layers.data_norm(g.floats(4, 6), slot_dim=3, enable_scale_and_shift=True)
    return frozen(out, "batch_")


def continuous_values(g):
    counts = g.values(g.rng.uniform(0, 3, (3, 2)), g.dtype)
    x = layers.concat([counts, g.floats(3, 4)], 1)
    return [layers.continuous_value_model(x, counts, use) for use in (True, False)]


def filtered(g):
    tags = g.values([[1], [2], [3], [1]], lod=[[2, 1, 1]])
    return layers.filter_by_instag(g.floats(5, 2, lod=[[2, 1, 2]]), tags, g.values([1]), True)[0]


def matching(g):
    x, y = g.floats(5, 3, lod=[[2, 0, 1, 2]]), g.floats(7, 3, lod=[[4, 1, 0, 2]])
    grid, _ = contrib.match_matrix_tensor(x, y, 2, dtype=g.dtype)
    return [
        contrib.var_conv_2d(grid, x, y, 2, 3, [3, 2], [1, 2], dtype=g.dtype),
        contrib.sequence_topk_avg_pooling(grid, x, y, [3, 1], 2),
    ]


def if_else(*choices):
    def build(g):
        x, branch = g.floats(3, 2), layers.IfElse(g.values([[c] for c in choices], "bool"))
        with branch.true_block():
            branch.output(layers.fc(branch.input(x), 2, act="tanh"))
        with branch.false_block():
            branch.output(layers.exp(branch.input(x)))
        return branch()

    return build


def rank_table_loop(g):
    x = g.floats(6, 2, lod=[[2, 1, 3]])
    table = layers.lod_rank_table(x)
    steps, results = layers.lod_tensor_to_array(x, table), layers.create_array(g.dtype)
    state = layers.reorder_lod_tensor_by_rank(g.floats(3, 2), table)
    i, longest = layers.zeros([1], "int64"), layers.max_sequence_len(table)
    running = i < longest
    with layers.While(running).block():
        new = layers.tanh(layers.shrink_memory(state, i, table) + layers.array_read(steps, i))
        layers.array_write(layers.assign(new, state), i, results)
        layers.less_than(layers.increment(i), longest, cond=running)
    return layers.array_to_lod_tensor(results, table)


def stacked_lstm(g):
    x, states = g.floats(4, 2, 3), (g.floats(4, 2, 5) for _ in range(2))
    return layers.lstm(x, *states, 4, 5, 2, dropout_prob=0.3, is_bidirec=True, seed=1)


def normalized_cell(g):
    cell = layers.GRUCell(3, fluid.WeightNormParamAttr(1), dtype=g.dtype)
    return layers.rnn(cell, g.floats(2, 4, 3), g.floats(2, 3))[0]


def wide_error_clip(g):
    x = layers.tanh(g.floats(2, 3))
    x.error_clip = fluid.clip.ErrorClipByValue(9)
    out = layers.fc(x, 2)
    fluid.optimizer.SGD(0).backward(layers.mean(out))
    return out


def distributions(g):
    mean, spread, value = g.floats(3), g.floats(3, low=1.5, high=2), g.floats(3, low=1, high=1.4)
    normal, uniform = layers.Normal(mean, spread), layers.Uniform(mean, spread)
    first, second = (
        layers.MultivariateNormalDiag(v, layers.eye(3, dtype=g.dtype) * v) for v in (spread, value)
    )
    return [
        normal.entropy(),
        normal.sample([2], seed=1),
        uniform.log_prob(value),
        uniform.sample([2], seed=1),
        first.entropy(),
        first.kl_divergence(second),
    ]


SAMPLES = {
    "as Paddle saves them": lambda g: [
        emit("bmm", {"X": g.floats(2, 3, 4), "Y": g.floats(2, 4, 2)}),
        emit("squared_l2_norm", {"X": g.floats(2, 3)}),
        emit("l1_norm", {"X": g.floats(2, 3)}),
        emit("clip_by_tensors", {"X": g.floats(2, 3), "Min": g.floats(1)}, min=0.0, max=0.9),
        emit("print", {"In": g.floats(2, 3)}),
        emit(
            "depthwise_conv2d_transpose",
            {"Input": g.floats(1, 1, 2, 2), "Filter": g.floats(1, 1, 2, 2)},
        ),
    ],
    "trace": lambda g: [layers.trace(g.floats(2, 3, 4), -1, 2, 1), layers.trace(g.floats(2, 3))],
    "diag_embed": embedded_diagonal,
    "kron and cross": lambda g: [
        layers.kron(g.floats(2, 3), g.floats(2, 1, 2)),
        layers.cross(g.floats(2, 3, 2), g.floats(2, 3, 2)),
    ],
    "dist": lambda g: [layers.dist(g.floats(2, 1, 1), g.floats(3, 2), p) for p in (0.5, 2, np.inf)],
    "meshgrid": lambda g: layers.meshgrid([g.floats(2), g.floats(3), g.floats(2)])[:2],
    "regions": lambda g: [
        layers.crop(g.floats(3, 4), [2, 2], [1, 0]),
        layers.crop_tensor(g.floats(3, 4), [-1, 2], [1, 1]),
        layers.index_sample(g.floats(2, 3), g.ints(2, 5, high=3)),
        contrib.partial_concat([g.floats(2, 4), g.floats(2, 4)], 1, 2),
        contrib.partial_sum([g.floats(2, 4), g.floats(2, 4)], -3),
    ],
    "im2sequence": lambda g: layers.im2sequence(
        g.floats(2, 2, 4, 5), 2, 1, [1, 0], g.values([[4, 5], [2, 3]])
    ),
    "conv2d_transpose": lambda g: layers.conv2d_transpose(
        g.floats(2, 4, 3, 2), 6, [6, 6], [3, 2], [1, 0], 2, [1, 2], 2
    ),
    "adaptive pools": lambda g: [
        layers.adaptive_pool2d(g.floats(2, 2, 5, 3), [3, 4], kind) for kind in ("max", "avg")
    ],
    "instance_norm": lambda g: layers.instance_norm(g.floats(2, 3, 4)),
    "spectral_norm": lambda g: frozen(
        layers.spectral_norm(layers.reshape(g.floats(3, 4, 2), [3, 4, 2]), 1, 60), "spectral"
    ),
    "data_norm": data_norm,
    "cvm": continuous_values,
    "filter_by_instag": filtered,
    "shuffle_batch": lambda g: contrib.shuffle_batch(g.floats(3, 2, 2), g.values([5])),
    "pooled embedding": lambda g: contrib.fused_embedding_seq_pool(
        g.ints(5, 2, 1, high=4, lod=[[2, 3]]), [4, 3], dtype=g.dtype
    ),
    "center": lambda g: frozen(
        layers.center_loss(g.floats(4, 3), g.ints(4, high=2), 2, 0.1, None, False), "center"
    ),
    "npair": lambda g: layers.npair_loss(g.floats(4, 3), g.floats(4, 3), g.ints(4, high=2)),
    "dice": lambda g: layers.dice_loss(g.floats(2, 4, 3, low=0.1), g.ints(2, 4, 1, high=3)),
    "focal": lambda g: layers.sigmoid_focal_loss(
        g.floats(4, 3), g.values([[3], [0], [-1], [1]]), g.values([2]), 1.5
    ),
    "teacher and student": lambda g: layers.teacher_student_sigmoid_loss(
        g.floats(4, 1), g.values([-2, -1, 0.3, 1.6], g.dtype)
    ),
    "matching": matching,
    "IfElse": if_else(True, False, True),
    "IfElse with an empty true side": if_else(False, False, False),
    "IfElse with an empty false side": if_else(True, True, True),
    "rank tables": rank_table_loop,
    "stacked lstm": stacked_lstm,
    "weight norm": normalized_cell,
    "error clip": wide_error_clip,
    "distributions": distributions,
}
