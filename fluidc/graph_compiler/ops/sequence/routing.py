"""Dividing a batch by a mask, and putting it together again."""

import numpy as np

from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sequence.nesting import item_count, join_items, rows_of_items
from fluidc.graph_compiler.ops.sizes import check_dtypes, check_shape
from fluidc.graph_compiler.ops.values import Array, Item, Lod, Shape, describe


def _choices(mask: Array) -> Array:
    if mask.dtype != bool or mask.size != len(mask):
        raise ValueError(f"the condition must be one bool a row, but is {describe(mask)}")
    return mask.ravel()


def _check_level(lod: Lod, level: int) -> None:
    if not 0 <= level < max(len(lod), 1):
        raise ValueError(f"level is {level}, but X has {len(lod)} levels of LoD")


def _any_rows(x: Spec) -> Spec:
    return Spec((-1, *x.shape[1:]), x.dtype, x.lod_level)


@operator(
    "split_lod_tensor",
    "X Mask",
    "OutTrue OutTrue.lod OutFalse OutFalse.lod saved",
    infer=lambda x: (_any_rows(x),) * 2,
)
def split_lod_tensor(
    x: Array, x_lod: Lod, mask: Array, *, level: int = 0
) -> tuple[Array, Lod, Array, Lod, tuple[Array, Array]]:
    _check_level(x_lod, level)
    choices, lod = _choices(mask), x_lod[level:]
    if len(choices) != item_count(x, lod):
        raise ValueError(f"the condition has {len(choices)} rows, but X has {item_count(x, lod)}")
    true_rows, true_lod = rows_of_items(lod, np.flatnonzero(choices))
    false_rows, false_lod = rows_of_items(lod, np.flatnonzero(~choices))
    return x[true_rows], true_lod, x[false_rows], false_lod, (true_rows, false_rows)


@split_lod_tensor.gradient("X")
def split_lod_tensor_grad(
    x: Array, saved: tuple[Array, Array], d_out_true: Array | None, d_out_false: Array | None
) -> Array:
    d_x = np.zeros(x.shape, x.dtype)
    for rows, part in zip(saved, (d_out_true, d_out_false), strict=True):
        if part is not None:
            d_x[rows] = part
    return d_x


@operator(
    "merge_lod_tensor",
    "InTrue InFalse X Mask",
    "Out Out.lod saved",
    infer=lambda in_true: _any_rows(in_true),
)
def merge_lod_tensor(
    in_true: Array,
    in_true_lod: Lod,
    in_false: Array,
    in_false_lod: Lod,
    x_lod: Lod,
    mask: Array,
    *,
    level: int = 0,
) -> tuple[Array, Lod, tuple[Array, int]]:
    """Saves where each row was among those of both sides, and how many the true side gave."""
    _check_level(x_lod, level)
    check_dtypes(in_true, in_false)
    choices, sides = _choices(mask), []
    for name, side, count in (
        ("true", Item(in_true, in_true_lod), np.count_nonzero(choices)),
        ("false", Item(in_false, in_false_lod), np.count_nonzero(~choices)),
    ):
        # What a side made of no rows, such as their mean, is not looked at.
        if count:
            if item_count(*side) != count:
                raise ValueError(f"the {name} side has {count} rows, but gave {item_count(*side)}")
            sides.append(side)
    if len(sides) == 2:
        check_shape("the false side", in_false.shape, (-1, *in_true.shape[1:]))
        if len(in_true_lod) != len(in_false_lod):
            raise ValueError("the two sides differ in their levels of LoD")
    joined = join_items(sides or [Item(in_true, in_true_lod)])
    places = np.where(choices, choices.cumsum(), choices.sum() + (~choices).cumsum()) - 1
    rows, lod = rows_of_items(joined.lod, places)
    return joined.array[rows], (*x_lod[:level], *lod), (rows, len(in_true) if choices.any() else 0)


@merge_lod_tensor.gradient("InTrue InFalse")
def merge_lod_tensor_grad(
    in_true_shape: Shape, in_false_shape: Shape, saved: tuple[Array, int], d_out: Array
) -> list[Array]:
    (rows, true_rows), d_joined = saved, np.empty(d_out.shape, d_out.dtype)
    d_joined[rows] = d_out
    parts = zip(np.split(d_joined, [true_rows]), (in_true_shape, in_false_shape), strict=True)
    return [part if len(part) else np.zeros(shape, d_out.dtype) for part, shape in parts]
