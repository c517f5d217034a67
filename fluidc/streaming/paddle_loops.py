"""The recurrences in Paddle's model files, as the `recurrence` operator that fluidc builds."""

from fluidc.fluid_api.programs.program import Block, Operator
from fluidc.streaming.editing import replace

_BOOKKEEPING = ("read_from_array", "write_to_array", "shrink_rnn_memory")


def convert_static_rnn(op: Operator) -> None:
    inputs = {
        "Inputs": op.input("inputs"),
        "InitialStates": op.input("initial_states"),
        "Parameters": op.input("parameters"),
    }
    attrs = {
        "sub_block": op.attrs["sub_block"],
        "step_inputs": op.input("inputs"),
        "old_states": list(op.attrs.get("ex_states", [])),
        "static_inputs": [],
        "step_outputs": op.output("outputs"),
        "new_states": list(op.attrs.get("states", [])),
        "layout": "time_major",
        "reverse": bool(op.attrs.get("reverse")),
        "layer": op.type,
    }
    replace(op, ("recurrence", inputs, {"Outputs": op.output("outputs")}, attrs))


def _by_result(block: Block, kind: str) -> dict[str, Operator]:
    return {op.output("Out")[0]: op for op in block.ops if op.type == kind}


def _sources(block: Block, kind: str) -> dict[str, str]:
    """The input X of each operator of this type, by its result."""
    return {name: op.input("X")[0] for name, op in _by_result(block, kind).items()}


def _counter_of(loop: Operator, body: Block) -> list[str] | None:
    """The step number, if the loop is a DynamicRNN's, which counts up to the longest sequence."""
    root, test = loop.block, body.ops[-1] if body.ops else None
    if test is None or test.type != "less_than" or test.output("Out") != loop.input("Condition"):
        return None
    tables = _by_result(root, "lod_rank_table").values()
    if test.input("Y")[0] not in _by_result(root, "max_sequence_len"):
        return None
    return None if any(table.attrs.get("level") for table in tables) else test.input("X")


def convert_dynamic_rnn(loop: Operator) -> None:
    """Any other `while` stays as it is, and is refused later."""
    root = loop.block
    body = root.program.blocks[loop.attrs["sub_block"]]
    if (counter := _counter_of(loop, body)) is None:
        return
    sequences = _sources(root, "lod_tensor_to_array")
    first_states = _sources(root, "write_to_array")
    reordered = _sources(root, "reorder_lod_tensor_by_rank")
    reads, written = _sources(body, "read_from_array"), _sources(body, "write_to_array")
    shrunk = _sources(body, "shrink_rnn_memory")
    steps = {name: sequences[array] for name, array in reads.items() if array in sequences}
    memories = {name: reads[x] for name, x in shrunk.items() if reads.get(x) in first_states}
    statics = {name: reordered[x] for name, x in shrunk.items() if x in reordered}
    joined = {name: x for name, x in _sources(root, "array_to_lod_tensor").items() if x in written}
    bookkeeping = [op for op in body.ops if op.type in _BOOKKEEPING]
    if (
        len(reads) != len(steps) + len(memories)
        or len(shrunk) != len(memories) + len(statics)
        or not written.keys() >= set(memories.values())
        or any(op.input("I") != counter for op in bookkeeping)
    ):
        return
    step_ops = [op for op in body.ops[:-1] if op not in bookkeeping]
    step_ops = [op for op in step_ops if op.type != "increment" or op.input("X") != counter]
    if any(counter[0] in op.input_arg_names for op in step_ops):
        return

    body.ops = step_ops
    root.ops = [op for op in root.ops if joined.keys().isdisjoint(op.output_arg_names)]
    # Paddle sizes a first state like the first step, which has a row for each sequence.
    first_steps = _sources(root, "read_from_array")
    for fill in _by_result(root, "fill_constant_batch_size_like").values():
        if (array := first_steps.get(fill.input("Input")[0])) in sequences:
            fill.inputs["Input"] = [sequences[array]]
    initial = [first_states[array] for array in memories.values()]
    inputs = {
        "Inputs": list(steps.values()),
        "InitialStates": [reordered.get(name, name) for name in initial],
        "StaticInputs": list(statics.values()),
        "Parameters": body.outer_names()[0],
    }
    attrs = {
        "sub_block": body.idx,
        "step_inputs": list(steps),
        "old_states": list(memories),
        "static_inputs": list(statics),
        "step_outputs": [written[array] for array in joined.values()],
        "new_states": [written[array] for array in memories.values()],
        "layout": "sequences",
        "layer": "DynamicRNN",
    }
    for name, array in joined.items():
        root.var(name).shape = (-1, *body.visible_var(written[array]).shape[1:])
    replace(loop, ("recurrence", inputs, {"Outputs": list(joined)}, attrs))
