"""The private form of a program that passes rewrite: each value is assigned exactly once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fluidc.graph_compiler.dtypes import FLOATS, NUMPY_DTYPES, VarType
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.control.control_flow import Recording
from fluidc.graph_compiler.ops.control.gradients import accumulate, backward, gradient_of
from fluidc.graph_compiler.ops.named_sizes import NamedSizes, static_form
from fluidc.graph_compiler.ops.registry import OpDef, Spec, Wanted
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.graph_compiler.printing import format_call
from fluidc.graph_compiler.roles import Role


@dataclass(eq=False)
class Value:
    """One version of the variable `name`, or a temporary. `ir/types.py` finds its type."""

    name: str
    # Numbers and named dimensions; None if not even the rank is known. A front end may leave -1.
    shape: Shape | None = None
    dtype: VarType = VarType.FP32
    lod_level: int = 0
    type: VarType = VarType.LOD_TENSOR
    # Its caller keeps it from run to run, and an optimizer may update it in place.
    is_weight: bool = False
    # It is made from weights and constants alone, and is the same array from run to run.
    is_derived: bool = False
    # Whether it has this shape, this dtype and these `sizes` in every run that reaches it.
    is_certain: bool = False
    # What it holds in every run.
    constant: Array | None = None
    # For a few integers, such as a shape: each as a number, or in terms of named dimensions.
    sizes: Array | None = None

    def renamed(self, name: str) -> Value:
        """Another value of its type, of which nothing else is known."""
        return Value(name, self.shape, self.dtype, self.lod_level, self.type)

    def __str__(self) -> str:
        shape = " of any shape" if self.shape is None else list(self.shape)
        return f"'{self.name}', {NUMPY_DTYPES.get(self.dtype, self.dtype)}{shape}"

    @property
    def static_shape(self) -> Shape:
        """As Fluid declares it: -1 for a named dimension, and no sizes if the rank is unknown."""
        return static_form(self.shape or ())

    @property
    def spec(self) -> Spec:
        return Spec(self.static_shape, self.dtype, self.lod_level, self.type)

    @property
    def is_fixed(self) -> bool:
        """Whether it is worth keeping what is made of it, such as its packed form."""
        return self.is_weight or self.is_derived

    @property
    def is_tensor(self) -> bool:
        return self.type == VarType.LOD_TENSOR

    @property
    def is_real(self) -> bool:
        """Whether it can have a gradient. An array's declared dtype is not to be relied on."""
        return self.dtype in FLOATS or self.type == VarType.LOD_TENSOR_ARRAY


# A gradient that is known to be zero, or a variable that nothing has written. It is None in a run.
NOTHING = Value("None")


@dataclass(eq=False)
class Group:
    """Neighbouring loops, or their gradients, that are meant to run at the same time."""

    size: int
    # Whether each reads the outputs of the one before, rather than being independent of it.
    is_stacked: bool
    last: Node


@dataclass(eq=False)
class Node:
    """An operator applied to values. `inputs` is keyed by slot, as are `outputs`."""

    op: OpDef
    inputs: dict[str, list[Value]]
    outputs: dict[str, list[Value]]
    attrs: dict[str, Any] = field(default_factory=dict)
    # What errors call it, and the user's line that built it.
    label: str = ""
    origin: str = ""
    role: Role = Role.FORWARD
    # Tells random operators apart.
    stream: int = 0
    # What a loop, a branch or a map runs; for its gradient, the reverse of that.
    body: Graph | None = None
    # What an `if` runs when its condition is false.
    else_body: Graph | None = None
    # Set once the body is differentiated.
    recording: Recording | None = None
    # For a gradient operator: which of the forward one's differentiable slots it serves.
    wanted: Wanted | None = None
    # Whether code generation tries to compile the body.
    is_compiled: bool = False
    group: Group | None = None
    # Of the factors of its products: "bfloat16" or "int8", or by default their own.
    precision: str = ""

    @property
    def type(self) -> str:
        return self.op.type

    @property
    def bodies(self) -> list[Graph]:
        return [body for body in (self.body, self.else_body) if body is not None]

    @property
    def is_gradient(self) -> bool:
        return self.wanted is not None or self.op in (gradient_of, accumulate)

    @property
    def requests_gradients(self) -> bool:
        """Whether it is a `backward`, which the pass `differentiate` has yet to replace."""
        return self.op is backward

    @property
    def draws(self) -> bool:
        """Whether its results depend on the run's entropy."""
        if self.body is not None:
            return any(node.draws for body in self.bodies for node in body.nodes)
        return self.op.is_random and not self.attrs.get("is_test")

    @property
    def is_update(self) -> bool:
        """Whether it is an optimizer's step."""
        return "Param" in self.op.in_place

    @property
    def overwritten(self) -> list[Value]:
        """The inputs that it may change in place."""
        if self.body is None:
            return [value for slot in self.op.in_place for value in self.inputs.get(slot, ())]
        nodes = [node for body in self.bodies for node in body.nodes]
        inner = {value.name for node in nodes for value in node.overwritten}
        return [value for value in self.reads if value.is_weight and value.name in inner]

    @property
    def reads(self) -> list[Value]:
        return [value for values in self.inputs.values() for value in values]

    @property
    def writes(self) -> list[Value]:
        return [value for values in self.outputs.values() for value in values]

    @property
    def has_effects(self) -> bool:
        return self.op.effects or any(n.has_effects for body in self.bodies for n in body.nodes)

    @property
    def is_pure(self) -> bool:
        """Whether it is a plain operator whose results follow from its inputs alone."""
        op = self.op
        return not (self.body or self.draws or op.effects or op.in_place or op.collective)

    def input(self, slot: str = "X") -> Value:
        return self.inputs[slot][0]

    def output(self, slot: str = "Out") -> Value:
        return self.outputs[slot][0]

    def derived(
        self,
        type: str,
        inputs: dict[str, list[Value]],
        outputs: dict[str, list[Value]],
        **attrs: Any,
    ) -> Node:
        """A node that does some of this one's work, and so answers for the same user's line."""
        op = OPERATORS[type]
        complete = op.complete(attrs)
        node = Node(op, inputs, outputs, complete, self.label, self.origin, self.role, self.stream)
        node.precision = self.precision
        return node

    def update_captures(self) -> None:
        """List in the slot `Captured` the outer values that the body uses.

        Once the loop is differentiated the list is fixed, since its gradient goes by position.
        """
        if self.body and not self.recording and not self.is_gradient:
            used = (value for body in self.bodies for value in body.free_values())
            self.inputs["Captured"] = list(dict.fromkeys(used))


@dataclass(eq=False)
class Graph:
    """A function from `params` to `results`. A body may also use values of enclosing graphs."""

    params: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    # Set once it is typed. Its bodies share them.
    dimensions: NamedSizes | None = None

    def free_values(self) -> list[Value]:
        bound = {NOTHING, *self.params, *(value for node in self.nodes for value in node.writes)}
        used = [*(value for node in self.nodes for value in node.reads), *self.results]
        return [value for value in dict.fromkeys(used) if value not in bound]

    def nodes_of(self, op: OpDef) -> list[Node]:
        return [node for node in self.nodes if node.op is op]

    def use_counts(self) -> Counter[Value]:
        return Counter([*(value for node in self.nodes for value in node.reads), *self.results])

    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.writes}

    def readers(self) -> defaultdict[Value, list[Node]]:
        found = defaultdict(list)
        for node in self.nodes:
            for value in node.reads:
                found[value].append(node)
        return found

    def overwrite_positions(self) -> dict[Value, int]:
        """For each value that is changed in place, the position of the first node that does so."""
        positions: dict[Value, int] = {}
        for position, node in enumerate(self.nodes):
            for value in node.overwritten:
                positions.setdefault(value, position)
        return positions

    def insert(self, before: Mapping[Node, list[Node]], after: Mapping[Node, list[Node]]) -> None:
        self.nodes = [
            new
            for node in self.nodes
            for new in (*before.get(node, ()), node, *after.get(node, ()))
        ]

    def walk(self) -> Iterator[Graph]:
        """This graph's bodies, innermost first, and then the graph itself."""
        for node in self.nodes:
            for body in node.bodies:
                yield from body.walk()
        yield self

    def all_nodes(self) -> Iterator[Node]:
        """Each node, followed by those of its bodies."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.all_nodes()

    def replace_values(self, replacements: Mapping[Value, Value]) -> None:
        def replaced(values: Iterable[Value]) -> list[Value]:
            return [replacements.get(value, value) for value in values]

        for graph in self.walk():
            graph.results = replaced(graph.results)
            for node in graph.nodes:
                node.inputs = {slot: replaced(values) for slot, values in node.inputs.items()}

    def update_captures(self) -> None:
        for graph in self.walk():
            for node in graph.nodes:
                node.update_captures()

    def __str__(self) -> str:
        return "\n".join(_Printer().lines(self, "graph"))


class _Printer:
    """Prints later versions of a variable as `name#1`, `name#2`."""

    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.versions: Counter[str] = Counter()

    def name_all(self, values: Iterable[Value]) -> list[str]:
        for value in (values := list(values)):
            if value not in self.names:
                version = self.versions[value.name]
                self.names[value] = f"{value.name}#{version}" if version else value.name
                self.versions[value.name] += 1
        return [self.names[value] for value in values]

    def lines(self, graph: Graph, title: str) -> list[str]:
        head = f"{title}({', '.join(self.name_all(graph.params))}):"
        inner = []
        for node in graph.nodes:
            inputs = {slot: self.name_all(values) for slot, values in node.inputs.items()}
            attrs = {
                key: value
                for key, value in node.attrs.items()
                if isinstance(value, int | float | str | list | tuple)
                and value != getattr(node.op.attributes.get(key), "default", None)
            }
            inner.append(format_call(node.type, inputs, self.name_all(node.writes), attrs))
            if node.group and node is not node.group.last:
                inner[-1] += "  # side by side with the next"
            for body in node.bodies:
                inner += ["  " + line for line in self.lines(body, "body")]
        inner.append("return " + ", ".join(self.name_all(graph.results)))
        return [head, *("  " + line for line in inner)]
