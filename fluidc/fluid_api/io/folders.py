"""Saving files to a folder, all at once or not at all.

A save writes the new files into a staging folder, puts a journal there, keeps the old files beside
it, and moves the new ones to their places. Taking the journal away is the commit. Until then loads
follow the journal to the old files, and whatever stops the save, those are put back.
"""

import contextlib
import errno
import os
import random
import threading
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from fluidc.errors import EnforceNotMet, warn_once
from fluidc.fluid_api.io import disk
from fluidc.fluid_api.io.disk import Writer
from fluidc.fluid_api.io.journals import journal_bytes, member_path, read_journal, staging_folders
from fluidc.fluid_api.io.staging import Staging, claim, held_here, new_staging
from fluidc.runtime.mpi.ranks import may_save, world

PathLike = str | os.PathLike[str]
# None in place of a writer removes that file.
Files = Mapping[str, Writer | None]

# How long a save waits while another one moves files of the same names.
PATIENCE_SECONDS = 30.0

# The files that this rank has left to rank 0, under the count of meetings at that time.
_left_to_primary: dict[int, set[str]] = {}


def write_files(folder: PathLike, files: Files) -> None:
    """Replace all of these files, or raise and replace none. A writer may be called twice.

    The ranks of an MPI job have the same parameters, so only the first one writes.
    """
    if not may_save():
        paths = _left_to_primary.get(world().meetings, set())
        paths.update(os.path.abspath(Path(folder, name)) for name in files)
        _left_to_primary.clear()
        _left_to_primary[world().meetings] = paths
        return
    folder = Path(folder)
    places = {name: member_path(folder, name) for name in files}
    made: list[Path] = []
    try:
        disk.make_folders(folder, made)
        for name, place in places.items():
            if files[name] is not None:
                disk.make_folders(place.parent, made)
        while not _attempt(folder, files, places):
            pass
    except BaseException:
        for path in reversed(made):
            with contextlib.suppress(OSError):
                path.rmdir()
        raise


def check_arrived(path: Path) -> None:
    """Refuse to read a file that rank 0 may not have saved yet."""
    if not may_save() and os.path.abspath(path) in _left_to_primary.get(world().meetings, ()):
        raise RuntimeError(
            f"rank {world().rank} cannot load '{path}' yet: rank 0 may still be saving it. Call "
            "distributed.barrier() on every rank between the save and the load"
        )


def _targets(places: Mapping[str, Path], files: Files) -> dict[str, Path]:
    """The file that each name leads to, past any links."""
    names: dict[Path, str] = {}
    for name, place in places.items():
        if files[name] is not None or place.is_file():
            disk.check_writable(place)
        target = Path(os.path.realpath(place))
        if target in names:
            raise EnforceNotMet(f"cannot save '{place}': it is the same file as '{names[target]}'")
        names[target] = name
    return {name: target for target, name in names.items()}


def _attempt(folder: Path, files: Files, places: Mapping[str, Path]) -> bool:
    """False if a signal handler's save took over, so that this one must start again."""
    _clear_up(folder, files, None)
    targets = _targets(places, files)
    with disk.naming(folder):
        staging = new_staging(folder)
    try:
        for position, (name, writer) in enumerate(files.items()):
            if writer is not None:
                with disk.naming(folder / name):
                    disk.create(staging.path / f"{position}.new", writer, like=targets[name])
        _take_turn(staging, list(files))
        _swap(staging, files, targets)
        if not staging.is_overtaken:
            _commit(staging)
    except OSError:
        if not staging.is_overtaken:
            raise
    finally:
        try:
            with contextlib.suppress(OSError):  # What fails here is left to a later save.
                staging.settle(files)
        finally:
            staging.leave()
    return not staging.is_overtaken


def _take_turn(staging: Staging, names: list[str]) -> None:
    """Put up the journal, at a time when no other journal has any of these names.

    Each save shows its journal before it looks for others, so of two rivals at least one sees
    the other and steps back.
    """
    folder, draft, journal = staging.path.parent, staging.path / "draft", staging.path / "journal"
    with disk.naming(folder):
        disk.create(draft, lambda file: file.write(journal_bytes(names)))
    # Whoever may read the files needs the journal too, whatever our umask.
    with contextlib.suppress(OSError):
        draft.chmod(0o644)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        with disk.naming(folder):
            os.replace(draft, journal)
        rival = _clear_up(folder, names, staging)
        if rival is None:
            return
        os.replace(journal, draft)
        if time.monotonic() > deadline:
            problem = f"Another save of these files has not ended in {PATIENCE_SECONDS:g} s"
            raise TimeoutError(errno.ETIMEDOUT, problem, str(rival))
        # Not the module's own generator: a seeded program draws from that.
        time.sleep(random.SystemRandom().uniform(0.001, 0.03))


def _clear_up(folder: Path, names: Collection[str], own: Staging | None) -> Path | None:
    """Settle the folder's abandoned saves. Returns a running one that has any of `names`."""
    rival = None
    for path in staging_folders(folder):
        is_own = own is not None and path == own.path
        if not is_own and _is_running(path, names) and _shares_names(path, names):
            rival = path
    return rival


def _is_running(path: Path, names: Collection[str]) -> bool:
    """Whether the save in `path` goes on. If it does not, it is put out of the way of `names`."""
    holder = held_here(path)
    if holder is not None and holder.thread == threading.get_ident():
        # We are in a signal handler, and that save cannot go on before we return.
        if _shares_names(path, names):
            holder.is_overtaken = True
            holder.settle(names)
            _check_settled(path, names)
        return False
    try:
        abandoned = claim(path)
    except OSError:
        _check_settled(path, names)  # It is another user's, and stays as it is.
        return False
    if abandoned is None:
        return True
    try:
        with contextlib.suppress(OSError):
            abandoned.settle(names)
        _check_settled(path, names)
    finally:
        abandoned.leave()
    return False


def _shares_names(staging: Path, names: Collection[str]) -> bool:
    journal = read_journal(staging)
    return journal is not None and not journal.entries.keys().isdisjoint(names)


def _check_settled(staging: Path, names: Collection[str]) -> None:
    """Refuse to save a file that loads would pass over, for that of an unfinished save."""
    journal = read_journal(staging)
    if journal is None or not journal.binds(os.geteuid()):
        return
    for name in names:
        if name in journal.entries and journal.entries[name].is_open():
            problem = f"Cannot put back the file that an unfinished save left in '{staging}'"
            raise PermissionError(errno.EPERM, problem, str(staging.parent / name))


def _swap(staging: Staging, files: Files, targets: Mapping[str, Path]) -> None:
    """Keep every old file, and then put the new ones in their places."""
    folder = staging.path.parent
    for position, name in enumerate(files):
        with disk.naming(folder / name):
            _keep_old(staging.path, position, targets[name])
    with disk.naming(folder):
        disk.sync(staging.path)
        disk.sync(folder)
    changed = set()
    for position, (name, writer) in enumerate(files.items()):
        target = targets[name]
        with disk.naming(folder / name):
            if writer is not None:
                disk.move(staging.path / f"{position}.new", target)
                changed.add(target.parent)
            elif target.is_file() and not staging.is_overtaken:
                target.unlink()
                changed.add(target.parent)
    for parent in changed:
        with disk.naming(parent):
            disk.sync(parent)


def _keep_old(staging: Path, position: int, target: Path) -> None:
    new, old = staging / f"{position}.new", staging / f"{position}.old"
    if not target.is_file():
        (staging / f"{position}.none").touch()
        return
    if not (new.exists() and disk.must_overwrite(new, target)):
        with contextlib.suppress(OSError):  # Another disk, or one without hard links.
            os.link(target, old)
            return
    disk.duplicate(target, old, staging / f"{position}.copy")


def _commit(staging: Staging) -> None:
    folder = staging.path.parent
    with disk.naming(folder):
        os.replace(staging.path / "journal", staging.path / "draft")
    try:
        disk.sync(staging.path)
    except OSError as error:
        # Loads already see the new files, so the save must not raise.
        warn_once(f"'{folder}' is saved, but a power cut may yet undo that: {error.strerror}")
