"""The names that this package adds to the top level of fluidc."""

from fluidc.compat import core, framework
from fluidc.compat.compiler import (
    BuildStrategy,
    CompiledProgram,
    ExecutionStrategy,
    ParallelExecutor,
)
from fluidc.compat.core import CUDAPinnedPlace, CUDAPlace
from fluidc.compat.framework import (
    cuda_pinned_places,
    cuda_places,
    device_guard,
    in_dygraph_mode,
    is_compiled_with_cuda,
    memory_optimize,
    release_memory,
    require_version,
)
from fluidc.compat.import_paths import install_as_paddle, register_legacy_paths
from fluidc.io.checkpoints import load, load_program_state, save, set_program_state

__all__ = [
    "BuildStrategy",
    "CUDAPinnedPlace",
    "CUDAPlace",
    "CompiledProgram",
    "ExecutionStrategy",
    "ParallelExecutor",
    "core",
    "cuda_pinned_places",
    "cuda_places",
    "device_guard",
    "framework",
    "in_dygraph_mode",
    "install_as_paddle",
    "is_compiled_with_cuda",
    "load",
    "load_program_state",
    "memory_optimize",
    "release_memory",
    "require_version",
    "save",
    "set_program_state",
]

register_legacy_paths()
