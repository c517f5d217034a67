"""Weights that are stored in 8 bits, and the operators that read their codes.

A model file has only `dequantize_weight`. A pass puts the others in: see `passes/codes.py`.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.algebra import row_ops
from fluidc.graph_compiler.ops.algebra.checked import taken
from fluidc.graph_compiler.ops.algebra.primitives import PRIMITIVES
from fluidc.graph_compiler.ops.algebra.products import as_matrix, times_blocks
from fluidc.graph_compiler.ops.algebra.row_ops import Key
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.axis_rules import all_but
from fluidc.graph_compiler.ops.nn.lookups import NO_PADDING
from fluidc.graph_compiler.ops.registry import Reach, Spec, operator
from fluidc.graph_compiler.ops.sequence.lod_recurrent import gru_weights
from fluidc.graph_compiler.ops.values import Array, Shape, describe
from fluidc.runtime import arrays, tables
from fluidc.runtime.codes import LARGEST_TABLE_CODE, Coded, balance_of, coded
from fluidc.runtime.derived import derived, is_frozen
from fluidc.runtime.products import product
from fluidc.runtime.tracing import current

# Version 1 had no balance.
VERSION = 2
# Smaller weights would save nothing, and narrower ones would only lose precision.
FEWEST_ELEMENTS, _NARROWEST = 1024, 2


class ScaleLayout(NamedTuple):
    """Which weights share a scale: those that a product adds up, or a lookup reads."""

    lines: str
    # Whether products with it are in 8 bits too.
    is_multiplied: bool


def is_worth_codes(shape: Shape) -> bool:
    return math.prod(shape) >= FEWEST_ELEMENTS and (len(shape) != 2 or min(shape) >= _NARROWEST)


def _lines(weight: Array, lines: str) -> list[Array]:
    """Views whose columns each have one scale, and whose rows share one balance."""
    if lines == "rows" and weight.ndim > 1:
        return [weight.reshape(len(weight), -1).T]
    if lines == "columns" and weight.ndim == 2:
        return [weight]
    if lines == "gru" and weight.shape == (len(weight), 3 * len(weight)):
        return list(gru_weights(weight))
    raise ValueError(f"{describe(weight)} has no lines of the kind '{lines}'")


def _from_matrix(matrix: Array, shape: Shape, lines: str) -> Array:
    """The opposite of `np.hstack(_lines(...))`."""
    whole, left = np.empty(shape, matrix.dtype), 0
    for part in _lines(whole, lines):
        part[...] = matrix[:, left : left + part.shape[1]]
        left += part.shape[1]
    return whole


def quantize(weight: Array, layout: ScaleLayout) -> dict[str, Array] | None:
    """The inputs of `dequantize_weight`, by their slots; None if codes could not stand for it."""
    matrix = np.hstack(_lines(weight, layout.lines))
    if not (np.abs(matrix) < 1e30).all():
        return None
    if layout.is_multiplied:
        codes, balance, scales = coded(matrix, balance_of(matrix))
    else:
        codes, balance, scales = coded(matrix, None, LARGEST_TABLE_CODE)
    inputs = {"Codes": _from_matrix(codes, weight.shape, layout.lines), "Scales": scales}
    return inputs if balance is None else {**inputs, "Balance": balance}


def _decoded(codes: Array, scales: Array, balance: Array | None = None, *, lines: str) -> Array:
    Coded(np.hstack(_lines(codes, lines)), balance, scales).check()
    weight, left = codes.astype(np.float32, order="C"), 0
    for part in _lines(weight, lines):
        part *= scales[left : left + part.shape[1]]
        if balance is not None:
            part *= balance[:, None]
        left += part.shape[1]
    return weight


@operator(
    "dequantize_weight",
    "Codes Scales Balance?",
    infer=lambda codes: Spec(codes.shape, "float32"),
    native=True,
)
def dequantize_weight(
    codes: Array,
    scales: Array,
    balance: Array | None,
    *,
    version: int,
    lines: str,
    is_multiplied: bool,
) -> Array:
    """For the operators that cannot read codes. It is made once, and kept only if not packed."""
    check_version(version)
    decode = functools.partial(_decoded, lines=lines)
    sources = [codes, scales] if balance is None else [codes, scales, balance]
    if all(map(is_frozen, sources)):
        return derived(f"decoded {lines}", decode, sources, (codes.shape, np.dtype(np.float32)))
    if current.trace is not None:
        raise NoCompiledForm("its codes may change from run to run")
    return decode(*sources)


def check_version(version: int) -> None:
    if not 1 <= version <= VERSION:
        raise ValueError(f"its format is version {version}, but this fluidc reads up to {VERSION}")


def _as_captured(term: Term) -> Term:
    """Without the step that stops its gradient."""
    maker = term.row.maker
    return term.like(maker.reads[0]) if maker and maker.type == "stop" else term


def _position(term: Term) -> int:
    key = _as_captured(term).row.key
    if term.has_rows or key is None or term.region.dtype != np.float32:
        raise NoCompiledForm("its codes must be those of one float32 weight")
    return key[1]


def _coded_fc_spec(x: list[Spec], weight: Spec, *, row_axes: int, transposed: bool) -> Spec:
    return Spec((*x[0].shape[:row_axes], weight.shape[0 if transposed else 1]))


@operator(
    "coded_fc",
    "X* Weight Rows? Columns? Bias?",
    infer=_coded_fc_spec,
    lod="X",
    axes=lambda use: all_but(use, "X", range(use.attrs["row_axes"], use.rank())),
    internal=True,
    native=True,
)
def coded_fc(
    x: list[Array],
    weight: Array,
    rows: Array | None,
    columns: Array | None,
    bias: Array | None,
    *,
    row_axes: int,
    transposed: bool = False,
    alpha: float = 1.0,
    activation: str = "",
) -> Array:
    """`activation(alpha * (concat(x) @ weight + bias))`, where each of `x` has scales of its own.

    The weight is codes with their scales, or floats, which get codes at their first product.
    """
    matrix: Any = Coded(weight, rows, columns) if weight.dtype == np.int8 else weight
    matrix = matrix.T if transposed else matrix
    leading, lefts = x[0].shape[:row_axes], [as_matrix(part, row_axes) for part in x]
    depth = sum(left.shape[1] for left in lefts)
    if depth != matrix.shape[0] or any(part.shape[:row_axes] != leading for part in x):
        given = ", ".join(str(list(part.shape)) for part in x)
        raise ValueError(f"cannot multiply {given} by {list(matrix.shape)}")
    out, top = None, 0
    for number, left in enumerate(lefts, 1):
        if isinstance(matrix, Coded):
            block = matrix.narrowed(0, top, left.shape[1])
        else:
            block = arrays.narrowed(matrix, 0, top, left.shape[1])
        scale = alpha if number == len(lefts) else 1.0
        out = product(left, block, bias if out is None else out, out, scale)
        top += left.shape[1]
    assert out is not None
    out = out.reshape((*leading, out.shape[1]))
    return arrays.elementwise(activation, [out], out=out) if activation else out


@coded_fc.row_rule(any_dtype=True)
def coded_fc_rows(
    x: list[Term],
    weight: Term,
    rows: Term | None,
    columns: Term | None,
    bias: Term | None,
    *,
    row_axes: int,
    transposed: bool,
    alpha: float,
    activation: str,
) -> Term:
    if any(part.dtype != np.float32 for part in x) or weight.dtype not in (np.float32, np.int8):
        raise NoCompiledForm("its factors are not float32")
    if weight.dtype == np.int8:
        first, second = (None if term is None else _position(term) for term in (rows, columns))
        weight.region.scales[_position(weight)] = first, second
    parts = list(map(_as_captured, x))
    out, *others = times_blocks(parts, row_axes, _as_captured(weight), transposed)
    if bias is not None:
        out = out + bias.reshape((math.prod(bias.shape),))
    out = sum(others, out)
    out = out if alpha == 1 else out * alpha
    return PRIMITIVES[activation](out) if activation else out


def _looked_up_shape(weight: Shape, ids: Shape, drops_last_axis: bool) -> Shape:
    return (*(ids[:-1] if drops_last_axis else ids), weight[1])


def _coded_lookup_spec(weight: Spec, ids: Spec, *, drops_last_axis: bool) -> Spec:
    return Spec(_looked_up_shape(weight.shape, ids.shape, drops_last_axis), "float32")


@operator(
    "coded_lookup",
    "Weight Rows? Columns? Ids",
    infer=_coded_lookup_spec,
    lod="Ids",
    axes=lambda use: all_but(use, "Ids", [-1] if use.attrs["drops_last_axis"] else []),
    internal=True,
    native=True,
)
def coded_lookup(
    weight: Array,
    rows: Array | None,
    columns: Array | None,
    ids: Array,
    *,
    padding_idx: int = NO_PADDING,
    drops_last_axis: bool = False,
) -> Array:
    Coded(weight, rows, columns).check()
    if drops_last_axis and ids.shape[-1] != 1:
        raise ValueError(f"the last size of the ids must be 1, but they are {list(ids.shape)}")
    ids = tables.checked_ids(
        ids, weight.shape[0], None if padding_idx == NO_PADDING else padding_idx
    )
    out = arrays.converted(tables.take_rows(weight, ids), np.float32)
    for scales in (None if rows is None else tables.take_rows(rows[:, None], ids), columns):
        if scales is not None:
            out = arrays.elementwise("mul", (out, scales), out=out)
    return out.reshape(_looked_up_shape(weight.shape, ids.shape, drops_last_axis))


@coded_lookup.row_rule(any_dtype=True, reach=Reach.CHECKED)
def coded_lookup_rows(
    weight: Term,
    rows: Term | None,
    columns: Term | None,
    ids: Term,
    *,
    padding_idx: int,
    drops_last_axis: bool,
) -> Term:
    if weight.dtype != np.int8:
        raise NoCompiledForm(f"its codes are {weight.dtype}")
    shape = _looked_up_shape(weight.shape, ids.shape, drops_last_axis)
    as_stored = row_ops.Row(weight.row.width, key=Key("codes", _position(weight)))
    out = taken(
        Term(as_stored, weight.shape, weight.region), 0, ids, shape, padding_idx, "take_codes"
    )
    if rows is not None:
        out = out * taken(rows.reshape((weight.shape[0], 1)), 0, ids, (*shape[:-1], 1), padding_idx)
    return out if columns is None else out * columns
