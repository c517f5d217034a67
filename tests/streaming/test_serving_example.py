"""examples/serve.py under a real server, with threads and with forked workers."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fluidc as fluid
from fluidc import layers

pytest.importorskip("flask")

ROOT = Path(__file__).parents[2]
SIGNALS = np.random.default_rng(0).normal(size=(8, 12, 2)).astype("float32")


@pytest.fixture
def expected(tmp_path):
    """What the model in `tmp_path` gives for the signals."""
    states, _ = layers.rnn(layers.GRUCell(16), fluid.data("signal", [-1, -1, 2]))
    output, executor = layers.fc(states, 3, num_flatten_dims=2), fluid.Executor()
    executor.run(fluid.default_startup_program())
    fluid.io.save_inference_model(tmp_path, ["signal"], [output], executor)
    return executor.run(feed={"signal": SIGNALS}, fetch_list=[output])[0]


@contextlib.contextmanager
def gunicorn(folder, *options):
    """A function that posts to the server, which listens on a socket that is made here."""
    pytest.importorskip("gunicorn")

    def post(path, **body):
        with contextlib.closing(http.client.HTTPConnection(*address, timeout=60)) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            return json.load(connection.getresponse())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, descriptor = listener.getsockname(), listener.fileno()
        command = [sys.executable, "-m", "gunicorn", "--bind", f"fd://{descriptor}", *options]
        command += ["--pythonpath", "examples", f"serve:create_app({str(folder)!r})"]
        # Newer versions keep a socket of their own in one of these.
        environment = os.environ | {"HOME": str(folder), "XDG_RUNTIME_DIR": str(folder)}
        server = subprocess.Popen(command, cwd=ROOT, env=environment, pass_fds=[descriptor])
    try:
        yield post
    finally:
        server.send_signal(signal.SIGINT)
        server.wait()


def whole(post, frames):
    return post("/predict", frames=frames.tolist())["output"]


def carried(post, frames):
    outputs, state = [], None
    for chunk in np.split(frames, [1, 5]):
        answer = post("/chunks", frames=chunk.tolist(), state=state)
        outputs, state = outputs + answer["output"], answer["state"]
    return outputs


def held(post, frames):
    path = "/streams/" + post("/streams")["key"]
    chunks = np.split(frames, [1, 5])
    return [row for chunk in chunks for row in post(path, frames=chunk.tolist())["output"]]


@pytest.mark.parametrize(
    ("options", "clients"),
    [
        ("--threads 4", [whole, carried, held]),
        # Each worker is replaced after a few requests, so the signals meet several processes.
        ("--preload --workers 2 --max-requests 6", [whole, carried]),
    ],
    ids=["threads", "workers"],
)
def test_clients_at_the_same_time_get_their_own_results(tmp_path, expected, options, clients):
    with gunicorn(tmp_path, *options.split()) as post, ThreadPoolExecutor(8) as pool:
        runs = [pool.map(client, [post] * len(SIGNALS), SIGNALS) for client in clients]
        for results in runs:
            np.testing.assert_allclose(list(results), expected, atol=1e-5)


@pytest.fixture
def client(tmp_path, expected, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from serve import create_app

    return create_app(tmp_path, max_streams=2).test_client()


def test_a_stream_that_is_gone_does_not_start_afresh(client):
    expired, closed, running = (client.post("/streams").json["key"] for _ in range(3))
    assert client.delete(f"/streams/{closed}").status_code == 204
    for key, status in (expired, 410), (closed, 410), ("unknown", 410), (running, 200):
        assert client.post(f"/streams/{key}", json={"frames": [[1, 2]]}).status_code == status


def test_a_bad_request_is_refused_and_leaves_the_stream_alone(client, expected):
    path = "/streams/" + client.post("/streams").json["key"]
    bad_frames = [], [1, 2], [[1]], [[1, 2], [3]], [[1, None]], [["a", "b"]], [[10**400, 1]], 3
    for body in [[], {}, *({"frames": frames} for frames in bad_frames)]:
        answer = client.post(path, json=body)
        assert answer.status_code == 400 and answer.json["error"].startswith("expected")
    for state in "", "AAAA", "é", 3:
        assert client.post("/chunks", json={"frames": [[1, 2]], "state": state}).status_code == 400
    assert client.post(path, json={"frames": [[1, 2]] * 200_000}).status_code == 413
    found = client.post(path, json={"frames": SIGNALS[0].tolist()}).json["output"]
    np.testing.assert_allclose(found, expected[0], atol=1e-5)
