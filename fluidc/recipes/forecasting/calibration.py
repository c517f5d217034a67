"""What the held-out readings say: how far to trust the network, and how wide its band must be."""

from typing import NamedTuple

import numpy as np

from fluidc.recipes.forecasting.baseline import LEVELS
from fluidc.recipes.recipe import Array

_PARTS = 16
# In units of a usual change. A bound that is nearer than this to another is the same.
_NEAR = 0.01
# Bands that are fitted to the past are about this much too narrow for the future.
_USUAL_WIDENING = 1.15


class HeldOut(NamedTuple):
    """One row for each forecast of a held-out reading, in the network's units."""

    # [rows]: the reading, and its position, in rising order.
    truth: Array
    positions: Array
    # [rows]: the least that a forecast can be.
    floor: Array
    # [rows, levels]
    baseline: Array

    def pinball(self, quantiles: Array) -> Array:
        errors = self.truth[:, None] - np.maximum(quantiles, self.floor[:, None])
        return (errors * LEVELS + np.maximum(-errors, 0)).mean(1)

    def blend(self, network: Array, trust: Array | float) -> Array:
        return self.baseline + trust * (network - self.baseline)


def trust_in(network: Array, held_out: HeldOut, horizons_trained: float) -> float:
    """The network's share in the forecast, from 0 to 1.

    One held-out period can be unusual for all series at once. So a network that had much to learn
    from gets a large share in any case, and another must earn it by a gain that is not chance.
    """
    least = 0.8 * horizons_trained / (horizons_trained + 400)
    if len(held_out.truth) < _PARTS:
        return least
    shares = np.linspace(0, 1, 11)
    losses = [held_out.pinball(held_out.blend(network, share)) for share in shares]
    best = np.argmin(np.mean(losses, axis=1))
    gains = [part.mean() for part in np.array_split(losses[0] - losses[best], _PARTS)]
    if (gain := np.mean(gains)) <= 0:
        return least
    chance = np.var(gains, ddof=1) / _PARTS / gain**2
    return float(max(least, shares[best] * (1 - chance)))


def widening_of(quantiles: Array, held_out: HeldOut, horizon: int) -> float:
    """The factor for the band that leaves a tenth of the readings beyond each bound."""
    low, median, high = quantiles.T
    # A bound at the floor is missed by no reading, however wide the band is.
    has_low = (median - low > _NEAR) & (low - held_out.floor > _NEAR)
    has_high = high - median > _NEAR
    errors = held_out.truth - median
    needed = np.concatenate(
        [errors[has_low] / (low - median)[has_low], errors[has_high] / (high - median)[has_high]]
    )
    if not len(needed):
        return _USUAL_WIDENING
    measured = np.clip(np.quantile(needed, LEVELS[-1]), 0.25, 4)
    # The errors of neighbouring steps go together, so they count for less.
    evidence = len(np.unique(held_out.positions)) / np.sqrt(horizon)
    share = evidence / (evidence + 10)
    return float(measured**share * _USUAL_WIDENING ** (1 - share))
