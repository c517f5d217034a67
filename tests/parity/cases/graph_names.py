"""The names of layers' results, by which programs fetch them and prune models."""

import numpy as np
from graph_builders import leaves
from harness import case


def names(**results):
    return {label: variable.name for label, variable in leaves(results).items()}


def inputs(fluid):
    return fluid.data("x", [4, 6], "float32"), fluid.data("ids", [4, 1], "int64")


@case
def cells_and_normalization(fluid):
    layers, (x, _) = fluid.layers, inputs(fluid)
    return names(
        lstm_unit=layers.lstm_unit(x, x, x),
        gru_unit=layers.gru_unit(fluid.data("gates", [4, 18], "float32"), x, 18),
        batch_norm=layers.batch_norm(x),
        activated_batch_norm=layers.batch_norm(x, act="relu"),
        layer_norm=layers.layer_norm(x),
        named_layer_norm=layers.layer_norm(x, name="norm"),
    )


@case
def losses_and_measures(fluid):
    layers, (x, ids) = fluid.layers, inputs(fluid)
    tokens = fluid.data("tokens", [-1, 6], "float32", lod_level=1)
    tags = fluid.data("tags", [-1, 1], "int64", lod_level=1)
    return names(
        huber=layers.huber_loss(x, x, 1.0),
        smooth_l1=layers.smooth_l1(x, x),
        crf=layers.linear_chain_crf(tokens, tags, fluid.ParamAttr("transitions")),
        nce=layers.nce(x, ids, 9),
        sampled=layers.sampled_softmax_with_cross_entropy(x, ids, 2),
        auc=layers.auc(x, ids),
        later=x * 2.0,
    )


@case
def beam_search_and_arrays(fluid):
    layers = fluid.layers
    ids = fluid.data("ids", [-1, 1], "int64", lod_level=2)
    scores = fluid.data("scores", [-1, 1], "float32", lod_level=2)
    written = layers.array_write(scores, layers.zeros([1], "int64"))
    return names(
        step=layers.beam_search(ids, scores, ids, scores, 2, 0, return_parent_idx=True),
        empty=layers.create_array("float32"),
        written=written,
        length=layers.array_length(written),
    )


@case
def mathematics(fluid):
    layers, (x, _) = fluid.layers, inputs(fluid)
    bound, cube = fluid.data("bound", [1], "float32"), fluid.data("cube", [2, 2, 2], "float32")
    return names(
        log_softmax=layers.log_softmax(x),
        cast_log_softmax=layers.log_softmax(x, dtype="float64"),
        logsumexp=layers.logsumexp(x),
        clamp=layers.clamp(x, bound, bound),
        roll=layers.roll(x, 1),
        tril=layers.tril(x),
        bmm=layers.bmm(cube, cube),
        equal=layers.elementwise_equal(x, x),
        rank=layers.rank(x),
        randn=layers.randn([2]),
        later=[layers.exp(x), layers.log(x), layers.reduce_sum(x), layers.reduce_max(x)],
        others=[layers.matmul(cube, cube), layers.cast(x, "int32"), layers.shape(x)],
    )


@case
def subscripts_and_sizes_from_variables(fluid):
    layers, (x, _) = fluid.layers, inputs(fluid)
    size = fluid.data("size", [1], "int32")
    return names(
        row=x[1],
        rows=x[1:3],
        mirrored=x[::-1],
        stepped=x[0:4:2],
        chosen=x[size],
        filled=layers.fill_constant([size, 2], "float32", 1.0),
        full=layers.full([2], 1.0),
        rolled=layers.roll(x, 1, 0),
        sliced=layers.slice(x, [0], [0], [1]),
        reshaped=layers.reshape(x, [size, 2]),
        later=[x * 2.0, layers.zeros([1], "float32"), layers.assign(np.zeros(1, "float32"))],
    )


@case
def results_that_take_the_name_as_it_is(fluid):
    layers, (x, _) = fluid.layers, inputs(fluid)
    return names(
        clip=layers.clip(x, 0.0, 1.0, name="a"),
        clip_by_norm=layers.clip_by_norm(x, 1.0, name="b"),
        dot=layers.dot(x, x, name="c"),
        flip=layers.flip(x, [0], name="d"),
        triu=layers.triu(x, name="e"),
        randint=layers.randint(3, name="f"),
    )
