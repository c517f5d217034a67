from fluidc import layers


def labels(g, *shape):
    return g.values(g.rng.uniform(0.1, 1, shape), g.dtype)


def custom_tree(g):
    table, code = g.values([[0, 1, 3], [0, 2, -1]]), g.values([[1, 0, 1], [0, 1, -1]])
    label = g.ints(2, 1, high=4)
    return layers.hsigmoid(
        g.floats(2, 3), label, 4, path_table=table, path_code=code, is_custom=True
    )


SAMPLES = {
    "cross_entropy": lambda g: [
        layers.cross_entropy(
            g.floats(4, 3, low=0.1), g.values([[0], [1], [2], [1]]), ignore_index=2
        ),
        layers.cross_entropy(g.floats(2, 4, 3, low=0.1), g.ints(2, 4, high=3)),
        layers.cross_entropy(g.floats(4, 3, low=0.1), labels(g, 4, 3), soft_label=True),
    ],
    "loss and softmax": lambda g: layers.softmax_with_cross_entropy(
        g.floats(2, 3, 4), g.ints(2, 1, 4, high=3), ignore_index=0, return_softmax=True, axis=1
    ),
    "softmax alone": lambda g: layers.softmax_with_cross_entropy(
        g.floats(2, 3), g.ints(2, 1, high=3), return_softmax=True
    )[1],
    "soft labels of any sum": lambda g: layers.softmax_with_cross_entropy(
        g.floats(3, 4), labels(g, 3, 4), soft_label=True, axis=0
    ),
    "sigmoid": lambda g: layers.sigmoid_cross_entropy_with_logits(
        g.floats(1, 3), g.values([[0, -100, 0.7]], g.dtype), normalize=True
    ),
    "log_loss": lambda g: layers.log_loss(g.floats(4, 1, low=0.1, high=0.9), labels(g, 4, 1)),
    "huber": lambda g: layers.huber_loss(g.floats(5, 2), g.floats(5, 2), 0.5),
    "smooth_l1": lambda g: layers.smooth_l1(
        g.floats(3, 2, 4), g.floats(3, 2, 4), labels(g, 3, 2, 4), labels(g, 3, 2, 4), 1.5
    ),
    "ranking": lambda g: [
        loss(labels(g, 6, 1), g.floats(6, 1), g.floats(6, 1))
        for loss in (layers.rank_loss, layers.margin_rank_loss)
    ],
    "bpr": lambda g: layers.bpr_loss(g.floats(3, 4), g.ints(3, 1, high=4)),
    "kldiv": lambda g: [
        layers.kldiv_loss(g.floats(2, 3), labels(g, 2, 3), reduction)
        for reduction in ("none", "sum", "mean", "batchmean")
    ],
    "sampled softmax": lambda g: layers.sampled_softmax_with_cross_entropy(
        g.floats(5, 6), g.ints(5, 1, high=6), 4, seed=1
    ),
    "nce": lambda g: layers.nce(
        g.floats(3, 4), g.ints(3, 2, high=5), 5, labels(g, 3, 1), sampler="log_uniform", seed=1
    ),
    "hsigmoid": lambda g: layers.hsigmoid(g.floats(6, 3), g.ints(6, 1, high=5), 5),
    "custom tree": custom_tree,
}
