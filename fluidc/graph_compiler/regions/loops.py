"""Deciding, for each run of a `scan`, whether native code can do it."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from fluidc._kernels.shortcuts import SameShapes
from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ir.graph import Graph, Node
from fluidc.graph_compiler.ir.row_form import obstacle
from fluidc.graph_compiler.ops.algebra.terms import Region
from fluidc.graph_compiler.ops.control.walks import (
    PACKED,
    PADDED_LAYOUTS,
    Operands,
    Pending,
    Results,
    Settings,
    checked_lengths,
    stepped_level,
)
from fluidc.graph_compiler.ops.values import offsets_of
from fluidc.graph_compiler.regions.loop_runs import Batch, CompiledLoop, LoopRun
from fluidc.graph_compiler.regions.loop_step import LoopStep, Signature
from fluidc.graph_compiler.regions.variants import Argument, Variants, forward_body
from fluidc.runtime.dimensions import Dimensions

_SLOTS = ("Inputs", "InitialStates", "StaticInputs", "Captured")


class LoopCompiler:
    """Compiles one `scan` node's body when it first meets arrays that no compiled form fits."""

    def __init__(self, node: Node, is_paired: bool = False) -> None:
        self._node, self._is_paired = node, is_paired
        self._settings = Settings(*(node.attrs[field] for field in Settings._fields))
        values = [value for slot in _SLOTS for value in node.inputs.get(slot, ())]
        self.variants = Variants(values, self._compile)
        # A stream has the same shapes in every call.
        self._latest: tuple[SameShapes, Any] = SameShapes([], []), None

    @cached_property
    def _body(self) -> Graph:
        return forward_body(self._node)

    @cached_property
    def _obstacle(self) -> str | None:
        if self._node.inputs.get("Carried"):
            return "it overwrites a variable from outside the loop"
        return obstacle(self._body.nodes)

    def run(self, operands: Operands, entropy: int) -> Results | Pending | None:
        try:
            compiled, batch, sizes = self.prepare(operands)
            run = LoopRun(compiled, batch, sizes, self._settings, self._is_paired)
            results = run.forward(operands, entropy)
        except NoCompiledForm:
            if self._node.attrs["native_only"]:
                raise
            return None
        if isinstance(results, Results) and run.can_be_repeated:
            arrays = [*operands.captured, *operands.statics, *operands.inputs, *operands.states]
            self._latest = SameShapes(arrays, results.outputs), run
        return results

    def run_again(self, arrays: list[Any]) -> tuple[Any, ...] | None:
        same, run = self._latest
        outputs = same.new_outputs(arrays)
        return None if outputs is None else run.repeated(arrays, outputs)

    def prepare(self, operands: Operands) -> tuple[CompiledLoop, Batch, list[int]]:
        """Raises NoCompiledForm, with the reason, if this run must take the general path."""
        if self._obstacle:
            raise NoCompiledForm(self._obstacle)
        batch = _batch_of(operands, self._settings)
        arrays = [*operands.inputs, *operands.states, *operands.statics, *operands.captured]
        compiled, sizes = self.variants.find(arrays, batch.size)
        if isinstance(compiled, str):
            raise NoCompiledForm(compiled)
        return compiled, batch, sizes

    def _compile(self, dimensions: Dimensions, arguments: list[Argument]) -> CompiledLoop:
        node, remaining = self._node, iter(arguments)
        inputs, states, statics, captured = (
            [next(remaining) for _ in node.inputs.get(slot, ())] for slot in _SLOTS
        )
        is_padded, count = self._settings.layout in PADDED_LAYOUTS, dimensions.sequence_count
        dtypes = [argument.dtype for argument in states + inputs + statics]
        dtype = next((dtype for dtype in dtypes if dtype.kind == "f"), dtypes[0])
        if dtype.char not in "fd":
            raise NoCompiledForm(f"it computes in {dtype}")
        if any(state.dtype != dtype for state in states):
            raise NoCompiledForm("its states differ in dtype")
        if any(argument.shape[:1] != (count,) for argument in states + statics):
            raise NoCompiledForm("its states differ in batch size")
        axes = 2 if is_padded else 1
        if any(argument.shape[:axes] != inputs[0].shape[:axes] for argument in inputs):
            raise NoCompiledForm("its inputs differ in batch size or in length")
        signature = Signature(
            [Argument(shape[axes:], own) for shape, own in inputs],
            [Argument(shape[1:], own) for shape, own in states],
            [Argument(shape[1:], own) for shape, own in statics],
            captured,
            bool(node.inputs.get("Lengths")) and is_padded and not self._settings.skip_padding,
        )
        region = Region(dtype, dimensions, (count,) if is_padded else None, is_loop=True)
        return CompiledLoop(LoopStep(node, self._body, region, signature))


def _batch_of(operands: Operands, settings: Settings) -> Batch:
    first, lengths = operands.inputs[0], operands.lengths
    if not first.size:
        raise NoCompiledForm("the batch is empty")
    if settings.layout == "sequences":
        level, lod = stepped_level(operands, settings.level), operands.input_lods[0]
        nested = max(map(len, operands.input_lods)) > level + 1
        if nested or (level == settings.level and any(operands.state_lods + operands.static_lods)):
            raise NoCompiledForm("its steps, states or static inputs are sequences themselves")
        offsets = lod[level]
        lengths = offsets[1:] - offsets[:-1]
        return Batch(len(lengths), len(first), first.shape[:1], 0, lengths, lod, starts=offsets)
    if settings.layout == PACKED:
        assert lengths is not None
        running = np.cumsum(np.bincount(lengths)[:0:-1])[::-1]
        return Batch(
            len(lengths), len(first), first.shape[:1], -1, lengths, starts=offsets_of(running)
        )
    if first.ndim < 2:
        raise NoCompiledForm("an input has no batch axis")
    axis, leading = int(settings.layout == "time_major"), first.shape[:2]
    size, steps = leading[axis], leading[1 - axis]
    if lengths is not None:
        lengths = checked_lengths(lengths, size, steps)
    if settings.skip_padding:
        return Batch(size, steps, leading, axis, lengths, (), None)
    return Batch(size, steps, leading, axis, None, (), lengths)
