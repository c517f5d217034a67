"""Making, copying and combining arrays element by element. Each function takes Deferred ones
too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fluidc._kernels import elementwise as kernels
from fluidc._kernels import weights
from fluidc._kernels.dispatch import ROW_KERNELS
from fluidc.errors import NoCompiledForm
from fluidc.runtime import size_tensors
from fluidc.runtime.dimensions import Shape, Size, is_static
from fluidc.runtime.tracing import current, launch
from fluidc.runtime.views import Buffer, View

BOOL, INT64, FLOAT64 = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)
PREDICATES = frozenset(["greater", "greater_equal", "equal", "not_equal", "both", "either"])
# For fewer elements, one thread is enough and NumPy's call is the cheaper.
THREADED_SIZE = 1 << 15
# The dtypes that a task can convert between, by their characters.
_CONVERTIBLE = "?Bbhilqfd"
_NO_SCALARS = (0.0,) * 4
_UFUNC_KERNELS = {
    np.add: "add",
    np.subtract: "sub",
    np.multiply: "mul",
    np.divide: "div",
    np.floor_divide: "floordiv",
    np.remainder: "mod",
    np.maximum: "max",
    np.minimum: "min",
    np.absolute: "abs",
    np.sqrt: "sqrt",
    np.greater: "greater",
    np.greater_equal: "greater_equal",
    np.equal: "equal",
    np.not_equal: "not_equal",
    np.logical_and: "both",
    np.logical_or: "either",
}


class Deferred(View, NDArrayOperatorsMixin):
    """An array that a later run will have. Views of it cost nothing, and arithmetic adds tasks.

    Whatever would need its values raises NoCompiledForm.
    """

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    def reshape(self, *sizes: Any) -> Deferred:
        shape = list(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes)
        for axis, size in enumerate(shape):
            if is_static(size) and size == -1:
                shape[axis] = self.size // math.prod(shape[:axis] + shape[axis + 1 :])
        if math.prod(shape) != self.size:
            raise ValueError(f"cannot reshape {list(self.shape)} to {shape}")
        view = self.reshaped_in_place(tuple(shape))
        return self.copy().reshape(shape) if view is None else view

    def ravel(self) -> Deferred:
        return self.reshape((self.size,))

    def copy(self) -> Deferred:
        return copy_into(empty(self.shape, self.dtype), self)

    def astype(self, dtype: Any, copy: bool = True) -> Deferred:
        return self.copy() if copy and dtype == self.dtype else converted(self, dtype)

    def item(self) -> int:
        """One constant; or one integer or bool, as a size."""
        if self.size != 1:
            raise ValueError(f"expected one number, but got {list(self.shape)}")
        if self.buffer.constant is not None and self.has_static_layout:
            return self.within(self.buffer.constant).item()
        items = size_tensors.items_of(self)
        return largest_in(self) if items is None else items.item()

    def tolist(self) -> list[int]:
        """A vector of integers, as sizes."""
        (count,) = self.shape
        return [self[position].item() for position in range(count)]

    def __setitem__(self, index: Any, value: Any) -> None:
        copy_into(self[index], value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = None) -> Any:
        if ufunc in (np.less, np.less_equal):
            ufunc, operands = np.greater if ufunc is np.less else np.greater_equal, operands[::-1]
        if ufunc is np.negative:
            ufunc, operands = np.multiply, (*operands, -1)
        if method != "__call__" or ufunc not in _UFUNC_KERNELS:
            raise NoCompiledForm(f"no task does NumPy's {ufunc.__name__}")
        return elementwise(_UFUNC_KERNELS[ufunc], operands, out=out and out[0])

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NoCompiledForm("it needs the values of a tensor, or its sizes as plain numbers")

    __array__ = __array_function__ = __len__ = __iter__ = __float__ = __index__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        raise NoCompiledForm(f"no task does NumPy's {name}")

    def __bool__(self) -> bool:
        return bool(self.item())

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def is_tensor(x: Any) -> bool:
    return isinstance(x, np.ndarray | Deferred)


def is_real(x: Any) -> bool:
    """Whether it has one of the dtypes that the kernels compute in."""
    return x.dtype.char in "fd"


def check_reals(first: Any, *others: Any, rank: int) -> None:
    """All must have this rank, and the same one of the dtypes that the kernels compute in."""
    if not is_real(first):
        raise ValueError(f"expected float32 or float64, but got {first.dtype}")
    for x in (first, *others):
        if x.dtype != first.dtype:
            raise ValueError(f"expected {first.dtype}, but got {x.dtype}")
        if x.ndim != rank:
            raise ValueError(f"expected {rank} axes, but got {list(x.shape)}")


def check_shaped(x: Any, shape: Shape) -> None:
    if x.shape != shape:
        raise ValueError(f"expected the shape {list(shape)}, but got {list(x.shape)}")


def is_deferred(*operands: Any) -> bool:
    """Whether any of these has values that only a run knows."""
    return any(isinstance(operand, Deferred | Size) for operand in operands)


def empty(shape: Sequence[int], dtype: Any) -> Any:
    if current.trace is None:
        return np.empty(shape, dtype)
    if any(size < 0 for size in shape):
        raise ValueError(f"a shape cannot have a negative size, but is {list(shape)}")
    return Deferred.of_whole(Buffer(np.dtype(dtype), tuple(shape)))


def full(shape: Sequence[int], value: Any, dtype: Any) -> Any:
    if current.trace is None and math.prod(shape) < THREADED_SIZE:
        return np.full(shape, value, dtype)
    return copy_into(empty(shape, dtype), as_array(value, np.dtype(dtype)))


def zeros(shape: Sequence[int], dtype: Any) -> Any:
    return full(shape, 0, dtype)


def positions(count: int) -> Any:
    """0, 1, 2 and so on, as int64."""
    out = empty((count,), INT64)
    launch("positions", [out])
    return out


def deferred(x: Any) -> Any:
    """`x` as a Deferred array if something is being traced, so that any sizes may be used on it."""
    if current.trace is None or isinstance(x, Deferred):
        return x
    view = current.trace.view_of(x)
    return Deferred(view.buffer, view.dtype, view.shape, view.strides, view.offset)


def size_tensor(sizes: Any, dtype: Any = INT64) -> Any:
    """An array of these sizes. In a trace they stay known, and cost a task only if one reads
    them.
    """
    items = np.array(sizes, object)
    if is_static(*items.flat):
        return np.array(items.tolist(), INT64).reshape(items.shape).astype(dtype)
    out = empty(items.shape, INT64)
    launch("write_sizes", [out], integers=list(items.flat))
    if dtype != INT64:
        out = copy_into(empty(items.shape, dtype), out)
    if out.dtype.kind == "i" and out.itemsize >= 4:
        out.buffer.sizes = items
    return out


def as_array(operand: Any, dtype: np.dtype[Any]) -> Any:
    """A plain number takes `dtype`."""
    if isinstance(operand, Size):
        return size_tensor(operand, dtype)
    if isinstance(operand, int | float | np.generic):
        return np.array(operand).astype(dtype)
    return operand


def broadcast_to(x: Any, shape: Shape) -> Any:
    if type(x) is np.ndarray and is_static(*shape):
        return x if x.shape == shape else np.broadcast_to(x, shape)
    return deferred(x).broadcast_to(shape)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            known = result[axis]
            if is_static(known) and known == 1:
                result[axis] = size
            elif not (is_static(size) and size == 1) and size != known and size != 1:
                if known != 1:
                    raise ValueError(f"the shapes {[list(s) for s in shapes]} do not broadcast")
                result[axis] = size
    return tuple(result)


def is_dense(x: Any) -> bool:
    return x.is_dense if isinstance(x, View) else x.flags.c_contiguous


def copy_into(target: Any, source: Any) -> Any:
    """`target[...] = source`, for arrays that do not overlap. Returns `target`."""
    _copy_into(target, source)
    return target


def fill_gap(target: Any, source: Any) -> None:
    """As `copy_into`, for a part of a new array that nothing has written to yet."""
    _copy_into(target, source, fills_gaps=True)


def _copy_into(target: Any, source: Any, fills_gaps: bool = False) -> None:
    source = as_array(source, target.dtype)
    has_kernel = target.dtype == source.dtype and target.itemsize <= 8
    has_kernel |= target.dtype.char in _CONVERTIBLE and source.dtype.char in _CONVERTIBLE
    if current.trace is None and (target.size < THREADED_SIZE or not has_kernel):
        target[...] = source
        return
    if not has_kernel:
        raise NoCompiledForm(f"no task converts {source.dtype} to {target.dtype}")
    source = broadcast_to(deferred(source), target.shape)
    launch("elementwise", [target], [source], (kernels.ONLY_COPIES, 0), fills_gaps=fills_gaps)


def contiguous(x: Any) -> Any:
    """`x`, or a copy in C order if it is in another."""
    x = deferred(x)
    return x if is_dense(x) else copy_into(empty(x.shape, x.dtype), x)


def with_dense_lines(x: Any) -> Any:
    """`x`, or a copy if its last axis has gaps."""
    x = deferred(x)
    return x if x.strides[-1] == x.itemsize or x.shape[-1] == 1 else contiguous(x)


def converted(x: Any, dtype: Any) -> Any:
    """`x.astype(dtype, copy=False)`."""
    dtype = np.dtype(dtype)
    if x.dtype == dtype:
        return x
    if not is_deferred(x):
        return x.astype(dtype)
    if (items := size_tensors.items_of(x)) is not None and dtype.kind == "i":
        return size_tensor(items, dtype)
    return copy_into(_empty_like([x], x.shape, dtype), x)


def reshaped(x: Any, shape: Shape) -> Any:
    """`x.reshape(shape)`, with any large copy that it needs made on all threads."""
    if not is_static(*shape):
        x = deferred(x)
    elif type(x) is np.ndarray and x.size >= THREADED_SIZE and current.trace is None:
        keeps_axes = [size for size in x.shape if size != 1] == [s for s in shape if s != 1]
        x = x if keeps_axes else contiguous(x)
    return x.reshape(shape)


def narrowed(x: Any, axis: int, start: int, count: int, step: int = 1) -> Any:
    """`count` elements along `axis`, `step` apart, which are known to lie within it."""
    if isinstance(x, View) or not is_static(start, count, step):
        return deferred(x).narrowed(axis, start, count, step)
    stop = start + count * step
    part = slice(start, None if stop < 0 else stop, step) if count else slice(0)
    return x[(slice(None),) * axis + (part,)]


def concatenate(parts: Sequence[Any], axis: int) -> Any:
    """`np.concatenate` of one dtype, along an axis that is counted from the front."""
    first = parts[0]
    if not is_deferred(*parts) and (current.trace or first.size * len(parts) < THREADED_SIZE):
        return np.concatenate(parts, axis)
    if items := size_tensors.all_items(parts):
        return size_tensor(np.concatenate(items, axis), first.dtype)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    if any(
        p.ndim != first.ndim or (p.shape[:axis], p.shape[axis + 1 :]) != (before, after)
        for p in parts
    ):
        raise ValueError(f"the shapes {[list(part.shape) for part in parts[:4]]} do not fit")
    shape = (*before, sum(part.shape[axis] for part in parts), *after)
    out, start = _empty_in_order_of(first, shape, first.dtype), 0
    for part in parts:
        fill_gap(narrowed(out, axis, start, part.shape[axis]), part)
        start += part.shape[axis]
    return out


def _empty_in_order_of(leader: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
    """With its axes in memory as the leader's are, so that channels stay last, for example."""
    if not isinstance(leader, View) or any(is_static(s) and s == 0 for s in leader.strides):
        return empty(shape, dtype)
    order = leader.axes_in_memory()
    out = empty([shape[axis] for axis in order], dtype)
    return out.transpose([order.index(axis) for axis in range(len(order))])


def _empty_like(operands: Sequence[Any], shape: Shape, dtype: np.dtype[Any]) -> Any:
    leader = next((x for x in operands if x.ndim == len(shape)), None)
    return _empty_in_order_of(leader, shape, dtype)


def elementwise(
    kernel: str, operands: Sequence[Any], scalars: Sequence[float] = (), out: Any = None
) -> Any:
    """A pointwise kernel's result. The operands broadcast, and plain numbers take the others'
    dtype.

    The first operand of "select" may have any dtype. Integers wrap around, and `div` truncates
    them.
    """
    values = operands[1:] if kernel == "select" else operands
    dtypes = [x.dtype for x in values if hasattr(x, "dtype")] or [np.result_type(*values)]
    dtype = np.result_type(*dtypes)
    result_dtype = BOOL if kernel in PREDICATES else dtype
    if out is None and dtype.kind == "i" and is_deferred(*operands):
        items = size_tensors.elementwise(kernel, operands)
        if items is not None:
            return size_tensor(items, result_dtype)
    if dtype.char in "fd":
        choice = dtype.itemsize, ROW_KERNELS[kernel]
    elif dtype.char in _CONVERTIBLE and kernel in kernels.INTEGER_KERNELS:
        choice = kernels.IN_INTEGERS, kernels.INTEGER_KERNELS[kernel]
        if not all(_fits(x, dtype) for x in values):
            raise NoCompiledForm(f"it mixes {dtype} with a number that this cannot hold")
    else:
        raise NoCompiledForm(f"no task computes {kernel} in {dtype}")
    inputs = [deferred(as_array(x, dtype)) for x in operands]
    if any(x.dtype.char not in _CONVERTIBLE for x in inputs):
        raise NoCompiledForm("it has an operand that no task can read")
    shape = broadcast_shapes(*(x.shape for x in inputs))
    if out is None:
        out = _empty_like(inputs, shape, result_dtype)
    divides = dtype.kind != "f" and kernel in ("div", "floordiv", "mod")
    inputs = [broadcast_to(x, out.shape) for x in inputs]
    if not launch(
        "elementwise", [out], inputs, choice, (*scalars, *_NO_SCALARS), can_refuse=divides
    ):
        raise ValueError("an integer is divided by zero")
    return out


def _fits(operand: Any, dtype: np.dtype[Any]) -> bool:
    if not isinstance(operand, int | float):
        return True
    low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= operand <= high and operand == int(operand)


def checked_integers(
    x: Any, low: int, high: int, special: int | None = None, replacement: int = -1
) -> Any:
    """A dense int64 copy of integers that are all in [low, high]; None if one is not.

    Any that equal `special` are accepted, and become `replacement`.
    """
    out = copy_into(empty(x.shape, INT64), x)
    # Without a special value, one that is replaced by itself must be in range too.
    replaced = (special, replacement) if special is not None else (low, low)
    if special is None and not low <= high:
        return None if out.size else out
    return (
        out if launch("check_range", [out], (), (low, high, *replaced), can_refuse=True) else None
    )


def largest_in(x: Any) -> int:
    """The largest of some integers, as a size; 0 if there are none."""
    if isinstance(x, Deferred):
        assert current.trace is not None
        return current.trace.summary_of("largest_element", [x.ravel()])
    return int(x.max()) if x.size else 0


def unshared(x: Any) -> Any:
    """`x`, or a copy if it is part of an array that an optimizer might update."""
    if isinstance(x, Deferred):
        return x.copy() if x.buffer.is_weight and not x.buffer.is_frozen else x
    return weights.unshared(x) if current.trace is None else x


def can_overwrite(x: Any) -> bool:
    """Whether a gradient may work in an array that its forward function made for it."""
    return isinstance(x, Deferred) and x.buffer not in current.trace.given  # type: ignore[union-attr]
