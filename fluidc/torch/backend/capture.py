"""Dynamo's graph as a pure one, for the sizes of one call.

Each distinct call is traced once, so a step that repeats another costs a look-up. A call that the
table lacks stays as it is, for PyTorch: see `sharing.py`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fluidc.errors import NoCompiledForm
from fluidc.torch import modules
from fluidc.torch.backend.calls import Call
from fluidc.torch.backend.effects import Effects, Probe
from fluidc.torch.backend.layers import recurrent_layers
from fluidc.torch.backend.sharing import SharedMemory
from fluidc.torch.graphs.memory import Alias
from fluidc.torch.graphs.nodes import DTYPES, Node
from fluidc.torch.graphs.tracing import Layout, Slot, Trace, found_in, mapped, traced

# Their functions do nothing but call ATen's operations.
_PLAIN_MODULES = {"torch", "torch.functional", "torch.nn.functional", "torch._tensor", "_operator"}
_PLAIN_MODULES |= {"torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._ops.aten"}
_PLAIN_MODULES |= {"torch._C._autograd", "builtins", "einops.einops", "einops.packing"}
# They depend on where a tensor lies, or on its place in autograd's graph.
_NOT_OF_VALUES = {"as_strided", "storage_offset", "data_ptr", "untyped_storage", "requires_grad_"}
_NOT_OF_VALUES |= {"register_hook", "retain_grad", "backward", "grad", "set_", "resize_", "detach_"}
_SIZES = (torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size)


class Captured:
    """Raises NoCompiledForm if the graph must run as it is."""

    def __init__(self, module: fx.GraphModule, arguments: Sequence[Any]) -> None:
        self._module, self._arguments = module, arguments
        self._traces: dict[Hashable, Trace | str] = {}
        self._examples: dict[Hashable, Tensor] = {}
        self._probe = Probe()
        self._foreign: set[Hashable] = set()
        # Which storages are foreign shows only on the way.
        known = None
        while known != self._foreign:
            known = set(self._foreign)
            self._capture(known)
        del self._traces, self._examples, self._probe, self._arguments, self._memory

    def _capture(self, foreign: set[Hashable]) -> None:
        self._memory = memory = SharedMemory(foreign)
        self._has_gradients = torch.is_grad_enabled()
        self.inputs: list[Node] = []
        # The results of the calls that change nothing, and that nothing changes.
        self._repeatable: dict[Hashable, list[Node]] = {}
        # For the nodes, by their first number, the line of the user's that they come from.
        self.origins: list[tuple[int, fx.Node]] = []
        values: dict[fx.Node, Any] = {}
        arguments = iter(self._arguments)
        for node in self._module.graph.nodes:
            given, options = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            memory.begin(node)
            if node.op == "placeholder":
                values[node] = self._input(next(arguments))
            elif node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(self._module)
            elif node.op == "output":
                self._finish(given[0])
            else:
                self.origins.append((memory.graph.count, node))
                values[node] = self._call(node, given, dict(options))

    def _input(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        layout = Layout.of(argument)
        has_gradient = self._has_gradients and argument.requires_grad
        is_weight = isinstance(argument, torch.nn.Parameter)
        node = self._memory.graph.input(layout.shape, layout.dtype, has_gradient, is_weight)
        self.inputs.append(node)
        return self._memory.adopt(node, layout, None, "on an input")

    def _finish(self, returned: Any) -> None:
        memory = self._memory
        if memory.detaches:
            raise NoCompiledForm("it ends with gradients turned off")
        tensors = found_in(Alias, returned)
        self.returned = mapped(lambda tensor: Slot(tensors.index(tensor)), Alias, returned)
        self.results = [*map(memory.real, tensors), *memory.last_effect]
        given = self._module.graph.find_nodes(op="placeholder")
        # The arguments that it writes to. No other may share their memory.
        self.written = [p for p, node in enumerate(given) if (node, 0) in self._foreign]

    def _call(self, node: fx.Node, given: Any, options: dict[str, Any]) -> Any:
        name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
        if node.op == "call_module" or name in _NOT_OF_VALUES or found_in(Tensor, (given, options)):
            raise NoCompiledForm(f"it calls {name}")
        if node.target is operator.getitem and isinstance(given[0], (tuple, list)):
            return given[0][given[1]]
        if node.target is torch._C._set_grad_enabled:
            return self._set_gradients(*given)
        tensors = found_in(Alias, (given, options))
        function = _method(name) if node.op == "call_method" else node.target
        if not tensors and not found_in(Tensor, node.meta.get("example_value")):
            return _without_tensors(node, name, function, given, options)
        slots = iter(map(Slot, range(len(tensors))))
        given, options = mapped(lambda _: next(slots), Alias, (given, options))
        key = node.target, repr((given, options)), *(tensor.layout for tensor in tensors)

        def run(*examples: Tensor) -> Any:
            filled = mapped(lambda slot: examples[slot.number], Slot, (given, options))
            return function(*filled[0], **filled[1])

        try:
            if node.target is modules.layers_in_graph:
                filled = mapped(lambda slot: tensors[slot.number], Slot, given)
                return recurrent_layers(self._memory, *filled)
            if (
                node.op != "call_method"
                and getattr(function, "__module__", "") not in _PLAIN_MODULES
            ):
                raise NoCompiledForm(f"{name} is not supported")
            return self._memory.replay(self._trace(key, run, tensors), tensors)
        except NoCompiledForm as reason:
            self._memory.begin((node, "left"))
            call = Call(function, given, options, str(reason), self._memory.detaches)
            return self._left_to_pytorch(
                key, call, self._probe.effects(key, name, run, tensors), tensors
            )

    def _set_gradients(self, is_on: bool) -> None:
        if is_on and not self._has_gradients:
            raise NoCompiledForm("it turns gradients on")
        self._memory.detaches = self._has_gradients and not is_on

    def _trace(self, key: Hashable, run: Callable[..., Any], tensors: list[Alias]) -> Trace:
        if key not in self._traces:
            try:
                self._traces[key] = traced(
                    run, [self._example(*pair) for pair in enumerate(tensors)]
                )
            except NoCompiledForm as reason:
                self._traces[key] = str(reason)
        trace = self._traces[key]
        if isinstance(trace, str):
            raise NoCompiledForm(trace)
        return trace

    def _example(self, position: int, tensor: Alias) -> Tensor:
        key = position, tensor.layout
        if tensor.layout.dtype not in DTYPES:
            raise NoCompiledForm(f"a tensor is {tensor.layout.dtype}")
        if key not in self._examples:
            with torch.inference_mode():
                self._examples[key] = tensor.layout.zeros()
        return self._examples[key]

    def _left_to_pytorch(
        self, key: Hashable, call: Call, effects: Effects, tensors: list[Alias]
    ) -> Any:
        memory = self._memory
        storages: list[Any] = [tensor.storage for tensor in tensors]
        operands = list(map(memory.real, tensors))
        for position in effects.written:
            self._foreign.add(storages[position].name)
            memory.forget(storages[position])
        is_ordered = effects.is_ordered or any(storage.is_foreign for storage in storages)
        key = key, call.is_without_gradients, *operands
        if key in self._repeatable:
            # As when each step normalises a weight.
            made = list(map(memory.new, self._repeatable[key], effects.layouts))
            return mapped(lambda slot: made[slot.number], Slot, effects.result)
        nodes, made = memory.called(call, operands, effects.layouts, is_ordered), []
        for node, layout, shared in zip(nodes, effects.layouts, effects.shared, strict=True):
            storage = None if shared is None else [*tensors, *made][shared].storage
            made.append(memory.adopt(node, layout, storage, None))
        is_shared = any(each is not None for each in effects.shared)
        if not (is_ordered or is_shared or any(tensor.storage.guard for tensor in made)):
            self._repeatable[key] = nodes
        return mapped(lambda slot: made[slot.number], Slot, effects.result)


@functools.cache
def _method(name: str) -> Callable[..., Any]:
    return lambda owner, *arguments, **options: getattr(owner, name)(*arguments, **options)


def _without_tensors(node: fx.Node, name: str, function: Any, given: Any, options: Any) -> Any:
    """Arithmetic on sizes is done now. Anything else may change PyTorch's settings."""
    if name in ("_log_api_usage_once", "_assert_scalar", "_check", "_check_is_size"):
        return None
    example = node.meta.get("example_value")
    is_arithmetic = getattr(function, "__module__", "") in ("_operator", "math", "builtins")
    if is_arithmetic or name.startswith("sym_") or isinstance(example, _SIZES):
        return function(*given, **options)
    raise NoCompiledForm(f"it calls {name}")
