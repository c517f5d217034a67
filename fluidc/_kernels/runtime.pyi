from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")

def run_isolated(function: Callable[..., _T], *arguments: Any) -> _T: ...
def call_user_code(function: Callable[..., _T], *arguments: Any) -> _T: ...
