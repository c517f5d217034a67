"""Convolution, pooling, the rarer losses and the rarer ways to index."""

import numpy as np
from harness import case, fetch, floats, ints, rejects, start
from layers_common import both_ways, forward
from lod_builders import RAGGED, Bench

TEXT = {"x": floats("x", (2, 1, 7, 5))}
IMAGES = {"x": floats("x", (2, 4, 7, 6))}
ROWS = {"x": floats("x", (4, 5)), "y": floats("y", (4, 5))}
LABEL = {"label": np.array([[1], [4], [0], [3]], "int64")}


@case
def convolution_over_time_and_max_pooling(fluid):
    layers = fluid.layers
    return both_ways(
        fluid,
        TEXT,
        trigrams=lambda x: layers.conv2d(x, 3, [3, 5], padding=[1, 0], act="tanh"),
        pooled=lambda x: layers.pool2d(layers.conv2d(x, 3, [2, 5]), global_pooling=True),
        net=lambda x: fluid.nets.simple_img_conv_pool(x, 3, [3, 5], [2, 1], 2, act="relu"),
    )


@case
def conv2d_strides_pads_dilates_and_groups(fluid):
    conv2d = fluid.layers.conv2d
    return both_ways(
        fluid,
        IMAGES,
        strided=lambda x: conv2d(x, 3, 3, stride=[2, 3], padding=1, bias_attr=False),
        dilated=lambda x: conv2d(x, 2, [2, 3], dilation=[3, 2], padding=[1, 0, 2, 1]),
        grouped=lambda x: conv2d(x, 6, 2, groups=2),
        depthwise=lambda x: conv2d(x, 4, 2, groups=4),
        same=lambda x: conv2d(x, 2, [2, 3], stride=2, padding="SAME"),
        valid=lambda x: conv2d(x, 2, 3, padding="valid"),
        per_axis=lambda x: conv2d(x, 2, 3, padding=[[0, 0], [0, 0], [1, 2], [0, 1]]),
        channels_last=lambda x: conv2d(x, 3, [2, 3], stride=[1, 2], data_format="NHWC"),
    )


@rejects("conv2d")
def conv2d_with_groups_that_do_not_divide(fluid):
    forward(fluid, IMAGES, out=lambda x: fluid.layers.conv2d(x, 3, 2, groups=3))


@case
def pool2d_windows(fluid):
    pool2d = fluid.layers.pool2d
    return both_ways(
        fluid,
        IMAGES,
        overlapping=lambda x: pool2d(x, 3, "max", 2, 1),
        ties=lambda x: pool2d(x - fluid.layers.assign(IMAGES["x"]), 2, "max", 2),
        exclusive=lambda x: pool2d(x, [3, 2], "avg", 2, 1),
        inclusive=lambda x: pool2d(x, [3, 2], "avg", 2, 1, exclusive=False),
        ceil_max=lambda x: pool2d(x, [2, 3], "max", 2, ceil_mode=True),
        ceil_avg=lambda x: pool2d(x, [2, 3], "avg", 2, ceil_mode=True),
        same=lambda x: pool2d(x, 3, "avg", 2, "SAME"),
        whole=lambda x: pool2d(x, pool_type="avg", global_pooling=True),
        channels_last=lambda x: pool2d(x, 2, "max", 2, data_format="NHWC"),
    )


@case
def bilinear_tensor_products(fluid):
    layers = fluid.layers
    return both_ways(
        fluid,
        {**ROWS, "z": floats("z", (4, 2))},
        default=lambda x, z: layers.bilinear_tensor_product(x, z, 3),
        bare=lambda x, y: layers.bilinear_tensor_product(x, y, 2, act="tanh", bias_attr=False),
    )


@case
def cosine_of_a_row_of_zeros(fluid):
    feed = {**ROWS, "x": ROWS["x"] * np.array([[1], [0], [1], [0]], "float32")}
    return both_ways(fluid, feed, cosine=lambda x, y: fluid.layers.cos_sim(x, y))


@case
def sampled_softmax_with_customized_samples(fluid):
    """The second and last rows sample their own class again."""
    samples = np.array([[1, 0, 2], [4, 4, 1], [0, 3, 2], [3, 1, 3]], "int64")
    probabilities = floats("probabilities", (4, 3), 0.1, 0.9)

    def loss(x, label, remove):
        customized = fluid.layers.assign(samples), fluid.layers.assign(probabilities)
        return fluid.layers.sampled_softmax_with_cross_entropy(
            x, label, 2, 1, remove, True, *customized
        )

    return both_ways(
        fluid,
        {**ROWS, **LABEL},
        hits_removed=lambda x, label: loss(x, label, True),
        hits_kept=lambda x, label: loss(x, label, False),
    )


@case
def hsigmoid_over_complete_and_custom_trees(fluid):
    hsigmoid = fluid.layers.hsigmoid
    table = np.array([[0, 1, 3], [0, 2, -1], [0, 1, -1], [0, 1, 3]], "int64")
    code = np.array([[1, 0, 1], [0, 1, -1], [1, 1, -1], [1, 0, 0]], "int64")
    return both_ways(
        fluid,
        {**ROWS, **LABEL, "table": table, "code": code},
        uneven=lambda x, label: hsigmoid(x, label, 6),
        full=lambda x, label: hsigmoid(x, label, 8, bias_attr=False),
        custom=lambda x, label, table, code: hsigmoid(
            x, label, 5, path_table=table, path_code=code, is_custom=True
        ),
    )


@case
def nce_whose_noise_is_one_class(fluid):
    x, label = fluid.data("x", [-1, 5]), fluid.data("label", [-1, 1], "int64")
    x.stop_gradient = False
    weight = fluid.initializer.NumpyArrayInitializer(floats("weight", (5, 5)))
    noise = {"sampler": "custom_dist", "custom_dist": np.eye(5)[2], "num_neg_samples": 3}
    cost = fluid.layers.nce(x, label, 5, param_attr=weight, **noise)
    fluid.backward.append_backward(fluid.layers.mean(cost))
    exe = fluid.Executor(fluid.CPUPlace())
    exe.run(fluid.default_startup_program())
    wanted = {"cost": cost, "x": "x@GRAD", "w": "nce_0.w_0@GRAD", "b": "nce_0.b_0@GRAD"}
    return fetch(exe, {"x": ROWS["x"], **LABEL}, wanted)


@case
def kldiv_and_weighted_smooth_l1(fluid):
    layers = fluid.layers
    return both_ways(
        fluid,
        {**ROWS, "label": floats("label", (4, 5), -0.2, 1)},
        none=lambda x, label: layers.kldiv_loss(x, label, "none"),
        mean=lambda x, label: layers.kldiv_loss(x, label),
        sum=lambda x, label: layers.kldiv_loss(x, label, "sum"),
        batchmean=lambda x, label: layers.kldiv_loss(x, label, "batchmean"),
        weighted=lambda x, y, label: layers.smooth_l1(x, y, label, label + 1, sigma=2.0),
    )


@case
def auc_over_a_sliding_window(fluid):
    x, label = fluid.data("x", [-1, 1]), fluid.data("label", [-1, 1], "int64")
    overall, recent, histograms = fluid.layers.auc(x, label, num_thresholds=9, slide_steps=2)
    exe, results = start(fluid), {}
    for step in range(4):
        feed = {"x": floats(f"x{step}", (9, 1), 0, 1), "label": ints(f"label{step}", (9, 1), 2)}
        values = exe.run(feed=feed, fetch_list=[overall, recent, *histograms])
        results.update({f"{step}:{i}": value for i, value in enumerate(values)})
    return results


@case
def normalizing_channels(fluid):
    layers = fluid.layers
    return both_ways(
        fluid,
        IMAGES,
        batch=lambda x: layers.batch_norm(x),
        batch_channels_last=lambda x: layers.batch_norm(x, data_layout="NHWC"),
        groups=lambda x: layers.group_norm(x, 2, param_attr="gain", bias_attr="offset"),
    )


@case
def position_encoding_of_padded_and_ragged_batches(fluid):
    encode = fluid.layers.add_position_encoding
    padded = both_ways(
        fluid,
        {"x": floats("x", (2, 5, 6)), "y": floats("y", (2, 3, 2))},
        wide=lambda x: encode(x, 0.5, 2.0),
        narrow=lambda y: encode(y, 1.0, 100.0),
    )
    bench = Bench(fluid)
    return {**padded, **bench.forward(ragged=encode(bench.sequences("x", 4, RAGGED), 1.0, 1.0))}


@case
def padding_rolling_and_masking(fluid):
    layers = fluid.layers
    return both_ways(
        fluid,
        {**IMAGES, "block": floats("block", (3, 4)), "small": floats("small", (2, 3))},
        constant=lambda x: layers.pad2d(x, [1, 0, 2, 1], pad_value=0.5),
        reflect=lambda x: layers.pad2d(x, [1, 2, 0, 3], "reflect"),
        edge=lambda x: layers.pad2d(x, [2, 1, 1, 0], "edge", data_format="NHWC"),
        like=lambda small: layers.pad_constant_like(layers.ones([3, 4], "float32"), small, 2.0),
        flip=lambda block: layers.flip(block, [0, -1]),
        roll=lambda block: layers.roll(block, [1, -1], [0, 1]),
        flat_roll=lambda block: layers.roll(block, 5),
        tril=lambda block: layers.tril(block, 1),
        triu=lambda block: layers.triu(block),
    )


@case
def selecting_by_index(fluid):
    layers = fluid.layers
    feed = {
        **ROWS,
        "ids": np.array([3, 0, 3, 1], "int64"),
        "z": ints("z", (4, 1), 2, dtype="int32"),
    }
    differentiated = both_ways(
        fluid,
        feed,
        columns=lambda x, ids: layers.index_select(x, ids, 1),
        multiplex=lambda x, y, z: layers.multiplex([x, y], z),
        scatter_nd=lambda z, x: layers.scatter_nd(z, x, [3, 5]),
    )
    counted = forward(
        fluid,
        feed,
        where=lambda x: layers.where(x > 0),
        size=lambda x: layers.size(x),
        unique=lambda ids: layers.unique(ids),
        counts=lambda ids: layers.unique_with_counts(ids, "int64"),
    )
    return {**differentiated, **counted}


@case
def sizes_given_by_tensors(fluid):
    layers = fluid.layers
    return both_ways(
        fluid,
        {**ROWS, "one": np.array([1], "int32"), "pair": np.array([2, 10], "int32")},
        reshape=lambda x, pair: layers.reshape(x, pair),
        actual_shape=lambda x, pair: layers.reshape(x, [-1, 5], actual_shape=pair),
        unsqueeze=lambda x, one: layers.unsqueeze(x, [one]),
        concat=lambda x, y, one: layers.concat([x, y], one),
        split=lambda x, one: layers.split(x, [one, 2, -1], dim=1),
        expand=lambda x, one: layers.expand(x, [one + 1, 1]),
        slice=lambda x, one: layers.slice(x, [0, 1], [one, 2], [3, one + 3]),
        backwards=lambda x, one: layers.strided_slice(x, [1], [one + 3], [-1], [-2]),
    )


@case
def which_layers_keep_the_lod(fluid):
    bench, layers = Bench(fluid), fluid.layers
    x, other = bench.sequences("x", 4, RAGGED), bench.sequences("other", 4, [5, 5])
    return bench.forward(
        rows_joined=layers.concat([x, other]),
        columns=x[:, 1:3],
        rows=x[1:],
        unsqueezed=layers.unsqueeze(x, [1]),
        squeezed=layers.squeeze(layers.unsqueeze(x, [2]), [2]),
        flattened=layers.flatten(x),
        stacked=layers.stack([x, other], 1),
        widened=layers.expand(x, [1, 2]),
        repeated=layers.expand(x, [2, 1]),
        padded=layers.pad(x, [0, 0, 1, 1]),
        reversed=layers.reverse(x, 1),
        unit=layers.l2_normalize(x, 1),
        cosine=layers.cos_sim(x, other),
        huber=layers.huber_loss(x, other, 1.0),
        smooth_l1=layers.smooth_l1(x, other),
    )
