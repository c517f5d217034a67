"""The made-up table that `fluidc train forecaster` takes when it is given none."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

FILE_NAME = "sales.csv"
COLUMNS = {"series": ["shop"], "time": "day", "target": "sold"}

_SHOPS = {"airport": 900, "harbour": 60, "market": 250, "old town": 35, "station": 480, "zoo": 110}


def sales() -> "pd.DataFrame":
    """Three years of daily sales, with weekly and yearly seasons and a drifting level."""
    import pandas as pd

    # Unlike a Generator's, these draws are the same in every version of NumPy.
    random = np.random.RandomState(0)
    days = np.arange("2022-01-01", "2025-01-01", dtype="datetime64[D]")
    time, shops = np.arange(len(days)), []
    for shop, usual in _SHOPS.items():
        week = random.normal(0, 0.2, 7)[time % 7]
        year = 0.25 * np.sin(2 * np.pi * (time / 365.25 + random.uniform()))
        drift = random.normal(0, 0.005, len(days)).cumsum()
        sold = random.poisson(usual * np.exp(week + year + drift))
        shops.append(pd.DataFrame({"shop": shop, "day": days.astype(str), "sold": sold}))
    return pd.concat(shops)
