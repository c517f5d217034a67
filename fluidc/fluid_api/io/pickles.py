"""`.pdparams` and `.pdopt`: pickled dicts of arrays.

Reading imports nothing and calls nothing that the file names. It interprets the opcodes that
arrays and plain containers use, since `pickle.Unpickler` with a restricted `find_class` would
still hand unchecked state to NumPy, and trust sizes and nesting.
"""

import io
import math
import pickle
import pickletools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from fluidc.fluid_api.io import checksums
from fluidc.fluid_api.programs.messages import MOST_AXES
from fluidc.graph_compiler.ops.values import Array

_LITERAL = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|NONE|STRING|UNICODE|BYTES|BYTEARRAY)\d?")
_EMPTY = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_TUPLE": tuple}
_NUMPY_CORE = re.compile(r"^numpy\._?core\.")
_NUMERIC_CODE = re.compile(r"b1|[iu][1248]|f[248]")
# After a pickle of ours, where `pickle.load` has stopped, come this and the pickle's checksum.
_TRAILER = b"\nfluidc sha256 "
_TRAILER_BYTES = len(_TRAILER) + checksums.DIGITS


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # NumPy 2 would name its private module, which the NumPy beside Paddle does not have.
        if type(value) is np.ndarray:
            return np.ndarray, ((0,),), value.__reduce__()[2]
        return NotImplemented


def write_state(state: Mapping[str, Array], file: BinaryIO) -> None:
    written = checksums.write_with_checksum(
        lambda target: _Pickler(target, protocol=2).dump(dict(state)), file
    )
    file.write(_TRAILER + written.encode())


def read_state(file: BinaryIO) -> dict[str, Any]:
    data = file.read()
    if data[-_TRAILER_BYTES:].startswith(_TRAILER):
        data, expected = data[:-_TRAILER_BYTES], data[-checksums.DIGITS :]
        checksums.verify(checksums.checksum(data), expected.decode("latin-1"))
    machine = _Machine(len(data))
    try:
        for name, argument in _opcodes(data):
            machine.step(name, argument)
        (state,) = machine.stack
    except (IndexError, KeyError, TypeError, AttributeError, OverflowError, DeprecationWarning):
        raise ValueError("it is not an intact pickle of arrays") from None
    if not isinstance(state, dict):
        raise ValueError(
            f"it holds a {type(state).__name__}, but a dict of arrays is needed. "
            "If Paddle 2's paddle.save wrote it, paddle.load reads it"
        )
    return state


def _opcodes(data: bytes) -> Iterator[tuple[str, Any]]:
    stream = io.BytesIO(data)
    opcodes = pickletools.genops(stream)
    while True:
        # Python 2's default protocol quotes an array's bytes, and pickletools insists on ASCII.
        if data.startswith(pickle.STRING, stream.tell()):
            quoted = stream.readline()[1:].rstrip(b"\r\n")
            if len(quoted) < 2 or quoted[:1] + quoted[-1:] not in (b"''", b'""'):
                raise ValueError("it is not an intact pickle of arrays")
            yield "STRING", quoted[1:-1].decode("unicode_escape")
            continue
        opcode, argument, _ = next(opcodes)
        yield opcode.name, argument
        if opcode.name == "STOP":
            if stream.read().strip():
                raise ValueError("it is damaged: bytes follow the end of its pickle")
            return


@dataclass
class _Dtype:
    """Stands in for a dtype, whose byte order arrives after it is made."""

    value: np.dtype[Any]


class _Machine:
    def __init__(self, file_size: int) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        # Data is decoded at most once and becomes an array once, however often it is referred to.
        self.allowance = 2 * file_size
        self.makers: dict[str, Any] = {
            "collections.OrderedDict": lambda pairs=(): self._filled({}, pairs),
            "_codecs.encode": lambda text, _encoding: self._bytes(text),
            "__builtin__.bytes": lambda: b"",
            # Paddle 2 pickles a tensor as a call that makes the tuple (name, array).
            "__builtin__.tuple": self._tuple,
            "builtins.tuple": self._tuple,
            "numpy.dtype": self._dtype,
            "numpy.ndarray": lambda *_: np.empty(0),
            "numpy.multiarray._reconstruct": lambda *_: np.empty(0),
            "numpy.multiarray.scalar": lambda dtype, data: self._array(data, dtype, (), "C")[()],
            "numpy.numeric._frombuffer": self._array,
        }

    def step(self, name: str, argument: Any) -> None:
        stack = self.stack
        if _LITERAL.fullmatch(name):
            stack.append(argument)
        elif name in _EMPTY:
            stack.append(_EMPTY[name]())
        elif name in ("NEWTRUE", "NEWFALSE"):
            stack.append(name == "NEWTRUE")
        elif name == "MARK":
            self.marks.append(len(stack))
        elif name in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self.memo[len(self.memo) if argument is None else argument] = stack[-1]
        elif name in ("GET", "BINGET", "LONG_BINGET"):
            stack.append(self.memo[argument])
        elif name.startswith("TUPLE"):
            stack.append(tuple(self._take(int(name[5:]) if len(name) > 5 else None)))
        elif name == "LIST":
            stack.append(self._take(None))
        elif name in ("APPEND", "APPENDS"):
            items = self._take(1 if name == "APPEND" else None)
            list.extend(stack[-1], items)
        elif name in ("SETITEM", "SETITEMS", "DICT"):
            items = self._take(2 if name == "SETITEM" else None)
            pairs = list(zip(items[::2], items[1::2], strict=True))
            stack.append(self._filled({} if name == "DICT" else stack.pop(), pairs))
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(self._maker(".".join(argument.split(" ") if argument else self._take(2))))
        elif name == "REDUCE":
            maker, arguments = self._take(2)
            self._spend(len(arguments))
            stack.append(maker(*arguments))
        elif name == "BUILD":
            state = stack.pop()
            self._build(stack[-1], state)
        elif name not in ("PROTO", "FRAME", "STOP", "READONLY_BUFFER"):
            raise ValueError(f"only arrays and plain containers are read, not the opcode {name}")

    def _take(self, count: int | None) -> list[Any]:
        """Pop `count` items, or else all that follow the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if not 0 <= start <= len(self.stack):
            raise IndexError
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def _spend(self, size: int) -> None:
        self.allowance -= size
        if self.allowance < 0:
            raise ValueError("it describes more data than it holds")

    def _maker(self, path: str) -> Any:
        maker = self.makers.get(_NUMPY_CORE.sub("numpy.", path[:100]))
        if maker is None:
            raise ValueError(f"only arrays and plain containers are read, not {path[:100]!r}")
        return maker

    def _filled(self, mapping: dict[str, Any], pairs: Any) -> dict[str, Any]:
        self._spend(len(pairs))
        for key, value in pairs:
            if not isinstance(key, str):
                raise ValueError(f"a key is a {type(key).__name__}, but names are needed")
            dict.__setitem__(mapping, key, value)
        return mapping

    def _bytes(self, data: str | bytes | bytearray) -> bytes:
        """Python 2's byte strings, and bytes under protocol 2, arrive as Latin-1 text."""
        if not isinstance(data, str | bytes | bytearray):
            raise TypeError
        self._spend(len(data))
        return data.encode("latin-1") if isinstance(data, str) else bytes(data)

    def _tuple(self, items: tuple[Any, ...]) -> tuple[Any, ...]:
        if not isinstance(items, tuple):
            raise TypeError
        return items

    def _dtype(self, code: str, *_flags: Any) -> _Dtype:
        if not _NUMERIC_CODE.fullmatch(code):
            raise ValueError(f"only numeric arrays are read, not those of type {code[:20]!r}")
        return _Dtype(np.dtype(code))

    def _array(self, data: Any, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> Array:
        data = self._bytes(data)
        if len(shape) > MOST_AXES or not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError("an array has an impossible shape")
        if math.prod(shape) * dtype.value.itemsize != len(data):
            raise ValueError(f"an array of {dtype.value}{list(shape)} has {len(data)} bytes")
        flat = np.frombuffer(data, dtype.value)
        flat = flat.view(np.uint8) != 0 if flat.dtype.kind == "b" else flat
        return flat.reshape(shape, order=order).astype(flat.dtype.newbyteorder("="), order="C")

    def _build(self, target: Any, state: tuple[Any, ...]) -> None:
        if isinstance(target, _Dtype):
            target.value = target.value.newbyteorder(state[1])
        elif isinstance(target, np.ndarray):
            _, shape, dtype, is_fortran, data = state
            array = self._array(data, dtype, shape, "F" if is_fortran else "C")
            checked: Any = (1, array.shape, array.dtype, False, array.tobytes())
            target.__setstate__(checked)
        else:
            raise TypeError
