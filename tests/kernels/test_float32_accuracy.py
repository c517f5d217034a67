"""The worst errors of the vectorised float32 functions, against float64."""

import numpy as np
import pytest
from scipy.special import erf, expit

from fluidc.runtime import arrays

MAGNITUDES = np.concatenate([np.linspace(0, 87, 300_001), np.geomspace(1e-30, 87, 200_000)])
SWEEP = np.concatenate([MAGNITUDES, -MAGNITUDES])
POSITIVE = np.concatenate([np.linspace(0.25, 4, 300_000), np.geomspace(2e-38, 3e38, 200_000)])
ANGLES = np.concatenate([SWEEP, np.linspace(-9000, 9000, 200_000), [1e9, -3e38]])
# The exact function, where it is tried, and the worst error in units of float32's spacing there.
EXACT = {
    "exp": (np.exp, SWEEP, 1.5),
    "sigmoid": (expit, SWEEP, 3.0),
    "tanh": (np.tanh, SWEEP, 3.0),
    "expm1": (np.expm1, SWEEP, 3.0),
    "erf": (erf, SWEEP, 4.0),
    "log": (np.log, POSITIVE, 1.5),
    "log1p": (np.log1p, np.concatenate([POSITIVE, -MAGNITUDES / 87.01]), 2.0),
    "softplus": (lambda x: np.logaddexp(x, 0), SWEEP, 3.0),
    "sin": (np.sin, ANGLES, 3.0),
    "cos": (np.cos, ANGLES, 3.0),
}


@pytest.mark.parametrize("name", EXACT)
def test_worst_error(kernel_variant, name):
    function, points, worst = EXACT[name]
    x = points.astype(np.float32)
    exact = function(x.astype(np.float64))
    error = np.abs(arrays.elementwise(name, (x,)) - exact)
    assert (error / np.spacing(np.abs(exact).astype(np.float32))).max() <= worst


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("exp", [np.nan, 0, 0, 0, 1, np.inf, np.inf, np.inf]),
        ("sigmoid", [np.nan, 0, 0, 0, 0.5, 1, 1, 1]),
        ("tanh", [np.nan, -1, -1, -1, 0, 1, 1, 1]),
        ("erf", [np.nan, -1, -1, -1, 0, 1, 1, 1]),
        ("expm1", [np.nan, -1, -1, -1, 0, np.inf, np.inf, np.inf]),
    ],
)
def test_extremes(kernel_variant, name, expected):
    x = np.array([np.nan, -np.inf, -3e38, -110, 0, 89, 3e38, np.inf], np.float32)
    smallest_normal = np.finfo(np.float32).tiny
    np.testing.assert_allclose(arrays.elementwise(name, (x,)), expected, 0, smallest_normal)
