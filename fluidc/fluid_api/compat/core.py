"""`fluid.core`: the names that Paddle's C++ library gave to Python."""

from typing import Any

from fluidc._kernels.cores import set_num_threads as set_num_threads
from fluidc.errors import EnforceNotMet, EOFException
from fluidc.fluid_api.compat.engine_settings import PaddlePassBuilder
from fluidc.fluid_api.compat.engine_settings import PaddlePlace as PaddlePlace
from fluidc.fluid_api.compat.framework import is_compiled_with_cuda
from fluidc.fluid_api.compat.predictor import AnalysisPredictor, create_paddle_predictor
from fluidc.fluid_api.compat.predictor_config import AnalysisConfig, NativeConfig
from fluidc.fluid_api.compat.predictor_tensors import PaddleBuf, PaddleDType, PaddleTensor
from fluidc.fluid_api.compat.predictor_tensors import paddle_dtype_size as paddle_dtype_size
from fluidc.fluid_api.compat.tensor_members import from_dlpack as from_dlpack
from fluidc.fluid_api.compat.unsupported import GPU, stand_in
from fluidc.fluid_api.compat.zero_copy import ZeroCopyTensor
from fluidc.fluid_api.execution.places import CPUPlace
from fluidc.fluid_api.execution.scope import Scope
from fluidc.fluid_api.execution.tensor import LoDTensor, LoDTensorArray
from fluidc.fluid_api.programs.variable import GRAD_SUFFIX
from fluidc.graph_compiler import dtypes

__all__ = [
    "AnalysisConfig",
    "AnalysisPredictor",
    "CPUPlace",
    "CUDAPinnedPlace",
    "CUDAPlace",
    "EOFException",
    "EnforceNotMet",
    "LoDTensor",
    "LoDTensorArray",
    "NativeConfig",
    "PaddleBuf",
    "PaddleDType",
    "PaddleTensor",
    "Scope",
    "Tensor",
    "VarDesc",
    "ZeroCopyTensor",
    "create_paddle_predictor",
    "get_cuda_device_count",
    "is_compiled_with_cuda",
]

Tensor, _Scope = LoDTensor, Scope
PaddlePredictor = NativePaddlePredictor = AnalysisPredictor
PassStrategy = CpuPassStrategy = PaddlePassBuilder
is_compiled_with_brpc = is_compiled_with_dist = is_compiled_with_mkldnn = is_compiled_with_cuda
CUDAPlace = stand_in("CUDAPlace", GPU)
CUDAPinnedPlace = stand_in("CUDAPinnedPlace", GPU)
get_cuda_device_count = stand_in("get_cuda_device_count", GPU)


class VarDesc:
    """Holds `VarType`, the element types and kinds of variable."""

    VarType = dtypes.VarType


def grad_var_suffix() -> str:
    return GRAD_SUFFIX


def size_of_dtype(dtype: Any) -> int:
    """The bytes in one element."""
    return dtypes.as_numpy_dtype(dtype).itemsize
