"""The predictor's other ways in, models in memory, and small helpers around programs."""

import os
from pathlib import Path

import numpy as np
from files_common import predict, predictor, run_loaded
from harness import case, fetch, floats, ints, lod, parameters, rejects, start


def export_tagger(fluid, **options):
    words = fluid.layers.embedding(fluid.data("words", [-1, 1], "int64", lod_level=1), [8, 3])
    scores = fluid.layers.fc(words, 2)
    names = fluid.io.save_inference_model("model", ["words"], [scores], start(fluid), **options)
    return names, lod(fluid, ints("words", (5, 1), 8), [2, 3])


@case
def zero_copy_tensors(fluid):
    names, words = export_tagger(fluid)
    config = fluid.core.AnalysisConfig("model")
    config.disable_glog_info()
    config.switch_use_feed_fetch_ops(False)
    engine = fluid.core.create_paddle_predictor(config)
    given = engine.get_input_tensor("words")
    given.copy_from_cpu(np.array(words))
    given.set_lod(words.lod())
    engine.zero_copy_run()
    taken = engine.get_output_tensor(engine.get_output_names()[0])
    return {
        "names": [names, engine.get_output_names()],
        "declared": engine.get_input_tensor_shape(),
        "form": [taken.shape(), taken.lod(), int(taken.type())],
        "scores": taken.copy_to_cpu(),
    }


@case
def run_fills_the_output_tensors(fluid):
    _, words = export_tagger(fluid)
    engine = predictor(fluid, "model")
    taken = engine.get_output_tensor(engine.get_output_names()[0])
    predict(fluid, engine, words)
    return {"lod": taken.lod(), "scores": taken.copy_to_cpu()}


@case
def a_native_config_names_the_same_model(fluid):
    _, words = export_tagger(fluid, model_filename="program", params_filename="params")
    native = fluid.core.AnalysisConfig("model/program", "model/params").to_native_config()
    names = (
        "device fraction_of_gpu_memory model_dir param_file prog_file specify_input_name use_gpu"
    )
    results = predict(fluid, fluid.core.create_paddle_predictor(native), words)
    return dict(results, settings=[getattr(native, name) for name in names.split()])


@case
def a_predictor_saves_its_model(fluid):
    _, words = export_tagger(fluid)
    os.mkdir("saved")
    predictor(fluid, "model").SaveOptimModel("saved")
    config = fluid.core.AnalysisConfig("saved/model", "saved/params")
    config.disable_glog_info()
    return predict(fluid, fluid.core.create_paddle_predictor(config), words)


@case
def public_members(fluid):
    """Paddle's, which fluidc must have too."""
    members = {
        "AnalysisConfig": "Float32 Half Int8 Precision enable_lite_engine enable_profile "
        "enable_quantizer pass_builder quantizer_config set_trt_dynamic_shape_info",
        "AnalysisPredictor": "Config analysis_argument create_feed_fetch_var init mkldnn_quantize "
        "optimize_inference_program prepare_argument prepare_feed_fetch",
    }
    results = {
        owner: [name for name in dir(getattr(fluid.core, owner)) if name in names.split()]
        for owner, names in members.items()
    }
    getters = "fraction_of_gpu_memory_for_pool gpu_device_id lite_engine_enabled"
    config = fluid.core.AnalysisConfig("")
    results["getters"] = [getattr(config, name)() for name in getters.split()]
    results["numbers"] = [int(config.Half), config.memory_pool_init_size_mb()]
    return results


@case
def a_tensor_is_filled_in_after_it_is_made(fluid):
    export_tagger(fluid)
    tensor = fluid.core.PaddleTensor()
    tensor.data = fluid.core.PaddleBuf(ints("words", (4,), 8))
    tensor.shape, tensor.lod, tensor.dtype = [4, 1], [[0, 4]], fluid.core.PaddleDType.INT64
    (out,) = predictor(fluid, "model").clone().run([tensor])
    return {
        "form": [out.name, out.shape, out.lod, out.data.length(), int(out.dtype)],
        "scores": np.array(out.data.float_data()),
    }


@case
def inputs_are_matched_by_name_on_request(fluid):
    difference = fluid.data("a", [-1, 2]) - fluid.data("b", [-1, 2])
    fluid.io.save_inference_model("model", ["a", "b"], [difference], start(fluid))
    tensors = [fluid.core.PaddleTensor(floats(name, (1, 2)), name) for name in "ba"]
    results = {}
    for by_name in (False, True):
        config = fluid.core.AnalysisConfig("model")
        config.disable_glog_info()
        config.switch_specify_input_names(by_name)
        engine = fluid.core.create_paddle_predictor(config)
        results[f"by_name={by_name}"] = np.array(engine.run(tensors)[0].as_ndarray())
    return results


@case
def a_model_loads_from_memory(fluid):
    _, words = export_tagger(fluid, params_filename="params")
    program, params = Path("model/__model__").read_bytes(), Path("model/params").read_bytes()
    config = fluid.core.AnalysisConfig("")
    config.disable_glog_info()
    config.set_model_buffer(program, len(program), params, len(params))
    results = predict(fluid, fluid.core.create_paddle_predictor(config), words)
    exe = start(fluid, scale=0.1)
    loaded, _, targets = fluid.io.load_inference_model(None, exe, program, params)
    return dict(results, **fetch(exe, {"words": words}, {"scores": targets[0]}, loaded))


@case
def parameters_are_saved_to_memory(fluid):
    export_tagger(fluid)
    saved = fluid.io.save_params(start(fluid), None)
    fluid.io.load_params(start(fluid, scale=0.1), None, filename=saved)
    return dict(parameters(fluid), saved=np.frombuffer(saved, "uint8"))


@case
def only_the_program_is_saved(fluid):
    export_tagger(fluid, program_only=True)
    pruned = sorted(os.listdir("model"))
    export_tagger(fluid, export_for_deployment=False)
    return {"pruned": pruned, "whole": sorted(os.listdir("model"))}


@case
def a_branch_survives_export(fluid):
    layers, x = fluid.layers, fluid.data("x", [-1, 2])
    is_negative = layers.reduce_sum(x) < layers.zeros([1], "float32")
    out = layers.cond(is_negative, lambda: layers.fc(x, 2), lambda: x * 3)
    fluid.io.save_inference_model("model", ["x"], [out], start(fluid))
    feeds = {"negative": floats("x", (2, 2), -2, -1), "positive": floats("x", (2, 2), 1, 2)}
    return {name: run_loaded(fluid, "model", {"x": x})["out0"] for name, x in feeds.items()}


@case
def a_training_program_survives_serialisation(fluid):
    loss = fluid.layers.mean(fluid.layers.square(fluid.layers.fc(fluid.data("x", [-1, 3]), 2)))
    fluid.optimizer.Momentum(0.1, 0.9).minimize(loss)
    twin = fluid.Program.parse_from_string(fluid.default_main_program().desc.serialize_to_string())
    exe, feed = start(fluid), {"x": floats("x", (4, 3))}
    return {"losses": np.array([exe.run(twin, feed, [loss.name])[0] for _ in range(3)])}


@case
def a_layer_is_written_with_layer_helper(fluid):
    helper = fluid.layer_helper.LayerHelper("dense", act="tanh")
    weight = helper.create_parameter(helper.param_attr, [3, 2], "float32")
    product = helper.create_variable_for_type_inference("float32")
    inputs = {"X": fluid.data("x", [-1, 3]), "Y": weight}
    helper.append_op(type="mul", inputs=inputs, outputs={"Out": product})
    out = helper.append_activation(helper.append_bias_op(product))
    results = fetch(start(fluid), {"x": floats("x", (2, 3))}, {"out": out})
    return dict(results, shape=out.shape, **parameters(fluid))


@case
def memory_usage_adds_up_the_results(fluid):
    fluid.layers.fc(fluid.data("x", [-1, 3]), 100, act="relu")
    lower, upper, unit = fluid.contrib.memory_usage(fluid.default_main_program(), 32)
    return {"range": np.array([lower, upper]), "unit": unit}


@rejects("spare")
def exporting_a_feed_that_the_targets_do_not_use(fluid):
    x, _ = fluid.data("x", [-1, 2]), fluid.data("spare", [-1, 2])
    fluid.io.save_inference_model("model", ["x", "spare"], [x * 2], start(fluid))


@rejects("2.0.0")
def requiring_a_later_version(fluid):
    fluid.require_version("1.6", "1.8.5")
    fluid.require_version("2.0.0")
