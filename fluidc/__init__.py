"""Recurrent sequence models on CPUs, behind the API of PaddlePaddle Fluid 1.8.

The public API is what docs/api.md lists. Every other name is private, and may change.
"""

from fluidc import contrib, distributed, io, layers, nets
from fluidc._kernels.cores import get_num_threads, set_num_threads
from fluidc._version import __version__
from fluidc.compat.api import *
from fluidc.data.feeder import *
from fluidc.fitting.buckets import batch_by_length
from fluidc.fitting.seeding import seed_everything
from fluidc.fitting.summary import summary
from fluidc.fitting.trainer import Trainer
from fluidc.fitting.vocabulary import Vocabulary
from fluidc.graph import unique_name
from fluidc.graph.defaults import (
    default_main_program,
    default_startup_program,
    name_scope,
    program_guard,
)
from fluidc.graph.program import Program
from fluidc.graph.variable import Variable
from fluidc.layers.inputs import checked_data as data
from fluidc.layers.lookups import embedding_v2 as embedding
from fluidc.layers.lookups import one_hot_v2 as one_hot
from fluidc.params import initializer
from fluidc.params.param_attr import ParamAttr, WeightNormParamAttr
from fluidc.runtime import profiler
from fluidc.runtime.executor import Executor
from fluidc.runtime.flags import get_flags, set_flags
from fluidc.runtime.places import CPUPlace, cpu_places
from fluidc.runtime.scope import Scope, global_scope, scope_guard
from fluidc.runtime.tensor import (
    LoDTensor,
    LoDTensorArray,
    create_lod_tensor,
    create_random_int_lodtensor,
)
from fluidc.streaming import Stream
from fluidc.training import average, backward, clip, evaluator, metrics, optimizer, regularizer
from fluidc.training.backward import append_backward, gradients

Tensor = LoDTensor
