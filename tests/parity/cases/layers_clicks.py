"""The layers and losses of recommendation and text-matching models."""

import numpy as np
from harness import case, fetch, floats, gradients, ints, lod, parameters, start
from layers_common import both_ways, forward


def source(fluid, name, width, lod_level=0):
    variable = fluid.data(name, [-1, width], lod_level=lod_level)
    variable.stop_gradient = False
    return variable


@case
def hashes_and_shards(fluid):
    layers = fluid.layers
    results = forward(
        fluid, {"ids": ints("ids", (9, 1), 20)}, shard=lambda ids: layers.shard_index(ids, 20, 3, 1)
    )
    # Paddle checks the sizes of `hash` in a way that always raises.
    layers.nn.check_type = lambda *arguments: None
    feed, wanted = {}, {}
    for dtype in ("int32", "int64"):
        for width in (1, 2, 3, 8, 11):
            name = f"{dtype}_{width}"
            feed[name] = lod(fluid, ints(name, (3, width), 2**31, -9, dtype), [1, 2])
            wanted[name] = layers.hash(fluid.data(name, [-1, width], dtype, 1), 100003, 3)
    return {**results, **fetch(start(fluid), feed, wanted)}


@case
def continuous_values(fluid):
    layer = fluid.layers.continuous_value_model
    return both_ways(
        fluid,
        {"x": floats("x", (3, 5), 0, 4), "label": floats("counts", (3, 2), 0, 4)},
        kept=lambda x, label: layer(x, label),
        dropped=lambda x, label: layer(x, label, False),
    )


@case
def data_norm(fluid):
    rows = floats("x", (5, 6))
    rows[1, 0] = rows[3, 3] = 0
    results = {}
    first = {"batch_size": 7.0, "batch_sum": 2.0, "batch_square": 3.0, "scale_w": 1.5, "bias": 0.2}
    for label, options in {
        "plain": {},
        "slots": {"slot_dim": 3, "name": "own"},
        "scaled": {"enable_scale_and_shift": True, "act": "tanh"},
        "both": {"enable_scale_and_shift": True, "slot_dim": 3},
    }.items():
        with fluid.program_guard(fluid.Program(), fluid.Program()):
            x = source(fluid, "x", 6)
            y = fluid.layers.data_norm(x, epsilon=0.001, param_attr=first, **options)
            wanted, exe = {"y": y, **gradients(fluid, [y], [x])}, fluid.Executor(fluid.CPUPlace())
            exe.run(fluid.default_startup_program())
            results.update({label + k: v for k, v in fetch(exe, {"x": rows}, wanted).items()})
    # Paddle passes a gradient through empty slots here, though they give constant zeros.
    del results["slotsgrad:x"]
    return results


@case
def filter_by_instag(fluid):
    rows, tags = source(fluid, "rows", 2, 1), fluid.data("tags", [-1, 1], "int64", 1)
    wanted_tags, plain = fluid.data("wanted", [-1], "int64"), source(fluid, "plain", 2)
    out, weight = fluid.layers.filter_by_instag(rows, tags, wanted_tags, True)
    single, _ = fluid.layers.filter_by_instag(plain, tags, wanted_tags, False, 3)
    wanted = {"out": out, "weight": weight, "single": single}
    wanted.update(gradients(fluid, [out, single], [rows, plain]))
    feed = {
        "rows": lod(fluid, floats("rows", (6, 2)), [2, 1, 3]),
        "plain": floats("plain", (3, 2)),
        "tags": lod(fluid, np.array([[1], [2], [3], [4], [1]]), [2, 1, 2]),
    }
    exe = start(fluid)
    none = fetch(exe, {**feed, "wanted": np.array([9])}, wanted)
    some = fetch(exe, {**feed, "wanted": np.array([1, 7])}, wanted)
    return {**some, **{"none:" + key: value for key, value in none.items()}}


@case
def task_losses(fluid):
    layers = fluid.layers

    def focal(x, label):
        count = layers.fill_constant([1], "int32", 3)
        return layers.sigmoid_focal_loss(x, label, count, 1.5, 0.3)

    def distilled(x, label):
        return layers.teacher_student_sigmoid_loss(x, label, 2.5, -2.5)

    x, classes = floats("x", (4, 3), 0.1, 1), np.array([[2], [0], [2], [1]])
    return {
        **both_ways(fluid, {"x": x, "ids": classes}, dice=lambda x, ids: layers.dice_loss(x, ids)),
        **both_ways(fluid, {"x": x - 0.5, "label": np.int32([[3], [0], [-1], [1]])}, focal=focal),
        **both_ways(
            fluid,
            {
                "x": np.float32([[1], [-2], [0.5], [2], [3]]),
                "label": np.float32([[-2], [-1], [0.3], [1.6], [0.5]]),
            },
            distilled=distilled,
        ),
        **both_ways(
            fluid,
            {"a": x, "b": floats("b", (4, 3)), "classes": classes.ravel()},
            npair=lambda a, b, classes: layers.npair_loss(a, b, classes + 0, 0.1),
        ),
    }


@case
def center_loss_moves_its_centers(fluid):
    x, label = source(fluid, "x", 3), fluid.data("label", [-1, 1], "int64")
    loss = fluid.layers.center_loss(x, label, 4, 0.3, fluid.ParamAttr("centers"))
    wanted, exe = {"loss": loss, **gradients(fluid, [loss], [x])}, start(fluid)
    feed = {"x": floats("x", (5, 3)), "label": np.array([[0], [2], [2], [1], [2]])}
    fetch(exe, feed, wanted)
    return {**fetch(exe, feed, {**wanted, "rate": "centerloss_alpha"}), **parameters(fluid)}


@case
def labels_of_other_shapes(fluid):
    layers = fluid.layers
    column, flat = floats("column", (4, 1)), floats("flat", (4,), 0, 1)
    return {
        **both_ways(
            fluid,
            {"x": column, "y": column[::-1] * 2, "label": flat},
            rank=lambda label, x, y: layers.rank_loss(label, x, y),
        ),
        **both_ways(
            fluid,
            {"x": flat, "y": column, "label": column**2},
            rank_of_column=lambda label, x, y: layers.rank_loss(label, x, y),
        ),
        **both_ways(
            fluid,
            {
                "x": floats("x", (4, 3)),
                "label": ints("label", (4, 1, 1), 3),
                "row": ints("row", (1, 4), 3),
            },
            softmax=lambda x, label: layers.softmax_with_cross_entropy(x, label),
            tree=lambda x, row: layers.hsigmoid(x, row, 3),
            nce=lambda x, label: layers.nce(x, label, 3) * 0,
        ),
    }


@case
def partial_columns(fluid):
    contrib = fluid.contrib
    return both_ways(
        fluid,
        {"x": floats("x", (3, 5)), "y": floats("y", (3, 5))},
        concat=lambda x, y: contrib.partial_concat([x, y], 1, 2),
        from_the_end=lambda x, y: contrib.layers.partial_concat([x, y], -2),
        sum=lambda x, y: [contrib.partial_sum([x, y], 2), contrib.partial_sum([x, y], 0, 1)],
    )


@case
def pooled_embeddings(fluid):
    ids, layer = fluid.data("ids", [-1, 1], "int64", 1), fluid.contrib.fused_embedding_seq_pool
    outs = [layer(ids, [6, 3]), layer(ids, [6, 2], padding_idx=-4)]
    wanted = {"plain": outs[0], "padded": outs[1], **gradients(fluid, outs)}
    feed = {"ids": lod(fluid, np.array([[1], [2], [1], [5], [2], [0]]), [3, 1, 2])}
    return fetch(start(fluid), feed, wanted)


@case
def shuffle_batch_permutes_the_last_axis_vectors(fluid):
    x = fluid.data("x", [-1, 5, 2])
    out, exe = fluid.contrib.layers.shuffle_batch(x, 3), start(fluid)
    feed = {"x": floats("x", (4, 5, 2))}
    first, second = (exe.run(feed=feed, fetch_list=[out])[0] for _ in range(2))
    return {
        "rows": np.array(sorted(first.reshape(-1, 2).tolist())),
        "shape": first.shape,
        "varies": bool((first != second).any()),
        "kept": [v.name for v in fluid.default_main_program().list_vars() if v.persistable],
    }


@case
def text_matching(fluid):
    contrib, x, y = fluid.contrib.layers, source(fluid, "x", 3, 1), source(fluid, "y", 3, 1)
    grid, projected = contrib.match_matrix_tensor(x, y, 2, act="tanh")
    convolved = contrib.var_conv_2d(grid, x, y, 2, 3, [3, 2])
    strided = contrib.var_conv_2d(grid, x, y, 2, 2, 3, [2, 3], act="tanh")
    pooled = contrib.sequence_topk_avg_pooling(convolved, x, y, [1, 3, 4], 3)
    wanted = {"grid": grid, "tmp": projected, "convolved": convolved, "strided": strided}
    wanted.update(gradients(fluid, [pooled, strided], [x, y]), pooled=pooled)
    feed = {
        "x": lod(fluid, floats("x", (6, 3)), [2, 3, 1]),
        "y": lod(fluid, floats("y", (10, 3)), [5, 2, 3]),
    }
    return fetch(start(fluid), feed, wanted)


@case
def ctr_metric_bundle(fluid):
    totals = fluid.contrib.ctr_metric_bundle(fluid.data("p", [-1, 1]), fluid.data("y", [-1, 1]))
    feed = {"p": floats("p", (5, 1), 0, 1), "y": ints("y", (5, 1), 2, dtype="float32")}
    exe, wanted = start(fluid), {str(i): total for i, total in enumerate(totals)}
    fetch(exe, feed, wanted)
    return {**fetch(exe, feed, wanted), "names": [total.name for total in totals]}


@case
def selected_rows(fluid):
    layers, ids = fluid.layers, fluid.data("ids", [-1, 1], "int64")
    words = layers.embedding(ids, [6, 2], is_sparse=True)
    ((_, rows),) = fluid.backward.append_backward(layers.reduce_sum(layers.sin(words)))
    merged = layers.merge_selected_rows(rows)
    wanted = {
        "rows": layers.get_tensor_from_selected_rows(rows),
        "merged": layers.get_tensor_from_selected_rows(merged),
    }
    return fetch(start(fluid), {"ids": np.array([[4], [1], [4], [0]])}, wanted)
