"""Trains small GRU and LSTM models with each matrix product, to compare two machines by."""

import argparse

import numpy as np

import fluidc as fluid
from fluidc import layers
from fluidc._kernels import backend


def train(cell_class):
    main, startup, scope = fluid.Program(), fluid.Program(), fluid.Scope()
    startup.random_seed = 1
    with fluid.program_guard(main, startup), fluid.unique_name.guard():
        ids = fluid.data("ids", [-1, -1], "int64")
        states, _ = layers.rnn(cell_class(70), fluid.embedding(ids, [50, 33]))
        logits = layers.fc(states, 50, num_flatten_dims=2)
        loss = layers.mean(layers.softmax_with_cross_entropy(logits, layers.unsqueeze(ids, [2])))
        fluid.optimizer.Adam(0.01, epsilon=1e-4).minimize(loss)
    executor, rng = fluid.Executor(), np.random.default_rng(0)
    executor.run(startup, scope=scope)
    for _ in range(10):
        (last,) = executor.run(main, {"ids": rng.integers(0, 50, (13, 11))}, [logits], scope=scope)
    return last


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="the .npz file to write")
    parser.add_argument("--compare", help="what the other machine wrote")
    arguments = parser.parse_args()
    results = {}
    for product in ("packed", "blas"):
        backend.select(None, product)
        print("Computing with", *backend.selected())
        for cell_class in (layers.GRUCell, layers.LSTMCell):
            results[f"{cell_class.__name__} {product}"] = train(cell_class)
    np.savez(arguments.output, **results)
    if arguments.compare:
        for name, other in np.load(arguments.compare).items():
            print(f"{name}: the largest difference is {np.abs(other - results[name]).max():.1e}")
            np.testing.assert_allclose(other, results[name], rtol=1e-4, atol=1e-5, equal_nan=False)


if __name__ == "__main__":
    main()
