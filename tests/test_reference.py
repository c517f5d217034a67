"""The docstrings behind the reference: their examples run, and they describe each argument."""

import doctest
import importlib.util
import inspect
import re
from operator import attrgetter

import numpy as np
import pytest
from test_docs import API_ROWS, module_of

import fluidc as fluid

BUILDERS = ("layers", "nets", "contrib")
COMMONEST = """
    accuracy cast concat cond cross_entropy crf_decoding dropout dynamic_decode dynamic_gru
    dynamic_lstm DynamicRNN elementwise_add embedding fc fill_constant gather GRUCell layer_norm
    linear_chain_crf LSTMCell matmul mse_loss reduce_mean reduce_sum reshape rnn sequence_last_step
    sequence_mask sequence_pad sequence_pool softmax softmax_with_cross_entropy split StaticRNN
    topk transpose while_loop
"""


def public_names():
    """Each public function and class, under the first of its names."""
    first = {}
    for namespace, cell in API_ROWS:
        if namespace != "torch" or importlib.util.find_spec("torch"):
            for name in re.findall(r"`(\w+)`", cell):
                value = getattr(module_of(namespace), name)
                first.setdefault(value, f"{namespace}.{name}".lstrip("."))
    return {path: value for value, path in first.items()}


def with_members(names):
    """Adds the methods and properties of the classes, inherited ones included."""
    found = {value: path for path, value in names.items()}
    for path, value in names.items():
        for owner in value.__mro__ if inspect.isclass(value) else ():
            for name, member in vars(owner).items():
                member = getattr(member, "__func__", member)
                is_code = inspect.isfunction(member) or isinstance(member, property)
                if is_code and owner.__module__.startswith("fluidc"):
                    found.setdefault(member, f"{path}.{name}")
    return {path: value for value, path in found.items()}


def docstring(value):
    return inspect.cleandoc(value.__doc__ or "")


def described_arguments(value):
    """The names under `Args:`, where an entry may be shared, as in `x, y: ...`."""
    section = re.search(r"^Args:\n((?: .*\n|\n)*)", docstring(value) + "\n", re.M)
    entries = re.findall(r"^ {4}([\w*, ]+):", section[1], re.M) if section else []
    return {name for entry in entries for name in re.findall(r"\w+", entry)}


def arguments(value):
    return set(inspect.signature(value).parameters) - {"self", "cls"}


def run(*variables, **feed):
    """What the examples call to compute variables. A result with a LoD comes as its rows."""
    executor = fluid.Executor(fluid.CPUPlace())
    executor.run(fluid.default_startup_program())
    tensors = executor.run(feed=feed, fetch_list=list(variables), return_numpy=False)
    arrays = [np.array(tensor) for tensor in tensors]
    return arrays[0] if len(arrays) == 1 else arrays


NAMES = public_names()
DOCUMENTED = with_members(NAMES)


@pytest.mark.parametrize(
    "path", [path for path in DOCUMENTED if ">>>" in docstring(DOCUMENTED[path])]
)
def test_example_gives_what_it_shows(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"np": np, "fluid": fluid, "layers": fluid.layers, "run": run}
    example = doctest.DocTestParser().get_doctest(docstring(DOCUMENTED[path]), names, path, None, 0)
    flags = doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS
    report = []
    result = doctest.DocTestRunner(verbose=False, optionflags=flags).run(example, out=report.append)
    assert not result.failed, "".join(report)


@pytest.mark.parametrize(
    "path",
    [
        f"{namespace}.{name}"
        for namespace, cell in API_ROWS
        if namespace in BUILDERS
        for name in re.findall(r"`(\w+)`", cell)
    ],
)
def test_layer_describes_each_argument(path):
    layer = attrgetter(path)(fluid)
    assert docstring(layer)
    assert arguments(layer) - {"name"} - described_arguments(layer) == set()


def test_no_docstring_describes_an_argument_that_does_not_exist():
    strays = {
        path: described - arguments(value)
        for path, value in DOCUMENTED.items()
        if (described := described_arguments(value))
    }
    assert {path: names for path, names in strays.items() if names} == {}


@pytest.mark.parametrize("name", COMMONEST.split())
def test_common_layer_has_an_example(name):
    assert ">>>" in docstring(getattr(fluid.layers, name))
