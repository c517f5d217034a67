"""Nodes as one function of fluidc's, which is compiled for the gradients that a call needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from fluidc.errors import NoCompiledForm
from fluidc.torch import autocast, bridge, obstacles
from fluidc.torch.graphs.nodes import DTYPES, Lowering, Shape


class NativeFunction:
    """`plain` is the same in PyTorch. It runs if fluidc cannot, and gives PyTorch's errors."""

    def __init__(
        self,
        inputs: Sequence[tuple[Shape, Any]],
        outputs_of: Callable[[Lowering, list[Any]], list[Any]],
        plain: Callable[..., Sequence[Tensor]],
    ) -> None:
        self._inputs, self._outputs_of, self._plain = inputs, outputs_of, plain
        self._compiled: dict[object, bridge.Native] = {}
        # Why it runs on PyTorch from now on, if so.
        self.refusal: str | None = None

    def __call__(
        self, tensors: Sequence[Tensor], sources: Sequence[Set[int]], recomputes: bool = False
    ) -> Sequence[Tensor]:
        """`sources` has, for each result, the positions of the inputs that its gradient reaches."""
        if self.refusal is None and not obstacles.of_context():
            try:
                return self._run(tensors, sources, recomputes)
            except NoCompiledForm as reason:
                self.refusal = str(reason)
            except ValueError:
                # Such as an index that is out of range.
                pass
        return self._plain(*tensors)

    def _run(
        self, tensors: Sequence[Tensor], sources: Sequence[Set[int]], recomputes: bool
    ) -> Sequence[Tensor]:
        wanted: set[int] = set()
        if torch.is_grad_enabled():
            wanted = {p for p in set().union(*sources) if tensors[p].requires_grad}
        native = self._native(wanted)
        if recomputes:
            native = native._replace(forward_only=self._native(set()))
        return bridge.run(native, tensors, None, [found & wanted for found in sources])

    def _native(self, wanted: set[int]) -> bridge.Native:
        needs = tuple([position in wanted for position in range(len(self._inputs))])
        precision = autocast.default_precision()
        if (needs, precision) not in self._compiled:
            inputs = [
                bridge.Input(shape, DTYPES[dtype], need)
                for (shape, dtype), need in zip(self._inputs, needs, strict=True)
            ]
            self._compiled[needs, precision] = bridge.compiled(
                inputs, self._outputs_of, self._plain, precision, Lowering
            )
        return self._compiled[needs, precision]
