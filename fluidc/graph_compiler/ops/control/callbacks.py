"""Operators that leave the program: calling the user's Python, and printing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fluidc._kernels.runtime import call_user_code
from fluidc.graph_compiler.ops.axis_rules import element_wise
from fluidc.graph_compiler.ops.registry import operator
from fluidc.graph_compiler.ops.values import Array, Item, Lod, describe

# Takes copies of tensors, and returns one Item, or None, for each result.
Callback = Callable[[list[Item | None]], list[Item | None]]


def _call(function: Callback, arrays: list[Any], lods: list[Lod], count: int) -> list[Item | None]:
    items = [
        None if array is None else Item(np.array(array), lod)
        for array, lod in zip(arrays, lods, strict=True)
    ]
    try:
        results = call_user_code(function, items)
    except StopIteration as error:
        # It has no message of its own, and must never pass for the end of a loop over steps.
        raise RuntimeError("the function raised StopIteration") from error
    if count and len(results) != count:
        raise ValueError(f"the function must return {count} values, but returned {len(results)}")
    return results[:count]


@operator("py_func", "X*?", "Out* Out.lod*", effects=True)
def py_func(
    x: list[Array], x_lod: list[Lod], *, func: Callback, results: int, backward_func: Any = None
) -> tuple[list[Array], list[Lod]]:
    items = _call(func, x, x_lod, results)
    if any(item is None for item in items):
        raise ValueError("the function returned None for one of its outputs")
    return [item.array for item in items if item], [item.lod for item in items if item]


@py_func.gradient("X")
def py_func_grad(
    x: list[Array],
    x_lod: list[Lod],
    out: list[Array],
    out_lod: list[Lod],
    d_out: list[Array | None],
    *,
    backward_func: Callback | None,
) -> list[Array | None]:
    if backward_func is None:
        return [None] * len(x)
    gradients: list[Array | None] = []
    for item, source in zip(
        _call(backward_func, x + out + d_out, x_lod + out_lod + out_lod, len(x)), x, strict=True
    ):
        if item is not None and item.array.shape != source.shape:
            raise ValueError(
                f"backward_func returned {describe(item.array)} for an input of {describe(source)}"
            )
        gradients.append(None if item is None else item.array.astype(source.dtype, copy=False))
    return gradients


class Printer:
    """Formats one tensor, and counts how often it has been asked to."""

    def __init__(self, name: str, message: str, first_n: int, summarize: int, fields: str) -> None:
        self.name, self.message, self.first_n = name, message, first_n
        self.summarize, self.fields = summarize, fields.split()
        self.calls = 0

    def __call__(self, value: Array, lod: Lod) -> None:
        self.calls += 1
        if 0 < self.first_n < self.calls:
            return
        facts = {
            "name": self.name,
            "shape": list(value.shape),
            "dtype": value.dtype,
            "lod": [offsets.tolist() for offsets in lod],
        }
        shown = value.ravel()[: None if self.summarize < 0 else self.summarize]
        lines = [self.message] if self.message else []
        lines += [f"  {field}: {facts[field]}" for field in self.fields]
        print(*lines, f"  data: [{', '.join(map(str, shown))}]", sep="\n", flush=True)


@operator("show", lod="X", axes=element_wise(), effects=True)
def show(
    x: Array, x_lod: Lod, *, func: Printer | None = None, backward_func: Printer | None = None
) -> Array:
    if func:
        func(x, x_lod)
    return x


@show.gradient("X")
def show_grad(d_out: Array, x_lod: Lod, *, backward_func: Printer | None) -> Array:
    if backward_func:
        backward_func(d_out, x_lod)
    return d_out


@operator("print", "In", lod="In", axes=element_wise("In"), composite=True)
def saved_print(build: Any, in_: Any) -> Any:
    """Paddle's form of `show`. In a loaded model, neither prints."""
    return build("assign", in_)
