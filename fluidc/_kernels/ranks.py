"""The processes of an MPI job, and the exchanges between them. MPI starts on first use.

Every exchange opens with one small sum of a fixed size, which a rank also enters when it exits.
So a rank that has left, or that is in another exchange, causes an error instead of a hang.
"""

import atexit
import contextlib
import os
import signal
import sys
import traceback
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fluidc._kernels import cores

Array = np.ndarray[Any, Any]

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
# The opening sum holds the count of ranks that have left, a tag, its square, and then these.
_SPARE_NUMBERS = 5


class World:
    """A job of one process, in which every exchange gives back what it was given."""

    rank, size = 0, 1

    def add_numbers(self, purpose: str, numbers: Sequence[float] = ()) -> list[float]:
        """The sums over all ranks, in float64. `purpose` must be the same on all."""
        return [float(number) for number in numbers]

    def add_arrays(self, purpose: str, arrays: Sequence[Array]) -> None:
        """Overwrite each contiguous array with its sum over all ranks."""

    def join_rows(self, purpose: str, arrays: Sequence[Array]) -> list[Array]:
        """For each array, the rows of all ranks in turn."""
        return list(arrays)

    def copy_from_primary(self, purpose: str, arrays: Sequence[Array]) -> None:
        """Overwrite each contiguous array with rank 0's."""

    def gather(self, purpose: str, value: Any) -> list[Any]:
        """Every rank's picklable value."""
        return [value]


class MpiWorld(World):
    def __init__(self, mpi: Any) -> None:
        self._mpi, self._ranks, self._pid = mpi, mpi.COMM_WORLD.Dup(), os.getpid()
        self.rank, self.size = self._ranks.rank, self._ranks.size
        atexit.register(self._leave)
        host = self._ranks.Split_type(mpi.COMM_TYPE_SHARED)
        cores.share_with(host.allgather(cores.allowed_cores()), host.rank)
        host.Free()

    def _open(self, purpose: str, numbers: Sequence[float] = ()) -> list[float]:
        tag = zlib.crc32(purpose.encode()) & 0xFFFF
        sums = np.zeros(3 + _SPARE_NUMBERS)
        sums[1 : 3 + len(numbers)] = tag, tag * tag, *numbers
        self._ranks.Allreduce(self._mpi.IN_PLACE, sums)
        gone, tags, squares, *totals = sums.tolist()
        if gone:
            raise RuntimeError(f"{gone:.0f} of {self.size} ranks exited while this one went on")
        if (tags, squares) != (tag * self.size, tag * tag * self.size):
            raise RuntimeError(
                f"the ranks are out of step: rank {self.rank} is at '{purpose[:80]}', but another "
                "is not. All must build the same model, and make the same calls in the same order"
            )
        return totals[: len(numbers)]

    @contextlib.contextmanager
    def _exchange(self, purpose: str, layout: Any = "") -> Iterator[None]:
        self._open(f"{purpose} {layout}".strip())
        try:
            yield
        except BaseException:
            # The others are waiting inside MPI, where no exception can reach them.
            traceback.print_exc()
            self._abort()

    def _abort(self) -> None:
        _flush()
        self._mpi.COMM_WORLD.Abort(1)
        # MPICH may return from Abort before the launcher has acted on it.
        os._exit(1)

    def _leave(self) -> None:
        if os.getpid() != self._pid or self._mpi.Is_finalized():
            return
        if hasattr(sys, "last_value"):
            self._abort()
        sums = np.zeros(3 + _SPARE_NUMBERS)
        while sums[0] < self.size:
            sums[0] = 1
            self._ranks.Allreduce(self._mpi.IN_PLACE, sums)
            sums[1:] = 0

    def add_numbers(self, purpose: str, numbers: Sequence[float] = ()) -> list[float]:
        if len(numbers) <= _SPARE_NUMBERS:
            return self._open(purpose, numbers)
        self.add_arrays(purpose, [sums := np.array(numbers, np.float64)])
        return sums.tolist()

    def add_arrays(self, purpose: str, arrays: Sequence[Array]) -> None:
        with self._exchange(purpose, [array.nbytes for array in arrays]):
            for array in arrays:
                self._ranks.Allreduce(self._mpi.IN_PLACE, array)

    def join_rows(self, purpose: str, arrays: Sequence[Array]) -> list[Array]:
        with self._exchange(purpose, [(array.itemsize, array.shape[1:]) for array in arrays]):
            heights = np.empty((self.size, len(arrays)), np.int64)
            self._ranks.Allgather(np.array(list(map(len, arrays)), np.int64), heights)
            joined = []
            for array, counts in zip(arrays, heights.T, strict=True):
                joined.append(whole := np.empty((counts.sum(), *array.shape[1:]), array.dtype))
                sizes = (counts * (whole.size // max(len(whole), 1))).tolist()
                self._ranks.Allgatherv(np.ascontiguousarray(array), (whole, sizes))
        return joined

    def copy_from_primary(self, purpose: str, arrays: Sequence[Array]) -> None:
        with self._exchange(purpose, [array.nbytes for array in arrays]):
            for array in arrays:
                self._ranks.Bcast((array, self._mpi.BYTE))

    def gather(self, purpose: str, value: Any) -> list[Any]:
        with self._exchange(purpose):
            values = self._ranks.allgather(value)
        return values


_world: World | None = None


def world() -> World:
    """This process's job. Under a launcher, the first call waits for the other ranks' first."""
    global _world
    if _world is None:
        _world = _connect()
    return _world


def may_save() -> bool:
    """False on the ranks after the first, once they have joined a job. It never starts MPI."""
    return _world is None or _world.rank == 0


def _launched_count() -> int | None:
    counts = (os.environ.get(variable, "") for variable in _SIZE_VARIABLES)
    return next((int(count) for count in counts if count.isdecimal()), None)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _fail_by_signal() -> None:
    """MPICH's launcher overlooks a rank that fails before MPI starts, unless a signal ends it."""
    if _world is None and hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        _flush()
        signal.raise_signal(signal.SIGKILL)


def _connect() -> World:
    launched = _launched_count()
    is_unknown = launched is None and ("PMIX_RANK" in os.environ or "mpi4py.MPI" in sys.modules)
    if not is_unknown and (launched or 1) == 1:
        return World()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            "training on several ranks needs mpi4py and an MPI library: pip install mpi4py mpich"
        ) from error
    size = MPI.COMM_WORLD.size
    if launched not in (None, size):
        raise RuntimeError(
            f"the launcher started {launched} ranks, but MPI sees {size}: "
            "use the mpiexec of the MPI library that mpi4py loads"
        )
    return MpiWorld(MPI) if size > 1 else World()


if (_launched_count() or 1) > 1:
    atexit.register(_fail_by_signal)
