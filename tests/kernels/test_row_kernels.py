"""Every C row kernel against a plain NumPy twin, which computes in float64."""

import inspect

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from scipy.special import expit as sigmoid

from fluidc._kernels import dense, dispatch, rowwise

# A twin takes the kernel's inputs, and by keyword the scalars that it uses.
SCALARS = {"s0": 0.25, "s1": 0.75, "s2": 0.5, "s3": 0.125}


def gru_reset(total, h):
    return sigmoid(total), sigmoid(total) * h


def gru_update(gate, candidate, h, *, s0):
    keep, candidate = sigmoid(gate * s0), np.tanh(candidate)
    return keep, candidate, keep * h + (1 - keep) * candidate


def gru_update_grad(keep, candidate, h, d, *, s0):
    d_gate = d * (h - candidate) * keep * (1 - keep) * s0
    return d_gate, d * (1 - keep) * (1 - candidate**2), d * keep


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
    "softplus": lambda x: np.logaddexp(x, 0),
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
    "blend": lambda x, y, z: x * y + (1 - x) * z,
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
    "sum_mids": lambda x, *, s0: x.sum(1, keepdims=True) * s0,
    "max_mids": lambda x: x.max(1, keepdims=True),
    "softmax": lambda x: softmax(x),
    "softmax_grad": lambda y, d: y * (d - along_lines(np.sum, y * d)),
    "log_softmax": lambda x: special.log_softmax(x, -1),
    "cross_entropy": cross_entropy,
    "cross_entropy_grad": cross_entropy_grad,
    "normalize": normalize,
    "normalize_grad": normalize_grad,
}
TWINS = {**POINTWISE, **UPDATES, **ALONG_LINES}
TESTED_ALONE = {"fill", "dropout_mask", "matmul"}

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
    rowwise.apply(name, (*outputs, *inputs), tuple(SCALARS.values()))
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
        rowwise.elementwise(name, tuple(inputs), tuple(SCALARS.values()), tuple(outputs))
        check(name, outputs, expected)


@pytest.mark.parametrize("special_value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nan_and_infinity_go_where_numpy_puts_them(kernel_variant, special_value, dtype):
    simple = [name for name in POINTWISE if len(parameter_names(name)) <= 2 and "_" not in name]
    for name in (*simple, "sum_cols", "max_cols", "sum_mids", "max_mids", "softmax"):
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
        rowwise.elementwise(name, (g,), tuple(scalars.values()), tuple(state))
        check(name, state, expected)


@few_examples
@given(shape=SHAPES, dtype=DTYPES)
def test_fill(kernel_variant, shape, dtype):
    room = np.zeros((*shape[:2], shape[2] + 1), dtype)
    rowwise.apply("fill", (room[..., :-1],), (1.5,))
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
    mask = dense.dropout_mask(np.empty(shape, dtype), probability, 2.0, key).reshape(shape[0], -1)
    keys = dense.mixed(np.uint64(key), np.arange(shape[0]))[:, None]
    np.testing.assert_array_equal(mask, dropout_mask_twin(keys, mask.shape[1], probability, 2.0))


@given(shape=SHAPES, depth=WIDTHS, dtype=DTYPES, orders=st.text("CF", min_size=2, max_size=2))
def test_matmul_adds_to_its_output(kernel_variant, shape, depth, dtype, orders):
    (rows, mids, cols), rng = shape, np.random.default_rng(depth)
    a = rng.integers(-4, 5, (rows, mids, depth)).astype(dtype, order=orders[0])
    b = rng.integers(-4, 5, (rows, depth, cols)).astype(dtype, order=orders[1])
    out = np.ones(shape, dtype)
    rowwise.apply("matmul", (out, a, b), (depth, 0.5, 1))
    np.testing.assert_array_equal(out, 1 + 0.5 * a @ b)
