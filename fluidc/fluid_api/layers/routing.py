"""Sending each row of a batch down one of two paths."""

import contextlib
from collections.abc import Iterator

from fluidc.fluid_api.layers.builder import Layer, check_variable, emit
from fluidc.fluid_api.layers.integers import integer
from fluidc.fluid_api.programs.variable import Variable

__all__ = ["IfElse", "merge_lod_tensor", "split_lod_tensor"]


def split_lod_tensor(input: Variable, mask: Variable, level: int = 0) -> tuple[Variable, Variable]:
    """`input[mask], input[~mask]`, by rows or by whole sequences.

    Args:
        input: `[N, ...]`, with or without a LoD.
        mask: Bools in a column, one for each row or, with a LoD, for each sequence at `level`.
        level: The LoD level to divide. 0 is the outermost.

    Returns:
        The part where `mask` is true, and the rest. Both keep the LoD from `level` inwards.
    """
    level = integer(level, "level", "split_lod_tensor")
    return emit("split_lod_tensor", {"X": input, "Mask": mask}, level=level)


def merge_lod_tensor(
    in_true: Variable, in_false: Variable, x: Variable, mask: Variable, level: int = 0
) -> Variable:
    """The inverse of `split_lod_tensor`: interleave two parts as `mask` says.

    Args:
        in_true, in_false: A row or a sequence for each true entry of `mask`, and for each false
            one. They agree in dtype and in the shape of a row.
        x: Read only for its LoD, which gives the result its levels above `level`.
        mask: `[N, 1]` bools.
        level: The LoD level that was divided.

    Returns:
        The rows or sequences of both parts, in the order of `mask`.
    """
    inputs = {"X": x, "Mask": mask, "InTrue": in_true, "InFalse": in_false}
    return emit("merge_lod_tensor", inputs, level=integer(level, "level", "merge_lod_tensor"))


class IfElse:
    """Computes one thing for the rows where `cond` is true, and another for the rest.

    In `true_block()` and `false_block()`, `input(x)` gives that side's rows of `x`, and `output`
    takes its results. Calling the object gives a list of the results, in the batch's order. Both
    sides always run, even on no rows; `layers.cond` is the branch for a whole batch.

    Args:
        cond: `[N, 1]` bools, one for each row or sequence.
    """

    def __init__(self, cond: Variable, name: str | None = None) -> None:
        self.cond = check_variable(cond, "cond", "IfElse")
        self._layer = Layer("ifelse", name)
        self._side: bool | None = None
        self._inputs: dict[str, dict[bool, Variable]] = {}
        self._outputs: dict[bool, list[Variable]] = {True: [], False: []}

    def true_block(self) -> contextlib.AbstractContextManager[None]:
        """The `with` block for the rows where `cond` is true. It must call `output`."""
        return self._block(True)

    def false_block(self) -> contextlib.AbstractContextManager[None]:
        """The `with` block for the rows where `cond` is false. It must call `output`."""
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
        """This side's rows of `x`, or its sequences.

        Args:
            x: A row, or with a LoD an outermost sequence, for each entry of `cond`.
        """
        side = self._open_side("input")
        if check_variable(x, "x", "IfElse.input").name not in self._inputs:
            chosen, rest = self._layer.op("split_lod_tensor", {"X": x, "Mask": self.cond})
            self._inputs[x.name] = {True: chosen, False: rest}
        return self._inputs[x.name][side]

    def output(self, *outs: Variable) -> None:
        """Add to this side's results, which pair with the other side's by position.

        Args:
            *outs: Variables with a row, or a sequence, for each of this side's.
        """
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
