"""What many tests build their programs with."""

import contextlib
from unittest import mock

import numpy as np

import fluidc as fluid
from fluidc._kernels import backend
from fluidc.graph_compiler.interpreter.invocations import Invocation
from fluidc.runtime.tracing import current


@contextlib.contextmanager
def fresh_state():
    """New default programs, names and scope."""
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    with programs, fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
        yield


@contextlib.contextmanager
def flags(**values):
    named = {f"FLAGS_{name}": value for name, value in values.items()}
    previous = fluid.get_flags(list(named))
    fluid.set_flags(named)
    try:
        yield
    finally:
        fluid.set_flags(previous)


@contextlib.contextmanager
def python_nodes():
    """A list of the nodes that Python runs in the block, other than to make constants."""
    nodes, run = [], Invocation.run

    def recorded(invocation, frame, is_watched=True):
        if is_watched and current.trace is None:
            nodes.append(invocation.node)
        run(invocation, frame, is_watched)

    with mock.patch.object(Invocation, "run", recorded):
        yield nodes


@contextlib.contextmanager
def bfloat16_kernel(name="portable"):
    backend.select_bfloat16(name)
    try:
        yield
    finally:
        backend.select_bfloat16(None)


def tensor_named(name):
    return fluid.global_scope().find_var(name).get_tensor()


class Given:
    """Declares the default program's inputs together with their values, and runs it."""

    def __init__(self, dtype="float64", seed=0):
        self.dtype, self.rng = dtype, np.random.default_rng(seed)
        self.feed, self.differentiable, self.started = {}, [], False

    def values(self, values, dtype="int64", lod=()):
        """An input without a gradient. `lod` has one list of lengths per level."""
        name, array = f"input{len(self.feed)}", np.array(values, dtype)
        self.feed[name] = fluid.create_lod_tensor(array, list(lod), fluid.CPUPlace())
        return fluid.data(name, [-1, *array.shape[1:]], dtype, len(lod))

    def floats(self, *shape, low=-1.0, high=1.0, lod=()):
        """A random input that takes a gradient."""
        variable = self.values(self.rng.uniform(low, high, shape), self.dtype, lod)
        variable.stop_gradient = False
        self.differentiable.append(variable)
        return variable

    def ints(self, *shape, high, lod=()):
        return self.values(self.rng.integers(0, high, shape), lod=lod)

    def start(self):
        """Run the startup program, and give every trainable parameter random values."""
        fluid.Executor().run(fluid.default_startup_program())
        for parameter in fluid.default_main_program().all_parameters():
            if parameter.trainable:
                tensor = tensor_named(parameter.name)
                tensor.set(
                    self.rng.uniform(-0.5, 0.5, parameter.shape).astype(np.array(tensor).dtype)
                )
        self.started = True

    def tensors(self, *fetches):
        if not self.started:
            self.start()
        return fluid.Executor().run(None, self.feed, list(fetches), return_numpy=False)

    def run(self, *fetches):
        """The fetches as arrays, without their LoD."""
        return [np.array(tensor) for tensor in self.tensors(*fetches)]


def check_gradients(given, outputs, rtol=1e-5):
    """Compare each input's and parameter's gradient with a central difference along one line."""
    outputs = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    weights = [given.rng.uniform(-1, 1, value.shape) for value in given.run(*outputs)]
    seeds = [given.values(w, given.dtype) for w in weights]
    trained = [p for p in fluid.default_main_program().all_parameters() if p.trainable]
    sources = given.differentiable + trained
    gradients = fluid.gradients(outputs, sources, seeds)
    assert any(gradient is not None for gradient in gradients)
    for source, gradient in zip(sources, gradients, strict=True):
        tensor = given.feed.get(source.name) or tensor_named(source.name)
        centre = np.array(tensor)
        direction, step = given.rng.uniform(-1, 1, centre.shape), 1e-6
        exact = 0 if gradient is None else np.sum(given.run(gradient)[0] * direction)
        sides = []
        for sign in (1, -1):
            tensor.set(centre + sign * step * direction)
            sides.append(
                sum(np.sum(o * w) for o, w in zip(given.run(*outputs), weights, strict=True))
            )
        tensor.set(centre)
        estimate = (sides[0] - sides[1]) / (2 * step)
        np.testing.assert_allclose(exact, estimate, rtol=rtol, atol=1e-7, err_msg=source.name)


def in_bfloat16(x):
    """The nearest numbers of 8 significant bits."""
    fraction, exponent = np.frexp(np.asarray(x, np.float32))
    return np.ldexp(np.rint(fraction * 256), exponent - 8)
