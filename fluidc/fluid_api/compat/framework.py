"""`fluid.framework`: the graph's classes, and questions about the installation."""

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import Any

from fluidc.errors import UnsupportedError
from fluidc.fluid_api.compat.unsupported import GPU, stand_in
from fluidc.fluid_api.execution.flags import get_flags, set_flags
from fluidc.fluid_api.execution.places import CPUPlace, cpu_places
from fluidc.fluid_api.programs import unique_name as unique_name
from fluidc.fluid_api.programs.defaults import (
    default_main_program,
    default_startup_program,
    name_scope,
    program_guard,
    switch_main_program,
    switch_startup_program,
)
from fluidc.fluid_api.programs.program import Block, Operator, Program
from fluidc.fluid_api.programs.variable import GRAD_SUFFIX, Parameter, Variable
from fluidc.graph_compiler.dtypes import FLOATS, VarType
from fluidc.graph_compiler.dtypes import as_var_type as convert_np_dtype_to_dtype_

__all__ = [
    "Block",
    "Operator",
    "Parameter",
    "Program",
    "Variable",
    "convert_np_dtype_to_dtype_",
    "cpu_places",
    "cuda_pinned_places",
    "cuda_places",
    "default_main_program",
    "default_startup_program",
    "device_guard",
    "dtype_is_floating",
    "get_flags",
    "grad_var_name",
    "in_dygraph_mode",
    "is_compiled_with_cuda",
    "name_scope",
    "program_guard",
    "require_version",
    "set_flags",
    "switch_main_program",
    "switch_startup_program",
]

PADDLE_VERSION = "1.8.5"

cuda_places = stand_in("cuda_places", GPU)
cuda_pinned_places = stand_in("cuda_pinned_places", GPU)


def is_compiled_with_cuda() -> bool:
    """Always False."""
    return False


def in_dygraph_mode() -> bool:
    """Always False."""
    return False


def grad_var_name(var_name: str) -> str:
    """The name of a variable's gradient."""
    return var_name + GRAD_SUFFIX


def dtype_is_floating(dtype: Any) -> bool:
    """Whether `dtype` is one of the floating-point types."""
    return convert_np_dtype_to_dtype_(dtype) in (*FLOATS, VarType.FP16)


def _get_var(name: str, program: Program | None = None) -> Variable:
    return (program or default_main_program()).global_block().var(name)


def _current_expected_place() -> CPUPlace:
    return CPUPlace()


def _cpu_num() -> int:
    return len(cpu_places())


def require_version(min_version: str, max_version: str | None = None) -> None:
    """Raise unless 1.8.5, the version of Fluid that fluidc follows, is in this range."""
    highest = PADDLE_VERSION if max_version is None else max_version
    low, ours, high = map(_version_numbers, (min_version, PADDLE_VERSION, highest))
    if not low <= ours <= high:
        wanted = f"{min_version} to {max_version}" if max_version else f"{min_version} or later"
        raise UnsupportedError(
            f"the program needs PaddlePaddle {wanted}, but fluidc follows {PADDLE_VERSION}"
        )


def _version_numbers(version: str) -> list[int]:
    if not isinstance(version, str):
        raise TypeError(f"a version must be a string, but is a {type(version).__name__}")
    if not re.fullmatch(r"\d+(\.\d+){0,3}", version):
        raise ValueError(f"a version must look like '1.6.0', but is {version!r}")
    return [*map(int, version.split(".")), 0, 0, 0][:4]


@contextlib.contextmanager
def device_guard(device: str | None = None) -> Iterator[None]:
    """Place operators on "cpu", where they all are."""
    if device not in ("cpu", "", None):
        raise UnsupportedError(f"device_guard({device!r}) is unsupported: {GPU}")
    yield


def memory_optimize(
    input_program: Program,
    skip_opt_set: Collection[str] | None = None,
    print_log: bool = False,
    level: int = 0,
    skip_grads: bool = True,
) -> None:
    """Does nothing, as in Fluid 1.8: every value is freed after its last use anyway."""


def release_memory(input_program: Program, skip_opt_set: Collection[str] | None = None) -> None:
    """Does nothing, like `memory_optimize`."""
