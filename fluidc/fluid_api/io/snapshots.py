"""Reading the files of a folder as one save left them.

A load takes no lock and writes nothing. It notes which version of each file it saw, and starts
again if a save has replaced any of them in the meantime.
"""

import contextlib
import errno
import io
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

from fluidc.errors import EnforceNotMet
from fluidc.fluid_api.io import folders
from fluidc.fluid_api.io.file_kinds import Kind, explained, hint_at
from fluidc.fluid_api.io.journals import is_staging, member_path, read_journal, staging_folders

Result = TypeVar("Result")
# What tells one version of a file from the next. None stands for no file.
Stamp = tuple[int, int, int, int] | None


def read_folder(folder: folders.PathLike, read: Callable[["Snapshot"], Result]) -> Result:
    """What `read` makes of the folder's files. It may be called again, so it must set nothing."""
    folder = Path(folder)
    if not os.path.isdir(folder):
        raise EnforceNotMet(f"there is no folder '{folder}'{hint_at(folder)}")
    files, deadline = Snapshot(folder), None
    while True:
        try:
            result = read(files)
        except (OSError, ValueError, NotImplementedError):
            if files.is_whole():
                raise
        else:
            if files.is_whole():
                return result
        deadline = deadline or time.monotonic() + folders.PATIENCE_SECONDS
        files = _copy_in_memory(folder, list(files.stamps), deadline)


def _copy_in_memory(folder: Path, names: list[str], deadline: float) -> "Snapshot":
    """Copying is quicker than parsing, so it fits between saves that follow each other closely."""
    while time.monotonic() < deadline:
        files = Snapshot(folder)
        if files.copy(names):
            return files
    raise TimeoutError(errno.ETIMEDOUT, "The files keep changing as they are read", str(folder))


class Snapshot:
    """The files of a folder as its last committed save left them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stamps: dict[str, Stamp] = {}
        self._journals = list(filter(None, map(read_journal, staging_folders(folder))))
        self._copies: dict[str, bytes | None] = {}
        self._is_torn = False

    def _source(self, name: str) -> Path | None:
        for journal in self._journals:
            entry = journal.entries.get(name)
            if entry is not None and journal.counts(entry):
                if entry.has_stand_in():
                    return entry.stand_in
                if entry.is_absent():
                    return None
        return member_path(self.folder, name)

    def _note(self, name: str, stamp: Stamp) -> None:
        if self.stamps.setdefault(name, stamp) != stamp:
            self._is_torn = True

    def has(self, name: str) -> bool:
        if name in self._copies:
            return self._copies[name] is not None
        folders.check_arrived(self.folder / name)
        stamp = _stamp_at(self._source(name))
        self._note(name, stamp)
        return stamp is not None

    def names(self) -> list[str]:
        found = {name for journal in self._journals for name in journal.entries}
        for parent, subfolders, names in os.walk(self.folder):
            subfolders[:] = [name for name in subfolders if not is_staging(name)]
            inner = Path(parent).relative_to(self.folder)
            found.update((inner / name).as_posix() for name in names if not is_staging(name))
        return sorted(filter(self.has, found))

    @contextlib.contextmanager
    def open(self, name: str, expected: Kind | None = None) -> Iterator[BinaryIO]:
        """Open a file to read. A ValueError inside the `with` block gains the file's path."""
        path = self.folder / name
        if not self.has(name):
            raise FileNotFoundError(f"there is no file '{path}'{self._hint(name, expected)}")
        with self._open(name) as file, blaming(f"'{path}'", file, expected):
            yield file

    def _hint(self, name: str, expected: Kind | None) -> str:
        """What is there instead of the file `name`. Other tensors beside it are no news."""
        usual = Kind.TENSOR if expected is Kind.TENSOR else None
        return hint_at(self.folder / name) or hint_at(self.folder, but=usual)

    def _open(self, name: str) -> BinaryIO:
        if (data := self._copies.get(name)) is not None:
            return io.BytesIO(data)
        try:
            file = (self._source(name) or self.folder / name).open("rb")
        except FileNotFoundError:
            self._is_torn = True
            raise
        self._note(name, _stamp(os.fstat(file.fileno())))
        return file

    def copy(self, names: list[str]) -> bool:
        """Read these files into memory. False if they changed meanwhile."""
        copies: dict[str, bytes | None] = dict.fromkeys(names)
        with contextlib.suppress(FileNotFoundError):
            for name in filter(self.has, names):
                with self._open(name) as file:
                    copies[name] = file.read()
        if not self.is_whole():
            return False
        self._copies = copies
        return True

    def is_whole(self) -> bool:
        """Whether all that was seen of the folder was there at one time."""
        if self._is_torn:
            return False
        if self.stamps.keys() == self._copies.keys():
            return True
        now = Snapshot(self.folder)
        if any(_stamp_at(now._source(name)) != stamp for name, stamp in self.stamps.items()):
            return False
        # Once a journal has gone, the old files beside it vanish one by one.
        return all(
            _stamp_at(journal.path) == _stamp(journal.status)
            for journal in now._journals
            if not journal.entries.keys().isdisjoint(self.stamps)
        )


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _stamp_at(path: Path | None) -> Stamp:
    # Only regular files count: reading a pipe or a device might never end.
    if path is None or not os.path.isfile(path):
        return None
    try:
        return _stamp(path.stat())
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def blaming(
    source: str, file: BinaryIO | None = None, expected: Kind | None = None
) -> Iterator[None]:
    """Name `source` in the errors that reading it raises, and its kind if that is the trouble."""
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        problem = explained(error, file, expected) if file and expected else error
        kind = type(error) if isinstance(error, NotImplementedError) else EnforceNotMet
        raise kind(f"cannot load {source}: {problem}") from None
