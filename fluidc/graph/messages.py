"""The protobuf messages of Fluid's files. They are built on first use, to keep imports fast."""

from functools import cache
from typing import Any

# Each field is `name:type=number`; `*` marks a repeated one. Enums travel as int32. Numbers from
# 1001 up are fluidc's own, and Paddle skips them.
_MESSAGES = {
    "TensorDesc": "data_type:int32=1 dims:*int64=2",
    "LoDTensorDesc": "tensor:TensorDesc=1 lod_level:int32=2",
    "VarType": "type:int32=1 selected_rows:TensorDesc=2 lod_tensor:LoDTensorDesc=3 "
    "tensor_array:LoDTensorDesc=4",
    "VarDesc": "name:string=1 type:VarType=2 persistable:bool=3 need_check_feed:bool=4",
    "Slot": "parameter:string=1 arguments:*string=2",
    "Attr": "name:string=1 type:int32=2 i:int32=3 f:float=4 s:string=5 ints:*int32=6 "
    "floats:*float=7 strings:*string=8 b:bool=10 bools:*bool=11 block_idx:int32=12 l:int64=13 "
    "blocks_idx:*int32=14 longs:*int64=15 doubles:*double=1001",
    "OpDesc": "inputs:*Slot=1 outputs:*Slot=2 type:string=3 attrs:*Attr=4",
    "BlockDesc": "idx:int32=1 parent_idx:int32=2 vars:*VarDesc=3 ops:*OpDesc=4",
    "Version": "version:int64=1",
    "ProgramDesc": "blocks:*BlockDesc=1 version:Version=4 fluidc_format:int32=1001",
}


@cache
def _classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="fluidc.proto", package="fluidc")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for text in fields.split():
            field_name, kind, number = text.replace("=", ":").split(":")
            field = message.field.add(name=field_name, number=int(number))
            field.label = field.LABEL_REPEATED if "*" in kind else field.LABEL_OPTIONAL
            kind = kind.lstrip("*")
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".fluidc.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"fluidc.{name}"))
        for name in _MESSAGES
    }


def new_message(name: str, **fields: Any) -> Any:
    return _classes()[name](**fields)


def parse_message(name: str, data: bytes) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return _classes()[name].FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise ValueError(f"it is damaged or cut short (not a valid {name})") from None


def checked_text(value: str | bytes) -> str:
    """The runtime hands over a string that is not UTF-8 as bytes."""
    if isinstance(value, bytes):
        raise ValueError(f"the text {value[:40]!r} is not UTF-8")
    return value
