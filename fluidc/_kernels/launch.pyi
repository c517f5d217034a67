from collections.abc import Sequence
from typing import Any

from fluidc._kernels.schedule import Schedule

class Program:
    def __init__(
        self,
        buffers: list[tuple[int, int, int, int]],
        chains: Sequence[tuple[int, int, list[Any]]],
        chunk_rows: int,
    ) -> None: ...

class Binding:
    def __init__(
        self,
        program: Program,
        picks: list[int],
        updated: set[int],
        blocks: list[Any],
        dtype: Any,
        backward: bool,
    ) -> None: ...
    def run(self, schedule: Schedule, given: list[Any]) -> list[Any]: ...

def fingerprint(arrays: list[Any], ragged: int) -> bytes | None: ...
