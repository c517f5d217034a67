"""conv1d against a plain loop."""

import numpy as np
import pytest
from support import Given, check_gradients, tensor_named

import fluidc as fluid
from fluidc import layers

LENGTH = 11


def reference(x, weight, bias, stride, margins, dilation, groups):
    x = np.pad(x, [(0, 0), (0, 0), margins])
    count, depth, window = weight.shape
    span = (window - 1) * dilation + 1
    starts = range(0, x.shape[2] - span + 1, stride)
    out = np.empty((len(x), count, len(starts)))
    for index in range(count):
        first = index // (count // groups) * depth
        for position, start in enumerate(starts):
            patch = x[:, first : first + depth, start : start + span : dilation]
            out[:, index, position] = (patch * weight[index]).sum((1, 2)) + bias[index]
    return out


@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
@pytest.mark.parametrize(
    ("window", "stride", "padding", "dilation", "groups", "margins"),
    [
        (1, 1, 0, 1, 1, (0, 0)),
        (3, 2, 2, 1, 2, (2, 2)),
        (3, 1, (1, 4), 2, 1, (1, 4)),
        (4, 3, "valid", 1, 1, (0, 0)),
        (4, 1, "same", 1, 1, (1, 2)),
        (4, 1, "SAME", 3, 2, (4, 5)),
        (4, 3, "same", 1, 1, (1, 1)),
        (3, 4, "same", 2, 1, (1, 1)),
        (1, 4, "same", 2, 1, (0, 0)),
        (3, 1, "causal", 4, 1, (8, 0)),
        (3, 2, "causal", 1, 2, (2, 0)),
    ],
)
def test_values_and_gradients(window, stride, padding, dilation, groups, margins, data_format):
    given, order = Given(), (0, 1, 2) if data_format == "NCL" else (0, 2, 1)
    x = given.floats(*np.take((2, 4, LENGTH), order))
    out = layers.conv1d(
        x, 6, window, stride, padding, dilation, groups, "w", "b", "tanh", data_format=data_format
    )
    (result,) = given.run(out)
    values, weight, bias = map(np.array, (given.feed[x.name], *map(tensor_named, "wb")))
    expected = reference(values.transpose(order), weight, bias, stride, margins, dilation, groups)
    np.testing.assert_allclose(result.transpose(order), np.tanh(expected), atol=1e-12)
    assert out.shape[1:] == result.shape[1:]
    check_gradients(given, out)


def test_a_saved_model_takes_any_length_and_has_only_operators_of_fluid(tmp_path):
    out = layers.conv1d(fluid.data("x", [-1, 2, -1]), 3, 4, 2, "same", bias_attr=False, name="c")
    executor = fluid.Executor()
    executor.run(fluid.default_startup_program())
    fluid.io.save_inference_model(tmp_path, ["x"], [out], executor)
    program, _, targets = fluid.io.load_inference_model(tmp_path, executor)
    types = {op.type for op in program.global_block().ops}
    assert types == {"feed", "unsqueeze2", "conv2d", "squeeze2", "scale", "fetch"}
    for length, margins in ((6, (1, 1)), (7, (1, 2))):
        x = np.random.default_rng(0).normal(size=(1, 2, length)).astype("float32")
        expected = reference(x, np.array(tensor_named("c.w_0")), np.zeros(3), 2, margins, 1, 1)
        np.testing.assert_allclose(executor.run(program, {"x": x}, targets)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ([-1, 4], {}, r"input must be NCL with a known C, but is x: float32\[-1, 4\]"),
        ([-1, -1, 4], {}, "known C"),
        ([-1, 4, 9], {"data_format": "NCHW"}, "NCL or NLC, but is 'NCHW'"),
        ([-1, 4, 9], {"stride": 0}, "stride must be positive, but is 0"),
        ([-1, 4, 9], {"dilation": 1.5}, "dilation takes integers"),
        ([-1, 4, 9], {"groups": 4}, "4 channels of 'x' and the 6 filters, but is 4"),
        ([-1, 4, 9], {"padding": "full"}, "but is 'full'"),
        ([-1, 4, 9], {"padding": [1, -1]}, r"but is \[1, -1\]"),
        ([-1, 4, 9], {"padding": [1, 1, 1]}, "one or two sizes"),
        ([-1, 4, 2], {}, "a window of 3 does not fit"),
        ([-1, 4, -1], {"padding": "same", "stride": 2, "dilation": 2}, "needs a known length"),
    ],
)
def test_bad_arguments(shape, options, message):
    with pytest.raises((ValueError, TypeError), match=f"conv1d: .*{message}"):
        layers.conv1d(fluid.data("x", shape), 6, 3, **options)
