"""The parts that operators play in a program."""

import enum

# After a variable's name, it names its gradient.
GRAD_SUFFIX = "@GRAD"


class Role(enum.Enum):
    """Why an operator is in its program."""

    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    OPTIMIZE = enum.auto()
    SCHEDULE = enum.auto()
