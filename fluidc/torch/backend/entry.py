"""The function that Dynamo calls with each graph, and the one that it gets back."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils.checkpoint import checkpoint

from fluidc.errors import NoCompiledForm, warn_once
from fluidc.torch import accounts, autocast, obstacles
from fluidc.torch.backend import hooks
from fluidc.torch.backend.calls import spare_copies
from fluidc.torch.backend.capture import Captured
from fluidc.torch.backend.describing import described
from fluidc.torch.backend.rolling import rolled
from fluidc.torch.graphs.programs import Program
from fluidc.torch.graphs.recurrence import Recurrent
from fluidc.torch.graphs.tracing import Slot, mapped

# Where Dynamo leaves sizes open, further sets of them run as they are.
_MOST_VARIANTS = 32
_MOST_LEFT_PER_ROLLED = 4


def compile_graph(module: fx.GraphModule, examples: Sequence[Any], **settings: Any) -> _Compiled:
    if settings:
        raise TypeError(f"the backend fluidc takes no {' and no '.join(settings)}")
    _compile_checkpoints(module)
    return _Compiled(module)


def _compile_checkpoints(module: fx.GraphModule) -> None:
    """Dynamo makes a graph of its own of what `checkpoint` wraps."""
    for node in module.graph.find_nodes(op="call_function", target=tag_activation_checkpoint):
        inner = getattr(module, node.args[0].target)
        if "_checkpoint_context_fn" not in inner.meta:
            node.target, node.args = _checkpointed(compile_graph(inner, ())), node.args[1:]
            module.recompile()


def _checkpointed(function: _Compiled) -> Any:
    def checkpointed(*arguments: Any, **options: Any) -> Any:
        return checkpoint(function, *arguments, **options | {"use_reentrant": False})

    return checkpointed


class _Variant:
    """A graph for one set of sizes."""

    def __init__(self, module: fx.GraphModule, arguments: Sequence[Any]) -> None:
        self.captured = captured = Captured(module, arguments)
        self.rolled = found = rolled(captured.inputs, captured.results)
        self.program = program = Program(found.inputs, found.results, left=found.left)
        spare_copies(program)
        has_layer = any(node.is_a(Recurrent) for node in program.nodes)
        # A loop that is left to PyTorch runs a little faster as Dynamo has listed it.
        is_mostly_left = len(found.left) > _MOST_LEFT_PER_ROLLED * found.replaced
        self.gains = bool(found.replaced or has_layer) and not is_mostly_left

    def suits(self, arguments: Sequence[Any]) -> bool:
        """A write to one argument must not reach another."""
        if not self.captured.written:
            return True
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        return all(
            sum(torch._C._is_alias_of(arguments[position], x) for x in tensors) == 1
            for position in self.captured.written
        )

    def __call__(self, arguments: Sequence[Any]) -> Any:
        results = self.program([x for x in arguments if isinstance(x, Tensor)])
        return mapped(lambda slot: results[slot.number], Slot, self.captured.returned)


class _Compiled:
    """It compiles in its first call, when the sizes are known."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module, self._lock = module, threading.Lock()
        self._variants: dict[Hashable, _Variant | None] = {}
        # Dynamo's guards fix all else about the arguments.
        self._open = [
            position
            for position, node in enumerate(module.graph.find_nodes(op="placeholder"))
            if not _is_static(node.meta.get("example_value"))
        ]

    def __call__(self, *arguments: Any) -> Any:
        if obstacles.of_context():
            results = None
        elif autocast.is_on():
            results = self._under_autocast(arguments)
        else:
            variant = self._variant_for(arguments)
            results = variant and variant(arguments)
        return self._module.forward(*arguments) if results is None else results

    def _variant_for(self, arguments: Sequence[Any]) -> _Variant | None:
        key = torch.is_grad_enabled(), *[_sizes_of(arguments[position]) for position in self._open]
        if key not in self._variants and len(self._variants) < _MOST_VARIANTS:
            with self._lock:
                if key not in self._variants:
                    self._variants[key] = self._compile(arguments)
        variant = self._variants.get(key)
        return variant if variant is not None and variant.suits(arguments) else None

    def _under_autocast(self, arguments: Sequence[Any]) -> Any:
        """In float32, with rounded factors. The results get the dtypes that Dynamo has found."""
        wide = autocast.widened(arguments)
        with autocast.set_aside():
            variant = self._variant_for(wide)
            if variant is None or any(
                wide[p] is not arguments[p] for p in variant.captured.written
            ):
                return None
            results = variant(wide)
        pairs = zip(results, self._module.graph.find_nodes(op="output")[0].args[0], strict=True)
        return tuple(
            x.to(node.meta["example_value"].dtype) if isinstance(x, Tensor) else x
            for x, node in pairs
        )

    def _compile(self, arguments: Sequence[Any]) -> _Variant | None:
        try:
            for argument in arguments:
                is_number = isinstance(argument, int | float)
                if not is_number and (reason := obstacles.of_storage(argument)):
                    raise NoCompiledForm(reason)
            with _without_collection():
                variant = _Variant(self._module, arguments)
        except Exception as error:
            if not isinstance(error, NoCompiledForm):
                warn_once(f"the backend fluidc leaves a graph to PyTorch, after {error!r:.200}")
            lines = [f"on PyTorch, because {error}"]
            accounts.add(self, arguments, lambda: lines)
            return None
        program = variant.program if variant.gains else None
        describe = described(variant.captured.origins, variant.rolled.verdicts, program)
        accounts.add(self, arguments, describe)
        return variant if variant.gains else None


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Nearly all new objects are nodes that live on. Looking for garbage would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _is_static(example: Any) -> bool:
    return isinstance(example, Tensor) and all(
        type(size) is int for size in (*example.shape, *example.stride())
    )


def _sizes_of(argument: Any) -> Hashable:
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride()
    return argument if isinstance(argument, int | float) else None


hooks.install(compile_graph)
