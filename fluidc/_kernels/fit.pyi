from collections.abc import Sequence
from typing import Any

import numpy as np

NEGATIVE: int
ZERO: int
POSITIVE: int

_Polynomial = Sequence[tuple[tuple[int, ...], float]]

class Fit:
    def __init__(
        self,
        dimension_count: int,
        arrays: list[tuple[np.dtype[Any], list[int]]],
        conditions: list[tuple[_Polynomial, int]],
        sizes: list[_Polynomial],
    ) -> None: ...
    def measure(self, arrays: list[Any], first_dimension: int) -> list[int] | None: ...
