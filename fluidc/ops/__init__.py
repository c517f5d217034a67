"""One declaration per operator: its slots, shape inference, computation, gradient and row rule.

Importing a module registers its operators.
"""

from fluidc.ops.control import (
    boxes,
    callbacks,
    control_flow,
    gradients,
    maps,
    scan,
    stepping,
    tensor_arrays,
)
from fluidc.ops.math import (
    activations,
    along_axes,
    elementwise,
    products,
    reductions,
    scaling,
    selection,
    similarity,
)
from fluidc.ops.nn import (
    convolution,
    cross_entropy,
    dropout,
    evaluation,
    lookups,
    losses,
    normalization,
    pooling,
    quantized,
    sampled_losses,
    vocabulary,
)
from fluidc.ops.optim import averages, collectives, gradient_edits, schedules, updates
from fluidc.ops.registry import OPERATORS
from fluidc.ops.sequence import (
    decoding,
    lod_beam_search,
    lod_recurrent,
    nesting,
    ragged,
    rank_tables,
    sequence_filters,
    sequence_ids,
    sequence_layout,
    speech,
    tagging,
)
from fluidc.ops.tensor import (
    constants,
    indexing,
    joining,
    random_tensors,
    rearranging,
    shaping,
    slicing,
)

__all__ = ["OPERATORS"]
