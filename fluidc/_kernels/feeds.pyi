from collections.abc import Mapping, Sequence
from typing import Any

class Pattern:
    def __init__(self, dtype: Any, shape: Sequence[int]) -> None: ...

def collect(
    entries: list[Any], feed: Mapping[str, Any], names: list[str], tensors: dict[str, Any]
) -> tuple[list[Any], list[Any]] | None: ...
