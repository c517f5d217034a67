"""What started this process, whether it has read our output, and whether we have crashed."""

import contextlib
import fcntl
import os
import stat
import sys
import termios
import time
from pathlib import Path

# The number of ranks, from the launchers of MPICH and its relatives, Open MPI and MVAPICH.
_EXACT_COUNTS = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
# The job has at least this many processes. SLURM_NTASKS is no evidence: a batch script has it too,
# and runs once.
_LEAST_COUNTS = ("MPI_LOCALNRANKS", "SLURM_STEP_NUM_TASKS", "PADDLE_TRAINERS_NUM", "WORLD_SIZE")
# This process's number, from launchers that leave it to MPI to learn the count.
_MPI_RANKS = ("PMI_ID", "PMI_RANK", "PMIX_RANK")
_OTHER_RANKS = ("SLURM_PROCID", "PALS_RANKID", "ALPS_APP_PE")


def _numbers(variables: tuple[str, ...]) -> dict[str, int]:
    texts = {variable: os.environ.get(variable, "") for variable in variables}
    return {variable: int(text) for variable, text in texts.items() if text.isdecimal()}


def exact_count() -> int | None:
    """The number of ranks, if an MPI launcher has stated it."""
    return next(iter(_numbers(_EXACT_COUNTS).values()), None)


def least_count() -> tuple[int, str]:
    """How many processes were started at the least, and the variable that shows it."""
    # An exact count wins, since `mpiexec` may itself run as one of Slurm's tasks.
    for variable, count in _numbers(_EXACT_COUNTS).items():
        return count, variable
    counts = _numbers(_LEAST_COUNTS)
    for variable, rank in _numbers(_MPI_RANKS + _OTHER_RANKS).items():
        counts[variable] = rank + 1
    return max(((count, variable) for variable, count in counts.items()), default=(1, ""))


def may_have_peers() -> bool:
    """False only if this process is known to be alone without asking MPI."""
    if least_count()[0] > 1:
        return True
    if exact_count() is not None:
        return False
    return any(variable in os.environ for variable in (*_MPI_RANKS, "PMI_PORT", "PMI_FD"))


def _parent_name() -> bytes | None:
    try:
        return Path(f"/proc/{os.getppid()}/comm").read_bytes().strip()
    except OSError:
        return None


def is_child_of_hydra() -> bool:
    """Whether MPICH's launcher started this very process. A rank's helpers have its environment."""
    if (name := _parent_name()) is not None:
        return name.startswith(b"hydra_pmi_proxy")
    # Without /proc: Hydra gives each rank a session of its own.
    return "MPI_LOCALNRANKS" in os.environ and os.getsid(0) == os.getpid()


def is_child_of_prrte() -> bool:
    """The same for the launcher of Open MPI 5."""
    return _parent_name() in (b"prterun", b"prted", b"prte")


def wait_until_read(descriptor: int, seconds: float) -> None:
    """Wait, at most this long, until the reader of a pipe has taken all that was written to it."""
    deadline, none = time.monotonic() + seconds, bytes(4)
    with contextlib.suppress(OSError):
        if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            while fcntl.ioctl(descriptor, termios.FIONREAD, none) != none:
                if time.monotonic() > deadline:
                    return
                time.sleep(0.005)


def has_crashed() -> bool:
    """Whether an uncaught exception is ending the interpreter.

    pytest, consoles and GUI loops also record exceptions in `sys`, but ones that they caught. An
    uncaught one has passed through the outermost frame.
    """
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None or hasattr(sys, "ps1"):
        return False
    frame = traceback.tb_frame
    # A finished generator has no caller either, so the name must tell.
    return frame.f_back is None and frame.f_code.co_name in ("<module>", "_run_module_as_main")
