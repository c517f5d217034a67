"""A matrix of weights in 8 bits: `weight[i, j] = codes[i, j] * rows[i] * columns[j]`.

A product gives each row of its input one scale, so an input that is a thousand times larger than
its neighbours would leave them no codes. But training has then made its weights as much smaller.
So each row of weights hands its own size over to its input, which evens out both.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fluidc._kernels import decoded, int8
from fluidc.runtime.views import Array

# A row is rebalanced if it is this many times larger than a typical one, or this many times smaller
# than its codes could hold. Most matrices have no such row, and their products then do less.
_LARGE_ROW, _SMALL_ROW = 4, 3
_MOST_DOUBLINGS = 40
# Finding codes takes several times the memory of their floats.
_ELEMENTS_AT_ONCE = 1 << 17
# For a weight that is decoded before any product.
LARGEST_TABLE_CODE = 127


class Coded(NamedTuple):
    """Either vector of scales may be None, which stands for ones."""

    codes: Any
    rows: Any
    columns: Any

    @property
    def shape(self) -> Any:
        return self.codes.shape

    @property
    def ndim(self) -> int:
        return 2

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32)

    @property
    def T(self) -> Coded:
        return Coded(self.codes.T, self.columns, self.rows)

    def narrowed(self, axis: int, start: int, count: int) -> Coded:
        if axis == 1:
            return self.T.narrowed(0, start, count).T
        part = slice(start, start + count)
        return Coded(self.codes[part], None if self.rows is None else self.rows[part], self.columns)

    def check(self) -> None:
        if self.codes.dtype != np.int8 or self.codes.ndim != 2:
            raise ValueError(f"expected a matrix of int8 codes, but got {self.codes.dtype}")
        for scales, count in zip((self.rows, self.columns), self.codes.shape, strict=True):
            if scales is not None and (scales.dtype, scales.shape) != (np.float32, (count,)):
                raise ValueError(f"expected int8 codes and {count} float32 scales")

    def packed(self) -> Array:
        """For `formats.INT8`."""
        self.check()
        columns = np.ones(self.shape[1], np.float32) if self.columns is None else self.columns
        if self.rows is None or not len(self.rows):
            return int8.pack(self.codes, None, columns)
        if (self.rows == self.rows[0]).all():
            return int8.pack(self.codes, None, columns * self.rows[0])
        return int8.pack(self.codes, self.rows, columns)


def _over_typical(sizes: Array) -> Array:
    typical = float(np.median(sizes))
    return sizes.astype(np.float64) / typical if typical > 0 else np.ones(len(sizes))


def balance_of(weight: Array) -> Array | None:
    """A power of two for each row, or None if all are 1.

    A large row exceeds the others both in its median, which a large column does not mislead, and in
    its largest weight, which is not misled by the others being sparse.
    """
    sizes = np.nan_to_num(np.abs(weight), copy=False, posinf=0)
    middle = (sizes.shape[1] - 1) // 2
    medians = np.partition(sizes, middle, axis=1)[:, middle]
    excess = np.minimum(_over_typical(medians), _over_typical(sizes.max(1)))
    doublings = np.floor(np.log2(np.where(excess >= _LARGE_ROW, excess, 1)))
    doublings = np.minimum(doublings, _MOST_DOUBLINGS).astype(np.int32)
    np.ldexp(sizes, -doublings[:, None], out=sizes)
    sizes /= np.maximum(sizes.max(0), np.finfo(np.float32).tiny)
    used = np.maximum(sizes.max(1), 2.0**-_MOST_DOUBLINGS)
    doublings += np.ceil(np.log2(np.where(used * _SMALL_ROW <= 1, used, 1))).astype(np.int32)
    return np.ldexp(np.ones(len(weight), np.float32), doublings) if doublings.any() else None


def _steps_of(weight: Array, largest: Array, largest_code: int) -> Array:
    """Part of a column that was stored as codes keeps them, and is not rounded a second time."""

    def is_on_grid(values: Array, step: Array) -> Any:
        codes = values / step
        return (np.abs(codes - np.rint(codes)) <= 1e-3).all(0)

    steps, undecided = largest / (largest_code + 0.49), np.flatnonzero(largest > 0)
    for code in range(largest_code, 0, -1):
        # A few rows rule out nearly every column.
        likely = undecided[is_on_grid(weight[:4, undecided], largest[undecided] / code)]
        found = likely[is_on_grid(weight[:, likely], largest[likely] / code)]
        steps[found] = largest[found] / code
        undecided = np.setdiff1d(undecided, found, assume_unique=True)
    return steps


def coded(weight: Array, balance: Array | None, largest_code: int = int8.LARGEST_CODE) -> Coded:
    """A column that is not finite gets the scale NaN."""
    codes, scales = np.empty_like(weight, np.int8), np.empty(weight.shape[1], np.float32)
    width = _ELEMENTS_AT_ONCE // (len(weight) + 1) + 1
    for left in range(0, weight.shape[1], width):
        part = slice(left, left + width)
        codes[:, part], scales[part] = _codes_and_scales(weight[:, part], balance, largest_code)
    return Coded(codes, balance, scales)


def _codes_and_scales(
    weight: Array, balance: Array | None, largest_code: int
) -> tuple[Array, Array]:
    if balance is not None:
        weight = weight / balance[:, None]
    largest = np.abs(weight).max(0, initial=0)
    is_finite = np.isfinite(largest)
    largest = np.where(is_finite, largest, np.nan).astype(np.float64)
    scales = _steps_of(weight, largest, largest_code).astype(np.float32)
    scales = np.maximum(scales, np.finfo(np.float32).tiny)
    steps = weight / scales
    steps[:, ~is_finite] = 0
    return np.rint(steps, out=steps), scales


def coded_and_packed(weight: Array) -> Array:
    return coded(weight, balance_of(weight) if weight.size else None).packed()


def packed_for_decoding(weight: Array) -> Array:
    """For `formats.DECODED`."""
    codes, _, scales = coded(weight, None, LARGEST_TABLE_CODE)
    return decoded.pack(codes, scales)
