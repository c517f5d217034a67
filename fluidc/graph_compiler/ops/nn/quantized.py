"""Weights that are stored in 8 bits: `weight = code * scale`."""

import functools
from typing import NamedTuple

import numpy as np

from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sequence.lod_recurrent import gru_weights
from fluidc.graph_compiler.ops.values import Array, describe
from fluidc.runtime.derived import derived, is_frozen

VERSION = 1


class Layout(NamedTuple):
    """Which weights share a scale: those that a product adds up, or a lookup reads."""

    lines: str
    # Whether products with it are in 8 bits too.
    is_multiplied: bool


def _lines(weight: Array, lines: str) -> list[Array]:
    """Views whose columns each have one scale."""
    if lines == "rows" and weight.ndim > 1:
        return [weight.reshape(len(weight), -1).T]
    if lines == "columns" and weight.ndim == 2:
        return [weight]
    if lines == "gru" and weight.shape == (len(weight), 3 * len(weight)):
        return list(gru_weights(weight))
    raise ValueError(f"{describe(weight)} has no lines of the kind '{lines}'")


def quantize(weight: Array, layout: Layout) -> tuple[Array, Array] | None:
    """The codes and the scales; None if they could not stand for it."""
    # Products take codes up to 64: see `_kernels/c/int8.h`.
    levels = 64.49 if layout.is_multiplied else 127
    codes, scales = np.empty(weight.shape, np.int8), []
    for columns, coded in zip(
        _lines(weight, layout.lines), _lines(codes, layout.lines), strict=True
    ):
        largest = np.abs(columns).max(0)
        if not (largest < 1e30).all():
            return None
        scales.append(np.maximum(largest / levels, np.finfo(np.float32).tiny))
        coded[...] = np.rint(columns / scales[-1])
    return codes, np.concatenate(scales)


def _decoded(codes: Array, scales: Array, lines: str) -> Array:
    weight = codes.astype(np.float32, order="C")
    parts = _lines(weight, lines)
    widths = np.cumsum([columns.shape[1] for columns in parts])
    if (codes.dtype, scales.dtype, scales.shape) != (np.int8, np.float32, (widths[-1],)):
        raise ValueError(f"expected int8 codes and {widths[-1]} float32 scales")
    for columns, own in zip(parts, np.split(scales, widths[:-1]), strict=True):
        columns *= own
    return weight


@operator("dequantize_weight", "Codes Scales", infer=lambda codes: Spec(codes.shape, "float32"))
def dequantize_weight(
    codes: Array, scales: Array, *, version: int, lines: str, is_multiplied: bool
) -> Array:
    """It is computed once. Any operator can read it; products pack it in 8 bits again."""
    check_version(version)
    decode = functools.partial(_decoded, lines=lines)
    if is_frozen(codes) and is_frozen(scales):
        return derived(f"decoded {lines}", decode, [codes, scales])
    return decode(codes, scales)


def check_version(version: int) -> None:
    if version != VERSION:
        raise ValueError(f"its format is version {version}, but this fluidc reads {VERSION}")
