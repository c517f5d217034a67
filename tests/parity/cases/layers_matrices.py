"""Diagonals, boxes, grids, small products, and the image layers that sequence models use."""

import numpy as np
from harness import case, fetch, floats, ints, start
from layers_common import both_ways, forward

IMAGES = {"x": floats("x", (2, 4, 5, 7))}


@case
def products_and_distances(fluid):
    layers = fluid.layers
    return both_ways(
        fluid,
        {
            "a": floats("a", (2, 3, 3)),
            "b": floats("b", (2, 3, 3)),
            "m": floats("m", (3, 2)),
            "v": floats("v", (3,)),
        },
        t=lambda m: layers.t(m),
        kron=lambda a, m: layers.kron(a, m),
        cross=lambda a, b: [layers.cross(a, b), layers.cross(a, b, -1)],
        trace=lambda a: [layers.trace(a), layers.trace(a, 1, 2, 1), layers.trace(a, -1, -2, -1)],
        trace_of_matrix=lambda m: layers.trace(m),
        dist=lambda a, b: [layers.dist(a, b, p) for p in (2, 1, 3.5, np.inf, -np.inf)],
        dist_broadcast=lambda a, v: layers.dist(a, v),
    )


@case
def coordinates_and_diagonals(fluid):
    layers = fluid.layers
    return forward(
        fluid,
        {"m": ints("m", (3, 4), 2, dtype="float32"), "v": floats("v", (3,)), "w": floats("w", 2)},
        t=lambda v: layers.t(v),
        trace=lambda m: layers.trace(m, 1, 1, 0),
        nonzero=lambda m: [layers.nonzero(m), *layers.nonzero(m, True)],
        diag_embed=lambda m: [layers.diag_embed(m), layers.diag_embed(m, -1, 2, 0)],
        meshgrid=lambda v, w: layers.meshgrid([v, w, v]),
        count=lambda m: layers.dist(m, m * 0, 0),
    )


@case
def boxes_and_samples(fluid):
    layers = fluid.layers

    def number(value):
        return layers.fill_constant([1], "int32", value)

    def numbers(*values):
        return layers.assign(np.array(values, "int32"))

    return both_ways(
        fluid,
        {"m": floats("m", (3, 5)), "label": floats("like", (2, 2)), "i": ints("i", (3, 4), 5)},
        index_sample=lambda m, i: layers.index_sample(m, i),
        crop=lambda m: layers.crop(m, [2, 3], [1, 1]),
        crop_like=lambda m: layers.crop(m, layers.ones([2, 2], "float32"), numbers(0, 3)),
        crop_tensor=lambda m: layers.crop_tensor(m, [2, -1], [1, 2]),
        by_entries=lambda m: layers.crop_tensor(m, [number(2), 3], [0, number(1)]),
        by_vectors=lambda m: layers.crop_tensor(m, numbers(1, 4), [2, 0]),
    )


@case
def transposed_convolutions(fluid):
    layer = fluid.layers.conv2d_transpose
    return both_ways(
        fluid,
        IMAGES,
        plain=lambda x: layer(x, 3, filter_size=3, act="tanh"),
        strided=lambda x: layer(x, 6, None, [2, 3], [1, 0], 2, [1, 2], groups=2),
        sized=lambda x: layer(x, 2, [12, 15], 3, stride=2, bias_attr=False),
        no_filter_size=lambda x: layer(x, 2, [11, 14], stride=2, padding=1),
        uneven=lambda x: layer(x, 2, filter_size=3, padding=[1, 0, 0, 2]),
        same=lambda x: layer(x, 2, filter_size=4, stride=2, padding="SAME"),
        channels_last=lambda x: layer(x, 2, filter_size=2, data_format="NHWC"),
    )


@case
def adaptive_pooling(fluid):
    layer = fluid.layers.adaptive_pool2d
    return {
        **both_ways(
            fluid,
            IMAGES,
            mean=lambda x: layer(x, [3, 4], "avg"),
            most=lambda x: layer(x, [2, 3]),
            larger=lambda x: layer(x, 8, "avg"),
        ),
        **forward(fluid, IMAGES, index=lambda x: layer(x, 3, require_index=True)),
    }


@case
def instance_and_spectral_norm(fluid):
    layers = fluid.layers
    return {
        **both_ways(fluid, IMAGES, instance=lambda x: layers.instance_norm(x, 1e-3)),
        **forward(
            fluid,
            {"w": floats("w", (3, 4, 2))},
            spectral=lambda w: [layers.spectral_norm(w), layers.spectral_norm(w, 1, 3)],
        ),
    }


@case
def images_as_sequences(fluid):
    layers, x = fluid.layers, fluid.data("x", [-1, 4, 5, 7])
    sizes = fluid.data("sizes", [-1, 2])
    x.stop_gradient = False
    columns = layers.im2sequence(x, [5, 1])
    padded = layers.im2sequence(x, [2, 3], [2, 1], [1, 0, 2, 1])
    cut = layers.im2sequence(x, 2, input_image_size=sizes, out_stride=2)
    loss = layers.reduce_sum(layers.sin(columns)) + layers.reduce_sum(layers.sin(padded))
    wanted = {"columns": columns, "padded": padded, "cut": cut, "d": fluid.gradients(loss, x)[0]}
    return fetch(start(fluid), {**IMAGES, "sizes": np.array([[9, 14], [6, 7]], "float32")}, wanted)
