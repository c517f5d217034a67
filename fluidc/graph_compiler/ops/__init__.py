"""One declaration per operator: its slots, shape inference, computation, gradient and row rule.

Importing a module registers its operators.
"""

from fluidc.graph_compiler.ops.control import (
    boxes,
    branches,
    callbacks,
    control_flow,
    gradients,
    maps,
    scan,
    stepping,
    tensor_arrays,
    whiles,
)
from fluidc.graph_compiler.ops.math import (
    activations,
    along_axes,
    choice,
    elementwise,
    matrices,
    products,
    reductions,
    scaling,
    selection,
    similarity,
)
from fluidc.graph_compiler.ops.nn import (
    adaptive_pooling,
    clicks,
    convolution,
    cross_entropy,
    dropout,
    evaluation,
    lookups,
    losses,
    normalization,
    pooling,
    quantized,
    rescaling,
    sampled_losses,
    task_losses,
    unfolding,
    vocabulary,
)
from fluidc.graph_compiler.ops.optim import (
    averages,
    collectives,
    gradient_edits,
    schedules,
    updates,
)
from fluidc.graph_compiler.ops.registry import OPERATORS
from fluidc.graph_compiler.ops.sequence import (
    cudnn_lstm,
    decoding,
    lod_beam_search,
    lod_recurrent,
    matching,
    nesting,
    ragged,
    rank_tables,
    routing,
    sequence_filters,
    sequence_ids,
    sequence_layout,
    speech,
    tagging,
)
from fluidc.graph_compiler.ops.tensor import (
    constants,
    hashing,
    indexing,
    joining,
    random_tensors,
    rearranging,
    regions,
    shaping,
    slicing,
)

__all__ = ["OPERATORS"]
