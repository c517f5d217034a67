"""The model that the service tests run, and fresh interpreters to run it in."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import fluidc as fluid
from fluidc import layers

VOCABULARY = 40
IS_SOAK = bool(os.environ.get("FLUIDC_SOAK"))
# Only a hang takes this many seconds.
PATIENCE = 3600 if IS_SOAK else 150

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
each_product = pytest.mark.parametrize("product", ["packed", "blas"])


class Model:
    """Embedding, GRU and softmax, with programs and a scope of its own."""

    def __init__(self, width=32):
        self.training, startup, self.scope = fluid.Program(), fluid.Program(), fluid.Scope()
        startup.random_seed = 1
        with fluid.program_guard(self.training, startup), fluid.unique_name.guard():
            ids = fluid.data("ids", [-1, -1], "int64")
            states, _ = layers.rnn(layers.GRUCell(width), fluid.embedding(ids, [VOCABULARY, width]))
            logits = layers.fc(states, VOCABULARY, num_flatten_dims=2)
            self.output = layers.softmax(logits)
            labels = layers.unsqueeze(ids, [2])
            self.loss = layers.mean(layers.softmax_with_cross_entropy(logits, labels))
            self.inference = self.training.clone(for_test=True)
            fluid.optimizer.Adam(0.01).minimize(self.loss)
        self.executor = fluid.Executor(fluid.CPUPlace())
        self.executor.run(startup, scope=self.scope)

    def infer(self, ids):
        return self.executor.run(self.inference, {"ids": ids}, [self.output], scope=self.scope)[0]

    def train(self, ids):
        return self.executor.run(self.training, {"ids": ids}, [self.loss], scope=self.scope)[0]

    def save(self, folder):
        with fluid.scope_guard(self.scope):
            fluid.io.save_inference_model(
                str(folder), ["ids"], [self.output], self.executor, self.inference
            )
        return str(folder)


def batch(size=8, steps=12, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, (size, steps))


def load_predictor(folder):
    return fluid.core.create_paddle_predictor(fluid.core.AnalysisConfig(folder))


def predict(predictor, ids):
    return predictor.run([fluid.core.PaddleTensor(ids)])[0].as_ndarray()


def status(field):
    """A number from /proc/self/status; sizes are in kB."""
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[field].split()[0])


def run_python(source, **variables):
    """What `source` prints in a new interpreter, which must succeed. An empty variable is unset."""
    here = Path(__file__).parent
    folders = [Path(fluid.__file__).parents[1], here.parent]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders)), **variables}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env={name: value for name, value in variables.items() if value},
        cwd=here,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_alone(function, *arguments, **variables):
    """Call a module's function in a new interpreter, where it cannot harm or feel other tests."""
    call = f"{function.__module__}.{function.__name__}(*{arguments!r})"
    return run_python(f"import {function.__module__}; {call}", **variables)
