from collections.abc import Sequence
from typing import Any

NEGATIVE: int
ZERO: int
POSITIVE: int

class SizeProgram:
    def __init__(self, steps: Sequence[Any], sizes: Sequence[Any]) -> None: ...

def call_size_function(name: str, *arguments: int) -> int: ...
def read_summary(name: str, arrays: list[Any], places: Sequence[Sequence[int]]) -> int: ...
