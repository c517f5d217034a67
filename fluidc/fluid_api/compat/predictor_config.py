"""AnalysisConfig and NativeConfig: where a predictor's model is."""

import copy
import os
from dataclasses import dataclass
from typing import Any

from fluidc.errors import UnsupportedError
from fluidc.fluid_api.compat.engine_settings import PaddlePassBuilder, Precision
from fluidc.fluid_api.compat.unsupported import GPU, INT8, TOOLS, stand_in
from fluidc.fluid_api.io.folders import PathLike
from fluidc.fluid_api.io.inference import (
    Model,
    model_from_memory,
    read_model,
    read_parameters,
    read_program,
)
from fluidc.fluid_api.io.snapshots import read_folder


class AnalysisConfig:
    """Says where a predictor's model is.

    The methods for logging, profiling, passes, memory, MKL-DNN and threads have no effect; their
    getters say what was asked.

    Args:
        model: A model's folder, its program file, or another config to copy.
        params_file: With a program file, the combined file of the parameters.
    """

    Precision = Precision
    Float32, Int8, Half = Precision

    def __init__(
        self, model: "PathLike | AnalysisConfig" = "", params_file: PathLike | None = None
    ) -> None:
        self._folder = self._program_file = self._params_file = ""
        self._buffers: tuple[bytes, bytes] | None = None
        self._by_name = False
        self._hints: dict[str, Any] = {}
        if isinstance(model, AnalysisConfig):
            self.__dict__.update(model.__dict__, _hints=copy.deepcopy(model._hints))
        else:
            self.set_model(model, params_file)

    def set_model(self, model: PathLike, params_file: PathLike | None = None) -> None:
        self._folder = os.fspath(model) if params_file is None else ""
        self._program_file = "" if params_file is None else os.fspath(model)
        self._params_file, self._buffers = os.fspath(params_file or ""), None

    def set_prog_file(self, path: PathLike) -> None:
        self._program_file = os.fspath(path)

    def set_params_file(self, path: PathLike) -> None:
        self._params_file = os.fspath(path)

    def set_model_buffer(
        self, program: bytes, program_size: int, params: bytes, params_size: int
    ) -> None:
        """Take the contents of the two files instead of their paths."""
        self._buffers = bytes(program[:program_size]), bytes(params[:params_size])

    def model_dir(self) -> str:
        return self._folder

    def prog_file(self) -> str:
        return self._program_file

    def params_file(self) -> str:
        return self._params_file

    def model_from_memory(self) -> bool:
        return self._buffers is not None

    def switch_specify_input_names(self, x: bool = True) -> None:
        """Match the tensors given to `run` with the feeds by name, not by position."""
        self._by_name = bool(x)

    def specify_input_name(self) -> bool:
        return self._by_name

    def to_native_config(self) -> "NativeConfig":
        """The same paths, in the other kind of config."""
        if self.model_from_memory():
            raise UnsupportedError("a NativeConfig names files; keep this config for a buffer")
        native = NativeConfig(self._folder, self._program_file, self._params_file, self._by_name)
        native.fraction_of_gpu_memory = 0.0
        native.set_cpu_math_library_num_threads(self.cpu_math_library_num_threads())
        return native

    def _read(self) -> Model:
        if self._buffers is not None:
            return model_from_memory(*self._buffers)
        if not self._folder and not self._program_file:
            raise ValueError("the config names no model: call set_model, or set its model_dir")
        folder, program_name = os.path.split(
            self._program_file or os.path.join(self._folder, "__model__")
        )
        params_folder, params_name = os.path.split(self._params_file)
        if not params_name or params_folder == folder:
            return read_model(folder, program_name, params_name or None)
        program = read_folder(folder, lambda files: read_program(files, program_name))
        return read_folder(
            params_folder, lambda files: read_parameters(files, program, params_name)
        )

    enable_use_gpu = stand_in("enable_use_gpu", GPU)
    enable_tensorrt_engine = stand_in("enable_tensorrt_engine", GPU)
    enable_lite_engine = stand_in("enable_lite_engine", TOOLS)
    enable_quantizer = stand_in("enable_quantizer", INT8)
    quantizer_config = stand_in("quantizer_config", INT8)

    def use_gpu(self) -> bool:
        return False

    tensorrt_engine_enabled = lite_engine_enabled = use_gpu

    def gpu_device_id(self) -> int:
        return 0

    def fraction_of_gpu_memory_for_pool(self) -> float:
        return 0.0

    def memory_pool_init_size_mb(self) -> int:
        """Paddle's default. There is no pool."""
        return 100

    # The rest tunes Paddle's engine and cannot change a result. The getters say what was asked.

    def disable_glog_info(self) -> None:
        self._hints["quiet"] = True

    def glog_info_disabled(self) -> bool:
        return self._hints.get("quiet", False)

    def switch_ir_optim(self, x: bool = True) -> None:
        self._hints["ir_optim"] = x

    def ir_optim(self) -> bool:
        return self._hints.get("ir_optim", True)

    def switch_use_feed_fetch_ops(self, x: bool = True) -> None:
        self._hints["feed_fetch_ops"] = x

    def use_feed_fetch_ops_enabled(self) -> bool:
        return self._hints.get("feed_fetch_ops", True)

    def enable_mkldnn(self) -> None:
        self._hints["mkldnn"] = True

    def mkldnn_enabled(self) -> bool:
        return self._hints.get("mkldnn", False)

    def set_cpu_math_library_num_threads(self, count: int) -> None:
        self._hints["threads"] = count

    def cpu_math_library_num_threads(self) -> int:
        return self._hints.get("threads", 1)

    def pass_builder(self) -> PaddlePassBuilder:
        return self._hints.setdefault("passes", PaddlePassBuilder())

    def delete_pass(self, name: str) -> None:
        self.pass_builder().delete_pass(name)

    def _ignore(self, *arguments: Any, **named: Any) -> None:
        pass

    disable_gpu = enable_memory_optim = switch_ir_debug = enable_profile = _ignore
    set_mkldnn_cache_capacity = set_mkldnn_op = set_optim_cache_dir = _ignore
    set_trt_dynamic_shape_info = _ignore


@dataclass
class NativeConfig:
    """Says where a predictor's model is, in attributes.

    Args:
        model_dir: A model's folder.
        prog_file, param_file: Or else its program file, and the combined file of its parameters.
        specify_input_name: Match the tensors given to `run` with the feeds by name.
        use_gpu: Only False is supported.
        device, fraction_of_gpu_memory: They concern only a GPU.
    """

    model_dir: PathLike = ""
    prog_file: PathLike = ""
    param_file: PathLike = ""
    specify_input_name: bool = False
    use_gpu: bool = False
    device: int = 0
    fraction_of_gpu_memory: float = -1.0
    _threads = 1

    def set_cpu_math_library_num_threads(self, count: int) -> None:
        """A hint without effect."""
        self._threads = count

    def cpu_math_library_num_threads(self) -> int:
        return self._threads

    def _as_analysis_config(self) -> AnalysisConfig:
        if self.use_gpu:
            raise UnsupportedError(f"use_gpu=True is unsupported: {GPU}")
        config = AnalysisConfig(self.model_dir)
        config.set_prog_file(self.prog_file)
        config.set_params_file(self.param_file)
        config.switch_specify_input_names(self.specify_input_name)
        return config
