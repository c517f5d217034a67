"""`fluidc bench`: how fast this machine runs a few models, and what more threads gain."""

import contextlib
import platform
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

import fluidc as fluid
from fluidc._kernels import backend, ceiling, cores
from fluidc.fluid_api import layers

Step = Callable[[], object]
Feed = dict[str, np.ndarray[Any, Any]]


def _random(*shape: int) -> np.ndarray[Any, Any]:
    return np.random.default_rng(0).uniform(-1, 1, shape).astype("float32")


class Product(NamedTuple):
    """Rows times a square weight."""

    rows: int
    width: int

    def flops(self) -> int:
        return 2 * self.rows * self.width**2

    def build(self) -> tuple[Any, Feed]:
        out = layers.fc(fluid.data("x", [-1, self.width]), self.width, bias_attr=False)
        return out, {"x": _random(self.rows, self.width)}


class Recurrence(NamedTuple):
    """One layer, whose input is as wide as its state. Training includes Adam."""

    cell: str
    trains: bool
    batch: int
    steps: int
    width: int

    def flops(self) -> int:
        # Two products forward; backward, two for the weights and one for the state.
        products = {"gru": 3, "lstm": 4}[self.cell] * (5 if self.trains else 2)
        return products * 2 * self.batch * self.steps * self.width**2

    def build(self) -> tuple[Any, Feed]:
        cell = layers.GRUCell(self.width) if self.cell == "gru" else layers.LSTMCell(self.width)
        result, _ = layers.rnn(cell, fluid.data("x", [-1, self.steps, self.width]))
        if self.trains:
            result = layers.mean(layers.square(layers.reduce_mean(result, dim=1) - 0.5))
            fluid.optimizer.Adam(1e-3).minimize(result)
        return result, {"x": _random(self.batch, self.steps, self.width)}


# Enough sequences for each of a server's cores to get several, and one case with too few.
WORKLOADS: dict[str, Product | Recurrence] = {
    "product 4096x1024x1024": Product(4096, 1024),
    "gru_infer 256x32x128": Recurrence("gru", False, 256, 32, 128),
    "gru_train 256x32x128": Recurrence("gru", True, 256, 32, 128),
    "lstm_infer 256x32x256": Recurrence("lstm", False, 256, 32, 256),
    "lstm_train 256x32x256": Recurrence("lstm", True, 256, 32, 256),
    "gru_train 16x32x512": Recurrence("gru", True, 16, 32, 512),
}


def doubling_up_to(most: int) -> list[int]:
    return sorted({most, *(2**power for power in range(most.bit_length()))})


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.processor() or platform.machine()


def report(thread_counts: Sequence[int] | None, seconds: float) -> None:
    """Print a line for each workload and thread count, timing each for about `seconds`."""
    counts = sorted(set(thread_counts or doubling_up_to(cores.usable_cores())))
    if counts[-1] > (cpus := len(cores.allowed_cpus())):
        raise ValueError(f"cannot time {counts[-1]} threads: this process may use {cpus} CPUs")
    isa, product = backend.selected()
    print(f"CPU: {cpu_name()}; usable cores: {cores.usable_cores()}")
    print(f"instruction set: {isa}; matrix product: {product}; float32\n")
    print(f"{'workload':24}{'threads':>8}{'GFLOP/s':>10}{'of ceiling':>12}{'speed-up':>10}")
    try:
        ceilings = {count: _ceiling_rate(count, seconds) for count in counts}
        _print_rows("FMA ceiling", ceilings, ceilings)
        for name, workload in WORKLOADS.items():
            rates = {count: _workload_rate(workload, count, seconds) for count in counts}
            _print_rows(name, rates, ceilings)
    finally:
        fluid.set_num_threads(None)


def _print_rows(name: str, rates: dict[int, float], ceilings: dict[int, float]) -> None:
    for count, rate in rates.items():
        share, gain = rate / ceilings[count], rate / rates[min(rates)]
        print(f"{name:24}{count:8}{rate / 1e9:10.1f}{share:12.0%}{gain:9.2f}x", flush=True)


def _ceiling_rate(threads: int, seconds: float) -> float:
    def step() -> int:
        return ceiling.multiply_adds(ceiling.MOST_ROUNDS, threads)

    fluid.set_num_threads(threads)
    # The best time, since whatever else runs on the machine can only lower a ceiling.
    return 2 * step() / min(_durations(step, seconds))


def _workload_rate(workload: Product | Recurrence, threads: int, seconds: float) -> float:
    fluid.set_num_threads(threads)
    main, startup, scope = fluid.Program(), fluid.Program(), fluid.Scope()
    with fluid.program_guard(main, startup), fluid.unique_name.guard():
        result, feed = workload.build()
    executor = fluid.Executor()
    executor.run(startup, scope=scope)

    def step() -> object:
        return executor.run(main, feed, [result], scope=scope)

    step()  # This one compiles.
    return workload.flops() / statistics.median(_durations(step, seconds))


def _durations(step: Step, seconds: float) -> list[float]:
    durations: list[float] = []
    start = now = perf_counter()
    while len(durations) < 3 or now - start < seconds:
        step()
        before, now = now, perf_counter()
        durations.append(now - before)
    return durations
