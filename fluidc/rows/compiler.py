"""Deciding, for each run of a `scan`, whether native code can do it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fluidc._kernels.launch import fingerprint
from fluidc.ir.dead_code import drop_dead_code
from fluidc.ir.graph import Graph, Node
from fluidc.ops.control.stepping import (
    Operands,
    Results,
    Settings,
    checked_lengths,
    stepped_level,
)
from fluidc.rows.lowering import BATCH, Lowering, obstacle
from fluidc.rows.program import CompiledStep, Signature
from fluidc.rows.rows import Unsupported
from fluidc.rows.runner import Batch, Run, Runner

# Batch size and length never cause a compilation, but the sizes within a row do.
_MOST_SIGNATURES = 128


class _Entry(NamedTuple):
    runner: Runner | None
    reason: str
    # Not None if it holds for this batch size alone.
    batch: int | None


class LoopCompiler:
    """Compiles one `scan` node's body the first time that it meets a set of shapes."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._body: Graph | None = None
        self._entries: dict[object, _Entry] = {}
        # The same entries by exact shapes, which are quicker to look up than a signature.
        self._recent: dict[object, _Entry] = {}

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
            batch, runner = self.prepare(operands, settings)
        except Unsupported:
            return None
        run = Run(runner, batch, operands, settings)
        return run.forward(operands.inputs, operands.states, entropy)

    def prepare(self, operands: Operands, settings: Settings) -> tuple[Batch, Runner]:
        """Raises Unsupported, with the reason, if this run must take the general path."""
        batch = _batch_of(operands, settings)
        arrays = [*operands.inputs, *operands.states, *operands.statics, *operands.captured]
        shapes = fingerprint(arrays, len(operands.inputs) if batch.lod else 0), batch.size
        entry = self._recent.get(shapes)
        if entry is None:
            entry = self._entry_for(_signature_of(operands, settings, batch), batch, settings)
            if shapes[0] is not None:
                _remember(self._recent, shapes, entry)
        if entry.runner is None:
            raise Unsupported(entry.reason)
        return batch, entry.runner

    def _entry_for(self, signature: Signature, batch: Batch, settings: Settings) -> _Entry:
        entry, key = self._entries.get((signature, None)), (signature, None)
        if entry is not None and entry.batch not in (None, batch.size):
            entry = self._entries.get(key := (signature, batch.size))  # type: ignore[assignment]
        if entry is None:
            _remember(self._entries, key, entry := self._compile(signature, batch, settings))
        return entry

    def _compile(self, signature: Signature, batch: Batch, settings: Settings) -> _Entry:
        lowering = Lowering(signature.dtype, None if batch.lod else batch.size)
        runner, reason = None, next(filter(None, map(obstacle, self.body.nodes)), "")
        if not reason:
            try:
                captured = self._node.inputs["Captured"]
                step = CompiledStep(self.body, captured, signature, settings.recording, lowering)
                runner = Runner(step)
            except Unsupported as error:
                reason = str(error)
        return _Entry(runner, reason, batch.size if lowering.depends_on_batch else None)


def _remember(cache: dict[object, _Entry], key: object, entry: _Entry) -> None:
    if len(cache) >= _MOST_SIGNATURES:
        cache.clear()
    cache[key] = entry


def _batch_of(operands: Operands, settings: Settings) -> Batch:
    first, lengths = operands.inputs[0], operands.lengths
    if not first.size:
        raise Unsupported("the batch is empty")
    if settings.layout == "sequences":
        level, lod = stepped_level(operands, settings.level), operands.input_lods[0]
        nested = max(map(len, operands.input_lods)) > level + 1
        if nested or (level == settings.level and any(operands.state_lods + operands.static_lods)):
            raise Unsupported("its steps, states or static inputs are sequences themselves")
        offsets = lod[level]
        return Batch(
            len(offsets) - 1, len(first), first.shape[:1], 0, offsets[1:] - offsets[:-1], lod
        )
    if first.ndim < 2:
        raise Unsupported("an input has no batch axis")
    axis, leading = int(settings.layout == "time_major"), first.shape[:2]
    size, steps = leading[axis], leading[1 - axis]
    if lengths is not None:
        lengths = checked_lengths(lengths, size, steps)
    if settings.skip_padding:
        return Batch(size, steps, leading, axis, lengths, (), None)
    return Batch(size, steps, leading, axis, None, (), lengths)


def _signature_of(operands: Operands, settings: Settings, batch: Batch) -> Signature:
    if operands.carried:
        raise Unsupported("it overwrites a variable from outside the loop")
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
