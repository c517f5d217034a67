"""Reading the rows of a table by id, and adding up the rows that have one id."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from fluidc._kernels.dispatch import ROW_KERNELS
from fluidc.runtime import arrays
from fluidc.runtime.tracing import current, launch

# Among checked ids, it names no row.
NO_ROW = -1
_UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def checked_ids(ids: Any, height: int, padding: int | None = None) -> Any:
    """A dense int64 copy of `ids`, each of which is one of `height` rows. `padding` becomes
    NO_ROW.
    """
    if ids.dtype.kind not in "iu":
        raise ValueError(f"ids must be integers, but are {ids.dtype}")
    checked = arrays.checked_integers(ids, 0, height - 1, padding, NO_ROW)
    if checked is not None:
        return checked
    is_outside = ((ids < 0) | (ids >= height)) & (ids != padding)
    position = np.argwhere(is_outside)[0].tolist()
    found = int(ids[tuple(position)])
    fix = "Ids cannot be negative" if found < 0 else f"It needs {found + 1} rows for that"
    raise ValueError(
        f"id {found} at position {position} is outside the table, whose valid range is "
        f"[0, {height}). {fix}; map unknown words to an id in that range"
    )


def _as_rows(x: Any, leading_axes: int = 1) -> Any:
    shape = math.prod(x.shape[:leading_axes]), math.prod(x.shape[leading_axes:])
    return arrays.reshaped(arrays.deferred(x), shape)


def take_rows(table: Any, ids: Any) -> Any:
    """`table[ids]`, for checked ids of any shape. NO_ROW reads zeros."""
    if table.dtype.kind not in "biuf":
        raise ValueError(f"a table must hold numbers, but holds {table.dtype}")
    rows = arrays.empty((*ids.shape, *table.shape[1:]), table.dtype)
    inputs = arrays.with_dense_lines(_as_rows(table)), arrays.contiguous(ids).ravel()
    launch("gather_rows", [_as_rows(rows, ids.ndim)], inputs)
    return rows


def gather_rows(table: Any, ids: Any, padding: int | None = None) -> Any:
    """`table[ids]`. The id `padding` reads zeros."""
    return take_rows(table, checked_ids(ids, table.shape[0], padding))


def with_rows(table: Any, ids: Any, rows: Any, combine: str = "") -> Any:
    """A copy of `table`, in which each of `rows` in turn goes where its checked id says.

    `combine` names a kernel of the old row and the new one, such as "add".
    """
    if ids.ndim != 1 or (rows.shape, rows.dtype) != ((*ids.shape, *table.shape[1:]), table.dtype):
        raise ValueError(f"{rows.dtype}{list(rows.shape)} are no rows for {list(ids.shape)} ids")
    if combine and not arrays.is_real(table):
        # Python does what the kernels cannot, which compute only in floats.
        out = np.array(table)
        _UFUNCS[combine].at(out, ids, rows)
        return out
    out = arrays.copy_into(arrays.empty(table.shape, table.dtype), table)
    inputs = arrays.with_dense_lines(_as_rows(rows)), arrays.contiguous(ids)
    launch("put_rows", [_as_rows(out)], inputs, (ROW_KERNELS[combine] if combine else -1,))
    return out


class Choice(NamedTuple):
    """Some rows, in order. Both vectors have NO_ROW where they name none."""

    chosen: Any
    # For each row, its position among the chosen ones.
    places: Any
    total: Any


def choose_rows(flags: Any) -> Choice:
    """Those whose bool is true; or all, if none is."""
    choice = Choice(*(arrays.empty(shape, np.int64) for shape in (flags.shape, flags.shape, (1,))))
    launch("choose_rows", choice, [arrays.contiguous(flags)])
    return choice


def _add_groups(out: Any, ids: Any, values: Any, height: int, is_table: bool) -> Any:
    """Returns the distinct ids."""
    (count,) = ids.shape
    distinct, order, starts = (arrays.empty((n,), np.int64) for n in (count, count, count + 1))
    launch("group_ids", [distinct, order, starts], [arrays.contiguous(ids)], (height,))
    rows = _as_rows(arrays.contiguous(values))
    launch("add_groups", [_as_rows(out)], [rows, distinct, order, starts], (is_table,))
    return distinct


def add_up_rows(ids: Any, values: Any, height: int) -> Any:
    """`height` rows, each the sum of the `values[i]` whose checked `ids[i]` names it.

    The shape of `values` is that of `ids` followed by that of a row.
    """
    if values.shape[: ids.ndim] != ids.shape:
        raise ValueError(f"the ids {list(ids.shape)} do not match the rows {list(values.shape)}")
    row_shape = values.shape[ids.ndim :]
    if not arrays.is_real(values):
        table = np.zeros((height, *row_shape), values.dtype)
        np.add.at(table, ids[ids != NO_ROW], values[ids != NO_ROW])
        return table
    table = arrays.empty((height, *row_shape), values.dtype)
    _add_groups(table, ids.ravel(), _as_rows(values, ids.ndim), height, is_table=True)
    return table


def sum_rows(ids: Any, values: Any, height: int) -> Any:
    """As `add_up_rows`, for ids that have not been checked."""
    return add_up_rows(checked_ids(ids, height), values, height)


def merge_rows(ids: Any, values: Any, height: int) -> tuple[Any, Any]:
    """Each distinct one of some checked ids, ascending, and the sum of its values.

    The cost ignores `height`. In a trace there are as many as before, the last ones being NO_ROW
    with rows of zeros.
    """
    if ids.ndim != 1 or ids.shape != values.shape[:1] or not arrays.is_real(values):
        raise ValueError(
            f"a sparse gradient has the rows {list(ids.shape)} "
            f"for {values.dtype}{list(values.shape)}"
        )
    merged = arrays.empty(values.shape, values.dtype)
    distinct = _add_groups(merged, ids, values, height, is_table=False)
    if current.trace is not None:
        return distinct, merged
    count = np.count_nonzero(distinct != NO_ROW)
    return distinct[:count], merged[:count]
