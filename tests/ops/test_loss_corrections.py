"""Where losses deliberately differ from Fluid 1.8."""

import numpy as np
import pytest
from support import Given

import fluidc as fluid
from fluidc import layers


@pytest.mark.parametrize("ignored", [-100, 1])
def test_ignored_rows_get_no_gradient(ignored):
    g = Given("float32")
    logits, label = g.floats(2, 3), g.values([[ignored], [2]])
    loss = layers.softmax_with_cross_entropy(logits, label, ignore_index=ignored)
    (gradient,) = g.run(*fluid.gradients(loss, logits))
    assert not gradient[0].any()
    assert gradient[1].all()


def test_the_loss_does_not_saturate():
    g = Given()
    logits = g.values([[0, -200, -np.inf]], "float32")
    hard = layers.softmax_with_cross_entropy(logits, g.values([[1]]))
    soft = layers.softmax_with_cross_entropy(logits, g.values([[0, 1, 0]], "float32"), True)
    assert [loss.item() for loss in g.run(hard, soft)] == [200, 200]
