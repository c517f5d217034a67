"""The layers of Fluid's contrib package."""

from fluidc.fluid_api.contrib.layers.clicks import (
    ctr_metric_bundle,
    fused_embedding_seq_pool,
    partial_concat,
    partial_sum,
    shuffle_batch,
)
from fluidc.fluid_api.contrib.layers.matching import (
    match_matrix_tensor,
    sequence_topk_avg_pooling,
    var_conv_2d,
)
from fluidc.fluid_api.contrib.layers.stacks import (
    BasicGRUUnit,
    BasicLSTMUnit,
    basic_gru,
    basic_lstm,
)

__all__ = [
    "BasicGRUUnit",
    "BasicLSTMUnit",
    "basic_gru",
    "basic_lstm",
    "ctr_metric_bundle",
    "fused_embedding_seq_pool",
    "match_matrix_tensor",
    "partial_concat",
    "partial_sum",
    "sequence_topk_avg_pooling",
    "shuffle_batch",
    "var_conv_2d",
]
