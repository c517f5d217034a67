"""Every C row kernel against a plain NumPy twin, which computes in float64."""

import inspect

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_calls import row_kernel
from scipy import special
from scipy.special import expit as sigmoid
from support import Given, fresh_state

import fluidc as fluid
from fluidc._kernels import dispatch
from fluidc.graph_compiler.ops.algebra import axes
from fluidc.graph_compiler.ops.algebra.primitives import PRIMITIVES
from fluidc.runtime import keys, lines

# A twin takes the kernel's inputs, and by keyword the scalars that it uses.
SCALARS = {"s0": 0.25, "s1": 0.75, "s2": 0.5, "s3": 0.125}


def gru_reset(total, h):
    return sigmoid(total), sigmoid(total) * h


def shares(gate, sign):
    """Of the old state and of the candidate; with a sign of 1, the gate and its complement."""
    return gate * sign + (1 - sign) / 2, -gate * sign + (1 + sign) / 2


def gru_update(total, candidate, h, *, s0, s1):
    gate, candidate = sigmoid(total), np.tanh(candidate)
    keep, write = shares(gate, s0)
    return gate, candidate, h + write * (candidate - h) if s1 else keep * h + write * candidate


def gru_update_grad(gate, candidate, h, d, *, s0):
    keep, write = shares(gate, s0)
    return d * (h - candidate) * gate * (1 - gate) * s0, d * write * (1 - candidate**2), d * keep


def lstm(i, g, f, o, c, *, s0):
    i, g, f, o = sigmoid(i), np.tanh(g), sigmoid(f + s0), sigmoid(o)
    return i, g, f, o, f * c + i * g, o * np.tanh(f * c + i * g)


def lstm_grad(i, g, f, o, c, d_c, d_h):
    squashed = np.tanh(f * c + i * g)
    d_c = d_c + d_h * o * (1 - squashed**2)
    d_gates = d_c * g * i * (1 - i), d_c * i * (1 - g**2), d_c * c * f * (1 - f)
    return *d_gates, d_h * squashed * o * (1 - o), d_c * f


def momentum(parameter, velocity, g, *, s0, s1, s2):
    velocity = velocity * s1 + g
    return parameter - s0 * (g + velocity * s1 if s2 else velocity), velocity


def adagrad(parameter, squares, g, *, s0, s1):
    return parameter - s0 * g / (np.sqrt(squares + g * g) + s1), squares + g * g


def adam(parameter, m, v, g, *, s0, s1, s2, s3):
    m, v = s1 * m + (1 - s1) * g, s2 * v + (1 - s2) * g * g
    return parameter - s0 * m / (np.sqrt(v) + s3), m, v


def along_lines(reduce, x):
    return reduce(x, axis=-1, keepdims=True)


def normalize(x, *, s0):
    scale = 1 / np.sqrt(along_lines(np.var, x) + s0)
    return (x - along_lines(np.mean, x)) * scale, scale


def normalize_grad(y, scale, d):
    return (d - along_lines(np.mean, d) - y * along_lines(np.mean, d * y)) * scale


def softmax(x):
    return special.softmax(np.maximum(x - along_lines(np.max, x), -64), -1)


def cross_entropy(x, label):
    is_label = np.arange(x.shape[-1]) == label
    return special.softmax(x, -1), -along_lines(np.sum, special.log_softmax(x, -1) * is_label)


def cross_entropy_grad(softmax, label, d_loss):
    is_label = np.arange(softmax.shape[-1]) == label
    return (softmax - is_label) * d_loss * along_lines(np.any, is_label)


POINTWISE = {
    "copy": lambda x: x,
    "scale": lambda x, *, s0, s1: x * s0 + s1,
    "clip": lambda x, *, s0, s1: np.clip(x, s0, s1),
    "sigmoid": lambda x: sigmoid(x),
    "tanh": lambda x: np.tanh(x),
    "relu": lambda x: np.maximum(x, 0),
    "exp": lambda x: np.exp(x),
    "sqrt": lambda x: np.sqrt(x),
    "abs": lambda x: np.abs(x),
    "sign": lambda x: np.sign(x),
    "log": lambda x: np.log(x),
    "sin": lambda x: np.sin(x),
    "cos": lambda x: np.cos(x),
    "erf": lambda x: special.erf(x),
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_grad": lambda x, d: d * (special.ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "expm1": lambda x: np.expm1(x),
    "log1p": lambda x: np.log1p(x),
    "asin": lambda x: np.arcsin(x),
    "acos": lambda x: np.arccos(x),
    "atan": lambda x: np.arctan(x),
    "round": lambda x: np.rint(x),
    "floor": lambda x: np.floor(x),
    "ceil": lambda x: np.ceil(x),
    "mod": lambda x, y: x % y,
    "floordiv": lambda x, y: x // y,
    "greater_equal": lambda x, y: x >= y,
    "not_equal": lambda x, y: x != y,
    "both": lambda x, y: (x != 0) & (y != 0),
    "either": lambda x, y: (x != 0) | (y != 0),
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "max": lambda x, y: np.maximum(x, y),
    "min": lambda x, y: np.minimum(x, y),
    "pow": lambda x, y: x**y,
    "greater": lambda x, y: x > y,
    "equal": lambda x, y: x == y,
    "sigmoid_grad": lambda out, d: d * out * (1 - out),
    "tanh_grad": lambda out, d: d * (1 - out**2),
    "relu_grad": lambda out, d: np.where(out > 0, d, 0),
    "clip_grad": lambda x, d, *, s0, s1: np.where((x > s0) & (x < s1), d, 0),
    "add_scaled": lambda x, y, *, s0: x + y * s0,
    "mul_add": lambda x, y, z: x * y + z,
    "select": lambda x, y, z: np.where(x != 0, y, z),
    "gru_reset": gru_reset,
    "gru_reset_grad": lambda r, h, d, d_h: (d * h * r * (1 - r), d * r + d_h),
    "gru_update": gru_update,
    "gru_update_grad": gru_update_grad,
    "lstm": lstm,
    "lstm_grad": lstm_grad,
}
# These overwrite their first inputs.
UPDATES = {
    "sgd": lambda parameter, g, *, s0: parameter - s0 * g,
    "momentum": momentum,
    "adagrad": adagrad,
    "adam": adam,
}
ALONG_LINES = {
    "sum_cols": lambda x, *, s0: along_lines(np.sum, x) * s0,
    "sum_squares": lambda x: along_lines(np.sum, x * x),
    "max_cols": lambda x: along_lines(np.max, x),
    "sum_lines": lambda x, *, s0: x.sum(1, keepdims=True) * s0,
    "dot_cols": lambda x, y, *, s0: along_lines(np.sum, x * y) * s0,
    "dot_lines": lambda x, scale, *, s0: (x * scale).sum(1, keepdims=True) * s0,
    "max_lines": lambda x: x.max(1, keepdims=True),
    "min_cols": lambda x: along_lines(np.min, x),
    "min_lines": lambda x: x.min(1, keepdims=True),
    "prod_lines": lambda x: x.prod(1, keepdims=True),
    "softmax": lambda x: softmax(x),
    "softmax_grad": lambda y, d: y * (d - along_lines(np.sum, y * d)),
    "log_softmax": lambda x: special.log_softmax(x, -1),
    "cross_entropy": cross_entropy,
    "cross_entropy_grad": cross_entropy_grad,
    "normalize": normalize,
    "normalize_grad": normalize_grad,
}
TWINS = {**POINTWISE, **UPDATES, **ALONG_LINES}
TESTED_ALONE = {"fill", "dropout_mask", "matmul", "prod_cols", "cumsum", "copy_strided", "add_rows"}
# These have their twins in test_update_kernels.py.
TESTED_ALONE |= {"adamax", "adadelta", "decayed_adagrad", "rmsprop", "centered_rmsprop", "ftrl"}
TESTED_ALONE |= {"sparse_matmul"}
# These are in test_windows.py.
TESTED_ALONE |= {"add_weighted_lines", "max_with_lines"}
# These are in test_decoding_kernels.py.
TESTED_ALONE |= {"outside", "take", "take_codes", "first_best", "sample", "choose_beams"}
TESTED_ALONE |= {"lars_momentum", "lamb_moments", "lamb_squares", "lamb"}

DTYPES = st.sampled_from(["float32", "float64"])
WIDTHS = st.sampled_from([1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 33, 64, 65, 130, 259])
SHAPES = st.tuples(st.integers(1, 5), st.integers(1, 3), WIDTHS)
few_examples = settings(max_examples=10)


def parameter_names(name, keywords=False):
    parameters = inspect.signature(TWINS[name]).parameters.values()
    return [p.name for p in parameters if (p.kind is p.KEYWORD_ONLY) == keywords]


def inputs_for(name, shape, dtype):
    """Multiples of 1/8, so that zeros, ties and the scalars themselves come up."""
    rng, one_per_line = np.random.default_rng(shape), (*shape[:-1], 1)
    return [
        rng.integers(-1, shape[-1] + 1, one_per_line)
        if parameter == "label"
        else (
            rng.integers(-16, 17, one_per_line if parameter in ("scale", "d_loss") else shape) / 8
        ).astype(dtype)
        for parameter in parameter_names(name)
    ]


def twin_results(name, inputs, scalars=SCALARS):
    used = {key: scalars[key] for key in parameter_names(name, keywords=True)}
    with np.errstate(all="ignore"):
        results = TWINS[name](*(x.astype(np.float64) for x in inputs), **used)
    return results if isinstance(results, tuple) else (results,)


def check(name, results, expected):
    for result, wanted in zip(results, expected, strict=True):
        tolerance = 100 * np.finfo(result.dtype).eps
        np.testing.assert_allclose(result, wanted, tolerance, tolerance, err_msg=name)


def check_applied(name, inputs):
    """The outputs are windows, so that a write beyond a line's end shows."""
    expected = twin_results(name, np.broadcast_arrays(*inputs) if name in POINTWISE else inputs)
    rooms = [np.full((*e.shape[:2], e.shape[2] + 1), 99, inputs[0].dtype) for e in expected]
    outputs = [room[..., :-1] for room in rooms]
    row_kernel(name, (*outputs, *inputs), tuple(SCALARS.values()))
    check(name, outputs, expected)
    assert all((room[..., -1] == 99).all() for room in rooms), name


def test_every_kernel_has_a_twin():
    assert set(dispatch.ROW_KERNELS) == TWINS.keys() | TESTED_ALONE


@few_examples
@given(shape=SHAPES, dtype=DTYPES)
def test_kernels_on_lines(kernel_variant, shape, dtype):
    for name in (*POINTWISE, *ALONG_LINES):
        check_applied(name, inputs_for(name, shape, dtype))


@few_examples
@given(shape=SHAPES, dtype=DTYPES, axis=st.integers(0, 2), position=st.integers(0, 6))
def test_pointwise_kernels_broadcast_an_input(kernel_variant, shape, dtype, axis, position):
    for name in POINTWISE:
        inputs = inputs_for(name, shape, dtype)
        chosen = position % len(inputs)
        inputs[chosen] = np.broadcast_to(inputs[chosen].take([0], axis), shape)
        check_applied(name, inputs)


@few_examples
@given(shape=SHAPES, dtype=DTYPES)
def test_pointwise_kernels_may_overwrite_their_inputs(kernel_variant, shape, dtype):
    for name in POINTWISE:
        inputs = inputs_for(name, shape, dtype)
        expected = twin_results(name, inputs)
        outputs = [*inputs, np.empty(shape, dtype)][: len(expected)]
        row_kernel(name, (*outputs, *inputs), tuple(SCALARS.values()))
        check(name, outputs, expected)


@pytest.mark.parametrize("special_value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nan_and_infinity_go_where_numpy_puts_them(kernel_variant, special_value, dtype):
    simple = [name for name in POINTWISE if len(parameter_names(name)) <= 2 and "_" not in name]
    for name in (
        *simple,
        "sum_cols",
        "max_cols",
        "sum_lines",
        "max_lines",
        "min_cols",
        "min_lines",
        "softmax",
    ):
        for position in range(len(parameter_names(name))):
            inputs = inputs_for(name, (2, 2, 19), dtype)
            inputs[position][0, 0, 3] = inputs[position][1, 1, 18] = special_value
            check_applied(name, inputs)


@few_examples
@given(shape=SHAPES, dtype=DTYPES, s2=st.sampled_from([0, 0.5]))
def test_updates(kernel_variant, shape, dtype, s2):
    scalars = {**SCALARS, "s2": s2}
    for name in UPDATES:
        *state, g = inputs_for(name, shape, dtype)
        state = [np.abs(array) for array in state]
        expected = twin_results(name, [*state, g], scalars)
        row_kernel(name, (*state, g), tuple(scalars.values()))
        check(name, state, expected)


@few_examples
@given(shape=SHAPES, dtype=DTYPES)
def test_fill(kernel_variant, shape, dtype):
    room = np.zeros((*shape[:2], shape[2] + 1), dtype)
    row_kernel("fill", (room[..., :-1],), (1.5,))
    assert (room[..., :-1] == 1.5).all() and not room[..., -1].any()


def dropout_mask_twin(keys, columns, probability, kept):
    low, high = (half.astype(np.uint32) for half in (keys, keys >> np.uint64(32)))
    x = np.arange(columns, dtype=np.uint32) * np.uint32(0x9E3779B1) + low
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B) + high
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    return np.where((x >> 8) / 2**24 < np.float32(probability), 0, kept)


@few_examples
@given(shape=SHAPES, dtype=DTYPES, probability=st.floats(0, 1), key=st.integers(0, 2**64 - 1))
def test_dropout_mask(kernel_variant, shape, dtype, probability, key):
    mask = keys.dropout_mask(np.empty(shape, dtype), probability, 2.0, key).reshape(shape[0], -1)
    column = keys.mix(key, np.arange(shape[0], dtype=np.uint64))[:, None]
    np.testing.assert_array_equal(mask, dropout_mask_twin(column, mask.shape[1], probability, 2.0))


@given(shape=SHAPES, depth=WIDTHS, dtype=DTYPES, orders=st.text("CF", min_size=2, max_size=2))
def test_matmul_adds_to_its_output(kernel_variant, shape, depth, dtype, orders):
    (rows, line_count, cols), rng = shape, np.random.default_rng(depth)
    a = rng.integers(-4, 5, (rows, line_count, depth)).astype(dtype, order=orders[0])
    b = rng.integers(-4, 5, (rows, depth, cols)).astype(dtype, order=orders[1])
    out = np.ones(shape, dtype)
    row_kernel("matmul", (out, a, b), (depth, 0.5, 1))
    np.testing.assert_array_equal(out, 1 + 0.5 * a @ b)


@given(shape=SHAPES, depth=WIDTHS, dtype=DTYPES, order=st.sampled_from("CF"))
def test_a_sparse_product(kernel_variant, thread_count, shape, depth, dtype, order):
    rng = np.random.default_rng(depth)
    a = (rng.integers(-4, 5, (shape[0], depth)) * (rng.random(depth) < 0.3)).astype(dtype, order)
    b = rng.integers(-4, 5, (depth, shape[2])).astype(dtype, order)
    out = np.ones((len(a), 1, shape[2]), dtype)
    row_kernel("sparse_matmul", (out, a[:, None], np.ascontiguousarray(b)[None]), (depth, 0, 1))
    np.testing.assert_array_equal(out[:, 0], 1 + a @ b)


@given(line_count=st.sampled_from([31, 32, 33, 100]), cols=WIDTHS, dtype=DTYPES)
def test_sums_of_many_lines(kernel_variant, line_count, cols, dtype):
    for name in ("sum_lines", "dot_lines"):
        check_applied(name, inputs_for(name, (2, line_count, cols), dtype))


def test_the_twin_that_a_primitive_declares_agrees_with_its_kernel():
    for name in TWINS.keys() & PRIMITIVES.keys():
        inputs = inputs_for(name, (3, 2, 19), "float64")
        scalars = [SCALARS[key] for key in parameter_names(name, keywords=True)]
        with np.errstate(all="ignore"):
            results = PRIMITIVES[name].twin(*inputs, *scalars)
        results = results if isinstance(results, tuple) else (results,)
        check(name, [result.astype("float64") for result in results], twin_results(name, inputs))


@few_examples
@given(shape=SHAPES, dtype=DTYPES, exclusive=st.booleans(), reverse=st.booleans())
def test_running_sums_and_products_of_lines(kernel_variant, shape, dtype, exclusive, reverse):
    (x,) = inputs_for("copy", shape, dtype)
    wanted = axes.cumsum.twin(x, exclusive, reverse)
    np.testing.assert_array_equal(axes.cumsum(x, exclusive, reverse), wanted)
    factors, out = 1 + x / 64, np.empty((*shape[:2], 1), dtype)
    row_kernel("prod_cols", (out, factors))
    check("prod_cols", [out], [along_lines(np.prod, factors.astype("float64"))])


@few_examples
@given(shape=SHAPES, dtype=DTYPES, order=st.permutations([1, 2]), step=st.sampled_from([-2, 1, 3]))
def test_strided_copies_and_sums_of_rows_in_a_loop(kernel_variant, shape, dtype, order, step):
    """Only compiled regions call `copy_strided` and `add_rows`."""
    with fresh_state():
        feeds = Given(dtype)
        x = feeds.floats(1, *shape)
        bias = fluid.layers.create_parameter(shape[1:], dtype)
        loop = fluid.layers.StaticRNN()
        with loop.step():
            moved = fluid.layers.transpose(loop.step_input(x) + bias, [0, *order])
            loop.step_output(
                fluid.layers.strided_slice(
                    moved, [2], [-1 if step < 0 else 0], [-999 if step < 0 else 999], [step]
                )
            )
        (d_bias,) = fluid.gradients(fluid.layers.reduce_sum(loop()), bias)
        out, d_bias, x, bias = feeds.run(loop(), d_bias, x, bias)
    np.testing.assert_array_equal(out[0], (x[0] + bias).transpose(0, *order)[..., ::step])
    was_read = np.zeros(shape)
    was_read.transpose(0, *order)[..., ::step] = 1
    np.testing.assert_array_equal(d_bias, was_read.sum(0))


def test_a_row_in_parts_gets_the_same_dropout_mask(kernel_variant):
    whole = keys.dropout_mask(np.empty((3, 5 * 19), "float32"), 0.5, 2.0, 2**64 - 9)
    parts = np.empty((3 * 5, 19), "float32")
    lines.along_lines("dropout_mask", [parts], [keys.row_keys(2**64 - 9, 3, 5, 19)], (0.5, 2.0))
    np.testing.assert_array_equal(parts.reshape(whole.shape), whole)
