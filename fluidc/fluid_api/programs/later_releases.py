"""Which models of Paddle 2 compute here what they compute there.

The operators of Fluid 1.8 were run in Paddle 2.6.2 on the inputs of tests/parity. Those that are
not named here gave the same values.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fluidc.graph_compiler.dtypes import VarType

if TYPE_CHECKING:
    from fluidc.fluid_api.programs.program import Program

# Paddle 2.6 rounds halves otherwise, reads other attributes, or passes over them.
_CHANGED = "hard_swish relu6 round trace"
# Paddle 2.6 has dropped or redefined these, or the comparison did not reach them.
_NOT_COMPARED = """allclose beam_search beam_search_decode bmm center_loss conditional_block cos_sim
cudnn_lstm depthwise_conv2d depthwise_conv2d_transpose diag expand_as filter_by_instag flatten flip
gather_tree get_tensor_from_selected_rows isfinite l1_norm linspace lstm_unit lstmp margin_rank_loss
merge_selected_rows one_hot pad2d pad_constant_like recurrent reshape sample_logits sampling_id
select_input sequence_topk_avg_pooling sigmoid_focal_loss smooth_l1_loss squared_l2_norm squeeze
transpose unsqueeze"""
# From this release on, a tensor can have no axes. In Fluid it has the shape [1].
_FIRST_WITH_SCALARS = (2, 5)


def check_later_program(program: Program, release: str) -> None:
    """Refuse a program of this release, such as "2.6", if it may give other results here."""
    ops = [op for block in program.blocks for op in block.ops]
    doubtful = {op.type for op in ops}.intersection(f"{_CHANGED} {_NOT_COMPARED}".split())
    if doubtful:
        raise ValueError(
            f"{', '.join(sorted(doubtful))} may compute something else there than in Fluid 1.8. "
            "Run it in that Paddle"
        )
    if tuple(map(int, release.split("."))) < _FIRST_WITH_SCALARS:
        return
    for op in ops:
        for variable in map(op.block.visible_var, op.input_arg_names if op.type != "feed" else []):
            if variable.type == VarType.LOD_TENSOR and not variable.shape:
                raise ValueError(
                    f"'{variable.name}' has no axes, and here it would have one. Run it in that "
                    "Paddle"
                )
