from collections.abc import Sequence
from typing import Any

CONSTANT: int
ARRAY: int
VIEW: int
SIZE: int
STATE: int
LIST: int
CALL: int

class Shape:
    def __init__(
        self,
        dtype: Any,
        sizes: Sequence[int],
        strides: Sequence[int] = ...,
        source: int = ...,
        offset: int = ...,
    ) -> None: ...

class Template:
    def __init__(
        self, kind: int, value: Any = ..., children: list[Template] | None = ...
    ) -> None: ...

class Variant:
    tasks: list[Any]
    def __init__(self, *parts: Any) -> None: ...

class Dispatcher:
    variants: list[Variant]
    def call_as_before(self, values: list[Any]) -> list[Any] | None: ...
    def call(self, values: list[Any], lods: list[Any] | None = ..., state: Any = ...) -> Any: ...

def observe(new_observer: Any) -> None: ...
