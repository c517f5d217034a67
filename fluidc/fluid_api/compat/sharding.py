"""Splitting a feed among places, and joining their results, as Paddle does."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fluidc.errors import EOFException
from fluidc.fluid_api.execution.attached import LOADERS
from fluidc.fluid_api.execution.executor import single_feed
from fluidc.fluid_api.execution.feeds import feed_for
from fluidc.fluid_api.execution.tensor import LoDTensor
from fluidc.fluid_api.programs.program import Program
from fluidc.graph_compiler.ops.values import Item, Lod, TensorArray, offsets_of

Feeds = list[dict[str, Any]]


def feeds_per_place(program: Program, feed: Any, places: int) -> Feeds:
    """One feed for each place that has data; a small batch leaves some places out."""
    if isinstance(feed, list | tuple):
        if not 0 < len(feed) <= places:
            raise ValueError(f"feed has {len(feed)} parts, but there are {places} places")
        feeds = [dict(single_feed(part)) for part in feed]
    else:
        feeds = _split_feed(program, single_feed(feed), places)
    for place, given in enumerate(feeds):
        for reader in LOADERS.get(program):
            try:
                given.update({**reader.next_feed(given), **given})
            except EOFException:
                if reader.drops_last or not place:
                    raise
                return feeds[:place]
    return feeds


def _split_feed(program: Program, feed: Mapping[str, Any], places: int) -> Feeds:
    if places == 1:
        return [dict(feed)]
    block, shared, parts = program.global_block(), {}, {}
    for name in filter(block.has_var, feed):
        variable = block.var(name)
        whole = feed_for(variable)
        # The declared shape is that of one place's part, which its run checks.
        whole.is_checked = False
        pieces = _split(*whole.convert(feed[name]), places)
        if variable.persistable and len(pieces) == 1:
            shared[name] = pieces[0]
        else:
            parts[name] = pieces
    counts = {name: len(pieces) for name, pieces in parts.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"the feeds split into different numbers of parts, {counts}. Give each the same "
            "number of samples, or feed a list with one dict for each place"
        )
    return [
        {**shared, **{name: pieces[place] for name, pieces in parts.items()}}
        for place in range(max(counts.values(), default=places))
    ]


def _split(array: Any, lod: Lod, places: int) -> list[LoDTensor]:
    """Pieces of equally many rows or outermost sequences, but for a smaller last one."""
    if isinstance(array, TensorArray):
        raise ValueError("a tensor array cannot be split; feed a list with one dict for each place")
    count = len(lod[0]) - 1 if lod else len(array)
    step, pieces = max(-(-count // places), 1), []
    for first in range(0, max(count, 1), step):
        start, stop, levels = first, min(first + step, count), []
        for offsets in lod:
            levels.append(offsets[start : stop + 1] - offsets[start])
            start, stop = offsets[start], offsets[stop]
        pieces.append(LoDTensor.wrapping(array[start:stop], tuple(levels)))
    return pieces


def joined(results: Sequence[tuple[Any, Lod]], name: str) -> tuple[Any, Lod]:
    """The places' values of one fetch, end to end along the first axis."""
    values, lods = zip(*results, strict=True)
    try:
        if isinstance(values[0], TensorArray):
            steps = zip(*(value.items() for value in values), strict=True)
            return TensorArray([Item(*joined(step, name)) for step in steps]), ()
        levels = zip(*lods, strict=True)
        lod = tuple(offsets_of(np.concatenate(list(map(np.diff, level)))) for level in levels)
        return np.concatenate(values), lod
    except ValueError:
        raise ValueError(
            f"the places' values of '{name}' differ in more than their first size; "
            "pass return_merged=False"
        ) from None
