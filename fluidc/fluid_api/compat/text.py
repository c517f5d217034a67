"""`paddle.compat`: what let Fluid's programs run on both Python 2 and Python 3."""

import math
from collections.abc import Callable
from typing import Any

__all__ = ["floor_division", "get_exception_message", "long_type", "round", "to_bytes", "to_text"]

int_type = long_type = int


def to_text(obj: Any, encoding: str = "utf-8", inplace: bool = False) -> Any:
    """`obj`, or each member of a list, set or dict, with bytes decoded."""
    return _converted(obj, lambda x: x.decode(encoding) if isinstance(x, bytes) else x, inplace)


def to_bytes(obj: Any, encoding: str = "utf-8", inplace: bool = False) -> Any:
    """`obj`, or each member of a list, set or dict, with text encoded."""
    return _converted(obj, lambda x: x.encode(encoding) if isinstance(x, str) else x, inplace)


def _converted(obj: Any, convert: Callable[[Any], Any], inplace: bool) -> Any:
    result: Any
    if isinstance(obj, dict):
        result = {convert(key): convert(value) for key, value in obj.items()}
    elif isinstance(obj, set):
        result = set(map(convert, obj))
    elif isinstance(obj, list):
        result = list(map(convert, obj))
    else:
        return convert(obj)
    if not inplace:
        return result
    obj.clear()
    (obj.extend if isinstance(obj, list) else obj.update)(result)
    return obj


def round(x: float, d: int = 0) -> float:
    """`x` to `d` decimals, with halves away from zero as in Python 2."""
    return math.copysign(math.floor(abs(x) * 10**d + 0.5) / 10**d, x)


def floor_division(x: Any, y: Any) -> Any:
    return x // y


def get_exception_message(exc: BaseException) -> str:
    return str(exc)
