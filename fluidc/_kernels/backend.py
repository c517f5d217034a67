"""The choice of instruction set and of matrix product."""

import itertools
import os
import threading
from collections.abc import Callable
from typing import Any

from fluidc._kernels import bfloat16, decoded, dispatch, formats, int8, int16, weights


def _thread_setter(library: Any) -> Callable[[int], Any]:
    """OpenBLAS's own function, since threadpoolctl's heeds only the first thread that calls it."""
    for prefix, suffix in itertools.product(("", "scipy_"), ("", "64_", "_64")):
        if function := getattr(library.dynlib, f"{prefix}openblas_set_num_threads{suffix}", None):
            return function
    return library.set_num_threads


class BlasLimit:
    """Holds BLAS to one thread while any run is under way. The limit is global, so runs count."""

    def __init__(self) -> None:
        from threadpoolctl import ThreadpoolController

        libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        self._getters = [library.get_num_threads for library in libraries]
        self._setters = [_thread_setter(library) for library in libraries]
        self._hosts_counts: list[int] = []
        self._runs = 0
        self._lock = threading.Lock()
        os.register_at_fork(
            before=self._lock.acquire,
            after_in_parent=self._lock.release,
            after_in_child=self._forget_other_threads,
        )

    def acquire(self) -> None:
        with self._lock:
            if self._runs == 0:
                self._hosts_counts = [get_count() for get_count in self._getters]
                for set_count in self._setters:
                    set_count(1)
            self._runs += 1

    def release(self) -> None:
        with self._lock:
            if self._runs == 1:
                for set_count, count in zip(self._setters, self._hosts_counts, strict=True):
                    set_count(count)
            self._runs = max(self._runs - 1, 0)

    def _forget_other_threads(self) -> None:
        self._lock.release()
        self._runs = min(self._runs, 1)
        self.release()


# Set while products go to BLAS. The packed product never calls it, and leaves it alone.
blas_limit: BlasLimit | None = None
_only_limit: list[BlasLimit] = []
# Called after each choice, which outdates whatever has been compiled or packed.
on_change: list[Callable[[], None]] = []


def select(isa: str | None = None, product: str | None = None) -> None:
    """Use this instruction set and product (`packed` or `blas`); None picks the fastest."""
    global blas_limit
    isa = isa or dispatch.USABLE_ISAS[0]
    if isa not in dispatch.USABLE_ISAS:
        raise ValueError(f"FLUIDC_ISA is '{isa}', but this CPU runs {dispatch.USABLE_ISAS}")
    if product not in (None, "", "packed", "blas"):
        raise ValueError(f"FLUIDC_GEMM must be 'packed' or 'blas', but is '{product}'")
    dispatch.set_isa(isa)
    if product == "blas":
        # Imported here because SciPy's BLAS starts threads when it loads.
        from fluidc._kernels import blas

        blas.install()
        _only_limit[:] = _only_limit or [BlasLimit()]
        blas_limit = _only_limit[0]
    else:
        formats.use_own_kernels()
        blas_limit = None
    decoded.install()
    for choice in (bfloat16.choice, int8.choice, int8.by_rows, int16.choice):
        choice.forget()
    _forget_what_was_made()


def select_bfloat16(kernel: str | None = None) -> None:
    """As `bfloat16.choice.select`, for a process that may have multiplied already."""
    bfloat16.choice.select(kernel)
    _forget_what_was_made()


def _forget_what_was_made() -> None:
    weights.forget_all()
    for function in on_change:
        function()


def selected() -> tuple[str, str]:
    """The instruction set and the product in use."""
    return dispatch.get_isa(), "blas" if blas_limit else "packed"


bfloat16.choice.select(os.environ.get("FLUIDC_BFLOAT16") or None)
int8.select(os.environ.get("FLUIDC_INT8") or None)
select(os.environ.get("FLUIDC_ISA"), os.environ.get("FLUIDC_GEMM"))
