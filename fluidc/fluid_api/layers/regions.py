"""Cutting boxes out of tensors, and finding and reading single elements."""

from typing import Any

from fluidc.fluid_api.layers.builder import Layer, check_variable, emit
from fluidc.fluid_api.layers.indexing import where
from fluidc.fluid_api.layers.integers import Integers, attribute_and_inputs, integer_list
from fluidc.fluid_api.programs.variable import Variable

__all__ = ["crop", "crop_tensor", "index_sample", "nonzero"]


def crop(
    x: Variable, shape: Any = None, offsets: Integers | None = None, name: str | None = None
) -> Variable:
    """A box cut out of `x`.

    Args:
        x: Any tensor.
        shape: The box's sizes, or a variable whose shape they are.
        offsets: Where the box starts on each axis, as a list or a vector of integers; by default 0.

    Returns:
        A tensor of that shape.
    """
    inputs, attrs = {"X": x}, {}
    for slot, argument, given in ("Y", "shape", shape), ("Offsets", "offsets", offsets):
        if isinstance(given, Variable):
            inputs[slot] = given
        elif given is not None:
            attrs[argument] = integer_list(given, argument, "crop")
    return Layer("crop", name).op("crop", inputs, attrs)


def crop_tensor(
    x: Variable,
    shape: Integers | None = None,
    offsets: Integers | None = None,
    name: str | None = None,
) -> Variable:
    """A box cut out of `x`, whose sizes may be computed.

    Args:
        x: Any tensor.
        shape: The box's sizes, where -1 reaches to the end: a vector of integers, or a list whose
            entries may be variables.
        offsets: Where the box starts on each axis, in the same forms; by default 0.

    Returns:
        A tensor of that shape.
    """
    layer, rank = Layer("crop_tensor", name), len(check_variable(x, "x", "crop_tensor").shape)
    offsets = [0] * rank if offsets is None else offsets
    starts, inputs = attribute_and_inputs(layer, "offsets", offsets, "Offsets", "OffsetsTensor")
    sizes, more = attribute_and_inputs(layer, "shape", shape, "Shape", "ShapeTensor")
    if isinstance(shape, list | tuple):
        # This operator marks a size that is a tensor with 0.
        sizes = [0 if isinstance(s, Variable) else n for s, n in zip(shape, sizes, strict=True)]
    attrs = {"shape": sizes or None, "offsets": starts or [-1] * rank}
    return layer.op("crop_tensor", {"X": x, **inputs, **more}, attrs)


def index_sample(x: Variable, index: Variable) -> Variable:
    """`out[i, j] = x[i, index[i, j]]`.

    Args:
        x: `[N, D]`.
        index: `[N, K]` integers, from 0 to D - 1.

    Returns:
        `[N, K]`.
    """
    return emit("index_sample", {"X": x, "Index": index})


def nonzero(input: Variable, as_tuple: bool = False) -> Variable | tuple[Variable, ...]:
    """The coordinates of the elements that are not 0.

    Args:
        input: Any tensor.
        as_tuple: Give each axis's coordinates apart.

    Returns:
        int64 `[count, rank]`, or with `as_tuple` a `[count, 1]` for each axis.
    """
    coordinates, rank = where(input), len(input.shape)
    if not as_tuple:
        return coordinates
    return tuple(coordinates[:, axis : axis + 1] for axis in range(rank))
