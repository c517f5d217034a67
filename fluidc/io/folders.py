"""Folders of files that change all at once or not at all.

A save writes its files into a staging folder and then renames a journal into it. That rename is
the commit: only after it do the files move to their places. If the process dies while they move,
readers follow the journal without changing anything, and the next save finishes the moves.
"""

import contextlib
import errno
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from fluidc._kernels.ranks import may_save
from fluidc.errors import EnforceNotMet

PathLike = str | os.PathLike[str]
Writer = Callable[[BinaryIO], Any]

STAGING = ".fluidc-save"
JOURNAL_VERSION = 1


def member_path(folder: Path, name: str) -> Path:
    """Where the file `name` belongs. A slash makes a subfolder; nothing leads out of `folder`."""
    parts = name.split("/")
    is_plain = "\0" not in name and not {"", ".", "..", STAGING}.intersection(parts)
    if is_plain and len(parts) > 1:
        inner = Path(os.path.realpath(folder.joinpath(*parts[:-1])))
        is_plain = inner.is_relative_to(os.path.realpath(folder))
    if not is_plain:
        raise EnforceNotMet(f"the name {name!r} does not lead to a file inside '{folder}'")
    return folder / name


class Snapshot:
    """The files of a folder as its last committed save left them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._staged, self._removed = _read_journal(folder)

    def _source(self, name: str) -> Path:
        return self._staged.get(name) or member_path(self.folder, name)

    def has(self, name: str) -> bool:
        # Only regular files count: reading a pipe or a device might never end.
        return name not in self._removed and os.path.isfile(self._source(name))

    def names(self) -> list[str]:
        paths = (path.relative_to(self.folder) for path in self.folder.rglob("*"))
        found = {path.as_posix() for path in paths if STAGING not in path.parts}
        return sorted(filter(self.has, found.union(self._staged)))

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """Open a file to read. A ValueError inside the `with` block gains the file's path."""
        if not self.has(name):
            raise FileNotFoundError(f"there is no file '{self.folder / name}'")
        with self._source(name).open("rb") as file, blaming(f"'{self.folder / name}'"):
            yield file


@contextlib.contextmanager
def blaming(source: str) -> Iterator[None]:
    """Name `source` in the errors that reading it raises."""
    try:
        yield
    except NotImplementedError as error:
        raise type(error)(f"cannot load {source}: {error}") from None
    except ValueError as error:
        raise EnforceNotMet(f"cannot load {source}: {error}") from None


@contextlib.contextmanager
def reading(folder: PathLike) -> Iterator[Snapshot]:
    """The folder's files. Saves to it wait until the `with` block ends."""
    if not os.path.isdir(Path(folder)):
        raise EnforceNotMet(f"there is no folder '{folder}'")
    with _locked(Path(folder), fcntl.LOCK_SH):
        yield Snapshot(Path(folder))


def write_files(folder: PathLike, files: Mapping[str, Writer | None]) -> None:
    """Replace all of these files, or none. None in place of a writer removes that file.

    The ranks of an MPI job have the same parameters, so only the first one writes.
    """
    if not may_save():
        return
    folder = Path(folder)
    targets = {name: member_path(folder, name) for name in files}
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder, fcntl.LOCK_EX):
        _finish(folder)
        staging = folder / STAGING
        writers = {name: writer for name, writer in files.items() if writer is not None}
        removed = [name for name in files if name not in writers and targets[name].is_file()]
        journal = {"version": JOURNAL_VERSION, "files": list(writers), "removed": removed}
        try:
            staging.mkdir()
            for position, (name, writer) in enumerate(writers.items()):
                _stage(staging / str(position), writer, targets[name])
            _make_room([targets[name] for name in writers])
            _stage(staging / "draft", lambda file: file.write(json.dumps(journal).encode()), folder)
            _sync(staging)
            _sync(folder)
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        os.replace(staging / "draft", staging / "journal")
        _sync(staging)
        _finish(folder)


def _stage(path: Path, writer: Writer, target: Path) -> None:
    try:
        with path.open("wb") as file:
            if target.is_file():
                with contextlib.suppress(OSError):  # Not every file system has modes.
                    shutil.copymode(target, path)
            writer(file)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(target)) from None


def _make_room(targets: list[Path]) -> None:
    """Do before the commit whatever could stop a file from moving to its place."""
    for parent in {target.parent for target in targets}:
        parent.mkdir(parents=True, exist_ok=True)
    for target in targets:
        with contextlib.suppress(FileNotFoundError):
            os.lstat(target)  # Fails on a name that is too long.
        if target.is_dir():
            raise IsADirectoryError(f"cannot save '{target}': a folder has that name")


def _finish(folder: Path) -> None:
    """Complete a committed save, or discard one that was not committed."""
    staging = folder / STAGING
    if not os.path.lexists(staging):
        return
    staged, removed = _read_journal(folder)
    for name, path in staged.items():
        os.replace(path, folder / name)
    for name in removed:
        (folder / name).unlink(missing_ok=True)
    for changed in {
        folder / parent for name in [*staged, *removed] for parent in Path(name).parents
    }:
        _sync(changed)
    shutil.rmtree(staging)


def _read_journal(folder: Path) -> tuple[dict[str, Path], list[str]]:
    """The committed files that have not moved yet, and the names that the save removes."""
    path = folder / STAGING / "journal"
    if path.parent.is_symlink():
        raise EnforceNotMet(f"'{path.parent}' is a link, which no save makes")
    if not path.is_file():
        return {}, []
    with blaming(f"'{path}'"):
        try:
            journal = json.loads(path.read_bytes())
            if journal["version"] != JOURNAL_VERSION:
                raise ValueError(f"it has version {journal['version']}; a newer fluidc wrote it")
            for name in journal["files"] + journal["removed"]:
                member_path(folder, name)
        except (KeyError, TypeError, AttributeError, RecursionError):
            raise ValueError("it is not the journal of a save") from None
    staged = {name: path.with_name(str(i)) for i, name in enumerate(journal["files"])}
    return {name: path for name, path in staged.items() if path.exists()}, journal["removed"]


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(folder: Path) -> None:
    with _opened(folder) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network file systems cannot sync a folder at all.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):
                raise


@contextlib.contextmanager
def _locked(folder: Path, kind: int) -> Iterator[None]:
    with _opened(folder) as descriptor:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, kind)
        try:
            yield
        finally:
            # Closing is not enough if a process was forked in the meantime.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
