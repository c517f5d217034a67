"""The journal of a save that has not ended: what the folder's files count as in the meantime.

It lies in the save's staging folder and lists names. For the name at position N:

- Version 2 undoes a save. The name stands for the file `N.old`, or for no file if `N.none` exists.
- Version 3 does the same, and has a checksum.
- Version 1 completes a save. The name stands for the file `N`; names under "removed" for no file.

Where there is no such file, the name stands for what is in its place.
"""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from fluidc.errors import EnforceNotMet
from fluidc.fluid_api.io import checksums, disk

STAGING = ".fluidc-save"
JOURNAL_VERSION = 3

_STAGING_NAME = re.compile(r"\.fluidc-save(-[0-9]+)?")
# How many staging folders are looked for in a folder that cannot be listed.
_GUESSES = 16


def staging_name(number: int) -> str:
    return f"{STAGING}-{number}" if number else STAGING


def is_staging(name: str) -> bool:
    return _STAGING_NAME.fullmatch(name) is not None


def staging_folders(folder: Path) -> list[Path]:
    try:
        names = sorted(filter(is_staging, os.listdir(folder)))
    except PermissionError:
        names = [staging_name(number) for number in range(_GUESSES)]
    paths = [folder / name for name in names]
    return [path for path in paths if os.path.isdir(path) and not os.path.islink(path)]


def member_path(folder: Path, name: str) -> Path:
    """Where the file `name` belongs. A slash makes a subfolder; nothing leads out of `folder`."""
    parts = name.split("/")
    is_plain = "\0" not in name and not any(p in ("", ".", "..") or is_staging(p) for p in parts)
    if is_plain and len(parts) > 1:
        inner = Path(os.path.realpath(folder.joinpath(*parts[:-1])))
        is_plain = inner.is_relative_to(os.path.realpath(folder))
    if not is_plain:
        raise EnforceNotMet(f"the name {name!r} does not lead to a file inside '{folder}'")
    return folder / name


class Entry(NamedTuple):
    place: Path
    # While this file exists, it is the content.
    stand_in: Path | None
    # While this file exists, there is no content.
    absence: Path | None

    def has_stand_in(self) -> bool:
        path = self.stand_in
        return path is not None and os.path.isfile(path) and not os.path.islink(path)

    def is_absent(self) -> bool:
        return self.absence is not None and os.path.exists(self.absence)

    def is_open(self) -> bool:
        """Whether the name stands for something else than what is in its place."""
        return self.has_stand_in() or self.is_absent()


class Journal(NamedTuple):
    path: Path
    status: os.stat_result
    entries: dict[str, Entry]

    def binds(self, owner: int) -> bool:
        """Whether it may speak for a file of this user. In /tmp, anyone can leave a journal."""
        return _may_replace(self.status.st_uid, self.path.parent.parent, owner)

    def counts(self, entry: Entry) -> bool:
        try:
            return self.binds(entry.place.lstat().st_uid)
        except (FileNotFoundError, NotADirectoryError):
            return True


def _may_replace(user: int, folder: Path, owner: int) -> bool:
    return not disk.is_sticky(folder) or user in (0, owner, folder.stat().st_uid)


def journal_bytes(names: list[str]) -> bytes:
    entries = checksums.with_checksum({"version": JOURNAL_VERSION, "files": names})
    return json.dumps(entries).encode()


def read_journal(staging: Path) -> Journal | None:
    path = staging / "journal"
    if not os.path.isfile(path):
        return None
    try:
        with path.open("rb") as file:
            status, data = os.fstat(file.fileno()), file.read()
    except (FileNotFoundError, PermissionError):
        return None  # The save has just ended, or its files are as private as its journal.
    try:
        return Journal(path, status, _entries(path, data))
    except ValueError as error:
        if not _may_replace(status.st_uid, staging.parent, os.geteuid()):
            return None
        raise EnforceNotMet(f"cannot load '{path}': {error}") from None


def _entries(path: Path, data: bytes) -> dict[str, Entry]:
    staging, folder, entries = path.parent, path.parent.parent, {}
    try:
        journal = json.loads(data)
        version = journal["version"]
        if version == JOURNAL_VERSION or checksums.JSON_KEY in journal:
            checksums.verified_entries(journal)
        if version not in range(1, JOURNAL_VERSION + 1):
            raise ValueError(f"it has version {version}; a newer fluidc wrote it")
        for position, name in enumerate(journal["files"]):
            place = member_path(folder, name)
            if version == 1:
                entries[name] = Entry(place, staging / str(position), None)
            else:
                old, none = staging / f"{position}.old", staging / f"{position}.none"
                entries[name] = Entry(place, old, none)
        if version == 1:
            for name in journal["removed"]:
                entries[name] = Entry(member_path(folder, name), None, path)
    except (
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
        json.JSONDecodeError,
        UnicodeError,
    ):
        raise ValueError("it is damaged, or a newer fluidc wrote it") from None
    return entries
