import subprocess
import sys

import numpy as np
import pytest
import saved_models
from saved_models import FIXTURES, MODELS, export, run_saved
from support import Given

import fluidc as fluid
from fluidc import layers
from fluidc.errors import UnsupportedError
from fluidc.fluid_api.programs import quirks
from fluidc.fluid_api.programs.attributes import read_attribute, write_attribute
from fluidc.fluid_api.programs.messages import new_message, parse_message
from fluidc.fluid_api.programs.program import MOST_NESTING


@pytest.mark.parametrize("build", MODELS)
def test_a_saved_model_computes_the_same_bits(tmp_path, build):
    given = Given("float32")
    targets = build(given)
    given.start()
    before = str(fluid.default_main_program())
    fluid.io.save_inference_model(tmp_path, list(given.feed), targets, None)
    assert str(fluid.default_main_program()) == before
    program = fluid.default_main_program().clone(for_test=True)
    expected = fluid.Executor().run(program, given.feed, targets, return_numpy=False)
    for found, wanted in zip(run_saved(tmp_path, given.feed), expected, strict=True):
        np.testing.assert_array_equal(np.array(found), np.array(wanted), strict=True)
        assert found.lod() == wanted.lod()


@pytest.mark.parametrize("name", ["recurrent", "dynamic", "decoder"])
def test_version_1_models_open(name):
    folder, given = FIXTURES / "version_1" / name, Given("float32")
    getattr(saved_models, name)(given)
    results = run_saved(folder, given.feed, params_filename="params")
    with np.load(folder / "expected.npz") as expected:
        for found, wanted in zip(results, expected.values(), strict=True):
            np.testing.assert_allclose(np.array(found), wanted, atol=1e-5)


def test_float64_constants_and_long_integers_survive(tmp_path):
    values, integers = np.array([0.1, 1e300]), np.array([2**40 + 1, -3])

    def constants(given):
        return [layers.assign(values) + given.values([0, 0], "float64"), layers.assign(integers)]

    scaled, whole = run_saved(tmp_path, export(constants, tmp_path))
    assert np.array(scaled).tolist() == values.tolist()
    assert np.array(whole).tolist() == integers.tolist()


def test_an_edited_attribute_outranks_its_exact_copy():
    write_attribute(message := new_message("Attr"), "scale", 0.1)
    assert read_attribute(message) == 0.1
    message.f = 2
    assert read_attribute(message) == 2


def test_export_drops_unused_loops_and_can_feed_one_of_several_outputs(tmp_path):
    given = Given()
    saved_models.branching(given)
    left, right = layers.split(x := given.floats(2, 4), 2, 1)
    total = layers.cond(layers.reduce_sum(x) < 99.0, lambda: left + right, lambda: left)
    fluid.io.save_inference_model(tmp_path, [x.name, left.name], [total], None)
    assert fluid.io.load_inference_model(tmp_path, None)[0].num_blocks == 3
    (found,) = run_saved(tmp_path, {x.name: np.ones((2, 4)), left.name: np.full((2, 2), 5.0)})
    assert np.all(np.array(found) == 6)


def test_export_refuses_to_leave_out_an_input(tmp_path):
    total = fluid.data("a", [1]) + fluid.data("b", [1])
    with pytest.raises(ValueError, match=r"also need \['b'\].*Add them"):
        fluid.io.save_inference_model(tmp_path / "model", ["a"], [total], None)
    assert not (tmp_path / "model").exists()
    quirks.follow_paddle()
    with pytest.warns(UserWarning, match="'b'"):
        fluid.io.save_inference_model(tmp_path / "model", ["a"], [total], None)


def test_python_code_is_not_exported(tmp_path):
    out = fluid.default_main_program().global_block().create_var("out", shape=[1])
    layers.py_func(np.array, fluid.data("x", [1]), out)
    with pytest.raises(UnsupportedError, match="py_func"):
        fluid.io.save_inference_model(tmp_path / "model", ["x"], [out], None)
    assert not (tmp_path / "model").exists()
    layers.create_parameter([1], "float32")
    fluid.Executor().run(fluid.default_startup_program())
    fluid.save(fluid.default_main_program(), tmp_path / "checkpoint")


def op_of(model, kind):
    return next(op for block in model.blocks for op in block.ops if op.type == kind)


def set_attribute(kind, name, value):
    return lambda model: write_attribute(op_of(model, kind).attrs.add(), name, value)


def rename_operators(model):
    for old, new in {"mul": "roi_align", "scale": "py_func", "less_than": "scan"}.items():
        op_of(model, old).type = new


def nest_deeply(model):
    for index in range(len(model.blocks), MOST_NESTING + 5):
        model.blocks.add(idx=index, parent_idx=index - 1)


DAMAGE = {
    "py_func, roi_align, scan": rename_operators,
    "format version 2": lambda model: setattr(model, "fluidc_format", 2),
    f"limit is {MOST_NESTING}": nest_deeply,
    "claims to be block": lambda model: setattr(model.blocks[1], "parent_idx", 1),
    "block 0 is not a block of its own": set_attribute("conditional_block", "sub_block", 0),
    "block 1 is not": lambda model: model.blocks[0].ops.append(op_of(model, "conditional_block")),
    "'x_num_col_dims' must be int": set_attribute("mul", "x_num_col_dims", "1"),
    "'dim' must be": set_attribute("reduce_sum", "dim", [0.5]),
    "out_dtype=6": set_attribute("reduce_sum", "out_dtype", 6),
    "novelty=1": set_attribute("mul", "novelty", 1),
    "no variable 'ghost'": lambda model: op_of(model, "mul").inputs[0].arguments.append("ghost"),
    "X cannot hold 0": lambda model: op_of(model, "mul").inputs.pop(0),
    "slot Z": lambda model: op_of(model, "mul").inputs.add(parameter="Z", arguments=["input0"]),
    "numbered": set_attribute("fetch", "col", 3),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_model_is_refused_at_load_time(tmp_path, message):
    export(saved_models.branching, tmp_path)
    path = tmp_path / "__model__"
    DAMAGE[message](model := parse_message("ProgramDesc", path.read_bytes()))
    path.write_bytes(model.SerializeToString())
    with fluid.scope_guard(scope := fluid.Scope()):
        with pytest.raises((ValueError, UnsupportedError), match=f"__model__.*{message}"):
            fluid.io.load_inference_model(tmp_path, None)
        assert not scope.local_var_names()


def test_importing_fluidc_loads_no_heavy_package():
    check = (
        "import sys, fluidc; assert not {'google.protobuf', 'onnx', 'pydantic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
