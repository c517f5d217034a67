"""Holding the inputs of a run to what the model declares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fluidc.errors import EnforceNotMet, user_line
from fluidc.onnx.importing.model import Array, Model, Port


def checked_feed(model: Model, feed: Mapping[str, Any]) -> dict[str, Array]:
    """Dense arrays, in the model's order. An input that has a default may be left out."""
    if not isinstance(feed, Mapping):
        raise TypeError(f"input_feed must be a dict of arrays, but is {type(feed).__name__}")
    arrays = {}
    for port in model.graph.inputs:
        if port.name in feed:
            arrays[port.name] = _checked(port, feed[port.name])
        elif port.name not in model.graph.constants:
            raise refusal(f"the input '{port.name}' is missing; it was given {list(feed)!s:.200}")
    if len(arrays) < len(feed):
        unknown = next(name for name in feed if name not in arrays)
        names = [port.name for port in model.inputs]
        raise refusal(f"{model.name} has no input {unknown!r:.80}, only {names!s:.200}")
    return arrays


def refusal(message: str) -> EnforceNotMet:
    return EnforceNotMet(f"{message}\n  at {user_line()}")


def _checked(port: Port, value: Any) -> Array:
    if type(value) is not np.ndarray:
        try:
            # Plain numbers take the declared dtype, but an array keeps its own.
            value = np.asarray(value, None if hasattr(value, "dtype") else port.dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise refusal(f"the input '{port.name}' is not an array: {error!s:.200}") from None
    if value.dtype != port.dtype or not _has_shape(value, port):
        raise refusal(
            f"the input '{port.name}' must be {port.described}, "
            f"but is {value.dtype}{list(value.shape)}"
        )
    flags = value.flags
    return value if flags.c_contiguous and flags.aligned else value.copy()


def _has_shape(value: Array, port: Port) -> bool:
    """As in onnxruntime, what is declared to have no axes takes any."""
    if not port.shape:
        return True
    if value.ndim != len(port.shape):
        return False
    return all(a == b or type(a) is not int for a, b in zip(port.shape, value.shape, strict=True))
