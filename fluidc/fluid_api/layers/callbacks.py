"""Calling Python, and printing, from inside a program."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from fluidc.fluid_api.execution.tensor import LoDTensor
from fluidc.fluid_api.layers.builder import Layer, check_variable, current_block
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.ops.control.callbacks import Printer
from fluidc.graph_compiler.ops.values import Item, lod_problem

__all__ = ["Print", "py_func"]

Variables = Variable | Sequence[Variable] | None


class _UserFunction:
    """Gives a user's function LoDTensors, and takes arrays or LoDTensors back."""

    def __init__(self, function: Callable[..., Any], skipped: Collection[int] = ()) -> None:
        if not callable(function):
            raise TypeError(f"py_func: expected a function, but got {function!r}")
        self.function, self.skipped = function, skipped
        self.__name__ = getattr(function, "__name__", type(function).__name__)

    def __call__(self, items: list[Item | None]) -> list[Item | None]:
        kept = (item for position, item in enumerate(items) if position not in self.skipped)
        results = self.function(*(item and LoDTensor.wrapping(*item) for item in kept))
        return list(map(_as_item, results if isinstance(results, list | tuple) else [results]))


def _as_item(result: Any) -> Item | None:
    if result is None:
        return None
    tensor = LoDTensor()
    tensor.set(np.asarray(result))
    lod = result.offsets if isinstance(result, LoDTensor) else ()
    if problem := lod_problem(lod, len(tensor.array)):
        raise ValueError(f"in what the function returned, {problem}")
    return Item(tensor.array, lod)


def _variables(given: Variables, argument: str) -> list[Variable]:
    listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
    return [check_variable(value, argument, "py_func") for value in listed]


def py_func(
    func: Callable[..., Any],
    x: Variables,
    out: Variables,
    backward_func: Callable[..., Any] | None = None,
    skip_vars_in_backward_input: Variables = None,
) -> Variables:
    """`out = func(*x)`: call Python in every run.

    The call is made even if nothing uses its results. A program that has one cannot be saved as a
    model.

    Args:
        func: Takes a copy of each input as a `LoDTensor`, which `np.array` converts. It returns an
            array or a `LoDTensor` for each of `out`, in a list or tuple if there are several.
        x: The inputs, as a variable, a list of them, or None.
        out: The results, in the same forms. The caller declares them with their shapes and dtypes,
            for instance by `Block.create_var`.
        backward_func: `backward_func(*x, *out, *d_out)` returns the gradient of each `x`, or None
            for one that has none. An entry of `d_out` is None if that result has no gradient.
            Without this function, no gradient passes.
        skip_vars_in_backward_input: Variables of `x` and `out` to leave out of the arguments of
            `backward_func`.

    Returns:
        `out`, as it was given.

    Example:
        >>> x = fluid.data("x", [3])
        >>> out = x.block.create_var(name="sorted", shape=[3], dtype="float32")
        >>> y = layers.py_func(lambda tensor: np.sort(np.array(tensor)), x, out)
        >>> run(y, x=[3, 1, 2]).tolist()
        [1.0, 2.0, 3.0]
    """
    inputs, outputs = _variables(x, "x"), _variables(out, "out")
    names = [variable.name for variable in inputs + outputs]
    skipped = {v.name for v in _variables(skip_vars_in_backward_input, "the skipped variables")}
    if strays := sorted(skipped.difference(names)):
        raise ValueError(f"py_func: cannot skip {strays}, which are in neither x nor out")
    attrs: dict[str, Any] = {"func": _UserFunction(func), "results": len(outputs)}
    if backward_func is not None:
        positions = [position for position, name in enumerate(names) if name in skipped]
        attrs["backward_func"] = _UserFunction(backward_func, positions)
    current_block().append_op("py_func", {"X": inputs}, {"Out": outputs}, attrs)
    return out


def Print(
    input: Variable,
    first_n: int = -1,
    message: str | None = None,
    summarize: int = 20,
    print_tensor_name: bool = True,
    print_tensor_type: bool = True,
    print_tensor_shape: bool = True,
    print_tensor_lod: bool = True,
    print_phase: str = "both",
) -> Variable:
    """`input`, printed to standard output each time that it is computed.

    Args:
        input: A tensor of any shape and dtype.
        first_n: If positive, print only that many times. The value and the gradient count
            separately.
        message: A line to print first.
        summarize: How many elements to show; -1 for all.
        print_tensor_name, print_tensor_type, print_tensor_shape, print_tensor_lod: Whether to show
            the name, the dtype, the shape and the LoD.
        print_phase: `"forward"` for the value, `"backward"` for its gradient, or `"both"`.

    Returns:
        A variable equal to `input`, with its LoD. Only a gradient that passes through this result
        is printed.
    """
    check_variable(input, "input", "Print")
    phase = str(print_phase).lower()
    if phase not in ("forward", "backward", "both"):
        raise ValueError(f"Print: print_phase must be forward, backward or both, not {print_phase}")
    chosen = (print_tensor_name, print_tensor_shape, print_tensor_type, print_tensor_lod)
    fields = " ".join(
        f for f, on in zip(("name", "shape", "dtype", "lod"), chosen, strict=True) if on
    )
    printers = {
        attribute: Printer(name, message or "", first_n, summarize, fields)
        for attribute, name, skipped_in in (
            ("func", input.name, "backward"),
            ("backward_func", input.grad_name, "forward"),
        )
        if phase != skipped_in
    }
    return Layer("print").op("show", {"X": input}, printers)
