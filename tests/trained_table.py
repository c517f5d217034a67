"""A small model with a table of embeddings, for the tests of optimizers."""

import numpy as np
from support import fresh_state, tensor_named

import fluidc as fluid
from fluidc import layers


def table_loss(sparse=True, height=8):
    vectors = fluid.embedding(fluid.data("ids", [-1], "int64"), [height, 4], sparse, param_attr="t")
    return layers.mean(layers.square(layers.fc(vectors, 3, param_attr="w", bias_attr="b") - 1))


def start():
    fluid.default_startup_program().random_seed = 1
    fluid.Executor().run(fluid.default_startup_program())


def step(number=0, *fetches, **feed):
    """Ids repeat within a batch, and rows come and go between batches."""
    ids = np.array([0, 1, 1, 2], "int64") + number
    return fluid.Executor().run(feed={"ids": ids, **feed}, fetch_list=list(fetches))


def parameters():
    return np.concatenate([np.array(tensor_named(name)).ravel() for name in "twb"])


def trained(optimize, sparse=True, steps=4):
    """All parameters after some steps of what `optimize(loss)` appends."""
    with fresh_state():
        optimize(table_loss(sparse))
        start()
        for number in range(steps):
            step(number)
        return parameters()
