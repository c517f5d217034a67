"""Merging steps. A rule gives a row a new maker; steps that nothing else uses then die."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from fluidc.rows import rows
from fluidc.rows.rows import Program, Row, Step, Use, flat, is_view, make


def fuse_gates(program: Program) -> None:
    """Find the gates of GRUs and LSTMs, however the cell that has them was written."""
    _activate_after_slicing(program)
    for rule in (_lstm, _blend, _gru_reset):
        for step in program.steps():
            if step.outputs and step.outputs[0].row.maker is step:
                rule(step.outputs[0].row)


def _made(row: Row, kind: str) -> list[Row]:
    """The inputs of the flat step of this kind that makes `row`; empty if there is none."""
    step = row.maker
    return step.rows if step and step.kind == kind and step.is_flat else []


def _either_way(row: Row, kind: str) -> Iterator[tuple[Row, ...]]:
    return itertools.permutations(_made(row, kind), 2)


def _gated(row: Row) -> Iterator[tuple[Row, Row]]:
    """Each way to see `row` as `sigmoid(a) * b`."""
    for gate, value in _either_way(row, "mul"):
        yield from ((total, value) for total in _made(gate, "sigmoid"))


def _activate_after_slicing(program: Program) -> None:
    users = defaultdict(list)
    for step in program.steps():
        for row in step.rows:
            users[row].append(step)
    for row, steps in users.items():
        inputs = _made(row, "sigmoid")
        if inputs and all(step.kind == "slice" and is_view(step) for step in steps):
            for step in steps:
                part = rows.sliced(inputs[0], 1, step.detail[0], step.grid[2])
                make("sigmoid", step.grid, [part]).produce(step.outputs[0].row)


def _depends_on(row: Row, other: Row) -> bool:
    return any(other in step.rows for step in Program([rows.sink("keep", row)]).steps())


def _lstm(hidden: Row) -> None:
    """`c = sigmoid(f) * c + sigmoid(i) * tanh(j)`, `h = sigmoid(o) * tanh(c)`."""
    matches = (
        (cell, write, candidate, forget, read, old)
        for read, squashed in _gated(hidden)
        for cell in _made(squashed, "tanh")
        for kept, written in _either_way(cell, "add")
        for forget, old in _gated(kept)
        for write, activated in _gated(written)
        for candidate in _made(activated, "tanh")
        if not _depends_on(read, cell)
    )
    for cell, write, candidate, forget, read, old in itertools.islice(matches, 1):
        bias = 0.0
        if (shift := forget.maker) and _made(forget, "scale") and shift.scalars[0] == 1:
            forget, bias = shift.rows[0], shift.scalars[1]
        inputs = [write, candidate, forget, read, old]
        step = make("lstm", flat(hidden.width), inputs, (bias,), outputs=[rows.ALL] * 6)
        step.produce(*(use.row for use in step.outputs[:4]), cell, hidden)


def _blend(new: Row) -> None:
    """`u * a + (1 - u) * b`; a GRU's update if u is a sigmoid, and a or b is a tanh."""
    matches = (
        (gate, first, second)
        for left, right in _either_way(new, "add")
        for gate, first in _either_way(left, "mul")
        for rest, second in _either_way(right, "mul")
        if _made(rest, "scale") == [gate] and rest.maker and rest.maker.scalars == (-1, 1)
    )
    for gate, first, second in itertools.islice(matches, 1):
        make("blend", flat(new.width), [gate, first, second]).produce(new)
        for sign, old, candidate in ((-1, second, first), (1, first, second)):
            if len(inputs := [*_made(gate, "sigmoid"), *_made(candidate, "tanh"), old]) == 3:
                step = make("gru_update", flat(new.width), inputs, (sign,), outputs=[rows.ALL] * 3)
                step.produce(step.outputs[0].row, step.outputs[1].row, new)


def _gru_reset(gated: Row) -> None:
    for inputs in itertools.islice(_gated(gated), 1):
        step = make("gru_reset", flat(gated.width), inputs, outputs=[rows.ALL] * 2)
        step.produce(step.outputs[0].row, gated)


def fold_sums(program: Program) -> None:
    """Let products add their terms themselves, those that need no state first.

    `x @ W + h @ U + b` becomes two products, the first of which can run for many steps at once.
    """
    steps, uses = program.steps(), program.use_counts()
    rank: dict[Row, tuple[bool, int]] = defaultdict(lambda: (False, -1))
    for position, step in enumerate(steps):
        in_loop = any(rank[row][0] or row.per_sequence for row in step.rows)
        for use in step.outputs:
            rank[use.row] = rank[step.rows[0]] if is_view(step) else (in_loop, position)
    merged: set[Step] = set()
    for step in reversed(steps):
        if step.kind == "add" and step.is_flat and step not in merged:
            terms = sorted(_terms(program, step, uses, merged), key=lambda row: rank[row])
            _chain(program, terms, uses, step.outputs[0].row)


def _terms(program: Program, step: Step, uses: Counter[Row], merged: set[Step]) -> list[Row]:
    merged.add(step)
    found = []
    for row in step.rows:
        maker = program.maker(row)
        is_sum = maker and uses[row] == 1 and _made(row, "add")
        found += _terms(program, maker, uses, merged) if maker and is_sum else [row]
    return found


def _chain(program: Program, terms: list[Row], uses: Counter[Row], result: Row) -> None:
    """`terms` are in an order in which none depends on a later one, so no cycle can form."""
    total = terms[0]
    for term in terms[1:]:
        step = program.maker(term) if uses[term] == 1 else None
        if step and step.kind == "product" and len(step.inputs) == 1:
            step.inputs.append(Use(total))
        elif step and step.kind == "mul" and step.is_flat:
            step.kind, step.inputs = "mul_add", [*step.inputs, Use(total)]
        elif step and step.kind == "gru_reset_grad" and term is step.outputs[1].row:
            step.inputs[3] = Use(total)
        else:
            term = rows.pointwise("add", total, term)
        total = term
    assert total.maker is not None
    total.maker.produce(*(result if use.row is total else use.row for use in total.maker.outputs))
