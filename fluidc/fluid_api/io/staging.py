"""The subfolder in which one save works, and putting right what an unfinished save has left.

A staging folder belongs to whoever has locked the file `lock` in it, so one whose lock is free
was abandoned. No lock is ever waited for, and none is taken on a file of the user's.
"""

import contextlib
import fcntl
import itertools
import os
import stat
import threading
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

from fluidc.fluid_api.io import disk
from fluidc.fluid_api.io.journals import Entry, read_journal, staging_name


class Staging:
    """A staging folder that we have locked."""

    def __init__(self, path: Path, lock: BinaryIO) -> None:
        self.path, self._lock = path, lock
        self._identity = _identity(os.fstat(lock.fileno()))
        self.thread = threading.get_ident()
        # Set when a signal handler has undone this save, to make way for its own.
        self.is_overtaken = False
        _held[self._identity] = self

    def release(self) -> None:
        if _held.get(self._identity) is self:
            del _held[self._identity]
        with contextlib.suppress(OSError):
            self._lock.close()

    def settle(self, own_names: Collection[str]) -> None:
        """Put in place what the journal stands for, and then empty the folder, but for its lock.

        What cannot be put in place stays in the journal, where loads find it.
        """
        if journal := read_journal(self.path):
            is_settled = True
            for name, entry in journal.entries.items():
                if not entry.is_open():
                    continue
                if not journal.counts(entry):
                    _close(entry, journal.path)
                elif entry.place.is_symlink() and name not in own_names:
                    # A journal that came with a download must not write wherever its links lead.
                    is_settled = False
                else:
                    try:
                        _put_in_place(entry)
                        _close(entry, journal.path)
                    except OSError:
                        is_settled = False
            if not is_settled:
                return
            journal.path.unlink()
        # No file may go while a power cut could still bring the journal back.
        disk.sync(self.path)
        for name in os.listdir(self.path):
            if name != "lock":
                (self.path / name).unlink()

    def leave(self) -> None:
        """Unlock the folder, and remove it if it is empty."""
        try:
            with contextlib.suppress(OSError):
                if os.listdir(self.path) == ["lock"]:
                    (self.path / "lock").unlink()
                    # NFS keeps a removed file in its folder for as long as it is open.
                    self.release()
                    self.path.rmdir()
        finally:
            self.release()


# Weak, so that a lock which Ctrl-C made us lose hold of ends with its file object.
_held: weakref.WeakValueDictionary[tuple[int, int], Staging] = weakref.WeakValueDictionary()


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _release_in_child() -> None:
    """A worker that outlives a killed save must not make it seem alive."""
    for staging in list(_held.values()):
        staging.release()


os.register_at_fork(after_in_child=_release_in_child)


def _put_in_place(entry: Entry) -> None:
    target = Path(os.path.realpath(entry.place))
    if entry.stand_in is None or not entry.has_stand_in():
        if target.is_file():
            target.unlink()
    elif not disk.have_same_bytes(entry.stand_in, target):
        if target.exists() and not target.is_file():
            raise FileExistsError(f"'{target}' is no longer a file")
        target.parent.mkdir(parents=True, exist_ok=True)
        disk.move(entry.stand_in, target)
    if target.parent.is_dir():
        if os.path.lexists(draft := disk.draft_beside(target)):
            draft.unlink()
        disk.sync(target.parent)


def _close(entry: Entry, journal: Path) -> None:
    for path in (entry.stand_in, entry.absence):
        if path is not None and path != journal:
            path.unlink(missing_ok=True)


def held_here(path: Path) -> Staging | None:
    """The save of this process that works in `path`, if there is one."""
    try:
        return _held.get(_identity((path / "lock").lstat()))
    except OSError:
        return None


def claim(path: Path) -> Staging | None:
    """Lock a staging folder. None if another has it, or has just removed it."""
    if held_here(path):
        return None
    try:
        lock = open(path / "lock", "r+b", buffering=0, opener=_open_lock)  # noqa: SIM115
    except FileNotFoundError:
        return None
    try:
        _try_lock(lock)
        if os.path.samestat(os.fstat(lock.fileno()), (path / "lock").lstat()):
            return Staging(path, lock)
    except (BlockingIOError, FileNotFoundError):
        pass
    except BaseException:
        lock.close()
        raise
    lock.close()
    return None


def _open_lock(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o666)


def _try_lock(lock: BinaryIO) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        pass  # Some network file systems have no locks.


def new_staging(folder: Path) -> Staging:
    numbers = itertools.count()
    while True:
        path = folder / staging_name(next(numbers))
        try:
            path.mkdir()
        except FileExistsError:
            continue
        try:
            staging = claim(path)
        except BaseException:
            with contextlib.suppress(OSError):
                path.rmdir()
            raise
        if staging:
            _share(path)
            return staging


def _share(staging: Path) -> None:
    """Let whoever may replace the folder's files also clear up after this save, and no others."""
    folder = staging.parent.stat()
    mode = 0o755 if folder.st_mode & stat.S_ISVTX else stat.S_IMODE(folder.st_mode) | 0o700
    owner = folder.st_uid if os.geteuid() == 0 else -1
    for path, bits in ((staging / "lock", mode & 0o666), (staging, mode)):
        with contextlib.suppress(OSError):
            os.chown(path, owner, folder.st_gid, follow_symlinks=False)
        with contextlib.suppress(OSError):
            os.chmod(path, bits)
