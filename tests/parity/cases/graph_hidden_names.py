"""The underscored members and the helpers that published programs call."""

import numpy as np
from harness import case, fetch, floats, parameters, start

FEED = {"x": floats("x", [4, 3])}


def model(fluid):
    hidden = fluid.layers.fc(fluid.data("x", [None, 3]), 2, param_attr="w", bias_attr="b")
    return hidden, fluid.layers.mean(fluid.layers.square(hidden))


@case
def warm_up_and_weight_decay_by_hand(fluid):
    layers, program = fluid.layers, fluid.default_main_program()
    _, loss = model(fluid)
    with program._lr_schedule_guard():
        rate = layers.create_global_var([1], 0.0, "float32", persistable=True, name="rate")
        step = layers.learning_rate_scheduler._decay_step_counter()
        with layers.Switch() as switch:
            with switch.case(step < 2):
                layers.assign(step * 0.1, rate)
            with switch.default():
                layers.assign(layers.polynomial_decay(0.2, 5, 0.0), rate)
    before = {p.name: p * 1.0 for p in program.all_parameters()}
    for copy in before.values():
        copy.stop_gradient = True
    for parameter, gradient in fluid.optimizer.Adam(rate).minimize(loss)[1]:
        with program._optimized_guard([parameter, gradient]), fluid.name_scope("decay"):
            layers.assign(parameter - before[parameter.name] * 0.1 * rate, parameter)
    testing, exe, rates = program.clone(for_test=True), start(fluid), []
    for _ in range(4):
        rates.append(exe.run(feed=FEED, fetch_list=[rate])[0])
        exe.run(testing, feed=FEED, fetch_list=[loss])
    return dict(parameters(fluid), rates=np.array(rates))


@case
def clipping_and_regularizing_by_hand(fluid):
    pairs = fluid.backward.append_backward(model(fluid)[1])
    fluid.clip.set_gradient_clip(fluid.clip.GradientClipByGlobalNorm(0.01))
    pairs = fluid.clip.append_gradient_clip_ops(pairs)
    pairs = fluid.regularizer.append_regularization_ops(pairs, fluid.regularizer.L1Decay(0.5))
    return fetch(start(fluid), FEED, {p.name: gradient for p, gradient in pairs})


@case
def pruning(fluid):
    hidden, loss = model(fluid)
    fluid.optimizer.SGD(1.0).minimize(loss)
    program, exe = fluid.default_main_program(), start(fluid)
    whole, tail = program._prune(loss), program._prune_with_input([hidden.name], [loss])
    results = fetch(exe, FEED, {"whole": loss.name}, whole._inference_optimize())
    results.update(fetch(exe, {hidden.name: floats("h", [4, 2])}, {"tail": loss.name}, tail))
    results["operators"] = [op.type for op in tail.global_block().ops]
    return dict(results, **parameters(fluid))


@case
def editing_a_block(fluid):
    x = fluid.data("x", [None, 3])
    doubled = fluid.layers.scale(x, 2.0)
    result = fluid.layers.tanh(doubled)
    block, exe = fluid.default_main_program().global_block(), start(fluid)
    results = fetch(exe, FEED, {"built": result})
    block._rename_var(doubled.name, "doubled")
    doubled.op._set_attr("scale", 3.0)
    results.update(fetch(exe, FEED, {"edited": result, "renamed": "doubled"}))
    block.ops[1]._rename_input("doubled", "x")
    block._remove_op(0)
    block._remove_var("doubled")
    results.update(fetch(exe, FEED, {"cut": result}))
    twin = fluid.Program().global_block()._clone_variable(x)
    results["facts"] = [
        block.ops[0].idx,
        block.ops[0].desc.type(),
        twin.desc.shape(),
        twin.persistable,
    ]
    return results


@case
def name_scopes(fluid):
    x, paths = fluid.data("x", [None, 3]), []
    for _ in range(2):
        with fluid.name_scope("parity"), fluid.name_scope("inner"):
            paths.append(fluid.layers.tanh(x).op.attr("op_namescope"))
    return {"paths": [*paths, fluid.layers.tanh(x).op.attr("op_namescope")]}


@case
def elements_of_a_parameter(fluid):
    hidden, _ = model(fluid)
    exe = start(fluid)
    results = fetch(exe, FEED, {"before": hidden})
    tensor = fluid.global_scope().find_var("w").get_tensor()
    tensor._set_float_element(3, tensor._get_float_element(0) + 1)
    results.update(fetch(exe, FEED, {"after": hidden}))
    return dict(results, dims=tensor._get_dims(), w=fluid.executor._fetch_var("w"))


@case
def two_places_split_a_fixed_shape(fluid):
    doubled = fluid.data("i", [1], "float32") * 2.0
    program = fluid.CompiledProgram(fluid.default_main_program())
    program = program.with_data_parallel(places=fluid.cpu_places(2))
    return fetch(start(fluid), {"i": floats("i", [2])}, {"doubled": doubled}, program)


@case
def a_layer_with_state_from_the_helper(fluid):
    x = fluid.data("x", [None, 3])
    helper = fluid.layer_helper.LayerHelper("mine", input=[x, x * x], param_attr=None)
    parts = [
        fluid.layers.mul(given, helper.create_parameter(attr, [3, 2], "float32"))
        for given, attr in helper.iter_inputs_and_params()
    ]
    declaration = {"shape": [1], "dtype": "float32", "persistable": True}
    total, is_new = helper.create_or_get_global_variable("total", **declaration)
    helper.set_variable_initializer(total, fluid.initializer.Constant(2.0))
    fluid.layers.assign(total + fluid.layers.reduce_sum(fluid.layers.sums(parts)), total)
    exe = start(fluid)
    return {
        "totals": np.array([exe.run(feed=FEED, fetch_list=[total])[0] for _ in range(2)]),
        "new": [is_new, helper.create_or_get_global_variable("total")[1]],
        "shape": list(helper.get_parameter("mine_0.w_1").shape),
    }


@case
def names_that_end_up_in_saved_files(fluid):
    layers, names = fluid.layers, {}
    for name in "first", None:
        reader = layers.py_reader(2, [[-1, 1], [-1, 2]], ["int64", "float32"], name=name)
        names[f"reader {name}"] = [given.name for given in layers.read_file(reader)]
    return names


@case
def a_block_of_convolutions(fluid):
    pooled = fluid.nets.img_conv_group(
        fluid.data("x", [None, 2, 6, 5]),
        [3, 2],
        pool_size=2,
        pool_stride=2,
        conv_padding=[1, 0],
        conv_act="tanh",
        conv_with_batchnorm=[True, False],
        conv_batchnorm_drop_rate=[0, 0.5],
    )
    results = fetch(start(fluid), {"x": floats("x", [2, 2, 6, 5])}, {"pooled": pooled})
    return dict(results, names=sorted(parameters(fluid)))


@case
def shapes_computed_by_true_division(fluid):
    made = {
        "zeros": fluid.layers.zeros([4 / 2, 1], "float32"),
        "filled": fluid.layers.fill_constant([np.float32(3)], "int64", 7),
        "drawn": fluid.layers.gaussian_random([6 / 3], mean=1.0, std=0.0),
    }
    return fetch(start(fluid), {}, made)


@case
def the_kind_of_a_tensor_s_place(fluid):
    model(fluid)
    start(fluid)
    place = fluid.global_scope().find_var("w").get_tensor()._place()
    return {"kind": [place.is_cpu_place(), place.is_gpu_place(), place.is_cuda_pinned_place()]}


@case
def a_rate_is_put_into_the_optimizer_s_map(fluid):
    loss = fluid.layers.mean(fluid.layers.fc(fluid.data("x", [-1, 2]), 1))
    rate, unused = (fluid.layers.create_global_var([1], r, "float32", True) for r in (0.5, 0.1))
    optimizer = fluid.optimizer.SGD(unused)
    optimizer._learning_rate_map[fluid.default_main_program()] = rate
    optimizer.minimize(loss)
    results = fetch(start(fluid), {"x": floats("x", (3, 2))}, {"loss": loss})
    return dict(results, **parameters(fluid))
