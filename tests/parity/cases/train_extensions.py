"""Decoupled decay, Lookahead, Recompute, weight norm, error clips and running measures."""

import numpy as np
from harness import case, fetch, floats, ints, lod, parameters, start
from layers_common import both_ways
from train_common import classifier, losses, train, value, variants


def persistables(fluid):
    names = (v.name for v in fluid.default_main_program().list_vars() if v.persistable)
    return sorted(set(names) - {"feed", "fetch"})


@case
def decoupled_weight_decay(fluid):
    extend = fluid.contrib.extend_with_decoupled_weight_decay
    adam, momentum = extend(fluid.optimizer.Adam), extend(fluid.optimizer.Momentum)

    def chosen():
        decay = fluid.layers.fill_constant([1], "float32", 0.2)
        return momentum(decay, lambda name: ".w" in name, learning_rate=0.1, momentum=0.9)

    return variants(
        fluid,
        adam=lambda: train(fluid, adam(weight_decay=0.1, learning_rate=0.05), "moment1"),
        sparse=lambda: train(
            fluid, extend(fluid.optimizer.SGD)(0.1, learning_rate=1.0), sparse=True
        ),
        chosen=lambda: train(fluid, chosen()),
    )


@case
def lookahead(fluid):
    table, weight = (
        fluid.initializer.NumpyArrayInitializer(floats("first", shape))
        for shape in [(8, 4), (4, 3)]
    )
    _, loss = classifier(fluid, table=table, weight=weight)
    fluid.optimizer.LookaheadOptimizer(fluid.optimizer.SGD(0.5), 0.3, 2).minimize(loss)
    exe = fluid.Executor(fluid.CPUPlace())
    exe.run(fluid.default_startup_program())
    history = losses(exe, loss, range(5))
    return {"losses": history, **{name: value(fluid, name) for name in persistables(fluid)}}


@case
def recompute(fluid):
    logits, loss = classifier(fluid)
    optimizer = fluid.optimizer.RecomputeOptimizer(fluid.optimizer.Adam(0.1))
    optimizer._set_checkpoints([logits])
    optimizer.minimize(loss)
    return {"losses": losses(start(fluid), loss, range(3)), **parameters(fluid)}


@case
def weight_norm(fluid):
    layers, attr = fluid.layers, fluid.WeightNormParamAttr
    return both_ways(
        fluid,
        {"x": floats("x", (3, 4)), "y": floats("y", (2, 3, 4, 4))},
        whole=lambda x: layers.fc(x, 2, param_attr=attr()),
        rows=lambda x: layers.fc(layers.fc(x, 2, param_attr=attr(0)), 3),
        columns=lambda x: layers.fc(x, 2, param_attr=attr(1, "w")),
        filters=lambda y: layers.conv2d(y, 2, 3, param_attr=attr(1)),
    )


@case
def weight_norm_begins_as_its_initializer(fluid):
    first = fluid.initializer.NumpyArrayInitializer(floats("first", (4, 2)))
    attr = fluid.WeightNormParamAttr(1, "w", first)
    out = fluid.layers.fc(fluid.data("x", [-1, 4]), 2, param_attr=attr)
    exe = fluid.Executor(fluid.CPUPlace())
    exe.run(fluid.default_startup_program())
    return {**fetch(exe, {"x": floats("x", (3, 4))}, {"out": out}), **parameters(fluid)}


@case
def error_clips(fluid):
    def run(name):
        logits, loss = classifier(fluid)
        block = fluid.default_main_program().global_block()
        block.var(name or logits.name)._set_error_clip(fluid.clip.ErrorClipByValue(0.02, -0.05))
        fluid.optimizer.SGD(1.0).minimize(loss)
        return {"losses": losses(start(fluid), loss, range(3)), **parameters(fluid)}

    return variants(
        fluid,
        logits=lambda: run(None),
        inside_fc=lambda: run("fc_0.tmp_0"),
        parameter=lambda: run("fc_0.b_0"),
    )


@case
def evaluators(fluid):
    guess, truth = (fluid.data(name, [-1, 1], "int64", 1) for name in ("guess", "truth"))
    evaluators = {
        "chunks": fluid.evaluator.ChunkEvaluator(guess, truth, "IOB", 1),
        "edits": fluid.evaluator.EditDistance(guess, truth, [2]),
    }
    exe, results = start(fluid), {"names": persistables(fluid)}
    for epoch in range(2):
        for evaluator in evaluators.values():
            evaluator.reset(exe)
        for step in range(2):
            tags = ints(f"tags{epoch}{step}", (9, 1), 2)
            wrong = np.concatenate([tags[:6], ints(f"wrong{step}", (3, 1), 3)])
            feed = {"guess": lod(fluid, wrong, [4, 5]), "truth": lod(fluid, tags, [4, 5])}
            metrics = [m for evaluator in evaluators.values() for m in evaluator.metrics]
            results[f"batch{epoch}{step}"] = np.concatenate(exe.run(None, feed, metrics))
        results.update({f"{k}{epoch}": np.array(e.eval(exe)) for k, e in evaluators.items()})
    return results


@case
def weighted_average(fluid):
    average = fluid.average.WeightedAverage()
    average.add(9.0, 9)
    average.reset()
    average.add(np.array([2.0, 1.0]), 1)
    average.add(np.array([4.0, 0.0]), np.array([3]))
    return {"mean": average.eval()}


@case
def stacked_lstm_has_one_weight(fluid):
    x, state = fluid.data("x", [5, -1, 3]), fluid.data("state", [4, -1, 6])
    fluid.layers.lstm(x, state, state, 5, 6, 2, is_bidirec=True)
    return {"weights": [(p.name, p.shape) for p in fluid.default_main_program().all_parameters()]}
