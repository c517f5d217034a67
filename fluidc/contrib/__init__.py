"""Parts of Fluid's contrib package."""

from fluidc.contrib import layers
from fluidc.contrib.layers import *
from fluidc.contrib.memory import memory_usage
