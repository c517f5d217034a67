"""An optimizer's step, which changes a parameter and its moments in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import fluidc._kernels.averages  # noqa: F401  # It registers the kernels.
from fluidc._kernels.dispatch import ROW_KERNELS
from fluidc.runtime import arrays
from fluidc.runtime.tracing import launch


def _brief(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}"


def _is_writable(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        return x.flags.carray
    return x.is_dense and not x.buffer.is_frozen


def check_number(x: Any, what: str, is_written: bool = False) -> None:
    if x.size != 1 or not arrays.is_real(x):
        raise ValueError(f"{what} must be one float32 or float64, but is {_brief(x)}")
    if is_written and not _is_writable(x):
        raise ValueError(f"{what} must be writable")


def check_update(states: Sequence[Any], gradient: Any, is_sparse: bool) -> None:
    """`states` are a parameter and its moments. A sparse gradient has only some of its rows."""
    parameter = states[0]
    if not arrays.is_real(parameter):
        raise ValueError(f"it computes in float32 or float64, but got {parameter.dtype}")
    for state in states:
        if state.dtype != parameter.dtype or state.shape != parameter.shape:
            raise ValueError(
                f"a parameter is {_brief(parameter)}, but its state is {_brief(state)}"
            )
        if not _is_writable(state):
            raise ValueError("a parameter and its state must be contiguous and writable")
    first = 1 if is_sparse else 0
    if gradient.dtype != parameter.dtype or gradient.shape[first:] != parameter.shape[first:]:
        raise ValueError(
            f"a parameter is {_brief(parameter)}, but its gradient is {_brief(gradient)}"
        )


def scalars_of_step(
    rate: Any, settings: Sequence[float], powers: Sequence[Any] = (), betas: Sequence[Any] = ()
) -> Any:
    """The rate and up to three settings, for `update`.

    `powers`, of the first beta or of both, correct the rate and then advance. Any tensors among
    `betas` replace the first two settings.
    """
    scalars = arrays.empty((4,), np.float64)
    outputs, inputs = [scalars, *powers, None, None][:3], [rate, *betas, None, None][:3]
    launch("begin_update", outputs, inputs, numbers=(*settings, 0, 0, 0))
    return scalars


def update(
    kernel: str, states: Sequence[Any], gradient: Any, rows: Any, scalars: Any, is_lazy: bool
) -> None:
    """Apply a kernel of `c/updates.h` to arguments that have been checked.

    `rows` are those of a merged sparse gradient, or None. If it `is_lazy`, the others stay as they
    are.
    """
    inputs = arrays.contiguous(gradient), rows, scalars
    launch("update", states, inputs, (ROW_KERNELS[kernel], is_lazy))


def add_to_window(
    sums: Sequence[Any], counts: Sequence[Any], x: Any, share: float, shortest: int, longest: int
) -> None:
    """Add `x` to the open window, and let that replace the closed one once it is long enough.

    The sums are of the open window's recent and earlier values, and of the closed window. The
    counts are the lengths of the two windows, and the number of updates.
    """
    if len(sums) != 3 or len(counts) != 3:
        raise ValueError(f"expected 3 sums and 3 counts, but got {len(sums)} and {len(counts)}")
    check_update(sums, x, is_sparse=False)
    for count in counts:
        if count.size != 1 or count.dtype != np.int64 or not _is_writable(count):
            raise ValueError(f"a count must be one writable int64, but is {_brief(count)}")
    action = arrays.empty((1,), np.int64)
    launch("advance_window", [action, *counts], (), (shortest, longest), (share,))
    launch("add_to_window", sums, [arrays.contiguous(x), action])
