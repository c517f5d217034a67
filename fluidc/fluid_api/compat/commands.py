"""The commands `fluidc run`, `fluidc export` and `fluidc inspect`."""

import argparse
import os
import runpy
import sys
from collections import Counter
from typing import Any

from fluidc.fluid_api.compat.import_paths import install_as_paddle
from fluidc.fluid_api.compat.remedies import remedy_for
from fluidc.fluid_api.io.inference import read_model
from fluidc.graph_compiler.ops.values import describe


def add_commands(subparsers: Any) -> None:
    """Add the three commands; `run` sets `handler`, which takes the arguments."""
    run = subparsers.add_parser(
        "run",
        help="run a Paddle script, unmodified, on fluidc",
        usage="%(prog)s [OPTIONS] SCRIPT [ARGS] | %(prog)s [OPTIONS] -m MODULE [ARGS]",
    )
    # Both take all that follows, so that the script's own options are never read as ours.
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its ARGS")
    run.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its ARGS")
    run.set_defaults(handler=_run, refuse=run.error)

    export = subparsers.add_parser("export", help="write an inference model as an ONNX file")
    inspect = subparsers.add_parser("inspect", help="describe an inference model, or an ONNX file")
    for command in (export, inspect):
        command.add_argument("model_dir", metavar="MODEL_DIR")
        command.add_argument("--model-filename", help="the program's file (default: __model__)")
        command.add_argument("--params-filename", help="the file of combined parameters, if any")
    export.add_argument("output", metavar="OUT.onnx")
    export.add_argument("--output-names", nargs="+", metavar="NAME", help="one for each output")


def _run(args: argparse.Namespace) -> None:
    command = (args.module or []) + args.script
    if not command:
        args.refuse("give a SCRIPT, or -m MODULE")
    if args.module is None and not os.path.exists(command[0]):
        args.refuse(f"there is no file '{command[0]}'")
    install_as_paddle()
    # The script sees the arguments and the import path that `python` would give it.
    sys.argv = command
    try:
        if args.module is None:
            sys.path.insert(0, os.path.dirname(os.path.realpath(command[0])))
            runpy.run_path(command[0], run_name="__main__")
        else:
            sys.path.insert(0, os.getcwd())
            runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    except Exception as error:
        if remedy := remedy_for(error):
            error.add_note(remedy)
        raise


def inspect_model(args: argparse.Namespace) -> None:
    model = read_model(args.model_dir, args.model_filename, args.params_filename)
    block = model.program.global_block()
    counts = Counter(op.type for inner in model.program.blocks for op in inner.ops)
    del counts["feed"], counts["fetch"]
    size = sum(item.array.size for item in model.tensors.values())
    sections = {
        "inputs": [str(block.var(name)) for name in model.feeds],
        "outputs": [str(block.var(name)) for name in model.targets],
        f"parameters ({size:,} values)": [
            f"{name}: {describe(item.array)}" for name, item in model.tensors.items()
        ],
        "operators": [f"{kind}: {count}" for kind, count in sorted(counts.items())],
    }
    for title, lines in sections.items():
        print(f"{title}:", *lines, sep="\n  ")
