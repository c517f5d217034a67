"""Several places, where Paddle has no answer to compare with."""

import numpy as np
import pytest
from support import tensor_named

import fluidc as fluid
from fluidc import layers
from fluidc.errors import UnsupportedError


def on_places(count, loss=None):
    compiled = fluid.CompiledProgram(fluid.default_main_program())
    exe = fluid.Executor()
    exe.run(fluid.default_startup_program())
    compiled.with_data_parallel(loss and loss.name, places=fluid.cpu_places(count))
    return lambda rows, *fetches, **options: exe.run(compiled, {"x": rows}, fetches, **options)


def linear_loss(name="w"):
    attr = fluid.ParamAttr(name, fluid.initializer.Constant(1.0))
    return layers.mean(layers.fc(fluid.data("x", [-1, 1]), 1, param_attr=attr, bias_attr=False))


def column(*values):
    return np.array(values, "float32")[:, None]


@pytest.mark.parametrize("rows", [[3], [2, 4], [1, 2, 6]])
@pytest.mark.parametrize("keeps_gradient", [False, True])
def test_a_batch_smaller_than_the_places_trains_on_its_mean(rows, keeps_gradient):
    _, [(_, gradient)] = fluid.optimizer.SGD(1.0).minimize(loss := linear_loss())
    gradient.persistable = keeps_gradient
    losses, gradients = on_places(8, loss)(column(*rows), loss, gradient)
    assert losses.tolist() == rows
    np.testing.assert_allclose(gradients, 3)
    np.testing.assert_allclose(np.array(tensor_named("w")), -2)


def test_layers_after_the_update_see_it():
    fluid.optimizer.SGD(1.0).minimize(loss := linear_loss())
    assert on_places(2, loss)(column(2, 4), linear_loss())[0].tolist() == [-4, -8]


def test_gradients_that_the_user_edits_are_combined_first():
    optimizer = fluid.optimizer.SGD(1.0)
    [(weight, gradient)] = optimizer.backward(loss := linear_loss())
    optimizer.apply_gradients([(weight, layers.square(gradient))])
    on_places(2, loss)(column(2, 4))
    assert np.array(tensor_named("w")).item() == 1 - 3**2


def test_pruning_keeps_the_fetched_optimizer():
    losses = [linear_loss(name) for name in "vw"]
    updates = [fluid.optimizer.SGD(1.0).minimize(loss) for loss in losses]
    on_places(2, losses[1])(column(2, 4), updates[1], use_prune=True)
    assert [np.array(tensor_named(name)).item() for name in "vw"] == [1, -2]


def test_state_that_is_set_from_outside_reaches_every_place():
    total = layers.create_global_var([1], 0.0, "float32", persistable=True, name="total")
    layers.assign(total + layers.reduce_sum(fluid.data("x", [-1, 1])), total)
    run = on_places(2)
    run(column(1, 2))
    tensor_named("total").set(np.array([10], "float32"))
    assert run(column(1, 2), total)[0].tolist() == [11, 12]


def test_places_draw_different_dropout_masks():
    fluid.default_main_program().random_seed = 1
    dropped = layers.dropout(fluid.data("x", [-1, 64]), 0.5)
    run = on_places(2)
    masks = np.concatenate([run(np.ones((2, 64), "float32"), dropped)[0] for _ in range(2)])
    assert len(np.unique(masks, axis=0)) == 4


def test_a_second_round_of_training_in_one_step_is_refused():
    for _ in range(2):
        fluid.optimizer.SGD(1.0).minimize(loss := linear_loss())
    with pytest.raises(UnsupportedError, match="one place"):
        on_places(2, loss)(column(1, 2))
