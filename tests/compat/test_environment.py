"""What a script finds around it under `fluidc run`."""

import importlib
import subprocess
import sys

import numpy as np
import pytest
from test_import_paths import paddle  # noqa: F401

import fluidc as fluid
from fluidc.errors import UnsupportedError
from fluidc.fluid_api.compat.remedies import remedy_for

pytestmark = pytest.mark.usefixtures("paddle")

CHILDREN = """
import multiprocessing, shlex, sys
import paddle.fluid as fluid
from paddle.fluid.incubate.data_generator import MultiSlotStringDataGenerator

class Words(MultiSlotStringDataGenerator):
    def generate_sample(self, line):
        return lambda: [[("ids", line.split())]]

def name():
    print(fluid.__name__, flush=True)

if sys.argv[1:]:
    Words().run_from_stdin()
elif __name__ == "__main__":
    for method in "spawn", "forkserver":
        child = multiprocessing.get_context(method).Process(target=name)
        child.start()
        child.join()
    dataset = fluid.DatasetFactory().create_dataset()
    dataset.set_use_var([fluid.data("ids", [None, 1], "int64", lod_level=1)])
    dataset.set_pipe_command(shlex.join([sys.executable, __file__, "convert"]))
    dataset.set_filelist(["words"])
    for (feed,) in fluid.io.DataLoader.from_dataset(dataset, fluid.cpu_places(1), False):
        print(feed["ids"].lod())
    raise ModuleNotFoundError("No module named 'six'", name="six")
"""


def test_children_find_paddle_and_a_failure_names_its_remedy(tmp_path):
    (tmp_path / "old.py").write_text(CHILDREN)
    (tmp_path / "words").write_text("4 5\n6\n")
    command = [sys.executable, "-m", "fluidc", "run", "old.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "fluidc\nfluidc\n[[0, 2, 3]]\n", done.stderr
    assert done.returncode == 1 and done.stderr.endswith("pip install 'fluidc[paddle]'\n")


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.4.0", reason="it still converts")
@pytest.mark.parametrize("convert", [float, int, "%f".__mod__, "%d".__mod__])
def test_numpy_s_refusal_is_recognised(convert):
    with pytest.raises(TypeError) as caught:
        convert(np.ones(1))
    assert ".item()" in remedy_for(caught.value) and remedy_for(TypeError("other")) is None


@pytest.mark.parametrize(("name", "package"), [("PIL", "'fluidc[paddle]'"), ("astor", "astor")])
def test_a_missing_package_is_named(name, package):
    assert remedy_for(ModuleNotFoundError(name=name)).endswith(f"pip install {package}")


def test_each_row_of_a_column_is_a_number():
    (column,) = fluid.Executor().run(fetch_list=[fluid.layers.ones([2, 1], "float32")])
    assert [float(row) for row in column * 2] == [2, 2]
    with pytest.raises(TypeError):
        float(column)


def test_other_modules_say_what_they_are():
    with pytest.raises(ImportError, match=r"paddle\.nn is unsupported: it belongs to Paddle 2"):
        importlib.import_module("paddle.nn.functional")
    with pytest.raises(AttributeError, match="Paddle 2"):
        sys.modules["paddle"].static  # noqa: B018
    with pytest.raises(ImportError, match=r"paddle\.fluid\.proto is unsupported"):
        importlib.import_module("paddle.fluid.proto")
    with pytest.raises(UnsupportedError, match="HDFSClient is unsupported: there are no parameter"):
        importlib.import_module("paddle.fluid.incubate.fleet.utils.hdfs").HDFSClient()


def test_compat():
    compat = importlib.import_module("paddle.compat")
    assert compat.to_text({b"a": b"\xc3\xa9", 1: None}) == {"a": "é", 1: None}
    words = ["é", b"b"]
    assert compat.to_bytes(words, "latin-1", inplace=True) is words == [b"\xe9", b"b"]
    assert [compat.round(2.5), compat.round(-0.125, 2)] == [3, -0.13]


def test_a_plot_is_saved(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    curves = importlib.import_module("paddle.utils.plot").Ploter("train", "test")
    curves.plot(tmp_path / "empty.png")
    for step in range(3):
        curves.append("train", step, np.array([step**2]))
    curves.plot(tmp_path / "drawn.png")
    empty, drawn = (image.imread(tmp_path / f"{name}.png") for name in ("empty", "drawn"))
    assert (empty[..., 0] == empty[..., 2]).all() and (drawn[..., 0] != drawn[..., 2]).any()


def test_switching_names_back_takes_the_pair_or_its_halves():
    names = fluid.unique_name
    names.generate("a")
    names.switch(names.switch())
    names.switch(*names.switch())
    assert names.generate("a") == "a_1"


def test_a_global_seed_reaches_later_programs(monkeypatch):
    monkeypatch.setattr(fluid.Program, "first_seed", 0)
    fluid.default_main_program().global_seed(7)
    assert fluid.default_main_program().random_seed == fluid.Program().random_seed == 7
