"""Steps on single files that survive a power cut, and keep a file's owner and mode."""

import contextlib
import errno
import filecmp
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

Writer = Callable[[BinaryIO], Any]


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put the path that the user knows in an OSError, in place of a temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def check_writable(path: Path) -> None:
    """Refuse what a rename would replace, although it is not a file that we may write."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, "Expected a file, but found a folder", str(path))
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Expected a file, but found a pipe or a device", str(path))
    if not os.access(path, os.W_OK, effective_ids=True):
        raise PermissionError(errno.EACCES, "The file is read-only", str(path))


def create(path: Path, writer: Writer, like: Path | None = None) -> None:
    """Write a new file, with the owner and mode of `like` as far as we may give them."""
    with path.open("xb") as file:
        if like is not None and like.is_file():
            status = like.stat()
            with contextlib.suppress(OSError):
                os.chown(path, status.st_uid, status.st_gid)
            with contextlib.suppress(OSError):
                shutil.copystat(like, path)
        writer(file)
        file.flush()
        # Loads tell versions apart by their times, and the kernel's own clock is coarse.
        now = time.time_ns()
        with contextlib.suppress(OSError):
            os.utime(path, ns=(now, now))
        os.fsync(file.fileno())


def duplicate(source: Path, path: Path, draft: Path) -> None:
    """Make `path` appear at once with the contents of `source`, by way of `draft`."""
    draft.unlink(missing_ok=True)
    try:
        with source.open("rb") as original:
            create(draft, lambda file: shutil.copyfileobj(original, file), like=source)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def must_overwrite(source: Path, target: Path) -> bool:
    """Whether renaming `source` would change the owner or the mode of `target`."""
    # In a sticky folder nobody trusts our journal for another's file, so the rename decides.
    if not target.exists() or is_sticky(target.parent):
        return False
    new, old = source.stat(), target.stat()
    return (new.st_uid, new.st_gid, new.st_mode) != (old.st_uid, old.st_gid, old.st_mode)


def move(source: Path, target: Path) -> None:
    """Give `target` the contents of `source`, which is then gone."""
    if must_overwrite(source, target):
        with source.open("rb") as original, target.open("r+b") as file:
            file.truncate()
            shutil.copyfileobj(original, file)
            file.flush()
            os.fsync(file.fileno())
    else:
        try:
            os.replace(source, target)
            return
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
        duplicate(source, target, draft_beside(target))
        sync(target.parent)
    source.unlink()


def draft_beside(target: Path) -> Path:
    """Where a file from another disk is copied to before it is renamed to `target`."""
    return target.with_name(f".{target.name}.fluidc-draft")


def have_same_bytes(first: Path, second: Path) -> bool:
    if not second.is_file():
        return False
    filecmp.clear_cache()
    return first.samefile(second) or filecmp.cmp(first, second, shallow=False)


def is_sticky(folder: Path) -> bool:
    """Whether, as in /tmp, users may replace only their own files."""
    return bool(folder.stat().st_mode & stat.S_ISVTX)


def make_folders(folder: Path, made: list[Path]) -> None:
    """Create `folder` and its parents, and add those that are new to `made`."""
    if folder.is_dir():
        return
    make_folders(folder.parent, made)
    folder.mkdir(exist_ok=True)
    made.append(folder)
    sync(folder.parent)


def sync(folder: Path) -> None:
    """Make the folder's list of names durable."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except PermissionError:
        return  # A folder may let us write, but not list.
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder at all.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):
            raise
    finally:
        os.close(descriptor)
