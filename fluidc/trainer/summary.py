"""A table of a model's parameters."""

import math
from typing import Any

from fluidc.fluid_api.execution.executor import plain_program
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES


def summary(program: Any = None) -> str:
    """Describe a model's parameters, for printing.

    Args:
        program: The model; by default the default program.

    Returns:
        A table of names, shapes and counts, and a line of totals. Once the program has an
        optimizer, every parameter that it does not update is marked as frozen.
    """
    program = plain_program(program)
    updates = (op for block in program.blocks for op in block.ops if op.is_update)
    updated = {name for op in updates for name in op.input("Param")}
    rows = [("Parameter", "Shape", "Count", "")]
    total = trainable = size = 0
    for parameter in program.all_parameters():
        count = math.prod(parameter.shape)
        is_frozen = not parameter.trainable or parameter.stop_gradient
        if updated:
            is_frozen = parameter.name not in updated
        total += count
        trainable += 0 if is_frozen else count
        size += count * NUMPY_DTYPES[parameter.dtype].itemsize
        note = "frozen" if is_frozen else ""
        rows.append((parameter.name, str(list(parameter.shape)), f"{count:,}", note))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        f"{name:<{widths[0]}}  {shape:<{widths[1]}}  {count:>{widths[2]}}  {note}".rstrip()
        for name, shape, count, note in rows
    ]
    return "\n".join([*lines, f"{total:,} parameters, {trainable:,} trainable, {size:,} bytes"])
