"""Making a Trainer replaces no weights unasked."""

import numpy as np
import pytest
from fitting_models import batches, make_trainer, weights

import fluidc as fluid
from fluidc import layers


def value_of(name):
    return np.array(fluid.global_scope().find_var(name).get_tensor())


def regression(name, width=1):
    x, y = fluid.data("x", [-1, 3]), fluid.data("y", [-1, 1])
    guess = layers.fc(layers.fc(x, width, name=name), 1, name=f"{name}_head")
    return layers.mse_loss(guess, y), fluid.optimizer.Adam(0.1), [x, y]


def test_weights_that_were_set_stay_and_the_rest_are_started():
    model = regression("body")
    fluid.global_scope().var("body.w_0").get_tensor().set(np.full((3, 1), 7, "float32"))
    trainer = fluid.Trainer(*model)
    assert value_of("body.w_0").ravel().tolist() == [7, 7, 7]
    trainer.fit(batches(23), 1)
    np.testing.assert_allclose(np.abs(value_of("body.w_0") - 7), 0.1, rtol=1e-3)


def test_a_value_that_does_not_fit_is_neither_used_nor_replaced():
    fluid.global_scope().var("body.w_0").get_tensor().set(np.ones((3, 2), "float32"))
    with pytest.raises(ValueError, match=r"'body.w_0' must be float32\[3, 1\].*warm_start=False"):
        fluid.Trainer(*regression("body"))
    assert value_of("body.w_0").shape == (3, 2)


@pytest.mark.parametrize("ending", ["last", "best", "loaded"])
def test_a_second_trainer_must_say_what_becomes_of_the_first_one_s_weights(tmp_path, ending):
    first = make_trainer()
    untrained = weights()
    first.fit(batches(8), 2, valid=batches(8) if ending == "best" else None, folder=tmp_path)
    if ending == "loaded":
        first.load(tmp_path, "last")
    trained = weights()
    with pytest.raises(ValueError, match="another Trainer has trained"):
        make_trainer(warm_start=None)
    make_trainer(warm_start=True)
    assert np.array_equal(weights(), trained)
    assert not value_of("w_velocity_0").any() and value_of("@LR_DECAY_COUNTER@") == -1
    make_trainer(warm_start=False)
    assert np.array_equal(weights(), untrained)


def test_trainers_that_were_made_together_do_not_train_one_model_unawares():
    first, second = make_trainer(warm_start=None), make_trainer(warm_start=None)
    first.fit(batches(8), 1)
    with pytest.raises(ValueError, match="another Trainer has trained"):
        second.fit(batches(8), 1)
    first.fit(batches(8), 1)


def test_a_model_that_shares_the_startup_program_keeps_its_weights():
    with fluid.program_guard(fluid.Program()):
        fluid.Trainer(*regression("first")).fit(batches(8), 1)
    names = ["first.w_0", "first.w_0_moment1_0"]
    before = list(map(value_of, names))
    with fluid.program_guard(fluid.Program()):
        fluid.Trainer(*regression("second"), warm_start=False).fit(batches(8), 1)
    assert all(map(np.array_equal, before, map(value_of, names)))


def test_a_new_head_trains_on_a_loaded_model(tmp_path):
    executor = fluid.Executor()
    hidden = layers.fc(fluid.data("x", [-1, 3]), 4, name="body")
    executor.run(fluid.default_startup_program())
    fluid.io.save_inference_model(tmp_path, ["x"], [hidden], executor)
    body = value_of("body.w_0")
    program, _, (hidden,) = fluid.io.load_inference_model(tmp_path, executor)
    with fluid.program_guard(program):
        loss = layers.mse_loss(layers.fc(hidden, 1), fluid.data("y", [-1, 1]))
        trainer = fluid.Trainer(loss, fluid.optimizer.SGD(0.1), ["x", "y"])
    assert np.array_equal(value_of("body.w_0"), body)
    first, second = trainer.fit(batches(8), 2, valid=batches(8))
    assert second["valid_loss"] < first["valid_loss"]
