"""Time fluidc beside its peers, each in a process of its own, in alternating rounds.

Prints milliseconds per step (the best round's median), and fluidc's speed-up over the fastest peer.
Peers that are not installed are left out. A workload is a name, or `gru_train:BATCHxSTEPSxWIDTH`.
"""

import argparse
import gc
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import fluid_models
import peers
from workloads import WORKLOADS, flops, sweep, workload

PEERS = (peers.torch, peers.jax, peers.keras, peers.onnxruntime, peers.openvino)
ENGINES = {f.__name__: f for f in (fluid_models.fluidc, fluid_models.paddle18, *PEERS)}
# fluidc with one of its slower paths forced.
VARIANTS = {"fluidc-avx2": {"FLUIDC_ISA": "avx2"}, "fluidc-blas": {"FLUIDC_GEMM": "blas"}}
CYCLE = 8  # steps timed together: one pass over the ragged batches


def milliseconds(engine, w, args):
    step = engine(w, args.threads)
    if step is None:
        return None
    step()
    cycle = CYCLE if w.model == "tagger" or flops(w) < 2e9 else 1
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

    engine(w._replace(batch=2, width=16), args.threads)()
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    step = engine(w, args.threads)
    for _ in range(3 * CYCLE):
        step()
    return status("VmHWM") - before


def measure_here(args):
    measure = megabytes if args.memory else milliseconds
    try:
        results = [measure(ENGINES[args.child], workload(name), args) for name in args.workloads]
    except ModuleNotFoundError:
        results = [None] * len(args.workloads)
    print(json.dumps(results))


def measure_in_child(engine, names, args):
    # A pinned OpenBLAS core type would hold back every engine that uses OpenBLAS.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    environment.update(OMP_NUM_THREADS=str(args.threads), MKL_NUM_THREADS=str(args.threads))
    environment.update(VARIANTS.get(engine, {}))
    python = dict(pair.split("=", 1) for pair in args.python).get(engine, sys.executable)
    command = [python, __file__, *names, "--child", engine.partition("-")[0]]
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
    """For each workload, each engine's best result."""
    best = {name: {} for name in names}
    engines = args.engines.split(",")
    for _ in range(args.rounds):
        for engine in engines:
            for name, result in zip(names, measure_in_child(engine, names, args), strict=True):
                if result is not None:
                    best[name][engine] = min(best[name].get(engine, result), result)
        engines = [engine for engine in engines if any(engine in row for row in best.values())]
    return best


def advantage(row):
    others = [result for engine, result in row.items() if not engine.startswith("fluidc")]
    return min(others) / row["fluidc"] if others and "fluidc" in row else None


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--engines", default=",".join(["fluidc", *(f.__name__ for f in PEERS)]))
    parser.add_argument("--python", action="append", default=[], metavar="ENGINE=PATH")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--need", type=float, default=0.0, help="fail below this speed-up")
    parser.add_argument("--sweep", action="store_true", help="many widths, batches and lengths")
    parser.add_argument("--memory", action="store_true", help="peak megabytes instead of time")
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
            line = f"{name:24}" + "  ".join(
                f"{engine} {value:.3f}" for engine, value in row.items()
            )
            if ratio := advantage(row):
                line += f"  | {ratio:.2f}x"
            if "fluidc" in row and not args.memory:
                line += f"  {flops(workload(name)) / row['fluidc'] / 1e6:.0f} GFLOP/s"
            print(line, flush=True)
    if args.json:
        args.json.write_text(json.dumps(table, indent=1))
    return int(any(ratio < args.need for ratio in filter(None, map(advantage, table.values()))))


if __name__ == "__main__":
    sys.exit(main())
