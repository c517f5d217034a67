"""What one real step of a user's cell asks of PyTorch.

The cell runs as in a loop, on its own parameters, and a mode notes its calls. A tensor is *varying*
if it comes from the step's input or state. Any other that meets a varying one is *fixed*: a weight,
a global, or something that PyTorch has just computed from those, with its gradient. For

    torch.tanh(x + h @ (self.w * self.mask))

the record is `v2 = v1 @ f0; v3 = v0 + v2; v4 = tanh(v3)`. It holds no tensor, and each call of
`scan` makes it anew, so nothing that the cell reads can be stale.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from fluidc.torch import autocast, obstacles
from fluidc.torch.dispatch import OperatorMode, is_random, written_by

# What may be asked of a varying tensor, since the answer is the same in every step.
_METADATA = {"size", "shape", "dim", "ndim", "ndimension", "numel", "nelement", "__len__"}
_METADATA |= {"dtype", "device", "layout", "is_floating_point", "is_complex", "requires_grad"}
_METADATA |= {"is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "is_quantized"}
_PER_STEP = {"register_hook", "retain_grad", "backward", "grad", "__set__"}
_DRAWING = {"rand", "randn", "rand_like", "randn_like", "bernoulli", "normal"}
_CONSTANTS = {bool, int, str, type(None), type(...)}
_CONSTANTS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
# An argument that can be hashed and compared: a tag, and a number, a constant or further forms.
Form = tuple[Any, Any]


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Form
    options: tuple[tuple[str, Form], ...]
    # Whether the cell had turned gradients off.
    detaches: bool
    # The positions, among its results, of those that are new varying tensors.
    made: tuple[int, ...]


class Record(NamedTuple):
    """The calls that take a varying tensor, and the step's results."""

    calls: tuple[Call, ...]
    results: tuple[Form, ...]

    def replay(self, given: Sequence[Tensor], fixed: Sequence[Tensor]) -> list[Tensor]:
        """The same step for other tensors, without the user's code."""
        sources = {"varying": list(given), "fixed": list(fixed)}
        for call in self.calls:
            arguments = _value(call.arguments, sources)
            options = {name: _value(form, sources) for name, form in call.options}
            if call.detaches:
                arguments, options = pytree.tree_map_only(
                    Tensor, Tensor.detach, (arguments, options)
                )
            results = _as_sequence(call.function(*arguments, **options))
            for position in call.made:
                # Whether `contiguous` copies depends on strides, which may differ here.
                is_old = any(results[position] is argument for argument in arguments)
                sources["varying"].append(
                    results[position].clone() if is_old else results[position]
                )
        return [_value(form, sources) for form in self.results]


def _value(form: Form, sources: dict[str, list[Tensor]]) -> Any:
    tag, content = form
    if tag in sources:
        return sources[tag][content]
    if tag is float:
        return float.fromhex(content)
    if tag in (list, tuple, slice):
        parts = [_value(part, sources) for part in content]
        return slice(*parts) if tag is slice else tag(parts)
    return content


def _as_sequence(result: Any) -> Sequence[Any]:
    return result if isinstance(result, (tuple, list)) else (result,)


class Recorder(TorchFunctionMode):
    """It never changes or stops the step, so a Python loop can go on from there."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        super().__init__()
        self.fixed: list[Tensor] = []
        # The calls that take no varying tensor, without their tensors.
        self.fixed_calls: list[object] = []
        # Why the record does not stand for the step.
        self.refusal: str | None = None
        # The tensors of the call that is running, or None between calls.
        self.running: list[Tensor] | None = None
        # Whether that call makes a new tensor of random numbers, which varies too.
        self.is_drawing = False
        self._calls: list[Call] = []
        # The list keeps them alive, so that an id stands for one tensor.
        self._varying = list(given)
        self._varying_ids = {id(tensor): number for number, tensor in enumerate(given)}
        self._addresses: list[int | None] = []
        self._fixed_ids: dict[int, int] = {}
        self._has_gradients = torch.is_grad_enabled()
        self._autocast_dtype = autocast.current_dtype()

    def record(self, results: Sequence[Tensor]) -> Record:
        return Record(tuple(self._calls), tuple(self._form(result, True) for result in results))

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def is_varying(self, tensors: Sequence[Tensor]) -> bool:
        return not self._varying_ids.keys().isdisjoint(map(id, tensors))

    def has_disguised(self, tensors: Sequence[Tensor]) -> bool:
        """Whether one was made from a varying tensor unseen, as `Variable(h)` is."""
        self._addresses += map(_address, self._varying[len(self._addresses) :])
        others = (_address(tensor) for tensor in tensors if id(tensor) not in self._varying_ids)
        return any(address and address in self._addresses for address in others)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        self.running = tensors = _tensors_among((*args, *kwargs.values()))
        self.is_drawing = _draws(name, args, kwargs)
        try:
            result = func(*args, **kwargs)
        finally:
            self.running = None
        if name == "__get__":
            name = func.__self__.__name__
        if name in _METADATA:
            return result
        if name in _PER_STEP:
            action = "sets a tensor's attribute" if name == "__set__" else f"calls {name}"
            self.refuse(f"it {action}, which must happen in every step")
        is_varying = self.is_varying(tensors) or self.is_drawing
        arguments = self._form(args, is_varying)
        options = tuple([(key, self._form(value, is_varying)) for key, value in kwargs.items()])
        if is_varying:
            function = Tensor.detach if name == "data" else func
            detaches = self._has_gradients and not torch.is_grad_enabled()
            self._check(name, func, args, result)
            if detaches and (name.endswith("_") or kwargs.get("inplace")):
                self.refuse(f"{name} is not supported under no_grad")
            self._calls.append(Call(function, arguments, options, detaches, self._made(result)))
        else:
            self.fixed_calls.append((func, arguments, options))
        return result

    def _check(self, name: str, function: Any, arguments: Sequence[Any], result: Any) -> None:
        if name == "__setitem__":
            if not self.is_varying(arguments[:1]):
                self.refuse("it assigns to a part of a tensor that is not made from x or the state")
        elif not all(isinstance(part, Tensor) for part in _as_sequence(result)):
            self.refuse(f"it takes a tensor's value into Python, with {name}")
        if reason := obstacles.of_transforms():
            self.refuse(f"{reason} inside it")
        if autocast.current_dtype() != self._autocast_dtype:
            self.refuse(f"autocast is {'on' if autocast.current_dtype() else 'off'} inside it")
        # PyTorch turns this off inside the `forward` of a Function, but not under `no_grad`.
        if self._has_gradients and not torch._C._is_fwd_grad_enabled():
            self.refuse("it calls an autograd.Function, which has a backward of its own")
        if (getattr(function, "__module__", None) or "torch").partition(".")[0] != "torch":
            self.refuse(f"{name} is not supported")

    def _made(self, result: Any) -> tuple[int, ...]:
        made = []
        for position, part in enumerate(_as_sequence(result)):
            is_known = id(part) in self._varying_ids or id(part) in self._fixed_ids
            if isinstance(part, Tensor) and not is_known:
                self._varying_ids[id(part)] = len(self._varying)
                self._varying.append(part)
                made.append(position)
        return tuple(made)

    def _form(self, value: Any, is_varying: bool) -> Form:
        kind = type(value)
        if kind in _CONSTANTS:
            return kind, value
        if isinstance(value, Tensor):
            return self._tensor_form(value) if is_varying else ("tensor", None)
        if isinstance(value, float):
            # As text, NaN equals itself, and -0.0 differs from 0.0.
            return float, value.hex()
        if isinstance(value, (tuple, list)):
            parts = tuple([self._form(part, is_varying) for part in value])
            return list if isinstance(value, list) else tuple, parts
        if kind is slice:
            return slice, self._form((value.start, value.stop, value.step), is_varying)[1]
        if isinstance(value, (np.integer, np.float32, np.float16, np.bool_)):
            return self._form(value.item(), is_varying)
        if is_varying:
            self.refuse(f"it gives PyTorch a {kind.__name__}")
        return "other", kind

    def _tensor_form(self, tensor: Tensor) -> Form:
        if id(tensor) in self._varying_ids:
            return "varying", self._varying_ids[id(tensor)]
        if id(tensor) not in self._fixed_ids:
            self._fixed_ids[id(tensor)] = len(self.fixed)
            self.fixed.append(tensor)
        return "fixed", self._fixed_ids[id(tensor)]


def _draws(name: str, arguments: Sequence[Any], options: dict[str, Any]) -> bool:
    if name == "dropout":
        return len(arguments) == 1 and bool(options.get("training") and not options.get("inplace"))
    return name in _DRAWING


def _tensors_among(values: Sequence[Any]) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (tuple, list)):
            tensors += _tensors_among(value)
        elif type(value) is slice:
            tensors += _tensors_among((value.start, value.stop, value.step))
    return tensors


def _address(tensor: Tensor) -> int | None:
    return None if obstacles.of_storage(tensor) else tensor.data_ptr()


class Audit(OperatorMode):
    """Looks below a recorder's calls, for what makes a fixed tensor differ from step to step."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recorder = kwargs or {}, self._recorder
        name = func.overloadpacket.__name__
        if recorder.running is None:
            # `from_numpy` announces its result so.
            if name != "lift_fresh":
                recorder.refuse(f"it reaches {name} from TorchScript, C++ or an autograd.Function")
        elif recorder.has_disguised(recorder.running):
            recorder.refuse("it wraps a tensor anew, as Variable and Parameter do")
        elif not (recorder.is_drawing or recorder.is_varying(recorder.running)):
            if is_random(func, args):
                recorder.refuse(f"it draws random numbers, with {name}")
            targets = _tensors_among(written_by(func, args, kwargs))
            if any(torch._C._is_alias_of(a, b) for a in targets for b in recorder.running):
                recorder.refuse(f"it changes a tensor in place, with {name}")
        return func(*args, **kwargs)


def saving_as_usual() -> contextlib.AbstractContextManager[Any]:
    """Hides recorded steps from saved-tensor hooks. `checkpoint` counts what a call saves."""
    if not torch.is_grad_enabled() or not torch._C._autograd._saved_tensors_hooks_is_enabled():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: Tensor) -> tuple[Tensor, int]:
    with torch._C.DisableTorchFunction():
        return tensor.detach(), tensor._version


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    tensor, version = packed
    # PyTorch checks this only where there is no hook.
    if tensor._version != version:
        raise RuntimeError(
            f"scan: a tensor of {list(tensor.shape)} that is needed for gradient computation "
            "has been modified by an inplace operation"
        )
    return tensor
