"""`While` as ONNX's `Loop`, and a branch as its `If`."""

from collections.abc import Mapping
from dataclasses import replace

from fluidc.errors import UnsupportedError
from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ir import graph as ir
from fluidc.graph_compiler.passes.origins import Origins
from fluidc.graph_compiler.passes.while_arrays import CarriedValue, CountedLoop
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
    body = node.bodies[0]
    is_set = ir.NOTHING not in node.inputs["Carried"]
    require(is_set, "it writes a variable that has no value before it")
    loop = CountedLoop(node, _Origins(body, outer))
    # ONNX stacks the items of an array that starts empty. It would copy any other in each step.
    empty = [each for each in loop.carried if loop.origins.is_empty_array(each.initial)]
    appended = {each: _appending(loop, each) for each in empty}
    states = [each for each in loop.carried if each not in appended]
    results = [*(each.new for each in states), *(write.input() for write in appended.values())]
    results += body.results[len(body.params) :]
    nodes = [inner for inner in body.nodes if inner not in appended.values()]
    reduced = ir.Graph([each.old for each in states], nodes, results)

    def step(_: str, old: list[Tensor]) -> Step:
        *made, condition = run(reduced, old)
        return Step(made[: len(old)], made[len(old) :], _scalar(g, condition))

    condition = _scalar(g, outer[node.input("Condition")])
    finals, stacked = repeat(g, [outer[each.initial] for each in states], step, condition=condition)
    found = dict(zip(states, finals, strict=True))
    for each in appended:
        x = stacked.pop(0)
        found[each] = Tensor(x.name, x.shape[1:], x.dtype, type=VarType.LOD_TENSOR_ARRAY)
    stacks = zip(stacked, node.attrs["stack_axes"], strict=True)
    return [*(found[each] for each in loop.carried), *(_moved(g, *pair) for pair in stacks)]


class _Origins(Origins):
    """Of a loop's step. What comes from outside it has been converted already."""

    def __init__(self, body: ir.Graph, outer: Tensors) -> None:
        super().__init__(body)
        self._outer = outer

    def number(self, value: ir.Value) -> float | None:
        constant = self._outer[value].constant if value in self._outer else None
        return constant.item() if constant is not None and constant.shape == (1,) else None

    def is_empty_array(self, value: ir.Value) -> bool:
        return self._outer[value].is_array and not self._outer[value].has_name


def _appending(loop: CountedLoop, array: CarriedValue) -> ir.Node:
    write = loop.appending(array)
    if write is None:
        raise UnsupportedError(
            f"the array '{array.old.name}' starts empty, so step i must write item i and read none"
        )
    return write


def _moved(g: Graph, stack: Tensor, axis: int) -> Tensor:
    """With its steps along `axis`. The run fails if there are none."""
    is_empty = g("Equal", g.sizes(stack.name, 0, 1), g.constant(0))
    name = g.checked(stack.name, is_empty, "an array is empty", stack.dtype)
    order = list(range(1, stack.rank))
    order.insert(axis % stack.rank, 0)
    shape = tuple(stack.shape[source] for source in order)
    return Tensor(g("Transpose", name, perm=order) if axis else name, shape, stack.dtype)
