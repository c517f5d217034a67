"""A file given to the wrong call is named as what it is, with the call that reads it."""

import pickle
import struct

import numpy as np
import pytest
from saved_models import trainer
from support import fresh_state

import fluidc as fluid
from fluidc import layers
from fluidc.errors import UnsupportedError
from fluidc.fluid_api.compat.predictor import create_paddle_predictor
from fluidc.fluid_api.compat.predictor_config import AnalysisConfig
from fluidc.fluid_api.programs.messages import parse_message

# What the error says of each file.
KINDS = {
    "separate/__model__": "inference model.*load_inference_model",
    "separate/fc_0.w_0": "one tensor.*load_params",
    "combined/params": "combined file.*params_filename",
    "pickled/m.pdparams": r"pickle.*fluid\.load\(",
    "pickled/m.pdmodel": r"without feeds.*fluid\.load\(",
    "dygraph/m.pdparams": "dygraph.*load_program_state",
    "later/m.pdmodel": "Paddle 2",
    "json/m.json": "Paddle 3",
    "notes/m.pdiparams.info": r"jit\.load",
    "rows/table": "SELECTED_ROWS",
    "onnx/m.onnx": "ONNX",
    "lfs/params": "git lfs pull",
}
ERRORS = (ValueError, FileNotFoundError, UnsupportedError)


def as_paddle_2(data, operator=None):
    model = parse_message("ProgramDesc", data)
    model.version.version = 2_006_002
    if operator:
        model.blocks[0].ops[1].type = operator
    return model.SerializeToString()


@pytest.fixture
def root(tmp_path):
    y = layers.fc(fluid.data("x", [-1, 2]), 1)
    fluid.optimizer.SGD(0.1).minimize(layers.mean(y))
    fluid.Executor().run(fluid.default_startup_program())
    fluid.io.save_inference_model(tmp_path / "separate", ["x"], [y], None)
    fluid.io.save_inference_model(tmp_path / "combined", ["x"], [y], None, params_filename="params")
    fluid.save(fluid.default_main_program(), tmp_path / "pickled" / "m")
    model, tensor = ((tmp_path / "separate" / n).read_bytes() for n in ("__model__", "fc_0.w_0"))
    state = {"weight": np.ones(1), "StructuredToParameterName@@": {"weight": "linear_0.w_0"}}
    for name, data in {
        "dygraph/m.pdparams": pickle.dumps(state, 2),
        "later/m.pdmodel": as_paddle_2(model, "matmul_v2"),
        "json/m.json": b'{"base_code":{"magic":"pir"}}',
        "notes/m.pdiparams.info": pickle.dumps({"w": {"stop_gradient": False}}, 2),
        "rows/table": struct.pack("<IQqqq", 0, 2, 1, 4, 9) + tensor[12:],
        "onnx/m.onnx": b"\x08\x08\x12\x06fluidc",
        "lfs/params": b"version https://git-lfs.github.com/spec/v1\n",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(data)
    return tmp_path


def test_each_kind_given_as_a_program(root):
    for name in KINDS.keys() - {"separate/__model__"}:
        path = root / name
        with pytest.raises(ERRORS, match=KINDS[name]):
            fluid.io.load_inference_model(path.parent, None, path.name)


def test_each_kind_given_as_parameters(root):
    model = root / "combined" / "__model__"
    for name in KINDS.keys() - {"combined/params"}:
        path = root / name
        with pytest.raises(ERRORS, match=KINDS[name]):
            fluid.io.load_params(None, path.parent, filename=path.name)
        with pytest.raises(ERRORS, match=KINDS[name]):
            create_paddle_predictor(AnalysisConfig(model, path))
        with pytest.raises(ERRORS, match=KINDS[name]):
            fluid.io.load_inference_model(None, None, model.read_bytes(), path.read_bytes())


def test_each_kind_given_as_a_folder(root):
    for name, message in KINDS.items():
        with pytest.raises(ERRORS, match=message):
            fluid.io.load_persistables(None, root / name)
        with pytest.raises(ERRORS, match=message):
            create_paddle_predictor(AnalysisConfig(root / name))


def test_each_kind_given_as_a_checkpoint(root):
    for name in KINDS.keys() - {"pickled/m.pdparams", "pickled/m.pdmodel"}:
        with pytest.raises(ERRORS, match=KINDS[name]):
            fluid.load(fluid.default_main_program(), root / name)


def test_a_missing_file_is_explained_by_what_is_there(root):
    for name in KINDS.keys() - {"separate/__model__", "separate/fc_0.w_0"}:
        with pytest.raises(FileNotFoundError, match=KINDS[name]):
            fluid.io.load_inference_model((root / name).parent, None)
    with pytest.raises(ValueError, match="Paddle 2"):
        fluid.io.load_inference_model(root / "later" / "m", None)
    (root / "separate/__model__").rename(root / "separate/program")
    with pytest.raises(FileNotFoundError, match=r"program'.*model_filename"):
        fluid.io.load_inference_model(root / "separate", None)


@pytest.mark.filterwarnings("error")
def test_a_model_from_paddle_2_that_fits_loads(root):
    path = root / "separate" / "__model__"
    path.write_bytes(as_paddle_2(path.read_bytes()))
    assert fluid.io.load_inference_model(path.parent, None)[1] == ["x"]


@pytest.mark.parametrize(
    ("layer", "shape", "message"), [("round", [-1], "round may compute"), ("mean", [], "no axes")]
)
def test_a_model_from_paddle_2_that_would_differ_is_refused(tmp_path, layer, shape, message):
    out = getattr(layers, layer)(fluid.data("x", [-1]))
    out.shape = tuple(shape)
    fluid.io.save_inference_model(tmp_path, ["x"], [out], None)
    (path := tmp_path / "__model__").write_bytes(as_paddle_2(path.read_bytes()))
    with pytest.raises(UnsupportedError, match=rf"__model__.*Paddle 2\.6.*{message}"):
        fluid.io.load_inference_model(tmp_path, None)


def test_other_optimizer_state_points_to_the_weights_alone(tmp_path):
    with fresh_state():
        layers.fc(fluid.data("x", [-1, 3]), 4, param_attr="lower/w", bias_attr=False)
        fluid.Executor().run(fluid.default_startup_program())
        fluid.save(fluid.default_main_program(), tmp_path / "m")
        fluid.io.save_persistables(None, tmp_path / "folder")
    trainer()
    with pytest.raises(FileNotFoundError, match=r"alone.*load_params"):
        fluid.io.load_persistables(None, tmp_path / "folder")
    with pytest.raises(ValueError, match=r"alone.*set_program_state"):
        fluid.load(fluid.default_main_program(), tmp_path / "m")
    (tmp_path / "m.pdopt").unlink()
    with pytest.raises(FileNotFoundError, match=r"alone.*set_program_state"):
        fluid.load(fluid.default_main_program(), tmp_path / "m")
