"""IfElse, and loops that are written with rank tables."""

import numpy as np
from harness import case, fetch, floats, gradients, lod, start


@case
def if_else_routes_rows_and_gradients(fluid):
    layers, x = fluid.layers, fluid.data("x", [-1, 3])
    x.stop_gradient = False
    branch = layers.IfElse(layers.reduce_sum(x, 1, keep_dim=True) > 0.0)
    with branch.true_block():
        rows = branch.input(x)
        branch.output(layers.fc(rows, 2, act="tanh"), rows * 2.0)
    with branch.false_block():
        rows = branch.input(x)
        branch.output(layers.fc(rows, 2), layers.exp(rows))
    first, second = branch()
    wanted = {"first": first, "second": second, **gradients(fluid, [first, second], [x])}
    return fetch(start(fluid), {"x": floats("x", (6, 3))}, wanted)


@case
def if_else_with_one_side(fluid):
    x = fluid.data("x", [-1, 1])
    branch = fluid.layers.IfElse(x > 0.0)
    with branch.false_block():
        branch.output(branch.input(x) - 1.0)
    return fetch(start(fluid), {"x": np.float32([[1], [-2], [-3]])}, {"out": branch()[0]})


@case
def sequences_are_split_and_merged(fluid):
    flow, x = fluid.layers.control_flow, fluid.data("x", [-1, 2], lod_level=1)
    mask = fluid.data("mask", [-1, 1], "bool")
    chosen, rest = flow.split_lod_tensor(x, mask)
    wanted = {"chosen": chosen, "rest": rest, "all": flow.merge_lod_tensor(chosen, rest, x, mask)}
    feed = {
        "x": lod(fluid, floats("x", (6, 2)), [2, 1, 3]),
        "mask": np.array([[1], [0], [1]], bool),
    }
    return fetch(start(fluid), feed, wanted)


@case
def a_recurrence_from_rank_tables(fluid):
    layers, flow = fluid.layers, fluid.layers.control_flow
    x, first = fluid.data("x", [-1, 2], lod_level=1), fluid.data("first", [-1, 2])
    x.stop_gradient = first.stop_gradient = False
    table = flow.lod_rank_table(x)
    steps, results = flow.lod_tensor_to_array(x, table), layers.create_array("float32")
    state = ordered = layers.reorder_lod_tensor_by_rank(first, table)
    for step in range(3):
        i = layers.fill_constant([1], "int64", step)
        state = layers.tanh(flow.shrink_memory(state, i, table) + layers.array_read(steps, i))
        layers.array_write(state, i, results)
    out = flow.array_to_lod_tensor(results, table)
    wanted = {"out": out, "ordered": ordered, "longest": flow.max_sequence_len(table)}
    wanted.update(gradients(fluid, [out], [x, first]))
    feed = {"x": lod(fluid, floats("x", (6, 2)), [2, 1, 3]), "first": floats("first", (3, 2))}
    return fetch(start(fluid), feed, wanted)
