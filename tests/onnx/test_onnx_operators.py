"""Every operator that can be exported, in each dtype that it takes, against onnxruntime.

A run gives fluidc's result, or fails if fluidc's does. To list where another runtime differs:

    PYTHONPATH=tests python tests/onnx/test_onnx_operators.py openvino [SAMPLE ...]
"""

import contextlib
import sys

import numpy as np
import pytest
from onnx_support import RUNTIMES, onnx, onnx_feed, onnxruntime_session, padded
from operator_samples import OTHER_TOKENS, SAMPLES, TOKENS
from support import Given, flags, fresh_state, tensor_named

import fluidc as fluid
from fluidc import layers
from fluidc.errors import EnforceNotMet, UnsupportedError
from fluidc.fluid_api.execution.lowering import lower
from fluidc.fluid_api.io.onnx_files import graph_of
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.passes.composites import expand_composites
from fluidc.onnx.exporting import onnx_bytes
from fluidc.onnx.exporting.formulas import is_formula
from fluidc.onnx.exporting.tensors import CONVERTERS

DTYPES = ["float32", "float64", "float16", "int64", "int32", "int16", "int8", "uint8", "bool"]
TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-11}
# N, M, and what is wrong with the values.
RUNS = [
    (12, 16, ""),
    (4, 6, "not finite"),
    (3, 2, "negative id"),
    (3, 4, "large id"),
    (3, 3, ""),
    (1, 1, ""),
    (1, 3, ""),
    (0, 4, ""),
    (2, 0, ""),
    (0, 0, ""),
]
# The dtypes in which a sample cannot be exported, and what the error says.
REFUSED = {
    "convolutions": (["float64"], "conv2d.*float64"),
    "average pools": (["float64"], "pool2d.*float64"),
    "max pools of padding": (DTYPES, "pool2d.*padding as wide as its window"),
}


def extremes(dtype):
    if dtype.kind == "f":
        sizes = [0, 1e-20, 1e-7, 1e-3, 0.02, 0.09, 0.5, 1, 1.5, 2.5, 4.5, 9, 20, 50, 80, 1e4, 1e20]
        return [*sizes, *(-size for size in sizes), np.inf, -np.inf, np.nan]
    if dtype.kind == "b":
        return [False, True]
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return [low, low, low + 1, high, high - 1, high // 3, -1, -1, 0, 1, 2, -7, 2**31, 2**32 + 1]


class Inputs:
    """Declares a sample's inputs, and makes their values for each run."""

    def __init__(self, dtype):
        self.dtype, self.declared = dtype, {}

    def __call__(self, *shape, dtype=None, **options):
        name, dtype = f"input{len(self.declared)}", dtype or self.dtype
        self.declared[name] = shape, np.dtype(dtype), options
        sizes = [-1 if isinstance(size, str) else size for size in shape]
        return fluid.data(name, sizes, dtype, int(shape[0] in (TOKENS, OTHER_TOKENS)))

    def feed(self, seed, n, m, flaw):
        rng, feed = np.random.default_rng(seed), {}
        lengths = [[m, 0, m // 2][row % 3] for row in range(n)]
        lods = {TOKENS: lengths, OTHER_TOKENS: [m] * n}
        sizes = {"N": n, "M": m, "M + 1": m + 1} | {key: sum(lod) for key, lod in lods.items()}
        for name, (shape, dtype, options) in self.declared.items():
            options = options | {"ids_below": sizes.get(high := options.get("ids_below"), high)}
            with np.errstate(all="ignore"):
                array = values(rng, [sizes.get(s, s) for s in shape], dtype, flaw, **options)
            lod = [lods[shape[0]]] if shape[0] in lods else []
            feed[name] = fluid.create_lod_tensor(array, lod, fluid.CPUPlace())
        return feed


def values(
    rng, shape, dtype, flaw, ids_below, among=(), extreme=False, nonzero=False, finite=False
):
    if ids_below is not None:
        array = rng.integers(0, max(ids_below, 1), shape)
        if flaw.endswith("id"):
            array.flat[-1] = -1 if flaw == "negative id" else ids_below
    elif among or extreme:
        array = rng.choice(among or extremes(dtype), shape)
    elif dtype.kind == "f":
        array = rng.uniform(-2, 2, shape)
        if flaw == "not finite" and not finite and array.size > 20:
            array.flat[rng.choice(array.size, 3)] = np.nan, np.inf, -np.inf
    else:
        array = rng.integers(0 if dtype.kind == "b" else -4, 2 if dtype.kind == "b" else 5, shape)
    array = array.astype(dtype)
    return np.where(array == 0, dtype.type(3), array) if nonzero else array


def built(name, dtype):
    """The sample's inputs and the names of its outputs; None if it has no form in this dtype."""
    x = Inputs(dtype)
    try:
        outputs = layers.utils.flatten(SAMPLES[name](x))
    except (TypeError, ValueError):
        return None
    is_used = any(own == dtype for _, own, _ in x.declared.values())
    return (x, [output.name for output in outputs]) if is_used else None


def in_fluidc(feed, targets):
    """None if it refuses the feed."""
    with contextlib.suppress(EnforceNotMet), flags(disable_passes="all"):
        return fluid.Executor().run(None, feed, targets, return_numpy=False)


def difference(found, wanted, time, is_relative):
    wanted = padded(wanted, 0, time) if wanted.lod() else np.array(wanted)
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return f"{found.dtype} {found.shape} for {wanted.dtype} {wanted.shape}"
    is_same = found == wanted
    if tolerance := TOLERANCES.get(wanted.dtype.name):
        floor = np.finfo(wanted.dtype).tiny if is_relative else tolerance
        is_same = np.isclose(found, wanted, tolerance, floor, equal_nan=True)
    return "" if is_same.all() else f"{found[~is_same][:4]} for {wanted[~is_same][:4]}"


def differences(name, dtype, session_of):
    """What the runtime does otherwise than fluidc; None if fluidc does not take the dtype."""
    if not (sample := built(name, dtype)):
        return None
    x, targets = sample
    Given().start()
    feeds = [x.feed(seed, *run) for seed, run in enumerate(RUNS)]
    results = [in_fluidc(feed, targets) for feed in feeds]
    if not any(results):
        return None
    program = fluid.default_main_program()
    weights = {p.name: np.array(tensor_named(p.name)) for p in program.all_parameters()}
    refused_dtypes, cause = REFUSED.get(name, ([], ""))
    if dtype in refused_dtypes:
        with pytest.raises(UnsupportedError, match=cause):
            onnx_bytes(graph_of(program, list(x.declared), targets, weights), weights)
        return []
    model = onnx_bytes(graph_of(program, list(x.declared), targets, weights), weights)
    onnx.checker.check_model(model, full_check=True)
    session, problems = session_of(model), []
    for run, feed, wanted in zip(RUNS, feeds, results, strict=True):
        try:
            found = session(onnx_feed(feed, time=run[1]))
        except Exception as error:  # A runtime's errors share no base class.
            problems += [f"{dtype} {run}: {error}"] if wanted else []
            continue
        if not wanted:
            problems.append(f"{dtype} {run}: it answers where fluidc refuses")
            continue
        for target, *pair in zip(targets, found, wanted, strict=True):
            if problem := difference(*pair, run[1], name in ("activations", "softmaxes")):
                problems.append(f"{dtype} {run}: {target} has {problem}")
    return problems


@pytest.mark.parametrize("name", SAMPLES)
def test_the_export_equals_fluidc(name):
    by_dtype = []
    for dtype in DTYPES:
        with fresh_state():
            by_dtype.append(differences(name, dtype, onnxruntime_session))
    assert by_dtype.count(None) < len(DTYPES), "fluidc runs the sample in no dtype"
    assert [problem for problems in by_dtype for problem in problems or ()] == []


def operators_in(name):
    for dtype in DTYPES:
        with fresh_state():
            if sample := built(name, dtype):
                x, targets = sample
                graph = lower(fluid.default_main_program(), list(x.declared), targets).graph
                types = {node.type for part in graph.walk() for node in part.nodes}
                expand_composites(graph)
                return types | {node.type for part in graph.walk() for node in part.nodes}


def test_every_exportable_operator_has_a_sample():
    covered = set().union(*map(operators_in, SAMPLES))
    others = {name for name, op in OPERATORS.items() if is_formula(op) or op.composite}
    assert {*CONVERTERS, *others} - covered == set()


if __name__ == "__main__":
    runtime, *names = sys.argv[1:]
    for name in names or SAMPLES:
        for dtype in DTYPES:
            with fresh_state():
                for problem in differences(name, dtype, RUNTIMES[runtime]) or ():
                    print(f"{name}: {' '.join(problem.split())}", flush=True)
