"""What the recorded cases cannot show: sampling, sparse gradients, empty batches and refusals."""

import numpy as np
import pytest
from gradient_samples import losses, shaping, text_models
from support import Given

import fluidc as fluid
from fluidc import layers
from fluidc.errors import UnsupportedError
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.values import SelectedRows

SAMPLES = {**shaping.SAMPLES, **text_models.SAMPLES, **losses.SAMPLES}


def listed(outputs):
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def with_gradients(g, outputs):
    trained = [p for p in fluid.default_main_program().all_parameters() if p.trainable]
    gradients = fluid.gradients(listed(outputs), g.differentiable + trained)
    return g.run(*listed(outputs), *(d for d in gradients if d is not None))


@pytest.mark.parametrize("name", SAMPLES)
def test_float32_stays_float32(name):
    g = Given("float32")
    assert {result.dtype.name for result in with_gradients(g, SAMPLES[name](g))} == {"float32"}


EMPTY_BATCHES = {
    "reshape": (lambda g: layers.reshape(g.floats(0, 3, 4), [0, -1]), (0, 12)),
    "reshape to rows": (lambda g: layers.reshape(g.floats(0, 3, 4), [-1, 4]), (0, 4)),
    "split": (lambda g: layers.split(g.floats(0, 4), 2, 0), (0, 4)),
    "expand": (lambda g: layers.expand(g.floats(0, 4), [2, 2]), (0, 8)),
    "gather_nd": (lambda g: layers.gather_nd(g.floats(2, 3), g.ints(0, 1, high=2)), (0, 3)),
    "embedding": (lambda g: fluid.embedding(g.ints(0, high=2), [2, 3], dtype=g.dtype), (0, 3)),
    "dropout": (lambda g: layers.dropout(g.floats(0, 3), 0.5), (0, 3)),
    "layer_norm": (lambda g: layers.layer_norm(g.floats(0, 3)), (0, 3)),
    "batch_norm": (lambda g: layers.batch_norm(g.floats(0, 3)), (0, 3)),
    "cross_entropy": (lambda g: layers.cross_entropy(g.floats(0, 3), g.ints(0, 1, high=3)), (0, 1)),
    "hsigmoid": (lambda g: layers.hsigmoid(g.floats(0, 3), g.ints(0, 1, high=3), 3), (0, 1)),
    "bilinear": (
        lambda g: layers.bilinear_tensor_product(g.floats(0, 3), g.floats(0, 2), 4),
        (0, 4),
    ),
    "conv and pool": (
        lambda g: fluid.nets.simple_img_conv_pool(g.floats(0, 1, 5, 4), 3, [2, 4], [4, 1], 1),
        (0, 3, 1, 1),
    ),
}


@pytest.mark.parametrize("name", EMPTY_BATCHES)
def test_an_empty_batch_runs_both_ways(name):
    g, (build, shape) = Given(), EMPTY_BATCHES[name]
    result, *gradients = with_gradients(g, build(g))
    assert result.shape == shape
    assert not any(gradient.any() for gradient in gradients)


BAD_INPUT = {
    "one may be -1": lambda g: layers.reshape(g.floats(2, 3), [-1, -1]),
    "each of the 2 axes once": lambda g: layers.transpose(g.floats(2, 3), [0, 0]),
    "size is not 1": lambda g: layers.squeeze(g.floats(2, 3), [0]),
    "dtypes": lambda g: layers.concat([g.floats(2), g.values([1], "float32")]),
    "sections": lambda g: layers.split(g.floats(2, 3), [4, -1]),
    "stride other than 0": lambda g: g.floats(4)[::0],
    "one integer": lambda g: g.floats(4)[g.values([1, 2])],
    "coordinate 3": lambda g: layers.gather_nd(g.floats(4, 3), g.values([[0, 3]])),
    "updates must have": lambda g: layers.scatter(g.floats(4, 3), g.values([0]), g.floats(1, 1)),
    "fluid.embedding takes": lambda g: layers.embedding(g.ints(2, 3, high=2), [2, 2]),
    "must be integers": lambda g: fluid.embedding(g.floats(2), [2, 2]),
    "dropout_prob": lambda g: layers.dropout(g.floats(2), 1.5),
    "label must have": lambda g: layers.softmax_with_cross_entropy(g.floats(3, 2), g.values([[0]])),
    "label -1": lambda g: layers.softmax_with_cross_entropy(g.floats(1, 2), g.values([[-1]])),
    "distinct classes": lambda g: layers.sampled_softmax_with_cross_entropy(
        g.floats(1, 3), g.values([[0]]), 4
    ),
    "does not fit": lambda g: layers.conv2d(g.floats(1, 1, 2, 4), 2, [3, 4]),
    "probabilities must be": lambda g: layers.auc(g.floats(1, 2, low=2, high=3), g.values([[0]]))[
        0
    ],
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_is_explained(message):
    g = Given()
    with pytest.raises(ValueError, match=message):
        g.run(*listed(BAD_INPUT[message](g)))


def test_unsupported_options_are_refused():
    g = Given()
    with pytest.raises(UnsupportedError, match="is_distributed"):
        fluid.embedding(g.values([0]), [2, 2], is_distributed=True)
    with pytest.raises(UnsupportedError, match="ROC"):
        layers.auc(g.floats(1, 2), g.values([[0]]), curve="PR")


def test_a_sparse_gradient_holds_only_the_rows_read():
    ids, d_out = np.array([[7, 0], [7, 2]]), np.arange(8.0).reshape(2, 2, 2)
    gradient = OPERATORS["lookup_table_v2"].backward((10**12, 2), ids, d_out, padding_idx=0)
    assert isinstance(gradient, SelectedRows)
    assert gradient.rows.tolist() == [7, 7, 2]
    assert gradient.values.tolist() == [[0, 1], [4, 5], [6, 7]]


def test_sparse_and_dense_nce_take_the_same_step():
    g = Given()
    x, label = g.floats(3, 4), g.ints(3, 1, high=9)
    start = fluid.initializer.Constant(0.1)
    costs = [
        layers.nce(x, label, 9, param_attr=start, name=name, seed=1, is_sparse=name == "sparse")
        for name in ("sparse", "dense")
    ]
    fluid.optimizer.SGD(1.0).minimize(layers.mean(costs[0] + costs[1]))
    fluid.Executor().run(fluid.default_startup_program())
    fetches = ["sparse.w_0", "dense.w_0", "sparse.b_0", "dense.b_0"]
    sparse, dense, sparse_bias, dense_bias = fluid.Executor().run(None, g.feed, fetches)
    assert dense_bias.any()
    np.testing.assert_allclose(sparse, dense)
    np.testing.assert_allclose(sparse_bias, dense_bias)


ZIPF = np.log1p(1 / np.arange(1, 5)) / np.log(5)


@pytest.mark.parametrize(
    ("sampler", "shares"),
    [("uniform", [0.25] * 4), ("log_uniform", ZIPF), ("custom_dist", [0.1, 0.0, 0.6, 0.3])],
)
def test_nce_draws_from_its_distribution(sampler, shares):
    """With scores of 0, each draw of a class adds the same known amount to its bias's gradient."""
    g, draws, shares = Given(), 20_000, np.array(shares)
    custom = shares if sampler == "custom_dist" else None
    x = g.values([[0]], "float64")
    cost = layers.nce(x, g.values([[2]]), 4, None, None, "bias", draws, None, sampler, custom, 1)
    (gradient,) = fluid.gradients(cost * (draws + 1.0), cost.block.var("bias"))
    fluid.Executor().run(fluid.default_startup_program())
    (slopes,) = fluid.Executor().run(None, g.feed, [gradient])
    noise = shares * draws
    slopes[2] += 0.5 * noise[2] / (0.5 + noise[2])
    np.testing.assert_allclose(slopes.ravel() * (0.5 + noise) * 4 / draws, shares, atol=0.015)


def test_sampled_classes_are_distinct_and_shared_by_the_batch():
    labels = np.array([[3], [40]])
    samples, expected, *_ = OPERATORS["sample_logits"](
        np.zeros((2, 50)), labels, None, None, 1, num_samples=30
    )
    assert samples[:, 0].tolist() == [3, 40]
    assert len(set(samples[0, 1:])) == 30
    assert samples[0, 1:].tolist() == samples[1, 1:].tolist()
    assert (np.diff(expected[0, 1:][samples[0, 1:].argsort()]) < 0).all()
