from fluidc import layers

SAMPLES = {
    "mul": lambda g: layers.mul(g.floats(2, 3, 4), g.floats(4, 5, 2), x_num_col_dims=2),
    "matmul": lambda g: layers.matmul(g.floats(3, 4), g.floats(5, 4), transpose_y=True, alpha=0.5),
    "batched": lambda g: layers.matmul(g.floats(2, 4, 3), g.floats(2, 4, 5), transpose_x=True),
    "broadcast": lambda g: layers.matmul(g.floats(2, 1, 3, 4), g.floats(2, 3, 4, 2)),
    "by a vector": lambda g: layers.matmul(g.floats(2, 3, 4), g.floats(4)),
    "fc": lambda g: layers.fc(g.floats(2, 3, 4), 5, num_flatten_dims=2, act="tanh"),
    "vocabulary": lambda g: layers.softmax_with_cross_entropy(
        layers.fc(g.floats(3, 1), 512), g.ints(3, 1, high=512)
    ),
}
