"""The session's interface, its refusals and limits, and the commands that take an ONNX file."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx_models import assert_same, compared, floats, model_of, with_external_weights
from onnx_support import onnx, onnxruntime
from support import bfloat16_kernel

import fluidc.onnx
from fluidc._kernels import threads
from fluidc.cli import main
from fluidc.errors import UnsupportedError
from fluidc.onnx import InferenceSession, RunOptions, SessionOptions
from fluidc.onnx.importing import reading
from fluidc.onnx.importing.table import CONVERTERS

GRU = model_of(
    """(float[time, batch, 32] x, float[1, batch, 32] h) => (float[time, 1, batch, 5] y, float[1, ?, 32] next) {
        all, next = GRU<hidden_size=32>(x, w, r, "", "", h)
        y = MatMul(all, head)
    }""",  # noqa: E501
    w=(1, 96, 32),
    r=(1, 96, 32),
    head=(32, 5),
)
DENSE = model_of("(float[1, 4] x) => (float[1, 4] y) { y = MatMul(x, w) }", w=(4, 4))


def feed_of(time=3, batch=2):
    return {"x": floats(time, batch, 32), "h": floats(1, batch, 32)}


def test_it_describes_the_model_as_onnxruntime_does(tmp_path):
    proto = onnx.load_from_string(GRU)
    onnx.helper.set_model_props(proto, {"sample_rate": "16000"})
    onnx.save(proto, path := tmp_path / "gru.onnx")
    own, other = InferenceSession(path), onnxruntime.InferenceSession(path)
    for a, b in zip(own.get_inputs(), other.get_inputs(), strict=True):
        assert (a.name, a.type, a.shape) == (b.name, b.type, b.shape)
    assert [port.name for port in own.get_outputs()] == ["y", "next"]
    assert own.get_modelmeta().custom_metadata_map == {"sample_rate": "16000"}
    assert own.get_providers() == fluidc.onnx.get_available_providers()
    assert_same(own.run(["next", "y"], feed_of()), other.run(["next", "y"], feed_of()))


def test_results_are_the_callers_own():
    model = model_of(
        "(float[4] x) => (float[4] a, float[4] b, float[4] c, float[4] w) "
        "{ a = Identity(x) b = Neg(x) c = Identity(b) }",
        w=(4,),
    )
    session, x = InferenceSession(model), floats(4)
    wanted = [y.copy() for y in session.run(None, {"x": x})]
    for _ in range(2):
        results = session.run(None, {"x": x})
        for position, y in enumerate(results):
            y += 1
            assert_same(results[position + 1 :], wanted[position + 1 :])
    assert_same([x], [floats(4)])


def test_feeds_may_be_lists_or_strided_and_may_replace_a_default():
    text = "(float[2, 2] x, float[2] b) => (float[2, 2] y) { y = Add(x, b) }"
    session = InferenceSession(model_of(text, b=np.float32([10, 20])))
    assert [port.name for port in session.get_inputs()] == ["x"]
    assert [port.name for port in session.get_overridable_initializers()] == ["b"]
    for x in ([[1, 2], [3, 4]], np.float32([[1, 3], [2, 4]]).T):
        assert session.run(None, {"x": x})[0].tolist() == [[11, 22], [13, 24]]
        assert session.run(None, {"x": x, "b": [0, 1]})[0].tolist() == [[1, 3], [3, 5]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"h": None}, "the input 'h' is missing"),
        ({"z": 1}, r"has no input 'z', only \['x', 'h'\]"),
        ({"x": np.zeros((3, 2, 32))}, r"'x' must be float32\[time, batch, 32\], but is float64"),
        ({"x": floats(3, 32)}, r"but is float32\[3, 32\]\n  at .*test_onnx_session"),
        ({"x": "text"}, "the input 'x' is not an array"),
        ({"h": floats(1, 3, 32)}, r"GRU 'all' cannot take(.|\n)*'h' \[1, 3, 32\]"),
    ],
)
def test_a_bad_feed_is_refused_and_does_no_harm(changes, message):
    session = compared(GRU, feed_of(), feed_of())
    wanted, feed = session.run(None, feed_of()), feed_of() | changes
    with pytest.raises(ValueError, match=message):
        session.run(None, {name: x for name, x in feed.items() if x is not None})
    assert_same(session.run(None, feed_of()), wanted)


def test_options_are_honoured_or_refused():
    session, feed = InferenceSession(DENSE, onnxruntime.SessionOptions()), {"x": floats(1, 4)}
    with pytest.raises(ValueError, match=r"some of \['y'\], but is \['z'\]"):
        session.run(["z"], feed)
    with pytest.raises(ValueError, match="terminate"):
        session.run(None, feed, RunOptions(terminate=True))
    with pytest.warns(UserWarning, match="no CUDAExecutionProvider"):
        InferenceSession(DENSE, providers=[("CUDAExecutionProvider", {}), "CPUExecutionProvider"])
    with pytest.raises(UnsupportedError, match="not CUDAExecutionProvider"):
        InferenceSession(DENSE, providers=["CUDAExecutionProvider"])
    for options in ({"enable_profiling": True}, {"optimized_model_filepath": "x"}):
        with pytest.raises(UnsupportedError, match=next(iter(options))):
            InferenceSession(DENSE, SessionOptions(**options))
    with pytest.raises(UnsupportedError, match="load_model_format"):
        SessionOptions().add_session_config_entry("session.load_model_format", "ORT")
    with pytest.raises(AttributeError):
        SessionOptions().intra_op_threads = 1


def test_a_session_keeps_to_its_threads(oversubscribed):
    fluidc.set_num_threads(3)
    for limit, most in ((1, 1), (2, 2), (0, 3)):
        session = InferenceSession(GRU, SessionOptions(intra_op_num_threads=limit))
        session.run(None, feed_of(4, 64))
        threads.take_most_threads_run()
        session.run(None, feed_of(4, 64))
        assert threads.take_most_threads_run() == most


def test_threads_can_share_a_session():
    feeds = [feed_of(2 + number % 5, 1 + number % 2) for number in range(60)]
    session, reference = InferenceSession(GRU), onnxruntime.InferenceSession(GRU)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed), feeds))
    for found, feed in zip(results, feeds, strict=True):
        assert_same(found, reference.run(None, feed))


def test_plans_share_their_weights():
    session, held = InferenceSession(GRU), []
    for time in (3, 4):
        session.run(None, feed_of(time))
        arrays = (node.attrs.get("array") for node in session._latest.function.graph.nodes)
        held.append({id(x) for x in arrays if x is not None and x.nbytes >= 4096})
    assert held[0] == held[1] != set()


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_lower_precision_is_near_and_can_leave_weights_out(precision):
    feed = feed_of(6, 16)
    exact = InferenceSession(GRU).run(None, feed)[1]

    def error(**options):
        found = InferenceSession(GRU, precision=precision, **options).run(None, feed)[1]
        return np.linalg.norm(found - exact) / np.linalg.norm(exact)

    with bfloat16_kernel():
        assert 1e-4 < error() < 0.05
        assert error(precision_exclude=["w", "r"]) < 1e-6
    with pytest.raises(ValueError, match="no layer or parameter 'v'"):
        error(precision_exclude="v")


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
@pytest.mark.parametrize(
    "body", ["y = DFT<axis=1>(x)", "n = Constant<value_int=64>()  y = STFT(x, n, window)"]
)
def test_a_fourier_transform_is_never_rounded(precision, body):
    model = model_of(f"(float[20, 128, 1] x) => (float y) {{ {body} }}", window=(64,))
    feed = {"x": floats(20, 128, 1)}
    with bfloat16_kernel():
        found = InferenceSession(model, precision=precision).run(None, feed)
    np.testing.assert_array_equal(found, InferenceSession(model).run(None, feed))


def test_all_that_is_missing_is_named_on_opening():
    model = model_of(
        """(float[2, 2] x, bool c) => (float[] y) {
            a = Det(x)
            b = Pad<mode="spiral">(a, pads)
            y = If<then_branch = first () => (float[] d) { d = LRN<size=1>(b) },
                else_branch = second () => (float[] e) { e = com.microsoft.Foo(b) }>(c)
        }""",
        pads=np.uint64([0]),
    )
    missing = "Det, LRN, Pad with mode='spiral', com.microsoft.Foo, tensors of uint64"
    with pytest.raises(UnsupportedError, match=f"support: {missing}$"):
        InferenceSession(model)
    with pytest.raises(UnsupportedError, match="opset 99"):
        InferenceSession(model_of("(float x) => (float y) { y = Neg(x) }", opset=99))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "not an ONNX model"),
        (b"PK\x03\x04 a checkpoint", "not an ONNX model"),
        (GRU[:9000], "damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (model_of("(float x) => (float y) { y = Add(x, z) }"), "nothing makes the value 'z'"),
        (model_of("(float x) => (float y) { z = Neg(y) y = Add(x, z) }"), "its own result"),
        (model_of("(float x) => (float y) { y = Neg(x) y = Abs(x) }"), "two nodes make"),
        (model_of("(float x) => (float y) { y = Add(x) }"), "Add 'y' lacks the input y"),
        (model_of("(float[1] x) => (float y) { y = Concat(x, x) }"), "lacks the attribute axis"),
    ],
    ids=range(9),
)
def test_a_damaged_file_gets_a_short_error(tmp_path, contents, message):
    (tmp_path / "bad.onnx").write_bytes(contents)
    with pytest.raises(ValueError, match=f"^cannot read '.*bad.onnx': .*{message}"):
        InferenceSession(tmp_path / "bad.onnx")


def test_changed_bytes_give_a_result_or_an_error():
    model, rng, refused = model_of(
        """(float[1, 2, 4] x) => (float[] y) {
            a = Conv<pads=[1, 1], strides=[2]>(x, w)
            b = Reshape(a, shape)
            y = Softmax<axis=1>(b)
        }""", w=(2, 2, 1), shape=[2, -1]), random.Random(0), 0  # fmt: skip
    for _ in range(150):
        changed = bytearray(model)
        changed[rng.randrange(len(model))] = rng.choice([0, 1, 2, 7, 127, 255])
        try:
            InferenceSession(changed).run(None, {"x": floats(1, 2, 4)})
        except (ValueError, UnsupportedError):
            refused += 1
    assert 0 < refused < 150


def test_absurd_files_are_refused(monkeypatch):
    proto = onnx.load_from_string(DENSE)
    proto.graph.initializer[0].dims[:] = [2**40, 2**20]
    with pytest.raises(ValueError, match="the tensor 'w' lacks the elements"):
        InferenceSession(proto.SerializeToString())
    nested = "y = Neg(x)"
    for _ in range(reading.DEEPEST_NESTING + 1):
        sides = (
            f"then_branch = a () => (float y) {{ {nested} }}, else_branch = b () => (float x) {{}}"
        )
        nested = f"y = If<{sides}>(c)"
    with pytest.raises(ValueError, match="nested"):
        InferenceSession(model_of(f"(float x, bool c) => (float y) {{ {nested} }}"))
    # Each function calls the next one four times.
    header = '<domain: "f", opset_import: ["": 17, "f": 1]>'
    calls = "a = f.F{0}(x) b = f.F{0}(a) c = f.F{0}(b) y = f.F{0}(c)"
    functions = [f"{header} F{n} (x) => (y) {{ {calls.format(n + 1)} }}" for n in range(15)]
    with pytest.raises(ValueError, match="more than 500000 nodes"):
        InferenceSession(
            model_of(f"(float x) => (float y) {{ y = f.F0(x) }} {' '.join(functions)}")
        )


def test_nodes_may_be_out_of_order_and_in_functions():
    function = (
        '<domain: "com.microsoft", opset_import: ["": 17]> Twice (x) => (y) { y = Add(x, x) }'
    )
    text = f"(float x) => (float y) {{ y = Neg(z) z = com.microsoft.Twice(x) }} {function}"
    assert InferenceSession(model_of(text)).run(None, {"x": 2}) == [-4]


def test_weights_are_read_only_from_the_models_own_folder(tmp_path):
    (folder := tmp_path / "own").mkdir()
    path, feed = with_external_weights(DENSE, folder), {"x": floats(1, 4)}
    assert_same(InferenceSession(path).run(None, feed), InferenceSession(DENSE).run(None, feed))
    with pytest.raises(ValueError, match="open it by its path"):
        InferenceSession(path.read_bytes())
    outside = tmp_path / "outside.bin"
    outside.write_bytes((folder / "weights.bin").read_bytes())
    (folder / "link.bin").symlink_to(outside)
    (folder / "short.bin").write_bytes(b"1234")
    causes = dict.fromkeys(["../outside.bin", str(outside), "link.bin"], "outside its own folder")
    for location, cause in (causes | {"short.bin": "lacks", "none.bin": "is missing"}).items():
        proto = onnx.load(path, load_external_data=False)
        proto.graph.initializer[0].external_data[0].value = location
        path.write_bytes(proto.SerializeToString())
        with pytest.raises(ValueError, match=cause):
            InferenceSession(path)


def test_inspect_and_bench(tmp_path, capsys):
    (path := tmp_path / "gru.onnx").write_bytes(GRU)
    shapes = ["--shape", "x=4,2,32", "h=1x2x32"]
    assert main(["inspect", str(path), *shapes, "--precision", "int8"]) == 0
    shown = capsys.readouterr().out
    for line in ("x: float32[time, batch, 32]", "GRU: 1", "in int8", "In Python: nothing"):
        assert line in shown
    assert main(["bench", str(path), *shapes, "--threads", "1", "--seconds", "0"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[:2] == ["gru.onnx", "1"]
    assert main(["bench", str(path)]) == 1
    assert "give --shape x=N,N,32" in capsys.readouterr().err
    assert main(["bench", *shapes]) == 1
    assert "are for an ONNX file" in capsys.readouterr().err


def test_the_manual_lists_exactly_the_operators():
    page = (Path(__file__).parents[2] / "docs/onnx-models.md").read_text()
    table = page.partition("| Kind | Operators |\n|---|---|\n")[2].partition("\n\n")[0]
    listed = {name for row in table.splitlines() for name in row.split("|")[2].strip().split(", ")}
    assert listed == {"Constant", *(type.rpartition(".")[2] for type in CONVERTERS)}
