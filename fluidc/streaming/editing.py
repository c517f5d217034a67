"""Small changes to a private copy of a program."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from fluidc.fluid_api.programs.program import Arguments, Block, Operator
from fluidc.fluid_api.programs.variable import Variable

# A type, inputs, outputs and attributes.
Call = tuple[str, Arguments, Arguments, Mapping[str, Any]]


def new_variable(
    block: Block, stem: str, shape: Sequence[int], dtype: Any, lod_level: int = 0
) -> Variable:
    """It takes no number from `unique_name`, which would rename the user's later layers."""
    names = (f"{stem}@stream_{number}" for number in itertools.count())
    name = next(name for name in names if not block.has_var(name))
    return block.create_var(name, shape=shape, dtype=dtype, lod_level=lod_level)


def insert_before(op: Operator, *calls: Call) -> None:
    """The new operators answer for the same line of the user's as `op`."""
    for call in calls:
        op.block.insert_op(op.block.ops.index(op), *call).origin = op.origin


def replace(op: Operator, *calls: Call) -> None:
    insert_before(op, *calls)
    op.block.ops.remove(op)
