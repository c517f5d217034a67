"""One pass of a program over a dataset, and what it reports on the way."""

import abc
import contextlib
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import numpy as np

from fluidc.fluid_api.execution.tensor import LoDTensor
from fluidc.fluid_api.programs.attachments import ProgramCache
from fluidc.fluid_api.programs.program import Program, name_of
from fluidc.fluid_api.programs.variable import Parameter, Variable

_UNCHECKED: ProgramCache[Program] = ProgramCache(capacity=8)
_FOR_INFERENCE: ProgramCache[Program] = ProgramCache(capacity=1)
_C_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "int64_t"}


class FeedSource(abc.ABC):
    """What `train_from_dataset` needs of a dataset."""

    @abc.abstractmethod
    def feeds(
        self, threads: int = 0, drop_last: bool = False
    ) -> Generator[dict[str, LoDTensor], None, None]:
        """One pass. Up to `threads` files are read at a time; 0 leaves that to the dataset."""


class FetchHandler:
    """Every `period_secs` of a pass over a dataset, `handler` gets the values of `var_dict`."""

    def __init__(
        self, var_dict: Mapping[str, Variable] | None = None, period_secs: float = 60
    ) -> None:
        if var_dict is None:
            raise ValueError("FetchHandler needs a var_dict of labels to variables")
        self.var_dict, self.period_secs = var_dict, period_secs

    def handler(self, res_dict: Mapping[str, Any]) -> None:
        """Print the first row of each value. Override this to do something else."""
        print(*(f"{label}[0]: {value[0]}" for label, value in res_dict.items()))


class Reports:
    """Says what each step has to fetch, and prints it or hands it on."""

    def __init__(
        self,
        fetch_list: Sequence[Variable | str] | None,
        fetch_info: Sequence[str] | None,
        print_period: int,
        handler: FetchHandler | None,
    ) -> None:
        self._names = list(map(name_of, fetch_list or ()))
        self._labels = [""] * len(self._names) if fetch_info is None else list(fetch_info)
        if len(self._labels) != len(self._names):
            raise ValueError(
                f"fetch_list has {len(self._names)} entries, but fetch_info has {len(self._labels)}"
            )
        if self._names and print_period < 1:
            raise ValueError(f"print_period must be at least 1, but is {print_period}")
        self._period, self._handler = print_period, handler
        self._last_handled = time.monotonic()

    def step(self, number: int, run: Callable[[list[str]], list[LoDTensor]]) -> None:
        printed = self._names if self._names and number % self._period == 0 else []
        handler = self._handler
        if handler is not None and time.monotonic() - self._last_handled < handler.period_secs:
            handler = None
        handled = {} if handler is None else handler.var_dict
        results = run([*printed, *map(name_of, handled.values())])
        for position, name in enumerate(printed):
            print(_described(self._labels[position], name, results[position]), flush=True)
        if handler is not None:
            handler.handler(dict(zip(handled, map(np.array, results[len(printed) :]), strict=True)))
            self._last_handled = time.monotonic()


def run_pass(
    run: Callable[[Program, Any, list[str]], list[LoDTensor]],
    program: Program,
    dataset: FeedSource | None,
    threads: int,
    reports: Reports,
    prints_times: bool,
) -> None:
    if not isinstance(dataset, FeedSource):
        raise TypeError(f"dataset must come from DatasetFactory, but is {dataset!r}")
    started, running, steps = time.perf_counter(), 0.0, 0
    with contextlib.closing(dataset.feeds(max(threads, 0))) as feeds:
        for steps, feed in enumerate(feeds, 1):
            if steps == 1:
                program = _taking_any_batch(program, tuple(feed))
            before = time.perf_counter()
            reports.step(steps, lambda names: run(program, feed, names))  # noqa: B023
            running += time.perf_counter() - before
    if prints_times:
        reading = time.perf_counter() - started - running
        print(f"{steps} batches: {running:.3f} s running, {reading:.3f} s waiting for data")


def for_inference(program: Program) -> Program:
    """The program's `clone(for_test=True)`, which must leave every weight as it is."""

    def cloned() -> Program:
        twin = program.clone(for_test=True)
        for op in (op for block in twin.blocks for op in block.ops):
            for written in map(op.block.find_visible, op.output_arg_names):
                if isinstance(written, Parameter) and written.trainable:
                    raise ValueError(
                        f"infer_from_dataset must not train, but {op.type} writes the parameter "
                        f"'{written.name}'. Pass a clone that was made before that"
                    )
        return twin

    key = program.random_seed
    return _FOR_INFERENCE.get(program, key) or _FOR_INFERENCE.add(program, key, cloned)


def _taking_any_batch(program: Program, names: tuple[str, ...]) -> Program:
    """Fluid holds no slot to its declared number of rows, and programs declare `[1]` for any."""
    block = program.global_block()
    slots = [block.var(name) for name in names if block.has_var(name)]
    fixed = [v.name for v in slots if v.need_check_feed and v.shape[:1] != (-1,)]
    if not fixed:
        return program

    def unchecked() -> Program:
        twin = program.clone()
        for name in fixed:
            twin.global_block().var(name).need_check_feed = False
        return twin

    key = names, program.random_seed
    return _UNCHECKED.get(program, key) or _UNCHECKED.add(program, key, unchecked)


def _described(label: str, name: str, tensor: LoDTensor) -> str:
    """In Paddle's layout, which scripts search their logs for."""
    if not isinstance(tensor, LoDTensor):
        raise TypeError(f"fetch '{name}' is a tensor array, and only tensors can be printed")
    array = np.asarray(tensor)
    lod = "".join("{" + ", ".join(map(str, level)) + "}" for level in tensor.lod())
    form = "g" if array.dtype.kind == "f" else "d"
    lines = [
        f"{label}\t{name}\t\tlod: {{{lod}}}",
        f"dim: {', '.join(map(str, array.shape))}",
        "layout: NCHW",
        f"dtype: {_C_TYPES.get(array.dtype.name, array.dtype.name)}",
        f"data: [{' '.join(format(value, form) for value in array.ravel().tolist())}]",
    ]
    return "\n\t".join(lines)
