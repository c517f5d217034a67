"""A save or a load that would do nothing, half its job, or harm raises, and changes nothing."""

import shutil

import numpy as np
import pytest
from saved_models import FIXTURES, state, trainer
from support import Given, fresh_state, tensor_named

import fluidc as fluid
from fluidc import io, layers
from fluidc.fluid_api.programs import quirks
from fluidc.runtime.mpi import ranks


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def model(width=32, seed=0):
    out = layers.fc(fluid.data("x", [-1, 32]), width, param_attr="w", bias_attr="b")
    Given(seed=seed).start()
    return out


def main():
    return fluid.default_main_program()


NOTHING = {
    "save_params": lambda root: io.save_params(None, root / "new", fluid.Program()),
    "save_vars": lambda root: io.save_vars(None, root / "new", vars=[]),
    "predicate": lambda root: io.save_vars(None, root / "new", predicate=lambda v: False),
    "save": lambda root: fluid.save(fluid.Program(), root / "new"),
    "load_persistables": lambda root: io.load_persistables(None, root / "typo", fluid.Program()),
    "load_vars": lambda root: io.load_vars(None, root, predicate=lambda v: False),
    "load": lambda root: fluid.load(fluid.Program(), root / "m"),
    "var_list": lambda root: fluid.load(main(), root / "m", var_list=[]),
    "load_program_state": lambda root: fluid.load_program_state(root / "empty"),
    "set_program_state": lambda root: fluid.set_program_state(main(), {"other": np.ones(1)}),
    "load_params of a loaded model": lambda root: io.load_params(
        None, root, io.load_inference_model(root / "model", None)[0]
    ),
}


@pytest.mark.parametrize("call", NOTHING)
def test_doing_nothing_is_an_error(tmp_path, call):
    io.save_inference_model(tmp_path / "model", ["x"], [model()], None)
    fluid.save(main(), tmp_path / "m")
    (tmp_path / "empty").mkdir()
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="there is nothing to"):
        NOTHING[call](tmp_path)
    assert contents(tmp_path) == before


def test_a_folder_must_have_all_weights_or_those_of_var_list(tmp_path):
    model()
    weight = main().global_block().var("w")
    io.save_vars(None, tmp_path, vars=[weight])
    saved = state()
    tensor_named("w").set(np.zeros(weight.shape, "float32"))
    with pytest.raises(ValueError, match=r"no file for 'b'.*var_list"):
        fluid.load(main(), tmp_path)
    assert not np.array(tensor_named("w")).any()
    fluid.load(main(), tmp_path, var_list=[weight])
    assert state() == saved
    tensor_named("w").set(np.zeros(weight.shape, "float32"))
    quirks.follow_paddle()
    with pytest.warns(UserWarning, match="no file for 'b'"):
        fluid.load(main(), tmp_path)
    assert state() == saved


@pytest.mark.parametrize("name", ["m", "folder"])
@pytest.mark.parametrize("is_alias", [False, True])
def test_var_list_limits_a_load_but_under_the_alias(tmp_path, name, is_alias):
    step = trainer()
    step()
    fluid.save(main(), tmp_path / "m")
    io.save_persistables(None, tmp_path / "folder")
    old = state()
    step()
    (values, position), weights = state(), main().all_parameters()
    assert list(fluid.load_program_state(tmp_path / name, weights)) == ["lower/w"]
    if is_alias:
        quirks.follow_paddle()
    fluid.load(main(), tmp_path / name, var_list=weights)
    assert state() == (old if is_alias else (values | {"lower/w": old[0]["lower/w"]}, position))


@pytest.mark.filterwarnings("error")
def test_a_state_may_have_more_weights_or_fewer_but_not_other_ones():
    model()
    w, b = np.ones((32, 32), "float32"), np.ones(32, "float32")
    before = state()
    with pytest.raises(ValueError, match=r"no value for 'b'.*no variable for 'bias'"):
        fluid.set_program_state(main(), {"w": w, "bias": b})
    assert state() == before
    fluid.set_program_state(main(), {"w": w, "b_moment1_0": b, "learning_rate_0": b[:1]})
    assert state()[0] == before[0] | {"w": w.tolist()}
    with pytest.warns(UserWarning, match="no use for 'head'"):
        fluid.set_program_state(main(), {"w": w, "b": b, "head": b})
    assert state()[0]["b"] == b.tolist()


def test_optimizer_state_under_other_numbers_is_noticed(tmp_path):
    trainer()
    io.save_persistables(None, tmp_path)
    with fluid.program_guard(fluid.Program(), fluid.Program()):
        trainer()
        with pytest.raises(ValueError, match=r"_acc_0', where the program has .*_acc_1'"):
            fluid.load(main(), tmp_path)
        with pytest.raises(ValueError, match=r"unique_name\.guard"):
            fluid.set_program_state(main(), fluid.load_program_state(tmp_path))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("kinds")
    with fresh_state():
        out = model(seed=1)
        io.save_inference_model(root / "model", ["x"], [out], None)
        io.save_inference_model(root / "other", ["x"], [out], None, None, "m.pdmodel", "params")
        io.quantize_model(root / "model", root / "int8")
        io.save_params(None, root / "checkpoint")
        fluid.save(main(), root / "pickled")
        adder().save(root / "stream")
    shutil.copytree(FIXTURES / "training-v1" / "run", root / "run")
    shutil.copytree(root / "model", root / "recipe")
    shutil.copy(FIXTURES / "recipes-v1" / "lm" / "recipe.json", root / "recipe")
    return root


def adder():
    total = fluid.data("total", [-1, 1])
    return fluid.Stream(main(), [], {total: total + 1})


def export(folder, *names, width=32):
    io.save_inference_model(folder, ["x"], [model(width)], None, None, *names)


def save_params(folder, filename=None, width=32):
    model(width)
    io.save_params(None, folder, filename=filename)


def save_with_optimizer(folder, filename):
    fluid.optimizer.SGD(0.1).minimize(layers.mean(model()))
    fluid.Executor().run(fluid.default_startup_program())
    io.save_persistables(None, folder, filename=filename)


HARMFUL = {
    "int8 onto a float model": lambda: io.quantize_model("recipe", "model"),
    "int8 onto a checkpoint": lambda: io.quantize_model("model", "checkpoint"),
    "int8 onto a recipe": lambda: io.quantize_model("model", "recipe"),
    "a float model onto int8": lambda: export("int8"),
    "weights onto int8": lambda: save_params("int8"),
    "a model onto a recipe": lambda: export("recipe"),
    "a second model onto the weights of one": lambda: export("model", "second"),
    "other shapes onto a model": lambda: save_params("model", width=3),
    "more tensors onto a model": lambda: save_with_optimizer("other", "params"),
    "weights onto a program": lambda: save_params("model", "__model__"),
    "weights onto a pickle": lambda: save_params(".", "pickled.pdparams"),
    "weights onto a run": lambda: save_params("run", "best"),
    "a program onto weights": lambda: export("other", "params"),
    "a checkpoint onto a model": lambda: (model(), fluid.save(main(), "other/m")),
    "streams onto weights": lambda: adder().save("other/params"),
    "streams onto a record": lambda: adder().save("run/training.json"),
    "words onto a record": lambda: fluid.Vocabulary("ab").save("run/training.json"),
    "ONNX onto its source": lambda: io.export_onnx("model", "model/__model__"),
    "ONNX onto its weights": lambda: io.export_onnx("model", "model/w"),
    "ONNX onto streams": lambda: io.export_onnx("model", "stream"),
}


@pytest.fixture
def root(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "copy"))
    return tmp_path / "copy"


@pytest.mark.parametrize("call", HARMFUL)
def test_a_save_replaces_only_its_own_kind(root, call):
    before = contents(root)
    with pytest.raises(FileExistsError, match=r"cannot save.*another (place|folder)"):
        HARMFUL[call]()
    assert contents(root) == before


def test_saving_again_is_fine(root):
    io.quantize_model("model", "int8")
    adder().save("stream")
    (root / "model" / "w").write_bytes(b"damaged")
    out = model()
    for folder in ("model", "checkpoint", "run"):
        io.save_persistables(None, folder)
        io.save_inference_model(folder, ["x"], [out], None)
        io.save_inference_model(folder, ["x"], [out * 2], None, model_filename="doubled")
    expected = state()[0]["w"]
    assert fluid.load_program_state("model", main().all_parameters())["w"].tolist() == expected
    with fresh_state():
        save_params("other", "params")
    with fresh_state():
        export("other", "m.pdmodel", "params", width=3)


def test_under_the_alias_a_folder_takes_weights_of_another_shape(root, paddles_quirks):
    save_params("model", width=3)
    assert fluid.load_program_state("model")["b"].shape == (3,)


def test_a_rank_does_not_load_what_rank_0_may_still_be_saving(tmp_path, monkeypatch):
    model()
    io.save_params(None, tmp_path)
    monkeypatch.setattr(ranks, "_world", ranks.World())
    ranks._world.rank = 1
    io.save_params(None, tmp_path)
    with pytest.raises(RuntimeError, match=r"distributed\.barrier"):
        io.load_params(None, tmp_path)
    ranks._world.meetings += 1
    io.load_params(None, tmp_path)
