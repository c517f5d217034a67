"""Every name that 28 published Fluid programs use, reached the way that they reach it."""

import functools
import importlib
import pickle
import subprocess
import sys
from types import ModuleType

import numpy as np
import pytest

import fluidc
from fluidc.errors import UnsupportedError
from fluidc.fluid_api.execution import flags

IN_USE = {
    "paddle": "batch reader.shuffle __version__ version.commit enable_static",
    "paddle.fluid": """CPUPlace data Executor default_main_program embedding default_startup_program
        ParamAttr program_guard Program scope_guard load require_version save DataFeeder
        is_compiled_with_cuda LoDTensor cpu_places global_scope ParallelExecutor Scope
        create_lod_tensor ExecutionStrategy CompiledProgram Tensor BuildStrategy
        create_random_int_lodtensor one_hot learning_rate_decay.noam_decay
        Executor.run Program.random_seed Program.clone Program.global_block Program.all_parameters
        Program.list_vars LoDTensor.set LoDTensor.set_lod LoDTensor.lod
        LoDTensor.recursive_sequence_lengths Scope.var Scope.find_var
        CompiledProgram.with_data_parallel ParallelExecutor.run DataFeeder.feed
        DataFeeder.feed_parallel ExecutionStrategy.num_threads
        ExecutionStrategy.num_iteration_per_drop_scope BuildStrategy.enable_auto_fusion
        BuildStrategy.enable_inplace BuildStrategy.fuse_all_optimizer_ops
        BuildStrategy.fuse_all_reduce_ops""",
    "paddle.fluid.layers": """fc concat mean dynamic_gru cross_entropy reduce_sum squeeze accuracy
        dropout elementwise_add reduce_mean softmax_with_cross_entropy create_parameter matmul
        reshape sequence_pool shape dynamic_lstm embedding sequence_last_step sigmoid softmax
        crf_decoding data transpose cos_sim exponential_decay fill_constant linear_chain_crf
        sequence_mask sequence_unpad unsqueeze BeamSearchDecoder chunk_eval create_global_var
        dynamic_decode dynamic_lstmp elementwise_max elementwise_mul elementwise_sub expand rnn
        RNNCell sigmoid_cross_entropy_with_logits slice split square_error_cost tanh assign cast
        create_tensor LSTMCell scale sequence_pad sequence_reshape sums auc bilinear_tensor_product
        bpr_loss ceil clip cumsum exp gather_nd gaussian_random_batch_size_like gru_unit GRUCell
        one_hot piecewise_decay relu sampled_softmax_with_cross_entropy sampling_id
        sequence_expand_as sequence_reverse softsign square stack thresholded_relu conv2d pool2d
        batch_norm DynamicRNN While array_read create_array sequence_expand sequence_softmax warpctc
        ctc_greedy_decoder beam_search beam_search_decode topk lod_reset array_write increment
        is_empty logical_and logical_not log gather layer_norm label_smooth while_loop
        utils.map_structure RNNCell.state_shape RNNCell.get_initial_states
        BeamSearchDecoder.tile_beam_merge_with_batch StaticRNN.step StaticRNN.step_input
        StaticRNN.memory StaticRNN.update_memory StaticRNN.step_output""",
    "paddle.fluid.io": """save_inference_model DataLoader.from_generator load_inference_model batch
        shuffle is_persistable load_vars load_persistables save_persistables load load_params save
        save_params PyReader.decorate_sample_list_generator PyReader.set_sample_list_generator
        PyReader.set_batch_generator PyReader.start PyReader.reset""",
    "paddle.fluid.unique_name": "guard",
    "paddle.fluid.optimizer": """Adam.minimize SGD Adagrad AdamOptimizer AdagradOptimizer
        RMSPropOptimizer SGDOptimizer Momentum Adadelta ModelAverage""",
    "paddle.fluid.initializer": """Constant Uniform NormalInitializer TruncatedNormal
        UniformInitializer Xavier Normal XavierInitializer""",
    "paddle.fluid.core": """Scope EOFException is_compiled_with_cuda CPUPlace LoDTensor PaddleTensor
        create_paddle_predictor AnalysisConfig.disable_glog_info""",
    "paddle.fluid.core_avx": "AnalysisConfig NativeConfig PaddleTensor create_paddle_predictor",
    "paddle.fluid.dataloader.dataloader_iter": "default_collate_fn",
    "paddle.fluid.nets": "sequence_conv_pool img_conv_group",
    "paddle.fluid.log_helper": "get_logger",
    "paddle.fluid.wrapped_decorator": "signature_safe_contextmanager wrap_decorator",
    "paddle.fluid.regularizer": "L2DecayRegularizer L2Decay",
    "paddle.fluid.clip": "GradientClipByGlobalNorm set_gradient_clip GradientClipByValue",
    "paddle.fluid.compiler": "CompiledProgram BuildStrategy",
    "paddle.fluid.executor": "Executor global_scope",
    "paddle.fluid.profiler": "profiler reset_profiler start_profiler stop_profiler",
    "paddle.fluid.contrib": "memory_usage",
    "paddle.fluid.contrib.layers": "basic_lstm BasicLSTMUnit",
    "paddle.fluid.metrics": "ChunkEvaluator Auc",
    "paddle.fluid.layers.control_flow": "less_than StaticRNN",
    "paddle.fluid.layers.tensor": "cast",
    "paddle.fluid.layers.io": "data",
    "paddle.fluid.framework": "Parameter default_startup_program Program program_guard",
    "paddle.fluid.layers.nn": """cos_sim elementwise_add elementwise_max elementwise_sub mean
        reduce_max reduce_sum""",
    "paddle.fluid.layers.learning_rate_scheduler": "noam_decay",
    "paddle.fluid.param_attr": "ParamAttr",
    "paddle.fluid.parallel_executor": "ExecutionStrategy",
}
REFUSED = {
    "paddle.fluid": """CUDAPlace cuda_places core.get_cuda_device_count core.CUDAPlace
        core.AnalysisConfig.enable_use_gpu DistributeTranspiler DistributeTranspilerConfig
        dygraph.guard Layer save_dygraph load_dygraph""",
    "paddle.fluid.layers": "conv3d image_resize nn.lrn detection.yolo_box",
    "paddle.fluid.optimizer": "DGCMomentumOptimizer",
    "paddle.fluid.contrib.layers.nn": "tdm_child",
    "paddle.fluid.layers.device": "get_places",
    "paddle.fluid.trainer_desc": "MultiTrainer",
    "paddle.fluid.contrib": "HDFSClient tree_conv",
    "paddle.fluid.core_avx": "MkldnnQuantizerConfig AnalysisConfig.enable_quantizer",
    "paddle.fluid.dygraph.base": "to_variable",
    "paddle.fluid.dygraph.nn": "Embedding",
    "paddle.dataset.conll05": "get_dict get_embedding test",
    "paddle.dataset": """imdb.test imdb.train imdb.word_dict imikolov.build_dict imikolov.test
        imikolov.train movielens.age_table movielens.get_movie_title_dict movielens.max_job_id
        movielens.max_movie_id movielens.max_user_id movielens.movie_categories movielens.movie_info
        movielens.test movielens.train uci_housing.test uci_housing.train wmt16.get_dict wmt16.test
        wmt16.train image.load_image""",
}


@pytest.fixture
def paddle(monkeypatch):
    monkeypatch.setattr(flags, "options", flags.options)
    fluidc.install_as_paddle()
    yield sys.modules["paddle"]
    for name in [name for name in sys.modules if name.partition(".")[0] == "paddle"]:
        del sys.modules[name]


def follow(start, path):
    return functools.reduce(getattr, path.split("."), start)


@pytest.mark.parametrize("path", IN_USE)
def test_names_in_use_are_real(paddle, path):
    module = importlib.import_module(path)
    for name in IN_USE[path].split():
        found = follow(module, name)
        assert found is follow(paddle, f"{path}.{name}".removeprefix("paddle."))
        assert not (found.__doc__ or "").startswith("Unsupported"), name
    if path.startswith("paddle.fluid"):
        assert importlib.import_module(path.replace("paddle.fluid", "fluidc")) is module


@pytest.mark.parametrize("path", REFUSED)
def test_unsupported_names_can_be_mentioned_but_not_called(paddle, path):
    for name in REFUSED[path].split():
        found = follow(importlib.import_module(path), name)
        with pytest.raises(UnsupportedError, match=f"{name.split('.')[-1]} is unsupported"):
            found(0)


def test_functions_that_share_a_module_s_name_stay_functions(paddle):
    assert importlib.import_module("paddle.fluid.layers.rnn").GRUCell is fluidc.layers.GRUCell
    assert callable(fluidc.layers.rnn) and callable(fluidc.data)


def test_modules_have_what_fluid_imports_into_them():
    assert fluidc.io.Parameter is fluidc.framework.Parameter and fluidc.layers.core is fluidc.core
    assert fluidc.layers.nn.LayerHelper is fluidc.layer_helper.LayerHelper
    assert fluidc.InMemoryDataset is fluidc.dataset.InMemoryDataset
    assert not hasattr(fluidc.layers, "nothing")


def test_a_star_import_hides_no_builtin():
    exec("from fluidc.layers.nn import *", names := {})
    assert names["fc"] is fluidc.layers.fc and "range" not in names


def test_installing_twice_is_harmless_and_another_paddle_is_refused(paddle, monkeypatch):
    fluidc.install_as_paddle()
    assert sys.modules["paddle"] is paddle and paddle.__version__ > "1.6.1"
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="already imported"):
        patch.setitem(sys.modules, "paddle", ModuleType("paddle"))
        fluidc.install_as_paddle()


def test_old_scripts_can_format_a_loss(paddle):
    loss = fluidc.layers.fill_constant([1], "float32", 2.5)
    (value,) = fluidc.Executor().run(fetch_list=[loss])
    assert (float(value), int(value * 2), value.shape) == (2.5, 5, (1,))
    assert repr(value) == repr(np.array([2.5], "float32")) and type(value.mean()) is np.float32
    assert type(pickle.loads(pickle.dumps(value))) is np.ndarray


def test_data_is_the_function_although_a_package_has_its_name():
    script = """
import fluidc
fluidc.install_as_paddle()
import fluidc.fluid_api.data.workers
import paddle.fluid.data
from paddle.fluid.data import data
from paddle.fluid.layers.io import py_reader
assert data is fluidc.data is paddle.fluid.data
assert data("x", [2]).shape == (2,) and py_reader is fluidc.layers.py_reader
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_helper_has_one_input_as_in_fluid():
    inputs = [fluidc.data("x", [2]), fluidc.data("y", [2])]
    with pytest.raises(ValueError, match="multiple_input"):
        fluidc.layer_helper.LayerHelper("mine", input=inputs).input()
    assert fluidc.layer_helper.LayerHelper("mine", input=inputs[:1]).input() is inputs[0]
