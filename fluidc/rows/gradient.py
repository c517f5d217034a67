"""The backward step: reverse-mode differentiation of rows."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from fluidc.rows import rows
from fluidc.rows.rows import Grid, Row, Step, Use, Weight, compute, make, pointwise, scaled

# Computes one input's gradient, at the step's full size, if it is called.
Lazy = Callable[[], Row] | None


class Piece(NamedTuple):
    """The gradient of a slice, which is part of its input's."""

    mids: int
    start: int
    row: Row


class WeightTerm(NamedTuple):
    """The gradient of `weight` includes `factor.T @ gradient`, summed over tokens and folds."""

    weight: Weight
    factor: Row
    gradient: Row
    folds: int


class Sweep:
    """Walks back over `steps`. Gradients are wanted for `sources`, and for `weights` by index."""

    def __init__(self, steps: list[Step], sources: Collection[Row], weights: Collection[int]):
        self.steps, self.weights = steps, weights
        self.parts: defaultdict[Row, list[Row | Piece]] = defaultdict(list)
        self.weight_terms: list[WeightTerm] = []
        self.active = set(sources)
        for step in steps:
            is_trained = step.kind == "product" and step.detail.captured in weights
            is_smooth = step.kind not in ("stop", "greater", "sign")
            if is_trained or (is_smooth and not self.active.isdisjoint(step.rows)):
                self.active.update(use.row for use in step.outputs)

    def seed(self, row: Row, gradient: Row) -> None:
        if row in self.active:
            self.parts[row].append(gradient)

    def total(self, row: Row) -> Row | None:
        parts = self.parts[row]
        whole = [part for part in parts if isinstance(part, Row)]
        whole += _assembled([part for part in parts if isinstance(part, Piece)], row.width)
        parts[:] = [rows.summed(whole)] if whole else []
        return parts[0] if whole else None  # type: ignore[return-value]

    def run(self) -> None:
        for step in reversed(self.steps):
            if step.kind in ("gather", "read", "write", "scatter"):
                continue
            # A row that a fusion gave a new maker gets its gradient through that one.
            found = [self.total(u.row) if u.row.maker is step else None for u in step.outputs]
            if any(found):
                self._step(step, found)

    def _step(self, step: Step, found: list[Row | None]) -> None:
        gradient = next(filter(None, found))
        if step.kind == "slice":
            self.parts[step.rows[0]].append(Piece(step.grid[1], step.detail[0], gradient))
            return
        if step.kind == "product" and step.detail.captured in self.weights:
            self.weight_terms.append(WeightTerm(step.detail, step.rows[0], gradient, step.grid[0]))
        rule = _fused(step, found) if step.kind in _FUSED else _rule(step, gradient)
        for use, lazy in zip(step.inputs, rule, strict=False):
            if lazy and use.row in self.active:
                self.parts[use.row].append(_unbroadcast(lazy(), step.grid, use))


def _assembled(pieces: list[Piece], width: int) -> list[Row]:
    """Whole rows that add up to the pieces: as few as their overlaps allow."""
    wholes = []
    pieces = sorted(pieces, key=lambda piece: piece[:2])
    while pieces:
        mids, end, parts, rest = pieces[0].mids, 0, [], []
        for piece in pieces:
            if piece.mids != mids or piece.start < end:
                rest.append(piece)
                continue
            parts += [rows.filled((piece.start - end) * mids), piece.row]
            end = piece.start + piece.row.width // mids
        parts.append(rows.filled(width - end * mids))
        wholes.append(rows.joined([part for part in parts if part.width], mids))
        pieces = rest
    return wholes


def _unbroadcast(gradient: Row, grid: Grid, use: Use) -> Row:
    sizes = list(grid)
    for axis in (2, 1, 0):
        if not use.axes[axis] and sizes[axis] > 1:
            before, size, after = math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])
            gradient, sizes[axis] = rows.reduced("sum", gradient, before, size, after), 1
    return gradient


def _rule(step: Step, d: Row) -> Sequence[Lazy]:
    kind, grid, inputs, out = step.kind, step.grid, step.inputs, step.outputs[0]

    def at(kernel: str, *operands: Row | Use, scalars: tuple[float, ...] = ()) -> Row:
        return compute(kernel, grid, *operands, scalars=scalars)

    def times(factor: Callable[[], Row | Use]) -> Lazy:
        return lambda: at("mul", Use(d, out.axes), factor())

    def same() -> Row:
        return d

    def where(condition: Callable[[], Row | Use], holds: bool) -> Lazy:
        zero = rows.filled(d.width)
        return lambda: at("select", condition(), *((d, zero) if holds else (zero, d)))

    match kind:
        case "copy" | "add":
            return same, same
        case "sub":
            return same, lambda: scaled(d, -1)
        case "scale":
            return [lambda: scaled(d, step.scalars[0])]
        case "sigmoid" | "tanh" | "relu" | "softmax":
            return [lambda: at(kind + "_grad", out, d)]
        case "clip":
            return [lambda: at("clip_grad", inputs[0], d, scalars=step.scalars)]
        case "mul" | "mul_add":
            return times(lambda: inputs[1]), times(lambda: inputs[0]), same
        case "div":
            quotient = at("div", d, inputs[1])
            return lambda: quotient, lambda: scaled(at("mul", quotient, out), -1)
        case "max" | "min":
            first_wins = at("greater", *inputs[:: 1 if kind == "max" else -1])
            return where(lambda: first_wins, True), where(lambda: first_wins, False)
        case "pow":
            lowered = at("scale", inputs[1], scalars=(1, -1))
            by_base = times(lambda: at("mul", inputs[1], at("pow", inputs[0], lowered)))
            return by_base, times(lambda: at("mul", out, at("log", inputs[0])))
        case "select":
            return None, where(lambda: inputs[0], True), where(lambda: inputs[0], False)
        case "blend":
            by_gate, first = times(lambda: at("sub", *inputs[1:])), at("mul", d, inputs[0])
            return by_gate, lambda: first, lambda: at("sub", d, first)
        case "sum_cols" | "sum_mids":
            return [lambda: at("scale", Use(d, out.axes), scalars=(step.scalars[0], 0))]
        case "max_cols" | "max_mids":
            return [times(lambda: at("equal", inputs[0], out))]
        case "log_softmax":
            lines = (True, True, False)
            total = Use(compute("sum_cols", grid, d, scalars=(-1,), axes=lines), lines)
            return [lambda: at("mul_add", at("exp", out), total, d)]
        case "normalize":
            return [lambda: at("normalize_grad", *step.outputs, d)]
        case "permute":
            return [lambda: compute("permute", (grid[1], grid[0], grid[2]), d)]
        case "concat":
            widths = [row.width // grid[1] for row in step.rows]
            starts = itertools.accumulate(widths, initial=0)
            parts = [rows.sliced(d, grid[1], s, w) for s, w in zip(starts, widths, strict=False)]
            return [_constant(part) for part in parts]
        case "product":
            flipped = step.detail._replace(transposed=not step.detail.transposed)
            return lambda: rows.product(d, flipped, grid[0]), same
        case "matmul":
            return _matmul_rule(step, d)
    return [times(lambda: _SLOPES[kind](step.rows[0], out.row))]


def _constant(row: Row) -> Lazy:
    return lambda: row


_SLOPES: dict[str, Callable[[Row, Row], Row]] = {
    "exp": lambda x, y: y,
    "log": lambda x, y: pointwise("div", rows.filled(x.width, 1), x),
    "sqrt": lambda x, y: pointwise("div", rows.filled(x.width, 0.5), y),
    "abs": lambda x, y: pointwise("sign", x),
    "sin": lambda x, y: pointwise("cos", x),
    "cos": lambda x, y: scaled(pointwise("sin", x), -1),
    "softplus": lambda x, y: pointwise("sigmoid", x),
    "erf": lambda x, y: scaled(
        pointwise("exp", scaled(pointwise("mul", x, x), -1)), 2 / math.sqrt(math.pi)
    ),
}


def _matmul_rule(step: Step, d: Row) -> Sequence[Lazy]:
    (folds, m, n), (flip_a, flip_b), (a, b) = step.grid, step.detail, step.rows
    k, alpha = int(step.scalars[0]), step.scalars[1]

    def product(x: Row, y: Row, sizes: tuple[int, int, int], *flips: bool) -> Lazy:
        grid, scalars = (folds, sizes[0], sizes[2]), (sizes[1], alpha)
        return lambda: compute("matmul", grid, x, y, scalars=scalars, detail=flips)

    return (
        product(b, d, (k, n, m), flip_b, True)
        if flip_a
        else product(d, b, (m, n, k), False, not flip_b),
        product(d, a, (n, m, k), True, flip_a)
        if flip_b
        else product(a, d, (k, m, n), not flip_a, False),
    )


# For each fused kernel: the outputs that its gradient reads, and the input that it reads.
_FUSED = {"gru_reset": (1, 1), "gru_update": (2, 2), "lstm": (4, 4)}


def _fused(step: Step, found: list[Row | None]) -> Sequence[Lazy]:
    gates, state = _FUSED[step.kind]
    width = step.grid[2]
    inputs = [use.row for use in step.outputs[:gates]] + [step.rows[state]]
    inputs += [gradient or rows.filled(width) for gradient in found[gates:]]
    if step.kind == "gru_reset":
        inputs.append(rows.filled(width))
    outputs = [rows.ALL] * len(step.inputs)
    reverse = make(step.kind + "_grad", step.grid, inputs, step.scalars, outputs=outputs)
    return [_constant(use.row) for use in reverse.outputs]
