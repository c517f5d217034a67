"""The processes of an MPI job, and the exchanges between them. MPI starts on first use.

Every exchange opens with one small sum of a fixed size, which a rank also enters when it exits.
So a rank that has left, or that is in another exchange, causes an error instead of a hang.
"""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import traceback
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fluidc._kernels import cores
from fluidc.runtime.mpi import launcher

Array = np.ndarray[Any, Any]

# The most that one MPI call carries. Before MPI 4, counts and offsets are C ints.
PIECE_BYTES = 1 << 30
# The opening sum holds the count of ranks that have left, a tag, its square, and then these.
_SPARE_NUMBERS = 5
_SECONDS_TO_JOIN_AFTER_CRASH = 5
_WAY_OUT = "If each process is meant to work alone, set PMI_SIZE=1"


class World:
    """A job of one process, in which every exchange gives back what it was given."""

    rank, size = 0, 1
    # How often all ranks have met.
    meetings = 0

    def is_own_process(self) -> bool:
        """False in a process that was forked from a rank, which cannot take part in exchanges."""
        return True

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


def _flat(array: Array) -> Array:
    """A view with one axis. `reshape` alone might copy, and then results would be lost."""
    if not array.flags.c_contiguous:
        raise ValueError("the ranks can only exchange arrays that are contiguous")
    return array.reshape(-1)


def _bytes_of(array: Array) -> Array:
    return _flat(array).view(np.uint8)


def _pieces(flat: Array) -> list[Array]:
    length = max(1, PIECE_BYTES // flat.itemsize)
    return [flat[start : start + length] for start in range(0, len(flat), length)]


class MpiWorld(World):
    def __init__(self, mpi: Any) -> None:
        self._mpi, self._ranks, self._pid = mpi, mpi.COMM_WORLD.Dup(), os.getpid()
        self.rank, self.size = self._ranks.rank, self._ranks.size
        atexit.register(self._leave)
        host = self._ranks.Split_type(mpi.COMM_TYPE_SHARED)
        cores.share_with(host.allgather(cores.allowed_cores()), host.rank)
        host.Free()

    def is_own_process(self) -> bool:
        return os.getpid() == self._pid

    def _open(self, purpose: str, numbers: Sequence[float] = ()) -> list[float]:
        if not self.is_own_process():
            raise RuntimeError(f"a process forked from rank {self.rank} cannot take its place")
        tag = zlib.crc32(purpose.encode()) & 0xFFFF
        sums = np.zeros(3 + _SPARE_NUMBERS)
        sums[1 : 3 + len(numbers)] = tag, tag * tag, *numbers
        self._ranks.Allreduce(self._mpi.IN_PLACE, sums)
        self.meetings += 1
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
            _abort(self._mpi)

    def _leave(self) -> None:
        if not self.is_own_process() or self._mpi.Is_finalized():
            return
        if launcher.has_crashed():
            _abort(self._mpi)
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
                for piece in _pieces(_flat(array)):
                    self._ranks.Allreduce(self._mpi.IN_PLACE, piece)

    def join_rows(self, purpose: str, arrays: Sequence[Array]) -> list[Array]:
        with self._exchange(purpose, [(array.itemsize, array.shape[1:]) for array in arrays]):
            heights = np.empty((self.size, len(arrays)), np.int64)
            self._ranks.Allgather(np.array(list(map(len, arrays)), np.int64), heights)
            joined = []
            for array, counts in zip(arrays, heights.T, strict=True):
                whole = np.empty((counts.sum(), *array.shape[1:]), array.dtype)
                row_bytes = whole.nbytes // max(len(whole), 1)
                own = np.ascontiguousarray(array)
                self._join_bytes(_bytes_of(own), _bytes_of(whole), counts * row_bytes)
                joined.append(whole)
        return joined

    def copy_from_primary(self, purpose: str, arrays: Sequence[Array]) -> None:
        with self._exchange(purpose, [array.nbytes for array in arrays]):
            for array in arrays:
                self._copy_bytes(_bytes_of(array), source=0)

    def gather(self, purpose: str, value: Any) -> list[Any]:
        with self._exchange(purpose):
            own = np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8)
            sizes = np.empty(self.size, np.int64)
            self._ranks.Allgather(np.array([len(own)], np.int64), sizes)
            whole = np.empty(sizes.sum(), np.uint8)
            self._join_bytes(own, whole, sizes)
        return [pickle.loads(part.data) for part in np.split(whole, sizes.cumsum()[:-1])]

    def _copy_bytes(self, data: Array, source: int) -> None:
        for piece in _pieces(data):
            self._ranks.Bcast(piece, root=source)

    def _join_bytes(self, own: Array, whole: Array, sizes: Array) -> None:
        """Fill `whole` with each rank's `own` in turn, which have these sizes."""
        if len(whole) <= PIECE_BYTES:
            self._ranks.Allgatherv(own, (whole, sizes.tolist()))
            return
        parts = np.split(whole, sizes.cumsum()[:-1])
        parts[self.rank][:] = own
        for rank, part in enumerate(parts):
            self._copy_bytes(part, source=rank)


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


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _abort(mpi: Any) -> None:
    _flush()
    # MPICH's launcher drops what it has not read by the time of an abort: the error's message.
    for output in (1, 2):
        launcher.wait_until_read(output, seconds=2)
    mpi.COMM_WORLD.Abort(1)
    # MPICH may return from Abort before the launcher has acted on it.
    os._exit(1)


def _fail_before_joining() -> None:
    """End the job if this rank has crashed without joining it. Launchers mishandle a plain exit."""
    if _world is not None or not launcher.has_crashed():
        return
    _flush()
    if launcher.is_child_of_hydra():
        _fail_by_signal()
    elif launcher.is_child_of_prrte():
        _join_and_abort()


def _fail_by_signal() -> None:
    """MPICH's launcher overlooks a rank that fails before MPI starts, unless a signal ends it."""
    # It looks for dead ranks only when an output closes, which is just before a rank is dead.
    # So this child keeps the outputs open until a moment after.
    with subprocess.Popen(["/bin/sh", "-c", "read line; sleep 0.3"], stdin=subprocess.PIPE):
        signal.raise_signal(signal.SIGKILL)


def _join_and_abort() -> None:
    """Open MPI's launcher can deadlock if one rank fails while another is connecting to it."""
    # Starting MPI waits for all ranks, and the others may never start it.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_SECONDS_TO_JOIN_AFTER_CRASH)
    with contextlib.suppress(ImportError):
        if _is_running(mpi := _start_mpi()):
            _abort(mpi)


def _is_running(mpi: Any) -> bool:
    return bool(mpi.Is_initialized() and not mpi.Is_finalized())


def _start_mpi() -> Any:
    if "mpi4py.MPI" in sys.modules:
        return sys.modules["mpi4py.MPI"]
    try:
        import mpi4py

        # mpi4py would also end MPI when a forked helper exits, and the job would hang.
        mpi4py.rc.finalize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            "training on several ranks needs mpi4py and an MPI library: pip install mpi4py mpich. "
            + _WAY_OUT
        ) from error
    atexit.register(_end_mpi, MPI, os.getpid())
    return MPI


def _end_mpi(mpi: Any, owner: int) -> None:
    if os.getpid() == owner and _is_running(mpi):
        # Ending waits for the other ranks, which may be waiting for this one.
        if launcher.has_crashed() and mpi.COMM_WORLD.size > 1:
            _abort(mpi)
        mpi.Finalize()


def _connect() -> World:
    exact = launcher.exact_count()
    was_started_by_user = exact is None and "mpi4py.MPI" in sys.modules
    if not (launcher.may_have_peers() or was_started_by_user):
        return World()
    mpi = _start_mpi()
    size = mpi.COMM_WORLD.size
    least, variable = launcher.least_count()
    if exact not in (None, size) or (size == 1 and least > 1):
        raise RuntimeError(
            f"{variable}={os.environ[variable]} says that a launcher started several ranks, but "
            f"MPI sees {size}: use the mpiexec of the MPI library that mpi4py loads, or srun with "
            f"the --mpi option that suits it. {_WAY_OUT}"
        )
    return MpiWorld(mpi) if size > 1 else World()


if launcher.may_have_peers():
    atexit.register(_fail_before_joining)
