"""`fluid.executor`: the executor, and Fluid's helpers around it."""

from typing import Any

import numpy as np

from fluidc.fluid_api.execution import executor
from fluidc.fluid_api.execution.conversions import converted
from fluidc.fluid_api.execution.dataset_runs import FetchHandler
from fluidc.fluid_api.execution.executor import Executor
from fluidc.fluid_api.execution.places import CPUPlace
from fluidc.fluid_api.execution.scope import Scope, global_scope, scope_guard
from fluidc.fluid_api.execution.tensor import LoDTensor
from fluidc.fluid_api.programs.program import name_of
from fluidc.graph_compiler.dtypes import as_numpy_dtype

__all__ = ["Executor", "FetchHandler", "as_numpy", "global_scope", "scope_guard"]

_to_name_str = name_of


def as_numpy(tensor: Any) -> Any:
    """A copy of a tensor without LoD as an array; for a list of tensors, a list of arrays."""
    if isinstance(tensor, list):
        return list(map(as_numpy, tensor))
    if not isinstance(tensor, LoDTensor):
        raise TypeError(f"expected a LoDTensor, but got a {type(tensor).__name__}")
    if tensor.array is None:
        return None
    return executor.as_numpy(np.array(tensor), tensor.offsets, "tensor")


def _fetch_var(name: str, scope: Scope | None = None, return_numpy: bool = True) -> Any:
    """The value of a persistable variable."""
    tensor = (scope or global_scope()).find_tensor(name)
    if tensor is None:
        raise ValueError(f"the scope has no '{name}'; only persistable variables outlast a run")
    return as_numpy(tensor) if return_numpy else tensor


def _as_lodtensor(data: Any, place: CPUPlace, dtype: Any = None) -> LoDTensor:
    """A tensor of an array, or of a number in `dtype`."""
    if not isinstance(data, np.ndarray):
        if dtype is None or not np.isscalar(data):
            raise TypeError(f"data must be an array, or a number with a dtype, but is {data!r:.60}")
        data = converted([data], as_numpy_dtype(dtype))
    tensor = LoDTensor()
    tensor.set(data, place)
    return tensor
