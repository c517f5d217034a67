"""Work on weights alone, such as packing them. It is done once, and again only when one changes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fluidc._kernels.runtime import run_isolated
from fluidc._kernels.weights import Derivation, hold, is_held
from fluidc.runtime.arrays import Deferred, deferred
from fluidc.runtime.dimensions import Dimensions, Shape
from fluidc.runtime.tracing import Trace, current, tracing_into
from fluidc.runtime.views import Array, Buffer, Preparation, View


def is_frozen(x: Any) -> bool:
    """Whether it is a weight, or made from weights alone, and is likely to stay as it is."""
    if isinstance(x, View):
        return x.buffer.is_frozen and x.has_static_layout
    return isinstance(x, np.ndarray) and (current.trace is not None or is_held(x))


def derived(
    name: str,
    function: Callable[..., Array],
    sources: Sequence[Any],
    result: tuple[Shape, np.dtype[Any]] | None = None,
) -> Any:
    """`function(*sources)`, for sources that are frozen. Functions of one `name` do the same.

    Giving the `result`'s shape and dtype saves computing it once more while tracing.
    """
    if current.trace is None:
        preparation = _preparation(name, function, list(map(Trace(Dimensions()).view_of, sources)))
        return derivation(preparation, range(len(preparation.sources))).result_for(
            [source.constant for source in preparation.sources]
        )
    preparation = _preparation(name, function, list(map(deferred, sources)))
    key = preparation.key, *preparation.sources
    if key not in current.trace.shared:
        if result is None:
            given = current.trace.given
            example = preparation.build(
                *(given[s][1] if s in given else s.constant for s in preparation.sources)
            )
            result = example.shape, example.dtype
        buffer = Buffer(result[1], result[0], is_frozen=True, preparation=preparation)
        current.trace.shared[key] = Deferred.of_whole(buffer)
    return current.trace.shared[key]


def derivation(preparation: Preparation, positions: Sequence[int]) -> Derivation:
    """For a run that has the preparation's sources at these positions."""
    return Derivation(list(positions), preparation.key, preparation.build)


def _preparation(name: str, function: Callable[..., Array], views: list[View]) -> Preparation:
    """A source that is derived itself is made in passing, and is not kept."""
    preparations = [view.buffer.preparation for view in views]
    groups = [
        (v.buffer,) if r is None else r.sources for v, r in zip(views, preparations, strict=True)
    ]
    roots = tuple(dict.fromkeys(root for group in groups for root in group))
    positions = [[roots.index(root) for root in group] for group in groups]
    # It must not hold the buffers, or a cached result would keep its own constant alive.
    layouts = [(view.shape, view.dtype, view.offset, view.strides) for view in views]
    builds = [preparation and preparation.build for preparation in preparations]

    def compute(*arrays: Array) -> Array:
        operands = []
        for (shape, dtype, offset, strides), own, build in zip(
            layouts, positions, builds, strict=True
        ):
            whole = build(*(arrays[p] for p in own)) if build else arrays[own[0]]
            operands.append(np.ndarray(shape, dtype, whole, offset, strides))
        with tracing_into(None):
            result = function(*operands)
        return hold(result.copy() if any(result is array for array in arrays) else result)

    keys = [preparation and preparation.key for preparation in preparations]
    key = f"{name}{list(zip(layouts, positions, keys, strict=True))}"
    return Preparation(roots, key, lambda *arrays: run_isolated(compute, *arrays))
