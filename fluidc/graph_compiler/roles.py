"""The parts that operators play in a program."""

import enum


class Role(enum.Enum):
    """Why an operator is in its program."""

    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    OPTIMIZE = enum.auto()
    SCHEDULE = enum.auto()
