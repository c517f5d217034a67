"""What a call that stays with PyTorch returns and changes, found by running it on fake tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from fluidc.errors import NoCompiledForm
from fluidc.torch.dispatch import OperatorMode
from fluidc.torch.graphs.memory import Alias
from fluidc.torch.graphs.tracing import Layout, Slot, found_in, mapped


class Effects(NamedTuple):
    # With a slot for each tensor.
    result: Any
    layouts: list[Layout]
    # For each of those: the first argument or earlier result whose memory it shares, or None.
    shared: list[int | None]
    # The positions of the arguments that it writes to.
    written: list[int]
    # Whether it must keep its place among such calls, even if nothing reads its result.
    is_ordered: bool


class _Watch(OperatorMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.is_pure = True
        # Their schemas do not say that they are written to.
        self.statistics: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_known = isinstance(func, torch._ops.OpOverload) and func.namespace in ("aten", "prim")
        self.is_pure &= is_known and torch.Tag.nondeterministic_seeded not in func.tags
        if is_known:
            named = dict(zip((each.name for each in func._schema.arguments), args, strict=False))
            if named.get("training", True):
                self.statistics += found_in(
                    Tensor, [named.get("running_mean"), named.get("running_var")]
                )
        return func(*args, **(kwargs or {}))


class Probe:
    def __init__(self) -> None:
        self._known: dict[Hashable, Effects] = {}
        self._mode = FakeTensorMode()

    def effects(
        self, key: Hashable, name: str, function: Callable[..., Any], tensors: Sequence[Alias]
    ) -> Effects:
        if key not in self._known:
            self._known[key] = self._run(name, function, [tensor.layout for tensor in tensors])
        return self._known[key]

    def _run(self, name: str, function: Callable[..., Any], layouts: list[Layout]) -> Effects:
        watch = _Watch()
        try:
            with torch.inference_mode(False), torch.no_grad(), self._mode:
                given = [
                    torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
                    for shape, strides, dtype in layouts
                ]
                with watch:
                    result = function(*given)
        except Exception as error:
            raise NoCompiledForm(f"only the data can tell what {name} gives") from error
        made = found_in(Tensor, result)
        if list(map(Layout.of, given)) != layouts:
            raise NoCompiledForm(f"{name} changes the shape of a tensor in place")
        if any(not x.is_cpu or x.layout != torch.strided for x in made):
            raise NoCompiledForm(f"{name} gives a tensor that is not dense, or not on the CPU")
        written = [
            position
            for position, x in enumerate(given)
            if x._version or any(torch._C._is_alias_of(x, other) for other in watch.statistics)
        ]
        if name == "instance_norm":
            # It updates its running statistics through copies.
            written = list(range(1, len(given)))
        shared = [
            next(
                (
                    p
                    for p, other in enumerate(given + made[:count])
                    if torch._C._is_alias_of(x, other)
                ),
                None,
            )
            for count, x in enumerate(made)
        ]
        slots = map(Slot, itertools.count())
        result = mapped(lambda _: next(slots), Tensor, result)
        is_ordered = bool(written) or not made or not watch.is_pure
        return Effects(result, list(map(Layout.of, made)), shared, written, is_ordered)
