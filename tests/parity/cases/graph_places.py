"""CompiledProgram and ParallelExecutor on several places."""

import os

import numpy as np
from harness import case, fetch, floats, ints, lod, parameters, rejects, start


def regression(fluid, optimizer=None):
    layers = fluid.layers
    prediction = layers.fc(layers.fc(fluid.data("x", [-1, 3]), 4, act="tanh"), 1)
    loss = layers.mean(layers.square_error_cost(prediction, fluid.data("y", [-1, 1])))
    (optimizer or fluid.optimizer.SGD(0.3)).minimize(loss)
    return prediction, loss


def batch(step, rows=7):
    return {"x": floats(f"x{step}", (rows, 3)), "y": floats(f"y{step}", (rows, 1))}


def on_places(fluid, count, loss=None, program=None, **options):
    os.environ["CPU_NUM"] = str(count)
    compiled = fluid.CompiledProgram(program or fluid.default_main_program())
    return compiled.with_data_parallel(loss_name=loss and loss.name, **options)


@case
def fetches_are_joined_and_gradients_averaged(fluid):
    prediction, loss = regression(fluid)
    wanted = {
        "prediction": prediction.name,
        "loss": loss.name,
        "weight": "fc_1.w_0",
        "weight_gradient": "fc_1.w_0@GRAD",
        "prediction_gradient": prediction.name + "@GRAD",
    }
    results = fetch(start(fluid), batch(0), wanted, on_places(fluid, 3, loss))
    return dict(results, **parameters(fluid))


@case
def schedule_clipping_and_decay_apply_once_a_step(fluid):
    rate = fluid.layers.exponential_decay(0.1, 1, 0.5)
    optimizer = fluid.optimizer.Adam(
        rate,
        grad_clip=fluid.clip.GradientClipByGlobalNorm(0.2),
        regularization=fluid.regularizer.L2Decay(0.1),
    )
    _, loss = regression(fluid, optimizer)
    exe, compiled = start(fluid), on_places(fluid, 2, loss)
    steps = [exe.run(compiled, batch(step), [loss.name, rate.name]) for step in range(3)]
    return dict(parameters(fluid), steps=np.array(steps))


@case
def gradients_can_be_summed(fluid):
    _, loss = regression(fluid)
    strategy = fluid.BuildStrategy()
    strategy.gradient_scale_strategy = fluid.BuildStrategy.GradientScaleStrategy.One
    start(fluid).run(on_places(fluid, 3, loss, build_strategy=strategy), batch(0), [loss.name])
    return parameters(fluid)


@case
def sequences_are_split_whole_and_sparse_gradients_stay_sparse(fluid):
    layers = fluid.layers
    words = layers.embedding(fluid.data("ids", [-1, 1], "int64", 1), [12, 3], is_sparse=True)
    hidden = layers.dynamic_gru(layers.fc(words, 6), 2)
    loss = layers.mean(layers.square(layers.sequence_last_step(hidden)))
    fluid.optimizer.Adagrad(0.1, regularization=fluid.regularizer.L2Decay(0.1)).minimize(loss)
    exe, compiled = start(fluid), on_places(fluid, 3, loss)
    feed = {"ids": lod(fluid, ints("ids", (10, 1), 8), [1, 2, 3, 1, 3])}
    results = fetch(exe, feed, {"hidden": hidden.name, "loss": loss.name}, compiled)
    return dict(results, **parameters(fluid))


@case
def nested_sequences_are_split_at_the_outermost_level(fluid):
    pooled = fluid.layers.sequence_pool(fluid.data("x", [-1, 2], lod_level=2), "sum")
    wanted = {"pooled": pooled.name, "total": fluid.layers.reduce_sum(pooled).name}
    feed = {"x": lod(fluid, floats("x", (9, 2)), [2, 1, 2], [1, 3, 2, 2, 1])}
    return fetch(start(fluid), feed, wanted, on_places(fluid, 2))


@case
def a_list_gives_each_place_its_feed(fluid):
    prediction, loss = regression(fluid)
    feeds, compiled = [batch(0, 1), batch(1, 4)], on_places(fluid, 2, loss)
    parts, losses = start(fluid).run(
        compiled, feeds, [prediction.name, loss.name], return_merged=False
    )
    return dict(parameters(fluid), first=parts[0], second=parts[1], losses=np.array(losses))


@case
def inference_takes_fewer_samples_than_places(fluid):
    total = fluid.layers.reduce_sum(fluid.layers.fc(fluid.data("x", [-1, 3]), 2))
    exe, compiled = start(fluid), on_places(fluid, 4)
    return {
        f"rows{rows}": exe.run(compiled, {"x": batch(0, rows)["x"]}, [total.name])[0]
        for rows in (1, 3, 5, 8)
    }


@case
def each_place_keeps_its_own_running_state(fluid):
    layers = fluid.layers
    total = layers.create_global_var([1], 0.5, "float32", persistable=True, name="total")
    layers.assign(total + layers.reduce_sum(fluid.data("x", [-1, 3])), total)
    exe, compiled = start(fluid), on_places(fluid, 2)
    steps = [exe.run(compiled, {"x": batch(step)["x"]}, ["total"])[0] for step in range(3)]
    stored = np.array(fluid.global_scope().find_var("total").get_tensor())
    return {"steps": np.array(steps), "stored": stored}


@case
def layers_after_minimize_run_on_every_place(fluid):
    prediction, loss = regression(fluid)
    largest = fluid.layers.reduce_max(prediction)
    return fetch(start(fluid), batch(0), {"largest": largest.name}, on_places(fluid, 3, loss))


@case
def each_place_takes_a_batch_from_a_loader(fluid):
    x = fluid.data("x", [-1, 3])
    loader = fluid.io.DataLoader.from_generator([x], capacity=4, iterable=False)
    loss = fluid.layers.mean(fluid.layers.square(fluid.layers.fc(x, 2)))
    fluid.optimizer.SGD(0.3).minimize(loss)
    loader.set_batch_generator(lambda: ([batch(step)["x"]] for step in range(5)))
    exe, compiled, losses = start(fluid), on_places(fluid, 2, loss), []
    loader.start()
    try:
        while True:
            losses.append(exe.run(compiled, fetch_list=[loss.name])[0])
    except fluid.core.EOFException:
        loader.reset()
    return dict(parameters(fluid), losses=np.array(losses))


@case
def parallel_executors_train_and_test(fluid):
    os.environ["CPU_NUM"] = "2"
    _, loss = regression(fluid)
    test_program = fluid.default_main_program().clone(for_test=True)
    start(fluid)
    train = fluid.ParallelExecutor(use_cuda=False, loss_name=loss.name)
    test = fluid.ParallelExecutor(False, main_program=test_program, share_vars_from=train)
    losses = [executor.run([loss.name], feed=batch(0))[0] for executor in (train, test, train)]
    return {"losses": np.array(losses), "places": train.device_count}


@rejects("parts")
def feeds_that_split_differently(fluid):
    _, loss = regression(fluid)
    feed = {"x": batch(0, 6)["x"], "y": batch(0, 2)["y"]}
    start(fluid).run(on_places(fluid, 3, loss), feed, [loss.name])
