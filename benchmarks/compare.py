"""Time fluidc beside its peers, each in a process of its own, in alternating rounds.

Prints milliseconds per step (the best round's median) for each engine that ran, and fluidc's
speed-up over the fastest peer. Peers that are not installed are left out. A workload is a name,
`gru_train:BATCHxSTEPSxWIDTH`, or a whole model at other sizes, as `word_lm_train:width=64,batch=8`.
"""

import argparse
import gc
import importlib
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from report import advantage, plain_line, sweep_table, workload_table
from whole_sizes import CYCLE, WHOLE_MODELS, Sizes
from workloads import WORKLOADS, flops, sweep, workload

# What builds a step of a recurrent layer, and of a whole model. These are names, so that a process
# imports no framework but the one that it times.
ENGINES = {
    "fluidc": ("fluid_models:fluidc", "whole_fluid:fluidc_step"),
    "torch": ("peers:torch", "whole_torch:torch_step"),
    "torch-compile": ("peers:torch_compile", "whole_torch:compiled_step"),
    "jax": ("peers:jax", "whole_jax:jax_step"),
    "keras": ("peers:keras", None),
    "onnxruntime": ("peers:onnxruntime", "whole_onnx:onnxruntime_step"),
    "openvino": ("peers:openvino", "whole_onnx:openvino_step"),
    "paddle18": ("fluid_models:paddle18", None),
}
# fluidc with one of its slower paths forced.
VARIANTS = {"fluidc-avx2": {"FLUIDC_ISA": "avx2"}, "fluidc-blas": {"FLUIDC_GEMM": "blas"}}


def new_step(engine, w, threads):
    """A function that runs one step, or None if this engine lacks the workload."""
    builder = ENGINES[engine][isinstance(w, Sizes)]
    if builder is None:
        return None
    module, function = builder.split(":")
    return getattr(importlib.import_module(module), function)(w, threads)


def milliseconds(engine, w, args):
    step = new_step(engine, w, args.threads)
    if step is None:
        return None
    step()
    # Batches that differ are timed together, and so are short steps.
    cycle = CYCLE if isinstance(w, Sizes) or w.model == "tagger" or flops(w) < 2e9 else 1
    samples, deadline = [], None
    while len(samples) < 4 or time.perf_counter() < deadline:
        begin = time.perf_counter()
        for _ in range(cycle):
            step()
        samples.append((time.perf_counter() - begin) / cycle)
        deadline = deadline or time.perf_counter() + args.seconds
    return 1e3 * statistics.median(samples[1:])


def megabytes(engine, w, args):
    """The peak memory of building and training the model, after a tiny one has loaded all code."""

    def status(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    tiny = new_step(engine, w._replace(batch=2, width=16), args.threads)
    if tiny is None:
        return None
    tiny()
    del tiny
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    step = new_step(engine, w, args.threads)
    for _ in range(3 * CYCLE):
        step()
    return status("VmHWM") - before


def measure_here(args):
    measure = megabytes if args.memory else milliseconds
    try:
        results = [measure(args.child, workload(name), args) for name in args.workloads]
    except ModuleNotFoundError:
        results = [None] * len(args.workloads)
    print(json.dumps(results))


def measure_in_child(engine, names, args):
    # A pinned OpenBLAS core type would hold back every engine that uses OpenBLAS.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    environment.update(OMP_NUM_THREADS=str(args.threads), MKL_NUM_THREADS=str(args.threads))
    environment.update(VARIANTS.get(engine, {}))
    python = dict(pair.split("=", 1) for pair in args.python).get(engine, sys.executable)
    command = [python, __file__, *names, "--child", "fluidc" if engine in VARIANTS else engine]
    command += ["--threads", str(args.threads), "--seconds", str(args.seconds)]
    cores = sorted(os.sched_getaffinity(0))[: args.threads]
    done = subprocess.run(
        command + ["--memory"] * args.memory,
        env=environment,
        check=False,
        capture_output=True,
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )
    if done.returncode:
        sys.exit(f"{engine} failed: {(done.stderr.strip().splitlines() or ['?'])[-1]}")
    return json.loads(done.stdout.splitlines()[-1])


def compare(names, args):
    """For each workload, each engine's best result. All get the same number of rounds."""
    best = {name: {} for name in names}
    engines = args.engines.split(",")
    for _ in range(args.rounds):
        for engine in engines:
            for name, result in zip(names, measure_in_child(engine, names, args), strict=True):
                if result is not None:
                    best[name][engine] = min(best[name].get(engine, result), result)
        engines = [engine for engine in engines if any(engine in row for row in best.values())]
    return best


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[*WORKLOADS, *WHOLE_MODELS])
    parser.add_argument("--engines", default=",".join(e for e in ENGINES if e != "paddle18"))
    parser.add_argument("--python", action="append", default=[], metavar="ENGINE=PATH")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--need", type=float, default=0.0, help="fail below this speed-up")
    parser.add_argument("--sweep", action="store_true", help="many widths, batches and lengths")
    parser.add_argument("--memory", action="store_true", help="peak megabytes instead of time")
    parser.add_argument("--markdown", action="store_true", help="end with a table for the docs")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    return parser.parse_args()


def main():
    args = arguments()
    if args.child:
        return measure_here(args)
    # A sweep's points share a process, a few at a time, as starting one takes longer than a point.
    names, size = (sweep(), 15) if args.sweep else (args.workloads, 1)
    table = {}
    for start in range(0, len(names), size):
        for name, row in compare(names[start : start + size], args).items():
            table[name] = row
            print(plain_line(name, row, args.memory), flush=True)
        # After each, so that a long run that fails keeps what it had.
        if args.json:
            args.json.write_text(json.dumps(table, indent=1))
    if args.markdown:
        print("\n" + (sweep_table(table) if args.sweep else workload_table(table, args.memory)))
    return int(any(ratio < args.need for ratio in filter(None, map(advantage, table.values()))))


if __name__ == "__main__":
    sys.exit(main())
