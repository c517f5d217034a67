"""A save that raises has changed nothing, and no save stands in the way of another."""

import errno
import fcntl
import itertools
import os
import shutil
import stat
import tempfile
import threading
from pathlib import Path

import pytest
from saved_models import FIXTURES, state, trainer
from support import fresh_state

import fluidc as fluid
from fluidc.fluid_api.io import folders
from fluidc.fluid_api.io.folders import write_files
from fluidc.fluid_api.io.journals import STAGING
from fluidc.fluid_api.io.snapshots import read_folder

STEPS = ("mkdir", "open", "fsync", "link", "replace", "unlink", "rmdir", "chmod", "chown")
OLD = {"a": b"old a", "sub/b": b"old b", "gone": b"old"}
CHANGE = {"a": b"new a", "sub/b": b"new b", "fresh/c": b"new c", "gone": None}
NEW = {name: data for name, data in CHANGE.items() if data}

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="acts as several users")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:.*power cut")


@pytest.fixture(autouse=True)
def no_syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def public():
    """A folder that other users can reach, unlike pytest's."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def save(folder, contents):
    def writer(data):
        return None if data is None else lambda file: file.write(data)

    write_files(folder, {name: writer(data) for name, data in contents.items()})


def load(folder, names=None):
    def read(files):
        found = {}
        for name in names or files.names():
            with files.open(name) as file:
                found[name] = file.read()
        return found

    return read_folder(folder, read)


def on_disk(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def before_steps(patch, hook):
    """Call `hook` with the number of each step that a save takes. Returns the counter."""
    counter = itertools.count()

    def hooked(real):
        def step(*arguments, **named):
            hook(next(counter))
            return real(*arguments, **named)

        return step

    for name in STEPS:
        patch.setattr(os, name, hooked(getattr(os, name)))
    return counter


def as_user(user, action, umask=0o022):
    """The name of the error that `action` raises in a child process, or ''."""
    read, write = os.pipe()
    if not (child := os.fork()):
        try:
            if os.geteuid() == 0:
                os.setgroups([5000])
                os.setgid(user)
                os.setuid(user)
            os.umask(umask)
            action()
        except BaseException as error:
            os.write(write, type(error).__name__.encode())
        finally:
            os._exit(0)
    os.close(write)
    os.waitpid(child, 0)
    with os.fdopen(read) as pipe:
        return pipe.read()


def save_and_die(folder, contents):
    folders._commit = lambda staging: os._exit(0)
    save(folder, contents)


@pytest.mark.parametrize("lasts", [False, True], ids=["once", "from then on"])
@pytest.mark.parametrize("code", ["EPERM", "EBUSY", "EXDEV", "ENOSPC"])
def test_an_error_at_each_step(tmp_path, monkeypatch, code, lasts):
    outcomes = set()
    for failing in itertools.count():
        save(folder := tmp_path / str(failing), OLD)

        def fail(step, failing=failing):
            if step == failing or (lasts and step > failing):
                raise OSError(getattr(errno, code), code)

        with monkeypatch.context() as patch:
            counter = before_steps(patch, fail)
            try:
                save(folder, CHANGE)
                expected = NEW
            except OSError:
                expected = OLD
        outcomes.add(expected is NEW)
        assert load(folder) == expected
        if expected is OLD and not lasts:
            assert on_disk(folder) == OLD and sorted(os.listdir(folder)) == ["a", "gone", "sub"]
        save(folder, {"other": b"x"})
        assert load(folder) == expected | {"other": b"x"}
        save(folder, CHANGE)
        assert on_disk(folder) == NEW | {"other": b"x"}
        if next(counter) <= failing:
            break
    assert outcomes == {False, True}


def test_a_failed_save_leaves_no_new_folder(tmp_path):
    with pytest.raises(ZeroDivisionError):
        write_files(tmp_path / "new" / "er", {"sub/a": lambda file: 1 / 0})
    assert not os.listdir(tmp_path)


def test_a_file_that_cannot_be_put_back_holds_up_no_other(tmp_path, monkeypatch):
    save(tmp_path, OLD)
    as_user(0, lambda: save_and_die(tmp_path, CHANGE))
    replace = os.replace

    def busy(source, target):
        if Path(target).name == "a":
            raise OSError(errno.EBUSY, "busy")
        replace(source, target)

    monkeypatch.setattr(os, "replace", busy)
    save(tmp_path, {"sub/b": b"later"})
    with pytest.raises(OSError, match="unfinished save"):
        save(tmp_path, {"a": b"later"})
    assert load(tmp_path) == OLD | {"sub/b": b"later"}


@pytest.mark.parametrize("names", [["a", "sub/b"], ["other"]], ids=["same files", "others"])
def test_a_signal_handler_saves_and_loads_at_each_step(tmp_path, monkeypatch, names):
    inner = dict.fromkeys(names, b"handler")
    for interrupted in itertools.count():
        save(folder := tmp_path / str(interrupted), OLD)

        def handler(step, folder=folder, interrupted=interrupted):
            if step == interrupted:
                assert load(folder) in (OLD, NEW)
                save(folder, inner)
                # All that a handler which now exits would leave.
                assert load(folder) in (OLD | inner, NEW | inner)

        with monkeypatch.context() as patch:
            counter = before_steps(patch, handler)
            save(folder, CHANGE)
        assert on_disk(folder) in (NEW | inner, inner | NEW, NEW)
        if next(counter) <= interrupted:
            break


def test_a_lock_on_the_folder_stops_nothing(tmp_path):
    descriptor = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    save(tmp_path, OLD)
    assert load(tmp_path) == OLD
    os.close(descriptor)


def test_saves_work_without_locks_and_hard_links(tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOLCK, "not here")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(os, "link", unsupported)
    save(tmp_path, OLD)
    save(tmp_path, CHANGE)
    assert on_disk(tmp_path) == NEW


def test_a_stalled_save_holds_up_only_its_own_files_and_not_for_ever(tmp_path, monkeypatch):
    save(tmp_path, OLD)
    stalled, resume, commit = threading.Event(), threading.Event(), folders._commit

    def stall(staging):
        if not stalled.is_set():
            stalled.set()
            resume.wait(60)
        commit(staging)

    monkeypatch.setattr(folders, "_commit", stall)
    monkeypatch.setattr(folders, "PATIENCE_SECONDS", 0.05)
    (thread := threading.Thread(target=save, args=(tmp_path, CHANGE))).start()
    stalled.wait(60)
    try:
        assert load(tmp_path) == OLD
        save(tmp_path, {"other": b"x"})
        with pytest.raises(TimeoutError, match="Another save"):
            save(tmp_path, {"a": b"x"})
    finally:
        resume.set()
        thread.join()
    assert on_disk(tmp_path) == NEW | {"other": b"x"}


def test_processes_that_save_the_same_files_take_turns(tmp_path):
    save(tmp_path, dict.fromkeys("abc", b"first"))
    children = []
    for writer in range(3):
        if not (child := os.fork()):
            try:
                for version in range(30):
                    save(tmp_path, dict.fromkeys("abc", bytes([writer, version])))
                os._exit(0)
            finally:
                os._exit(1)
        children.append(child)
    for child in children:
        while (ended := os.waitpid(child, os.WNOHANG))[0] == 0:
            assert len(set(load(tmp_path, "abc").values())) == 1
        assert ended[1] == 0
    assert len({(tmp_path / name).read_bytes() for name in "abc"}) == 1


def test_a_slow_load_ends_although_a_save_lands_in_every_try(tmp_path):
    versions = itertools.count()

    def read(files):
        found = set()
        for name in "ab":
            with files.open(name) as file:
                found.add(file.read())
            save(tmp_path, dict.fromkeys("ab", bytes([next(versions)])))
        return found

    save(tmp_path, dict.fromkeys("ab", b"first"))
    assert len(read_folder(tmp_path, read)) == 1


def test_the_parents_of_new_folders_are_synced(tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    save(tmp_path / "a" / "b", {"c/d/file": b"x"})
    assert {(tmp_path / p).stat().st_ino for p in ("", "a", "a/b", "a/b/c", "a/b/c/d")} <= synced


@pytest.mark.parametrize("is_other_disk", [False, True])
def test_a_save_follows_links(tmp_path, monkeypatch, is_other_disk):
    disk, run = tmp_path / "disk", tmp_path / "run"
    save(disk, {"a": b"old"})
    run.mkdir()
    for name in "ab":
        (run / name).symlink_to(disk / name)

    def within_one_disk(real):
        def step(source, target):
            if Path(source).is_relative_to(disk) != Path(target).is_relative_to(disk):
                raise OSError(errno.EXDEV, "another disk")
            real(source, target)

        return step

    if is_other_disk:
        monkeypatch.setattr(os, "replace", within_one_disk(os.replace))
        monkeypatch.setattr(os, "link", within_one_disk(os.link))
    as_user(0, lambda: save_and_die(run, {"a": b"lost", "b": b"lost"}))
    assert load(run) == {"a": b"old"}
    save(run, new := {"a": b"new a", "b": b"new b"})
    assert on_disk(disk) == new
    assert [path.is_symlink() for path in run.iterdir()] == [True, True]


def test_a_journal_cannot_write_through_a_link_of_its_own(tmp_path):
    folder, outside = tmp_path / "download", tmp_path / "mine"
    outside.write_bytes(b"mine")
    (folder / STAGING).mkdir(parents=True)
    (folder / "link").symlink_to(outside)
    (folder / STAGING / "journal").write_text('{"version": 2, "files": ["link"]}')
    (folder / STAGING / "0.old").write_bytes(b"theirs")
    save(folder, {"a": b"x"})
    assert outside.read_bytes() == b"mine"


@pytest.mark.parametrize("name", ["pipe", "link"])
def test_a_pipe_is_not_replaced(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    with pytest.raises(OSError, match=f"pipe or a device.*{name}"):
        save(tmp_path, {"a": b"x", name: b"x"})
    assert sorted(os.listdir(tmp_path)) == ["link", "pipe"] and (tmp_path / name).is_fifo()


def test_a_read_only_file_is_refused(public):
    public.chmod(0o777)
    assert not as_user(5001, lambda: save(public, OLD))
    (public / "sub/b").chmod(0o444)
    assert as_user(5001, lambda: save(public, CHANGE)) == "PermissionError"
    assert on_disk(public) == OLD


@needs_root
@pytest.mark.parametrize("user", [0, 5002])
def test_owner_group_and_mode_stay(public, user):
    public.chmod(0o777)
    save(public, {"a": b"old"})
    os.chown(public / "a", 5001, 5000)
    (public / "a").chmod(0o660)
    as_user(user, lambda: save_and_die(public, {"a": b"lost"}))
    assert load(public) == {"a": b"old"}
    assert not as_user(user, lambda: save(public, {"a": b"new"}))
    status = (public / "a").stat()
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (5001, 5000, 0o660)
    assert on_disk(public) == {"a": b"new"}


@needs_root
def test_a_folder_that_cannot_be_listed_loads(public):
    save(public, OLD)
    as_user(0, lambda: save_and_die(public, CHANGE))
    public.chmod(0o711)

    def check():
        assert load(public, OLD) == OLD

    assert not as_user(5001, check)


@needs_root
@pytest.mark.parametrize("umask", [0, 0o022, 0o077])
def test_users_of_a_sticky_folder_do_not_block_each_other(public, umask):
    public.chmod(0o1777)
    assert not as_user(5001, lambda: save(public, {"a": b"1"}), umask)
    assert as_user(5002, lambda: save(public, {"b": b"2", "a": b"2"}), umask) == "PermissionError"
    assert on_disk(public) == {"a": b"1"}
    as_user(5002, lambda: save_and_die(public, {"b": b"lost"}), umask)
    assert not as_user(5001, lambda: save(public, {"a": b"3"}), umask)
    assert not as_user(5002, lambda: save(public, {"c": b"4"}), umask)
    assert on_disk(public) == {"a": b"3", "c": b"4"}


@needs_root
def test_a_group_member_clears_up_after_another(public):
    os.chown(public, 0, 5000)
    public.chmod(0o2775)
    as_user(5001, lambda: save_and_die(public, {"a": b"lost"}))
    assert not as_user(5002, lambda: save(public, {"a": b"2"}))
    assert on_disk(public) == {"a": b"2"}


@needs_root
def test_a_strangers_journal_in_a_sticky_folder_does_not_speak_for_my_file(public):
    public.chmod(0o1777)
    as_user(5001, lambda: save(public, {"a": b"mine"}))

    def leave_journal():
        (public / STAGING).mkdir()
        (public / STAGING / "0").write_bytes(b"theirs")
        (public / STAGING / "journal").write_text('{"version": 1, "files": ["a"], "removed": []}')

    assert not as_user(5002, leave_journal)
    assert load(public) == {"a": b"mine"}
    assert not as_user(5001, lambda: save(public, {"a": b"later"}))
    assert not as_user(5002, lambda: save(public, {"b": b"2"}))
    assert on_disk(public) == {"a": b"later", "b": b"2"}


@pytest.mark.parametrize(("version", "steps"), [("version_1", 1), ("version_2", 0)])
def test_an_interrupted_save_of_each_version_loads_and_is_settled(tmp_path, version, steps):
    def loaded():
        with fresh_state():
            trainer()
            fluid.io.load_persistables(None, folder)
            return state()

    folder = shutil.copytree(FIXTURES / version / "interrupted", tmp_path / "copy")
    before = loaded()
    assert before[1] == steps and before[0]["@LR_DECAY_COUNTER@"] == [steps - 1]
    save(folder, {"other": b"x"})
    assert not (folder / STAGING).exists() and loaded() == before
