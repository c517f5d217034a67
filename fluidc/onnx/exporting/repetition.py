"""Building ONNX's `Loop`, of which recurrences, `While` and the decoding operators are made."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fluidc.graph_compiler.dtypes import VarType
from fluidc.onnx.exporting.graph import Graph
from fluidc.onnx.exporting.nodes import Body
from fluidc.onnx.exporting.tensors import Tensor, require


class Step(NamedTuple):
    states: Sequence[Tensor]
    emitted: Sequence[Tensor] = ()
    # A bool scalar: whether to go on. Empty if the loop only counts.
    condition: str = ""


# Takes the step's number, which is an int64 scalar, and the states.
StepFunction = Callable[[str, list[Tensor]], Step]


def repeat(
    g: Graph, initial: Sequence[Tensor], step: StepFunction, count: str = "", condition: str = ""
) -> tuple[list[Tensor], list[Tensor]]:
    """The last states, and what the steps emitted, stacked along a new first axis."""
    forms = list(initial)
    while True:
        body, made = _body(g, forms, step)
        # A size that a step may change is unknown, so the body must not have relied on it.
        common = [either(old, new) for old, new in zip(forms, made.states, strict=True)]
        if [x.shape for x in common] == [x.shape for x in forms]:
            break
        forms = common
    starts = [count, condition or g.constant(True, VarType.BOOL), *(x.name for x in initial)]
    names = iter(g.several(len(forms) + len(made.emitted), "Loop", *starts, body=body))
    finals = [form.like(next(names)) for form in forms]
    return finals, [Tensor(next(names), (-1, *x.shape), x.dtype) for x in made.emitted]


def either(first: Tensor, second: Tensor) -> Tensor:
    """A form that holds both."""
    is_alike = (first.rank, first.dtype) == (second.rank, second.dtype)
    require(is_alike, "a variable changes its rank or its dtype")
    require(first.lengths == second.lengths, "a variable changes its sequences")
    sizes = zip(first.shape, second.shape, strict=True)
    return replace(first, shape=tuple(a if a == b else -1 for a, b in sizes))


def chosen(g: Graph, is_second: str, first: Tensor, second: Tensor) -> Tensor:
    """One of two tensors, which may differ in their sizes. `is_second` has the shape [1]."""
    branches = {}
    for key, x in (("else_branch", first), ("then_branch", second)):
        with g.body() as branches[key]:
            branches[key].outputs.append(x.declared_as(g("Identity", x.name)))
    return either(first, second).like(g("If", g.squeeze(is_second, [0]), **branches))


def _body(g: Graph, forms: Sequence[Tensor], step: StepFunction) -> tuple[Body, Step]:
    number, running = g.new_name("step"), g.new_name("running")
    states = [form.like(g.new_name("state")) for form in forms]
    with g.body() as body:
        made = step(number, states)
        require(not any(x.lengths for x in made.emitted), "each step gives sequences")
        body.inputs.extend([(number, np.dtype(np.int64), []), (running, np.dtype(bool), [])])
        body.inputs.extend(x.declared_as(x.name) for x in states)
        body.outputs.append((g("Identity", made.condition or running), np.dtype(bool), []))
        body.outputs.extend(
            x.declared_as(g("Identity", x.name)) for x in (*made.states, *made.emitted)
        )
    return body, made


def counted_back(g: Graph, number: str, count: str) -> str:
    return g("Sub", g("Sub", count, g.constant(1)), number)
