from typing import Any

USABLE: tuple[str, ...]
DEEPEST: int

def multiply_by(name: str, a: Any, b: Any, addend: Any = None) -> Any: ...
def install() -> bool: ...
