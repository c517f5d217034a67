import numpy as np
from support import tensor_named
from trained_table import parameters, start, step, table_loss, trained

import fluidc as fluid


def test_sparse_adam_equals_dense_adam():
    def adam(loss):
        fluid.optimizer.Adam(0.1).minimize(loss)

    np.testing.assert_allclose(trained(adam, sparse=True), trained(adam, sparse=False), atol=1e-6)


def test_set_gradient_clip_clips_the_listed_parameters_alone():
    loss = table_loss()
    fluid.clip.set_gradient_clip(fluid.clip.GradientClipByGlobalNorm(0.01), param_list=["w"])
    fluid.optimizer.SGD(1.0).minimize(loss)
    start()
    weight, bias = (np.array(tensor_named(name)) for name in "wb")
    new_weight, new_bias, bias_gradient = step(0, "w", "b", "b@GRAD")
    np.testing.assert_allclose(np.linalg.norm(new_weight - weight), 0.01, rtol=1e-4)
    np.testing.assert_allclose(bias - new_bias, bias_gradient, rtol=1e-6)


def test_applying_a_moving_average_again_changes_no_state():
    fluid.optimizer.SGD(0.5).minimize(table_loss())
    average = fluid.optimizer.ExponentialMovingAverage(0.5)
    average.update()
    start()
    history = []
    for number in range(2):
        step(number)
        history.append(parameters())
    for need_restore in (True, False, False):
        with average.apply(fluid.Executor(), need_restore):
            np.testing.assert_allclose(parameters(), (history[0] + 2 * history[1]) / 3, atol=1e-6)
    average.restore(fluid.Executor())
    np.testing.assert_array_equal(parameters(), history[1])


def test_ftrl_applies_its_l2_penalty():
    weight = fluid.layers.create_parameter([1], "float32", attr=fluid.initializer.Constant(0))
    fluid.optimizer.Ftrl(0.5, l1=0.25, l2=2).minimize(weight)
    start()
    (stepped,) = fluid.Executor().run(fetch_list=[weight])
    np.testing.assert_allclose(stepped, (0.25 - 1) / (1 / 0.5 + 2 * 2))
