"""`fluidc inspect` and `fluidc bench` on an ONNX file."""

import argparse
import os
import statistics
from typing import Any

import fluidc as fluid
from fluidc.bench import timing
from fluidc.graph_compiler.options import PRECISIONS
from fluidc.onnx import InferenceSession, reports


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for an ONNX file")
    listed: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    group.add_argument(
        "--shape", type=_shape, metavar="NAME=N,N", help="of each input with open sizes", **listed
    )
    group.add_argument(
        "--fill", type=_fill, metavar="NAME=X", help="default: random floats, or 1", **listed
    )
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="of the products' factors (default: float32); int8 is for an ONNX file",
    )


def refuse_options(args: argparse.Namespace) -> None:
    """For a command that has no ONNX file."""
    if args.shape or args.fill or args.precision == "int8":
        raise ValueError("--shape, --fill and --precision int8 are for an ONNX file")


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    words = sizes.strip("[]() ").lower().replace("x", ",").replace(",", " ").split()
    if not name or not all(word.isdecimal() for word in words):
        raise argparse.ArgumentTypeError(f"must be like input=1,576, but is {text}")
    return name, list(map(int, words))


def _fill(text: str) -> tuple[str, float]:
    name, _, number = text.rpartition("=")
    try:
        if name and abs(float(number)) < 2**53:
            return name, float(number)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be like sr=16000, but is {text}")


def _example(session: InferenceSession, args: argparse.Namespace) -> dict[str, Any]:
    return reports.example_feed(session.get_inputs(), dict(args.shape), dict(args.fill))


def inspect(path: str, args: argparse.Namespace) -> None:
    session = InferenceSession(path, precision=args.precision)
    for title, lines in reports.sections_of(session.model).items():
        print(f"{title}:", *lines, sep="\n  ")
    if args.shape or args.fill or all(port.is_static for port in session.get_inputs()):
        print("compiled:", *session.explain(_example(session, args)).splitlines(), sep="\n  ")
    else:
        print("compiled:\n  give --shape for each input with open sizes to see how it runs")


def bench(path: str, args: argparse.Namespace) -> None:
    session = InferenceSession(path, precision=args.precision)
    feed, counts = _example(session, args), timing.checked_counts(args.threads)
    session.run(None, feed)
    timing.print_machine(args.precision)
    timing.print_line("model", "threads", "ms", "speed-up")
    times = {}
    try:
        for count in counts:
            fluid.set_num_threads(count)
            durations = timing.durations(lambda: session.run(None, feed), args.seconds)
            times[count] = time = statistics.median(durations)
            timing.print_line(
                os.path.basename(path)[:27],
                count,
                f"{1e3 * time:.4f}",
                f"{times[counts[0]] / time:.2f}x",
            )
    finally:
        fluid.set_num_threads(None)
