"""Rewriting a program so that each loop is a `recurrence`, and every frame that is fed counts."""

from fluidc.fluid_api.programs.program import Block, Operator, Program
from fluidc.streaming.editing import Call, new_variable, replace
from fluidc.streaming.paddle_loops import convert_dynamic_rnn, convert_static_rnn


def normalize(program: Program) -> None:
    block = program.global_block()
    for op in list(block.ops):
        if op.type == "recurrent":
            convert_static_rnn(op)
        elif op.type == "while":
            convert_dynamic_rnn(op)
    for name in [name for op in block.ops if (name := _lengths_read_by(op))]:
        readers = [op for each in program.blocks for op in each.ops if name in op.input_arg_names]
        is_fed = block.var(name).last_writer() is None and not block.var(name).persistable
        if is_fed and all(_lengths_read_by(op) == name for op in readers):
            for op in readers:
                _drop_lengths(op)


def drop_statistics_updates(program: Program) -> None:
    """At inference `batch_norm` stores its moving statistics as they were."""
    for op in (op for block in program.blocks for op in block.ops):
        if op.type == "batch_norm" and op.attrs.get("is_test"):
            op.outputs = {"Y": op.output("Y")}


def _lengths_read_by(op: Operator) -> str | None:
    if op.block.idx:
        return None
    if op.type == "recurrence" and op.input("Lengths"):
        return op.input("Lengths")[0]
    return op.input("X")[0] if _masked_input(op) else None


def _maker(block: Block, names: list[str], kind: str) -> Operator | None:
    maker = block.var(names[0]).last_writer() if names else None
    return maker if maker is not None and maker.type == kind else None


def _masked_input(op: Operator) -> str | None:
    """The x of `sequence_mask(lengths, shape(x)[0])`, which is how Paddle's `rnn` masks."""
    if op.type != "sequence_mask":
        return None
    cut = _maker(op.block, op.input("MaxLenTensor"), "slice")
    if cut is None or (list(cut.attrs["starts"]), list(cut.attrs["ends"])) != ([0], [1]):
        return None
    shape = _maker(op.block, cut.input("Input"), "shape")
    return shape.input("Input")[0] if shape else None


def _drop_lengths(op: Operator) -> None:
    if op.type == "recurrence":
        del op.inputs["Lengths"]
        return
    block, x, dtype = op.block, _masked_input(op), op.attrs["out_dtype"]
    factors, fills = [], []
    # The mask is `[batch, time]`, and x is `[time, batch, ...]`.
    for axis, shape in enumerate(([-1, 1], [1, -1])):
        factors.append(new_variable(block, "ones", shape, dtype))
        attrs = {"shape": shape, "dtype": dtype, "value": 1.0}
        attrs |= {"input_dim_idx": 1 - axis, "output_dim_idx": axis}
        fills.append(("fill_constant_batch_size_like", {"Input": x}, {"Out": factors[-1]}, attrs))
    mask = block.var(op.output("Y")[0])
    mask.shape = (-1, -1)
    product: Call = ("elementwise_mul", dict(zip("XY", factors, strict=True)), {"Out": mask}, {})
    replace(op, *fills, product)
