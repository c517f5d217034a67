"""An operator's `axes` rule: which axis of an input each axis of a result comes from.

    @operator("top_k", "X K?", "Out Indices", axes=along_last("X"))

A link says that place i along a result's axis reads only place i along an input's, and is computed
alike wherever that place is. So the input can be cut along that axis, and the parts computed one by
one. Compiled rows, streams, ranks and evaluation all ask for that. An axis without a link counts as
mixed, which is never wrong. A formula needs no rule: `algebra/following.py` finds its links.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ops.values import Array, Shape


@dataclass(eq=False)
class Operand:
    """An input or a result. A link along an axis of size -1 holds for any size."""

    # What the caller knows it by.
    key: Any
    shape: Shape
    dtype: VarType
    constant: Array | None = None


class Axis(NamedTuple):
    operand: Operand
    number: int


class Kind(enum.Enum):
    PLACES = enum.auto()
    # A sample, such as a sequence, may take any number of places. Only the samples are kept apart.
    SAMPLES = enum.auto()
    # A place reads a window of its neighbours.
    WINDOWS = enum.auto()
    # No element is read. The result has a place for each sample.
    COUNT = enum.auto()


class AxisLink(NamedTuple):
    source: Axis
    target: Axis
    kind: Kind = Kind.PLACES


class Use(NamedTuple):
    """An operator's operands, by slot, and its attributes. A result may lack its shape."""

    inputs: Mapping[str, list[Operand]]
    outputs: Mapping[str, list[Operand]]
    attrs: Mapping[str, Any]

    def given(self, slots: str) -> list[Operand]:
        return [operand for slot in slots.split() for operand in self.inputs.get(slot, ())]

    def rank(self, slot: str = "X") -> int:
        return len(self.inputs[slot][0].shape)

    def only(self, *slots: str) -> Use:
        """With no other results than these."""
        return self._replace(outputs={slot: self.outputs.get(slot, []) for slot in slots})

    def links(
        self, source: Operand, targets: Mapping[int, int], kind: Kind = Kind.PLACES
    ) -> Iterator[AxisLink]:
        """`targets` has, for some axes of `source`, the axis that each becomes in all results."""
        for results in self.outputs.values():
            for result in results:
                for own, target in targets.items():
                    yield AxisLink(Axis(source, own), Axis(result, target), kind)


AxesRule = Callable[[Use], Iterable[AxisLink]]


def all_but(
    use: Use, slots: str, mixed: Collection[int], drops: bool = False
) -> Iterator[AxisLink]:
    """The other axes stay where they are, or move up if the result `drops` the mixed ones."""
    for source in use.given(slots):
        rank = len(source.shape)
        kept = [axis for axis in range(rank) if axis not in mixed and axis - rank not in mixed]
        places = range(len(kept)) if drops else kept
        yield from use.links(source, dict(zip(kept, places, strict=True)))


def broadcast(use: Use, sources: Mapping[Operand, int], shape: Shape) -> Iterator[AxisLink]:
    """Each source begins at some axis of `shape`. An axis that is only repeated has no link."""
    for source, start in sources.items():
        targets = {
            axis: start + axis
            for axis, size in enumerate(source.shape[: len(shape) - start])
            if size != 1 or shape[start + axis] == 1
        }
        yield from use.links(source, targets)


def element_wise(slots: str = "X") -> AxesRule:
    return lambda use: all_but(use, slots, [])


def along_last(slots: str = "X") -> AxesRule:
    return lambda use: all_but(use, slots, [-1])


def row_by_row(slots: str = "X", kind: Kind = Kind.PLACES) -> AxesRule:
    """Only the first axis is kept. Each row meets all that the other slots hold."""

    def rule(use: Use) -> Iterator[AxisLink]:
        for source in use.given(slots):
            yield from use.links(source, {0: 0}, kind)

    return rule


def by_samples(slots: str = "X") -> AxesRule:
    """As `row_by_row`, for sequences, or for rows whose results differ with their company."""
    return row_by_row(slots, Kind.SAMPLES)


def sized_like_batch(use: Use) -> Iterator[AxisLink]:
    rank, result_rank = use.rank("Input"), len(use.attrs["shape"])
    targets = {use.attrs["input_dim_idx"] % rank: use.attrs["output_dim_idx"] % result_rank}
    return use.links(use.inputs["Input"][0], targets, Kind.COUNT)


def consistent(links: Iterable[AxisLink], use: Use) -> list[AxisLink]:
    """A tensor that is given twice, as in `matmul(x, x)`, has only the links of both places."""
    inputs = [operand for operands in use.inputs.values() for operand in operands]
    links = list(links)
    places: dict[Hashable, list[Operand]] = {}
    for operand in inputs:
        places.setdefault(operand.key, []).append(operand)
    if len(places) == len(inputs):
        return links
    known = set(links)

    def holds_for_all(link: AxisLink) -> bool:
        twins = (Axis(twin, link.source.number) for twin in places[link.source.operand.key])
        return all(link._replace(source=twin) in known for twin in twins)

    return list(filter(holds_for_all, links))
