"""Programs as ProgramDesc messages: the contents of `__model__` and `.pdmodel`."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fluidc.errors import DAMAGED, UnsupportedError
from fluidc.fluid_api.programs import quirks
from fluidc.fluid_api.programs.attributes import read_attribute, write_attribute
from fluidc.fluid_api.programs.later_releases import check_later_program
from fluidc.fluid_api.programs.messages import (
    MOST_AXES,
    MOST_LOD_LEVELS,
    checked_text,
    new_message,
    parse_message,
)
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES, VarType
from fluidc.graph_compiler.roles import Role

if TYPE_CHECKING:
    from fluidc.fluid_api.programs.program import Block, Operator, Program

# Raise this when an operator or a field of our own changes its meaning.
FORMAT_VERSION = 1
_PADDLE_VERSION = 1_008_005
# The seal opens the file: field 1002, with 64 digits that are the SHA-256 of the rest. A tool that
# edits the program writes that field last, or not at all, and then it does not count.
SEAL_TAG = b"\xd2\x3e\x40"
_SEAL_BYTES = len(SEAL_TAG) + 64
_SEAL_WITH_ANY_TAG = re.compile(rb".{3}[0-9a-f]{64}", re.DOTALL)
_ROLE_BITS = {Role.SCHEDULE: 16, Role.OPTIMIZE: 2, Role.BACKWARD: 1}
_TENSOR_FIELDS = {VarType.LOD_TENSOR: "lod_tensor", VarType.LOD_TENSOR_ARRAY: "tensor_array"}


class OperatorRules(NamedTuple):
    """What files need to know of the operators, which are declared above this package."""

    # Given an operator's type and an attribute's name: bool, int, float or str, or None for any.
    attribute_kind: Callable[[str, str], type | None]
    # Raises if a program that has just been read must not be compiled.
    check_program: Callable[[Program], None]


# `io` sets this when it is imported. There is no default, so nothing is ever read unchecked.
_rules: OperatorRules


def set_operator_rules(rules: OperatorRules) -> None:
    global _rules
    _rules = rules


def serialize_program(program: Program, tensor_checksums: Sequence[str] = ()) -> bytes:
    message = new_message(
        "ProgramDesc", fluidc_format=FORMAT_VERSION, fluidc_tensor_checksums=tensor_checksums
    )
    message.version.version = _PADDLE_VERSION
    for block in program.blocks:
        described = message.blocks.add(idx=block.idx, parent_idx=block.parent_idx)
        for variable in block.vars.values():
            _write_variable(described.vars.add(), variable)
        for op in block.ops:
            _write_operator(described.ops.add(), op)
    return _sealed(message.SerializeToString())


def _sealed(data: bytes) -> bytes:
    return SEAL_TAG + hashlib.sha256(data).hexdigest().encode() + data


def parse_into(program: Program, data: bytes) -> Program:
    """Fill a new `program` with what `data` describes, check every part, and return it."""
    has_seal = data.startswith(SEAL_TAG) or _SEAL_WITH_ANY_TAG.match(data)
    if has_seal and data != _sealed(data[_SEAL_BYTES:]):
        raise ValueError(DAMAGED)
    message = parse_message("ProgramDesc", data)
    if message.fluidc_format > FORMAT_VERSION:
        raise UnsupportedError(
            f"it has format version {message.fluidc_format}, and this fluidc reads up to version "
            f"{FORMAT_VERSION}. Upgrade fluidc"
        )
    if not message.blocks:
        raise ValueError("it holds no program")
    release = later_release(message)
    try:
        _read_program(message, program)
        if release:
            check_later_program(program, release)
    except (ValueError, UnsupportedError) as error:
        if release:
            raise UnsupportedError(f"Paddle {release} wrote it: {error}") from None
        raise
    return program


def later_release(message: Any) -> str | None:
    """The release that wrote a ProgramDesc, such as "2.6", unless that was Fluid 1.x."""
    major, rest = divmod(message.version.version, 1_000_000)
    return f"{major}.{rest // 1000}" if major >= 2 else None


def _read_program(message: Any, program: Program) -> None:
    program.blocks = []
    for position, described in enumerate(message.blocks):
        parents = range(position) if position else [-1]
        if described.idx != position or described.parent_idx not in parents:
            raise ValueError(
                f"block {position} claims to be block {described.idx}, in {described.parent_idx}"
            )
        block = program.append_block(described.parent_idx)
        for variable in described.vars:
            _read_variable(variable, block)
        for op in described.ops:
            _read_operator(op, block)
    _rules.check_program(program)
    is_paddles = not message.HasField("fluidc_format")
    for block in program.blocks:
        for op in block.ops:
            op.attrs = quirks.loaded_attributes(op.type, op.attrs, is_paddles)


def _write_variable(message: Any, variable: Variable) -> None:
    message.name, message.type.type = variable.name, variable.type
    message.persistable, message.need_check_feed = variable.persistable, variable.need_check_feed
    if variable.type in _TENSOR_FIELDS:
        holder = getattr(message.type, _TENSOR_FIELDS[variable.type])
        holder.lod_level, tensor = variable.lod_level, holder.tensor
    elif variable.type == VarType.SELECTED_ROWS:
        tensor = message.type.selected_rows
    else:
        return
    tensor.data_type = variable.dtype
    tensor.dims.extend(variable.shape)


def _read_variable(message: Any, block: Block) -> None:
    name, kind = checked_text(message.name), VarType(message.type.type)
    if not name or block.has_var(name):
        raise ValueError(f"the variable name {name!r} is empty, or is declared twice")
    holder = getattr(message.type, _TENSOR_FIELDS.get(kind, "lod_tensor"))
    tensor = message.type.selected_rows if kind == VarType.SELECTED_ROWS else holder.tensor
    # Paddle leaves the element type of some temporaries out, or at the number of their kind.
    is_untyped = not tensor.HasField("data_type") or tensor.data_type == VarType.LOD_TENSOR
    dtype = VarType.FP32 if is_untyped else tensor.data_type
    if dtype not in NUMPY_DTYPES:
        raise ValueError(f"'{name}' has the unknown element type {dtype}")
    if len(tensor.dims) > MOST_AXES or holder.lod_level > MOST_LOD_LEVELS:
        raise ValueError(f"'{name}' has {len(tensor.dims)} axes and {holder.lod_level} LoD levels")
    block.create_var(
        name,
        shape=list(tensor.dims),
        dtype=dtype,
        lod_level=max(holder.lod_level, 0),
        type=kind,
        persistable=message.persistable,
        need_check_feed=message.need_check_feed,
        is_data=message.need_check_feed,
    )


def _write_operator(message: Any, op: Operator) -> None:
    message.type = op.type
    for slots, described in ((op.inputs, message.inputs), (op.outputs, message.outputs)):
        for slot, names in slots.items():
            described.add(parameter=slot, arguments=names)
    for name, value in quirks.attributes_to_save(op.type, op.attrs).items():
        # Python code is never saved. The operator stays, so loading refuses it by name.
        if not callable(value):
            write_attribute(message.attrs.add(), name, value, _rules.attribute_kind(op.type, name))
    if op.role in _ROLE_BITS:
        write_attribute(message.attrs.add(), "op_role", _ROLE_BITS[op.role])


def _read_operator(message: Any, block: Block) -> None:
    inputs, outputs = (
        {checked_text(slot.parameter): list(map(checked_text, slot.arguments)) for slot in slots}
        for slots in (message.inputs, message.outputs)
    )
    attrs = {checked_text(attr.name): read_attribute(attr) for attr in message.attrs}
    bits = attrs.pop("op_role", 0)
    if not isinstance(bits, int):
        raise ValueError(f"op_role must be a number, but is {bits!r:.60}")
    op = block.append_op(checked_text(message.type), inputs, outputs, attrs)
    op.role = next((role for role, bit in _ROLE_BITS.items() if bits & bit), Role.FORWARD)
    op.origin = ""
