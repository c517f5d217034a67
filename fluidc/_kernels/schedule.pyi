from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]

class Schedule:
    batch: int
    steps: int
    tokens: int
    parts: int
    workers: int
    order: _Array | None
    def __init__(
        self,
        batch: int,
        steps: int,
        lengths: _Array | None,
        starts: _Array | None,
        batch_axis: int,
        reverse: bool,
        parts: int,
        workers: int,
    ) -> None: ...
    def work_per_part(self) -> list[tuple[int, int]]: ...
