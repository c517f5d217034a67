"""Reading data, and saving and loading models."""

from fluidc.fluid_api.data.loaders import *
from fluidc.fluid_api.data.readers import *
from fluidc.fluid_api.io.checkpoints import *
from fluidc.fluid_api.io.inference import *
from fluidc.fluid_api.io.onnx_files import export_onnx
from fluidc.fluid_api.io.quantization import quantize_model
from fluidc.fluid_api.io.variables import (
    get_program_parameter,
    get_program_persistable_vars,
    is_belong_to_optimizer,
    is_parameter,
    is_persistable,
)
