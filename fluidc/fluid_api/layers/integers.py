"""Arguments that are lists of integers, any of which may be a Variable."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.fluid_api.layers.builder import Layer
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import VarType

Integers = Sequence[int | Variable] | Variable


def integer(value: Any, argument: str, layer: str) -> int:
    # Programs from Python 2 compute sizes with `/`, and Fluid takes those in a shape.
    if argument == "shape" and isinstance(value, float | np.floating) and value % 1 == 0:
        return int(value)
    if not hasattr(value, "__index__"):
        raise TypeError(f"{layer}: {argument} takes integers, but got {value!r}")
    return int(value)


def integer_list(values: Any, argument: str, layer: str) -> list[int]:
    """A list of integers, from one of them or from several."""
    several = hasattr(values, "__len__") and not isinstance(values, str)
    return [integer(value, argument, layer) for value in (values if several else [values])]


def attribute_and_inputs(
    layer: Layer, argument: str, values: Any, tensor_slot: str, list_slot: str
) -> tuple[list[int], dict[str, Any]]:
    """Fluid's three ways to pass such a list: an attribute, one tensor, or a tensor per entry.

    The attribute has -1 for each entry that is a Variable, and is empty for a single tensor.
    """
    if isinstance(values, Variable):
        return [], {tensor_slot: values}
    entries = (
        values if isinstance(values, list | tuple) else integer_list(values, argument, layer.kind)
    )
    known = [-1 if isinstance(v, Variable) else integer(v, argument, layer.kind) for v in entries]
    if not any(isinstance(entry, Variable) for entry in entries):
        return known, {}
    tensors = [v if isinstance(v, Variable) else _constant(layer, int(v)) for v in entries]
    return known, {list_slot: tensors}


def _constant(layer: Layer, value: int) -> Variable:
    attrs = {"shape": [1], "dtype": int(VarType.INT32), "value": float(value)}
    # As in Fluid, it takes a name from `layer` and a number from the fill_constant layers.
    out = {"Out": layer.variable()}
    return Layer("fill_constant").op("fill_constant", {}, {**attrs, "str_value": str(value)}, out)
