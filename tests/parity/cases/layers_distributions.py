"""The four distributions."""

import numpy as np
from harness import case, fetch, floats, start
from layers_common import both_ways

FEED = {
    "a": floats("a", (2, 3)),
    "b": floats("b", (2, 3), 1.5, 2),
    "c": floats("c", (2, 3), 1, 1.4),
}


@case
def of_variables(fluid):
    layers = fluid.layers
    return both_ways(
        fluid,
        FEED,
        density=lambda a, b, c: layers.Normal(a, b).log_prob(c),
        normal=lambda a, b, c: layers.Normal(a, b).kl_divergence(layers.Normal(b, c)),
        uniform=lambda a, b: layers.Uniform(a, b).entropy(),
        entropy=lambda a: layers.Categorical(a).entropy(),
        categorical=lambda a, b: layers.Categorical(a).kl_divergence(layers.Categorical(b)),
    )


@case
def of_constants(fluid):
    layers, values = fluid.layers, fluid.data("values", [2])
    diagonal = [
        layers.MultivariateNormalDiag(
            layers.assign(np.float32(mean)), layers.assign(np.diag(np.float32(variances)))
        )
        for mean, variances in (([0.3, 0.5], [0.4, 0.5]), ([0.2, -0.4], [0.3, 1.4]))
    ]
    wanted = {
        "uniform": layers.Uniform([0.0, 1.0], 3.0).log_prob(values),
        "uniform_entropy": layers.Uniform(1.0, [[2.0, 3.0], [4.0, 5.0]]).entropy(),
        "normal": layers.Normal([0.0, 1.0], 2.0).log_prob(values),
        "normal_entropy": layers.Normal([0.0, 1.0], 2.0).entropy(),
        "diagonal_entropy": diagonal[0].entropy(),
        "diagonal": diagonal[0].kl_divergence(diagonal[1]),
    }
    return fetch(start(fluid), {"values": np.float32([0.5, 0.7])}, wanted)


@case
def shapes_of_samples(fluid):
    layers, x = fluid.layers, fluid.data("x", [-1, 3])
    wanted = {
        f"{kind.__name__}{position}": kind(*arguments).sample([4, 5])
        for kind in (layers.Uniform, layers.Normal)
        for position, arguments in enumerate([(0.0, 1.0), ([0.0], [1.0, 2.0]), (x, x + 1.0)])
    }
    return {k: v.shape for k, v in fetch(start(fluid), {"x": FEED["b"]}, wanted).items()}
