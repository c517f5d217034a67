"""The inputs and outputs of a predictor's `zero_copy_run`, which threads can share."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fluidc.fluid_api.compat.predictor_tensors import PaddleDType, paddle_dtype
from fluidc.fluid_api.execution.tensor import LoDTensor
from fluidc.graph_compiler.ops.values import Array


@dataclass(slots=True)
class _Content:
    """What one thread has put into a tensor. It is replaced, and never changed in place."""

    tensor: LoDTensor
    # The thread that has run with this input, or copied this output out.
    taker: int | None = None


class _Own(threading.local):
    content: _Content | None = None


class ZeroCopyTensor:
    """One input or output of `zero_copy_run`.

    A thread runs with the inputs that it has set, and reads the outputs of its own run. One that
    has done neither sees the latest values, so one thread can also hand its work to another.
    """

    def __init__(self, outputs: Sequence["ZeroCopyTensor"] = ()) -> None:
        self._latest, self._own = _Content(LoDTensor()), _Own()
        self._outputs = outputs
        self._reserved_shape = [0]

    def __getstate__(self) -> dict[str, Any]:
        return {"_tensor": self._seen().tensor, "outputs": self._outputs}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ZeroCopyTensor.__init__(self, state.get("outputs", ()))
        self._latest = _Content(state["_tensor"])

    def _seen(self) -> _Content:
        own = self._own.content
        if own is None or own.taker not in (None, threading.get_ident()):
            return self._latest
        return own

    def _put(self, tensor: LoDTensor) -> None:
        self._own.content = self._latest = _Content(tensor)
        for output in self._outputs:
            # This thread now waits for a new result, whichever thread computes it.
            output._own.content = None

    def _take_input(self) -> LoDTensor:
        content, self._own.content = self._seen(), None
        content.taker = threading.get_ident()
        return content.tensor

    def reshape(self, shape: Sequence[int]) -> None:
        """Give the tensor a shape. `copy_from_cpu` then takes its array's, as in Paddle."""
        tensor = self._seen().tensor.sharing_values()
        fits = tensor.array is not None and tensor.array.size == math.prod(shape)
        tensor.array = tensor.array.reshape(shape) if fits else None
        self._reserved_shape = list(shape)
        self._put(tensor)

    def copy_from_cpu(self, array: Any) -> None:
        """Copy an array in, with its shape and dtype."""
        tensor = self._seen().tensor.sharing_values()
        tensor.set(array)
        self._put(tensor)

    def set_lod(self, lod: Sequence[Sequence[int]]) -> None:
        """Set the offsets at which sequences start, per level: `[[0, 2, 5]]`."""
        tensor = self._seen().tensor.sharing_values()
        tensor.set_lod(lod)
        self._put(tensor)

    def copy_to_cpu(self) -> Array:
        """A copy of the values, as an array."""
        content = self._seen()
        if content.tensor.array is None:
            raise ValueError(
                "the tensor has no value yet: call copy_from_cpu, or run the predictor"
            )
        if content is not self._latest and content.taker is not None:
            raise RuntimeError(
                "this thread has read its own result already, and another thread has run the "
                "predictor since. Give each thread a clone()"
            )
        if not self._outputs:
            content.taker = threading.get_ident()
        return np.array(content.tensor.array)

    def lod(self) -> list[list[int]]:
        return self._seen().tensor.lod()

    def shape(self) -> list[int]:
        tensor = self._seen().tensor
        return list(self._reserved_shape) if tensor.array is None else tensor.shape()

    def type(self) -> PaddleDType:
        array = self._seen().tensor.array
        return PaddleDType.FLOAT32 if array is None else paddle_dtype(array)
