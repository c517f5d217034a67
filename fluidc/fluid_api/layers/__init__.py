"""The builders that add operators to a program. Nothing is computed here."""

from fluidc.fluid_api.layers import operators, utils
from fluidc.fluid_api.layers.activations import *
from fluidc.fluid_api.layers.arrays import *
from fluidc.fluid_api.layers.beam_search import *
from fluidc.fluid_api.layers.callbacks import *
from fluidc.fluid_api.layers.cells import *
from fluidc.fluid_api.layers.clicks import *
from fluidc.fluid_api.layers.control_flow import *
from fluidc.fluid_api.layers.convolution import *
from fluidc.fluid_api.layers.creation import *
from fluidc.fluid_api.layers.cudnn_lstm import *
from fluidc.fluid_api.layers.decode_helpers import *
from fluidc.fluid_api.layers.decoding import *
from fluidc.fluid_api.layers.dense import *
from fluidc.fluid_api.layers.distributions import *
from fluidc.fluid_api.layers.elementwise import *
from fluidc.fluid_api.layers.evaluation import *
from fluidc.fluid_api.layers.indexing import *
from fluidc.fluid_api.layers.inputs import *
from fluidc.fluid_api.layers.lod_recurrent import *
from fluidc.fluid_api.layers.lookups import *
from fluidc.fluid_api.layers.losses import *
from fluidc.fluid_api.layers.matrices import *
from fluidc.fluid_api.layers.normalization import *
from fluidc.fluid_api.layers.random_tensors import *
from fluidc.fluid_api.layers.rank_tables import *
from fluidc.fluid_api.layers.recurrence import *
from fluidc.fluid_api.layers.reductions import *
from fluidc.fluid_api.layers.regions import *
from fluidc.fluid_api.layers.routing import *
from fluidc.fluid_api.layers.sampled_losses import *
from fluidc.fluid_api.layers.schedules import *
from fluidc.fluid_api.layers.selected_rows import *
from fluidc.fluid_api.layers.sequences import *
from fluidc.fluid_api.layers.shaping import *
from fluidc.fluid_api.layers.similarity import *
from fluidc.fluid_api.layers.speech import *
from fluidc.fluid_api.layers.tagging import *
from fluidc.fluid_api.layers.task_losses import *

operators.attach_to_variable()
