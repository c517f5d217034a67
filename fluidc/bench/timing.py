"""Timing workloads on each number of threads, and printing the table."""

import contextlib
import platform
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter

import fluidc as fluid
from fluidc._kernels import backend, bfloat16, ceiling, cores
from fluidc.bench.workloads import Step, Workload
from fluidc.graph_compiler import options


def doubling_up_to(most: int) -> list[int]:
    return sorted({most, *(2**power for power in range(most.bit_length()))})


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.processor() or platform.machine()


def checked_counts(thread_counts: Sequence[int] | None) -> list[int]:
    counts = sorted(set(thread_counts or doubling_up_to(cores.usable_cores())))
    if counts[-1] > (cpus := len(cores.allowed_cpus())):
        raise ValueError(f"cannot time {counts[-1]} threads: this process may use {cpus} CPUs")
    return counts


def print_machine(precision: str | None) -> None:
    precision = precision or options.flagged_precision
    if precision == "bfloat16":
        precision += f" (kernel: {bfloat16.choice.selected()})"
    isa, product = backend.selected()
    print(f"CPU: {cpu_name()}; usable cores: {cores.usable_cores()}")
    print(f"instruction set: {isa}; matrix product: {product}; {precision}\n")


def report(
    workloads: Sequence[Workload], thread_counts: Sequence[int] | None, seconds: float
) -> None:
    """Print a line for each workload and thread count, timing each for about `seconds`."""
    counts = checked_counts(thread_counts)
    print_machine(None)
    print_line("workload", "threads", "ms", "GFLOP/s", "of ceiling", "speed-up")
    try:
        ceilings = {count: _ceiling_rate(count, seconds) for count in counts}
        for count, rate in ceilings.items():
            gain = rate / ceilings[counts[0]]
            print_line("FMA ceiling", count, "-", f"{rate / 1e9:.1f}", "100%", f"{gain:.2f}x")
        gains = {workload: _time_and_print(workload, ceilings, seconds) for workload in workloads}
    finally:
        fluid.set_num_threads(None)
    models = [workload for workload in workloads if workload.is_whole_training]
    if len(models) > 1:
        for count in counts:
            mean = statistics.geometric_mean(gains[model][count] for model in models)
            print_line(f"mean of {len(models)} training models", count, *"---", f"{mean:.2f}x")


def _time_and_print(
    workload: Workload, ceilings: dict[int, float], seconds: float
) -> dict[int, float]:
    """The speed-up for each thread count."""
    label, times, gains = f"{workload.name} {workload.sizes}", {}, {}
    for count, most in ceilings.items():
        times[count] = time = _step_time(workload, count, seconds)
        gains[count] = times[min(times)] / time
        rate = share = "-"
        if workload.flops:
            rate, share = (
                f"{workload.flops / time / 1e9:.1f}",
                f"{workload.flops / time / most:.0%}",
            )
        print_line(label, count, f"{1e3 * time:.3f}", rate, share, f"{gains[count]:.2f}x")
    return gains


def print_line(label: str, *cells: object) -> None:
    print(f"{label:28}" + "".join(f"{cell:>11}" for cell in cells), flush=True)


def _ceiling_rate(threads: int, seconds: float) -> float:
    def step() -> int:
        return ceiling.multiply_adds(ceiling.MOST_ROUNDS, threads)

    fluid.set_num_threads(threads)
    # The best time, since whatever else runs on the machine can only lower a ceiling.
    return 2 * step() / min(durations(step, seconds))


def _step_time(workload: Workload, threads: int, seconds: float) -> float:
    fluid.set_num_threads(threads)
    step = workload.new_step()

    def cycle() -> None:
        for _ in range(workload.cycle):
            step()

    cycle()  # This one compiles.
    return statistics.median(durations(cycle, seconds)) / workload.cycle


def durations(step: Step, seconds: float) -> list[float]:
    found: list[float] = []
    start = now = perf_counter()
    while len(found) < 3 or now - start < seconds:
        step()
        before, now = now, perf_counter()
        found.append(now - before)
    return found
