"""A web service for a model of signals, such as the tutorial's. docs/serving.md explains it.

    pip install flask gunicorn
    gunicorn --pythonpath examples --threads 8 'serve:create_app("waves")'

The model has one float32 input of shape [-1, -1, features], and its first output is the answer.
"""

import base64
import secrets

import numpy as np
from flask import Flask, abort, request
from werkzeug.exceptions import HTTPException

import fluidc as fluid

LARGEST_REQUEST = 1 << 20  # bytes


def create_app(folder, idle_timeout=60, max_streams=10_000):
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = LARGEST_REQUEST

    # Loaded once. All threads share these, and forked workers inherit them.
    executor = fluid.Executor()
    program, (input_name,), outputs = fluid.io.load_inference_model(folder, executor)
    features = program.global_block().var(input_name).shape[-1]
    live = fluid.Stream.from_model(folder, idle_timeout=idle_timeout, max_streams=max_streams)

    # The first run compiles. Here no client waits for that, and no forked worker repeats it.
    silence = {input_name: np.zeros((1, 4, features), np.float32)}
    executor.run(program, silence, outputs)
    live.reset(["warm-up"])
    live.step(silence, ["warm-up"])
    live.close("warm-up")

    def feed():
        """The request's frames, as a batch of one."""
        try:
            frames = np.array(request.json["frames"], np.float32)
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
            abort(400, 'expected {"frames": [[number, ...], ...]}')
        if frames.shape[1:] != (features,):
            abort(400, f"expected frames of shape [time, {features}], but got {list(frames.shape)}")
        # A NaN would stay in a stream's state for good.
        if not np.isfinite(frames).all():
            abort(400, "expected finite numbers")
        return {input_name: frames[None]}

    def answer(results):
        return {"output": results[0][0].tolist()}

    @app.post("/predict")
    def predict():
        """A whole signal. Any worker can answer."""
        return answer(executor.run(program, feed(), outputs))

    @app.post("/chunks")
    def go_on():
        """A live signal whose state travels with the client. Any worker can answer."""
        chunk, stream = feed(), live.clone()
        if (state := request.json.get("state")) is None:
            stream.reset(["only"])
        else:
            try:
                stream.set_state("only", base64.b64decode(state))
            except (TypeError, ValueError):
                abort(400, "expected the state of an earlier answer from this model")
        results = stream.step(chunk, ["only"])
        return answer(results) | {"state": base64.b64encode(stream.get_state("only")).decode()}

    @app.post("/streams")
    def open_stream():
        """A live signal whose state stays in this process, so only this process can go on."""
        key = secrets.token_urlsafe()
        live.reset([key])
        return {"key": key}, 201

    @app.post("/streams/<key>")
    def step(key):
        try:
            return answer(live.step(feed(), [key]))
        except fluid.ExpiredStreamError:
            abort(410, "this stream is not open here; open another")

    @app.delete("/streams/<key>")
    def close(key):
        live.close(key)
        return "", 204

    @app.errorhandler(HTTPException)
    def as_json(error):
        return {"error": error.description}, error.code

    return app
