"""From a Program, whose variables are overwritten, to a Graph, whose values are not."""

from __future__ import annotations

import itertools
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fluidc.errors import EnforceNotMet, UnsupportedError
from fluidc.fluid_api.programs.program import Block, Operator, Program
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ir.graph import NOTHING, Graph, Node, Value
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.control.branches import branch, select_input
from fluidc.graph_compiler.ops.control.tensor_arrays import write_to_array
from fluidc.graph_compiler.ops.control.whiles import while_loop
from fluidc.graph_compiler.ops.math.scaling import clip
from fluidc.graph_compiler.ops.nn.pooling import pool2d
from fluidc.graph_compiler.ops.registry import OpDef
from fluidc.graph_compiler.ops.tensor.shaping import reshape


@dataclass
class Lowered:
    """`graph` takes the feeds and scope variables that its params name.

    It returns the fetches, and then a new value for each name in `stores`.
    """

    graph: Graph
    fetches: Sequence[str]
    stores: list[str]


def lower(program: Program, feeds: Sequence[str], fetches: Sequence[str]) -> Lowered:
    unknown = {op.type for block in program.blocks for op in block.ops} - set(OPERATORS)
    if unknown := unknown - {"feed", "fetch"}:
        raise UnsupportedError(f"fluidc does not have the operators {', '.join(sorted(unknown))}")
    block = program.global_block()
    root = _BlockLowering(block, None, frozenset(feeds))
    for op in block.ops:
        root.add(op)
    for name in fetches:
        if not block.has_var(name):
            raise ValueError(f"cannot fetch '{name}': the program's global block has no such name")
    written = dict.fromkeys([*(name for name in feeds if block.has_var(name)), *root.written])
    stores = [name for name in written if block.var(name).persistable]
    root.graph.results = [root.read(name) for name in [*fetches, *stores]]
    return Lowered(root.graph, fetches, stores)


def value_for(variable: Variable) -> Value:
    # Fluid has no tensors of rank 0.
    shape = variable.shape or None
    return Value(variable.name, shape, variable.dtype, variable.lod_level, variable.type)


def _attributes(definition: OpDef, op: Operator) -> dict[str, Any]:
    """A model file holds single precision, and a saved model must compute the same."""
    attrs = definition.complete(op.attrs)
    for key, value in attrs.items():
        if isinstance(value, float) and abs(value) < 2**24:
            attrs[key] = float(np.float32(value))
    return attrs


def _is_adaptive_average(op: Operator) -> bool:
    """Fluid spells it as a `pool2d`, though it has no window that slides."""
    is_adaptive = op.definition is pool2d and op.attrs.get("adaptive")
    if not is_adaptive or op.attrs.get("global_pooling"):
        return False
    return op.attrs.get("pooling_type") == "avg" and op.attrs.get("data_format") != "NHWC"


def _lowered_type(op: Operator) -> str:
    if op.definition is clip and (op.inputs.get("Min") or op.inputs.get("Max")):
        return "clip_by_tensors"
    return "adaptive_average" if _is_adaptive_average(op) else op.type


def _error_clips(program: Program) -> dict[str, tuple[float, float]]:
    """The bounds that requests for gradients set on those of intermediate results."""
    requests = [op.attrs for block in program.blocks for op in block.ops if op.requests_gradients]
    return {
        name: (low, high)
        for attrs in requests
        if "clipped" in attrs
        for name, low, high in zip(attrs["clipped"], attrs["lows"], attrs["highs"], strict=True)
    }


class _BlockLowering:
    """Turns one block's operators into nodes, tracking the latest value of each name."""

    def __init__(self, block: Block, parent: _BlockLowering | None, feeds: frozenset[str]) -> None:
        self.block, self.parent, self.feeds = block, parent, feeds
        self.graph = Graph()
        self.latest: dict[str, Value] = {}
        self.versions: defaultdict[str, list[Value]] = defaultdict(list)
        self.written: list[str] = []
        self.set_by_branches: set[Value] = set()
        self.streams: itertools.count[int] = parent.streams if parent else itertools.count()
        self.drawn_shapes: Counter[tuple[int, ...]] = parent.drawn_shapes if parent else Counter()
        self.error_clips: dict[str, tuple[float, float]]
        self.error_clips = parent.error_clips if parent else _error_clips(block.program)

    def read(self, name: str, may_be_unset: bool = False) -> Value:
        if name in self.latest:
            return self.latest[name]
        if self.parent is not None and name not in self.block.vars:
            return self.parent.read(name, may_be_unset)
        variable = self.block.var(name)
        is_given = name in self.feeds or variable.persistable or variable.is_data
        if variable.type == VarType.LOD_TENSOR_ARRAY and not (is_given and name in self.feeds):
            self.graph.nodes.append(Node(OPERATORS["empty_array"], {}, {"Out": [self.bind(name)]}))
        elif self.parent is not None and self.block.program.global_block().has_var(name):
            return self.parent.read(name, may_be_unset)
        elif self.parent is not None or (may_be_unset and not is_given):
            return NOTHING
        else:
            self.graph.params.append(self.bind(name))
            self.latest[name].is_weight = variable.persistable and name not in self.feeds
        return self.latest[name]

    def bind(self, name: str) -> Value:
        self.latest[name] = value = value_for(self.block.visible_var(name))
        self.versions[name].append(value)
        return value

    def write(self, name: str) -> Value:
        self.written.append(name)
        return self.bind(name)

    def read_all(self, names: Iterable[str], may_be_unset: bool = False) -> list[Value]:
        return [self.read(name, may_be_unset) for name in names]

    def all_versions(self, name: str) -> list[Value]:
        return (self.parent.all_versions(name) if self.parent else []) + self.versions[name]

    def add(self, op: Operator) -> None:
        if op.marks_feed_or_fetch:
            return
        special = {
            "backward": self._backward,
            "while": self._while,
            "conditional_block": self._conditional_block,
            "recurrent": self._recurrent,
            "recurrence": self._recurrence,
        }
        try:
            node = special.get(op.type, self._plain)(op)
        except EnforceNotMet:
            raise
        except (ValueError, IndexError, KeyError) as error:
            where = f"\n  built at {op.origin}" if op.origin else ""
            raise EnforceNotMet(f"{op.type}: {error}{where}") from None
        node.label, node.origin, node.role = op.attrs.get("layer", op.type), op.origin, op.role
        node.update_captures()
        self.graph.nodes.append(node)
        if self.error_clips:
            self._clip_errors(node)

    def _clip_errors(self, writer: Node) -> None:
        for value in writer.writes:
            if value.name in self.error_clips:
                low, high = np.array(self.error_clips[value.name], np.float32).tolist()
                slots = {"X": [value]}, {"Out": [self.bind(value.name)]}
                self.graph.nodes.append(writer.derived("error_clip", *slots, min=low, max=high))

    def _plain(self, op: Operator) -> Node:
        definition = OPERATORS[_lowered_type(op)]
        inputs = {
            slot: self.read_all(names, may_be_unset=op.definition is select_input)
            for slot, names in op.inputs.items()
            # cuDNN's handles never have a value here.
            if names and (op.type, slot) != ("cudnn_lstm", "Cache")
        }
        if extra := set(inputs) - {slot.name for slot in definition.inputs}:
            raise ValueError(f"the input {', '.join(sorted(extra))} is not supported")
        for slot in definition.inputs:
            count = len(inputs.get(slot.name, ()))
            if (count == 0 and not slot.optional) or (count > 1 and not slot.many):
                raise ValueError(f"the input {slot.name} cannot hold {count} variables")
        if op.definition is write_to_array:
            inputs["Array"] = self.read_all(op.outputs["Out"])
        if op.definition is reshape:
            self._restore_shape(op, inputs["X"][0])
        outputs = {
            slot.name: [self.write(name) for name in op.outputs[slot.name]]
            for slot in definition.outputs
            if op.outputs.get(slot.name)
        }
        node = Node(definition, inputs, outputs, _attributes(definition, op))
        updated = definition.outputs[: len(definition.in_place)]
        for source, result in zip(definition.in_place, updated, strict=True):
            # Only the scope's own array may change: any other could be a feed, or be shared.
            targets = outputs.get(result.name, [])
            for position, value in enumerate(inputs.get(source, [])):
                is_written_back = position < len(targets) and targets[position].name == value.name
                if not (value.is_weight and is_written_back):
                    inputs[source][position] = self._private_copy(value)
            for target in targets:
                target.is_weight = True
        if definition.is_random:
            node.stream = self._stream(op)
        return node

    def _stream(self, op: Operator) -> int:
        """The number that sets this operator's random values apart from the others' in a run."""
        results = map(self.block.visible_var, op.output_arg_names)
        kept = next((variable for variable in results if variable.persistable), None)
        if kept is None:
            return next(self.streams)
        # A parameter's first values depend on its shape and on how many of that shape came before.
        # Names would not do: they change when a model is built a second time.
        self.drawn_shapes[kept.shape] += 1
        return 2**32 + zlib.crc32(f"{kept.shape} {self.drawn_shapes[kept.shape]}".encode())

    def _restore_shape(self, op: Operator, before: Value) -> None:
        """A reshape in place has changed its input's declaration; XShape has the earlier one."""
        if op.inputs["X"] == op.outputs["Out"] and op.outputs.get("XShape"):
            recorded = self.block.visible_var(op.outputs["XShape"][0]).shape[1:]
            before.shape = recorded or before.shape

    def _private_copy(self, value: Value) -> Value:
        copy = value.renamed(value.name)
        self.graph.nodes.append(Node(OPERATORS["private_copy"], {"X": [value]}, {"Out": [copy]}))
        return copy

    def _backward(self, op: Operator) -> Node:
        names = op.input("Sources")
        inputs = {
            "Targets": self.read_all(op.input("Targets")),
            "Seeds": self.read_all(op.input("Seeds")),
            "Sources": [value for name in names for value in self.all_versions(name)],
        }
        outputs = {"Gradients": [self.write(name) for name in op.output("Gradients")]}
        return Node(OPERATORS["backward"], inputs, outputs, {**op.attrs, "sources": names})

    def _body(
        self,
        op: Operator,
        params: Sequence[str],
        results: Sequence[str],
        shared: Sequence[str] = (),
    ) -> Graph:
        """The operator's block as a function. `shared` params stand for outer variables."""
        inner = _BlockLowering(self.block.program.blocks[op.attrs["sub_block"]], self, self.feeds)
        inner.graph.params = [inner.bind(name) for name in params]
        for name in shared:
            inner.latest[name].is_weight = self.read(name, may_be_unset=True).is_weight
        for inner_op in inner.block.ops:
            inner.add(inner_op)
        inner.graph.results = inner.read_all(results)
        return inner.graph

    def _written_by(self, op: Operator) -> list[str]:
        return self.block.program.blocks[op.attrs["sub_block"]].outer_names()[1]

    def _overwrite(self, names: list[str], before: list[Value], body: Graph) -> list[Value]:
        """The values of the outer variables that a block may write, once it has run."""
        after = [self.write(name) for name in names]
        for position, value in enumerate(after):
            value.is_weight = before[position].is_weight and body.results[position].is_weight
        return after

    def _while(self, op: Operator) -> Node:
        names, condition = self._written_by(op), op.inputs["Condition"]
        body = self._body(op, names, names + condition, shared=names)
        before = self.read_all(names, may_be_unset=True)
        inputs = {"Condition": self.read_all(condition), "Carried": before}
        outputs = {"Out": self._overwrite(names, before, body)}
        return Node(while_loop, inputs, outputs, while_loop.complete({}), body=body)

    def _conditional_block(self, op: Operator) -> Node:
        """An `if` whose second side leaves the variables as they are."""
        names = self._written_by(op)
        body = self._body(op, [], names)
        before = self.read_all(names, may_be_unset=True)
        inputs = {"Condition": self.read_all(op.inputs["Cond"])}
        outputs = {"Out": self._overwrite(names, before, body)}
        self._join_versions(before, outputs["Out"])
        node = Node(branch, inputs, outputs, body=body, else_body=Graph([], [], before))
        if not op.attrs.get("is_scalar_condition"):
            # A side of Paddle's IfElse: its condition is a mask, and it runs whatever that holds.
            always = Value("always", (1,), VarType.BOOL)
            attrs = {"shape": [1], "dtype": int(VarType.BOOL), "value": 1.0}
            self.graph.nodes.append(node.derived("fill_constant", {}, {"Out": [always]}, **attrs))
            node.inputs["Condition"] = [always]
        return node

    def _join_versions(self, before: list[Value], after: list[Value]) -> None:
        """The branches of a `case` write its result in turn. A gradient is that of the last."""
        for old, new in zip(before, after, strict=True):
            if old is NOTHING or old in self.set_by_branches:
                self.set_by_branches.add(new)
                self.versions[new.name] = [v for v in self.versions[new.name] if v is not old]

    def _recurrent(self, op: Operator) -> Node:
        """Paddle's time-major loop, whose block declares the outer names again."""
        inputs, outputs = op.input("inputs"), op.output("outputs")
        params = inputs + list(op.attrs.get("ex_states", []))
        results = outputs + list(op.attrs.get("states", []))
        slots = {"Inputs": inputs, "InitialStates": op.input("initial_states")}
        options = {"layout": "time_major", "reverse": bool(op.attrs.get("reverse"))}
        return self._scan(op, slots, {"Outputs": outputs}, params, results, options)

    def _recurrence(self, op: Operator) -> Node:
        attrs = OPERATORS["recurrence"].complete(op.attrs)
        params = attrs["step_inputs"] + attrs["old_states"] + attrs["static_inputs"]
        results = attrs["step_outputs"] + attrs["new_states"]
        slots = {s: op.input(s) for s in ("Inputs", "InitialStates", "StaticInputs", "Lengths")}
        outputs = {slot: op.output(slot) for slot in ("Outputs", "FinalStates")}
        options = {
            key: attrs[key] for key in ("layout", "reverse", "hold_outputs", "presorted", "level")
        }
        return self._scan(op, slots, outputs, params, results, options)

    def _scan(
        self,
        op: Operator,
        input_names: dict[str, list[str]],
        output_names: dict[str, list[str]],
        params: list[str],
        results: list[str],
        options: dict[str, Any],
    ) -> Node:
        inputs = {slot: self.read_all(names) for slot, names in input_names.items() if names}
        states = inputs.get("InitialStates", [])
        given = len(inputs["Inputs"]) + len(states) + len(inputs.get("StaticInputs", []))
        if len(params) != given or len(results) != len(output_names["Outputs"]) + len(states):
            raise ValueError("its block does not match its inputs, states and outputs")
        if len(output_names.get("FinalStates", [])) not in (0, len(states)):
            raise ValueError("its final states do not match its initial states")
        carried = self._written_by(op)
        body = self._body(op, params + carried, results + carried)
        inputs["Carried"] = self.read_all(carried, may_be_unset=True)
        outputs = {slot: [self.write(n) for n in names] for slot, names in output_names.items()}
        outputs["CarriedOut"] = [self.write(name) for name in carried]
        if len(outputs.get("FinalStates", [])) != len(states):
            outputs["FinalStates"] = [state.renamed(state.name + "@final") for state in states]
        scan = OPERATORS["scan"]
        return Node(scan, inputs, outputs, scan.complete(options), body=body)
