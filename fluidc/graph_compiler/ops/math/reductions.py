"""Sums, extremes and other reductions over axes."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ops.algebra.axes import Axes, largest, product, smallest, spread, total
from fluidc.graph_compiler.ops.algebra.primitives import Reduction
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.axis_rules import AxisLink, Use, all_but
from fluidc.graph_compiler.ops.operands import checked_axis, dense_form, numeric
from fluidc.graph_compiler.ops.registry import OpDef, Spec, operator
from fluidc.graph_compiler.ops.values import Array, Lod, Shape
from fluidc.runtime import arrays


def _reduced_shape(shape: Shape, axes: Axes, keep_dim: bool = True) -> Shape:
    if keep_dim:
        return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])
    return tuple([size for axis, size in enumerate(shape) if axis not in axes]) or (1,)


def _term_count(shape: Shape, axes: Axes) -> int:
    return math.prod([shape[axis] for axis in axes])


@lru_cache(maxsize=256)
def _sorted_axes(rank: int, dim: Axes, reduce_all: bool) -> Axes:
    if reduce_all or not dim:
        return tuple(range(rank))
    return tuple(sorted({checked_axis(axis, rank) for axis in dim}))


def truncated_quotient(x: Array, y: Array | int) -> Array:
    """Integer division that rounds toward zero, as in C."""
    return (x - np.fmod(x, y)) // y


def _averaged(x: Array, axes: Axes) -> Array:
    terms = _term_count(x.shape, axes)
    if arrays.is_real(x):
        return total(x, axes) / terms
    if x.dtype.kind == "f":
        return _averaged(x.astype(np.float32), axes).astype(x.dtype)
    if not terms:
        raise ValueError("there is no mean of no integers")
    return truncated_quotient(total(x.astype(np.int64), axes), terms).astype(x.dtype)


def _share(d_out: Array, terms: int) -> Array:
    if arrays.is_real(d_out):
        return d_out / (terms or 1)
    # A count can be too large for float16.
    return (d_out / np.float64(max(terms, 1))).astype(d_out.dtype, copy=False)


def _boolean(x: Array) -> Array:
    if x.dtype.char != "?":
        raise ValueError(f"expected bool, but got {x.dtype}")
    return x


def _reduced_spec(x: Spec, *, dim: Sequence[int], keep_dim: bool, reduce_all: bool) -> Spec:
    if not x.shape:
        return Spec((1,) if reduce_all else ())
    axes = _sorted_axes(len(x.shape), tuple(dim), reduce_all)
    return Spec(_reduced_shape(x.shape, axes, keep_dim), None, x.lod_level if axes[0] else 0)


def _reduced_axes(use: Use) -> Iterator[AxisLink]:
    attrs = use.attrs
    axes = _sorted_axes(use.rank(), tuple(attrs["dim"]), attrs["reduce_all"])
    return all_but(use, "X", axes, drops=not attrs["keep_dim"])


def _reduction(
    type: str,
    primitive: Reduction,
    is_mean: bool = False,
    of_bools: Callable[..., Array] | None = None,
) -> OpDef:
    """Declare a reduction. It keeps the LoD if it keeps the rows."""

    @operator(type, outputs="Out Out.lod", infer=_reduced_spec, axes=_reduced_axes, native=True)
    def compute(
        x: Array,
        x_lod: Lod,
        *,
        dim: Sequence[int] = (0,),
        keep_dim: bool = False,
        reduce_all: bool = False,
    ) -> tuple[Array, Lod]:
        x = _boolean(x) if of_bools else numeric(x)
        axes = _sorted_axes(x.ndim, tuple(dim), reduce_all)
        if of_bools and not arrays.is_deferred(x):
            out = of_bools(x, axes, keepdims=True)
        else:
            out = _averaged(x, axes) if is_mean else primitive.twin(x, axes)
        return out.reshape(_reduced_shape(x.shape, axes, keep_dim)), x_lod if axes[0] else ()

    @compute.row_rule(any_dtype=bool(of_bools), maps=True)
    def rows(x: Term, *, dim: Sequence[int], keep_dim: bool, reduce_all: bool) -> Term:
        if of_bools and x.dtype != bool:
            raise NoCompiledForm("its input is not bool")
        axes = _sorted_axes(x.ndim, tuple(dim), reduce_all)
        out = primitive(x, axes) / _term_count(x.shape, axes) if is_mean else primitive(x, axes)
        return out.reshape(_reduced_shape(x.shape, axes, keep_dim))

    def of_shape(
        x_shape: Shape, d_out: Array, *, dim: Sequence[int], reduce_all: bool, **known: Array
    ) -> Array:
        axes = _sorted_axes(len(x_shape), tuple(dim), reduce_all)
        d = d_out.reshape(_reduced_shape(x_shape, axes))
        d = _share(d, _term_count(x_shape, axes)) if is_mean else d
        if "out" in known:
            known["out"] = known["out"].reshape(d.shape)
        return primitive.gradient(0, d=d, shape=x_shape, scalars=(axes,), **known)

    def of_values(
        x: Array, out: Array, d_out: Array, *, dim: Sequence[int], reduce_all: bool
    ) -> Array:
        return of_shape(x.shape, d_out, dim=dim, reduce_all=reduce_all, x=x, out=out)

    if not of_bools:
        compute.gradient("X")(of_values if "x" in primitive.needs else of_shape)
    return compute


reduce_sum = _reduction("reduce_sum", total)
reduce_mean = _reduction("reduce_mean", total, is_mean=True)
_reduction("reduce_prod", product)
_reduction("reduce_max", largest)
_reduction("reduce_min", smallest)
reduce_all = _reduction("reduce_all", smallest, of_bools=np.all)
reduce_any = _reduction("reduce_any", largest, of_bools=np.any)


@operator("mean", infer=lambda: Spec((1,)), native=True)
def mean(x: Array) -> Array:
    return _averaged(numeric(x).ravel(), (0,))


@mean.gradient("X")
def mean_grad(x_shape: Shape, d_out: Array) -> Array:
    return spread(_share(d_out, math.prod(x_shape)).reshape((1,) * len(x_shape)), x_shape)


def verdict_spec() -> Spec:
    return Spec((1,), VarType.BOOL)


def _verdict(type: str, test: Callable[[Array], object]) -> None:
    @operator(type, infer=verdict_spec)
    def compute(x: Array) -> Array:
        return np.array([test(dense_form(x))])


_verdict("isfinite", lambda x: np.isfinite(x).all())
_verdict("isinf", lambda x: np.isinf(x).any())
_verdict("isnan", lambda x: np.isnan(x).any())


@operator("is_empty", infer=verdict_spec, native=True)
def is_empty(x: Array) -> Array:
    return np.array([0 in dense_form(x).shape])
