"""One engine's process, which `compare.py` starts. It runs on the Python 3.7 of Paddle 1.8 too.

python engines.py record|milliseconds|megabytes ENGINE THREADS SECONDS RESULTS.pickle WORKLOAD...
"""

import gc
import importlib
import pickle
import re
import statistics
import sys
import time
from pathlib import Path

import agreement
from whole_sizes import CYCLE, Sizes
from workloads import flops, is_training, workload

FLUIDC = ("fluid_models:fluidc", "whole_fluid:fluidc_step")
# What builds a step of a recurrent layer, and of a whole model. These are names, so that a process
# imports no framework but the one that it times.
ENGINES = {
    "fluidc": FLUIDC,
    "torch": ("peers.torch_layers:torch_step", "peers.torch_whole:torch_step"),
    "torch-compile": ("peers.torch_layers:compiled_step", "peers.torch_whole:compiled_step"),
    "jax": ("peers.jax_layers:jax_step", "peers.jax_whole:jax_step"),
    "keras": ("peers.keras_layers:keras_step", None),
    "onnxruntime": ("peers.onnx_layers:onnxruntime_step", "peers.onnx_whole:onnxruntime_step"),
    "openvino": ("peers.onnx_layers:openvino_step", "peers.onnx_whole:openvino_step"),
    "paddle18": ("fluid_models:paddle18", None),
}
OPTIONAL = ("torch", "jax", "keras", "tensorflow", "onnx", "onnxruntime", "openvino", "paddle")
# fluidc with one of its slower paths forced.
VARIANTS = {"fluidc-avx2": {"FLUIDC_ISA": "avx2"}, "fluidc-blas": {"FLUIDC_GEMM": "blas"}}
# fluidc with the GRU of PyTorch and Keras in place of Fluid's.
RESET_AFTER = "fluidc-reset-after"


def new_step(engine, w, threads):
    """A function that runs one step, or None if this engine lacks the workload or is missing."""
    builders = FLUIDC if engine in (*VARIANTS, RESET_AFTER) else ENGINES[engine]
    builder = builders[isinstance(w, Sizes)]
    if builder is None:
        return None
    module, function = builder.split(":")
    w = w._replace(resets_after=engine == RESET_AFTER)
    try:
        return getattr(importlib.import_module(module), function)(w, threads)
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL:
            raise
        return None


def record(engine, w, threads, seconds=None):
    step = new_step(engine, agreement.for_checking(w), threads)
    return step and agreement.record(step)


def milliseconds(engine, w, threads, seconds):
    step = new_step(engine, w, threads)
    step()
    # Batches that differ are timed together, and so are short steps.
    cycle = CYCLE if isinstance(w, Sizes) or w.model == "tagger" or flops(w) < 2e9 else 1
    samples, deadline = [], None
    while len(samples) < 4 or time.perf_counter() < deadline:
        begin = time.perf_counter()
        for _ in range(cycle):
            step()
        samples.append((time.perf_counter() - begin) / cycle)
        deadline = deadline or time.perf_counter() + seconds
    if not is_training(w):
        agreement.require_fresh(step, 1 + cycle * len(samples))
    return 1e3 * statistics.median(samples[1:])


def megabytes(engine, w, threads, seconds=None):
    """The peak memory of building and training the model, after a tiny one has loaded all code."""

    def status(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    new_step(engine, w._replace(batch=2, width=16), threads)()
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    step = new_step(engine, w, threads)
    for _ in range(3 * CYCLE):
        step()
    return status("VmHWM") - before


def main(job, engine, threads, seconds, results_file, *names):
    measure = {f.__name__: f for f in (record, milliseconds, megabytes)}[job]
    results = {
        name: measure(engine, workload(name), int(threads), float(seconds)) for name in names
    }
    Path(results_file).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
