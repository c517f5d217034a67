"""Recognising GRUCell and LSTMCell in a loop's block, whether fluidc or Paddle built it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fluidc.graph.program import Block
from fluidc.onnx.cells import ACTIVATIONS, Cell, reordered
from fluidc.ops import OPERATORS
from fluidc.ops.values import Array


@dataclass(eq=False)
class Term:
    """A value in a step: output `position` of an operator, or else the outside variable `name`."""

    name: str
    type: str = ""
    inputs: dict[str, list["Term"]] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    position: int = 0


class Terms(dict[str, Term]):
    """The last value that a block gives each name."""

    def __init__(self, block: Block) -> None:
        for op in block.ops:
            definition = OPERATORS[op.type]
            inputs = {slot: [self[n] for n in names] for slot, names in op.inputs.items() if names}
            attrs = definition.complete(op.attrs)
            names = [name for slot in definition.outputs for name in op.output(slot.name)]
            for position, name in enumerate(names):
                is_copy = op.type in ("rnn_memory_helper", "assign")
                self[name] = (
                    inputs["X"][0] if is_copy else Term(name, op.type, inputs, attrs, position)
                )

    def __missing__(self, name: str) -> Term:
        return self.setdefault(name, Term(name))


class NoMatchError(Exception):
    """A term is not what a pattern expects."""


class Found(NamedTuple):
    """A cell that takes `x` and the states `old` to the states `new`."""

    cell: Cell
    x: Term
    old: list[Term]
    new: list[Term]


# The value of a term that is the same in every run; None for any other.
Constants = Callable[[Term], Array | None]


def _expect(condition: Any) -> None:
    if not condition:
        raise NoMatchError


def _operands(term: Term, kind: str, **attrs: Any) -> list[Term]:
    _expect(term.type == kind and all(term.attrs[key] == value for key, value in attrs.items()))
    return [operand for slot in sorted(term.inputs) for operand in term.inputs[slot]]


def _factors(term: Term) -> list[Term]:
    return _operands(term, "elementwise_mul")


def _activated(term: Term) -> tuple[str, Term]:
    _expect(term.type in ACTIVATIONS)
    return term.type, term.inputs["X"][0]


def _whole_of(parts: list[Term]) -> Term:
    """The term that splits into exactly these equal parts."""
    for position, part in enumerate(parts):
        _expect(part.inputs is parts[0].inputs and part.position == position)
    (whole,) = _operands(parts[0], "split", num=len(parts))
    _expect(parts[0].attrs["axis"] in (1, -1))
    return whole


def _affine(term: Term, constant: Constants) -> tuple[Term, Term, Array, Array]:
    """`x`, `h`, `weight` and `bias` of `[x, h] @ weight + bias`."""
    bias = None
    if term.type == "elementwise_add":
        _expect(term.attrs["axis"] in (1, -1))
        term, bias_term = _operands(term, "elementwise_add")
        _expect((bias := constant(bias_term)) is not None)
    joined, weight_term = _operands(term, "matmul", transpose_x=False, transpose_y=False, alpha=1)
    x, h = _operands(joined, "concat")
    weight = constant(weight_term)
    if weight is None or weight.ndim != 2 or joined.attrs["axis"] not in (1, -1):
        raise NoMatchError
    bias = np.zeros_like(weight[0]) if bias is None else bias
    _expect(bias.shape == weight.shape[1:])
    return x, h, weight, bias


def _gru(new: Term, constant: Constants) -> Found:
    kept, written = _operands(new, "elementwise_add")
    (update, h), (rest, candidate) = _factors(kept), _factors(written)
    _expect(_operands(rest, "scale", scale=-1, bias=1, bias_after_scale=True) == [update])
    activation, candidate = _activated(candidate)
    x, reset_h, candidate_weight, candidate_bias = _affine(candidate, constant)
    reset, same_h = _factors(reset_h)
    gate, gates = _activated(_whole_of([reset, update]))
    same_x, gate_h, gate_weight, gate_bias = _affine(gates, constant)
    _expect(x is same_x and h is same_h is gate_h)
    weight = np.concatenate([reordered(gate_weight, [1, 0]), candidate_weight], 1)
    bias = np.concatenate([reordered(gate_bias, [1, 0]), candidate_bias])
    size = len(candidate_bias)
    return Found(
        Cell("GRU", weight[:-size], weight[-size:], bias, [gate, activation]), x, [h], [new]
    )


def _shifted(term: Term, constant: Constants) -> tuple[Term, float]:
    """`x` and `number` of `x + number`."""
    if term.type == "scale":
        (x,) = _operands(term, "scale", scale=1)
        return x, term.attrs["bias"]
    if term.type != "elementwise_add":
        return term, 0
    x, added = _operands(term, "elementwise_add")
    number = constant(added)
    if number is None or number.size != 1:
        raise NoMatchError
    return x, number.item()


def _lstm(new_h: Term, constant: Constants) -> Found:
    (squash, new_c), (gate, read) = map(_activated, _factors(new_h))
    kept, written = _operands(new_c, "elementwise_add")
    c, forget = _factors(kept)
    (write_gate, write), (activation, candidate) = map(_activated, _factors(written))
    forget_gate, forget = _activated(forget)
    forget, forget_bias = _shifted(forget, constant)
    _expect(gate == write_gate == forget_gate)
    x, h, weight, bias = _affine(_whole_of([write, candidate, forget, read]), constant)
    weight, bias, size = (
        reordered(weight, [0, 3, 2, 1]),
        reordered(bias, [0, 3, 2, 1]),
        len(bias) // 4,
    )
    bias[2 * size : 3 * size] += forget_bias
    cell = Cell("LSTM", weight[:-size], weight[-size:], bias, [gate, activation, squash])
    return Found(cell, x, [h, c], [new_h, new_c])


def find_cell(new: Term, constant: Constants) -> Found | None:
    """The cell whose new hidden state is `new`, if there is one."""
    for pattern in (_gru, _lstm):
        try:
            return pattern(new, constant)
        except (NoMatchError, ValueError):  # The second: too many or too few operands to unpack.
            continue
    return None


def find_masking(state: Term) -> tuple[Term, Term, Term] | None:
    """`new`, `old` and `mask` of `new * mask - old * (mask - 1)`, which is how Paddle freezes."""
    try:
        running, frozen = _operands(state, "elementwise_sub")
        new, mask = _operands(running, "elementwise_mul", axis=0)
        old, complement = _operands(frozen, "elementwise_mul", axis=0)
        _expect(_operands(complement, "scale", scale=1, bias=-1) == [mask])
    except NoMatchError:
        return None
    return new, old, mask
