"""Deciding, for each run of a `scan`, whether native code can do it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fluidc.loops.lowering import BATCH, Lowering, obstacle
from fluidc.loops.program import CompiledStep, Signature
from fluidc.loops.rows import Unsupported
from fluidc.loops.runner import Batch, Costs, Run, costs_of
from fluidc.ops.stepping import (
    Operands,
    Results,
    Settings,
    checked_lengths,
    stepped_level,
)
from fluidc.passes.dead_code import drop_dead_code
from fluidc.passes.ir import Graph, Node

# Batch size and length never cause a compilation, but the sizes within a row do.
_MOST_SIGNATURES = 128


class _Entry(NamedTuple):
    step: CompiledStep | None
    costs: Costs | None
    reason: str
    # Not None if it holds for this batch size alone.
    batch: int | None


class LoopCompiler:
    """Compiles one `scan` node's body the first time that it meets a set of shapes."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._body: Graph | None = None
        self._entries: dict[object, _Entry] = {}

    @property
    def body(self) -> Graph:
        """The body without what it returns for the general path's gradient."""
        if self._body is None:
            full, recording = self._node.attrs["body"], self._node.attrs["recording"]
            body = Graph(full.params, full.nodes, full.results[: recording and recording.results])
            if not any(node.bodies for node in body.nodes):
                drop_dead_code(body)
            self._body = body
        return self._body

    def run(self, operands: Operands, settings: Settings, entropy: int) -> Results | None:
        try:
            batch, step, costs = self.prepare(operands, settings)
        except Unsupported:
            return None
        run = Run(step, costs, batch, operands, settings.reverse)
        return run.forward(settings.presorted, entropy)

    def prepare(self, operands: Operands, settings: Settings) -> tuple[Batch, CompiledStep, Costs]:
        """Raises Unsupported, with the reason, if this run must take the general path."""
        batch = _batch_of(operands, settings)
        signature = _signature_of(operands, settings, batch)
        entry = self._entries.get(signature)
        if entry is not None and entry.batch not in (None, batch.size):
            key: object = signature, batch.size
            entry = self._entries.get(key)
        else:
            key = signature
        if entry is None:
            if len(self._entries) >= _MOST_SIGNATURES:
                self._entries.pop(list(self._entries)[0], None)
            entry = self._entries[key] = self._compile(signature, batch, settings)
        if entry.step is None or entry.costs is None:
            raise Unsupported(entry.reason)
        return batch, entry.step, entry.costs

    def _compile(self, signature: Signature, batch: Batch, settings: Settings) -> _Entry:
        lowering = Lowering(signature.dtype, None if batch.lod else batch.size)
        step, reason = None, next(filter(None, map(obstacle, self.body.nodes)), "")
        if not reason:
            try:
                captured = self._node.inputs["Captured"]
                step = CompiledStep(self.body, captured, signature, settings.recording, lowering)
            except Unsupported as error:
                reason = str(error)
        costs = costs_of(step.forward) if step else None
        return _Entry(step, costs, reason, batch.size if lowering.depends_on_batch else None)


def _batch_of(operands: Operands, settings: Settings) -> Batch:
    first = operands.inputs[0]
    if settings.layout == "sequences":
        level, lod = stepped_level(operands, settings.level), operands.input_lods[0]
        nested = any(len(own) > level + 1 for own in operands.input_lods)
        if nested or (level == settings.level and any(operands.state_lods + operands.static_lods)):
            raise Unsupported("its steps, states or static inputs are sequences themselves")
        offsets = lod[level]
        return Batch(len(offsets) - 1, first.shape[:1], 0, offsets[1:] - offsets[:-1], lod)
    if first.ndim < 2:
        raise Unsupported("an input has no batch axis")
    axis = int(settings.layout == "time_major")
    if operands.lengths is None:
        return Batch(first.shape[axis], first.shape[:2], axis)
    lengths = checked_lengths(operands.lengths, first.shape[axis], first.shape[1 - axis])
    if settings.skip_padding:
        return Batch(len(lengths), first.shape[:2], axis, lengths)
    return Batch(len(lengths), first.shape[:2], axis, valid=lengths)


def _signature_of(operands: Operands, settings: Settings, batch: Batch) -> Signature:
    if operands.carried:
        raise Unsupported("it overwrites a variable from outside the loop")
    if not batch.size or not batch.steps:
        raise Unsupported("the batch is empty")
    per_sequence: Sequence[np.ndarray] = operands.states + operands.statics
    dtype, size, axes = (per_sequence or operands.inputs)[0].dtype, batch.size, len(batch.leading)
    if dtype.char not in "fd":
        raise Unsupported(f"it computes in {dtype}")
    for array in per_sequence:
        if array.dtype != dtype or len(array) != size:
            raise Unsupported("its states differ in dtype or in batch size")
    for array in operands.inputs:
        if array.shape[:axes] != batch.leading:
            raise Unsupported("its inputs differ in batch size or in length")
    captured = []
    for array in operands.captured:
        if type(array) is not np.ndarray:
            raise Unsupported("it reads something other than a tensor")
        # With one sequence, a row of its own and a shared row are the same thing.
        has_rows = size > 1 and len(array) == size and not batch.lod
        captured.append(((BATCH, *array.shape[1:]) if has_rows else array.shape, array.dtype))
    return Signature(
        dtype,
        tuple([x.shape[axes:] if x.dtype == dtype else None for x in operands.inputs]),
        tuple([x.shape[1:] for x in operands.states]),
        tuple([x.shape[1:] for x in operands.statics]),
        tuple(captured),
        batch.valid is not None,
        settings.hold_outputs,
    )
