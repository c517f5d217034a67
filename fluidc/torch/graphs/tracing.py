"""One call of PyTorch's as the ATen operations of the table, found by running it on zeros.

Whatever is not in the table is decomposed by PyTorch. Unlike `make_fx`, this patches nothing that
another thread could be using, and imports nothing that takes seconds.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from fluidc.errors import NoCompiledForm
from fluidc.torch.dispatch import OperatorMode
from fluidc.torch.graphs.nodes import DTYPES, Shape
from fluidc.torch.graphs.operations import OPERATIONS, VIEWS

aten = torch.ops.aten
# PyTorch has kernels for these. Their decompositions have the same gradients.
_DECOMPOSED = {"addcdiv", "mse_loss", "smooth_l1_loss", "huber_loss"}
# They have no tensor among their arguments, and their result is kept as a constant.
_COUNTING = {"arange", "linspace", "eye", "lift_fresh"}
_LARGEST_CONSTANT = 1 << 20


class Layout(NamedTuple):
    """All that PyTorch's choice between a view and a copy can depend on."""

    shape: Shape
    strides: Shape
    dtype: Any

    @staticmethod
    def of(tensor: Tensor) -> Layout:
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @staticmethod
    def dense(shape: Sequence[int], dtype: Any) -> Layout:
        return Layout.of(torch.empty(shape, dtype=dtype, device="meta"))

    def zeros(self) -> Tensor:
        pairs = zip(self.shape, self.strides, strict=True)
        size = 1 + sum(max(size - 1, 0) * stride for size, stride in pairs)
        return torch.zeros(size, dtype=self.dtype, device="cpu").as_strided(*self[:2])


class Slot(NamedTuple):
    """Stands for a tensor of a trace: the given ones come first, and then each result."""

    number: int


class Operation(NamedTuple):
    # An ATen overload; or for a constant, its array.
    function: Any
    # Its key in the table, which has no last underscore unless only that form exists.
    name: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    results: list[Layout]
    is_in_place: bool = False


class Trace(NamedTuple):
    operations: list[Operation]
    result: Any


def mapped(function: Callable[[Any], Any], kind: Any, value: Any) -> Any:
    """`value`, with `function` applied to whatever is of this kind in it."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, Slot):
        return value
    if isinstance(value, list):
        return [mapped(function, kind, part) for part in value]
    if isinstance(value, tuple):
        parts = [mapped(function, kind, part) for part in value]
        is_named = type(value).__module__ == "torch.return_types"
        return type(value)(parts) if is_named or isinstance(value, torch.Size) else tuple(parts)
    if isinstance(value, dict):
        return {key: mapped(function, kind, part) for key, part in value.items()}
    if isinstance(value, slice):
        return slice(*mapped(function, kind, (value.start, value.stop, value.step)))
    return value


def found_in(kind: Any, value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, kind, value)
    return found


def traced(function: Callable[..., Any], examples: Sequence[Tensor]) -> Trace:
    """It may write to the examples, which were made in inference mode, but draws no numbers."""
    tracer = _Tracer(examples)
    # Without autograd, operators such as `linear` and `gru_cell` arrive whole.
    with torch.inference_mode(), torch.autocast("cpu", enabled=False):
        try:
            with tracer:
                result = function(*examples)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            raise NoCompiledForm(f"it cannot be traced: {error!s:.120}") from None
    return Trace(tracer.operations, mapped(tracer.slot_of, Tensor, result))


def _key_of(function: Any) -> tuple[str | None, bool]:
    """Its name in the table, if it is there, and whether it writes to its first argument."""
    name, overload = function.overloadpacket.__name__, function._overloadname
    is_in_place = name.endswith("_") and not name.endswith("__")
    if any(argument.is_out for argument in function._schema.arguments):
        return None, False
    if name in VIEWS:
        return name, False
    options = (name, f"{name}.{overload}", name.removesuffix("_"))
    return next((key for key in options if key in OPERATIONS), None), is_in_place


class _Tracer(OperatorMode):
    def __init__(self, examples: Sequence[Tensor]) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        # The lists keep them alive, so that an id stands for one tensor.
        self._tensors = list(examples)
        self._copies: list[Tensor] = []
        self._just_made: Tensor | None = None
        self._slots = {id(tensor): Slot(number) for number, tensor in enumerate(examples)}

    def slot_of(self, tensor: Tensor) -> Slot:
        if id(tensor) not in self._slots:
            raise NoCompiledForm("one of its functions makes a tensor of its own")
        return self._slots[id(tensor)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.namespace != "aten":
            raise NoCompiledForm(f"{name} is not supported")
        if kwargs.pop("generator", None) is not None:
            raise NoCompiledForm(f"{name} is not supported with a generator of its own")
        if name in _COUNTING:
            return self._constant(func(*args, **kwargs))
        if name in ("detach", "detach_") and args[0] is self._just_made:
            # PyTorch's factories do this to their result, since the trace refers to it too.
            result, self._just_made = func(*args), None
            self._slots[id(result)] = self.slot_of(args[0])
            self._copies.append(result)
            return result
        key, is_in_place = _key_of(func)
        if key is None or (key == "dropout" and not (args[1] and args[2])):
            return self._decomposed(name, func, args, kwargs)
        if key == "index" and any(ids.dtype == torch.bool for ids in found_in(Tensor, args[1])):
            raise NoCompiledForm("index is not supported with a mask")
        arguments, options = mapped(self.slot_of, Tensor, (args, kwargs))
        if torch.Tag.nondeterministic_seeded in func.tags:
            with torch.random.fork_rng(devices=[]):
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        if not is_in_place and key not in VIEWS and any(result is each for each in args):
            # PyTorch gives the tensor itself, as dropout may.
            return result
        layouts = [] if is_in_place else self._bind(name, found_in(Tensor, result))
        is_factory = any(each.name == "pin_memory" for each in func._schema.arguments)
        self._just_made = result if is_factory and key != "_to_copy" else None
        self.operations.append(Operation(func, key, arguments, options, layouts, is_in_place))
        return result

    def _bind(self, name: str, tensors: list[Tensor]) -> list[Layout]:
        for tensor in tensors:
            if tensor.dtype not in DTYPES or not tensor.is_cpu or tensor.layout != torch.strided:
                raise NoCompiledForm(f"{name} is not supported: its result is {tensor.type()}")
            self._slots[id(tensor)] = Slot(len(self._tensors))
            self._tensors.append(tensor)
        return list(map(Layout.of, tensors))

    def _constant(self, tensor: Tensor) -> Tensor:
        layouts = self._bind("a constant", [tensor])
        if tensor.numel() > _LARGEST_CONSTANT:
            raise NoCompiledForm("it makes a large constant")
        self.operations.append(Operation(tensor.numpy().copy(), "constant", (), {}, layouts))
        self._just_made = tensor
        return tensor

    def _decomposed(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        with self:
            if name.removeprefix("unsafe_") in ("split", "split_with_sizes", "unbind"):
                return _pieces(name, *args, **kwargs)
            if name in _DECOMPOSED and func in decomposition_table:
                return decomposition_table[func](*args, **kwargs)
            composite = torch._C.DispatchKey.CompositeImplicitAutograd
            if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), composite):
                return func._op_dk(composite, *args, **kwargs)
        raise NoCompiledForm(f"{name} is not supported")


def _pieces(name: str, x: Tensor, *arguments: Any, dim: int = 0) -> list[Tensor]:
    """Each is a view of its own, which a loop reads as it would read `x[t]`."""
    if name == "unbind":
        dim = arguments[0] if arguments else dim
        return [x.select(dim, position) for position in range(x.shape[dim])]
    sizes, dim = (*arguments, dim)[:2]
    if isinstance(sizes, int):
        whole, rest = divmod(x.shape[dim], sizes)
        sizes = [sizes] * whole + [rest] * bool(rest)
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [aten.slice.Tensor(x, dim, start, end) for start, end in edges]
