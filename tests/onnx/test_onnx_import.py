"""Imported models against onnxruntime: with exact and with named sizes, and how they compile."""

import itertools

import numpy as np
import pytest
from onnx_models import assert_same, compared, floats, model_of

from fluidc.errors import UnsupportedError
from fluidc.onnx import InferenceSession

SIZES = [(4, 2), (1, 1), (5, 3), (7, 2)]
NATIVE = "In Python: nothing"


def operators_of(session):
    return [node.type for node in session._latest.function.graph.nodes if node.type != "constant"]


CELLS = [
    ("RNN", 'activations=["Relu"], clip=1.0'),
    ("RNN", 'direction="reverse", activations=["Elu"], activation_alpha=[0.5]'),
    ("GRU", 'direction="bidirectional", linear_before_reset=1'),
    ("GRU", 'direction="reverse", clip=0.7'),
    ("GRU", 'activations=["HardSigmoid", "Affine"], activation_alpha=[0.3, 0.1], '
     'activation_beta=[0.4, 0.2]'),
    ("LSTM", 'direction="bidirectional", clip=0.8'),
    ("LSTM", 'input_forget=1, activations=["Sigmoid", "Softsign", "Elu"], activation_alpha=[0.9]'),
]  # fmt: skip


@pytest.mark.parametrize(("type", "attributes"), CELLS)
@pytest.mark.parametrize("lengths", ["lengths", '""'])
def test_recurrent_layers(type, attributes, lengths):
    count, gates = 1 + ("bidirectional" in attributes), {"RNN": 1, "GRU": 3, "LSTM": 4}[type]
    further, last = (", h, p", ", c") if type == "LSTM" else ("", "")
    model = model_of(
        f"""(float[t, n, 3] x, int32[n] lengths, float[{count}, n, 5] h)
        => (float[t, ?, n, 5] y, float[?, n, 5] last{last and ", float[?, n, 5] c"}) {{
            y, last{last} = {type}<hidden_size=5, {attributes}>(x, w, r, b, {lengths}, h{further})
        }}""",
        w=(count, gates * 5, 3),
        r=(count, gates * 5, 5),
        b=(count, gates * 10),
        p=(count, 15),
    )
    feeds = [
        {"x": floats(t, n, 3), "lengths": np.int32([t - 1, 0, t][-n:]), "h": floats(count, n, 5)}
        for t, n in SIZES[:3]
    ]
    assert NATIVE in compared(model, *feeds).explain(feeds[-1])


# As TensorFlow writes a recurrence: a counter of its own, compared as a float, and carried weights.
KERAS_LOOP = """(float[n, t, 3] x, float[n, 4] start) => (float[n, 4] last, float[t, n, 4] y, int32 i) {
    steps = Transpose<perm=[1, 0, 2]>(x)
    shape = Shape(steps)
    count = Gather(shape, zero)
    bound = Cast<to=1>(count)
    begins = Less(nothing, bound)
    i, last, kept, y = Loop<body = step (int64 number, bool going, int32 j, float[n, 4] h, float[4, 4] u)
            => (bool again, int32 next, float[n, 4] new, float[4, 4] u, float[n, 4] out) {
        next = Add(j, one)
        frame = Gather(steps, j)
        a = MatMul(frame, w)
        b = MatMul(h, u)
        total = Add(a, b)
        new = Tanh(total)
        out = Identity(new)
        reached = Cast<to=1>(next)
        again = Less(reached, bound)
    }>("", begins, first, start, r)
}"""  # noqa: E501


def test_a_counted_loop_is_a_compiled_scan():
    numbers = {"zero": 0, "nothing": np.float32(0), "one": np.int32(1), "first": np.int32(0)}
    model = model_of(KERAS_LOOP, w=(3, 4), r=(4, 4), **numbers)
    feeds = [{"x": floats(n, t, 3), "start": floats(n, 4)} for t, n in SIZES]
    session = compared(model, *feeds)
    assert "scan" in operators_of(session)
    explained = session.explain(feeds[-1])
    assert "named" in explained and ": compiled" in explained and NATIVE in explained


def test_a_loop_that_appends_to_a_sequence_is_a_scan():
    model = model_of(
        """(float[n, t, 4] x, float[n, 4] start) => (float[n, t, 4] y) {
            shape = Shape(x)
            count = Gather(shape, one)
            empty = SequenceEmpty()
            last, all = Loop<body = step (int64 i, bool going, float[n, 4] h, seq(float[n, 4]) seen)
                    => (bool going, float[n, 4] new, seq(float[n, 4]) more) {
                frame = Gather<axis=1>(x, i)
                b = MatMul(h, r)
                new = Add(frame, b)
                more = SequenceInsert(seen, new)
            }>(count, yes, start, empty)
            y = ConcatFromSequence<axis=1, new_axis=1>(all)
        }""",
        r=(4, 4),
        one=1,
        yes=True,
    )
    feeds = [{"x": floats(n, t, 4), "start": floats(n, 4)} for t, n in SIZES]
    assert NATIVE in compared(model, *feeds).explain(feeds[-1])


def test_a_loop_that_decides_when_to_stop_with_a_state_that_grows():
    model = model_of(
        """(float[1, 2] x, int64 limit, bool begins) => (float[?, 2] all, float[?] sums) {
            all, sums = Loop<body = step (int64 i, bool going, float[?, 2] seen)
                    => (bool again, float[?, 2] more, float total) {
                row = ReduceSum(seen, axes)
                more = Concat<axis=0>(seen, row)
                total = ReduceSum<keepdims=0>(more)
                again = Less(total, bound)
            }>(limit, begins, x)
        }""",
        axes=[0],
        bound=np.float32(40),
    )
    cases = [(1, 9, True), (1, 2, True), (30, 5, True), (1, 0, True), (1, 3, False)]
    feeds = [
        {"x": np.full((1, 2), x, "float32"), "limit": np.array(limit), "begins": np.array(begins)}
        for x, limit, begins in cases
    ]
    compared(model, *feeds)


def test_a_loop_that_reads_past_the_end_fails():
    model = model_of(
        """(float[t, 1, 2] x, int64 count) => (float[?, 1, 2] y) {
            y = Loop<body = step (int64 i, bool going) => (bool going, float[1, 2] frame) {
                frame = Gather(x, i)
            }>(count, "")
        }"""
    )
    session = compared(model, {"x": floats(4, 1, 2), "count": np.array(3)})
    assert session.run(None, {"x": floats(4, 1, 2), "count": 0})[0].shape == (0, 1, 2)
    with pytest.raises(ValueError, match="outside the valid range"):
        session.run(None, {"x": floats(4, 1, 2), "count": np.array(5)})


def test_scan_in_both_directions_along_other_axes():
    model = model_of(
        """(float[n, t, 3] x, float[n, 3] start) => (float[n, 3] last, float[n, 3, t] y) {
            last, y = Scan<num_scan_inputs=2, scan_input_axes=[1, 1], scan_input_directions=[0, 1],
                    scan_output_axes=[2], scan_output_directions=[1],
                    body = step (float[n, 3] h, float[n, 3] a, float[n, 3] b)
                    => (float[n, 3] new, float[n, 3] out) {
                scaled = Mul(h, a)
                new = Add(scaled, b)
                out = Neg(new)
            }>(start, x, x)
        }"""
    )
    compared(model, *({"x": floats(n, t, 3), "start": floats(n, 3)} for t, n in SIZES))


BRANCH = """(float[n, t] x, int64 rate) => (float[?] y) {{
    {condition}
    y = If<then_branch = first () => (float[?] a) {{ a = ReduceMax<axes=[0], keepdims=0>(x) }},
        else_branch = second () => (float[?] b) {{ b = ReduceMin<axes=[1], keepdims=0>(x) }}>(holds)
}}"""


def test_a_branch_on_an_input_is_folded_until_that_keeps_changing():
    model = model_of(BRANCH.format(condition="holds = Equal(rate, usual)"), usual=3)
    feeds = [{"x": floats(2, 3), "rate": np.array(rate)} for rate in (3, 4, 3, *range(20))]
    assert "if" not in operators_of(compared(model, *feeds[:3]))
    session = compared(model, *feeds)
    assert "if" in operators_of(session) and len(session._plans._plans) <= 5


@pytest.mark.parametrize(
    "condition",
    [
        "count = Size(x) holds = Greater(count, usual)",
        "total = ReduceSum<keepdims=0>(x) whole = Cast<to=7>(total) holds = Less(whole, rate)",
    ],
    ids=["on a size", "on the data"],
)
def test_other_branches(condition):
    model = model_of(BRANCH.format(condition=condition), usual=9)
    compared(model, *({"x": floats(*shape), "rate": np.array(0)} for shape in [*SIZES, (2, 3)]))


def test_new_lengths_share_one_plan():
    model = model_of("(float[n, 4] x) => (float[n, 2] y) { y = MatMul(x, w) }", w=(4, 2))
    session = compared(model, *({"x": floats(n, 4)} for n in (5, 6, 7, 1, 0, *range(2, 40))))
    assert len(session._plans._plans) == 5


def test_a_model_whose_ranks_depend_on_sizes_gets_a_bounded_number_of_plans(monkeypatch):
    monkeypatch.setattr("fluidc.onnx.plans.MOST_PLANS", 4)
    model = model_of(
        """(float[n] x) => (float[] y) {
            rest = Slice(x, two, end)
            y = Squeeze(rest)
        }""",
        two=[2],
        end=[99],
    )
    session = compared(model, *({"x": floats(n)} for n in (5, 6, 7, 3, 8, 9, 10, 3)))
    assert len(session._plans._plans) == 4


WINDOWS = [
    'Conv<auto_pad="SAME_LOWER", strides=[2, 3], group=2>(x, w)',
    "Conv<pads=[0, 3, 2, 1], dilations=[2, 1], group=2>(x, w, b)",
    "ConvTranspose<pads=[3, 0, 0, 1], group=2>(x, w, b)",
    "ConvTranspose<pads=[1, 0, 0, 1], strides=[2, 3], output_padding=[1, 2], group=2>(x, w, b)",
    'ConvTranspose<auto_pad="SAME_UPPER", strides=[2, 2], group=2>(x, w)',
    "MaxPool<kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1>(x)",
    "MaxPool<kernel_shape=[2, 2], dilations=[2, 1]>(x)",
    'AveragePool<kernel_shape=[3, 2], strides=[2, 2], auto_pad="SAME_UPPER">(x)',
    'Resize<mode="linear">(x, "", scales)',
    'Pad<mode="reflect">(x, pads)',
]


@pytest.mark.parametrize("call", WINDOWS)
def test_windows_over_sizes_that_change(call):
    weights = {"scales": np.float32([1, 1, 1.5, 2]), "pads": [0, 0, 2, 0, 0, 0, 1, 3]}
    text = f"(float[n, 4, h, t] x) => (float[] y) {{ y = {call} }}"
    model = model_of(text, w=(4, 2, 3, 3), b=(4,), **weights)
    compared(model, *({"x": floats(2, 4, h, t)} for h, t in [(5, 6), (6, 5), (7, 9), (8, 11)]))


def test_what_follows_a_convolution_is_folded_into_it():
    text = """(float[1, 4, 9] x) => (float[] y{}) {{
        a = Conv<pads=[1, 1]>(x, w)
        b = BatchNormalization(a, scale, shift, shift, variance)
        c = Relu(b)
        d = Conv<pads=[1, 1]>(c, w, shift)
        y = Mul(d, factors)
    }}"""
    weights = {"w": (4, 4, 3), "scale": (4,), "shift": (4,), "factors": (4, 1)}
    weights["variance"] = np.float32([1, 2, 3, 4])
    found = operators_of(compared(model_of(text.format(""), **weights), {"x": floats(1, 4, 9)}))
    assert [t for t in found if t not in ("reshape2", "transpose2")] == ["biased_conv2d"] * 2
    # Each of these is needed as it is.
    compared(model_of(text.format(", float[] a, float[] b"), **weights), {"x": floats(1, 4, 9)})


def test_a_frame_with_a_cache_is_only_copies():
    places = [np.array(list(itertools.product(range(2), rows))) for rows in ([0, 1], [2])]
    model = model_of(
        """(float[2, 4, 3] cache, float[4, 3] a) => (float[] new, float[] taps) {
            first = ScatterND(cache, low, a)
            b = Gather<axis=1>(first, three)
            new = ScatterND(first, high, b)
            taps = Gather<axis=2>(new, windows)
        }""",
        low=places[0],
        high=places[1],
        three=-1,
        windows=[[0, 1], [2, 1]],
    )
    session = compared(model, {"cache": floats(2, 4, 3), "a": floats(4, 3)})
    assert not {"put_rows", "take"} & set(operators_of(session))


@pytest.mark.parametrize("call", ["Gather(x, i)", "GatherElements<axis=1>(x, i)", "GatherND(x, i)"])
@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_is_refused(call, index):
    model = model_of(f"(float[3, 3] x, int64[1, 2] i) => (float[] y) {{ y = {call} }}")
    session = compared(model, {"x": floats(3, 3), "i": np.array([[-3, 2]])})
    with pytest.raises(ValueError, match=r"Gather\w* 'y'.*outside the valid range"):
        session.run(None, {"x": floats(3, 3), "i": np.array([[0, index]])})


@pytest.mark.parametrize("call", ['RNN<hidden_size=3>(x, w, w, "", n)', "ReverseSequence(x, n)"])
@pytest.mark.parametrize("length", [-1, 5])
def test_a_length_out_of_range_is_refused(call, length):
    model = model_of(f"(float[4, 1, 3] x, int32[1] n) => (float[] y) {{ y = {call} }}", w=(1, 3, 3))
    with pytest.raises(ValueError, match=r"outside the valid range \[0, 5\)"):
        InferenceSession(model).run(None, {"x": floats(4, 1, 3), "n": [length]})


def test_named_sizes_that_do_not_fit_are_refused():
    text = "(float[a, b] x, float[c] z) => (float[] y) { shape = Shape(z) y = Reshape(x, shape) }"
    feeds = [{"x": floats(n, n + 1), "z": floats(n * (n + 1))} for n in (2, 3, 4)]
    with pytest.raises(ValueError, match="Reshape 'y'"):
        compared(model_of(text), *feeds).run(None, {"x": floats(5, 6), "z": floats(31)})


def test_an_absurd_list_of_sizes_is_refused_at_once():
    text = "(float[1] x) => (float[] y) { s = Expand(one, count) y = Reshape(x, s) }"
    with pytest.raises(ValueError, match="up to 20000 sizes"):
        InferenceSession(model_of(text, one=1, count=[10**9])).run(None, {"x": floats(1)})


def test_a_masked_class_has_no_probability():
    text = "(float[2, 9] x) => (float[] p, float[] l) { p = Softmax(x) l = LogSoftmax(x) }"
    x = floats(2, 9)
    x[0, :2] = -np.inf, -75
    probabilities, logarithms = InferenceSession(model_of(text)).run(None, {"x": x})
    assert (probabilities[0, 0], logarithms[0, 0]) == (0, -np.inf)
    np.testing.assert_allclose(np.log(probabilities[0, 1]), logarithms[0, 1], 1e-5)


def test_integer_products_are_exact_beyond_float32():
    codes = np.random.default_rng(0).integers(200, 256, (2, 3, 999)).astype("uint8")
    text = "(uint8[3, 999] x) => (int32[3, 3] y) { y = MatMulInteger(x, w) }"
    (y,) = InferenceSession(model_of(text, w=codes[1].T)).run(None, {"x": codes[0]})
    np.testing.assert_array_equal(y, codes[0].astype(int) @ codes[1].T)


def test_onnxruntimes_own_operators():
    rng = np.random.default_rng(0)
    model = model_of(
        """(float[t, 2, 8] x) => (float[] y, float[] z, float[] n, float[] f) {
            y = com.microsoft.DynamicQuantizeLSTM<hidden_size=4>(
                x, w, r, "", "", "", "", "", scale, zero, scale, zero)
            z = com.microsoft.DynamicQuantizeMatMul(x, m, scale, zero, bias)
            g = com.microsoft.BiasGelu(x, bias)
            n = com.microsoft.SkipLayerNormalization(g, x, bias, bias)
            f = com.microsoft.FusedConv<activation="Clip", activation_params=[0.0, 1.0]>(x, k)
        }""",
        w=rng.integers(-60, 60, (1, 8, 16)).astype("int8"),
        r=rng.integers(-60, 60, (1, 4, 16)).astype("int8"),
        m=rng.integers(-60, 60, (8, 8)).astype("int8"),
        scale=np.float32([0.005]),
        zero=np.int8([0]),
        bias=(8,),
        k=(3, 2, 3),
    )
    # The two round the LSTM's inputs in different ways.
    compared(model, {"x": floats(3, 2, 8)}, tolerance=0.01)


def test_each_run_and_each_step_draws_new_noise():
    model = model_of(
        """(float[500] x) => (float[2, 500] y) {
            y = Loop<body = step (int64 i, bool going) => (bool going, float[500] noise) {
                noise = RandomNormalLike<mean=3.0, scale=2.0>(x)
            }>(two, "")
        }""",
        two=2,
    )
    session = InferenceSession(model)
    noise = np.concatenate([session.run(None, {"x": floats(500)})[0] for _ in range(2)])
    assert len(set(noise[:, 0])) == 4
    assert_same([np.float32([noise.mean(), noise.std()])], [np.float32([3, 2])], 0.1)


def test_a_structure_that_depends_on_the_data_is_refused():
    model = model_of(
        """(float[99, 1] x) => (float[] y) {
            axes = ArgMax<keepdims=0>(x)
            y = Squeeze(x, axes)
        }"""
    )
    with pytest.raises(UnsupportedError, match="computes a list of axes from its data"):
        InferenceSession(model).run(None, {"x": floats(99, 1)})
