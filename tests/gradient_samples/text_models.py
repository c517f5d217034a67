import fluidc as fluid
from fluidc import layers
from fluidc.fluid_api.layers.builder import Layer


def depthwise(g):
    inputs = {
        "Input": g.floats(2, 2, 4, 3),
        "Filter": layers.create_parameter([4, 1, 2, 2], g.dtype),
    }
    return Layer("conv2d").op("depthwise_conv2d", inputs, {"groups": 2})


SAMPLES = {
    "embedding": lambda g: layers.embedding(g.ints(7, 1, high=4), [4, 3], dtype=g.dtype),
    "padded embedding": lambda g: fluid.embedding(
        g.ints(3, 4, high=4), [4, 3], padding_idx=1, dtype=g.dtype
    ),
    "position encoding": lambda g: layers.add_position_encoding(g.floats(2, 3, 4), 0.5, 2),
    "dropout": lambda g: [
        layers.dropout(g.floats(4, 5), 0.4, is_test, 7, dropout_implementation=implementation)
        for is_test in (False, True)
        for implementation in ("downgrade_in_infer", "upscale_in_train")
    ],
    "layer_norm": lambda g: [
        layers.layer_norm(g.floats(2, 3, 4), scale, shift)
        for scale in (False, True)
        for shift in (False, True)
    ],
    "batch_norm": lambda g: [
        layers.batch_norm(g.floats(4, 3)),
        layers.batch_norm(g.floats(2, 3, 2, 4), data_layout="NHWC"),
        layers.batch_norm(g.floats(2, 3, 4), use_global_stats=True),
    ],
    "group_norm": lambda g: [
        layers.group_norm(g.floats(2, 4, 3, 6), 2, 1e-5, True, True, data_layout=layout)
        for layout in ("NCHW", "NHWC")
    ],
    "l2_normalize": lambda g: layers.l2_normalize(g.floats(2, 3, 4), 1, 0.1),
    "cos_sim": lambda g: [layers.cos_sim(g.floats(3, 4), g.floats(rows, 4)) for rows in (1, 3)],
    "bilinear": lambda g: layers.bilinear_tensor_product(g.floats(3, 4), g.floats(3, 2), 5),
    "conv2d": lambda g: layers.conv2d(g.floats(2, 4, 7, 6), 6, [3, 2], 2, [1, 0, 2, 1], [1, 2], 2),
    "conv2d of text": lambda g: layers.conv2d(g.floats(2, 5, 4, 1), 3, [2, 4], data_format="NHWC"),
    "conv2d with an activation": lambda g: [
        layers.conv2d(g.floats(2, 3, 5, 1), 2, [3, 1], padding=[1, 0], act=act)
        for act in ("relu", "tanh", "sigmoid")
    ],
    "conv2d at few positions": lambda g: layers.conv2d(g.floats(1, 4, 3, 2), 4, 2, groups=2),
    "conv2d without a bias": lambda g: layers.conv2d(g.floats(2, 2, 4, 3), 3, 2, bias_attr=False),
    "depthwise conv2d": depthwise,
    "pool2d": lambda g: [
        layers.pool2d(g.floats(2, 2, 6, 5), [3, 2], kind, 2, [1, 0], ceil_mode=True)
        for kind in ("max", "avg")
    ],
    "global pool2d": lambda g: layers.pool2d(
        g.floats(2, 3, 4, 2), global_pooling=True, data_format="NHWC"
    ),
}
