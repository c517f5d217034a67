"""A table of a model's parameters."""

import math
from typing import Any

from fluidc.graph.dtypes import NUMPY_DTYPES
from fluidc.runtime.executor import plain_program


def summary(program: Any = None) -> str:
    """A table of the parameters of `program`, or of the default one, with their counts."""
    rows = [("Parameter", "Shape", "Count", "")]
    total = trainable = size = 0
    for parameter in plain_program(program).all_parameters():
        count = math.prod(parameter.shape)
        is_frozen = not parameter.trainable or parameter.stop_gradient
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
