"""Parts of Fluid's contrib package."""

from fluidc.fluid_api.contrib import layers, mixed_precision
from fluidc.fluid_api.contrib.layers import *
from fluidc.fluid_api.contrib.memory import memory_usage
