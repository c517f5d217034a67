"""The builders that add operators to a program. Nothing is computed here."""

from fluidc.layers import operators, utils
from fluidc.layers.activations import *
from fluidc.layers.arrays import *
from fluidc.layers.beam_search import *
from fluidc.layers.callbacks import *
from fluidc.layers.cells import *
from fluidc.layers.clicks import *
from fluidc.layers.control_flow import *
from fluidc.layers.convolution import *
from fluidc.layers.creation import *
from fluidc.layers.cudnn_lstm import *
from fluidc.layers.decode_helpers import *
from fluidc.layers.decoding import *
from fluidc.layers.dense import *
from fluidc.layers.distributions import *
from fluidc.layers.elementwise import *
from fluidc.layers.evaluation import *
from fluidc.layers.indexing import *
from fluidc.layers.inputs import *
from fluidc.layers.lod_recurrent import *
from fluidc.layers.lookups import *
from fluidc.layers.losses import *
from fluidc.layers.matrices import *
from fluidc.layers.normalization import *
from fluidc.layers.random_tensors import *
from fluidc.layers.rank_tables import *
from fluidc.layers.recurrence import *
from fluidc.layers.reductions import *
from fluidc.layers.regions import *
from fluidc.layers.routing import *
from fluidc.layers.sampled_losses import *
from fluidc.layers.schedules import *
from fluidc.layers.selected_rows import *
from fluidc.layers.sequences import *
from fluidc.layers.shaping import *
from fluidc.layers.similarity import *
from fluidc.layers.speech import *
from fluidc.layers.tagging import *
from fluidc.layers.task_losses import *

operators.attach_to_variable()
