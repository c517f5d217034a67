"""The two ways to take a step over a sequence: in Python, and as one call of fluidc's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ir.builder import Builder, Built
from fluidc.torch import autocast, bridge, tracing
from fluidc.torch.obstacles import DTYPES
from fluidc.torch.recording import Record


class PythonLoop:
    """Its steps can be taken one by one. `steps` are the inputs, and `states` the first states."""

    def __init__(
        self, steps: list[Tensor], states: list[Tensor], lengths: Tensor | None, reverse: bool
    ) -> None:
        self.steps, self.states, self.lengths, self.reverse = steps, states, lengths, bool(reverse)
        self.count = steps[0].shape[0]
        self._current = states
        self._outputs: list[Any] = []

    def next_arguments(self, unbound: Sequence[Any] = ()) -> tuple[list[Tensor], list[Tensor]]:
        x = [sequence[self._time()] for sequence in unbound or self.steps]
        if self.lengths is not None:
            x = list(map(self._where_running, x, self._stand_ins))
        # A state may also be an output, another state or a weight, and a cell may write to it.
        return x, [state.clone() for state in self._current]

    def accept(self, output: Any, new: list[Tensor]) -> None:
        """The results of the step that got `next_arguments`."""
        if self.lengths is not None:
            output = pytree.tree_map(self._where_running, output)
            new = list(map(self._where_running, new, self._current))
        self._current = new
        self._outputs.append(output)

    def finish(self, step: Callable[..., Any]) -> tuple[Any, list[Tensor]]:
        """Take the remaining steps, and return all outputs and the last states."""
        # The gradient of each single index would be as large as the whole input.
        unbound = [sequence.unbind() for sequence in self.steps]
        while len(self._outputs) < self.count:
            self.accept(*step(*self.next_arguments(unbound)))
        outputs = self._outputs[::-1] if self.reverse else self._outputs
        return pytree.tree_map(lambda *parts: torch.stack(parts), *outputs), self._current

    def _time(self) -> int:
        return self.count - 1 - len(self._outputs) if self.reverse else len(self._outputs)

    @functools.cached_property
    def _stand_ins(self) -> list[Tensor]:
        """Real inputs in place of padding, on which a NaN could arise and reach a gradient."""
        assert self.lengths is not None
        rows = torch.arange(len(self.lengths), device="cpu")
        rows = torch.where(self.lengths > 0, rows, self.lengths.argmax())
        return [sequence[0].detach()[rows].nan_to_num() for sequence in self.steps]

    def _where_running(self, new: Tensor, old: Tensor | None = None) -> Tensor:
        assert self.lengths is not None
        if new.shape[:1] != self.lengths.shape:
            raise ValueError(
                f"with lengths, each output needs {len(self.lengths)} rows, as the inputs have, "
                f"but one is {list(new.shape)}"
            )
        running = self.lengths.to(new.device) > self._time()
        mask = running.reshape(-1, *[1] * (new.dim() - 1))
        return torch.where(mask, new, new.new_zeros(()) if old is None else old)


class _Signature(NamedTuple):
    """All that a compiled loop depends on. Its tensors are inputs, states and fixed ones."""

    record: Record
    # An input's is that of one step.
    shapes: tuple[tuple[int, ...], ...]
    need_gradients: tuple[bool, ...]
    first_state: int
    first_fixed: int
    dtype: torch.dtype
    precision: str
    has_lengths: bool
    reverse: bool

    def parts(self, values: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any], Any]:
        """The inputs, the states, the fixed tensors, and the lengths or None."""
        return (
            list(values[: self.first_state]),
            list(values[self.first_state : self.first_fixed]),
            list(values[self.first_fixed : len(self.shapes)]),
            values[-1] if self.has_lengths else None,
        )

    def outputs_and_states(self, results: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        count = self.first_fixed - self.first_state
        return list(results[:-count]), list(results[-count:])


class CompiledLoop:
    """All of `loop`, with `record` for its step. Raises NoCompiledForm if there is no such loop."""

    def __init__(self, record: Record, loop: PythonLoop, fixed: list[Tensor]) -> None:
        self._loop, self._given = loop, [*loop.steps, *loop.states, *fixed]
        self._tensors = autocast.widened(self._given)
        shapes = [x.shape[1:] for x in loop.steps] + [x.shape for x in (*loop.states, *fixed)]
        has_gradients = torch.is_grad_enabled()
        self.signature = _Signature(
            record,
            tuple(map(tuple, shapes)),
            tuple([has_gradients and tensor.requires_grad for tensor in self._tensors]),
            first_state=len(loop.steps),
            first_fixed=len(loop.steps) + len(loop.states),
            dtype=self._tensors[0].dtype,
            precision=autocast.default_precision(),
            has_lengths=loop.lengths is not None,
            reverse=loop.reverse,
        )
        found = _compiled_or_refusal(self.signature)
        if isinstance(found, str):
            raise NoCompiledForm(found)
        self._native, self._sources = found

    def run(self) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs and the last states."""
        reach = self._reach() if self._native.differentiated else None
        results = bridge.run(self._native, self._tensors, self._loop.lengths, reach)
        if autocast.is_on():
            # By then, each state's dtype has reached all the others.
            steps = min(self._loop.count, len(self._loop.states) + 2)
            dtypes = _autocast_dtypes(self.signature, tuple(x.dtype for x in self._given), steps)
            results = tuple(y.to(dtype) for y, dtype in zip(results, dtypes, strict=True))
        return self.signature.outputs_and_states(results)

    def _reach(self) -> bridge.Reach:
        """Where a Python loop would leave a gradient of None, an optimizer skips the weight."""
        signature = self.signature
        states = slice(signature.first_state, signature.first_fixed)
        given = [{p} if needs else set() for p, needs in enumerate(signature.need_gradients)]
        outputs: list[set[int]] = [set() for _ in signature.outputs_and_states(self._sources)[0]]
        for _ in range(self._loop.count):
            results = [set().union(*(given[p] for p in sources)) for sources in self._sources]
            step_outputs, new = signature.outputs_and_states(results)
            outputs = list(map(set.union, outputs, step_outputs))
            if signature.has_lengths:
                new = list(map(set.union, new, given[states]))
            if new == given[states]:
                break
            given[states] = new
        return [*outputs, *given[states]]


@functools.lru_cache(maxsize=256)
def _compiled_or_refusal(signature: _Signature) -> tuple[bridge.Native, list[frozenset[int]]] | str:
    """The loop, and the `gradient_sources` of its step."""
    try:
        return _compiled(signature)
    except NoCompiledForm as reason:
        return str(reason)


@functools.lru_cache(maxsize=256)
def _autocast_dtypes(
    signature: _Signature, given: tuple[torch.dtype, ...], steps: int
) -> list[torch.dtype]:
    """Those of the results, from a short Python loop over zeros."""
    tensors = []
    for position, (shape, dtype) in enumerate(zip(signature.shapes, given, strict=True)):
        whole = (steps, *shape) if position < signature.first_state else shape
        tensors.append(torch.zeros(whole, dtype=dtype, device="cpu"))
    if signature.has_lengths:
        tensors.append(torch.full(signature.shapes[0][:1], steps, device="cpu"))
    return [result.dtype for result in _on_pytorch(signature, *tensors)]


def _step(signature: _Signature, *tensors: Tensor) -> list[Tensor]:
    varying, fixed = tensors[: signature.first_fixed], tensors[signature.first_fixed :]
    return signature.record.replay(varying, fixed)


def _on_pytorch(signature: _Signature, *tensors: Tensor) -> list[Tensor]:
    steps, states, fixed, lengths = signature.parts(tensors)
    loop = PythonLoop(steps, states, lengths, signature.reverse)
    outputs, finals = loop.finish(
        lambda x, old: signature.outputs_and_states(_step(signature, *x, *old, *fixed))
    )
    return [*outputs, *finals]


def _compiled(signature: _Signature) -> tuple[bridge.Native, list[frozenset[int]]]:
    graph = tracing.traced(functools.partial(_step, signature), signature.shapes, signature.dtype)
    batch = signature.shapes[0][0]
    for result in list(graph.nodes)[-1].args[0]:
        if result.meta["val"].shape[:1] != (batch,):
            raise NoCompiledForm("one of its outputs has no batch axis")

    def outputs_of(build: Builder, given: list[Built]) -> list[Built]:
        steps, states, fixed, lengths = signature.parts(given)

        def call(x: list[Built], old: list[Built]) -> Any:
            return signature.outputs_and_states(tracing.replay(graph, [*x, *old, *fixed]))

        outputs, finals = bridge.native_scan(
            build, call, steps, states, lengths, "time_major", signature.reverse
        )
        return [*outputs, *finals]

    inputs = []
    for position, shape in enumerate(signature.shapes):
        whole = (-1, *shape) if position < signature.first_state else shape
        needs_gradient = signature.need_gradients[position]
        inputs.append(bridge.Input(whole, DTYPES[signature.dtype], needs_gradient))
    if signature.has_lengths:
        inputs.append(bridge.Input((batch,), "int64", False))
    plain = functools.partial(_on_pytorch, signature)
    return bridge.compiled(
        inputs, outputs_of, plain, signature.precision
    ), tracing.gradient_sources(graph)
