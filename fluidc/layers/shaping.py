"""Reshaping, joining, splitting, repeating and padding tensors."""

from collections.abc import Sequence
from typing import Any

from fluidc.errors import warn_once
from fluidc.graph import unique_name
from fluidc.graph.dtypes import VarType
from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, check_variable, current_block, emit, emit_named
from fluidc.layers.integers import Integers, attribute_and_inputs, integer, integer_list

__all__ = [
    "concat",
    "expand",
    "expand_as",
    "flatten",
    "flip",
    "pad",
    "pad2d",
    "pad_constant_like",
    "rank",
    "reshape",
    "reverse",
    "roll",
    "shape",
    "size",
    "split",
    "squeeze",
    "stack",
    "transpose",
    "tril",
    "triu",
    "unsqueeze",
    "unstack",
]


def reshape(
    x: Variable,
    shape: Integers,
    actual_shape: Variable | None = None,
    act: str | None = None,
    inplace: bool = False,
    name: str | None = None,
) -> Variable:
    """`x` in `shape`, where 0 copies the size at that position and one -1 takes the rest.

    `actual_shape` overrides `shape` in a run. The LoD is kept if the rows are. With `inplace`,
    `x` itself has the new shape from here on.
    """
    layer = Layer("reshape2", name)
    sizes, inputs = attribute_and_inputs(layer, "shape", shape, "Shape", "ShapeTensor")
    inputs = {"X": check_variable(x, "x", "reshape"), **(inputs or {"Shape": actual_shape})}
    out = layer.op("reshape2", inputs, {"shape": sizes})
    if inplace and _can_change_shape(x):
        out = _redirect_reshape(x, out)
    return layer.activation(out, act)


def _can_change_shape(x: Variable) -> bool:
    if x.persistable or x.need_check_feed:
        reason = "every run expects it in the shape that it was declared with"
    elif x.block is not current_block():
        reason = "it belongs outside this loop or branch"
    else:
        return True
    warn_once(
        f"reshape(inplace=True) leaves '{x.name}' as it is, because {reason}. "
        "Use the result of reshape, and pass inplace=False"
    )
    return False


def _redirect_reshape(x: Variable, out: Variable) -> Variable:
    """Make the reshape that was just built write to its input `x` in place of `out`."""
    block = current_block()
    op = block.ops[-1]
    op.outputs["Out"] = [x.name]
    del block.vars[out.name]
    # As in Fluid, XShape records the shape that earlier operators saw.
    block.var(op.outputs["XShape"][0]).shape = (0, *x.shape)
    x.shape, x.lod_level = out.shape, out.lod_level
    return x


def squeeze(input: Variable, axes: Sequence[int], name: str | None = None) -> Variable:
    """`input` without `axes`, whose sizes must be 1; with `[]`, without every size of 1."""
    attrs = {"axes": integer_list(axes, "axes", "squeeze")}
    return Layer("squeeze", name).op("squeeze2", {"X": input}, attrs)


def unsqueeze(input: Variable, axes: int | Integers, name: str | None = None) -> Variable:
    """`input` with a size of 1 inserted at each of `axes` in turn."""
    layer = Layer("unsqueeze2", name)
    known, inputs = attribute_and_inputs(layer, "axes", axes, "AxesTensor", "AxesTensorList")
    return layer.op("unsqueeze2", {"X": input, **inputs}, {"axes": [] if inputs else known})


def flatten(x: Variable, axis: int = 1, name: str | None = None) -> Variable:
    """A matrix whose rows are the axes before `axis`, and whose columns are the others."""
    attrs = {"axis": integer(axis, "axis", "flatten")}
    return Layer("flatten", name).op("flatten2", {"X": x}, attrs)


def transpose(x: Variable, perm: Sequence[int], name: str | None = None) -> Variable:
    """Axis `i` of the result is axis `perm[i]` of `x`."""
    attrs = {"axis": integer_list(perm, "perm", "transpose")}
    return Layer("transpose", name).op("transpose2", {"X": x}, attrs)


def _axis_argument(layer: Layer, axis: int | Variable) -> tuple[int, dict[str, Any]]:
    if isinstance(axis, Variable):
        return 0, {"AxisTensor": axis}
    return integer(axis, "the axis", layer.kind), {}


def _joined(layer: Layer, parts: Variable | Sequence[Variable], axis: int | Variable) -> Variable:
    """`concat` or `stack` of a list of tensors, or of a tensor array."""
    parts = list(parts) if isinstance(parts, list | tuple) else [parts]  # type: ignore[list-item]
    if len(parts) == 1 and getattr(parts[0], "type", None) == VarType.LOD_TENSOR_ARRAY:
        attrs = {"axis": integer(axis, "axis", layer.kind), "use_stack": layer.kind == "stack"}
        return layer.op("tensor_array_to_tensor", {"X": parts}, attrs)[0]
    number, inputs = _axis_argument(layer, axis)
    return layer.op(layer.kind, {"X": parts, **inputs}, {"axis": number})


def concat(
    input: Sequence[Variable] | Variable, axis: int | Variable = 0, name: str | None = None
) -> Variable:
    """The tensors joined along `axis`. Along axis 0 so are their LoDs; else the first is kept."""
    return _joined(Layer("concat", name), input, axis)


def stack(x: Sequence[Variable] | Variable, axis: int = 0) -> Variable:
    """Tensors of one shape, joined along a new axis at `axis`."""
    return _joined(Layer("stack"), x, integer(axis or 0, "axis", "stack"))


def split(
    input: Variable,
    num_or_sections: int | Sequence[int | Variable],
    dim: int | Variable = -1,
    name: str | None = None,
) -> list[Variable]:
    """That many equal parts along `dim`, or parts of those sizes, where one -1 takes the rest."""
    layer = Layer("split", name)
    axis, inputs = _axis_argument(layer, dim)
    # Paddle's operator takes no negative axis.
    if -len(check_variable(input, "input", "split").shape) <= axis < 0:
        axis += len(input.shape)
    num, sections = 0, list[int]()
    if isinstance(num_or_sections, list | tuple):
        sections, tensors = attribute_and_inputs(
            layer, "num_or_sections", num_or_sections, "", "SectionsTensorList"
        )
        inputs.update(tensors)
    elif (num := integer(num_or_sections, "num_or_sections", "split")) < 1:
        raise ValueError(f"split: the number of parts must be positive, but is {num}")
    attrs = {"axis": axis, "num": num, "sections": sections}
    return layer.op("split", {"X": input, **inputs}, attrs)


def unstack(x: Variable, axis: int = 0, num: int | None = None) -> list[Variable]:
    """The slices of `x` along `axis`, without that axis. Give `num` if its size is unknown."""
    sizes, axis = check_variable(x, "x", "unstack").shape, integer(axis, "axis", "unstack")
    if num is None:
        num = sizes[axis] if -len(sizes) <= axis < len(sizes) else -1
        if num < 0:
            raise ValueError(f"unstack: give num, since the size of axis {axis} is unknown in {x}")
    return emit("unstack", {"X": x}, axis=axis, num=integer(num, "num", "unstack"))


def expand(x: Variable, expand_times: Integers, name: str | None = None) -> Variable:
    """`x` tiled `expand_times[i]` times along each axis `i`, as by `numpy.tile`."""
    layer = Layer("expand", name)
    times, inputs = attribute_and_inputs(
        layer, "expand_times", expand_times, "ExpandTimes", "expand_times_tensor"
    )
    return layer.op("expand", {"X": x, **inputs}, {"expand_times": times})


def expand_as(x: Variable, target_tensor: Variable, name: str | None = None) -> Variable:
    """`x` tiled to the shape of `target_tensor`."""
    return emit("expand_as", {"X": x, "target_tensor": target_tensor}, name)


def pad(
    x: Variable, paddings: Sequence[int], pad_value: float = 0.0, name: str | None = None
) -> Variable:
    """`x` with `paddings[2 * i]` more elements before axis `i`, and `paddings[2 * i + 1]` after."""
    sizes = integer_list(paddings, "paddings", "pad")
    return emit("pad", {"X": x}, name, paddings=sizes, pad_value=float(pad_value))


def pad_constant_like(
    x: Variable, y: Variable, pad_value: float = 0.0, name: str | None = None
) -> Variable:
    """`y`, padded at the end of each axis to the shape of `x`."""
    return emit("pad_constant_like", {"X": x, "Y": y}, name, pad_value=float(pad_value))


def pad2d(
    input: Variable,
    paddings: Sequence[int] | Variable = (0, 0, 0, 0),
    mode: str = "constant",
    pad_value: float = 0.0,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Variable:
    """Images padded by `[top, bottom, left, right]`; `mode` is constant, reflect or edge."""
    tensor = paddings if isinstance(paddings, Variable) else None
    sizes = integer_list(paddings if tensor is None else [0] * 4, "paddings", "pad2d")
    attrs = {"mode": mode, "pad_value": float(pad_value), "data_format": data_format}
    return emit("pad2d", {"X": input, "Paddings": tensor}, name, paddings=sizes, **attrs)


def reverse(x: Variable, axis: int | Sequence[int]) -> Variable:
    """`x` backwards along one axis or several, without its LoD."""
    return emit("reverse", {"X": x}, axis=integer_list(axis, "axis", "reverse"))


def flip(input: Variable, dims: Sequence[int], name: str | None = None) -> Variable:
    """`input` backwards along `dims`, with its LoD."""
    return emit_named("flip", {"X": input}, name, dims=integer_list(dims, "dims", "flip"))


def roll(
    input: Variable, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None
) -> Variable:
    """`input` rotated by `shifts` along `dims`, or as one flat vector without them."""
    shifts = integer_list(shifts, "shifts", "roll")
    if dims is not None:
        unique_name.generate("reshape2")  # Fluid ends with a reshape, which takes a number.
        return emit("roll", {"X": input}, shifts=shifts, dims=integer_list(dims, "dims", "roll"))
    layer = Layer("roll")
    out = layer.variable()
    rolled = layer.op("roll", {"X": reshape(input, [-1])}, {"shifts": shifts, "dims": [0]})
    inputs = {"X": rolled, "Shape": layer.op("shape", {"Input": input})}
    Layer("reshape2").op("reshape2", inputs, {"shape": []}, {"Out": out})
    out.shape = input.shape
    return out


def _triangle(kind: str, x: Variable, diagonal: int, name: str | None) -> Variable:
    attrs = {"diagonal": integer(diagonal, "diagonal", kind), "lower": kind == "tril"}
    layer = Layer(kind, name)
    return layer.op("tril_triu", {"X": x}, attrs, {"Out": layer.variable_named(layer.name)})


def tril(input: Variable, diagonal: int = 0, name: str | None = None) -> Variable:
    """`input[..., i, j]` where `j - i <= diagonal`, and zeros elsewhere."""
    return _triangle("tril", input, diagonal, name)


def triu(input: Variable, diagonal: int = 0, name: str | None = None) -> Variable:
    """`input[..., i, j]` where `j - i >= diagonal`, and zeros elsewhere."""
    return _triangle("triu", input, diagonal, name)


def shape(input: Variable) -> Variable:
    """The sizes that `input` has in a run, as an int32 vector."""
    return emit("shape", {"Input": input})


def size(input: Variable) -> Variable:
    """The number of elements, as int64 `[1]`."""
    return emit("size", {"Input": input})


def rank(input: Variable) -> Variable:
    """The number of axes, as int32 `[1]`."""
    layer = Layer("assign")  # Fluid assigns a constant.
    out = layer.variable()
    return layer.op("shape", {"Input": layer.op("shape", {"Input": input})}, outputs={"Out": out})
