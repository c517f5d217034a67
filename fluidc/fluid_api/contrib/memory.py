"""Estimating a program's memory from its declared shapes."""

import math

from fluidc.fluid_api.programs.program import Program
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES, VarType


def memory_usage(program: Program, batch_size: int) -> tuple[float, float, str]:
    """Estimate a program's memory from the declared sizes of all results in block 0.

    A run needs less, since it frees values early.

    Args:
        program: A `Program`.
        batch_size: The positive number that stands for each unknown size.

    Returns:
        `(lower, upper, unit)`, which are the total plus 5% and plus 10%, in `"B"`, `"KB"` or
        `"MB"`.
    """
    if not isinstance(program, Program):
        raise TypeError(f"program must be a Program, but is a {type(program).__name__}")
    if batch_size <= 0:
        raise ValueError(f"batch_size must be positive, but is {batch_size}")
    block, total = program.global_block(), 0.0
    for variable in map(block.var, {name for op in block.ops for name in op.output_arg_names}):
        if variable.type == VarType.LOD_TENSOR:
            count = math.prod(batch_size if size < 0 else size for size in variable.shape)
            total += count * NUMPY_DTYPES[variable.dtype].itemsize
    power = sum(total > 1024**exponent for exponent in (1, 2))
    total /= 1024**power
    return 1.05 * total, 1.1 * total, ("B", "KB", "MB")[power]
