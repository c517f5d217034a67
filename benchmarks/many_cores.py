"""Estimate the training steps of the whole models on more cores than this machine has.

    python benchmarks/many_cores.py [MODEL ...] [--threads 8 32 64] [--batches 8] [--timeline]

A step is divided as it would be for that many threads, and each part of each task is timed on one
core. `schedule_model.py` then plays the tasks by their dependencies, at a cost for each handover
that is measured on two cores first. Time outside the tasks counts in full. Shared memory bandwidth,
and data that moves between cores, are left out, so a real server will gain less.
"""

import argparse
import statistics
import timeit
from time import perf_counter_ns

import numpy as np
from schedule_model import Part, Schedule, Task
from whole_fluid import fluidc_step
from whole_sizes import CYCLE, WHOLE_MODELS

import fluidc
from fluidc._kernels import threads, variants
from fluidc.runtime.traced import Input, TracedFunction

ROUNDS = 5


def measured_handover():
    """Nanoseconds that a task on two threads takes beyond the time of one of its parts."""
    links, values = 500, [np.ones(4096, "float32")]

    def chain(values, lods):
        total = values[0]
        for _ in range(links):
            total = total + total
        return total

    def nanoseconds(count, values):
        fluidc.set_num_threads(count)
        function = TracedFunction(chain, [Input("x", values[0].shape)])
        times = timeit.repeat(lambda: function.call(values, [()]), number=1, repeat=500)
        return 1e9 * statistics.median(times) / links

    usual = threads.set_smallest_part(1)
    try:
        return nanoseconds(2, values) - nanoseconds(1, [values[0][:2048]])
    finally:
        threads.set_smallest_part(usual)


class Recorder:
    """Keeps what each native run reports. It has them run on one core."""

    in_order, times_each_part = False, True

    def __init__(self):
        self.runs = []

    def of(self, variant):
        self.variant = variant
        return self

    def record(self, reports):
        self.runs.append((self.variant.tasks, reports))


def recorded_cycle(step):
    """The runs of a cycle of steps, and the nanoseconds outside their tasks."""
    recorder = Recorder()
    variants.observe(recorder)
    try:
        start = perf_counter_ns()
        for _ in range(CYCLE):
            step()
        outside = perf_counter_ns() - start
    finally:
        variants.observe(None)
    outside -= sum(reports[-1][1] - reports[0][0] for _, reports in recorder.runs if reports)
    return recorder.runs, outside


def tasks_of(repeats):
    """From several recordings of one run, with the least time that each part took."""
    tasks = []
    listed_tasks = repeats[0][0]
    for listed, *reports in zip(listed_tasks, *(reports for _, reports in repeats), strict=True):
        times = np.min([part_times for *_, part_times in reports], axis=0)
        name = f"{listed.kernel} of {listed.owner.type}" if listed.owner else listed.kernel
        parts, gate = [Part(*row) for row in times.tolist()], reports[0][2]
        tasks.append(Task(name, parts, listed.successors, listed.followers, gate, listed.is_urgent))
    return tasks


def estimate(step, count, handover, prints_timeline=False):
    """Nanoseconds a step."""
    fluidc.set_num_threads(count)
    recorded_cycle(step)
    cycles, outside = zip(*(recorded_cycle(step) for _ in range(ROUNDS)), strict=True)
    total = min(outside)
    for repeats in zip(*cycles, strict=True):
        tasks = tasks_of(repeats)
        total += Schedule(tasks, count, handover if count > 1 else 0).length()
    if prints_timeline:
        print(f"{count} threads: {min(outside) / CYCLE / 1e3:.0f} µs outside the tasks")
        for number, task in enumerate(tasks):
            work = sum(part.nanoseconds for part in task.parts)
            span = f"{task.began / 1e3:8.1f} to {task.ended / 1e3:8.1f} µs"
            shape = f"{len(task.parts)} x {max(part.threads for part in task.parts)}"
            print(f"{number:4} {task.name:44}{span}{work / 1e3:10.1f} µs of work, {shape}")
    return total / CYCLE


def main():
    trained = [name for name in WHOLE_MODELS if name.endswith("_train")]
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("models", nargs="*", default=trained)
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 8, 32, 64])
    parser.add_argument("--batches", type=int, default=1, help="multiply each batch by this")
    parser.add_argument("--timeline", action="store_true", help="print the last step's tasks")
    options = parser.parse_args()
    handover = measured_handover()
    print(f"A handover takes {handover:.0f} ns.\n")
    print("| Model | 1 thread, ms | " + " | ".join(map(str, options.threads)) + " |")
    print("|---|" + "---:|" * (1 + len(options.threads)))
    rows = []
    for name in options.models:
        sizes = WHOLE_MODELS[name]
        step = fluidc_step(sizes._replace(batch=sizes.batch * options.batches), 1)
        alone = estimate(step, 1, handover)
        gains = [alone / estimate(step, n, handover, options.timeline) for n in options.threads]
        cells = " | ".join(f"{gain:.1f}x" for gain in gains)
        print(f"| `{name}` | {alone / 1e6:.1f} | {cells} |", flush=True)
        rows.append(gains)
    means = " | ".join(
        f"{statistics.geometric_mean(gains):.1f}x" for gains in zip(*rows, strict=True)
    )
    print(f"| Geometric mean | | {means} |")


if __name__ == "__main__":
    main()
