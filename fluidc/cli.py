"""The `fluidc` command."""

import argparse
import contextlib
import io
import math
import os
import platform
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import fluidc as fluid
from fluidc import bench
from fluidc._kernels import backend, bfloat16, int8
from fluidc.bench import onnx_files
from fluidc.errors import UnsupportedError
from fluidc.fluid_api.compat import commands
from fluidc.graph_compiler.options import FOR_TRAINING
from fluidc.recipes import copies, tagger_commands
from fluidc.recipes.folder import verify_inference_model
from fluidc.recipes.forecasting import commands as forecasting
from fluidc.recipes.forecasting import options as forecasting_options
from fluidc.recipes.language_model import LanguageModel
from fluidc.recipes.loading import RECIPES, load_model
from fluidc.recipes.splitting import SPLITS
from fluidc.recipes.tables.options import SEPARATORS, TABLE_OPTIONS
from fluidc.recipes.text import STANDARD_INPUT, print_json
from fluidc.recipes.training import train

# These get one line. Any other exception is a fault of ours, and keeps its traceback.
_REPORTED = (ValueError, OSError, UnsupportedError, ImportError, MemoryError, FloatingPointError)


class _Use(NamedTuple):
    """What `predict` or `evaluate` does with one recipe's model."""

    # Takes the model, the file's name and, by name, those options that were given.
    function: Callable[..., None]
    options: tuple[str, ...]


_TEXT = ("encoding", "json")
_USES = {
    "predict": {
        "lm": _Use(LanguageModel.predict, (*_TEXT, "length", "temperature", "seed")),
        "tagger": _Use(tagger_commands.predict, (*_TEXT, *TABLE_OPTIONS, "format", "split")),
        "forecaster": _Use(forecasting.predict, (*_TEXT, *forecasting_options.READING, "plot")),
    },
    "evaluate": {
        "tagger": _Use(tagger_commands.evaluate, (*_TEXT, *TABLE_OPTIONS)),
        "forecaster": _Use(forecasting.evaluate, (*_TEXT, *forecasting_options.READING, "folds")),
    },
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    args = _parser().parse_args(argv)
    if args.command == "run":
        # The script's errors, tracebacks and streams are its own.
        with _in_precision(args):
            args.handler(args)
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        with fluid.scope_guard(fluid.Scope()), _in_precision(args):
            _check_files(args)
            args.handler(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more at exit, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except _REPORTED as error:
        print(f"fluidc: error: {_one_line(error)}", file=sys.stderr)
        return 1
    return 0


@contextlib.contextmanager
def _in_precision(args: argparse.Namespace) -> Iterator[None]:
    before = fluid.get_flags("FLAGS_precision")
    if (precision := getattr(args, "precision", None)) in FOR_TRAINING:
        fluid.set_flags({"FLAGS_precision": precision})
    try:
        yield
    finally:
        fluid.set_flags(before)


def _check_files(args: argparse.Namespace) -> None:
    """For the commands that write something from an inference model."""
    if args.command not in ("quantize", "export") or args.overwrite:
        return
    target = Path(args.target if args.command == "quantize" else args.output)
    if any(target.iterdir()) if target.is_dir() else target.exists():
        raise FileExistsError(
            f"'{target}' already exists; choose another name, or add --overwrite to write over it"
        )


def _one_line(error: Exception) -> str:
    message = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.filename is not None:
        message = f"{error.filename}: {error.strerror}"
    return " ".join(line.strip() for line in message.splitlines())


def _number(kind: type, least: int, most: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not least <= (value := kind(text)) <= most or value == math.inf:
            limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be {limits}, but is {text}")
        return value

    parse.__name__ = kind.__name__  # argparse says "invalid int value".
    return parse


def _rate(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number above 0, but is {text}")


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"'{name}' is no encoding of text") from None
    return name


def _separator(text: str) -> str:
    if text not in SEPARATORS and (len(text) != 1 or text in '"\r\n'):
        raise argparse.ArgumentTypeError(f"must be one character, or {', '.join(SEPARATORS)}")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fluidc", description="Recurrent sequence models on CPUs.")
    parser.add_argument("--version", action="version", version=f"fluidc {fluid.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    training = subparsers.add_parser("train", help="train a language model, tagger or forecaster")
    training.set_defaults(handler=lambda args: train(RECIPES[args.recipe], args))
    recipes = training.add_subparsers(dest="recipe", required=True, metavar="RECIPE")

    lm = _add_recipe(recipes, "lm", "a character-level GRU language model")
    lm.add_argument(
        "text", nargs="?", metavar="TEXT", help="a text file (default: Python's reference manual)"
    )

    tagger = _add_recipe(recipes, "tagger", "a bidirectional GRU tagger")
    tagger.add_argument("train", metavar="TRAIN", help="CoNLL-U, columns, or word/TAG lines")
    tagger.add_argument("--dev", help="the file to score on (default: a tenth of TRAIN)")
    tagger.add_argument("--crf", action="store_true", default=None, help="add a CRF layer")
    tagger.add_argument(
        "--entities",
        action=argparse.BooleanOptionalAction,
        help="whether the tags mark entities (default: by the tags)",
    )
    tagger.add_argument("--vectors", metavar="FILE", help="of word2vec, GloVe or fastText")
    tagger.add_argument("--vectors-encoding", type=_encoding, metavar="NAME", help="default: UTF-8")
    tagger.add_argument("--vectors-binary", action="store_true", help="word2vec's binary format")
    tagger.add_argument("--missing", metavar="TAG", help="what stands for no tag (default: _)")
    _add_table_options(
        tagger.add_argument_group("how to read TRAIN, if its content leaves a doubt")
    )
    dev = tagger.add_argument_group("how to read --dev, if it differs")
    dev.add_argument("--dev-encoding", type=_encoding, metavar="NAME", help="default: --encoding")
    _add_table_options(dev, "--dev-")

    forecaster = _add_recipe(recipes, "forecaster", "a GRU forecaster of one series or many")
    forecasting_options.add_to_training(forecaster, _number)

    predict = subparsers.add_parser("predict", help="continue a text, tag sentences, or forecast")
    predict.set_defaults(handler=_use_model)
    predict.add_argument("folder", type=Path, metavar="DIR", help="what `fluidc train` wrote")
    predict.add_argument(
        "file", nargs="?", default=STANDARD_INPUT, metavar="FILE", help="default: standard input"
    )
    _add_text_options(predict)
    sampling = predict.add_argument_group("for a language model")
    sampling.add_argument("--length", type=_number(int, 0), help="characters to add (default: 400)")
    sampling.add_argument(
        "--temperature", type=_number(float, 0), help="0 takes the likeliest (default: 0.7)"
    )
    sampling.add_argument("--seed", type=_number(int, 0), help="for the sample (default: 0)")

    tagging = predict.add_argument_group("for a tagger")
    tagging.add_argument("--format", choices=tagger_commands.FORMATS, help="default: by content")
    tagging.add_argument(
        "--split", choices=SPLITS, help="how to cut text into words (default: as in training)"
    )
    _add_table_options(tagging)

    evaluate = subparsers.add_parser("evaluate", help="score a tagger, or backtest a forecaster")
    evaluate.set_defaults(handler=_use_model)
    evaluate.add_argument("folder", type=Path, metavar="DIR", help="what `fluidc train` wrote")
    evaluate.add_argument("file", metavar="FILE", help="tagged text, or a table of readings")
    _add_text_options(evaluate)
    _add_table_options(evaluate)

    forecasting_options.add_to_uses(predict, evaluate, _number)

    quantize = subparsers.add_parser("quantize", help="copy an inference model with 8-bit weights")
    quantize.set_defaults(handler=_quantize)
    quantize.add_argument(
        "source",
        metavar="SOURCE",
        help="an inference model, or the folder of a recipe or a Trainer",
    )
    quantize.add_argument("target", metavar="TARGET", help="the folder to write")
    quantize.add_argument(
        "--exclude",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="layers to leave as they are",
    )
    for name in ("model", "params"):
        quantize.add_argument(
            f"--{name}-filename", metavar="FILE", help="as in `load_inference_model`"
        )
    _add_json(quantize)

    info = subparsers.add_parser("info", help="show the version, instruction set, BLAS and threads")
    info.set_defaults(handler=_info)

    timing = subparsers.add_parser("bench", help="time a few models on 1, 2, 4... threads")
    timing.set_defaults(handler=_bench)
    timing.add_argument("model", nargs="?", metavar="MODEL.onnx", help="time this instead")
    timing.add_argument("--workloads", nargs="+", metavar="NAME", help="time only these")
    timing.add_argument(
        "--batches", type=_number(int, 1, 64), default=1, metavar="N", help="multiply each batch"
    )
    timing.add_argument(
        "--threads",
        type=_number(int, 1),
        nargs="+",
        metavar="N",
        help="the thread counts (default: 1, 2, 4... up to the usable cores)",
    )
    timing.add_argument(
        "--seconds", type=_number(float, 0), default=1.0, help="for each line (default: 1)"
    )
    commands.add_commands(subparsers)
    for computing in (
        *recipes.choices.values(),
        predict,
        evaluate,
        subparsers.choices["run"],
    ):
        computing.add_argument(
            "--precision", choices=FOR_TRAINING, help="of the products' factors (default: float32)"
        )
    subparsers.choices["inspect"].set_defaults(handler=_inspect)
    for running in (timing, subparsers.choices["inspect"]):
        onnx_files.add_options(running)
    subparsers.choices["export"].set_defaults(handler=_export)
    for writing in (quantize, subparsers.choices["export"]):
        writing.add_argument("--overwrite", action="store_true", help="write over what is there")
    return parser


def _add_recipe(recipes: Any, name: str, summary: str) -> argparse.ArgumentParser:
    corpus = RECIPES[name]
    defaults = corpus.model_type.settings_type()
    parser = recipes.add_parser(name, help=summary, description=f"Train {summary}.")
    parser.add_argument(
        "--output", default=f"fluidc-{name}", metavar="DIR", help="default: %(default)s"
    )
    parser.add_argument(
        "--epochs",
        type=_number(int, 1),
        metavar="N",
        help=f"passes over the data (default: {corpus.usual_epochs}, or more for a small file)",
    )
    parser.add_argument(
        "--keep-best",
        action=argparse.BooleanOptionalAction,
        help="end with the epoch that scored best, or with the last "
        f"(default: the {'best' if corpus.keeps_best else 'last'})",
    )
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="continue from DIR's checkpoint")
    existing.add_argument("--overwrite", action="store_true", help="replace the model in DIR")
    parser.add_argument(
        "--hidden",
        type=_number(int, 1, 8192),
        metavar="N",
        help=f"the GRU's width (default: {defaults.hidden})",
    )
    parser.add_argument("--seed", type=_number(int, 0, 10**9), metavar="N", help="default: 0")
    parser.add_argument(
        "--lr", type=_rate, metavar="R", help=f"the highest learning rate (default: {defaults.lr})"
    )
    parser.add_argument(
        "--batch-size",
        type=_number(int, 1),
        metavar="N",
        help="samples in a step (default: by the size of the data)",
    )
    _add_text_options(parser)
    return parser


def _add_text_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--encoding", type=_encoding, metavar="NAME", help="such as utf-16 (default: UTF-8)"
    )
    _add_json(parser)


def _add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", default=None, help="print JSON")


def _add_table_options(parser: Any, prefix: str = "--") -> None:
    for name, meaning in (
        ("column", "the tags' column: a name such as xpos, or a number; -1 is the last"),
        ("word-column", "the words' column"),
        ("sentence-column", "the sentences' ids, in one column or in several such as 1,2; or none"),
        ("number-column", "the words' numbers, which start again in each sentence"),
    ):
        parser.add_argument(prefix + name, type=str.lower, metavar="C", help=meaning)
    parser.add_argument(
        f"{prefix}separator", type=_separator, metavar="S", help="tab, space, or a character"
    )
    parser.add_argument(
        f"{prefix}heading",
        type=_number(int, 0),
        metavar="N",
        help="the line that names the columns or ends a title, or 0 for none",
    )
    parser.add_argument(
        f"{prefix}ragged", action="store_true", default=None, help="rows may differ in width"
    )


def _use_model(args: argparse.Namespace) -> None:
    """`predict` or `evaluate`."""
    model, uses = load_model(args.folder), _USES[args.command]
    by_model = {RECIPES[name].model_type: use for name, use in uses.items()}
    if type(model) not in by_model:
        needed = " or ".join(kind.noun for kind in by_model)
        raise ValueError(f"'{args.folder}' holds {model.noun}, but {args.command} needs {needed}")
    function, own_options = by_model[type(model)]
    given = {name: value for name, value in vars(args).items() if value is not None}
    for kind, use in by_model.items():
        for name in use.options:
            if name in given and name not in own_options:
                raise ValueError(f"--{name.replace('_', '-')} is for {kind.noun}, not {model.noun}")
    function(model, args.file, **{name: given[name] for name in own_options if name in given})


def _quantize(args: argparse.Namespace) -> None:
    source = copies.Source(Path(args.source), args.model_filename, args.params_filename)
    names = copies.quantize(source, Path(args.target), args.exclude)
    if args.json:
        print_json({"target": args.target, "quantized": names})
    else:
        print(f"wrote '{args.target}' with {len(names)} weights in 8 bits: {', '.join(names)}")


def _bench(args: argparse.Namespace) -> None:
    if args.model is None:
        onnx_files.refuse_options(args)
        bench.report(bench.chosen(args.workloads, args.batches), args.threads, args.seconds)
    elif args.workloads or args.batches != 1:
        raise ValueError("--workloads and --batches are not for an ONNX file: give --shape")
    else:
        onnx_files.bench(args.model, args)


def _inspect(args: argparse.Namespace) -> None:
    path = Path(args.model_dir)
    is_onnx = path.suffix.lower() == ".onnx" and not path.is_dir()
    if is_onnx and not (args.model_filename or args.params_filename):
        onnx_files.inspect(args.model_dir, args)
        return
    if args.shape or args.fill or args.precision:
        raise ValueError("--shape, --fill and --precision are for an ONNX file")
    verify_inference_model(path)
    commands.inspect_model(args)


def _export(args: argparse.Namespace) -> None:
    source = copies.Source(Path(args.model_dir), args.model_filename, args.params_filename)
    copies.export(source, Path(args.output), args.output_names)


def _info(args: argparse.Namespace) -> None:
    # threadpoolctl sees only the libraries that have been loaded.
    import scipy.linalg
    from threadpoolctl import threadpool_info

    isa, product = backend.selected()
    libraries = {
        f"{pool['internal_api']} {pool['version']} ({pool.get('architecture', 'any CPU')})"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    }
    print(f"fluidc {fluid.__version__}")
    print(f"Python {platform.python_version()}, NumPy {np.__version__}, SciPy {scipy.__version__}")
    print(f"instruction set: {isa}")
    print(f"matrix product: {product}")
    rounding = bfloat16.choice.selected()
    if rounding == "none":
        rounding = "none, so products stay in float32: this CPU would gain nothing"
    print(f"bfloat16 product: {rounding}")
    print(f"8-bit product: {int8.choice.selected()}")
    print(f"BLAS: {', '.join(sorted(libraries)) or 'not identified'}")
    print(f"threads: {fluid.get_num_threads()}")
