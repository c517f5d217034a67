"""Fluid's module paths, such as `fluid.layers.nn`, and `paddle` itself."""

import builtins
import contextlib
import importlib.abc
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from fluidc.fluid_api import contrib, layers
from fluidc.fluid_api.compat import compiler, core, executor, framework, layer_helper, plot, text
from fluidc.fluid_api.compat.framework import PADDLE_VERSION
from fluidc.fluid_api.compat.further_names import add_further_names, get_logger, wrap_decorator
from fluidc.fluid_api.compat.old_spellings import restore_old_spellings
from fluidc.fluid_api.compat.unsupported import (
    DOWNLOADS,
    DYGRAPH,
    IMAGES,
    PADDLE_2,
    SERVERS,
    TOOLS,
    stand_in,
)
from fluidc.fluid_api.data import (
    datasets,
    feeder,
    generators,
    loaders,
    pipes,
    py_readers,
    readers,
    samplers,
)
from fluidc.fluid_api.execution import flags, profiler, tensor
from fluidc.fluid_api.io import load_layer, onnx_files
from fluidc.fluid_api.layers import schedules
from fluidc.fluid_api.optimizers import backward, clip, optimizer, regularizer, weight_decay
from fluidc.fluid_api.params import initializer, param_attr
from fluidc.fluid_api.programs import quirks, unique_name
from fluidc.fluid_api.scores import average, evaluator, metrics
from fluidc.graph_compiler.ops.control import callbacks
from fluidc.graph_compiler.ops.sequence import nesting

# Paths below `fluidc` that are other names for one of its modules.
ALIASES = {
    "average": average,
    "backward": backward,
    "clip": clip,
    "compiler": compiler,
    "contrib.extend_optimizer": weight_decay,
    "contrib.extend_optimizer.extend_optimizer_with_weight_decay": weight_decay,
    "contrib.memory_usage_calc": contrib.memory,
    "contrib.mixed_precision.decorator": contrib.mixed_precision,
    "contrib.mixed_precision.fp16_lists": contrib.mixed_precision,
    "core": core,
    "core_avx": core,
    "core_noavx": core,
    "data_feeder": feeder,
    "dataloader": samplers,
    "dataloader.batch_sampler": samplers,
    "dataloader.dataloader_iter": samplers,
    "dataloader.dataset": samplers,
    "dataset": datasets,
    "evaluator": evaluator,
    "executor": executor,
    "framework": framework,
    "initializer": initializer,
    "layer_helper": layer_helper,
    "layers.learning_rate_scheduler": schedules,
    "learning_rate_decay": schedules,
    "lod_tensor": tensor,
    "metrics": metrics,
    "optimizer": optimizer,
    "parallel_executor": compiler,
    "param_attr": param_attr,
    "profiler": profiler,
    "reader": loaders,
    "regularizer": regularizer,
    "unique_name": unique_name,
}
# Where the modules that older pickles name have gone.
MOVED = {
    "io.feeder": feeder,
    "io.loaders": loaders,
    "io.onnx.export": onnx_files,
    "io.readers": readers,
    "layers.py_readers": py_readers,
    "ops.callbacks": callbacks,
    "ops.nesting": nesting,
    "training.initializer": initializer,
    "training.param_attr": param_attr,
}
# The public paths of the first five, and what older pickles call the others.
PACKAGE_NAMES = {
    "fluid_api.contrib": "contrib",
    "fluid_api.distributed": "distributed",
    "fluid_api.io": "io",
    "fluid_api.layers": "layers",
    "fluid_api.nets": "nets",
    "fluid_api.compat.": "compat.",
    "fluid_api.data.": "data.",
    "fluid_api.execution.": "runtime.",
    "fluid_api.optimizers.": "training.",
    "fluid_api.params.": "params.",
    "fluid_api.programs.": "graph.",
    "fluid_api.scores.": "training.",
    "graph_compiler.dtypes": "graph.dtypes",
    "graph_compiler.roles": "graph.roles",
    "graph_compiler.ops.": "ops.",
    "trainer.": "fitting.",
}
# Paths that offer all of a package's names, since Fluid divided them up in another way.
VIEWS = {
    "": "data executor input",
    "layers": "layers.control_flow layers.io layers.loss layers.metric_op layers.nn layers.ops "
    "layers.rnn layers.sequence_lod layers.tensor",
    "contrib.layers": "contrib.layers.metric_op contrib.layers.nn contrib.layers.rnn_impl",
}
# Modules in which every name is a stand-in, and single names that are.
UNSUPPORTED_MODULES = {
    DYGRAPH: "dygraph dygraph.base dygraph.checkpoint dygraph.layers dygraph.nn dygraph.parallel "
    "dygraph.learning_rate_scheduler dygraph_utils",
    IMAGES: "layers.detection",
    SERVERS: "transpiler transpiler.distribute_transpiler incubate incubate.fleet "
    "incubate.fleet.base incubate.fleet.base.role_maker incubate.fleet.collective "
    "incubate.fleet.parameter_server incubate.fleet.parameter_server.distribute_transpiler "
    "data_feed_desc device_worker distribute_lookup_table layers.collective trainer_desc "
    "trainer_factory",
    TOOLS: "communicator contrib.decoder contrib.quantize contrib.reader "
    "contrib.model_stat contrib.op_frequence contrib.slim contrib.utils debugger "
    "graphviz install_check net_drawer annotations default_scope_funcs layer_helper_base "
    "layers.device layers.layer_function_generator layers.math_op_patch multiprocess_utils op",
}
UNSUPPORTED_NAMES = {
    DYGRAPH: "Layer enable_dygraph load_dygraph save_dygraph",
    SERVERS: "DataFeedDesc DistributeTranspiler DistributeTranspilerConfig",
}
# Below `paddle`, the same for Paddle 1.8's other packages.
UNSUPPORTED_PACKAGES = {
    "check_import_scipy": TOOLS,
    "common_ops_import": TOOLS,
    "complex": DYGRAPH,
    "dataset": DOWNLOADS,
    "distributed": SERVERS,
    "incubate": DYGRAPH,
    "sysconfig": TOOLS,
}
# These cannot even be imported, so that a program which tries Paddle 2 first falls back to Fluid.
_PADDLE_2_NAMES = (
    "amp autograd callbacks framework hub inference io jit linalg metric nn onnx optimizer static "
    "tensor text to_tensor vision Model Tensor"
)
_ALIAS_FOLDER = os.path.join(os.path.dirname(__file__), "alias")
_DATASETS = "cifar common conll05 imdb imikolov mnist movielens sentiment uci_housing wmt14 wmt16"


def register_package_names() -> None:
    """Give each module that has been imported its path in PACKAGE_NAMES as well."""
    for path, module in list(sys.modules.items()):
        for package, other in PACKAGE_NAMES.items():
            if path.startswith(f"fluidc.{package}"):
                sys.modules.setdefault(path.replace(package, other, 1), module)


def register_legacy_paths() -> None:
    """Make every path in the tables importable below `fluidc`."""
    register_package_names()
    for path, module in MOVED.items():
        sys.modules[f"fluidc.{path}"] = module
    # Fluid counts these loaders among the layers, which themselves know nothing of data.
    vars(layers).update({name: getattr(py_readers, name) for name in py_readers.__all__})
    # So it is with the layer that reads a file, and with the optimizers that contrib extends.
    vars(layers)["load"] = load_layer.load
    extend = weight_decay.extend_with_decoupled_weight_decay
    vars(contrib)[extend.__name__] = extend
    for path, module in ALIASES.items():
        _attach(f"fluidc.{path}", module)
    for target, paths in VIEWS.items():
        source = sys.modules[f"fluidc.{target}".rstrip(".")]
        for path in (f"fluidc.{path}" for path in paths.split()):
            module = sys.modules.get(path) or _attach(path, _new_module(path))
            vars(module)["__getattr__"] = _forwarding(source)
    for reason, paths in UNSUPPORTED_MODULES.items():
        for path in paths.split():
            _attach_unsupported(f"fluidc.{path}", reason)
    _attach("fluidc.incubate.data_generator", generators)
    for reason, paths in UNSUPPORTED_NAMES.items():
        for path in paths.split():
            parent, _, name = f"fluidc.{path}".rpartition(".")
            vars(sys.modules[parent]).setdefault(name, stand_in(path, reason))
    helpers: dict[str, dict[str, Any]] = {
        "log_helper": {"get_logger": get_logger},
        "wrapped_decorator": {
            "signature_safe_contextmanager": contextlib.contextmanager,
            "wrap_decorator": wrap_decorator,
        },
    }
    for path, members in helpers.items():
        _attach(f"fluidc.{path}", _new_module(f"fluidc.{path}", **members))
    add_further_names()


def install_as_paddle() -> None:
    """Make `import paddle` and `import paddle.fluid` give fluidc.

    That holds in this process, in its `multiprocessing` children and in datasets' pipe commands.
    """
    fluid = sys.modules["fluidc"]
    if (present := sys.modules.get("paddle")) is not None:
        if getattr(present, "fluid", None) is fluid:
            return
        raise RuntimeError(
            f"another paddle is already imported ({getattr(present, '__file__', None)}); "
            "call fluidc.install_as_paddle() before anything imports it"
        )
    flags.number_arrays = True
    quirks.follow_paddle()
    restore_old_spellings()
    sys.modules["paddle"] = _new_module(
        "paddle",
        __version__=PADDLE_VERSION,
        __getattr__=_refuse_attribute,
        batch=readers.batch,
        enable_static=lambda: None,
        disable_static=stand_in("paddle.disable_static", DYGRAPH),
        in_dynamic_mode=fluid.in_dygraph_mode,
        is_compiled_with_cuda=fluid.is_compiled_with_cuda,
    )
    for path, module in list(sys.modules.items()):
        if path.startswith("fluidc."):
            sys.modules["paddle.fluid" + path.removeprefix("fluidc")] = module
    _attach("paddle.fluid", fluid)
    _attach("paddle.reader", _new_module("paddle.reader", __getattr__=_forwarding(readers)))
    _attach("paddle.reader.decorator", readers)
    _attach("paddle.version", _version_module(fluid.__version__))
    _attach("paddle.batch", _new_module("paddle.batch", batch=readers.batch))
    _attach("paddle.compat", text)
    _attach("paddle.utils", _new_module("paddle.utils", Ploter=plot.Ploter))
    _attach("paddle.utils.plot", plot)
    for name, reason in UNSUPPORTED_PACKAGES.items():
        _attach_unsupported(f"paddle.{name}", reason)
    for name in _DATASETS.split():
        _attach_unsupported(f"paddle.dataset.{name}", DOWNLOADS)
    _attach_unsupported("paddle.dataset.image", IMAGES)
    if _OTHER_MODULES not in sys.meta_path:
        sys.meta_path.insert(0, _OTHER_MODULES)
    # Children that spawn or forkserver starts are given this path, but none of the modules.
    if _ALIAS_FOLDER not in sys.path:
        sys.path.insert(1, _ALIAS_FOLDER)
    pipes.IMPORT_FOLDERS.add(_ALIAS_FOLDER)


def _why_missing(path: str) -> str:
    reason = PADDLE_2 if path.split(".")[1] in _PADDLE_2_NAMES.split() else TOOLS
    return f"{path} is unsupported: {reason}"


def _refuse_attribute(name: str) -> NoReturn:
    raise AttributeError(_why_missing(f"paddle.{name}"))


class _OtherModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers for each module below `paddle` that the tables do not name."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        fluid = getattr(sys.modules.get("paddle"), "fluid", None)
        if not fullname.startswith("paddle.") or fluid is not sys.modules["fluidc"]:
            return None
        parent = sys.modules.get(fullname.rpartition(".")[0])
        reason = getattr(parent, "__unsupported__", None)
        if reason is None:
            raise ModuleNotFoundError(_why_missing(fullname))
        return ModuleSpec(fullname, self, loader_state=reason, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        _make_unsupported(module, module.__spec__.loader_state)


_OTHER_MODULES = _OtherModules()


def _version_module(own_version: str) -> ModuleType:
    major, minor, patch = PADDLE_VERSION.split(".")
    numbers = {"major": major, "minor": minor, "patch": patch, "rc": "0"}
    return _new_module(
        "paddle.version",
        full_version=PADDLE_VERSION,
        commit=f"fluidc-{own_version}",
        show=lambda: print(f"full_version: {PADDLE_VERSION} (fluidc {own_version})"),
        **numbers,
    )


def _new_module(path: str, **members: Any) -> ModuleType:
    module = ModuleType(path)
    vars(module).update(members, __path__=[], __spec__=ModuleSpec(path, None, is_package=True))
    return module


def _attach(path: str, module: ModuleType) -> ModuleType:
    parent, _, name = path.rpartition(".")
    sys.modules[path] = module
    # `layers.rnn` and `data` stay functions, as in Fluid.
    vars(sys.modules[parent]).setdefault(name, module)
    return module


def _forwarding(source: ModuleType) -> Callable[[str], Any]:
    def lookup(name: str) -> Any:
        if name == "__all__":
            # With `import *`, a layer such as `range` must not hide the built-in by surprise.
            public = (n for n, value in vars(source).items() if n[0] != "_" and callable(value))
            return [n for n in public if not hasattr(builtins, n)]
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(source, name)

    return lookup


def _attach_unsupported(path: str, reason: str) -> None:
    _make_unsupported(_attach(path, _new_module(path)), reason)


def _make_unsupported(module: ModuleType, reason: str) -> None:
    def lookup(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(module).setdefault(name, stand_in(f"{module.__name__}.{name}", reason))

    vars(module).update(__getattr__=lookup, __unsupported__=reason)
