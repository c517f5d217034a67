"""Single kernels, under the conditions of a run."""

import numpy as np
import pytest

from fluidc._kernels import backend, dispatch
from fluidc._kernels.runtime import run_isolated
from fluidc._kernels.weights import hold
from fluidc.graph_compiler.ops.algebra.axes import softmax
from fluidc.runtime import arrays, products

# m, k, n, and whether it is a weight gradient: a transposed, and b not packed beforehand.
PRODUCTS = {
    "one row": (1, 128, 384, False),
    "step": (32, 128, 384, False),
    "wide step": (32, 512, 1536, False),
    "projection": (2048, 256, 1024, False),
    "weight gradient": (256, 2048, 1024, True),
}


@pytest.fixture(params=[*dispatch.USABLE_ISAS, "blas"])
def variant(request):
    previous = backend.selected()
    backend.select(*((None, "blas") if request.param == "blas" else (request.param, "packed")))
    yield
    backend.select(*previous)


def random(*shape):
    return run_isolated(np.random.default_rng(0).random, shape, "float32")


@pytest.mark.benchmark(group="products")
@pytest.mark.parametrize("name", PRODUCTS)
def test_product(measure, variant, name):
    m, k, n, is_gradient = PRODUCTS[name]
    a, b = (random(k, m).T if is_gradient else random(m, k)), random(k, n)
    right = b if is_gradient else hold(b)
    out = measure(lambda: run_isolated(products.product, a, right), 2 * m * k * n)
    np.testing.assert_allclose(out[0, 0], np.sum(a[0] * b[:, 0]), rtol=1e-4)


@pytest.mark.benchmark(group="row kernels")
@pytest.mark.parametrize("name", ["sigmoid", "tanh", "exp"])
def test_activation(measure, name):
    x = random(256, 1024)
    assert measure(lambda: run_isolated(arrays.elementwise, name, (x,))).min() >= 0


@pytest.mark.benchmark(group="row kernels")
def test_softmax(measure):
    x = random(256, 1024)
    out = measure(lambda: run_isolated(softmax, x))
    np.testing.assert_allclose(out.sum(1), 1, rtol=1e-5)
