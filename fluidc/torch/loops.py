"""Taking a step over a sequence in Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


class PythonLoop:
    """Its steps can be taken one by one. `steps` are the inputs, and `states` the first states."""

    def __init__(
        self, steps: list[Tensor], states: list[Tensor], lengths: Tensor | None, reverse: bool
    ) -> None:
        self.steps, self.states, self.lengths, self.reverse = steps, states, lengths, bool(reverse)
        self.count = steps[0].shape[0]
        self._current = states
        self._outputs: list[Any] = []

    def next_arguments(self, unbound: Sequence[Any] = ()) -> tuple[list[Tensor], list[Tensor]]:
        x = [sequence[self._time()] for sequence in unbound or self.steps]
        if self.lengths is not None:
            x = list(map(self._where_running, x, self._stand_ins))
        # A state may also be an output, another state or a weight, and a cell may write to it.
        return x, [state.clone() for state in self._current]

    def accept(self, output: Any, new: list[Tensor]) -> None:
        """The results of the step that got `next_arguments`."""
        if self.lengths is not None:
            output = pytree.tree_map(self._where_running, output)
            new = list(map(self._where_running, new, self._current))
        self._current = new
        self._outputs.append(output)

    def finish(self, step: Callable[..., Any]) -> tuple[Any, list[Tensor]]:
        """Take the remaining steps, and return all outputs and the last states."""
        # The gradient of each single index would be as large as the whole input.
        unbound = [sequence.unbind() for sequence in self.steps]
        while len(self._outputs) < self.count:
            self.accept(*step(*self.next_arguments(unbound)))
        outputs = self._outputs[::-1] if self.reverse else self._outputs
        return pytree.tree_map(lambda *parts: torch.stack(parts), *outputs), self._current

    def _time(self) -> int:
        return self.count - 1 - len(self._outputs) if self.reverse else len(self._outputs)

    @functools.cached_property
    def _stand_ins(self) -> list[Tensor]:
        """Real inputs in place of padding, on which a NaN could arise and reach a gradient."""
        assert self.lengths is not None
        rows = torch.arange(len(self.lengths), device="cpu")
        rows = torch.where(self.lengths > 0, rows, self.lengths.argmax())
        return [sequence[0].detach()[rows].nan_to_num() for sequence in self.steps]

    def _where_running(self, new: Tensor, old: Tensor | None = None) -> Tensor:
        assert self.lengths is not None
        if new.shape[:1] != self.lengths.shape:
            raise ValueError(
                f"with lengths, each output needs {len(self.lengths)} rows, as the inputs have, "
                f"but one is {list(new.shape)}"
            )
        running = self.lengths.to(new.device) > self._time()
        mask = running.reshape(-1, *[1] * (new.dim() - 1))
        return torch.where(mask, new, new.new_zeros(()) if old is None else old)
