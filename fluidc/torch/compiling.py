"""The recorded step of a user's cell, as a compiled loop."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fluidc.errors import NoCompiledForm
from fluidc.torch import autocast
from fluidc.torch.graphs.building import Graph
from fluidc.torch.graphs.memory import Memory
from fluidc.torch.graphs.moves import Draw
from fluidc.torch.graphs.nodes import Shape, ordered
from fluidc.torch.graphs.programs import Program
from fluidc.torch.graphs.recurrence import Step
from fluidc.torch.graphs.stepping import Plan
from fluidc.torch.graphs.tracing import Layout, traced
from fluidc.torch.loops import PythonLoop
from fluidc.torch.recording import Record


class Signature(NamedTuple):
    """All that a compiled loop depends on. Its tensors are inputs, states and fixed ones."""

    record: Record
    # An input's is that of one step.
    shapes: tuple[Shape, ...]
    dtypes: tuple[torch.dtype, ...]
    first_state: int
    first_fixed: int
    has_lengths: bool
    reverse: bool
    # It decides how heads are divided.
    threads: int


class CompiledLoop:
    """All of `loop`, with `record` for its step. Raises NoCompiledForm if there is no such loop."""

    def __init__(self, record: Record, loop: PythonLoop, fixed: list[Tensor]) -> None:
        self._loop, self._given = loop, [*loop.steps, *loop.states, *fixed]
        self._tensors = autocast.widened(self._given)
        shapes = [x.shape[1:] for x in loop.steps] + [x.shape for x in (*loop.states, *fixed)]
        self.signature = Signature(
            record,
            tuple(map(tuple, shapes)),
            tuple([tensor.dtype for tensor in self._tensors]),
            first_state=len(loop.steps),
            first_fixed=len(loop.steps) + len(loop.states),
            has_lengths=loop.lengths is not None,
            reverse=loop.reverse,
            threads=torch.get_num_threads(),
        )
        found = _compiled_or_refusal(self.signature)
        if isinstance(found, str):
            raise NoCompiledForm(found)
        self._compiled = found
        self.draws = found.draws

    @property
    def refusal(self) -> str | None:
        """Why a run has found that it must take its steps in Python, if one has."""
        loop = self._compiled.plan.loop
        return None if loop is None else loop.function.refusal

    def run(self) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs and the last states."""
        loop = self._loop
        lengths = [] if loop.lengths is None else [loop.lengths]
        program, tensors = self._compiled.program(loop.count), [*self._tensors, *lengths]
        if autocast.is_on():
            # By then, each state's dtype has reached all the others.
            steps = min(loop.count, len(loop.states) + 2)
            dtypes = _autocast_dtypes(self.signature, tuple(x.dtype for x in self._given), steps)
            with autocast.set_aside():
                results = list(map(Tensor.to, program(tensors), dtypes))
        else:
            results = program(tensors)
        return results[: -len(loop.states)], results[-len(loop.states) :]


class _Compiled:
    """The loop suits any number of steps. What PyTorch does before it is listed for each."""

    def __init__(self, signature: Signature) -> None:
        self._step = step = _step_of(signature)
        self._has_lengths = signature.has_lengths
        self.draws = any(node.is_a(Draw) for node in ordered(step.results))
        self.plan = Plan(step, False, signature.has_lengths, signature.reverse)
        self.program = functools.lru_cache(maxsize=256)(self._program)

    def _program(self, count: int) -> Program:
        graph, step = Graph(), self._step
        inputs = [graph.input((count, *x.shape), x.dtype) for x in step.inputs]
        states, fixed = ([graph.input(x.shape, x.dtype) for x in group] for group in step[1:3])
        lengths = [graph.input(states[0].shape[:1], torch.int64)] if self._has_lengths else []
        outputs, lasts = self.plan.build(graph, count, inputs, states, fixed, *lengths)
        return Program([*inputs, *states, *fixed, *lengths], [*outputs, *lasts], is_in_parts=False)


@functools.lru_cache(maxsize=256)
def _compiled_or_refusal(signature: Signature) -> _Compiled | str:
    try:
        return _Compiled(signature)
    except NoCompiledForm as reason:
        return str(reason)


@functools.lru_cache(maxsize=256)
def _autocast_dtypes(
    signature: Signature, given: tuple[torch.dtype, ...], steps: int
) -> list[torch.dtype]:
    """Those of the results, from a short Python loop over zeros."""
    pairs = zip(signature.shapes, given, strict=True)
    tensors = [torch.zeros(shape, dtype=dtype, device="cpu") for shape, dtype in pairs]
    inputs = [x.expand(steps, *x.shape) for x in tensors[: signature.first_state]]
    states = tensors[signature.first_state : signature.first_fixed]
    lengths = (
        torch.full(states[0].shape[:1], steps, device="cpu") if signature.has_lengths else None
    )

    def step(x: list[Tensor], old: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = signature.record.replay([*x, *old], tensors[signature.first_fixed :])
        return results[: -len(old)], results[-len(old) :]

    with torch.random.fork_rng(devices=[]):
        outputs, finals = PythonLoop(inputs, states, lengths, signature.reverse).finish(step)
    return [result.dtype for result in (*outputs, *finals)]


def _step_of(signature: Signature) -> Step:
    first_state, first_fixed = signature.first_state, signature.first_fixed

    def replay(*tensors: Tensor) -> Sequence[Tensor]:
        return signature.record.replay(tensors[:first_fixed], tensors[first_fixed:])

    layouts = list(map(Layout.dense, signature.shapes, signature.dtypes))
    with torch.inference_mode():
        trace = traced(replay, [layout.zeros() for layout in layouts])
    memory = Memory(Graph())
    given = [memory.graph.input(layout.shape, layout.dtype) for layout in layouts]
    tensors = [
        memory.new(node, layout, "on an input or a weight")
        for node, layout in zip(given, layouts, strict=True)
    ]
    results = list(map(memory.read, memory.replay(trace, tensors)))
    count = first_fixed - first_state
    states, new_states = given[first_state:first_fixed], results[-count:]
    if [x.dtype for x in states] != [x.dtype for x in new_states]:
        raise NoCompiledForm("a state changes its dtype")
    if any(x.shape[:1] != states[0].shape[:1] for x in results):
        raise NoCompiledForm("one of its outputs has no batch axis")
    return Step(given[:first_state], states, given[first_fixed:], results[:-count], new_states)
