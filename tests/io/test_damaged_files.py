"""Any damage to a file in a format of ours is a short error that names the file."""

import io
import pickle
import shutil

import numpy as np
import pytest
from saved_models import FIXTURES, trainer

import fluidc as fluid
from fluidc.fluid_api.io.pickles import read_state, write_state
from fluidc.fluid_api.programs.messages import parse_message

# Of each file, about this many places are tried, and all those near its ends.
PLACES, NEAR = 12, 8


def damaged(data):
    places = {*range(0, len(data), len(data) // PLACES + 1)}
    places |= {*range(NEAR), *range(len(data) - NEAR, len(data))}
    for place in sorted(places):
        yield data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :]
        yield data[:place] + bytes(len(data[place : place + 16])) + data[place + 16 :]
        yield data[:place]
    yield data + b"\0"


@pytest.fixture
def root(tmp_path):
    shutil.unpack_archive(FIXTURES / "files" / "with_checksums.zip", tmp_path)
    return tmp_path


def loader_of(name, root):
    if name == "stream":
        stream = fluid.Stream.from_model(root / "model")
        return lambda: stream.restore(root / name)
    if name.startswith(("model", "int8")):
        return lambda: fluid.io.load_inference_model((root / name).parent, None)
    trainer()
    path = root / ("pickled" if name.startswith("pickled") else "interrupted")
    return lambda: fluid.load(fluid.default_main_program(), path)


@pytest.mark.parametrize(
    "name",
    [
        "stream",
        "model/__model__",
        "int8/__model__",
        "int8/fc_0.w_0.int8",
        "int8/fc_0.w_0.scales",
        "int8/fc_0.b_0",
        "pickled.pdparams",
        "pickled.pdopt",
        "interrupted/.fluidc-save/journal",
    ],
)
def test_damage_is_noticed(root, name):
    load, path = loader_of(name, root), root / name
    load()
    original = path.read_bytes()
    for data in set(damaged(original)) - {original}:
        path.write_bytes(data)
        with pytest.raises((ValueError, NotImplementedError)) as caught:
            load()
        message = str(caught.value)
        assert f"'{path}'" in message and len(message.replace(str(root), "")) < 350


def test_a_quantized_model_is_checked_in_every_form(root):
    program, feeds, targets = fluid.io.load_inference_model(root / "int8", None)
    fluid.io.save_inference_model(root / "again", feeds, targets, None, program, "m", "p")
    paths = [root / "again" / name for name in "mp"]
    description, weights = (path.read_bytes() for path in paths)
    fluid.io.load_inference_model(None, None, description, weights)
    paths[1].write_bytes(weights := weights[:-1] + bytes([weights[-1] ^ 1]))
    with pytest.raises(ValueError, match=r"in memory.*checksum"):
        fluid.io.load_inference_model(None, None, description, weights)
    with pytest.raises(ValueError, match=r"again/p'.*checksum"):
        fluid.core.create_paddle_predictor(fluid.core.AnalysisConfig(*map(str, paths)))


def test_a_program_that_another_tool_has_edited_opens(root):
    model = parse_message("ProgramDesc", (root / "model" / "__model__").read_bytes())
    model.blocks[0].vars.add().CopyFrom(model.blocks[0].vars[0])
    model.blocks[0].vars[-1].name = "added"
    assert (
        fluid.Program.parse_from_string(model.SerializeToString()).global_block().has_var("added")
    )


def test_pickle_itself_reads_a_state_with_a_checksum():
    write_state({"w": np.arange(3)}, memory := io.BytesIO())
    for read in (pickle.load, read_state):
        assert read(io.BytesIO(memory.getvalue()))["w"].tolist() == [0, 1, 2]


def test_pythons_pickles_notice_changed_values():
    weight = np.float32([[1.25], [2.5]])
    out = fluid.layers.scale(fluid.data("some_input", [-1, 12345]), 0.375)
    (scope := fluid.Scope()).var("w").get_tensor().set(weight)
    data = pickle.dumps((out.block.program, scope))
    changes = {
        weight.tobytes(): (-weight).tobytes(),
        np.array(0.375, ">f8").tobytes(): np.array(0.5, ">f8").tobytes(),
        (12345).to_bytes(2, "little"): (12344).to_bytes(2, "little"),
        b"some_input": b"some_inpuT",
        b"checksum": b"checksun",
    }
    for old, new in changes.items():
        with pytest.raises(ValueError, match=r"cannot unpickle this \w+: it is damaged"):
            pickle.loads(data.replace(old, new))


def test_a_pickle_may_start_inside_a_cycle():
    block = fluid.layers.fc(fluid.data("x", [-1, 2]), 1).block
    for part in (block.ops, block.vars, block.ops[0].attrs, block.program.blocks):
        assert len(pickle.loads(pickle.dumps((part, block)))[0]) == len(part)
