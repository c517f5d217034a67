"""The less common optimizers, averages and readers."""

import numpy as np
from harness import case, parameters, rejects, start
from train_common import batch, classifier, losses, train, value, variants


@case
def ftrl(fluid):
    """The penalties are equal, since Fluid 1.8 uses `l1` for both."""
    make, names = fluid.optimizer.Ftrl, ("squared", "linear")
    return variants(
        fluid,
        default=lambda: train(fluid, make(0.1), *names),
        tuned=lambda: train(fluid, make(0.1, l1=0.05, l2=0.05, lr_power=-0.3), *names),
    )


@case
def lars_momentum(fluid):
    return train(fluid, fluid.optimizer.LarsMomentum(0.5, 0.8, 0.1, 0.05), "velocity")


@case
def adam_with_variable_betas_and_a_name(fluid):
    beta1, beta2 = (fluid.layers.fill_constant([1], "float32", beta) for beta in (0.7, 0.9))
    optimizer = fluid.optimizer.Adam(0.01, beta1, beta2, name="mine")
    return train(fluid, optimizer, "mine_moment1", "mine_beta1_pow_acc", "mine_beta2_pow_acc")


@case
def lamb_keeps_unused_powers_of_beta(fluid):
    return train(fluid, fluid.optimizer.Lamb(0.05), "beta1_pow_acc", "beta2_pow_acc")


@case
def model_average_slides_its_window(fluid):
    _, loss = classifier(fluid, bias=fluid.ParamAttr(do_model_average=False))
    fluid.optimizer.SGD(0.5).minimize(loss)
    average = fluid.optimizer.ModelAverage(0.5, min_average_window=2, max_average_window=4)
    exe, results = start(fluid), {}
    for step in range(14):
        losses(exe, loss, [step])
        with average.apply(exe):
            results[f"applied{step}"] = value(fluid, "fc_0.w_0")
            results[f"bias{step}"] = value(fluid, "fc_0.b_0")
    for name in ("sum_1", "sum_3", "num_accumulates", "old_num_accumulates", "num_updates"):
        results[name] = value(fluid, f"fc_0.w_0_{name}_0")
    return {**results, **parameters(fluid)}


@case
def moving_average_with_a_ramped_decay(fluid):
    _, loss = classifier(fluid)
    fluid.optimizer.SGD(0.5).minimize(loss)
    average = fluid.optimizer.ExponentialMovingAverage(0.5, fluid.data("steps", [1]), "mine")
    average.update()
    exe = start(fluid)
    for step in range(4):
        exe.run(feed={**batch(step), "steps": np.array([2 * step], "float32")})
    state = value(fluid, "minefc_0.w_0_ema_0")
    with average.apply(exe):
        return {"state": state, **parameters(fluid)}


@case
def schedules_start_from_other_schedules(fluid):
    layers = fluid.layers
    inner = layers.piecewise_decay([2], [0.5, 0.25])
    rates = [layers.exponential_decay(inner, 2, 0.5), layers.noam_decay(4, 3, inner)]
    exe = start(fluid)
    history = [exe.run(fetch_list=[*rates, "learning_rate"]) for _ in range(5)]
    return {"rates": np.array(history[1:])}


@case
def metrics_take_fetched_arrays(fluid):
    metrics = fluid.metrics
    chunks, accuracy, edits = metrics.ChunkEvaluator(), metrics.Accuracy(), metrics.EditDistance("")
    for counts in ([[5], [4], [3]], [[2], [6], [1]]):
        chunks.update(*np.array(counts))
        accuracy.update(np.array([0.5 / counts[0][0]], "float32"), counts[1][0])
        edits.update(np.array(counts, "float32") - 1, np.array([3]))
    return {
        "chunks": np.array(chunks.eval()),
        "accuracy": np.array(accuracy.eval()),
        "edits": np.array(edits.eval()),
    }


@case
def py_reader_makes_its_own_inputs(fluid):
    layers = fluid.layers
    reader = layers.py_reader(4, [[-1, 1], [-1, 2]], ["int64", "float32"], lod_levels=[1, 0])
    words, x = layers.read_file(reader)
    total = layers.sequence_pool(words.astype("float32"), "sum") + layers.reduce_sum(x)
    reader.decorate_paddle_reader(lambda: iter([[([1, 2], [0.5, 1]), ([4], [2, 3])]]))
    exe = start(fluid)
    reader.start()
    (result,) = exe.run(fetch_list=[total])
    reader.reset()
    return {"total": result}


@rejects()
def iterable_loader_without_places(fluid):
    loader = fluid.io.DataLoader.from_generator([fluid.data("x", [-1, 1])], capacity=2)
    loader.set_batch_generator(list)
