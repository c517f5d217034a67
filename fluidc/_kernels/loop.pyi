from collections.abc import Sequence
from typing import Any

from fluidc._kernels.gemm import Prepared
from fluidc._kernels.schedule import Schedule

STRIP: int
STEP: int
CHUNK: int
TOKEN: int
SEQUENCE: int
SHARED: int
PARTIAL_SUM: int
OUTER: int
SCRATCH_KINDS: tuple[int, ...]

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
