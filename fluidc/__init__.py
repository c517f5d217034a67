"""Recurrent sequence models on CPUs, behind the API of PaddlePaddle Fluid 1.8.

The public API is what docs/api.md lists. Every other name is private, and may change.
"""

from fluidc._kernels.cores import get_num_threads, set_num_threads
from fluidc._version import __version__
from fluidc.errors import ExpiredStreamError
from fluidc.fluid_api import contrib, distributed, io, layers, nets
from fluidc.fluid_api.compat.api import *
from fluidc.fluid_api.compat.import_paths import register_package_names as _register_package_names
from fluidc.fluid_api.data.feeder import *
from fluidc.fluid_api.execution import profiler
from fluidc.fluid_api.execution.executor import Executor
from fluidc.fluid_api.execution.flags import get_flags, set_flags
from fluidc.fluid_api.execution.places import CPUPlace, cpu_places
from fluidc.fluid_api.execution.scope import Scope, global_scope, scope_guard
from fluidc.fluid_api.execution.tensor import (
    LoDTensor,
    LoDTensorArray,
    create_lod_tensor,
    create_random_int_lodtensor,
)
from fluidc.fluid_api.layers.inputs import checked_data as data
from fluidc.fluid_api.layers.lookups import embedding_v2 as embedding
from fluidc.fluid_api.layers.lookups import one_hot_v2 as one_hot
from fluidc.fluid_api.optimizers import backward, clip, optimizer, regularizer
from fluidc.fluid_api.optimizers.backward import append_backward, gradients
from fluidc.fluid_api.params import initializer
from fluidc.fluid_api.params.param_attr import ParamAttr, WeightNormParamAttr
from fluidc.fluid_api.programs import unique_name
from fluidc.fluid_api.programs.defaults import (
    default_main_program,
    default_startup_program,
    name_scope,
    program_guard,
)
from fluidc.fluid_api.programs.program import Program
from fluidc.fluid_api.programs.variable import Variable
from fluidc.fluid_api.scores import average, evaluator, metrics
from fluidc.streaming import Stream
from fluidc.trainer.buckets import batch_by_length
from fluidc.trainer.seeding import seed_everything
from fluidc.trainer.summary import summary
from fluidc.trainer.trainer import Trainer
from fluidc.trainer.vocabulary import Vocabulary

Tensor = LoDTensor
_register_package_names()
