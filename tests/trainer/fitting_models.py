"""A small model for the Trainer. As a script, it trains on each rank of an MPI job."""

import pickle
import random
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import fluidc as fluid
from fluidc import distributed, layers

ROWS = np.random.default_rng(0).normal(size=(23, 3)).astype("float32")
SAMPLES = [(row, [row.sum()]) for row in ROWS]
SEQUENCES = [(rows, rows.sum(1, keepdims=True)) for rows in np.split(ROWS, [1, 3, 9, 10, 14, 21])]


def make_trainer(dropout=0.0, seed=1, tokens=False, optimizer=None, root=False, **options):
    """It is in new programs, with the parameters `w` and `b`."""
    main, startup = fluid.Program(), fluid.Program()
    main.random_seed, startup.random_seed = seed, 1
    with fluid.program_guard(main, startup), fluid.unique_name.guard():
        x = fluid.data("x", [-1, 3], lod_level=int(bool(tokens)))
        y = fluid.data("y", [-1, 1], lod_level=int(bool(tokens)))
        kept = layers.dropout(x, dropout) if dropout else x
        errors = layers.fc(kept, 1, param_attr="w", bias_attr="b") - y
        if tokens == "weighted":
            # An operator that may mix the samples hides what the loss is the mean of.
            errors = layers.reverse(errors, [0])
            options["weight"] = layers.shape(x)[0]
        optimizer = optimizer or fluid.optimizer.Momentum(
            layers.exponential_decay(0.1, 1, 0.95),
            0.5,
            grad_clip=fluid.clip.GradientClipByGlobalNorm(2.0),
        )
        options.setdefault("warm_start", False)
        loss, metrics = (errors * errors).mean(), {"error": layers.abs(errors).mean()}
        if root:
            loss = layers.sqrt(loss)
            metrics = {"worst": layers.reduce_max(errors), "fourth": errors[3]}
        return fluid.Trainer(loss, optimizer, [x, y], metrics=metrics, **options)


def batches(size, samples=SAMPLES):
    return fluid.io.batch(lambda: samples, size)


def shuffled(size):
    return fluid.io.batch(fluid.io.shuffle(lambda: SAMPLES, 100), size)


def weights():
    scope = fluid.global_scope()
    return np.concatenate([np.array(scope.find_var(n).get_tensor()).ravel() for n in "wb"])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def disturbed(reader, after, action):
    """The reader, which calls `action` before its batch number `after`, counted over all passes."""
    given = []

    def read():
        for batch in reader():
            given.append(None)
            if len(given) == after:
                action()
            yield batch

    return read


def job(folder):
    results = []
    for number, (tokens, accumulate) in enumerate(product([False, True, "weighted"], [1, 2])):
        train = batches(3, SEQUENCES) if tokens else shuffled(11)
        valid = batches(2, SEQUENCES) if tokens else batches(5)
        for epochs in (1, 2):
            history = make_trainer(tokens=tokens, accumulate=accumulate).fit(
                train, epochs, valid=valid, folder=folder / str(number), resume=True
            )
        results.append([*weights(), *history[-1].values()])
    for accumulate in (1, 2):
        history = make_trainer(root=True, accumulate=accumulate).fit(
            batches(11), 1, valid=batches(2)
        )
        results.append([*weights(), *history[-1].values()])
    # Each rank's generator is in another state, and the last has no batch in the second call.
    random.seed(distributed.rank())
    trainer = make_trainer()
    results.append([v for size in (5, 30) for v in trainer.evaluate(shuffled(size)).values()])
    return np.concatenate(results).tolist()


def refuses_shards():
    trainer, own = make_trainer(), batches(4, SAMPLES[distributed.rank() :: 2])
    for call in (lambda: trainer.fit(own, 1), lambda: trainer.evaluate(own)):
        with pytest.raises(ValueError, match="ranks read different batches"):
            call()
    with pytest.raises(ValueError, match="shard needs the same batches"):
        next(distributed.shard(own)())


if __name__ == "__main__":
    refuses_shards()
    place = Path(sys.argv[1])
    (place / f"{distributed.rank()}.pickle").write_bytes(pickle.dumps(job(place)))
