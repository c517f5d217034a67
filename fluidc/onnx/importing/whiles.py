"""A Loop as the engine's `while_loop`, which carries its states and the number of its step."""

import functools

import numpy as np

from fluidc.onnx.importing.building import Tensor, dtype_of, rank, shape_of
from fluidc.onnx.importing.loop_bodies import Changes, Ending, LoopBody, changed_axes
from fluidc.onnx.importing.scanning import unwrapped, wrapped
from fluidc.onnx.importing.sizes import Count, size
from fluidc.onnx.importing.views import END, reshaped, with_rank
from fluidc.runtime.dimensions import is_static


class While:
    def __init__(self, body: LoopBody, limits: list[Count], decides: bool) -> None:
        """It takes at most the least of `limits` steps. If it `decides`, its body may end it."""
        self._body, self._build, self._decides = body, body.build, decides
        self._limits = [n for n in limits if not (isinstance(n, int) and n >= END)]
        initial = [body.initial[position] for position in body.states]
        self._are_scalar = [not rank(x) for x in initial]
        self._first = wrapped(initial, self._are_scalar)
        self._zero = body.build.constant([0], np.int64)
        self._stack_count = len(body.results) - len(initial)
        # The (position, axis) of each size that a step changes. Trying a step finds them.
        self._changing: set[tuple[int, int]] = set()
        self._items: list[Tensor] = []

    def ending(self, starts: Tensor) -> Ending:
        begins, count = self._goes_on(self._zero, [starts]), len(self._first)
        is_sure = begins.constant is not None and begins.constant.all()
        if is_sure or not self._stack_count:
            results = self._looped(begins)
        else:
            # The engine's loop needs a step to know the shapes of its stacks.
            results = self._build.branch(begins, lambda: self._looped(begins), self._skipped)
        finals = unwrapped(self._with_kept_sizes(results[:count]), self._are_scalar)
        stacks = unwrapped(results[count + 1 :], [not rank(item) for item in self._items])
        return finals, stacks, results[count]

    def _goes_on(self, number: Tensor, conditions: list[Tensor]) -> Tensor:
        conditions = conditions + [number < limit for limit in self._limits]
        return functools.reduce(functools.partial(self._build, "logical_and"), conditions)

    def _looped(self, begins: Tensor) -> list[Tensor]:
        carried = [*self._first, self._zero]
        while True:
            changing = sorted({position for position, _ in self._changing})
            try:
                return self._build.while_loop(
                    begins, self._step, carried, changing, self._stack_count
                )
            except Changes as changes:
                self._changing.update(changes.args)
                # The builder gives a value that changes new names for all its sizes.
                for position, _ in changes.args:
                    named = [
                        a for a, n in enumerate(self._first[position].shape) if not is_static(n)
                    ]
                    self._changing.update((position, axis) for axis in named)

    def _skipped(self) -> list[Tensor]:
        empties = []
        for item in self._items:
            shape = [n if is_static(n) else 0 for n in shape_of(item) or [1]]
            empties.append(self._build.constant(np.zeros([0, *shape]), dtype_of(item)))
        return [*self._first, self._zero, *empties]

    def _step(self, carried: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        body, old, number = self._body, self._with_kept_sizes(carried[:-1]), carried[-1]
        names = [*body.results, body.goes_on] if self._decides else body.results
        results = body.step(body.counted(number), unwrapped(old, self._are_scalar), names)
        conditions = [reshaped(results.pop(), [1])] if self._decides else []
        new, self._items = wrapped(results[: len(old)], self._are_scalar), results[len(old) :]
        if further := changed_axes(old, new) - self._changing:
            raise Changes(*further)
        following, vectors = number + 1, [with_rank(item, 1) for item in self._items]
        return [*new, following, *vectors], self._goes_on(following, conditions)

    def _with_kept_sizes(self, states: list[Tensor]) -> list[Tensor]:
        """With the static sizes that no step changes, which the builder may have forgotten."""
        found = []
        for position, (x, first) in enumerate(zip(states, self._first, strict=True)):
            kept = [
                axis
                for axis, length in enumerate(first.shape)
                if is_static(length) and (position, axis) not in self._changing
            ]
            if not all(is_static(x.shape[axis]) for axis in kept):
                x = reshaped(x, [size(first if a in kept else x, a) for a in range(rank(x))])
            found.append(x)
        return found
