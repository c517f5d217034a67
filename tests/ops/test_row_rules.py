"""Every operator compiles, or is listed here with the reason why not."""

import numpy as np
import pytest
from support import Given, check_gradients, flags

import fluidc as fluid
from fluidc import layers
from fluidc.fluid_api.layers.builder import emit
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.algebra.formulas import formula
from fluidc.graph_compiler.ops.algebra.pointwise import exp, softplus

# Families whose operators work across rows, on sequences, on parameters or on control.
OTHER_FAMILIES = ("control", "optim", "sequence")
WITHOUT_A_RULE = {
    "the result spans the batch": """mean isfinite isinf isnan is_empty allclose clip_by_norm
        batch_norm accuracy auc unique unique_with_counts where_index""",
    "it has no rows to work on, and runs once before a loop": """fill_constant assign_value range
        linspace eye diag shape size uniform_random gaussian_random truncated_gaussian_random
        randint randperm constant""",
    "its random numbers come from one generator for the whole batch": """sample_logits
        nce uniform_random_batch_size_like gaussian_random_batch_size_like""",
    "it reads by indices, which must be checked before native code runs": """gather_nd
        index_select scatter scatter_nd_add multiplex cross_entropy cross_entropy2
        softmax_with_cross_entropy bpr_loss hierarchical_sigmoid fc_cross_entropy put_rows""",
    "it gives a weight, once": "dequantize_weight",
    "it belongs before or after a recurrence": """trace diag_embed kron cross dist
        meshgrid crop crop_tensor index_sample hash shard_index cvm data_norm filter_by_instag
        shuffle_batch center_loss sigmoid_focal_loss teacher_student_sigmoid_loss im2sequence
        conv2d_transpose depthwise_conv2d_transpose adaptive_average max_pool2d_with_index""",
    "it sorts": "argsort top_k",
    "it is a layer with kernels of its own": """pool2d pad_constant_like
        bilinear_tensor_product add_position_encoding""",
}


def test_every_operator_compiles_or_has_a_reason():
    def family(operator):
        return operator.compute.__module__.split(".")[3]

    found = {
        name
        for name, operator in OPERATORS.items()
        if not (operator.rows or operator.composite or family(operator) in OTHER_FAMILIES)
    }
    assert found == {name for names in WITHOUT_A_RULE.values() for name in names.split()}


@pytest.fixture
def new_activation():
    @formula("squashed_exp")
    def squashed_exp(x, *, steepness: float = 1.0):
        return exp(-softplus(steepness * x)) * x

    yield lambda x: emit("squashed_exp", {"X": x}, steepness=2.0)
    del OPERATORS["squashed_exp"]


@pytest.mark.parametrize("disabled", ["", "all"])
def test_a_formula_is_all_that_an_activation_needs(new_activation, disabled):
    class Cell(layers.RNNCell):
        def call(self, x, h):
            return (new_activation(x + h),) * 2

    given = Given()
    x = given.floats(3, 4, 5)
    outside, (inside, _) = new_activation(x), layers.rnn(Cell(), x, given.floats(3, 5))
    report = fluid.Executor().explain()
    assert ": compiled" in report and ": fused" in report
    with flags(disable_passes=disabled):
        found, values = given.run(outside, x)
        np.testing.assert_allclose(found, values / (1 + np.exp(2 * values)))
        check_gradients(given, [outside, inside])
