"""The checks of a service that depend on time. Each prints its figures, and a miss fails the run.

Run it on an otherwise idle machine. `neighbours` needs torch and scikit-learn.
"""

import argparse
import importlib
import multiprocessing
import os
import subprocess
import sys
import time
import timeit
from concurrent.futures import ProcessPoolExecutor

import numpy as np

VOCABULARY = 100


class Model:
    """A GRU language model, and one batch for it."""

    def __init__(self, width=256, batch=32, steps=50):
        # Imported late, since the checks choose the cores and the order of imports first.
        import fluidc as fluid
        from fluidc import layers

        self.training, startup, self.scope = fluid.Program(), fluid.Program(), fluid.Scope()
        startup.random_seed = 1
        with fluid.program_guard(self.training, startup), fluid.unique_name.guard():
            inputs = fluid.data("inputs", [-1, -1, width])
            states, _ = layers.rnn(layers.GRUCell(width), inputs)
            logits = layers.fc(states, VOCABULARY, num_flatten_dims=2)
            labels = fluid.data("labels", [-1, -1, 1], "int64")
            self.loss = layers.mean(layers.softmax_with_cross_entropy(logits, labels))
            self.inference = self.training.clone(for_test=True)
            fluid.optimizer.Adam(1e-3).minimize(self.loss)
        self.executor, rng = fluid.Executor(), np.random.default_rng(0)
        self.executor.run(startup, scope=self.scope)
        self.feed = {
            "inputs": rng.standard_normal((batch, steps, width), np.float32),
            "labels": rng.integers(0, VOCABULARY, (batch, steps, 1)),
        }

    def train(self):
        return self.executor.run(self.training, self.feed, [self.loss], scope=self.scope)[0].item()

    def infer(self):
        return self.executor.run(self.inference, self.feed, [self.loss], scope=self.scope)[0].item()

    def fill(self, what, value):
        """Give this value to all of the `inputs`, the `weights` or the `moments`."""
        names = {
            "inputs": [],
            "weights": [parameter.name for parameter in self.training.all_parameters()],
            "moments": [name for name in self.scope.local_var_names() if "moment" in name],
        }[what]
        for tensor in (self.scope.find_var(name).get_tensor() for name in names):
            tensor.set(np.full(tensor.shape(), value, "float32"))
        if what == "inputs":
            self.feed["inputs"].fill(value)


def mean_seconds(function, duration=0.5):
    """The mean, not the best: a stall now and then is what these checks look for."""
    function()
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < duration:
        function()
        calls += 1
    return elapsed / calls


def in_new_processes(count, function, *arguments):
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        return [job.result() for job in [pool.submit(function, *arguments) for _ in range(count)]]


def step_on_two_cores(barrier, sizes):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    model = Model(*sizes)
    barrier.wait()
    return mean_seconds(model.train, 4)


def contention():
    """Two training processes on the same two cores, against one alone."""
    with multiprocessing.Manager() as manager:
        for sizes in ((256, 32, 50), (64, 8, 20), (512, 1, 50)):
            alone, together = (
                max(in_new_processes(count, step_on_two_cores, manager.Barrier(count), sizes))
                for count in (1, 2)
            )
            yield f"two processes / one, (width, batch, steps) = {sizes}", together / alone, 2.5


def threads():
    """Every core, and more threads than cores, against one thread."""
    import fluidc as fluid

    cores = fluid.get_num_threads()
    for sizes in ((8, 1, 5), (32, 4, 10), (64, 8, 20), (128, 1, 30), (256, 1, 30)):
        model = Model(*sizes)
        for run in (model.infer, model.train):
            seconds = {count: [] for count in (1, cores, 4 * cores)}
            for count in [*seconds] * 3:
                fluid.set_num_threads(count)
                seconds[count].append(mean_seconds(run, 0.15))
            for count in (cores, 4 * cores):
                ratio = np.median(seconds[count]) / np.median(seconds[1])
                yield f"{count} threads / one, {run.__name__} {sizes}", ratio, 1.25
    fluid.set_num_threads(None)


def denormals():
    """A training step on denormal numbers, against one on ordinary numbers."""

    def step_seconds(what, value):
        model = Model()
        return min(timeit.repeat(model.train, lambda: model.fill(what, value), repeat=30, number=1))

    for what in ("inputs", "weights", "moments"):
        ratio = step_seconds(what, 1e-40) / step_seconds(what, 1e-3)
        yield f"denormal / ordinary {what}", ratio, 1.15


def importing():
    """`import fluidc` in a new interpreter, NumPy included."""
    source = "from time import perf_counter as now; t = now(); import fluidc; print(now() - t)"
    seconds = [float(subprocess.check_output([sys.executable, "-c", source])) for _ in range(7)]
    yield "seconds to import", np.median(seconds), 0.5


def take_turns(order, count):
    """The first losses, and the time of a step of each library in turn over that of each alone."""
    for name in order:
        importlib.import_module(name)
    import torch
    from sklearn.cluster import KMeans

    model, gru = Model(), torch.nn.GRU(256, 256)
    inputs = model.feed["inputs"]
    steps = [
        model.train,
        lambda: gru(torch.from_numpy(inputs))[0].sum().backward(),
        lambda: KMeans(8, n_init=1, max_iter=5, random_state=0).fit(inputs.reshape(-1, 256)),
    ][:count]

    def each_in_turn():
        return [step() for step in steps]

    losses = [each_in_turn()[0] for _ in range(3)]
    apart = sum(mean_seconds(step, 1) for step in steps)
    return losses, mean_seconds(each_in_turn, 3) / apart


def neighbours():
    """PyTorch and scikit-learn in the same process, imported before fluidc and after it."""
    model = Model()
    expected = [model.train() for _ in range(3)]
    for order in (("fluidc", "torch", "sklearn"), ("torch", "sklearn", "fluidc")):
        ((_, ratio),) = in_new_processes(1, take_turns, order, 2)
        yield f"in turn / apart, PyTorch alone, {order}", ratio, 1.2
        ((losses, ratio),) = in_new_processes(1, take_turns, order, 3)
        yield f"change in the loss, {order}", np.abs(np.subtract(losses, expected)).max(), 0
        yield f"in turn / apart, {order}", ratio, 2.5


CHECKS = {f.__name__: f for f in (contention, threads, denormals, importing, neighbours)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="check", title="checks (default: all)")
    for name, check in CHECKS.items():
        commands.add_parser(name, help=check.__doc__)
    chosen, misses = parser.parse_args().check, 0
    for name in [chosen] if chosen else CHECKS:
        for label, figure, most in CHECKS[name]():
            verdict = "ok" if figure <= most else "MISS"
            print(f"{label:<66}{figure:6.2f}  at most {most:<5}{verdict}", flush=True)
            misses += verdict != "ok"
    sys.exit(f"{misses} missed" if misses else 0)


if __name__ == "__main__":
    main()
