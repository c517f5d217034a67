"""Paddle saves a DynamicRNN as a `While` over tensor arrays. This reads it as a `scan` again."""

from fluidc.graph_compiler.ir.graph import Graph, Node, Value


def restore_dynamic_rnns(graph: Graph) -> None:
    """What it replaces stays as dead code. A loop of any other form is left alone."""
    for loop in [node for node in graph.nodes if node.type == "while_loop"]:
        readers = graph.readers()
        joins = [node for value in loop.writes for node in readers[value]]
        if not joins or any(node.type != "array_to_lod_tensor" for node in joins):
            continue
        try:
            nodes = _as_scan(graph.producers(), loop, joins)
        except _OtherForm:
            continue
        position = graph.nodes.index(loop)
        graph.nodes[position:position] = nodes
        graph.nodes = [node for node in graph.nodes if node not in joins]


class _OtherForm(Exception):
    pass


def _as_scan(outer: dict[Value, Node], loop: Node, joins: list[Node]) -> list[Node]:
    (body,), table = loop.bodies, joins[0].input("RankTable")
    makers = outer | body.producers()
    initial = dict(zip(body.params, loop.inputs["Carried"], strict=False))
    following = dict(zip(body.params, body.results, strict=False))
    last = dict(zip(loop.writes, body.results, strict=False))

    def maker(value: Value, kind: str) -> Node | None:
        node = makers.get(value)
        is_wanted = node and node.type == kind and node.inputs.get("RankTable", [table]) == [table]
        return node if is_wanted else None

    def source(value: Value, kind: str, slot: str = "X") -> Value:
        if (node := maker(value, kind)) is None:
            raise _OtherForm
        return node.input(slot)

    # Each of these maps a value of the step to the outer one that it comes from.
    inputs, states, statics, new_states, before = {}, {}, {}, [], []
    for node in body.nodes:
        if node.type == "read_from_array" and maker(node.input(), "lod_tensor_to_array"):
            inputs[node.output()] = source(node.input(), "lod_tensor_to_array")
        elif node.type == "shrink_rnn_memory" and maker(node.input(), "read_from_array"):
            if (array := source(node.input(), "read_from_array")) not in initial:
                raise _OtherForm
            states[node.output()] = source(initial[array], "write_to_array")
            new_states.append(source(following[array], "write_to_array"))
        elif node.type == "shrink_rnn_memory":
            statics[node.output()] = source(node.input(), "reorder_lod_tensor_by_rank")
    presorted, sequences = [], source(table, "lod_rank_table")
    for position, (state, start) in enumerate(states.items()):
        if maker(start, "reorder_lod_tensor_by_rank"):
            states[state] = source(start, "reorder_lod_tensor_by_rank")
            continue
        presorted.append(position)
        fill = maker(start, "fill_constant_batch_size_like")
        if fill and maker(fill.input("Input"), "read_from_array"):
            states[state] = start.renamed(start.name)
            slots = {"Input": [sequences]}, {"Out": [states[state]]}
            before.append(fill.derived(fill.type, *slots, **fill.attrs))
    params = [*inputs, *states, *statics]
    emitted = [source(last[join.input()], "write_to_array") for join in joins]
    step = Graph(params, _needed(body, params, emitted + new_states), emitted + new_states)
    if not inputs or not initial.keys().isdisjoint(step.free_values()):
        raise _OtherForm
    operands = {"Inputs": inputs, "InitialStates": states, "StaticInputs": statics}
    outputs = {
        "Outputs": [join.output() for join in joins],
        "FinalStates": [state.renamed(state.name + "@final") for state in states],
    }
    given = {slot: list(values.values()) for slot, values in operands.items()}
    scan = loop.derived("scan", given, outputs, layout="sequences", presorted=presorted)
    scan.body, scan.label = step, "DynamicRNN"
    scan.update_captures()
    return [*before, scan]


def _needed(body: Graph, params: list[Value], results: list[Value]) -> list[Node]:
    live, kept = set(results), []
    for node in reversed(body.nodes):
        if live.intersection(node.writes).difference(params):
            live.update(node.reads)
            kept.append(node)
    return kept[::-1]
