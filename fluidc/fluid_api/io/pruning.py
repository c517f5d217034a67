"""Cutting a program down to what computes its targets from its feeds."""

from collections.abc import Sequence

from fluidc.fluid_api.execution.attached import LOADERS
from fluidc.fluid_api.programs.dependencies import needed_operators, reads_and_writes
from fluidc.fluid_api.programs.program import Block, Program, Role


def pruned_for_inference(program: Program, feeds: Sequence[str], targets: Sequence[str]) -> Program:
    """A copy in inference mode, with only the operators, blocks and variables that are needed."""
    program = program.clone()
    program.current_block_idx = 0
    LOADERS.set(program, ())
    root = program.global_block()
    root.ops = [op for op in root.ops if not op.marks_feed_or_fetch]
    for name in feeds:
        _cut_off_definition(root, name)
    root.ops = [op for op in root.ops if op.role is not Role.OPTIMIZE]
    root.ops = needed_operators(root, targets)
    needed = set(targets).union(*(names for op in root.ops for names in reads_and_writes(op)))
    root.vars = {name: variable for name, variable in root.vars.items() if name in needed}
    _drop_unused_blocks(program)
    for op in (op for block in program.blocks for op in block.ops):
        if "is_test" in op.attrs:
            op.attrs["is_test"] = True
    return program


def _cut_off_definition(block: Block, name: str) -> None:
    """Where a computed variable is to be fed, let the operator that made it write elsewhere."""
    variable = block.var(name)
    if variable.is_data or variable.persistable:
        return
    maker = next((op for op in block.ops if name in op.output_arg_names), None)
    if maker is None:
        return
    unused = block.create_var(f"{name}@replaced", shape=variable.shape, dtype=variable.dtype)
    for slot, names in maker.outputs.items():
        maker.outputs[slot] = [unused.name if written == name else written for written in names]


def _drop_unused_blocks(program: Program) -> None:
    kept = [program.global_block()]
    for block in kept:
        for op in block.ops:
            if "sub_block" in op.attrs:
                inner = program.blocks[op.attrs["sub_block"]]
                inner.idx = op.attrs["sub_block"] = len(kept)
                inner.parent_idx = block.idx
                kept.append(inner)
    program.blocks = kept
