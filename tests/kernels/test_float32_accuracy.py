"""The worst errors of the vectorised float32 functions, against float64."""

import numpy as np
import pytest
from scipy.special import expit

from fluidc._kernels import rowwise

EXACT = {"exp": np.exp, "sigmoid": expit, "tanh": np.tanh}
# In units of the spacing of float32 numbers at the exact result.
WORST_ERROR = {"exp": 1.5, "sigmoid": 3.0, "tanh": 3.0}
MAGNITUDES = np.concatenate([np.linspace(0, 87, 300_001), np.geomspace(1e-30, 87, 200_000)])
SWEEP = np.concatenate([MAGNITUDES, -MAGNITUDES]).astype(np.float32)


def worst_error(name):
    exact = EXACT[name](SWEEP.astype(np.float64))
    error = np.abs(rowwise.elementwise(name, (SWEEP,)) - exact)
    return (error / np.spacing(np.abs(exact).astype(np.float32))).max()


@pytest.mark.parametrize("name", EXACT)
def test_worst_error(kernel_variant, name):
    assert worst_error(name) <= WORST_ERROR[name]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("exp", [np.nan, 0, 0, 0, 1, np.inf, np.inf, np.inf]),
        ("sigmoid", [np.nan, 0, 0, 0, 0.5, 1, 1, 1]),
        ("tanh", [np.nan, -1, -1, -1, 0, 1, 1, 1]),
    ],
)
def test_extremes(kernel_variant, name, expected):
    x = np.array([np.nan, -np.inf, -3e38, -110, 0, 89, 3e38, np.inf], np.float32)
    smallest_normal = np.finfo(np.float32).tiny
    np.testing.assert_allclose(rowwise.elementwise(name, (x,)), expected, 0, smallest_normal)
