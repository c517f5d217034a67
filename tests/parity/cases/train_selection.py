"""What a step trains and what it leaves alone: lists of parameters, flags, and pruning."""

import functools

import numpy as np
from harness import case, fetch, floats, parameters, start
from train_common import value, variants


def scalar(fluid, name, **options):
    attr = fluid.ParamAttr(name, fluid.initializer.Constant(1.0), **options)
    return fluid.layers.create_parameter([1], "float32", attr=attr)


def kept(fluid, name):
    return fluid.layers.create_global_var([1], 0.0, "float32", persistable=True, name=name)


def after_a_step(fluid, *names, **arguments):
    exe = fluid.Executor(fluid.CPUPlace())
    exe.run(fluid.default_startup_program())
    exe.run(**arguments)
    return {**parameters(fluid), **{name: value(fluid, name) for name in names}}


@case
def empty_lists(fluid):
    def run(default, given):
        loss = fluid.layers.mean(scalar(fluid, "a") + scalar(fluid, "b"))
        fluid.optimizer.SGD(0.1, parameter_list=default).minimize(loss, parameter_list=given)
        return after_a_step(fluid)

    def backward():
        a = scalar(fluid, "a")
        (gradient,) = fluid.gradients(a * 2.0, a, target_gradients=[])
        pairs = fluid.backward.append_backward(fluid.layers.mean(scalar(fluid, "b")), [])
        return {"pairs": len(pairs), **fetch(start(fluid), {}, {"gradient": gradient})}

    return variants(
        fluid,
        minimize=lambda: run(None, []),
        with_default=lambda: run(["a"], []),
        optimizer=lambda: run([], None),
        backward=backward,
    )


@case
def frozen_parameters_in_the_list(fluid):
    def run(by_minimize):
        frozen, free = scalar(fluid, "a", trainable=False), scalar(fluid, "b")
        loss = fluid.layers.mean(frozen * 100.0 + free * 2.0)
        optimizer = fluid.optimizer.SGD(0.5, grad_clip=fluid.clip.GradientClipByGlobalNorm(1.0))
        if by_minimize:
            _, pairs = optimizer.minimize(loss, parameter_list=["a", "b"])
        else:
            pairs = fluid.backward.append_backward(loss, ["a", "b"])
            optimizer.apply_gradients(pairs)
        return {"pairs": [p.name for p, _ in pairs], **after_a_step(fluid)}

    return variants(fluid, minimize=lambda: run(True), by_hand=lambda: run(False))


@case
def fetching_an_optimizer_runs_only_what_it_needs(fluid):
    def run(wanted, cloned=False, **options):
        layers = fluid.layers
        a, b = scalar(fluid, "a"), scalar(fluid, "b")
        rate = layers.exponential_decay(0.1, 1, 0.5)
        layers.autoincreased_step_counter("steps")
        layers.increment(kept(fluid, "unread"))
        first, second = layers.mean(a * layers.increment(kept(fluid, "read"))), layers.mean(b)
        steps = (
            fluid.optimizer.Adam(0.1).minimize(first),
            fluid.optimizer.SGD(rate).minimize(second),
        )
        names = "steps", "unread", "read", "@LR_DECAY_COUNTER@"
        main = fluid.default_main_program()
        program = main.clone() if cloned else main
        return after_a_step(fluid, *names, program=program, fetch_list=wanted(*steps), **options)

    return variants(
        fluid,
        first=lambda: run(lambda first, second: [first]),
        second=lambda: run(lambda first, second: [second]),
        both=lambda: run(lambda first, second: [first, second]),
        operators=lambda: run(lambda first, second: first[0]),
        clone=lambda: run(lambda first, second: [first], cloned=True),
        use_prune=lambda: run(lambda first, second: [], use_prune=True),
    )


@case
def a_pruned_step_keeps_running_statistics_and_needs_only_its_feeds(fluid):
    layers = fluid.layers
    x, unfed = fluid.data("x", [-1, 3], "float32"), fluid.data("unfed", [-1, 3], "float32")
    loss = layers.mean(layers.sin(layers.batch_norm(layers.fc(x, 2, bias_attr=False))))
    other = layers.mean(layers.batch_norm(layers.fc(unfed, 2)))
    step = fluid.optimizer.SGD(0.1).minimize(loss)
    fluid.optimizer.SGD(0.1).minimize(other)
    start(fluid).run(feed={"x": floats("x", (4, 3))}, fetch_list=[loss, step])
    return parameters(fluid)


@case
def batch_norm_of_one_value_for_each_channel(fluid):
    def run(shape, **options):
        x = fluid.data("x", shape, "float32")
        x.stop_gradient = False
        y = fluid.layers.batch_norm(x, **options)
        fluid.optimizer.SGD(0.1).minimize(fluid.layers.reduce_sum(y * y))
        results = fetch(start(fluid), {"x": floats("x", shape)}, {"y": y, "grad": "x@GRAD"})
        return {**results, **parameters(fluid)}

    return variants(
        fluid,
        row=lambda: run([1, 3]),
        pixel=lambda: run([1, 3, 1, 1]),
        channels_last=lambda: run([1, 1, 3], data_layout="NHWC"),
    )


@case
def in_place_layers_overwrite_their_input(fluid):
    layers = fluid.layers

    def reshape():
        x = layers.data("x", [4])
        hidden = layers.fc(x, 6)
        early = layers.fc(hidden, 2)
        same = layers.reshape(hidden, [-1, 3, 2], inplace=True) is hidden
        layers.reshape(hidden, [-1, 3], inplace=True)
        late = layers.fc(hidden, 2)
        layers.reshape(x, [-1, 2], inplace=True)
        wanted = {"early": early, "late": late, "hidden": hidden.name, "x": x * 1.0}
        return {"same": same, **fetch(start(fluid), {"x": floats("x", (2, 4))}, wanted)}

    def trained_through():
        hidden = layers.tanh(layers.create_parameter([2, 2], "float32"))
        layers.reshape(hidden, [4], inplace=True)
        fluid.optimizer.SGD(0.1).minimize(layers.mean(hidden * hidden))
        start(fluid).run()
        return parameters(fluid)

    def batch_norm(stopped):
        x = layers.assign(np.array([[1], [2], [5]], "float32"))
        x.stop_gradient = stopped
        y = layers.batch_norm(x, act="tanh", in_place=True)
        return fetch(start(fluid), {}, {"x": x, "y": y})

    return variants(
        fluid,
        reshape=reshape,
        trained=trained_through,
        batch_norm=lambda: batch_norm(False),
        stopped=lambda: batch_norm(True),
    )


@case
def arguments_that_a_layer_stops(fluid):
    layers, x = fluid.layers, scalar(fluid, "x")
    given = {
        name: scalar(fluid, name) * 1.0
        for name in ("min", "max", "factor", "fill", "zeros", "label")
    }
    layers.clamp(x, given["min"], given["max"])
    layers.label_smooth(given["label"])
    layers.pow(x, given["factor"])
    layers.fill_constant([1], "float32", 0.0, out=given["fill"])
    layers.zeros_like(x, out=given["zeros"])
    return {name: variable.stop_gradient for name, variable in given.items()}


@case
def writing_to_a_variable_keeps_its_stop_gradient(fluid):
    layers = fluid.layers

    def run(write, stopped):
        w, out = scalar(fluid, "w"), kept(fluid, "out")
        out.stop_gradient = stopped
        write(w * 0.5, out)
        fluid.optimizer.SGD(0.1).minimize(layers.mean(w * 3.0 - out))
        return {"stopped": out.stop_gradient, **after_a_step(fluid, "out")}

    writers = {
        "assign": layers.assign,
        "sums": lambda x, out: layers.sums([x, x], out),
        "clamp": lambda x, out: layers.clamp(x, -1.0, 1.0, out),
        "log1p": layers.log1p,
        "addcmul": lambda x, out: layers.addcmul(x, x, x, out=out),
    }
    runs = {
        f"{name} {stopped}": functools.partial(run, write, stopped)
        for name, write in writers.items()
        for stopped in (True, False)
    }
    return variants(fluid, **runs)


@case
def the_last_attr_of_a_shared_parameter_decides(fluid):
    def run(first, last, between=lambda w: None):
        w = scalar(fluid, "w", **first)
        between(w)
        loss = fluid.layers.mean(w + scalar(fluid, "w", **last) + scalar(fluid, "other"))
        fluid.optimizer.SGD(0.1).minimize(loss)
        averaged = fluid.default_main_program().global_block().var("w").do_model_average
        return {"averaged": averaged, **after_a_step(fluid)}

    fields = {
        "trainable": False,
        "learning_rate": 0.1,
        "regularizer": fluid.regularizer.L2Decay(1.0),
        "do_model_average": False,
    }
    clip = fluid.clip.GradientClipByValue(0.1)
    return variants(
        fluid,
        **{f"first {key}": functools.partial(run, {key: fields[key]}, {}) for key in fields},
        **{f"last {key}": functools.partial(run, {}, {key: fields[key]}) for key in fields},
        clipped=lambda: run({}, {}, lambda w: fluid.clip.set_gradient_clip(clip)),
        stopped=lambda: run({}, {}, lambda w: setattr(w, "stop_gradient", True)),
    )


@case
def a_cell_stays_frozen_when_called_again(fluid):
    cell, x = fluid.layers.GRUCell(2), fluid.data("x", [-1, 2], "float32")
    cell(x, x)
    fluid.default_main_program().all_parameters()[0].trainable = False
    cell(x, x)
    return {"trainable": sum(p.trainable for p in fluid.default_main_program().all_parameters())}
