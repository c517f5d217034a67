"""Time fluidc beside its peers, each in a process of its own, in alternating rounds.

First each peer must show that it computes what fluidc does, from the same weights and batches: the
same outputs, or in training the same loss in each of nine steps. PyTorch and Keras have another GRU
than Fluid. They are checked and timed against `fluidc-reset-after`, which is fluidc running theirs.

Prints milliseconds per step (the best round's median) for each engine that ran, and fluidc's
speed-up over the closest peer. Peers that are not installed are left out. A workload is a name,
`gru_train:BATCHxSTEPSxWIDTH`, or a whole model at other sizes, as `word_lm_train:width=64,batch=8`.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from agreement import Disagreement, require_same
from engines import ENGINES, RESET_AFTER, VARIANTS
from report import counterpart, plain_line, speed_ups, sweep_table, workload_table
from whole_sizes import WHOLE_MODELS
from workloads import WORKLOADS, sweep


def in_child(job, engine, names, args):
    """The result for each name of one of the jobs of `engines.py`."""
    if not names:
        return {}
    # A pinned OpenBLAS core type would hold back every engine that uses OpenBLAS.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    environment.update(OMP_NUM_THREADS=str(args.threads), MKL_NUM_THREADS=str(args.threads))
    environment.update(VARIANTS.get(engine, {}))
    python = dict(pair.split("=", 1) for pair in args.python).get(engine, sys.executable)
    script, cores = Path(__file__).with_name("engines.py"), sorted(os.sched_getaffinity(0))
    with tempfile.NamedTemporaryFile() as results:
        done = subprocess.run(
            [
                python,
                script,
                job,
                engine,
                str(args.threads),
                str(args.seconds),
                results.name,
                *names,
            ],
            env=environment,
            check=False,
            capture_output=True,
            text=True,
            preexec_fn=lambda: os.sched_setaffinity(0, cores[: args.threads]),
        )
        if done.returncode:
            sys.exit(f"{engine} failed: {(done.stderr.strip().splitlines() or ['?'])[-1]}")
        return pickle.load(results)


def checked(names, args):
    """For each engine to time, its workloads. Exits if one computes something else than fluidc."""

    def records_of(engine, names):
        found = in_child("record", engine, names, args)
        return {name: record for name, record in found.items() if record}

    engines = args.engines.split(",")
    others = {engine: records_of(engine, names) for engine in engines if engine != "fluidc"}
    pairs = [(engine, name) for engine, records in others.items() for name in records]
    with_other_gru = sorted({name for e, name in pairs if counterpart(e, name) == RESET_AFTER})
    ours = {
        "fluidc": records_of("fluidc", names),
        RESET_AFTER: records_of(RESET_AFTER, with_other_gru),
    }
    for engine, name in pairs:
        own = counterpart(engine, name)
        try:
            require_same(ours[own][name], others[engine][name])
        except Disagreement as reason:
            sys.exit(f"{name}: {engine} does not compute what {own} does: {reason}")
    timed = {**ours, **others} if "fluidc" in engines else others
    return {engine: list(records) for engine, records in timed.items()}


def compare(names, workloads_of, args):
    """For each workload, each engine's best result. All get the same number of rounds."""
    best = {name: {} for name in names}
    job = "megabytes" if args.memory else "milliseconds"
    for _ in range(args.rounds):
        for engine, own_names in workloads_of.items():
            for name, result in in_child(job, engine, own_names, args).items():
                best[name][engine] = min(best[name].get(engine, result), result)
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
    parser.add_argument("--check", action="store_true", help="only check, and time nothing")
    parser.add_argument("--sweep", action="store_true", help="many widths, batches and lengths")
    parser.add_argument("--memory", action="store_true", help="peak megabytes instead of time")
    parser.add_argument("--markdown", action="store_true", help="end with a table for the docs")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    if unknown := set(args.engines.split(",")) - {*ENGINES, *VARIANTS}:
        parser.error(f"no engine {min(unknown)!r}; there are {', '.join([*ENGINES, *VARIANTS])}")
    return args


def main():
    args = arguments()
    # A sweep's points share a process, a few at a time, as starting one takes longer than a point.
    names, size = (sweep(), 15) if args.sweep else (args.workloads, 1)
    table = {}
    for start in range(0, len(names), size):
        group = names[start : start + size]
        workloads_of = checked(group, args)
        if args.check:
            for name in group:
                engines = [engine for engine, own in workloads_of.items() if name in own]
                print(f"{name:23} checked: {', '.join(engines)}", flush=True)
            continue
        for name, row in compare(group, workloads_of, args).items():
            table[name] = row
            print(plain_line(name, row, args.memory), flush=True)
        # After each, so that a long run that fails keeps what it had.
        if args.json:
            args.json.write_text(json.dumps(table, indent=1))
    if args.markdown and table:
        print("\n" + (sweep_table(table) if args.sweep else workload_table(table, args.memory)))
    return int(any(ratio < args.need for ratio in speed_ups(table).values()))


if __name__ == "__main__":
    sys.exit(main())
