"""Matrix products, in the precision of the operator at work."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fluidc._kernels import backend, bfloat16, decoded, formats, gemm, int8, int16
from fluidc.errors import NoCompiledForm
from fluidc.runtime import arrays, lines
from fluidc.runtime.codes import Coded, coded_and_packed, packed_for_decoding
from fluidc.runtime.derived import derived, is_frozen
from fluidc.runtime.dimensions import computed, example_of, frozen, is_static
from fluidc.runtime.tracing import current, launch

MOST_SHARED = gemm.MOST_SHARED
# The precision of a product whose factors are known to be whole numbers within 255 of zero.
WHOLE_NUMBERS = "whole numbers"
# 8 bits, with the one rounding that all CPUs share. Version 1 of stored models has it.
BY_ROWS = "int8 by rows"
IN_8_BITS = "int8", BY_ROWS
# That of a product in float32 whose weight was stored in 8 bits, and can stay so.
FROM_CODES = "float32 from codes"
_NAMES = {
    formats.BFLOAT16: "bfloat16",
    formats.INT8: "int8",
    formats.INT8_BY_ROWS: BY_ROWS,
    formats.INT16: "int16",
    formats.DECODED: FROM_CODES,
}
_BYTES = np.dtype(np.uint8)
# The small product adds its terms one after another, which loses the late ones of a long sum.
_DEEPEST_SMALL_PRODUCT = 4096
_LARGEST_BLAS_SIZE = 2**31 - 1
# bfloat16 repays the rounding of its factors from this depth and this many columns on, from this
# many rows if b must be rounded for them alone, and from this many multiply-adds.
_NARROWEST_ROUNDED, _FEWEST_ROWS_ROUNDED, _LEAST_WORK_ROUNDED = 32, 16, 1 << 17
_MANY_ROWS = 1 << 20
# A smaller weight stays in the cache as floats, where it is read faster than it could be decoded.
_SMALLEST_DECODED = 1 << 17


class Factor(NamedTuple):
    """The right side of products: a matrix, or the bytes of a packed one."""

    data: Any
    precision: int
    is_packed: bool
    k: int
    n: int


class Limit(NamedTuple):
    """Only the first `count[0] * factor` rows, or terms of each sum, are computed."""

    count: Any
    of_depth: bool = False
    factor: int = 1


def _readable(x: Any, may_overlap: bool = False) -> Any:
    """`x`, or a copy if the formats cannot read the strides of its last two axes."""
    x = arrays.deferred(x)
    (rows, cols), (row, col), size = x.shape[-2:], x.strides[-2:], x.itemsize
    uses_blas = backend.blas_limit is not None
    if uses_blas and any(n > _LARGEST_BLAS_SIZE for n in (rows, cols, row // size, col // size)):
        raise ValueError(f"BLAS takes sizes up to {_LARGEST_BLAS_SIZE}, but got {list(x.shape)}")
    if col == size and ((may_overlap and not uses_blas) or row >= cols * size or rows == 1):
        return x
    if row == size and col >= rows * size:
        return x
    return arrays.copy_into(arrays.empty(x.shape, x.dtype), x)


def _gains_from_bfloat16(m: int, k: int, n: int, is_packed: bool) -> bool:
    kernel = bfloat16.choice.selected()
    if kernel in ("none", "portable"):
        # The portable kernel is there to show the rounding, so it rounds all that it can.
        return kernel == "portable"
    if k < _NARROWEST_ROUNDED or n < _NARROWEST_ROUNDED:
        return False
    # Reading a weight takes as long as multiplying about three rows by it.
    return (is_packed or m >= _FEWEST_ROWS_ROUNDED) and (m + 3) * k * n >= _LEAST_WORK_ROUNDED


def _format_in_8_bits() -> int:
    """Selecting a kernel enters it in the table."""
    is_by_rows = current.precision == BY_ROWS
    (int8.by_rows if is_by_rows else int8.choice).selected()
    return formats.INT8_BY_ROWS if is_by_rows else formats.INT8


def precision_for(dtype: np.dtype[Any], m: int, k: int, n: int, is_packed: bool) -> int:
    """The format for a product of these sizes. If b `is_packed`, that is done ahead of it."""
    if dtype != np.float32:
        return formats.FULL
    if current.precision == "bfloat16" and _gains_from_bfloat16(m, k, n, is_packed):
        return formats.BFLOAT16
    if current.precision in IN_8_BITS and is_packed and k <= int8.DEEPEST:
        return _format_in_8_bits()
    if current.precision == WHOLE_NUMBERS and is_packed and k <= int16.DEEPEST:
        return formats.FULL if int16.choice.selected() == "none" else formats.INT16
    if current.precision == FROM_CODES and is_packed and k * n >= _SMALLEST_DECODED:
        return formats.DECODED
    return formats.FULL


def note(precision: int, dtype: np.dtype[Any], k: int, n: int) -> None:
    """For `explain`."""
    if current.trace is None:
        return
    verdict = _NAMES.get(precision, dtype.name)
    if precision == formats.FULL and current.precision == "bfloat16":
        verdict += ", since bfloat16 would gain nothing"
    current.trace.products.append((example_of(k), example_of(n), verdict))


def _pack(precision: int, b: Any) -> Any:
    size = computed("packed_size", precision, b.itemsize, *b.shape)
    packed = arrays.empty((size,), _BYTES)
    launch("pack", [packed], [b], (precision,))
    return packed


def _in_8_bits(name: str, pack: Callable[..., Any], sources: list[Any]) -> Factor:
    k, n = sources[0].shape
    packed = derived(name, pack, sources, ((int8.packed_size(k, n),), _BYTES))
    return Factor(packed, _format_in_8_bits(), True, k, n)


def _coded_factor(b: Coded) -> Factor:
    b.check()
    sources, is_given = [x for x in b if x is not None], [x is not None for x in b]
    if current.trace is not None and not all(map(is_frozen, sources)):
        raise NoCompiledForm("its 8-bit weight may change from run to run")

    def pack(*given: Any) -> Any:
        rest = iter(given)
        return Coded(*(next(rest) if is_there else None for is_there in is_given)).packed()

    note(_format_in_8_bits(), b.dtype, *b.shape)
    return _in_8_bits(f"packed codes {is_given}", pack, sources)


def factor_of(b: Any, is_reused: bool = False, rows: int = _MANY_ROWS) -> Factor:
    """A frozen weight is packed once for all runs. Another matrix is packed if it `is_reused`.

    Each product with it has about this many `rows`.
    """
    if isinstance(b, Coded):
        return _coded_factor(b)
    if b.ndim != 2 or not arrays.is_real(b):
        raise ValueError(f"a product takes matrices of floats, but got {b.dtype}{list(b.shape)}")
    # Only a weight is worth its 8-bit codes.
    is_packed = is_frozen(b) or (is_reused and current.precision not in (*IN_8_BITS, FROM_CODES))
    precision, trace = (
        precision_for(b.dtype, rows, b.shape[0], b.shape[1], is_packed),
        current.trace,
    )
    note(precision, b.dtype, *b.shape)
    if precision in (formats.INT8, formats.INT8_BY_ROWS):
        return _in_8_bits("coded and packed", coded_and_packed, [b])
    if precision == formats.DECODED:
        size = (decoded.packed_size(*b.shape),), _BYTES
        return Factor(derived("codes", packed_for_decoding, [b], size), precision, True, *b.shape)
    if is_frozen(b):
        result = (computed("packed_size", precision, b.itemsize, *b.shape),), _BYTES
        packed = derived(f"pack {precision}", functools.partial(_pack, precision), [b], result)
        return Factor(packed, precision, True, *b.shape)
    b = _readable(b)
    if trace is None:
        return Factor(_pack(precision, b) if is_reused else b, precision, is_reused, *b.shape)
    geometry = map(frozen, (b.offset, *b.shape, *b.strides))
    key = "factor", b.buffer, trace.version_of(b.buffer), precision, *geometry
    # An unrolled loop multiplies by the same weight in each step.
    is_reused |= key in trace.shared and b.buffer.is_input
    if not is_reused:
        trace.shared.setdefault(key, None)
        return Factor(b, precision, False, *b.shape)
    if trace.shared.get(key) is None:
        trace.shared[key] = _pack(precision, b)
    return Factor(trace.shared[key], precision, True, *b.shape)


def _checked_addend(addend: Any, out: Any) -> Any:
    if addend is None or addend is out:
        return addend
    m, n = out.shape
    if addend.dtype != out.dtype or addend.shape not in ((n,), (1, n), (m, n)):
        raise ValueError(
            f"cannot add {addend.dtype}{list(addend.shape)} to {out.dtype}{list(out.shape)}"
        )
    return arrays.broadcast_to(arrays.with_dense_lines(addend), (m, n))


def _check_factors(a: Any, b: Any) -> None:
    if a.dtype != b.dtype:
        raise ValueError(f"both factors must have one dtype, but they are {a.dtype} and {b.dtype}")
    if not arrays.is_real(a):
        raise ValueError(f"it computes in float32 or float64, but got {a.dtype}")
    if a.ndim != b.ndim or a.ndim < 2 or (*a.shape[:-2], a.shape[-1]) != b.shape[:-1]:
        raise ValueError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")


def _launch(
    outs: Sequence[Any],
    lefts: Sequence[Any],
    right: Factor,
    addends: Sequence[Any],
    scale: float = 1.0,
    limit: Limit | None = None,
    fills_gaps: bool = False,
) -> None:
    count, of_depth, factor = limit or Limit(None)
    applies_to = gemm.LIMITS_DEPTH if of_depth else gemm.LIMITS_ROWS
    integers = len(outs), right.precision, right.is_packed, applies_to, factor
    inputs = [right.data, *lefts, *addends, count]
    launch("product", outs, inputs, integers, (scale,), fills_gaps=fills_gaps)


def product(
    a: Any,
    b: Any,
    addend: Any = None,
    out: Any = None,
    scale: float = 1.0,
    limit: Limit | None = None,
) -> Any:
    """`scale * (a @ b + addend)` for matrices. The addend is one row, or all, or `out` itself."""
    _check_factors(a, b)
    shape = a.shape[0], b.shape[1]
    if out is None:
        out = arrays.empty(shape, a.dtype)
    elif (out.shape, out.dtype) != (shape, a.dtype) or arrays.with_dense_lines(out) is not out:
        raise ValueError(f"the product is {a.dtype}{list(shape)}, which its output cannot hold")
    left, right = _readable(a, may_overlap=True), factor_of(b, rows=shape[0])
    _launch([out], [left], right, [_checked_addend(addend, out)], scale, limit)
    return out


def weight_gradient(a: Any, d: Any, b: Any, total: Any = None, limit: Limit | None = None) -> Any:
    """`total + a.T @ d`, the gradient of `b` in `a @ b`. If `b` is a transposed view, so is it."""
    if b.strides[1] == b.itemsize or b.strides[0] != b.itemsize:
        return product(a.T, d, total, total, limit=limit)
    flipped = None if total is None else total.T
    return product(d.T, a, flipped, flipped, limit=limit).T


def shared_products(
    lefts: Sequence[Any], b: Any, outs: Sequence[Any], adds: bool, limit: Limit | None = None
) -> None:
    """Set each of `outs` to its `left @ b`, or add that to it. `b` is packed once for them all.

    If they are set, they are parts of new arrays that nothing else has written to.
    """
    for left in lefts:
        _check_factors(left, b)
    addends = outs if adds else [None] * len(outs)
    right = factor_of(b, rows=sum(left.shape[0] for left in lefts))
    _launch(outs, list(map(_readable, lefts)), right, addends, limit=limit, fills_gaps=not adds)


def batched_product(a: Any, b: Any, scale: float = 1.0) -> Any:
    """`scale * a[i] @ b[i]` for `[..., m, k]` and `[..., k, n]`, of any strides."""
    _check_factors(a, b)
    (m, k), n, batch = a.shape[-2:], b.shape[-1], a.shape[:-2]
    out = arrays.empty((*batch, m, n), a.dtype)
    # Tiles have no use for so few columns, or for so little work.
    is_small = (is_static(n) and n < 4) or (is_static(m, n, k) and m * n * k < 2000)
    if is_small and k <= _DEEPEST_SMALL_PRODUCT:
        precision, count = formats.FULL, math.prod(batch)
        outs, lefts, rights = (arrays.reshaped(x, (count, *x.shape[-2:])) for x in (out, a, b))
        lines.small_products(outs, lefts, rights, scale)
    else:
        precision = precision_for(a.dtype, m, k, n, is_packed=False)
        _launch([out], [_readable(a)], Factor(_readable(b), precision, False, k, n), [None], scale)
    note(precision, a.dtype, k, n)
    return out
