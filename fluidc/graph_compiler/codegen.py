"""Turning a graph into one Python function: a line per operator, values freed after their last use.

The source holds generated identifiers only, never a name or an attribute from the program.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np

from fluidc._kernels.weights import forget_packed, unshared
from fluidc.fluid_api.execution.flags import Options
from fluidc.graph_compiler.ir.graph import NOTHING, Graph, Node, Value
from fluidc.graph_compiler.ir.lods import Loan, keeps_rows, lod_loans
from fluidc.graph_compiler.ops.control.control_flow import Body
from fluidc.graph_compiler.ops.control.scan import finish_pair
from fluidc.graph_compiler.ops.entropy import mix
from fluidc.graph_compiler.ops.registry import SAVED, Slot, parameter_name, parameters_of
from fluidc.graph_compiler.ops.values import Lod, SelectedRows, describe
from fluidc.graph_compiler.regions.loops import LoopCompiler
from fluidc.graph_compiler.regions.maps import MapCompiler
from fluidc.graph_compiler.regions.steps import StepCompiler
from fluidc.graph_compiler.regions.whiles import WhileCompiler

_FILENAME = "<fluidc plan>"


class Failure(NamedTuple):
    """The node that raised, and the inputs that it had."""

    node: Node
    values: dict[Value, Any]


def compile_graph(graph: Graph, options: Options, captured: Sequence[Value] = ()) -> Body:
    return _Writer(graph, options).function([*graph.params, *captured])


def failures(traceback: TracebackType | None) -> list[Failure]:
    """The nodes that were running when an exception was raised, outermost first."""
    found = []
    while traceback is not None:
        frame = traceback.tb_frame
        if frame.f_code.co_filename == _FILENAME:
            node, names = frame.f_globals["lines"].get(traceback.tb_lineno, (None, {}))
            if node is not None:
                # Each access to `f_locals` goes through all of the plan's values.
                alive = frame.f_locals
                values = {v: alive[n] for v, n in names.items() if n in alive}
                found.append(Failure(node, values))
        traceback = traceback.tb_next
    return found


class _Writer:
    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph, self.options = graph, options
        self.source = ["def run(values, lods, entropy):"]
        self.lines: dict[int, tuple[Node, dict[Value, str]]] = {}
        self.scope: dict[str, Any] = {
            "lines": self.lines,
            "mix": mix,
            "forget_packed": forget_packed,
            "unshared": unshared,
            "finish_pair": finish_pair,
        }
        # The profiler and the check for NaN look at one node at a time.
        self.runs_pairs = not (options.tracer or options.check_nan_inf)
        self.names: dict[Value, str] = {NOTHING: "None"}
        # Most operators pass a LoD on, which is settled here and costs nothing in a run.
        self.lods: dict[Value, str] = {NOTHING: "()"}

    def function(self, params: list[Value]) -> Body:
        self.source.append(f" [{', '.join(map(self._define, params))}] = values")
        self.source.append(f" [{', '.join(map(self._define_lod, params))}] = lods")
        last_use = {
            v: node for node in self.graph.nodes for v in (*node.writes, *_data_reads(node))
        }
        for value in (NOTHING, *params, *self.graph.results):
            last_use.pop(value, None)
        # The live values that may be views of a parameter, and must not change when it does.
        exposed = dict.fromkeys(params)
        nodes = iter(self.graph.nodes)
        for node in nodes:
            if _updates_in_place(node):
                outlasting = (v for v in exposed if not v.in_scope and last_use.get(v) is not node)
                for name in (self.names[value] for value in outlasting):
                    self.source.append(f" {name} = unshared({name})")
                exposed.clear()
            group = [node, next(nodes)] if node.is_paired and self.runs_pairs else [node]
            if group[1:]:
                self._call_pair(*group)
            else:
                self._assign(node, self._invocation(node))
            exposed.update((value, None) for each in group for value in each.writes)
            touched = dict.fromkeys(v for each in group for v in (*_data_reads(each), *each.writes))
            if dead := [value for value in touched if last_use.get(value) in group]:
                self.source.append(f" del {', '.join(self.names[value] for value in dead)}")
            for value in dead:
                exposed.pop(value, None)
        values, lods = (
            ", ".join(table[value] for value in self.graph.results)
            for table in (self.names, self.lods)
        )
        self.source.append(f" return [{values}], [{lods}]")
        exec(compile("\n".join(self.source), _FILENAME, "exec"), self.scope)
        return self.scope.pop("run")

    def _define(self, value: Value) -> str:
        return self.names.setdefault(value, f"v{len(self.names)}")

    def _define_lod(self, value: Value) -> str:
        self.lods[value] = "lod_" + self._define(value)
        return self.lods[value]

    def _call_pair(self, *nodes: Node) -> None:
        for name, node in zip(("first", "second"), nodes, strict=True):
            unless_zero = f"None if {self._all_zero(node)} else " if node.wanted else ""
            self._emit(node, f"{name} = {unless_zero}{self._invocation(node, is_paired=True)}")
        self._emit(nodes[1], "first, second = finish_pair(first, second)")
        for name, node in zip(("first", "second"), nodes, strict=True):
            self._assign(node, name)
        self.source.append(" del first, second")

    def _invocation(self, node: Node, is_paired: bool = False) -> str:
        asked = parameters_of(node.op.compute)[0]
        # Bodies nest, so each is compiled as few calls deep as can be.
        body = _body_function(node, self.options) if "body" in asked else None
        arguments = (self._argument(node, parameter, body, is_paired) for parameter in asked)
        return f"{self._constant(self._callable(node))}({', '.join(arguments)})"

    def _all_zero(self, node: Node) -> str:
        given = [v for slot, vs in node.inputs.items() if slot.startswith("d_") for v in vs]
        return " and ".join(f"{self.names[v]} is None" for v in given if v is not NOTHING)

    def _emit(self, node: Node, statement: str) -> None:
        self.source.append(" " + statement)
        self.lines[len(self.source)] = node, {v: self.names[v] for v in node.reads}

    def _assign(self, node: Node, expression: str) -> None:
        loans = lod_loans(node)
        for value, loan in loans.items():
            self.lods[value] = self.lods[loan.lender]
        targets = ", ".join(self._target(node, slot) for slot in node.op.returns) or "_"
        statement = f"{targets} = {expression}"
        if node.wanted is not None:
            results = " = ".join(map(self._define, node.writes))
            self.source.append(f" if {self._all_zero(node)}: {results} = None")
            statement = "else: " + statement
        updated = [self.names[v] for slot in node.op.in_place for v in node.inputs.get(slot, ())]
        forget = [f" forget_packed({', '.join(updated)})"] if updated else []
        # Before, in case the run is interrupted; after, in case another thread packed meanwhile.
        self.source += forget
        self._emit(node, statement + ("; del _" if "_" in targets.split(", ") else ""))
        self.source += forget
        for value, loan in loans.items():
            if loan.reshapings and self.lods[value] != self.lods[NOTHING]:
                self._drop_lod_if_rows_change(node, value, loan)

    def _drop_lod_if_rows_change(self, region: Node, value: Value, loan: Loan) -> None:
        lent, keeps = self.lods[loan.lender], self._constant(keeps_rows(region, loan))
        shapes = ", ".join(f"{self.names[v]}.shape" for v in region.inputs["Captured"])
        own = self._define_lod(value)
        self._emit(region, f"{own} = {lent} if {lent} and {keeps}({shapes}) else ()")

    def _argument(self, node: Node, parameter: str, body: Body | None, is_paired: bool) -> str:
        for slot in node.op.inputs:
            name = parameter_name(slot.name)
            if parameter in (name, name + "_lod"):
                table = self.names if parameter == name else self.lods
                found = [table[value] for value in node.inputs.get(slot.name, ())]
                return f"[{', '.join(found)}]" if slot.many else (found or [table[NOTHING]])[0]
        match parameter:
            case "entropy":
                return "entropy" if node.body else f"mix(entropy, {int(node.stream)})"
            case "training":
                return repr(SAVED in node.outputs)
            case "wanted":
                return repr(node.wanted)
            case "recording":
                return self._constant(node.recording)
            case "body":
                return self._constant(body)
        assert parameter == "compiler"
        return self._constant(compiler_for(node, is_paired))

    def _constant(self, value: object) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name

    def _target(self, node: Node, slot: Slot) -> str:
        values = node.outputs.get(slot.name.removesuffix(".lod"))
        if not values:
            return "_"
        names = list(map(self._define_lod if slot.name.endswith(".lod") else self._define, values))
        return f"[{', '.join(names)}]" if slot.many else names[0]

    def _callable(self, node: Node) -> Callable[..., Any]:
        attrs = {
            key: node.attrs[key] for key in parameters_of(node.op.compute)[1] if key in node.attrs
        }
        function = functools.partial(node.op.compute, **attrs) if attrs else node.op.compute
        if self.options.check_nan_inf:
            function = _checked(function)
        if self.options.tracer:
            name = "step" if node.attrs.get("has_products") else node.type
            function = self.options.tracer(function, name, node.origin)
        return function


def compiler_for(node: Node, is_paired: bool = False) -> object:
    if not node.is_compiled:
        return None
    if node.type == "map":
        return StepCompiler(node) if node.attrs["has_products"] else MapCompiler(node)
    return WhileCompiler(node) if node.type == "loop" else LoopCompiler(node, is_paired)


def _body_function(node: Node, options: Options) -> Body:
    (body,), captured = node.bodies, [] if node.is_gradient else node.inputs["Captured"]
    if not node.is_compiled:
        return compile_graph(body, options, captured)
    # Most compiled regions never need their general path.
    general = functools.cache(lambda: compile_graph(body, options, captured))

    def run(values: Sequence[Any], lods: Sequence[Lod], entropy: int) -> Any:
        return general()(values, lods, entropy)

    return run


def _data_reads(node: Node) -> list[Value]:
    """The inputs whose values the function takes; of the others it takes the LoD alone."""
    asked = parameters_of(node.op.compute)[0]
    return [v for slot, vs in node.inputs.items() if parameter_name(slot) in asked for v in vs]


def _updates_in_place(node: Node) -> bool:
    inner = (inner for body in node.bodies for inner in body.nodes)
    return bool(node.op.in_place) or any(map(_updates_in_place, inner))


def _checked(function: Callable[..., Any]) -> Callable[..., Any]:
    def check(result: Any) -> None:
        if isinstance(result, np.ndarray) and result.dtype.kind == "f":
            if not np.isfinite(result).all():
                kind = "NaN" if np.isnan(result).any() else "Inf"
                found = np.isnan(result) if kind == "NaN" else np.isinf(result)
                place = np.argwhere(found)[0].tolist()
                raise ValueError(
                    f"an output, {describe(result)}, contains {kind}, first at {place}"
                )
        elif isinstance(result, SelectedRows) or type(result) in (list, tuple):
            for part in result:
                check(part)

    def checked(*arguments: Any) -> Any:
        check(result := function(*arguments))
        return result

    return checked
