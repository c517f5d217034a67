"""`While` as ONNX's `Loop`, and a branch as its `If`."""

from collections.abc import Mapping
from dataclasses import replace

from fluidc.errors import UnsupportedError
from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ir import graph as ir
from fluidc.onnx.exporting.graph import Graph
from fluidc.onnx.exporting.repetition import Step, either, repeat
from fluidc.onnx.exporting.scans import RunBody
from fluidc.onnx.exporting.tensors import Tensor, require

Tensors = Mapping[ir.Value, Tensor]


def _scalar(g: Graph, x: Tensor) -> str:
    return g.squeeze(x.name, range(x.rank))


def convert_branch(g: Graph, node: ir.Node, outer: Tensors, run: RunBody) -> list[Tensor]:
    sides, made = [], []
    for body in node.bodies:
        with g.body() as side:
            written = [value for value in body.results if value is not ir.NOTHING]
            made.append(dict(zip(written, run(replace(body, results=written), []), strict=True)))
        sides.append(side)
    results = []
    for values in zip(*(body.results for body in node.bodies), strict=True):
        given = [tensors.get(value) for tensors, value in zip(made, values, strict=True)]
        forms = [x for x in given if x is not None]
        require(not any(x.lengths for x in forms), "a branch gives sequences")
        results.append(either(forms[0], forms[-1]))
        for side, x in zip(sides, given, strict=True):
            with g.body() as last:
                x = x or _placeholder(g, forms[0])
                side.outputs.append(x.declared_as(g("Identity", x.name)))
            side.nodes.extend(last.nodes)
    condition = _scalar(g, outer[node.input("Condition")])
    names = g.several(len(results), "If", condition, then_branch=sides[0], else_branch=sides[1])
    return [x.like(name) for x, name in zip(results, names, strict=True)]


def _placeholder(g: Graph, like: Tensor) -> Tensor:
    """For a variable that has no value, so nothing reads it."""
    sizes = [1] * like.is_array + [max(size, 1) for size in like.shape]
    return like.like(g.full(g.constant(sizes), 0, like.dtype))


def convert_while(g: Graph, node: ir.Node, outer: Tensors, run: RunBody) -> list[Tensor]:
    body, carried = node.bodies[0], node.inputs["Carried"]
    require(ir.NOTHING not in carried, "it writes a variable that has no value before it")
    loop = _While(body, [outer[value] for value in carried])
    for position, param in enumerate(body.params):
        if loop.starts[param].is_array and not loop.starts[param].has_name:
            loop.collect(param)
        elif loop.starts[param].is_array and position in node.attrs["unread"]:
            loop.keep_latest_item(param)
    states = list(loop.starts)
    results = [*map(loop.following.__getitem__, states), *loop.collected.values(), body.results[-1]]
    reduced = ir.Graph(states, loop.nodes, results)

    def step(_: str, old: list[Tensor]) -> Step:
        *made, condition = run(reduced, old)
        return Step(made[: len(old)], made[len(old) :], _scalar(g, condition))

    condition = _scalar(g, outer[node.input("Condition")])
    finals, stacked = repeat(g, list(loop.starts.values()), step, condition=condition)
    arrays = [Tensor(x.name, x.shape[1:], x.dtype, type=VarType.LOD_TENSOR_ARRAY) for x in stacked]
    found = dict(zip([*states, *loop.collected], finals + arrays, strict=True))
    return [found[param] for param in body.params]


def _is_zero(x: Tensor) -> bool:
    return x.constant is not None and x.constant.item() == 0


class _While:
    """Takes tensor arrays out of a loop's state, where each step would copy them whole."""

    def __init__(self, body: ir.Graph, starts: list[Tensor]) -> None:
        self.nodes, self.makers, self.readers = list(body.nodes), body.producers(), body.readers()
        self.starts = dict(zip(body.params, starts, strict=True))
        self.following = dict(zip(body.params, body.results, strict=False))
        # For each array that ONNX stacks itself, the item that a step gives.
        self.collected: dict[ir.Value, ir.Value] = {}

    def _counts_steps(self, value: ir.Value) -> bool:
        advance = self.makers.get(self.following[value]) if value in self.starts else None
        if advance is None or advance.type != "increment" or advance.attrs["step"] != 1:
            return False
        return advance.input() is value and _is_zero(self.starts[value])

    def _only_write(self, array: ir.Value) -> ir.Node | None:
        write = self.makers.get(self.following[array])
        if write is None or write.type != "write_to_array" or self.readers[write.output()]:
            return None
        return write if write.input("Array") is array else None

    def collect(self, array: ir.Value) -> None:
        write = self._only_write(array)
        if not write or self.readers[array] != [write] or not self._counts_steps(write.input("I")):
            raise UnsupportedError(
                f"the array '{array.name}' starts empty, so step i must write item i and read none"
            )
        self.nodes.remove(write)
        self.collected[array] = write.input()
        del self.starts[array]

    def keep_latest_item(self, array: ir.Value) -> None:
        """If step i reads item i and writes the next, as Paddle's decoders do, carry that alone."""
        write, first = self._only_write(array), self.starts[array].made_by("write_to_array")
        reads = [node for node in self.readers[array] if node is not write]
        if not write or not first or not _is_zero(first("I")) or not reads:
            return
        for read in reads:
            if read.type != "read_from_array" or not self._counts_steps(read.input("I")):
                return
            if write.input("I") is not self.following[read.input("I")]:
                return
        copies = {read: read.derived("assign", {"X": [array]}, read.outputs) for read in reads}
        self.nodes = [copies.get(node, node) for node in self.nodes if node is not write]
        self.starts[array], self.following[array] = first(), write.input()
