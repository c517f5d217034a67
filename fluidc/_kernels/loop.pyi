from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc._kernels.gemm import Prepared

_Array = np.ndarray[Any, Any]

STRIP: int
STEP: int
CHUNK: int
TOKEN: int
SEQUENCE: int
SHARED: int
PARTIAL_SUM: int
OUTER: int
SCRATCH_KINDS: tuple[int, ...]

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

class Program:
    def __init__(
        self,
        buffers: list[tuple[int, int, int, int]],
        chains: Sequence[tuple[int, int, list[Any]]],
        chunk_rows: int,
    ) -> None: ...
    def run(
        self,
        schedule: Schedule,
        arrays: list[Any],
        weights: list[Prepared],
        dtype: Any,
        backward: bool,
    ) -> None: ...

def fingerprint(arrays: list[Any], ragged: int) -> bytes | None: ...
