"""What must hold of a program from a file before it may be compiled.

Sizes, ids and offsets are known only in a run, where each operator checks its own.
"""

from fluidc.errors import UnsupportedError
from fluidc.fluid_api.io.attributes import accepted_attributes, attribute_kind
from fluidc.fluid_api.programs.program import Operator, Program
from fluidc.fluid_api.programs.serialization import OperatorRules, set_operator_rules
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.nn.quantized import check_version
from fluidc.graph_compiler.ops.registry import OpDef, Slot

_RUNS_PYTHON = frozenset({"py_func"})
_MARKERS = {"feed": "Out", "fetch": "X"}


def check_program(program: Program) -> None:
    """Refuse what is unsupported or inconsistent, and drop the attributes that are mere hints."""
    ops = [op for block in program.blocks for op in block.ops]
    if unsupported := sorted({op.type for op in ops if not _is_loadable(op.type)}):
        raise UnsupportedError(f"a model cannot use the operators {', '.join(unsupported)}")
    claimed: set[int] = set()
    # A block's operator lists what the block reads, but takes no value from that list.
    read = {name for op in ops if "sub_block" not in op.attrs for name in op.input_arg_names}
    for op in ops:
        try:
            if op.type in _MARKERS:
                _check_marker(op)
                continue
            op.attrs = accepted_attributes(OPERATORS[op.type], op.attrs)
            _check_slots(op, OPERATORS[op.type], read)
            if op.type == "dequantize_weight":
                check_version(op.attrs["version"])
            if "sub_block" in op.attrs:
                _claim_block(op, claimed)
        except (ValueError, UnsupportedError) as error:
            raise type(error)(f"{op.type}: {error}") from None
    for kind in _MARKERS:
        columns = sorted(op.attrs["col"] for op in ops if op.type == kind)
        if columns != list(range(len(columns))):
            raise ValueError(f"its {kind} operators are numbered {columns}")
    for name in marked_names(program, "feed"):
        program.global_block().var(name).is_data = True


def marked_names(program: Program, kind: str) -> list[str]:
    """The variables of the program's "feed" or "fetch" operators, in their order."""
    ops = [op for op in program.global_block().ops if op.type == kind]
    return [_marked(op)[0] for op in sorted(ops, key=lambda op: op.attrs["col"])]


def _marked(op: Operator) -> list[str]:
    return (op.outputs if op.type == "feed" else op.inputs).get(_MARKERS[op.type], [])


def _is_loadable(kind: str) -> bool:
    if kind in OPERATORS:
        return not OPERATORS[kind].internal and kind not in _RUNS_PYTHON
    return kind in _MARKERS


def _check_marker(op: Operator) -> None:
    if op.block.idx or len(_marked(op)) != 1 or type(op.attrs.get("col")) is not int:
        raise ValueError("it must be in block 0, and have one variable and a column")
    op.block.var(_marked(op)[0])
    op.attrs = {"col": op.attrs["col"]}


def _check_slots(op: Operator, definition: OpDef, read: set[str]) -> None:
    for name in op.input_arg_names + op.output_arg_names:
        op.block.visible_var(name)
    # Paddle declares many outputs for its gradients alone; they may stay uncomputed.
    used = {slot for slot, names in op.inputs.items() if names}
    used -= {slot.name for slot in definition.inputs}
    outputs = {slot.name for slot in definition.outputs}
    for key, names in op.outputs.items():
        if key not in outputs and read.intersection(names).difference(op.input_arg_names):
            used.add(key)
    if used:
        raise UnsupportedError(f"the slot {', '.join(sorted(used))} is not supported")
    for slot in definition.inputs:
        _check_count(slot, op.input(slot.name), slot.optional)
    for slot in definition.outputs:
        _check_count(slot, op.output(slot.name), may_be_empty=True)


def _check_count(slot: Slot, names: list[str], may_be_empty: bool) -> None:
    if (not names and not may_be_empty) or (len(names) > 1 and not slot.many):
        raise ValueError(f"the slot {slot.name} cannot hold {len(names)} variables")


def _claim_block(op: Operator, claimed: set[int]) -> None:
    """Blocks form a tree: with a cycle compiling would never end, and sharing could multiply it."""
    index, blocks = op.attrs["sub_block"], op.block.program.blocks
    if not 0 < index < len(blocks) or blocks[index].parent_idx != op.block.idx or index in claimed:
        raise ValueError(f"block {index} is not a block of its own inside block {op.block.idx}")
    claimed.add(index)


set_operator_rules(OperatorRules(attribute_kind, check_program))
