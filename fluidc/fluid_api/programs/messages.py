"""The messages of formats.proto. Their classes are made on first use, to keep imports fast."""

from functools import cache
from typing import Any

from fluidc.fluid_api.programs.descriptor import DESCRIPTOR

MOST_AXES = 32
MOST_LOD_LEVELS = 32


@cache
def _classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    (file,) = descriptor_pb2.FileDescriptorSet.FromString(DESCRIPTOR).file
    # In a pool of their own, they cannot clash with those of a real Paddle in this process.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    messages = pool.FindFileByName(file.name).message_types_by_name
    return {name: message_factory.GetMessageClass(message) for name, message in messages.items()}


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
