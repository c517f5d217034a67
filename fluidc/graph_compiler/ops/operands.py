"""Checks and conversions that the arithmetic operators apply to their inputs."""

import functools
from typing import Any

import numpy as np

from fluidc.graph_compiler.ops.registry import Function, Spec
from fluidc.graph_compiler.ops.values import Array, SelectedRows, describe
from fluidc.runtime import arrays


def dense_form(x: Array | SelectedRows) -> Array:
    return x.to_dense() if isinstance(x, SelectedRows) else x


def numeric(x: Array | SelectedRows) -> Array:
    """`x` as a dense array, which must not be boolean."""
    x = dense_form(x)
    if x.dtype.char == "?":
        raise ValueError("expected numbers, but got bool: cast it first")
    return x


def check_same_dtype(x: Array, y: Array) -> None:
    if x.dtype != y.dtype:
        raise ValueError(f"the dtypes {x.dtype} and {y.dtype} differ: cast one of them")


def only_element(x: Array, slot: str) -> Any:
    """The Python number in a tensor of one element."""
    if x.size != 1:
        raise ValueError(f"{slot} must hold one number, but is {describe(x)}")
    return x.item()


def checked_axis(axis: int, rank: int) -> int:
    """`axis`, counted from the front."""
    if not -rank <= axis < rank:
        raise ValueError(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def same_spec_along_axis(x: Spec, *, axis: int) -> Spec:
    if x.shape:
        checked_axis(axis, len(x.shape))
    return Spec(x.shape)


def on_floats(function: Function) -> Function:
    """Let a function of float32 or float64 arrays take float16 and sparse ones too."""

    @functools.wraps(function)
    def on_any_floats(x: Any, *others: Any, **attrs: Any) -> Any:
        if arrays.is_tensor(x) and arrays.is_real(x):
            return function(x, *others, **attrs)
        x = dense_form(x)
        if x.dtype.kind != "f":
            raise ValueError(f"expected floating-point numbers, but got {x.dtype}: cast it first")
        wide = np.promote_types(x.dtype, np.float32)
        widened = (dense_form(array).astype(wide, copy=False) for array in (x, *others))
        return function(*widened, **attrs).astype(x.dtype, copy=False)

    return on_any_floats
