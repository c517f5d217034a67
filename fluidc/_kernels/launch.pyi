from typing import Any

from fluidc._kernels.calls import CallList
from fluidc._kernels.schedule import Schedule

class Launch:
    @property
    def arrays(self) -> list[Any]: ...

def run_loops(first: Launch, second: Launch | None = None) -> None: ...

class Binding:
    def __init__(
        self,
        calls: CallList,
        picks: list[int],
        updated: set[int],
        blocks: list[Any],
        backward: bool,
    ) -> None: ...
    def prepare_loop(self, schedule: Schedule, sizes: list[int], given: list[Any]) -> Launch: ...
    def run_map(self, count: int, sizes: list[int], given: list[Any]) -> list[Any]: ...
    def repeat(
        self,
        count: int,
        division: tuple[int, int],
        sizes: list[int],
        given: list[Any],
        most: int = 1,
        flags: tuple[int, ...] = (-1, -1, -1),
    ) -> int: ...
