from typing import Any

import numpy as np

class Later:
    def __init__(self, position: int) -> None: ...

class CallList:
    def __init__(
        self,
        buffers: list[tuple[int, float | Later, bool]],
        chains: list[tuple[int, float | Later, list[Any]]],
        constants: list[float | Later],
        dtype: np.dtype[Any],
    ) -> None: ...
