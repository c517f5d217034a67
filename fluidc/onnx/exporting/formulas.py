"""ONNX forms of the primitives, and through them of every operator that is written in them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fluidc.errors import UnsupportedError
from fluidc.graph_compiler.dtypes import FLOATS, NUMPY_DTYPES, VarType, as_var_type
from fluidc.graph_compiler.ops.algebra.moves import reshape, transpose, window
from fluidc.graph_compiler.ops.algebra.primitives import (
    AlongLines,
    Pointwise,
    Predicate,
    Primitive,
    Reduction,
)
from fluidc.graph_compiler.ops.algebra.symbols import Symbol
from fluidc.graph_compiler.ops.algebra.typed import outline_of
from fluidc.graph_compiler.ops.named_sizes import static_form
from fluidc.graph_compiler.ops.registry import OpDef, parameter_name, parameters_of
from fluidc.graph_compiler.ops.sizes import Hints, broadcast_shapes, is_one
from fluidc.graph_compiler.ops.values import Shape
from fluidc.onnx.exporting import moves
from fluidc.onnx.exporting.along_axes import along_lines, reduced
from fluidc.onnx.exporting.functions import OF_ANY_NUMBERS, OF_FLOATS
from fluidc.onnx.exporting.graph import Graph
from fluidc.onnx.exporting.integers import OF_INTEGERS
from fluidc.onnx.exporting.tensors import Call, Tensor, require
from fluidc.runtime.dimensions import Size, Undecided, frozen, is_static

# These primitives have ONNX's names.
_SAME = (
    *("add", "sub", "mul", "div", "pow", "max", "min", "abs", "sign", "floor", "ceil", "round"),
    *("sqrt", "exp", "log", "sin", "cos", "tanh", "clip", "greater", "equal"),
)
_KINDS = {name: name.title() for name in _SAME} | {"greater_equal": "GreaterOrEqual"}
# OpenVINO's give a number for a NaN.
_LOSE_NAN = ("max", "min", "clip", "exp")


class Traced(Symbol):
    """Stands for a tensor in Fluid's shape; applying a primitive to it appends ONNX nodes."""

    def __init__(self, g: Graph, tensor: Tensor, shape: Shape | None = None) -> None:
        """`shape` is that of `tensor`, with the named dimensions that it is known to have."""
        self.g, self.tensor, self.dtype = g, tensor, NUMPY_DTYPES[tensor.dtype]
        sizes = list(map(g.dimensions.as_size, tensor.shape) if shape is None else shape)
        if tensor.lengths:
            sizes[0] = g.dimensions.rows
        self.shape = tuple(sizes)
        for axis, size in enumerate(sizes, tensor.lod_level):
            g.dimensions.bind(size, partial(g.sizes, tensor.name, axis, axis + 1))

    def reshape(self, shape: Sequence[int]) -> Traced:
        if list(map(frozen, shape)) == list(map(frozen, self.shape)):
            return self
        name = moves.reshape(self.g, tuple(shape), self.tensor, self.shape)
        return _result(self.g, name, tuple(shape), self.tensor.dtype, [self])

    def transpose(self, order: Sequence[int]) -> Traced:
        return transpose(self, order)

    def positions(self, count: int) -> Traced:
        g = self.g
        name = g.positions(g.squeeze(g.dimensions.tensor(count), [0]))
        return _result(g, name, (count,), VarType.INT64, [])

    def as_sizes(self, hints: Hints) -> list[int]:
        g, x = self.g, self.tensor
        if x.constant is not None:
            return x.constant.ravel().tolist()
        require(is_static(*self.shape), "the number of its sizes is unknown")
        vector = g.reshape(g.cast(x.name, VarType.INT64), -1)
        sizes = [g.dimensions.new_integer() for _ in range(math.prod(self.shape))]
        for position, size in enumerate(sizes):
            g.dimensions.bind(size, partial(g.slice, vector, 0, position, position + 1))
        return sizes

    def cast(self, dtype: Any) -> Traced:
        return Traced(self.g, self.g.converted(self.tensor, as_var_type(dtype)), self.shape)

    def native(self, kind: str, *others: Traced, **attrs: Any) -> Traced:
        """One of ONNX's own element-wise operators."""
        operands = [self, *others]
        name = self.g(kind, *(x.tensor.name for x in operands), **attrs)
        return _result(self.g, name, _broadcast(operands), self.tensor.dtype, operands)

    def apply(self, primitive: Primitive, operands: Sequence[Any], scalars: Sequence[Any]) -> Any:
        g, x = self.g, self.tensor
        if isinstance(primitive, Pointwise):
            return _pointwise(g, primitive, operands, scalars)
        if primitive is reshape:
            return self.reshape(*scalars)
        # ONNX's own operators check what the primitive requires.
        required = list(g.dimensions.required)
        shape = outline_of(primitive, operands, scalars).shape
        g.dimensions.required = required
        if isinstance(primitive, AlongLines):
            name = along_lines(g, primitive.name, x, scalars)
        elif isinstance(primitive, Reduction):
            name = reduced(g, primitive.name, x, *scalars)
        elif primitive is window:
            name = moves.window(g, self.shape, x, *scalars)
        else:
            tensors = [operand.tensor for operand in operands]
            name = moves.STRUCTURED[primitive.name](g, shape, *tensors, *scalars)
        dtype = VarType.INT64 if primitive.name == "check_indices" else x.dtype
        return _result(g, name, shape, dtype, operands)


def _result(
    g: Graph, name: str, shape: Shape, dtype: VarType, operands: Sequence[Traced]
) -> Traced:
    lengths = next((x.tensor.lengths for x in operands if x.tensor.lengths), "")
    return Traced(g, Tensor(name, static_form(shape), dtype, lengths), shape)


def _broadcast(operands: Sequence[Traced]) -> Shape:
    """The shape of an element-wise result."""
    shape = broadcast_shapes(*(x.shape for x in operands))
    if any(x.tensor.lengths for x in operands):
        for x in operands:
            is_shared = x.ndim < len(shape) or is_one(x.shape[0])
            fits = x.ndim == len(shape) if x.tensor.lengths else is_shared
            require(fits, "it mixes rows and sequences")
    return shape


def _pointwise(
    g: Graph, primitive: Primitive, operands: Sequence[Any], scalars: Sequence[Any]
) -> Traced:
    kind = primitive.name
    values = operands[1:] if kind == "select" else operands
    typed = [x.dtype for x in values if isinstance(x, Traced | np.generic)]
    dtype = as_var_type(np.result_type(*typed))
    if kind in OF_ANY_NUMBERS:
        return OF_ANY_NUMBERS[kind](*operands, *scalars)
    if kind in OF_FLOATS and dtype in FLOATS:
        return OF_FLOATS[kind](*operands)
    working: VarType = VarType.INT32 if dtype == VarType.BOOL else dtype
    if kind in ("both", "either"):
        working = VarType.BOOL

    def name_of(operand: Any, wanted: VarType = working) -> str:
        if isinstance(operand, Size):
            return g.cast(g.dimensions.tensor(operand), wanted)
        if isinstance(operand, Traced):
            return g.converted(operand.tensor, wanted).name
        return g.constant(operand, wanted)

    names = [name_of(operand) for operand in (*values, *scalars)]
    if kind == "select":
        name = g("Where", name_of(operands[0], VarType.BOOL), *names)
    elif kind in ("both", "either"):
        name = g("And" if kind == "both" else "Or", *names)
    elif kind == "not_equal":
        name = g.differs(*names)
    elif kind in OF_INTEGERS and dtype not in FLOATS:
        name = OF_INTEGERS[kind](g, names[0], names[1], working)
    else:
        require(kind in _KINDS, f"ONNX has no {kind} of {NUMPY_DTYPES[dtype]}")
        name = g(_KINDS[kind], *names)
    if kind in _LOSE_NAN and dtype in FLOATS:
        for operand in (name_of(x) for x in values if isinstance(x, Traced)):
            name = g("Where", g("IsNaN", operand), operand, name)
    if isinstance(primitive, Predicate):
        dtype = working = VarType.BOOL
    traced = [x for x in operands if isinstance(x, Traced)]
    return _result(g, name, _broadcast(traced), working, traced).cast(dtype)


def is_formula(op: OpDef) -> bool:
    """Whether it compiles, and is written in primitives alone. It may have a converter too."""
    return op.rows is not None and (op.rows.maps or op.formula is not None)


def convert_formula(g: Graph, call: Call) -> list[Tensor]:
    op = call.definition
    assert op.rows is not None
    inputs = {slot: [Traced(g, x) for x in given] for slot, given in call.inputs.items()}
    function = op.formula or op.rows.function
    names, attributes = parameters_of(function)
    if op.formula is None:
        for slot in inputs:
            require(parameter_name(slot) in names or len(inputs) == 1, f"it has the input {slot}")
    operands = list(op.by_name(inputs).values())[: len(names)]
    try:
        results = function(*operands, **{key: call.attrs[key] for key in attributes})
    except Undecided:
        raise UnsupportedError("it needs a size that the model leaves unknown") from None
    return [x.tensor for x in (results if isinstance(results, list) else [results])]


def with_sizes_checked(g: Graph, x: Tensor) -> Tensor:
    """`x`. The run fails unless the sizes that its formula has required to be equal are."""
    required, g.dimensions.required = g.dimensions.required, []
    if not required:
        return x
    sides = [g.join(*map(g.dimensions.tensor, side)) for side in zip(*required, strict=True)]
    return x.like(g.checked(x.name, g.differs(*sides), "sizes that must be equal differ", x.dtype))
