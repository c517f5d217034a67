"""LoDTensor: an array, and the sequences that its rows form."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc._kernels.weights import hold
from fluidc.errors import UnsupportedError
from fluidc.fluid_api.execution.places import CPUPlace, check_place
from fluidc.fluid_api.programs.pickling import State, check_state, new_state
from fluidc.graph_compiler.dtypes import as_numpy_dtype
from fluidc.graph_compiler.ops.values import Array, Lod, lod_problem, offsets_of


class LoDTensor:
    """An array whose rows may be grouped into sequences, and those into longer ones.

    `numpy.array(tensor)` gives the rows. `create_lod_tensor` makes one in a single call.

    Args:
        recursive_sequence_lengths: A list of lengths for each level, outermost first.
    """

    __slots__ = ("_in_scope", "array", "offsets")

    def __init__(self, recursive_sequence_lengths: Sequence[Sequence[int]] = ()) -> None:
        self.array: Any = None
        self.offsets: Lod = ()
        self._in_scope = False
        if len(recursive_sequence_lengths):
            self.set_recursive_sequence_lengths(recursive_sequence_lengths)

    @classmethod
    def wrapping(cls, array: Array, lod: Lod = ()) -> "LoDTensor":
        """A tensor that takes over `array`, without a copy."""
        tensor = cls.__new__(cls)
        tensor.array, tensor.offsets, tensor._in_scope = array, lod, False
        return tensor

    def adopt(self, array: Any, lod: Lod) -> None:
        """Take over `array`, which nothing else may refer to."""
        if self._in_scope and array is not self.array and isinstance(array, np.ndarray):
            array = hold(array)
        self.array, self.offsets = array, lod

    def sharing_values(self) -> "LoDTensor":
        """Another tensor on the same array. That is safe while no run updates it in place."""
        twin = LoDTensor.wrapping(self.array, self.offsets)
        twin._in_scope = self._in_scope
        return twin

    def __getstate__(self) -> State:
        fields = {"array": self.array, "offsets": self.offsets, "in_scope": self._in_scope}
        return new_state(fields, {})

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if isinstance(state[0], int):
            check_state(self, state)
            array, lod, in_scope = (state[1][name] for name in ("array", "offsets", "in_scope"))
        else:
            # The first release wrote no version.
            array, lod, in_scope = state
        self.array, self._in_scope = None, in_scope
        self.adopt(array.copy() if isinstance(array, np.ndarray) else array, lod)

    def set(self, array: Any, place: CPUPlace | None = None, zero_copy: bool = False) -> None:
        """Copy `array` in, or with `zero_copy` share its memory. The LoD stays as it is."""
        check_place(place)
        values = np.asarray(array)
        dtype = as_numpy_dtype(values.dtype.newbyteorder("="))
        if zero_copy:
            self.check_shareable("zero_copy=True")
            self.adopt(np.require(np.atleast_1d(values), dtype, ["C", "A"]), self.offsets)
        else:
            self.adopt(np.array(values, dtype, order="C", ndmin=1), self.offsets)

    def check_shareable(self, action: str) -> None:
        # A write from outside would leave a parameter's packed copy stale.
        if self._in_scope:
            raise UnsupportedError(
                f"{action} is unsupported for a scope's tensor, which shares no memory. "
                "Copy the values with set()"
            )

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "LoDTensor":
        """A copy of some rows, without LoD. As in Fluid, an integer keeps its axis, at size 1."""
        array = self.array if self.array is not None else np.asarray(self)
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) > array.ndim:
            raise IndexError(f"the tensor has {array.ndim} axes, but the index has {len(parts)}")
        slices = tuple(map(_as_slice, parts, array.shape))
        return LoDTensor.wrapping(np.array(array[slices]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.array is None:
            raise ValueError("the tensor has no value yet: call set(), or run the startup program")
        # A write through a view of a parameter would leave its packed copy stale.
        if copy or self._in_scope:
            return np.array(self.array, dtype)
        return np.asarray(self.array, dtype)

    def shape(self) -> list[int]:
        """The shape of the array; `[0]` if there is none yet."""
        return [0] if self.array is None else list(self.array.shape)

    def lod(self) -> list[list[int]]:
        """The offsets at which sequences start, per level: `[[0, 2, 5]]`."""
        return [offsets.tolist() for offsets in self.offsets]

    def set_lod(self, lod: Sequence[Sequence[int]]) -> None:
        """Set the offsets. They are checked against the rows when the tensor is fed."""
        self.offsets = tuple(_levels(lod, "lod", "[[0, 2, 5]]"))

    def recursive_sequence_lengths(self) -> list[list[int]]:
        """The length of each sequence, per level: `[[2, 3]]`."""
        return [np.diff(offsets).tolist() for offsets in self.offsets]

    def set_recursive_sequence_lengths(
        self, recursive_sequence_lengths: Sequence[Sequence[int]]
    ) -> None:
        """Set the LoD from a list of lengths for each level, outermost first."""
        levels = _levels(recursive_sequence_lengths, "sequence lengths", "[[2, 3]]")
        if any(len(lengths) and lengths.min() < 0 for lengths in levels):
            raise ValueError(f"sequence lengths cannot be negative: {recursive_sequence_lengths}")
        self.offsets = tuple(map(offsets_of, levels))

    def has_valid_recursive_sequence_lengths(self) -> bool:
        """Whether the LoD accounts for exactly the tensor's rows."""
        return lod_problem(self.offsets, self.shape()[0]) is None

    def __repr__(self) -> str:
        return f"LoDTensor(lod={self.lod()}, {self.array!r})"


def _as_slice(index: int | slice, size: int) -> slice:
    if isinstance(index, slice):
        return index
    if not isinstance(index, int | np.integer):
        raise TypeError(
            f"a tensor takes integers and slices, not {index!r}; use numpy.array(tensor)"
        )
    if not -size <= index < size:
        raise IndexError(f"the index {index} is outside an axis of size {size}")
    start = int(index) % size
    return slice(start, start + 1)


def _levels(nested: Any, what: str, example: str) -> list[Array]:
    levels = [np.array(level) for level in nested]
    if any(level.ndim != 1 or (level.size and level.dtype.kind not in "iu") for level in levels):
        raise TypeError(f"{what} must be one list of integers per level, such as {example}")
    return [level.astype(np.int64, copy=False) for level in levels]


class LoDTensorArray(list[LoDTensor]):
    """A fetched tensor array."""


def create_lod_tensor(
    data: Any, recursive_seq_lens: Sequence[Sequence[int]], place: CPUPlace | None
) -> LoDTensor:
    """A batch of sequences, to feed to an input that has a `lod_level`.

    Args:
        data: An array `[rows, ...]`, a LoDTensor, or a list of sequences, which gains a last axis
            of size 1. It is copied.
        recursive_seq_lens: A list of lengths for each level, outermost first. The innermost
            lengths add up to the number of rows.
        place: `fluid.CPUPlace()` or None.

    Example:
        >>> words = fluid.create_lod_tensor([[7, 8], [9]], [[2, 1]], None)
        >>> np.array(words).tolist(), words.lod()
        ([[7], [8], [9]], [[0, 2, 3]])
    """
    tensor = LoDTensor(recursive_seq_lens)
    if isinstance(data, list):
        found, innermost = data, tensor.recursive_sequence_lengths()
        for lengths in innermost:
            if [len(sequence) for sequence in found] != lengths:
                raise ValueError(
                    f"the lengths of data's sequences are {[len(s) for s in found]}, "
                    f"but recursive_seq_lens says {lengths}"
                )
            found = [row for sequence in found for row in sequence]
        data = np.array(found, None if found else np.int64)[..., None]
    elif not isinstance(data, np.ndarray | LoDTensor):
        raise TypeError(f"data must be an array, a LoDTensor or a list, not {type(data).__name__}")
    tensor.set(data, place)
    if problem := lod_problem(tensor.offsets, len(tensor.array)):
        raise ValueError(f"create_lod_tensor: {problem}")
    return tensor


def create_random_int_lodtensor(
    recursive_seq_lens: Sequence[Sequence[int]],
    base_shape: Sequence[int],
    place: CPUPlace | None,
    low: int,
    high: int,
) -> LoDTensor:
    """Sequences of int64 rows of shape `base_shape`, uniform from `low` to `high` inclusive."""
    values = np.random.randint(low, high + 1, [sum(recursive_seq_lens[-1]), *base_shape], np.int64)
    return create_lod_tensor(values, recursive_seq_lens, place)
