"""Rarer mathematical layers, kinks, constants, and what arithmetic does with a LoD."""

import numpy as np
from harness import case, fetch, floats, ints, lod, rejects, start, under_alias
from layers_common import both_ways, forward

X = {"x": floats("x", (2, 3, 4), -3, 3)}
IMAGES = {"x": floats("x", (2, 4, 2, 3))}
MATRICES = {"x": floats("x", (3, 4)), "y": floats("y", (3, 4)), "w": floats("w", (4, 4))}


def unary(fluid, names):
    def builder(name):
        return lambda x: getattr(fluid.layers, name)(x)

    return {name: builder(name) for name in names.split()}


@case
def rarer_activations(fluid):
    layers = fluid.layers
    return both_ways(
        fluid,
        X,
        **unary(fluid, "thresholded_relu hard_shrink softshrink mish atan"),
        threshold=lambda x: layers.thresholded_relu(x, threshold=-0.5),
        shrink=lambda x: [layers.hard_shrink(x, 1.5), layers.softshrink(x, 1.5)],
        selu=lambda x: layers.selu(x, scale=2.0, alpha=0.5),
        hard_swish=lambda x: layers.hard_swish(x, threshold=4.0, scale=4.0, offset=1.0),
        inverse=lambda x: [layers.asin(x * 0.3), layers.acos(x * 0.3), layers.log1p(x * 0.3)],
    )


@case
def activations_at_their_kinks(fluid):
    feed = {"x": np.array([[-3, -2.5, -1, -0.5, 0, 0.5, 1, 2.5, 3, 6, 24]], "float32")}
    names = "relu6 leaky_relu elu selu brelu hard_sigmoid hard_swish thresholded_relu"
    return both_ways(fluid, feed, **unary(fluid, names + " hard_shrink softshrink softsign floor"))


@case
def prelu_modes_and_maxout(fluid):
    layers = fluid.layers
    return both_ways(
        fluid,
        IMAGES,
        channel=lambda x: layers.prelu(x, "channel"),
        element=lambda x: layers.prelu(x, "element"),
        maxout=lambda x: layers.maxout(x, 2),
        maxout_last=lambda x: layers.maxout(x, 3, axis=-1),
    )


@case
def products_and_logsumexp(fluid):
    layers = fluid.layers
    return both_ways(
        fluid,
        MATRICES,
        dot=lambda x, y: layers.dot(x, y),
        addmm=lambda x, y, w: layers.addmm(y, x, w),
        addcmul=lambda x, y: layers.addcmul(x, x, y, value=0.5),
        logsumexp=lambda x: [layers.logsumexp(x), layers.logsumexp(x, 1, keepdim=True)],
        clamp=lambda x: layers.clamp(x, min=-0.5, max=0.2),
    )


@case
def numbers_given_as_variables(fluid):
    layers = fluid.layers

    def number(value):
        return layers.fill_constant([1], "float32", value)

    return forward(
        fluid,
        X,
        scale=lambda x: layers.scale(x, number(3), bias=1.0),
        pow=lambda x: layers.pow(x, number(3)),
        clamp=lambda x: layers.clamp(x, number(-1), number(0.5)),
        fill=lambda: layers.fill_constant([2], "float32", number(2.5)),
        shaped=lambda x: layers.fill_constant(layers.shape(x), "int64", 4),
    )


@case
def operators_line_up_batch_axes(fluid):
    feed = {"x": floats("x", (3, 3, 3)), "y": floats("y", (3, 3)), "z": floats("z", (3,))}
    return both_ways(fluid, feed, mask=lambda x, y: x * y, weight=lambda x, z: x + z)


@case
def integers_with_signs(fluid):
    under_alias(fluid)
    layers = fluid.layers
    feed = {"x": ints("x", (3, 4), 20, low=-20), "y": ints("y", (3, 4), 5, low=2)}
    return forward(
        fluid,
        feed,
        div=lambda x, y: [x / y, x / -3],
        scale=lambda x: layers.scale(x, 2.5, 1.5),
        mean=lambda x: layers.reduce_mean(x, 1),
        extremes=lambda x, y: [layers.elementwise_max(x, y), layers.reduce_min(x, 0)],
        unary=lambda x: [layers.abs(x), layers.square(x), layers.cumsum(x)],
        increment=lambda x: layers.increment(layers.reduce_sum(x), 3),
    )


@case
def more_constants(fluid):
    layers = fluid.layers
    return forward(
        fluid,
        X,
        eye=lambda: [layers.eye(3), layers.eye(2, 3, [2], "int64")],
        diag=lambda: layers.diag(np.array([1, 2, 3], "int32")),
        linspace=lambda: [
            layers.linspace(0, 10, 5, "float32"),
            layers.linspace(2, 5, 1, "float64"),
        ],
        arange=lambda: [layers.arange(1, 6), layers.range(0, 0.3, 0.1, "float32")],
        full=lambda x: [layers.full([2, 1], 3, dtype="int32"), layers.full_like(x, 0.5)],
        flags=lambda: layers.assign(np.array([True, False])),
    )


@case
def checks_of_whole_tensors(fluid):
    layers = fluid.layers
    feed = {**X, "y": np.array([[1, np.inf]], "float32"), "z": np.array([[np.nan]], "float32")}
    return forward(
        fluid,
        feed,
        finite=lambda x, y, z: [layers.isfinite(v) for v in (x, y, z)],
        inf=lambda x, y, z: [layers.has_inf(v) for v in (x, y, z)],
        nan=lambda x, y, z: [layers.has_nan(v) for v in (x, y, z)],
        close=lambda x: [layers.allclose(x, x * 1.000001), layers.allclose(x, x * 1.1)],
        empty=lambda x: layers.is_empty(x),
        by_norm=lambda x: [layers.clip_by_norm(x, 1.0), layers.clip_by_norm(x, 100.0)],
    )


@case
def which_results_keep_the_lod(fluid):
    layers, x = fluid.layers, fluid.data("x", [-1, 3], lod_level=1)
    wanted = {
        "rows": layers.reduce_sum(x, 1),
        "columns": layers.reduce_max(x, 0),
        "zeros": layers.zeros_like(x),
        "ones": layers.ones_like(x),
        "compared": x > 0,
        "top": layers.topk(x, 2)[1],
        "sorted": layers.argsort(x)[0],
        "argmax": layers.argmax(x, 1),
        "cumsum": layers.cumsum(x),
        "per_sequence": layers.fill_constant_batch_size_like(x, [-1, 2], "float32", 1),
    }
    return fetch(start(fluid), {"x": lod(fluid, floats("x", (5, 3)), [2, 3])}, wanted)


@case
def step_counters_are_shared_by_name(fluid):
    counter = fluid.layers.autoincreased_step_counter
    wanted = {"first": counter(), "again": counter(), "own": counter("own", begin=5, step=2)}
    exe = start(fluid)
    return {f"{k}{run}": v for run in range(2) for k, v in fetch(exe, {}, wanted).items()}


@rejects("float32", "float64")
def elementwise_of_two_float_types(fluid):
    feed = {**X, "y": X["x"].astype("float64")}
    forward(fluid, feed, total=lambda x, y: fluid.layers.elementwise_add(x, y))
