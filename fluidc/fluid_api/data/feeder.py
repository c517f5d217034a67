"""DataFeeder: from a list of samples to a feed."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fluidc.fluid_api.data.passes import whole_chunks
from fluidc.fluid_api.data.readers import map_all
from fluidc.fluid_api.execution.conversions import LostValue, converted
from fluidc.fluid_api.execution.places import CPUPlace, check_place, cpu_places
from fluidc.fluid_api.execution.tensor import LoDTensor
from fluidc.fluid_api.programs.defaults import default_main_program
from fluidc.fluid_api.programs.program import Program
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES
from fluidc.graph_compiler.ops.values import Array, offsets_of

__all__ = ["DataFeeder"]

Feed = dict[str, LoDTensor]


class Field:
    """Stacks one variable's entries in a batch of samples."""

    def __init__(self, variable: Variable) -> None:
        self.name, self.shape, self.lod_level = variable.name, variable.shape, variable.lod_level
        self.dtype = NUMPY_DTYPES[variable.dtype]

    def stacked(self, entries: Sequence[Any]) -> LoDTensor:
        try:
            lod = []
            for level in range(self.lod_level):
                entries = list(itertools.chain.from_iterable(entries)) if level else entries
                lod.append(offsets_of(list(map(len, entries))))
            array = self._joined(entries) if lod else converted(entries, self.dtype)
            if not len(array) and self.shape:
                array = np.empty([0, *(max(size, 0) for size in self.shape[1:])], self.dtype)
            elif array.ndim != len(self.shape) and self.shape and self.shape.count(-1) <= 1:
                array = array.reshape(self.shape)
                if not lod and self.shape[0] == -1 and len(array) % len(entries):
                    raise ValueError(f"{len(entries)} samples would share {len(array)} rows")
        except LostValue as error:
            raise ValueError(
                f"the samples of '{self.name}' do not fit: {error}. Check that a sample's entries "
                "are in the order of feed_list, or declare another dtype"
            ) from None
        except (ValueError, TypeError, OverflowError) as error:
            hint = (
                f"Each sample needs {self.lod_level} level(s) of sequences of such rows"
                if self.lod_level
                else "For samples of different lengths, declare it with lod_level=1, or pad them, "
                "as Trainer's lengths does"
            )
            raise ValueError(
                f"the samples of '{self.name}' do not make a {self.dtype}{list(self.shape)}: "
                f"{str(error).rstrip('.')}. {hint}"
            ) from None
        return LoDTensor.wrapping(array, tuple(lod))

    def _joined(self, sequences: Sequence[Any]) -> Array:
        filled = [sequence for sequence in sequences if len(sequence)]
        if not filled or not isinstance(filled[0], np.ndarray):
            return converted(list(itertools.chain.from_iterable(filled)), self.dtype)
        if len({getattr(sequence, "dtype", None) for sequence in filled}) > 1:
            # Joined as they are, they might be rounded to a common dtype.
            filled = [converted(sequence, self.dtype) for sequence in filled]
        return converted(np.concatenate(filled), self.dtype)


def check_samples(samples: Iterable[Any], names: list[str]) -> None:
    for position, sample in enumerate(samples):
        found = len(sample) if hasattr(sample, "__len__") else f"a {type(sample).__name__}"
        if found != len(names):
            raise ValueError(
                f"a sample needs {len(names)} fields, for {names}, "
                f"but sample {position} has {found}"
            )


class DataFeeder:
    """Turns lists of samples into feeds for `Executor.run`.

    Entries are cast to the declared dtype, and reshaped if their rank differs from the declared
    one. A value that the dtype cannot hold, such as a fraction for int64, is an error. For a
    variable with `lod_level=n`, an entry is n levels of nested sequences.

    Args:
        feed_list: The variables, or their names, in the order of a sample's entries.
        place: `fluid.CPUPlace()`, None, or for `feed_parallel` a list of places.
        program: Where names are looked up. By default the default main program.

    Example:
        >>> words = fluid.data("words", [-1, 1], "int64", lod_level=1)
        >>> label = fluid.data("label", [-1, 1], "int64")
        >>> feed = fluid.DataFeeder([words, label], None).feed([([4, 5, 6], 0), ([7], 1)])
        >>> feed["words"].recursive_sequence_lengths(), feed["label"].shape()
        ([[3, 1]], [2, 1])
    """

    def __init__(
        self,
        feed_list: Sequence[Variable | str],
        place: CPUPlace | Sequence[CPUPlace] | None,
        program: Program | None = None,
    ) -> None:
        block = (program or default_main_program()).global_block()
        variables = [block.var(item) if isinstance(item, str) else item for item in feed_list]
        if not all(isinstance(variable, Variable) for variable in variables):
            raise TypeError(f"feed_list must hold variables or their names, but is {feed_list!r}")
        for each in place if isinstance(place, list | tuple) else [place]:
            check_place(each)
        self.place = place
        self.feed_names = [variable.name for variable in variables]
        self._fields = [Field(variable) for variable in variables]

    def feed(self, iterable: Iterable[Sequence[Any]]) -> Feed:
        """The feed for one batch of samples."""
        check_samples(samples := list(iterable), self.feed_names)
        columns = zip(*samples, strict=True) if samples else [()] * len(self._fields)
        return {f.name: f.stacked(column) for f, column in zip(self._fields, columns, strict=True)}

    def feed_parallel(
        self, iterable: Iterable[Iterable[Sequence[Any]]], num_places: int | None = None
    ) -> Iterator[Feed]:
        """One feed for each place, from as many batches."""
        batches, places = list(iterable), self._place_count(num_places)
        if len(batches) != places:
            raise ValueError(f"there are {places} places, but {len(batches)} batches")
        return map_all(self.feed, batches)

    def decorate_reader(
        self,
        reader: Callable[[], Iterable[Any]],
        multi_devices: bool,
        num_places: int | None = None,
        drop_last: bool = True,
    ) -> Callable[[], Iterator[Any]]:
        """A reader of feeds from a reader of batches; with `multi_devices`, a list per step."""

        def grouped() -> Iterator[list[Feed]]:
            places = self._place_count(num_places)
            for batches in whole_chunks(reader(), places, drop_last, "batches to fill the places"):
                yield list(self.feed_parallel(batches, places))

        return grouped if multi_devices else lambda: map_all(self.feed, reader())

    def _place_count(self, requested: int | None) -> int:
        return len(self.place if isinstance(self.place, list | tuple) else cpu_places(requested))
