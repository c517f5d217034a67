"""A chain of row-wise operators as one region. Its body reads only captured values."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np

from fluidc.graph_compiler.ops.control.control_flow import Body, Recording, Residuals, run_reverse
from fluidc.graph_compiler.ops.registry import operator
from fluidc.graph_compiler.ops.values import Array, Lod, Pieces, Shape
from fluidc.runtime import arrays

# The outputs, their LoDs, and what the gradient needs.
Results = tuple[list[Array], list[Lod], Any]


class MapRunner(Protocol):
    def run(self, captured: list[Any], lods: list[Lod], key: Any) -> Results | None:
        """None if the body must run operator by operator."""


class _GeneralRun(NamedTuple):
    residuals: Residuals
    # The position, shape and dtype of each result that gets a gradient.
    seeded: list[tuple[int, Shape, np.dtype[Any]]]


@operator("map", "Captured*", "Out* Out.lod* saved", internal=True, native=True)
def map_rows(
    captured: list[Any],
    captured_lod: list[Lod],
    entropy: int,
    body: Body,
    recording: Recording | None,
    compiler: MapRunner,
) -> Results:
    if compiled := compiler.run(captured, captured_lod, entropy):
        return compiled
    values, lods = body(captured, captured_lod, entropy)
    if recording is None:
        return values, lods, None
    count = recording.results
    seeded = [(i, values[i].shape, values[i].dtype) for i in recording.seeded]
    return values[:count], lods[:count], _GeneralRun((values[count:], lods[count:]), seeded)


@map_rows.gradient("Captured")
def map_grad(d_out: list[Array | None], saved: Any, entropy: int, body: Body) -> list[Any]:
    if not isinstance(saved, _GeneralRun):
        return saved.resume(d_out, [()] * len(d_out))
    d_results = list(d_out)
    for position, shape, dtype in saved.seeded:
        if d_results[position] is None:
            d_results[position] = arrays.zeros(shape, dtype)
    found = run_reverse(body, d_results, saved.residuals, entropy)
    return [part.to_dense() if isinstance(part, Pieces) else part for part in found]
