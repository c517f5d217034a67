"""In a stream every frame that is fed counts, so an input of sequence lengths is not needed."""

from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ops.control.scan import scan
from fluidc.graph_compiler.ops.sequence.sequence_ids import sequence_mask
from fluidc.graph_compiler.ops.tensor.shaping import sizes_of
from fluidc.graph_compiler.ops.tensor.slicing import plain_slice
from fluidc.graph_compiler.passes.origins import Origins, has_attributes


def drop_lengths(graph: Graph) -> None:
    """Those that only loops and masks of the steps read. Loops with others are refused later."""
    origins, readers = Origins(graph), graph.readers()
    replacements: dict[Node, list[Node]] = {}
    for lengths in graph.params:
        if lengths.is_weight or lengths in graph.results:
            continue
        loops = [node for node in readers[lengths] if _reads_only_as_lengths(node, lengths)]
        masks = {node: _masked_steps(node, origins) for node in readers[lengths]}
        if all(node in loops or steps for node, steps in masks.items()):
            for loop in loops:
                del loop.inputs["Lengths"]
            replacements |= {node: _ones(node, steps) for node, steps in masks.items() if steps}
    graph.nodes = [new for node in graph.nodes for new in replacements.get(node, [node])]


def _reads_only_as_lengths(node: Node, value: Value) -> bool:
    is_loop_over_it = node.op is scan and node.inputs.get("Lengths") == [value]
    return is_loop_over_it and node.reads.count(value) == 1


def _masked_steps(node: Node, origins: Origins) -> Value | None:
    """The x, `[time, batch, ...]`, of `sequence_mask(lengths, shape(x)[0])`."""
    if node.op is not sequence_mask or "MaxLenTensor" not in node.inputs:
        return None
    cut = origins.constant_maker(node.input("MaxLenTensor"), plain_slice)
    if cut is None or len(cut.reads) > 1 or not has_attributes(cut, starts=[0], ends=[1]):
        return None
    shape = origins.constant_maker(cut.input("Input"), sizes_of)
    return None if shape is None else shape.input("Input")


def _ones(mask: Node, steps: Value) -> list[Node]:
    """The mask, `[batch, time]`, as a column of ones times a row of ones."""
    result, fills = mask.output("Y"), []
    for axis, shape in enumerate([(-1, 1), (1, -1)]):
        ones = Value(f"{result.name}@ones", shape, result.dtype)
        attrs = {"shape": list(shape), "dtype": int(result.dtype), "value": 1.0}
        attrs |= {"input_dim_idx": 1 - axis, "output_dim_idx": axis}
        fill = mask.derived(
            "fill_constant_batch_size_like", {"Input": [steps]}, {"Out": [ones]}, **attrs
        )
        fills.append(fill)
    result.shape = (-1, -1)
    factors = {"X": fills[0].writes, "Y": fills[1].writes}
    return [*fills, mask.derived("elementwise_mul", factors, {"Out": [result]})]
