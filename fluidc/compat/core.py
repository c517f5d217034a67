"""`fluid.core`: the names that Paddle's C++ library gave to Python."""

from fluidc.compat.framework import is_compiled_with_cuda
from fluidc.compat.predictor import AnalysisPredictor, ZeroCopyTensor, create_paddle_predictor
from fluidc.compat.predictor_config import AnalysisConfig
from fluidc.compat.predictor_tensors import PaddleBuf, PaddleDType, PaddleTensor
from fluidc.compat.unsupported import GPU, stand_in
from fluidc.errors import EnforceNotMet, EOFException
from fluidc.graph import dtypes
from fluidc.runtime.places import CPUPlace
from fluidc.runtime.scope import Scope
from fluidc.runtime.tensor import LoDTensor, LoDTensorArray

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

Tensor = LoDTensor
CUDAPlace = stand_in("CUDAPlace", GPU)
CUDAPinnedPlace = stand_in("CUDAPinnedPlace", GPU)
get_cuda_device_count = stand_in("get_cuda_device_count", GPU)


class VarDesc:
    """Holds `VarType`, the element types and kinds of variable."""

    VarType = dtypes.VarType
