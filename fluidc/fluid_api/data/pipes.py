"""The bytes of a data file, after decompression and the user's pipe command."""

import contextlib
import gzip
import io
import os
import shutil
import signal
import subprocess
import threading
import zlib
from collections.abc import Iterator
from typing import Any

BLOCK_BYTES = 1 << 20
# Folders that a pipe command's Python also imports from. The `paddle` alias adds its own.
IMPORT_FOLDERS: set[str] = set()
_GZIP_ERRORS = gzip.BadGzipFile, EOFError, zlib.error
# In `a | head`, `a` ends like this although all is well.
_CUT_OFF_BY_ITS_READER = 128 + signal.SIGPIPE


class Source:
    """One reading of one file. The command gets it as standard input, and never sees its name."""

    def __init__(self, path: str, command: str) -> None:
        self.path = path
        self.command = None if command.strip() in ("", "cat") else command
        self._process: subprocess.Popen[bytes] | None = None
        self._is_stopped = False
        self._lock = threading.Lock()

    def blocks(self) -> Iterator[bytes]:
        is_compressed = self.path.endswith(".gz")
        try:
            with (gzip.open if is_compressed else open)(self.path, "rb") as file:
                if self.command is None:
                    yield from _blocks_of(file)
                else:
                    yield from self._piped(self.command, file, is_compressed)
        except _GZIP_ERRORS as error:
            raise ValueError(f"'{self.path}' is not a whole gzip file: {error}") from None

    def stop(self) -> None:
        """End the command and all that it started. Any thread may call this."""
        with self._lock:
            self._is_stopped = True
            if self._process is not None and self._process.returncode is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)

    def _piped(self, command: str, file: Any, is_compressed: bool) -> Iterator[bytes]:
        with self._lock:
            if self._is_stopped:
                return
            self._process = process = _start(command, subprocess.PIPE if is_compressed else file)
        assert isinstance(process.stdout, io.BufferedReader)
        failures: list[Exception] = []
        feeder = threading.Thread(target=_copy, args=(file, process.stdin, failures), daemon=True)
        try:
            if is_compressed:
                feeder.start()
            yield from _blocks_of(process.stdout)
            process.wait()
        finally:
            self.stop()
            process.stdout.close()
            process.wait()
            if feeder.ident is not None:
                feeder.join()
        if failures:
            raise failures[0]
        if (status := process.returncode) not in (0, _CUT_OFF_BY_ITS_READER):
            ending = f"status {status}" if status > 0 else f"signal {-status}"
            raise RuntimeError(f"the pipe command {command!r} ended with {ending} on '{self.path}'")


def _blocks_of(file: Any) -> Iterator[bytes]:
    # `read1` hands over what a slow command has written so far.
    while block := file.read1(BLOCK_BYTES):
        yield block


def _start(command: str, stdin: Any) -> "subprocess.Popen[bytes]":
    # With pipefail, a failure counts in any part of `a | b`.
    bash = shutil.which("bash")
    shell = [bash, "-o", "pipefail"] if bash else ["/bin/sh"]
    environment = dict(os.environ)
    if IMPORT_FOLDERS:
        folders = [*sorted(IMPORT_FOLDERS), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return subprocess.Popen(
        [*shell, "-c", command],
        stdin=stdin,
        stdout=subprocess.PIPE,
        env=environment,
        start_new_session=True,
    )


def _copy(file: Any, pipe: Any, failures: list[Exception]) -> None:
    try:
        with pipe:
            shutil.copyfileobj(file, pipe)
    except BrokenPipeError:
        pass  # The command has read all that it wants.
    except (OSError, *_GZIP_ERRORS) as error:
        failures.append(error)
