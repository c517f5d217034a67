"""Sending each row of a batch down one of two paths."""

import contextlib
from collections.abc import Iterator

from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, check_variable, emit
from fluidc.layers.integers import integer

__all__ = ["IfElse", "merge_lod_tensor", "split_lod_tensor"]


def split_lod_tensor(input: Variable, mask: Variable, level: int = 0) -> tuple[Variable, Variable]:
    """The rows, or the sequences at `level`, for which `mask`, `[N, 1]`, is true; and the rest."""
    level = integer(level, "level", "split_lod_tensor")
    return emit("split_lod_tensor", {"X": input, "Mask": mask}, level=level)


def merge_lod_tensor(
    in_true: Variable, in_false: Variable, x: Variable, mask: Variable, level: int = 0
) -> Variable:
    """The inverse of `split_lod_tensor`. The levels of LoD above `level` come from `x`."""
    inputs = {"X": x, "Mask": mask, "InTrue": in_true, "InFalse": in_false}
    return emit("merge_lod_tensor", inputs, level=integer(level, "level", "merge_lod_tensor"))


class IfElse:
    """Computes one thing for the rows where `cond`, `[N, 1]`, is true, and another for the rest.

    In `true_block()` and `false_block()`, `input(x)` gives that side's rows of `x`, and `output`
    takes its results. Calling the object gives the results in the batch's order. Both sides always
    run, even on no rows.
    """

    def __init__(self, cond: Variable, name: str | None = None) -> None:
        self.cond = check_variable(cond, "cond", "IfElse")
        self._layer = Layer("ifelse", name)
        self._side: bool | None = None
        self._inputs: dict[str, dict[bool, Variable]] = {}
        self._outputs: dict[bool, list[Variable]] = {True: [], False: []}

    def true_block(self) -> contextlib.AbstractContextManager[None]:
        return self._block(True)

    def false_block(self) -> contextlib.AbstractContextManager[None]:
        return self._block(False)

    @contextlib.contextmanager
    def _block(self, side: bool) -> Iterator[None]:
        if self._side is not None:
            raise ValueError("IfElse: one of its blocks cannot open inside the other")
        self._side = side
        try:
            yield
        finally:
            self._side = None
        if not self._outputs[side]:
            raise ValueError("IfElse: each block must call output")

    def _open_side(self, method: str) -> bool:
        if self._side is None:
            raise ValueError(f"IfElse: {method} belongs inside true_block or false_block")
        return self._side

    def input(self, x: Variable) -> Variable:
        """This side's rows of `x`, or its sequences."""
        side = self._open_side("input")
        if check_variable(x, "x", "IfElse.input").name not in self._inputs:
            chosen, rest = self._layer.op("split_lod_tensor", {"X": x, "Mask": self.cond})
            self._inputs[x.name] = {True: chosen, False: rest}
        return self._inputs[x.name][side]

    def output(self, *outs: Variable) -> None:
        """Add to this side's results."""
        results = self._outputs[self._open_side("output")]
        results += [self._layer.op("assign", {"X": out}) for out in outs]

    def __call__(self) -> list[Variable]:
        """The results of both sides, merged. With one block alone, those of its rows."""
        chosen, rest = self._outputs[True], self._outputs[False]
        if self._side is not None or not (chosen or rest):
            raise ValueError("IfElse: call it after its blocks")
        if not (chosen and rest):
            return list(chosen or rest)
        if len(chosen) != len(rest):
            raise ValueError(f"IfElse: one block has {len(chosen)} outputs, the other {len(rest)}")
        pairs = zip(chosen, rest, strict=True)
        return [merge_lod_tensor(a, b, self.cond, self.cond) for a, b in pairs]
