"""Reading data, and saving and loading models."""

from fluidc.data.loaders import *
from fluidc.data.readers import *
from fluidc.io.checkpoints import *
from fluidc.io.inference import *
from fluidc.io.onnx_files import export_onnx
from fluidc.io.quantization import quantize_model
from fluidc.io.variables import (
    get_program_parameter,
    get_program_persistable_vars,
    is_belong_to_optimizer,
    is_parameter,
    is_persistable,
)
