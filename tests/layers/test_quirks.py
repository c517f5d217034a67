"""Where the `paddle` alias gives Paddle's result, and `import fluidc` the right one."""

import subprocess
import sys

import numpy as np
import pytest
from support import Given, fresh_state

import fluidc as fluid
from fluidc import layers
from fluidc.fluid_api.programs import quirks
from fluidc.fluid_api.programs.messages import parse_message


def test_the_alias_turns_every_quirk_on():
    script = """
import fluidc
from fluidc.fluid_api.programs import quirks
assert not any(quirks.active)
fluidc.install_as_paddle()
assert all(quirks.active)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("is_alias", "beta"), [(False, 2), (True, 1)])
def test_swish_applies_beta(is_alias, beta):
    if is_alias:
        quirks.follow_paddle()
    given, x = Given(), np.array([-1.0, 0.5])
    (got,) = given.run(layers.swish(given.values(x, "float64"), beta=2))
    np.testing.assert_allclose(got, x / (1 + np.exp(-beta * x)))


def projected(proj_activation):
    given = Given("float32")
    x = given.floats(5, 8, lod=[[2, 3]])
    activations = {"cell_activation": "sigmoid", "proj_activation": proj_activation}
    out = layers.dynamic_lstmp(x, 8, 3, **activations)[0]
    return given, out


def test_under_the_alias_lstmp_projects_with_the_cells_activation():
    def result(activation):
        with fresh_state():
            given, out = projected(activation)
            return given.run(out)[0]

    sigmoid, relu, identity = map(result, ["sigmoid", "relu", "identity"])
    assert not np.allclose(relu, sigmoid)
    quirks.follow_paddle()
    np.testing.assert_array_equal(result("relu"), sigmoid)
    np.testing.assert_array_equal(result("identity"), identity)


@pytest.mark.parametrize("is_marked", [True, False], ids=["marked", "as older releases wrote it"])
def test_our_lstmp_model_computes_the_same_under_the_alias(tmp_path, is_marked):
    given, out = projected("relu")
    (expected,) = given.run(out)
    exe = fluid.Executor()
    fluid.io.save_inference_model(tmp_path, list(given.feed), [out], exe, params_filename="params")
    message = parse_message("ProgramDesc", (tmp_path / "__model__").read_bytes())
    attrs = [attr for op in message.blocks[0].ops for attr in op.attrs]
    (projection,) = (attr for attr in attrs if attr.name == "proj_activation")
    # Paddle refuses this name, where it would have applied a sigmoid.
    assert projection.s == "fluidc:relu"
    if not is_marked:
        projection.s = "relu"
    quirks.follow_paddle()
    files = message.SerializeToString(), (tmp_path / "params").read_bytes()
    with fresh_state():
        program, _, targets = fluid.io.load_inference_model(None, exe, *files)
        (got,) = exe.run(program, given.feed, targets, return_numpy=False)
    np.testing.assert_array_equal(np.array(got), expected)


IGNORED = {
    "padding": lambda x: layers.sequence_conv(x, 2, padding=False),
    "actual_shape": lambda x: layers.reshape(x, layers.shape(x), layers.shape(x)),
    "summary_decay_rate": lambda x: layers.data_norm(x, summary_decay_rate=0.5),
    "param_attr": lambda x: layers.data_norm(x, param_attr="w"),
}


@pytest.mark.parametrize("argument", IGNORED)
def test_an_argument_that_paddle_ignores_is_refused_without_the_alias(argument):
    x = fluid.data("x", [-1, 2], lod_level=1)
    with pytest.raises(ValueError, match=argument):
        IGNORED[argument](x)
    quirks.follow_paddle()
    assert len(IGNORED[argument](x).shape) == 2


@pytest.mark.parametrize(("is_alias", "dtype"), [(False, "int32"), (True, "int64")])
def test_sampling_id_has_the_dtype_that_is_asked_for(is_alias, dtype):
    if is_alias:
        quirks.follow_paddle()
    given = Given()
    (got,) = given.run(layers.sampling_id(given.values([[0, 1]], "float32"), dtype="int32"))
    assert (got.dtype, got.tolist()) == (dtype, [1])


@pytest.mark.parametrize("how", ["plain", "sorted by hand", "alias"])
def test_a_memory_follows_its_sequence(how):
    if how == "alias":
        quirks.follow_paddle()
    given, rnn = Given(), layers.DynamicRNN()
    x, first = given.floats(3, 1, lod=[[1, 2]]), given.values([[10], [20]], "float64")
    if how == "sorted by hand":
        first = layers.reorder_lod_tensor_by_rank(first, layers.lod_rank_table(x)) * 1.0
    with rnn.block():
        rnn.step_input(x)
        memory = rnn.memory(first)
        rnn.update_memory(memory, memory)
        rnn.output(memory)
    (got,) = given.run(rnn())
    assert got.ravel().tolist() == ([20, 10, 10] if how == "alias" else [10, 20, 20])
