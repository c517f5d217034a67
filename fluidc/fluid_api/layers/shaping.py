"""Reshaping, joining, splitting, repeating and padding tensors."""

from collections.abc import Sequence
from typing import Any

from fluidc.errors import warn_once
from fluidc.fluid_api.layers.builder import (
    Layer,
    check_variable,
    current_block,
    emit,
    emit_named,
    refuse_ignored,
)
from fluidc.fluid_api.layers.integers import Integers, attribute_and_inputs, integer, integer_list
from fluidc.fluid_api.programs import unique_name
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ops.sizes import with_size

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
    """The elements of `x`, in the same order, in another shape.

    Args:
        x: A tensor of any shape and dtype.
        shape: A list of sizes, each an integer or an integer `[1]` variable; or one integer vector.
            A 0 copies the size of `x` at that position, and one -1 takes the rest.
        actual_shape: An integer vector that overrides `shape` in a run. It is refused if `shape`
            is or holds a variable.
        act: The name of an activation to apply to the result, such as `"relu"`.
        inplace: Whether `x` itself has the new shape from here on. It warns and leaves `x` alone if
            that is persistable, comes from `fluid.data`, or belongs outside the current loop or
            branch.

    Returns:
        A tensor of that shape. The LoD is kept if the number of rows is, unless `shape` is a list
        that holds a variable.

    Example:
        >>> x = fluid.data("x", [-1, 4, 6])
        >>> layers.reshape(x, [0, 0, 2, 3]).shape
        (-1, 4, 2, 3)
        >>> run(layers.reshape(x, [-1, 6]), x=np.zeros((2, 4, 6), "float32")).shape
        (8, 6)
    """
    layer = Layer("reshape2", name)
    sizes, inputs = attribute_and_inputs(layer, "shape", shape, "Shape", "ShapeTensor")
    if inputs and actual_shape is not None:
        refuse_ignored("reshape: shape is or holds a variable, so leave actual_shape out")
    inputs = {"X": check_variable(x, "x", "reshape"), **(inputs or {"Shape": actual_shape})}
    out = layer.op("reshape2", inputs, {"shape": sizes})
    if sizes and -1 in sizes and -1 in x.shape:
        # As in Fluid. A feed may differ from its declaration, and callers pass these sizes on.
        out.shape = with_size(out.shape, sizes.index(-1), -1)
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
    """`input` without some axes of size 1.

    Args:
        input: A tensor of any shape and dtype.
        axes: The axes to drop, or `[]` for every size of 1. Unlike in PyTorch, naming an axis of
            another size is an error.

    Returns:
        A tensor without those axes; `[1]` if none is left. The LoD is kept if the number of rows
        is.

    Example:
        >>> layers.squeeze(fluid.data("x", [-1, 1, 4]), [1]).shape
        (-1, 4)
    """
    attrs = {"axes": integer_list(axes, "axes", "squeeze")}
    return Layer("squeeze", name).op("squeeze2", {"X": input}, attrs)


def unsqueeze(input: Variable, axes: int | Integers, name: str | None = None) -> Variable:
    """`input` with a size of 1 inserted at each of `axes` in turn.

    Args:
        input: A tensor of any shape and dtype.
        axes: An axis or a list of them, each counted after the insertions before it; -1 appends. It
            may also be an integer vector, or hold integer `[1]` variables.

    Returns:
        A tensor with the new axes. The LoD is kept if the number of rows is, unless an axis is a
        variable.

    Example:
        >>> layers.unsqueeze(fluid.data("x", [-1, 4]), [1, -1]).shape
        (-1, 1, 4, 1)
    """
    layer = Layer("unsqueeze2", name)
    known, inputs = attribute_and_inputs(layer, "axes", axes, "AxesTensor", "AxesTensorList")
    return layer.op("unsqueeze2", {"X": input, **inputs}, {"axes": [] if inputs else known})


def flatten(x: Variable, axis: int = 1, name: str | None = None) -> Variable:
    """A matrix whose rows are the axes before `axis`, and whose columns are the others.

    Args:
        x: A tensor of any shape and dtype.
        axis: From 0, which gives one row, to the rank of `x`, which gives one column. A negative
            one is refused.

    Returns:
        A matrix, such as `[A * B, C]` for `[A, B, C]` and `axis=2`. The LoD is kept if the number
        of rows is.
    """
    attrs = {"axis": integer(axis, "axis", "flatten")}
    return Layer("flatten", name).op("flatten2", {"X": x}, attrs)


def transpose(x: Variable, perm: Sequence[int], name: str | None = None) -> Variable:
    """Axis `i` of the result is axis `perm[i]` of `x`, as from `torch.permute`.

    Args:
        x: A tensor of any shape and dtype.
        perm: A list that names each axis of `x` once.

    Returns:
        A tensor of the shape `[x.shape[i] for i in perm]`, without LoD.

    Example:
        >>> x = fluid.data("x", [-1, 20, 8])
        >>> layers.transpose(x, [1, 0, 2]).shape
        (20, -1, 8)
    """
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
    """The tensors joined along an axis that they have, as from `torch.cat`.

    Args:
        input: A list of tensors of one dtype, whose shapes agree except along `axis`; or a tensor
            array.
        axis: An integer, or for a list also a variable of one integer.

    Returns:
        A tensor whose size along `axis` is the sum of theirs. Along axis 0 their LoDs are joined
        too, if all have one; along another, the first's is kept. A tensor array gives no LoD.

    Example:
        >>> x, y = fluid.data("x", [-1, 3]), fluid.data("y", [-1, 5])
        >>> layers.concat([x, y], axis=1).shape
        (-1, 8)
    """
    return _joined(Layer("concat", name), input, axis)


def stack(x: Sequence[Variable] | Variable, axis: int = 0) -> Variable:
    """Tensors of one shape, joined along a new axis.

    Args:
        x: A list of tensors of one shape and dtype, or a tensor array.
        axis: The position of the new axis in the result; -1 is the last.

    Returns:
        A tensor with the size `len(x)` along `axis`. The LoD of a list's first tensor is kept if
        the number of rows is.

    Example:
        >>> x, y = fluid.data("x", [-1, 3]), fluid.data("y", [-1, 3])
        >>> layers.stack([x, y], axis=1).shape
        (-1, 2, 3)
    """
    return _joined(Layer("stack"), x, integer(axis or 0, "axis", "stack"))


def split(
    input: Variable,
    num_or_sections: int | Sequence[int | Variable],
    dim: int | Variable = -1,
    name: str | None = None,
) -> list[Variable]:
    """`input`, cut into consecutive parts along `dim`.

    Args:
        input: A tensor of any shape and dtype.
        num_or_sections: The number of equal parts, and not their size as in `torch.split`; it must
            divide the axis. Or a list of the parts' sizes, each an integer or an integer `[1]`
            variable, where one -1 takes the rest.
        dim: An integer, or a variable of one integer. Note that the default is the last axis.

    Returns:
        A list of tensors of the input's rank. They keep its LoD unless axis 0 is cut.

    Example:
        >>> x = fluid.data("x", [-1, 6])
        >>> [part.shape for part in layers.split(x, 2)]
        [(-1, 3), (-1, 3)]
        >>> [part.shape for part in layers.split(x, [1, -1, 2])]
        [(-1, 1), (-1, 3), (-1, 2)]
    """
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
    """The slices of `x` along `axis`, as from `torch.unbind`.

    Args:
        x: A tensor of any shape and dtype.
        axis: The axis to take apart.
        num: The size of that axis. It must be given if the size is unknown.

    Returns:
        A list of `num` tensors without that axis, and without LoD. The slices of a vector are
        `[1]`.
    """
    sizes, axis = check_variable(x, "x", "unstack").shape, integer(axis, "axis", "unstack")
    if num is None:
        num = sizes[axis] if -len(sizes) <= axis < len(sizes) else -1
        if num < 0:
            raise ValueError(f"unstack: give num, since the size of axis {axis} is unknown in {x}")
    return emit("unstack", {"X": x}, axis=axis, num=integer(num, "num", "unstack"))


def expand(x: Variable, expand_times: Integers, name: str | None = None) -> Variable:
    """`x` tiled `expand_times[i]` times along each axis `i`, as by `numpy.tile`.

    This is PyTorch's `repeat`, and not its `expand`.

    Args:
        x: A tensor of any shape and dtype.
        expand_times: A count for every axis, as a list of integers and integer `[1]` variables, or
            as one integer vector.

    Returns:
        A tensor with the sizes `x.shape[i] * expand_times[i]`. The LoD is kept if the number of
        rows is.

    Example:
        >>> x = layers.assign(np.array([[1, 2]]))
        >>> run(layers.expand(x, [2, 2])).tolist()
        [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    layer = Layer("expand", name)
    times, inputs = attribute_and_inputs(
        layer, "expand_times", expand_times, "ExpandTimes", "expand_times_tensor"
    )
    return layer.op("expand", {"X": x, **inputs}, {"expand_times": times})


def expand_as(x: Variable, target_tensor: Variable, name: str | None = None) -> Variable:
    """`x` tiled to the shape of `target_tensor`.

    Args:
        x: A tensor of any shape and dtype.
        target_tensor: A tensor of the same rank, whose sizes are multiples of those of `x`. Only
            its shape is read.

    Returns:
        A tensor of that shape in the dtype of `x`, without LoD.
    """
    return emit("expand_as", {"X": x, "target_tensor": target_tensor}, name)


def pad(
    x: Variable, paddings: Sequence[int], pad_value: float = 0.0, name: str | None = None
) -> Variable:
    """`x`, extended with `pad_value` at both ends of each axis.

    Args:
        x: A tensor of any shape and dtype.
        paddings: Two counts for every axis, none negative. `paddings[2 * i]` elements go before
            axis `i`, and `paddings[2 * i + 1]` after. Unlike in PyTorch, the first axis comes
            first.
        pad_value: The value of the new elements.

    Returns:
        A tensor that is larger by those counts. The LoD is kept if axis 0 is not padded.

    Example:
        >>> x = layers.assign(np.array([[1, 2]]))
        >>> run(layers.pad(x, [0, 1, 1, 0])).tolist()
        [[0, 1, 2], [0, 0, 0]]
    """
    sizes = integer_list(paddings, "paddings", "pad")
    return emit("pad", {"X": x}, name, paddings=sizes, pad_value=float(pad_value))


def pad_constant_like(
    x: Variable, y: Variable, pad_value: float = 0.0, name: str | None = None
) -> Variable:
    """`y`, padded at the end of each axis to the shape of `x`.

    Args:
        x: The tensor that gives the shape. Its values are not read.
        y: A tensor of the same rank, which is no larger along any axis.
        pad_value: The value of the new elements.

    Returns:
        A tensor with the shape and LoD of `x`, in the dtype of `y`.
    """
    return emit("pad_constant_like", {"X": x, "Y": y}, name, pad_value=float(pad_value))


def pad2d(
    input: Variable,
    paddings: Sequence[int] | Variable = (0, 0, 0, 0),
    mode: str = "constant",
    pad_value: float = 0.0,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Variable:
    """Images, padded in height and width.

    Args:
        input: `[N, C, H, W]` or `[N, H, W, C]`.
        paddings: `[top, bottom, left, right]`, as a list or an integer `[4]` variable.
        mode: `"constant"` fills with `pad_value`, and `"edge"` repeats the border. `"reflect"`
            mirrors without repeating it, so each padding must be smaller than its axis.
        pad_value: The value of the new elements in the mode `"constant"`.
        data_format: `"NCHW"` or `"NHWC"`, the order of the input's axes.

    Returns:
        Images of the height `top + H + bottom` and the width `left + W + right`, with the input's
        LoD.
    """
    tensor = paddings if isinstance(paddings, Variable) else None
    sizes = integer_list(paddings if tensor is None else [0] * 4, "paddings", "pad2d")
    attrs = {"mode": mode, "pad_value": float(pad_value), "data_format": data_format}
    return emit("pad2d", {"X": input, "Paddings": tensor}, name, paddings=sizes, **attrs)


def reverse(x: Variable, axis: int | Sequence[int]) -> Variable:
    """`x` backwards along one axis or several. To reverse each sequence, see `sequence_reverse`.

    Args:
        x: A tensor of any shape and dtype.
        axis: An axis or a list of axes.

    Returns:
        A tensor with the shape and dtype of `x`, without its LoD.
    """
    return emit("reverse", {"X": x}, axis=integer_list(axis, "axis", "reverse"))


def flip(input: Variable, dims: Sequence[int], name: str | None = None) -> Variable:
    """`input` backwards along `dims`. Unlike `reverse`, it keeps the LoD.

    Args:
        input: A tensor of any shape and dtype.
        dims: A list of axes.

    Returns:
        A tensor with the shape, dtype and LoD of `input`.
    """
    return emit_named("flip", {"X": input}, name, dims=integer_list(dims, "dims", "flip"))


def roll(
    input: Variable, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None
) -> Variable:
    """`out[(i + shift) % size] = input[i]` along each of `dims`.

    Args:
        input: A tensor of any shape and dtype.
        shifts: An integer for each of `dims`, which may be negative; a single one without `dims`.
        dims: An axis or a list of axes. With None, `input` is rotated as one flat vector.

    Returns:
        A tensor with the shape and dtype of `input`. It keeps the LoD if `dims` is given.
    """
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
    """`input[..., i, j]` where `j - i <= diagonal`, and zeros elsewhere: the lower triangle.

    Args:
        input: `[..., M, N]`, of any dtype.
        diagonal: The highest diagonal that is kept; 0 is the main one, and -1 lies below it.

    Returns:
        A tensor with the shape, dtype and LoD of `input`.
    """
    return _triangle("tril", input, diagonal, name)


def triu(input: Variable, diagonal: int = 0, name: str | None = None) -> Variable:
    """`input[..., i, j]` where `j - i >= diagonal`, and zeros elsewhere: the upper triangle.

    Args:
        input: `[..., M, N]`, of any dtype.
        diagonal: The lowest diagonal that is kept; 0 is the main one, and 1 lies above it.

    Returns:
        A tensor with the shape, dtype and LoD of `input`.
    """
    return _triangle("triu", input, diagonal, name)


def shape(input: Variable) -> Variable:
    """The sizes that `input` has in a run, including those that `input.shape` gives as -1.

    Args:
        input: A tensor of any shape and dtype.

    Returns:
        An int32 vector with an entry for each axis.

    Example:
        >>> x = fluid.data("x", [-1, 4])
        >>> run(layers.shape(x), x=np.zeros((3, 4), "float32")).tolist()
        [3, 4]
    """
    return emit("shape", {"Input": input})


def size(input: Variable) -> Variable:
    """`prod(shape(input))`: the number of elements in a run.

    Args:
        input: A tensor of any shape and dtype.

    Returns:
        An int64 `[1]`.
    """
    return emit("size", {"Input": input})


def rank(input: Variable) -> Variable:
    """`len(shape(input))`: the number of axes.

    Args:
        input: A tensor of any shape and dtype.

    Returns:
        An int32 `[1]`.
    """
    layer = Layer("assign")  # Fluid assigns a constant.
    out = layer.variable()
    return layer.op("shape", {"Input": layer.op("shape", {"Input": input})}, outputs={"Out": out})
