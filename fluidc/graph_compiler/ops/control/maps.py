"""A chain of row-wise operators as one region. Its body reads only captured values."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np

from fluidc.graph_compiler.ops.control.control_flow import Body, Recording, Residuals, run_reverse
from fluidc.graph_compiler.ops.registry import operator
from fluidc.graph_compiler.ops.values import Array, Pieces, Shape


class MapRun(Protocol):
    def backward(self, d_out: list[Array | None], reverse: Body) -> list[Any]:
        """The gradient of each captured value."""


class MapRunner(Protocol):
    def run(self, captured: list[Any], entropy: int) -> tuple[list[Array], MapRun | None] | None:
        """The results from native code; None if the body must run operator by operator."""


class _PlainRun(NamedTuple):
    residuals: Residuals
    entropy: int
    # The shape and dtype of each result that gets a gradient.
    seeded: dict[int, tuple[Shape, np.dtype[Any]]]

    def backward(self, d_out: list[Array | None], reverse: Body) -> list[Any]:
        d_results = list(d_out)
        for position, (shape, dtype) in self.seeded.items():
            if d_results[position] is None:
                d_results[position] = np.zeros(shape, dtype)
        found = run_reverse(reverse, d_results, self.residuals, self.entropy)
        return [part.to_dense() if isinstance(part, Pieces) else part for part in found]


@operator("map", "Captured*", "Out* saved", internal=True)
def map_rows(
    captured: list[Any],
    entropy: int,
    body: Body,
    recording: Recording | None,
    compiler: MapRunner,
    *,
    has_products: bool = False,
    at_any_size: bool = False,
) -> tuple[list[Array], MapRun | None]:
    if compiled := compiler.run(captured, entropy):
        return compiled
    # None of its operators computes with a LoD; the plan passes those on.
    values, lods = body(captured, [()] * len(captured), entropy)
    if recording is None:
        return values, None
    count = recording.results
    seeded = {i: (values[i].shape, values[i].dtype) for i in recording.seeded}
    return values[:count], _PlainRun((values[count:], lods[count:]), entropy, seeded)


@map_rows.gradient("Captured")
def map_grad(d_out: list[Array | None], saved: MapRun, body: Body) -> list[Any]:
    return saved.backward(d_out, body)
