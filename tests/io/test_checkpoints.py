import collections
import io
import os
import pickle
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from saved_models import FIXTURES, state, trainer
from support import fresh_state, tensor_named

import fluidc as fluid
from fluidc.fluid_api.io.pickles import read_state, write_state
from fluidc.fluid_api.io.tensor_files import TensorReader, write_tensors
from fluidc.fluid_api.programs.messages import new_message
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES
from fluidc.graph_compiler.ops.values import Item
from fluidc.runtime.mpi import ranks

RESUME = """
import sys, fluidc as fluid, saved_models
for path in sys.argv[1:]:
    with saved_models.fresh_state():
        step = saved_models.trainer()
        fluid.load(fluid.default_main_program(), path)
        print([step() for _ in range(3)])
"""


def test_training_resumes_exactly_in_a_new_process(tmp_path):
    step = trainer()
    step(), step()
    fluid.save(fluid.default_main_program(), tmp_path / "model")
    fluid.io.save_persistables(None, tmp_path / "folder")
    unbroken = str([step() for _ in range(3)])
    paths = os.pathsep.join([str(Path(fluid.__file__).parents[1]), str(FIXTURES.parent)])
    printed = subprocess.check_output(
        [sys.executable, "-c", RESUME, tmp_path / "model", tmp_path / "folder"],
        env={**os.environ, "PYTHONPATH": paths},
        text=True,
    )
    assert printed.splitlines() == [unbroken] * 2


def test_program_state_carries_the_random_stream(tmp_path):
    step, main = trainer(), fluid.default_main_program()
    step()
    fluid.save(main, tmp_path / "model")
    expected = step()
    fluid.set_program_state(main, fluid.load_program_state(tmp_path / "model"))
    assert step() == expected


def test_an_earlier_checkpoint_leaves_no_stale_random_step(tmp_path):
    step = trainer()
    first = step()
    fluid.io.save_persistables(None, tmp_path)
    assert (tmp_path / "@RANDOM_STEP@").exists()
    fluid.Executor().run(fluid.default_startup_program())
    fluid.io.save_persistables(None, tmp_path)
    assert not (tmp_path / "@RANDOM_STEP@").exists()
    step()
    fluid.io.load_persistables(None, tmp_path)
    assert step() == first


def test_version_1_checkpoints_open():
    trainer()
    fluid.load(fluid.default_main_program(), FIXTURES / "version_1" / "pickled" / "model")
    pickled = state()
    with fresh_state():
        trainer()
        fluid.io.load_persistables(None, FIXTURES / "version_1" / "interrupted")
        assert state() == pickled and pickled[1] == 1


def _saved_as(array):
    write_tensors([Item(array, ())], memory := io.BytesIO())
    return memory.getvalue()


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes() + b"\0"),
        lambda path: path.write_bytes(_saved_as(np.zeros((4, 3), "float32"))),
        lambda path: path.write_bytes(_saved_as(np.zeros((3, 4), "float64"))),
        lambda path: (path.unlink(), os.mkfifo(path)),
    ],
    ids=["missing", "cut", "longer", "shape", "dtype", "pipe"],
)
def test_a_failed_load_names_the_file_and_changes_nothing(tmp_path, damage):
    step = trainer()
    fluid.io.save_persistables(None, tmp_path)
    step()
    before = state()
    damage(tmp_path / "lower" / "w_moment2_0")
    with pytest.raises((ValueError, FileNotFoundError), match="lower/w_moment2_0"):
        fluid.io.load_persistables(None, tmp_path)
    assert state() == before


def test_a_damaged_pdopt_leaves_the_parameters_alone(tmp_path):
    step = trainer()
    fluid.save(fluid.default_main_program(), tmp_path / "model")
    step()
    before, path = state(), tmp_path / "model.pdopt"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model\.pdopt"):
        fluid.load(fluid.default_main_program(), tmp_path / "model")
    assert state() == before


def test_set_program_state_takes_copies():
    trainer()
    weight = np.ones((3, 4), "float32")
    fluid.set_program_state(fluid.default_main_program(), {"lower/w": weight})
    weight[...] = 2
    assert np.all(np.array(tensor_named("lower/w")) == 1)


@pytest.mark.parametrize("name", ["../w", "a/../../w", "{root}/w", "link/w", ".fluidc-save/0"])
def test_a_name_cannot_leave_its_folder(tmp_path, name):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "link").symlink_to(tmp_path)
    (tmp_path / "w").write_bytes(outside := _saved_as(np.zeros(1, "float32")))
    fluid.layers.create_global_var([1], 1.0, "float32", True, name=name.format(root=tmp_path))
    fluid.Executor().run(fluid.default_startup_program())
    for action in (fluid.io.save_persistables, fluid.io.load_persistables):
        with pytest.raises(ValueError, match="inside"):
            action(None, folder)
    assert (tmp_path / "w").read_bytes() == outside


def test_only_the_first_rank_writes(tmp_path, monkeypatch):
    trainer()
    monkeypatch.setattr(ranks, "_world", ranks.World())
    ranks._world.rank = 1
    fluid.io.save_persistables(None, tmp_path / "folder")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES.values())
@pytest.mark.parametrize("shape", [(3, 2), (0, 2)])
def test_tensors_of_every_type_survive(dtype, shape):
    array = np.arange(np.prod(shape)).reshape(shape[::-1]).astype(dtype).T
    found = TensorReader(io.BytesIO(_saved_as(array))).read().array
    np.testing.assert_array_equal(found, array, strict=True)
    write_state({"a": array}, memory := io.BytesIO())
    for reader in (read_state, pickle.load):
        np.testing.assert_array_equal(
            reader(io.BytesIO(memory.getvalue()))["a"], array, strict=True
        )


def test_sizes_in_a_header_are_not_believed():
    description = new_message("TensorDesc", data_type=5, dims=[2**40, 2**40]).SerializeToString()
    for header in (
        struct.pack("<IQIi", 0, 0, 0, len(description)) + description,
        struct.pack("<IQQ", 0, 1, 2**62),
        struct.pack("<IQIi", 0, 0, 0, -1),
    ):
        with pytest.raises(ValueError, match="cut short"):
            TensorReader(io.BytesIO(header)).read()


@pytest.mark.parametrize("protocol", [0, 1, 2, 3, 4, 5])
def test_pickles_of_arrays_and_plain_containers_are_read(protocol):
    array = np.arange(6.0).reshape(2, 3)
    arrays = {"c": array, "again": array, "f": np.asfortranarray(array), "big": array.astype(">f4")}
    plain = {"names": {"a": "b"}, "list": [1, 2.5, None, (True,)], "number": np.float32(2)}
    data = pickle.dumps(collections.OrderedDict(**arrays, **plain), protocol)
    found = read_state(io.BytesIO(data))
    assert {name: found.pop(name).tolist() for name in arrays} == dict.fromkeys(
        arrays, array.tolist()
    )
    assert found == plain


def test_pickles_cross_between_old_and_new_numpy():
    python_2 = (
        b"\x80\x02}U\x01wcnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x01\x85cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xff"
        b"J\xff\xff\xff\xffK\x00tb\x89U\x04\x00\x00\x80?tbs."
    )
    for data in (python_2, python_2.replace(b"numpy.core", b"numpy._core")):
        assert read_state(io.BytesIO(data))["w"].tolist() == [1]
    write_state({"w": np.ones(1)}, memory := io.BytesIO())
    assert b"core" not in memory.getvalue()


def test_the_default_protocol_of_python_2_is_read():
    data = (
        b"(dS'w'\ncnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR"
        b"(I1\n(I6\ntcnumpy\ndtype\n(S'u1'\nI0\nI1\ntR(I3\nS'|'\nNNNI-1\nI-1\nI0\ntbI00\n"
        rb"""S'\x80\n\\u\'"'"""
        b"\ntbs."
    )
    assert read_state(io.BytesIO(data))["w"].tobytes() == b"\x80\n\\u'\""


def test_a_pickle_runs_nothing(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for value in (MakesFolder(), np.array([None]), np.zeros(1, "i4,i4"), {(1,): 2}):
        (tmp_path / "model.pdparams").write_bytes(pickle.dumps({"w": value}, 2))
        with pytest.raises(ValueError, match=r"model\.pdparams"):
            fluid.load_program_state(tmp_path / "model")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("as_folder", [False, True])
def test_a_kept_result_may_be_missing_but_a_state_may_not(tmp_path, as_folder):
    program, exe = fluid.default_main_program(), fluid.Executor()
    result = fluid.layers.fc(fluid.data("x", [None, 2]), 1)
    fluid.optimizer.SGD(0.1).minimize(fluid.layers.mean(result))
    exe.run(fluid.default_startup_program())
    fluid.save(program, tmp_path / "old")
    fluid.io.save_persistables(exe, tmp_path / "folder")

    def load():
        if as_folder:
            fluid.io.load_persistables(exe, tmp_path / "folder")
        else:
            fluid.load(program, tmp_path / "old")

    result.persistable = True
    load()
    state = program.global_block().create_var("tmp_9", shape=[1], dtype="float32", persistable=True)
    fluid.layers.assign(state + 1, state)
    with pytest.raises((ValueError, FileNotFoundError), match="tmp_9"):
        load()
