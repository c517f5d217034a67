"""Small models for the tests of files. Run this to write the fixtures of a new format version."""

import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from support import Given, fresh_state, tensor_named

import fluidc as fluid
from fluidc import layers

FIXTURES = Path(__file__).parent / "fixtures"
PADDLE_MODELS = Path(__file__).parent / "parity" / "models"


def dense(given):
    hidden = layers.dropout(layers.fc(given.floats(2, 3), 4, act="tanh"), 0.25)
    return [layers.softmax(layers.fc(layers.reshape(hidden * 0.1, [-1, 2]), 3))]


def tagger(given):
    words = layers.embedding(given.ints(5, 1, high=6, lod=[[2, 3]]), [6, 2])
    hidden = layers.dynamic_gru(layers.fc(words, 6), 2, is_reverse=True)
    return [layers.fc(hidden, 3), layers.sequence_pool(hidden, "max")]


def recurrent(given):
    x, lengths = given.floats(2, 3, 2), given.values([3, 1])
    outputs, (hidden, _) = layers.rnn(layers.LSTMCell(2), x, sequence_length=lengths)
    return [outputs, hidden]


def dynamic(given):
    x, loop = given.floats(5, 2, lod=[[2, 3]]), layers.DynamicRNN()
    with loop.block():
        step, state = loop.step_input(x), loop.memory(shape=[2], dtype=given.dtype)
        loop.update_memory(state, new := layers.fc([step, state], 2, act="tanh"))
        loop.output(new)
    return [loop()]


def branching(given):
    x = given.floats(2, 2)
    return [layers.cond(layers.reduce_sum(x) < 9.0, lambda: layers.fc(x, 2), lambda: x * 2)]


def decoder(given):
    search = layers.BeamSearchDecoder(
        layers.GRUCell(3),
        start_token=0,
        end_token=1,
        beam_size=2,
        embedding_fn=lambda ids: fluid.embedding(ids, [5, 2]),
        output_fn=lambda x: layers.fc(x, 5, num_flatten_dims=2),
    )
    return [layers.dynamic_decode(search, inits=given.floats(2, 3), max_step_num=3)[0]]


MODELS = [dense, tagger, recurrent, dynamic, branching, decoder]


def export(build, folder, dtype="float32", **filenames):
    """Save the model with random parameters, and return a feed for it."""
    given = Given(dtype)
    targets = build(given)
    given.start()
    fluid.io.save_inference_model(folder, list(given.feed), targets, None, **filenames)
    return given.feed


def run_saved(folder, feed, **filenames):
    with fluid.scope_guard(fluid.Scope()):
        program, _, targets = fluid.io.load_inference_model(folder, None, **filenames)
        return fluid.Executor().run(program, feed, targets, return_numpy=False)


def trainer():
    """A seeded model with dropout, Adam and a schedule; returns a function that takes one step."""
    fluid.default_main_program().random_seed = fluid.default_startup_program().random_seed = 7
    hidden = layers.fc(fluid.data("x", [-1, 3]), 4, param_attr="lower/w", bias_attr=False)
    loss = layers.mean(layers.square(layers.dropout(hidden, 0.5) - 1))
    fluid.optimizer.Adam(layers.exponential_decay(0.1, 1, 0.8)).minimize(loss)
    exe, feed = fluid.Executor(), {"x": np.linspace(-1, 1, 15, dtype="float32").reshape(5, 3)}
    exe.run(fluid.default_startup_program())
    return lambda: exe.run(feed=feed, fetch_list=[loss])[0].item()


def state():
    """Everything that a checkpoint of the default program holds, in a form that compares."""
    kept = fluid.io.get_program_persistable_vars(fluid.default_main_program())
    values = {v.name: np.array(tensor_named(v.name)).tolist() for v in kept}
    return values, fluid.global_scope().random_step


def write_fixtures(root):
    for build in (recurrent, dynamic, decoder):
        with fresh_state():
            folder = root / build.__name__
            feed = export(build, folder, params_filename="params")
            results = run_saved(folder, feed, params_filename="params")
            np.savez(folder / "expected.npz", *map(np.array, results))
    with fresh_state():
        step = trainer()
        fluid.io.save_persistables(None, root / "interrupted")
        step()
        fluid.save(fluid.default_main_program(), root / "pickled" / "model")
        # The files move, and the process ends before the commit.
        with (
            mock.patch("fluidc.io.folders._commit"),
            mock.patch("fluidc.io.staging.Staging.settle"),
        ):
            fluid.io.save_persistables(None, root / "interrupted")


if __name__ == "__main__":
    write_fixtures(FIXTURES / os.path.basename(sys.argv[1]))
