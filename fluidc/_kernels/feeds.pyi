from collections.abc import Mapping, Sequence
from typing import Any

class Pattern:
    def __init__(self, dtype: Any, shape: Sequence[int]) -> None: ...

class Inputs:
    def __init__(self, feeds: list[Any], names: list[str]) -> None: ...
    def collect(
        self, feed: Mapping[str, Any], tensors: dict[str, Any]
    ) -> tuple[list[Any], list[Any]] | None: ...

class Request:
    plan: Any
    def __init__(
        self, feeds: Any, fetches: Any, options: Any, variable_type: type, plan: Any
    ) -> None: ...
    def is_repeated_by(self, feed: Any, fetch_list: Any, options: Any) -> bool: ...

def are_plain_arrays(values: list[Any], lods: list[Any]) -> bool: ...
