"""The optimizers take their arguments in Fluid's order."""

import inspect
import pickle

import pytest

import fluidc as fluid

SHARED = "parameter_list regularization grad_clip name"
AFTER_THE_RATE = {
    "SGD": SHARED,
    "Momentum": "momentum parameter_list use_nesterov regularization grad_clip name",
    "LarsMomentum": f"momentum lars_coeff lars_weight_decay {SHARED}",
    "Adagrad": f"epsilon {SHARED} initial_accumulator_value",
    "DecayedAdagrad": f"decay epsilon {SHARED}",
    "Adam": f"beta1 beta2 epsilon {SHARED} lazy_mode",
    "Adamax": f"beta1 beta2 epsilon {SHARED}",
    "Adadelta": f"epsilon rho {SHARED}",
    "RMSProp": f"rho epsilon momentum centered {SHARED}",
    "Lamb": "lamb_weight_decay beta1 beta2 epsilon parameter_list regularization grad_clip "
    "exclude_from_weight_decay_fn name",
    "Ftrl": f"l1 l2 lr_power {SHARED}",
}


@pytest.mark.parametrize("name", AFTER_THE_RATE)
def test_the_order_and_the_default_rate(name):
    rate, *others = inspect.signature(getattr(fluid.optimizer, name)).parameters.values()
    assert [parameter.name for parameter in others] == AFTER_THE_RATE[name].split()
    assert rate.name == "learning_rate"
    assert rate.default == (0.001 if name in ("Adam", "Adamax", "Lamb") else rate.empty)


def test_positional_arguments_reach_their_places():
    decay = fluid.regularizer.L2Decay(0.1)
    optimizer = fluid.optimizer.Momentum(0.5, 0.25, ["w"], True, decay, None, "mine")
    assert optimizer.regularization is decay
    copied = pickle.loads(pickle.dumps(optimizer))
    assert (copied._learning_rate, copied._parameter_list, copied._name) == (0.5, ["w"], "mine")
    assert copied._settings == {"mu": 0.25, "use_nesterov": True}


def test_a_wrong_call_names_the_optimizer_and_the_argument():
    with pytest.raises(TypeError, match=r"MomentumOptimizer.*'momentum'"):
        fluid.optimizer.Momentum(0.1)
    with pytest.raises(TypeError, match=r"AdamOptimizer.*'lr'"):
        fluid.optimizer.Adam(lr=0.1)
