"""Waiting for a launcher to read a rank's last words."""

import os

import pytest

from fluidc.runtime.mpi import launcher


@pytest.fixture
def pipe():
    ends = os.pipe()
    yield ends
    for end in ends:
        os.close(end)


def test_the_wait_lasts_until_the_last_byte_is_read(pipe, monkeypatch):
    reader, writer = pipe
    os.write(writer, b"error")
    taken = []
    monkeypatch.setattr(launcher.time, "sleep", lambda _: taken.append(os.read(reader, 2)))
    launcher.wait_until_read(writer, seconds=60)
    assert taken == [b"er", b"ro", b"r"]


def test_the_wait_ends_when_nobody_reads(pipe):
    reader, writer = pipe
    os.write(writer, b"error")
    launcher.wait_until_read(writer, seconds=0.01)
    assert os.read(reader, 10) == b"error"


def test_a_file_is_not_waited_for(tmp_path, monkeypatch):
    (tmp_path / "log").write_text("older lines")
    monkeypatch.setattr(launcher.time, "sleep", lambda _: pytest.fail("it waited"))
    with (tmp_path / "log").open("r+") as log:
        launcher.wait_until_read(log.fileno(), seconds=60)
