"""`While` as ONNX's `Loop`, and a branch as its `If`."""

from collections.abc import Mapping

from fluidc.graph.dtypes import VarType
from fluidc.ir import graph as ir
from fluidc.onnx.graph import Graph, Tensor, require
from fluidc.onnx.repetition import Step, either, repeat
from fluidc.onnx.scans import RunBody

Tensors = Mapping[ir.Value, Tensor]


def _scalar(g: Graph, x: Tensor) -> str:
    return g.squeeze(x.name, range(x.rank))


def convert_branch(g: Graph, node: ir.Node, outer: Tensors, run: RunBody) -> list[Tensor]:
    with g.body() as taken:
        results = run(node.bodies[0], [])
        require(not any(x.lengths for x in results), "a branch gives sequences")
        taken.outputs.extend(x.declared_as(g("Identity", x.name)) for x in results)
    with g.body() as skipped:
        before = [
            _placeholder(g, new) if old is ir.NOTHING else outer[old]
            for old, new in zip(node.inputs["Carried"], results, strict=True)
        ]
        skipped.outputs.extend(x.declared_as(g("Identity", x.name)) for x in before)
    condition = _scalar(g, outer[node.input("Condition")])
    names = g.several(len(results), "If", condition, then_branch=taken, else_branch=skipped)
    return [either(*pair).like(name) for name, *pair in zip(names, results, before, strict=True)]


def _placeholder(g: Graph, like: Tensor) -> Tensor:
    """For a variable that has no value, so nothing reads it."""
    sizes = [1] * like.is_array + [max(size, 1) for size in like.shape]
    return like.like(g.full(g.constant(sizes), 0, like.dtype))


def convert_while(g: Graph, node: ir.Node, outer: Tensors, run: RunBody) -> list[Tensor]:
    (body,) = node.bodies
    following = dict(zip(body.params, body.results, strict=False))
    initial = dict(zip(body.params, node.inputs["Carried"], strict=True))
    require(ir.NOTHING not in initial.values(), "it writes a variable that has no value before it")
    starts = {param: outer[value] for param, value in initial.items()}
    collected = {
        param: _item_of_each_step(body, param, following, starts)
        for param, start in starts.items()
        if start.is_array and not start.has_name
    }
    kept = [param for param in body.params if param not in collected]
    results = [*(following[param] for param in kept), *collected.values(), body.results[-1]]
    writes = {following[param] for param in collected}
    reduced = ir.Graph(kept, [n for n in body.nodes if writes.isdisjoint(n.writes)], results)

    def step(_: str, states: list[Tensor]) -> Step:
        *made, condition = run(reduced, states)
        return Step(made[: len(kept)], made[len(kept) :], _scalar(g, condition))

    condition = _scalar(g, outer[node.input("Condition")])
    finals, stacked = repeat(g, [starts[param] for param in kept], step, condition=condition)
    arrays = [Tensor(x.name, x.shape[1:], x.dtype, type=VarType.LOD_TENSOR_ARRAY) for x in stacked]
    found = dict(zip([*kept, *collected], finals + arrays, strict=True))
    return [found[param] for param in body.params]


def _item_of_each_step(
    body: ir.Graph, array: ir.Value, following: Mapping[ir.Value, ir.Value], starts: Tensors
) -> ir.Value:
    """What step i writes at position i of an array that starts empty."""
    makers, uses = body.producers(), body.use_counts()
    write = makers.get(following[array])
    problem = f"the array '{array.name}' starts empty, so step i must write its item i, and no more"
    require(write and write.type == "write_to_array" and write.input("Array") is array, problem)
    assert write is not None
    counter = write.input("I")
    require(uses[array] == uses[following[array]] == 1 and counter in following, problem)
    advance, first = makers.get(following[counter]), starts[counter].constant
    is_counted = advance and advance.type == "increment" and advance.attrs["step"] == 1
    require(advance and is_counted and advance.input() is counter, problem)
    require(first is not None and first.item() == 0, problem)
    return write.input()
