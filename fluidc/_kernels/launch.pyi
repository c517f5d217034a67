from collections.abc import Sequence
from typing import Any

def kernel_names() -> list[str]: ...
def launch_now(
    name: str, arrays: Sequence[Any], integers: Sequence[int], numbers: Sequence[float]
) -> bool: ...
