"""Places. There is only the CPU, and one place already uses every core."""

import os


class CPUPlace:
    """The host's memory and cores."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CPUPlace)

    def __hash__(self) -> int:
        return hash(CPUPlace)

    def __repr__(self) -> str:
        return "CPUPlace"


def check_place(place: object) -> None:
    if place is not None and not isinstance(place, CPUPlace):
        raise TypeError(f"place must be a CPUPlace, but is {place!r}")


def cpu_places(device_count: int | None = None) -> list[CPUPlace]:
    """`device_count` places; by default as many as the variable `CPU_NUM` says, or one."""
    count = int(os.environ.get("CPU_NUM") or 1) if device_count is None else device_count
    if count < 1:
        raise ValueError(f"the number of places (CPU_NUM) must be at least 1, but is {count}")
    return [CPUPlace() for _ in range(count)]
