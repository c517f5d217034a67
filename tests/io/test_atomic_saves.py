"""A save that stops at any step leaves wholly the old checkpoint or wholly the new one."""

import errno
import itertools
import os
import resource
import shutil
import signal
import threading

import pytest
from saved_models import state, trainer

import fluidc as fluid
from fluidc.fluid_api.io.folders import write_files
from fluidc.fluid_api.io.journals import STAGING
from fluidc.fluid_api.io.snapshots import read_folder

STEPS = ("mkdir", "fsync", "replace", "unlink", "rmdir", "chmod", "link")
FORMATS = {
    "separate": (
        lambda folder: fluid.io.save_persistables(None, folder),
        lambda folder: fluid.io.load_persistables(None, folder),
    ),
    "combined": (
        lambda folder: fluid.io.save_persistables(None, folder, filename="all"),
        lambda folder: fluid.io.load_persistables(None, folder, filename="all"),
    ),
    "pickled": (
        lambda folder: fluid.save(fluid.default_main_program(), folder / "model"),
        lambda folder: fluid.load(fluid.default_main_program(), folder / "model"),
    ),
}


def contents(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def finishes_in_child(action):
    if not (child := os.fork()):
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def save_until(last, fault, save, folder):
    """Make the file system's step number `last` fail. Raises unless the save never reached it."""
    counter = itertools.count()

    def faulty(real):
        return lambda *args, **named: fault() if next(counter) == last else real(*args, **named)

    for name in STEPS:
        setattr(os, name, faulty(getattr(os, name)))
    save(folder)
    assert next(counter) <= last


def loaded(load, folder):
    with fluid.scope_guard(fluid.Scope()):
        load(folder)
        return state()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("fault", [kill, fill_disk])
@pytest.mark.parametrize("form", FORMATS)
def test_a_save_stopped_at_each_step(tmp_path, monkeypatch, form, fault):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    (save, load), step = FORMATS[form], trainer()
    original, clean, folder = tmp_path / "old", tmp_path / "new", tmp_path / "work"
    versions = []
    for target in (original, clean):
        step()
        save(target)
        (target / "notes.txt").write_text("mine")
        versions.append(state())
    seen = []
    for last in itertools.count():
        shutil.copytree(original, folder)
        is_done = finishes_in_child(lambda last=last: save_until(last, fault, save, folder))
        before = contents(folder)
        seen.append(versions.index(loaded(load, folder)))
        assert contents(folder) == before
        save(folder)
        assert contents(folder) == contents(clean)
        shutil.rmtree(folder)
        if is_done:
            break
    assert 0 in seen and seen[-2:] == [1, 1]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_write_that_does_not_fit_leaves_no_trace(tmp_path):
    write_files(tmp_path, {"a": lambda file: file.write(b"old")})

    def overflow():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        with pytest.raises(OSError, match="big"):
            write_files(
                tmp_path, {"a": lambda f: f.write(b"new"), "big": lambda f: f.write(bytes(999))}
            )

    assert finishes_in_child(overflow)
    assert os.listdir(tmp_path) == ["a"] and (tmp_path / "a").read_bytes() == b"old"


@pytest.mark.parametrize("names", [["a", "b", "b/c"], ["a", "x" * 300]])
def test_names_that_cannot_be_files_fail_before_the_commit(tmp_path, names):
    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(OSError):
        write_files(tmp_path, dict.fromkeys(names, lambda file: file.write(b"new")))
    assert (tmp_path / "a").read_bytes() == b"old" and not (tmp_path / STAGING).exists()


def test_a_replaced_file_keeps_its_mode(tmp_path):
    (tmp_path / "a").touch(0o600)
    write_files(tmp_path, {"a": lambda file: file.write(b"new")})
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600


def test_a_reader_never_sees_a_save_in_progress(tmp_path):
    def save_all(versions):
        for version in versions:
            write_files(tmp_path, dict.fromkeys("abc", lambda f, v=version: f.write(bytes([v]))))

    def versions_in(files):
        versions = set()
        for name in "abc":
            with files.open(name) as file:
                versions.add(file.read())
        return versions

    save_all([0])
    writer = threading.Thread(target=save_all, args=[range(15)])
    writer.start()
    while writer.is_alive():
        assert len(read_folder(tmp_path, versions_in)) == 1


@pytest.mark.parametrize(
    ("journal", "message"),
    [
        ('{"version": 4}', "newer fluidc"),
        ('{"version": 1, "files": ["../out"], "removed": []}', "inside"),
        ('{"version": 1, "files": [], "removed": ["../out"]}', "inside"),
        ("[", "journal"),
    ],
)
def test_a_strange_journal_is_not_followed(tmp_path, journal, message):
    (tmp_path / STAGING).mkdir()
    (tmp_path / STAGING / "journal").write_text(journal)
    with pytest.raises(ValueError, match=message):
        write_files(tmp_path, {})
