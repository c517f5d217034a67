"""Building a typed graph, without a program or any global state.

build = Builder()
x, h = build.input("x", ["time", "batch", 8]), build.input("h", ["batch", 8])
weight = build.constant(np.eye(8, dtype=np.float32))

def step(inputs, states):
    new = build("tanh", inputs[0] + build("matmul", states[0], weight))
    return [new], [new]

outputs, finals = build.scan(step, [x], [h])
function = compile(build.finish(outputs + finals))
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fluidc._kernels.weights import hold
from fluidc.graph_compiler.dtypes import FLOATS, NUMPY_DTYPES, VarType, as_var_type
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ir.types import Types, settle
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.named_sizes import NamedSizes
from fluidc.graph_compiler.ops.registry import OpDef
from fluidc.graph_compiler.ops.sizes import shapes_agree
from fluidc.graph_compiler.ops.values import Shape
from fluidc.graph_compiler.roles import GRAD_SUFFIX, Role

# A number, a name that other inputs may share, or -1 or None for any size.
Declared = int | str | None
# (a step of each input, the states) -> (a step of each output, the new states)
ScanStep = Callable[[list[Any], list[Any]], tuple[Sequence[Value], Sequence[Value]]]
# the carried values -> (the new ones, whether to go on)
WhileStep = Callable[[list[Any]], tuple[Sequence[Value], Value]]


def _binary(type: str, is_reflected: bool = False) -> Callable[[Built, Any], Built]:
    def apply(self: Built, other: Any) -> Built:
        other = self.builder.like(other, self)
        return self.builder(type, *((other, self) if is_reflected else (self, other)))

    return apply


class Built(Value):
    """A value with Python's operators, which broadcast as NumPy's do. `==` is still identity."""

    builder: Builder
    # NumPy must leave `array * value` to the reflected methods.
    __array_ufunc__ = None

    def _is_scaled_by(self, other: Any) -> bool:
        return isinstance(other, int | float) and self.dtype in FLOATS

    def __add__(self, other: Any) -> Built:
        if self._is_scaled_by(other):
            return self.builder("scale", self, bias=float(other))
        return _binary("elementwise_add")(self, other)

    def __sub__(self, other: Any) -> Built:
        if self._is_scaled_by(other):
            return self + -other
        return _binary("elementwise_sub")(self, other)

    def __rsub__(self, other: Any) -> Built:
        if self._is_scaled_by(other):
            return self.builder("scale", self, scale=-1.0, bias=float(other))
        return _binary("elementwise_sub", is_reflected=True)(self, other)

    def __mul__(self, other: Any) -> Built:
        if self._is_scaled_by(other):
            return self.builder("scale", self, scale=float(other))
        return _binary("elementwise_mul")(self, other)

    def __neg__(self) -> Built:
        return self * -1

    __radd__, __rmul__ = __add__, __mul__
    __truediv__ = _binary("elementwise_div")
    __rtruediv__ = _binary("elementwise_div", is_reflected=True)
    __pow__, __rpow__ = _binary("elementwise_pow"), _binary("elementwise_pow", is_reflected=True)
    __lt__, __le__ = _binary("less_than"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater_than"), _binary("greater_equal")
    __matmul__ = _binary("matmul")


class Builder:
    """New nodes take its `label` and `origin`, which errors quote, and its `precision`.

    A pass gives it the `dimensions` of the graph that it adds to, and the node that it replaces.
    """

    def __init__(self, dimensions: NamedSizes | None = None, replaced: Node | None = None) -> None:
        self.graph = self._open = Graph(dimensions=dimensions or NamedSizes())
        assert self.graph.dimensions is not None
        self._types = Types(self.graph.dimensions)
        self.label, self.origin, self.precision, self._role = "", "", "", Role.FORWARD
        self._prefix, self._numbers, self._streams = "", itertools.count(), itertools.count()
        if replaced is not None:
            self.label, self.origin = replaced.label, replaced.origin
            self.precision, self._role = replaced.precision, replaced.role
            # The new values belong to the same layer.
            self._prefix = replaced.writes[0].name + "/"
            # Each draws its own numbers, in a range that lowering leaves free.
            self._streams = itertools.count(replaced.stream + 1 << 34)
        self._sizes: dict[str, int] = {}
        self._input_names: set[str] = set()
        self._stopped: list[str] = []
        self._numbers_as_tensors: dict[object, Built] = {}

    @contextlib.contextmanager
    def in_precision(self, precision: str) -> Iterator[None]:
        outer, self.precision = self.precision, precision
        try:
            yield
        finally:
            self.precision = outer

    def input(
        self,
        name: str,
        shape: Sequence[Declared] | None,
        dtype: Any = "float32",
        lod_level: int = 0,
    ) -> Built:
        """The next param. Each run checks its dtype and its shape, unless that is None."""
        if name in self._input_names:
            raise ValueError(f"there are two inputs named '{name}'")
        self._input_names.add(name)
        sizes = None if shape is None else tuple(map(self._declared_size, shape))
        value = self._value(name, sizes, as_var_type(dtype), lod_level)
        value.is_certain = shape is not None
        self.graph.params.append(value)
        return value

    def weight(self, name: str, shape: Sequence[int], dtype: Any = "float32") -> Built:
        """An input that stays the same for many runs. If its array is held, it is packed once."""
        value = self.input(name, shape, dtype)
        value.is_weight = True
        return value

    def constant(self, array: Any, dtype: Any = None) -> Built:
        """A copy of `array`, which all runs and all bodies share."""
        held = hold(np.array(array, dtype, order="C"))
        with self._inside(self.graph):
            value = self("constant", array=held)
        value.is_derived = True
        return value

    def like(self, operand: Any, other: Value) -> Any:
        """A value as it is; a number or an array as a constant with the dtype of `other`."""
        if isinstance(operand, Value):
            return operand
        dtype = NUMPY_DTYPES[other.dtype]
        if np.ndim(operand):
            return self.constant(operand, dtype)
        return self._number(operand, dtype, () if other.shape == () else (1,))

    def __call__(self, type: str, *arguments: Any, **named: Any) -> Any:
        """Apply an operator. It gives a value, or a list, for each output slot.

        The arguments fill its input slots in order: a value, a list of them, or None. Among sizes,
        a plain number will do. A keyword is an attribute, or else the name of a slot.
        """
        op = OPERATORS[type]
        inputs, attrs = self._inputs_and_attributes(op, arguments, named)
        try:
            specs, is_certain = self._types.specs_of(op, inputs, attrs)
        except (ValueError, IndexError) as error:
            given = ", ".join(str(value) for values in inputs.values() for value in values)
            raise ValueError(f"{type} of {given}: {error}") from None
        outputs: dict[str, list[Value]] = {}
        for slot, made in specs.items():
            outputs[slot] = [self._value(self._name(type), *spec) for spec in made]
            for value in outputs[slot]:
                value.is_certain = is_certain and value.shape is not None and value.is_tensor
        self._types.find_contents(self._add(Node(op, inputs, outputs, attrs)))
        results = [
            outputs[slot.name] if slot.many else outputs[slot.name][0] for slot in op.outputs
        ]
        return results[0] if len(results) == 1 else tuple(results)

    def scan(
        self,
        step: ScanStep,
        inputs: Sequence[Value],
        states: Sequence[Value],
        lengths: Value | None = None,
        layout: str = "time_major",
        **settings: Any,
    ) -> tuple[list[Built], list[Built]]:
        """The outputs of all steps, and the last states. A state keeps its shape and its dtype.

        `layout` and `settings`, such as `reverse`, are attributes of `ops/control/scan.py`.
        """
        slots = {"Inputs": list(inputs), "InitialStates": list(states)}
        if lengths is not None:
            slots["Lengths"] = [lengths]
        op = OPERATORS["scan"]
        _, attrs = self._inputs_and_attributes(op, (), {"layout": layout, **settings}, slots)
        params = [self._value(self._name("step"), None, x.dtype) for x in (*inputs, *states)]
        node = Node(op, slots, {}, attrs, body=Graph(list(params)))
        self._types.enter_scan(node)
        with self._inside(node.bodies[0]):
            outputs, new_states = step(params[: len(inputs)], params[len(inputs) :])
        _check_states("scan", params[len(inputs) :], new_states)
        node.bodies[0].results = [*outputs, *new_states]
        level = inputs[0].lod_level if layout == "sequences" else 0
        stacked = [self._value(self._name("scan"), lod_level=level) for _ in outputs]
        finals = [self._value(self._name("state"), None, state.dtype) for state in states]
        node.outputs = {"Outputs": list(stacked), "FinalStates": list(finals)}
        self._types.leave(self._add(node))
        return stacked, finals

    def while_loop(
        self,
        condition: Value,
        step: WhileStep,
        carried: Sequence[Value],
        changing: Sequence[int] = (),
        stacked: int = 0,
    ) -> list[Built]:
        """The last carried values. `condition` is one bool: whether to take a first step.

        Each value keeps its dtype and its rank. Those at the positions `changing` may take other
        sizes in each step. A step gives `stacked` further values, whose stacks follow in the
        result. A loop with any must take a step.
        """
        params = [self._twin(value, "carried") for value in carried]
        for position in changing:
            params[position].shape = (-1,) * len(carried[position].static_shape) or None
        op, slots = OPERATORS["while_loop"], {"Condition": [condition], "Carried": list(carried)}
        node = Node(op, slots, {}, op.complete({}), body=Graph(list(params)))
        self._types.enter_while(node)
        with self._types.inside(node), self._inside(node.bodies[0]):
            new, goes_on = step(params)
            new, items = new[: len(new) - stacked], new[len(new) - stacked :]
            _check_states("while_loop", params, new)
        node.bodies[0].results = [*new, *items, goes_on]
        finals, stacks = self._close(node, new), [self._twin(item, "stack") for item in items]
        for stack in stacks:
            stack.shape = stack.shape and (self._types.dimensions.new_size(), *stack.shape)
        if stacks:
            node.outputs["Stacked"], node.attrs["stack_axes"] = list(stacks), [0] * stacked
        return finals + stacks

    def branch(
        self,
        condition: Value,
        if_true: Callable[[], Sequence[Value]],
        if_false: Callable[[], Sequence[Value]],
    ) -> list[Built]:
        """The values that one of the two functions gives. They may differ in shape."""
        node = Node(
            OPERATORS["if"], {"Condition": [condition]}, {}, body=Graph(), else_body=Graph()
        )
        for body, function in zip(node.bodies, (if_true, if_false), strict=True):
            with self._types.inside(node), self._inside(body):
                body.results = list(function())
        first, second = ([value.dtype for value in body.results] for body in node.bodies)
        if first != second:
            raise ValueError(f"one side of a branch gives {first}, and the other {second}")
        return self._close(node, node.bodies[0].results)

    def stop_gradient(self, x: Value) -> Built:
        copy = self("assign", x)
        self._stopped.append(copy.name)
        return copy

    def pause(self, values: Sequence[Value]) -> list[Built]:
        """A run hands these to its caller, and is resumed with a tensor like each.

        Those are returned. They are usually the seeds of `gradients`.
        """
        if self._open is not self.graph:
            raise ValueError("a loop or a branch cannot pause")
        given = [self._twin(value, "resumed") for value in values]
        self._add(Node(OPERATORS["pause"], {"X": list(values)}, {"Out": list(given)}))
        return given

    def depends_on(self, targets: Sequence[Value], sources: Sequence[Value]) -> list[bool]:
        """For each source, whether a gradient of the targets reaches it."""
        reached = _reached(self._open, set(targets), set(self._stopped))
        return [source in reached for source in sources]

    def gradients(
        self, targets: Sequence[Value], sources: Sequence[Value], seeds: Sequence[Value] = ()
    ) -> list[Built]:
        """Those of the targets' sum, each weighted by its seed if they have some.

        That of a source which they do not depend on is zeros.
        """
        if seeds and len(seeds) != len(targets):
            raise ValueError(f"{len(targets)} targets cannot have {len(seeds)} seeds")
        found = {source: self._twin(source, source.name + GRAD_SUFFIX) for source in sources}
        inputs = {"Targets": list(targets), "Seeds": list(seeds), "Sources": list(found)}
        attrs = {
            "sources": [source.name for source in found],
            "stopped": list(self._stopped),
            "seeded": list(range(len(seeds))),
        }
        node = self._add(
            Node(OPERATORS["backward"], inputs, {"Gradients": [*found.values()]}, attrs)
        )
        node.role = Role.BACKWARD
        return [found[source] for source in sources]

    def finish(self, results: Sequence[Value]) -> Graph:
        self.graph.results = list(results)
        settle(self.graph)
        return self.graph

    def _declared_size(self, size: Declared) -> int:
        dimensions = self._types.dimensions
        if not isinstance(size, str):
            return dimensions.as_size(-1 if size is None else size)
        if size not in self._sizes:
            self._sizes[size] = dimensions.named(size)
        return self._sizes[size]

    def _name(self, kind: str) -> str:
        return f"{self._prefix}{kind}%{next(self._numbers)}"

    def _value(
        self,
        name: str,
        shape: Shape | None = None,
        dtype: VarType = VarType.FP32,
        lod_level: int = 0,
        type: VarType = VarType.LOD_TENSOR,
    ) -> Built:
        value = Built(name, shape, dtype, lod_level, type)
        value.builder = self
        return value

    def _twin(self, value: Value, kind: str) -> Built:
        return self._value(self._name(kind), value.shape, value.dtype, value.lod_level, value.type)

    def _number(self, number: Any, dtype: np.dtype[Any], shape: Shape) -> Built:
        with np.errstate(over="ignore"):
            array = np.full(shape, number, dtype)
        key = dtype, shape, array.tobytes()
        if key not in self._numbers_as_tensors:
            self._numbers_as_tensors[key] = self.constant(array)
        return self._numbers_as_tensors[key]

    def _inputs_and_attributes(
        self,
        op: OpDef,
        arguments: Sequence[Any],
        named: dict[str, Any],
        known: dict[str, list[Value]] | None = None,
    ) -> tuple[dict[str, list[Value]], dict[str, Any]]:
        if len(arguments) > len(op.inputs):
            raise TypeError(f"{op.type} takes {len(op.inputs)} inputs, but got {len(arguments)}")
        inputs = dict(known or {})
        for position, slot in enumerate(op.inputs):
            given = arguments[position] if position < len(arguments) else named.pop(slot.name, None)
            values = [] if given is None else list(given) if slot.many else [given]
            if values:
                inputs[slot.name] = [self._operand(op, slot.holds_sizes, each) for each in values]
            elif not slot.optional and slot.name not in inputs:
                raise TypeError(f"{op.type} needs the input {slot.name}")
        if unknown := sorted(named.keys() - op.attributes.keys()):
            raise TypeError(f"{op.type} has no attribute or input named {', '.join(unknown)}")
        return inputs, op.complete(named)

    def _operand(self, op: OpDef, holds_sizes: bool, given: Any) -> Value:
        if isinstance(given, Value):
            return given
        if holds_sizes and isinstance(given, int | np.integer):
            return self._number(given, np.dtype(np.int64), (1,))
        raise TypeError(f"{op.type} takes values, but got a {given.__class__.__name__}")

    def _add(self, node: Node) -> Node:
        node.label, node.origin = self.label or node.type, self.origin
        node.role, node.precision = self._role, self.precision
        if node.op.is_random and not node.bodies:
            node.stream = next(self._streams)
        node.update_captures()
        self._open.nodes.append(node)
        return node

    def _close(self, node: Node, results: Sequence[Value]) -> list[Built]:
        outputs = [self._twin(value, node.type) for value in results]
        for value in outputs:
            value.shape = None if value.is_tensor else value.shape
        node.outputs = {"Out": list(outputs)}
        self._types.leave(self._add(node))
        return outputs

    @contextlib.contextmanager
    def _inside(self, graph: Graph) -> Iterator[None]:
        outer, self._open = self._open, graph
        try:
            yield
        finally:
            self._open = outer


def _check_states(loop: str, old: Sequence[Value], new: Sequence[Value]) -> None:
    if len(old) != len(new):
        raise ValueError(f"a step of a {loop} took {len(old)} states, but gave {len(new)}")
    for before, after in zip(old, new, strict=True):
        if not before.is_tensor or before.shape is None or after.shape is None:
            continue
        fits = shapes_agree(before.static_shape, after.static_shape)
        if before.is_certain and not (fits and before.dtype == after.dtype):
            raise ValueError(f"a step of a {loop} took the state {before}, but gave {after}")


def _reached(graph: Graph, reached: set[Value], stopped: set[str]) -> set[Value]:
    """A loop is taken to pass a gradient on to all its inputs."""
    for node in reversed(graph.nodes):
        inputs, outputs = node.op.gradient_paths
        written = (value for slot in outputs for value in node.outputs.get(slot, ()))
        if any(
            value in reached and value.is_real and value.name not in stopped for value in written
        ):
            reached.update(value for slot in inputs for value in node.inputs.get(slot, ()))
    return {value for value in reached if value.is_real}
