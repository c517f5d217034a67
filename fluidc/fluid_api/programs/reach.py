"""Which variables of a program a gradient reaches."""

from collections.abc import Sequence

from fluidc.fluid_api.programs.program import Block, Operator
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import FLOATS, VarType
from fluidc.graph_compiler.ops.registry import OPERATORS


def reached_by_gradient(
    block: Block, operators: Sequence[Operator], targets: list[Variable], stopped: set[str]
) -> list[Variable]:
    """The tensors that it reaches from `targets` through `operators`, in the order of names."""

    def admits(name: str) -> bool:
        variable = block.find_visible(name)
        if variable is None or name in stopped:
            return False
        return variable.dtype in FLOATS or variable.type == VarType.LOD_TENSOR_ARRAY

    names = {target.name for target in targets if admits(target.name)}
    for op in reversed(operators):
        inputs, outputs = OPERATORS[op.type].gradient_paths if op.type in OPERATORS else ((), ())
        if any(name in names for slot in outputs for name in op.outputs.get(slot, ())):
            names.update(filter(admits, (n for slot in inputs for n in op.inputs.get(slot, ()))))
    variables = map(block.visible_var, sorted(names))
    return [variable for variable in variables if variable.type == VarType.LOD_TENSOR]


def operators_before(block: Block) -> list[Operator]:
    """Those of the blocks around it, and then its own."""
    outer = operators_before(block.program.blocks[block.parent_idx]) if block.idx else []
    return outer + block.ops
