"""Paddle's predictor: a loaded inference model with a scope of its own."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from fluidc.errors import UnsupportedError
from fluidc.fluid_api.compat.predictor_config import AnalysisConfig, NativeConfig
from fluidc.fluid_api.compat.predictor_tensors import PaddleTensor
from fluidc.fluid_api.compat.unsupported import INT8, TOOLS, stand_in
from fluidc.fluid_api.compat.zero_copy import ZeroCopyTensor
from fluidc.fluid_api.execution import flags
from fluidc.fluid_api.execution.executor import plan_for
from fluidc.fluid_api.execution.plan import Plan
from fluidc.fluid_api.execution.scope import Scope
from fluidc.fluid_api.execution.tensor import LoDTensor
from fluidc.fluid_api.io import variables
from fluidc.fluid_api.io.folders import PathLike, write_files
from fluidc.fluid_api.programs.pickling import Versioned
from fluidc.fluid_api.programs.program import Program
from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ops.values import Array, Lod


class AnalysisPredictor(Versioned):
    """A loaded model. Any number of threads can share it."""

    _STORED = ("_program", "_feeds", "_targets", "_by_name", "_scope", "_inputs", "_outputs")
    _TRANSIENT = ("_compiled",)
    _compiled: tuple[flags.Options, Plan] | None = None

    Config = NativeConfig

    def __init__(self, config: AnalysisConfig | NativeConfig) -> None:
        if isinstance(config, NativeConfig):
            config = config._as_analysis_config()
        if not isinstance(config, AnalysisConfig):
            raise TypeError(f"config must be an AnalysisConfig, but is a {type(config).__name__}")
        self._program, feeds, self._targets, tensors = config._read()
        self._feeds, self._by_name = tuple(feeds), config.specify_input_name()
        block = self._program.global_block()
        if any(block.var(name).type != VarType.LOD_TENSOR for name in feeds + self._targets):
            raise UnsupportedError("a predictor takes and returns tensors, not tensor arrays")
        for name in feeds:
            # Unlike the Executor, Paddle's predictor takes any shape that the operators do.
            block.var(name).need_check_feed = False
        self._scope = Scope()
        variables.assign(tensors, self._scope)
        self._make_handles()
        self._plan()

    def _make_handles(self) -> None:
        self._outputs = {name: ZeroCopyTensor() for name in self._targets}
        outputs = list(self._outputs.values())
        self._inputs = {name: ZeroCopyTensor(outputs) for name in self._feeds}

    def _plan(self) -> Plan:
        compiled, options = self._compiled, flags.options
        if compiled is None or compiled[0] is not options:
            plan = plan_for(self._program, self._feeds, self._targets, False)
            self._compiled = compiled = options, plan
        return compiled[1]

    def _compute(self, feed: Mapping[str, Any]) -> tuple[list[Array], list[Lod]]:
        arrays, lods = self._plan().run(feed, self._scope, 0)
        for name, array, lod in zip(self._targets, arrays, lods, strict=True):
            self._outputs[name]._put(LoDTensor.wrapping(array, lod))
        return arrays, lods

    def run(self, inputs: Sequence[PaddleTensor]) -> list[PaddleTensor]:
        """The model's outputs for one tensor per input, in the order of `get_input_names()`.

        The tensors of `get_output_tensor` hold them too.
        """
        if len(inputs) != len(self._feeds):
            raise ValueError(f"the model takes {list(self._feeds)}, but got {len(inputs)} tensors")
        feed = {}
        for name, tensor in zip(self._feeds, inputs, strict=True):
            if not isinstance(tensor, PaddleTensor):
                raise TypeError(f"the input '{name}' must be a PaddleTensor, but is {tensor!r:.60}")
            feed[tensor.name if self._by_name else name] = tensor._as_feed()
        if self._by_name and feed.keys() != self._inputs.keys():
            raise ValueError(f"the model takes {list(self._feeds)}, but got {list(feed)}")
        return list(map(PaddleTensor._of_result, *self._compute(feed), self._targets))

    def zero_copy_run(self) -> bool:
        """Compute the tensors of `get_output_tensor` from those of `get_input_tensor`."""
        feed = {name: handle._take_input() for name, handle in self._inputs.items()}
        for name, tensor in feed.items():
            if tensor.array is None:
                raise ValueError(f"the input '{name}' has no values: call its copy_from_cpu")
        self._compute(feed)
        return True

    def get_input_names(self) -> list[str]:
        """The names of the model's inputs, in order."""
        return list(self._feeds)

    def get_output_names(self) -> list[str]:
        """The names of the model's outputs, in order."""
        return list(self._targets)

    def get_input_tensor(self, name: str) -> ZeroCopyTensor:
        """The `ZeroCopyTensor` from which `zero_copy_run` reads this input."""
        return _handle(self._inputs, name, "input")

    def get_output_tensor(self, name: str) -> ZeroCopyTensor:
        """The `ZeroCopyTensor` to which each run writes this output."""
        return _handle(self._outputs, name, "output")

    def get_input_tensor_shape(self) -> dict[str, list[int]]:
        """The declared shape of each input."""
        return {name: list(self._program.global_block().var(name).shape) for name in self._feeds}

    def program(self) -> Program:
        return self._program

    def scope(self) -> Scope:
        return self._scope

    def get_serialized_program(self) -> bytes:
        return self._program.serialize_to_string()

    def clone(self) -> "AnalysisPredictor":
        """A predictor with its own scope. Parameters that no run changes are not copied."""
        twin, changing = copy.copy(self), self._plan().stores
        twin._scope = Scope()
        for name, tensor in list(self._scope.tensors.items()):
            twin._scope.tensors[name] = (
                copy.copy(tensor) if name in changing else tensor.sharing_values()
            )
        twin._make_handles()
        return twin

    def SaveOptimModel(self, dir: PathLike) -> None:
        """Save the model as the files `model` and `params`. It is optimized anew when loaded."""
        saved = variables.get_program_persistable_vars(self._program)
        files = variables.tensor_writers(variables.current_values(saved, self._scope), "params")
        description = self.get_serialized_program()
        write_files(dir, {**files, "model": lambda file: file.write(description)})

    def _already_done(self, scope: Scope | None = None) -> None:
        """Does nothing: a predictor is ready once it is made."""

    prepare_argument = prepare_feed_fetch = _already_done
    optimize_inference_program = create_feed_fetch_var = _already_done
    init = stand_in("init", "a predictor is ready once it is made, in a scope of its own")
    analysis_argument = stand_in("analysis_argument", TOOLS)
    mkldnn_quantize = stand_in("mkldnn_quantize", INT8)


def _handle(handles: dict[str, ZeroCopyTensor], name: str, kind: str) -> ZeroCopyTensor:
    if name not in handles:
        raise ValueError(f"the model has no {kind} '{name}', only {list(handles)}")
    return handles[name]


def create_paddle_predictor(config: AnalysisConfig | NativeConfig) -> AnalysisPredictor:
    """Load the model that `config` names."""
    return AnalysisPredictor(config)
