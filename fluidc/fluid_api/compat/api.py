"""The names that this package adds to the top level of fluidc."""

from fluidc.fluid_api.compat import core, framework, graph_members, helpers, tensor_members
from fluidc.fluid_api.compat.compiler import (
    BuildStrategy,
    CompiledProgram,
    ExecutionStrategy,
    ParallelExecutor,
)
from fluidc.fluid_api.compat.core import CUDAPinnedPlace, CUDAPlace
from fluidc.fluid_api.compat.framework import (
    cuda_pinned_places,
    cuda_places,
    device_guard,
    in_dygraph_mode,
    is_compiled_with_cuda,
    memory_optimize,
    release_memory,
    require_version,
)
from fluidc.fluid_api.compat.import_paths import install_as_paddle, register_legacy_paths
from fluidc.fluid_api.data.datasets import DatasetFactory
from fluidc.fluid_api.io.checkpoints import load, load_program_state, save, set_program_state

__all__ = [
    "BuildStrategy",
    "CUDAPinnedPlace",
    "CUDAPlace",
    "CompiledProgram",
    "DatasetFactory",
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

# Importing these has given the core's classes and modules Fluid's further names.
del graph_members, helpers, tensor_members
register_legacy_paths()
