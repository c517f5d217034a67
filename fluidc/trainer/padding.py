"""From samples to a feed, in which sequences may be padded and given with their lengths."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np

from fluidc.fluid_api.data.feeder import DataFeeder, Feed, check_samples
from fluidc.fluid_api.programs.defaults import default_main_program
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES

Input = Variable | str


class PaddingFeeder:
    """`lengths` maps each input to pad to the input that gets its lengths."""

    def __init__(self, feed_list: Sequence[Input], lengths: Mapping[Any, Any]) -> None:
        # Of a sample's entries.
        self.names = DataFeeder(feed_list, None).feed_names
        # For each input of lengths, the inputs that it measures.
        self._measured: dict[str, list[Variable]] = {}
        for padded, length in lengths.items():
            padded, length = _variable(padded), _variable(length)
            _check_pair(padded, length, self.names)
            self._measured.setdefault(length.name, []).append(padded)
        self.all_names = [*self.names, *self._measured]
        self._feeder = DataFeeder([*feed_list, *self._measured], None)

    def feed(self, batch: Sequence[Any] | np.ndarray[Any, Any], share: slice = slice(None)) -> Feed:
        """A share of the batch is padded as the whole is."""
        if not self._measured:
            return self._feeder.feed(batch[share])
        check_samples(batch, self.names)
        columns = dict(zip(self.names, zip(*batch, strict=True), strict=True))
        for name, variables in self._measured.items():
            lengths = columns[name] = _common_lengths(variables, columns)
            for variable in variables:
                columns[variable.name] = _padded(variable, columns[variable.name], lengths)
        return self._feeder.feed(list(zip(*columns.values(), strict=True))[share])


def _variable(item: Any) -> Variable:
    if isinstance(item, str):
        return default_main_program().global_block().var(item)
    if not isinstance(item, Variable):
        raise TypeError(f"lengths must map inputs to inputs, but has {item!r}")
    return item


def _check_pair(padded: Variable, length: Variable, names: list[str]) -> None:
    if padded.name not in names or length.name in names:
        raise ValueError(
            f"lengths maps '{padded.name}' to '{length.name}', so feed_list must have the first "
            f"and not the second, which the Trainer feeds; it is {names}"
        )
    if padded.lod_level or len(padded.shape) < 2:
        raise ValueError(
            f"'{padded.name}' is to be padded, so it must be [batch, time, ...] without a LoD, but "
            f"is {list(padded.shape)} with lod_level={padded.lod_level}"
        )
    if NUMPY_DTYPES[length.dtype].kind != "i" or length.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"'{length.name}' gets lengths, so it must be int32 or int64 of shape [batch], but is "
            f"{NUMPY_DTYPES[length.dtype]}{list(length.shape)}"
        )


def _common_lengths(variables: list[Variable], columns: Mapping[str, Any]) -> tuple[int, ...]:
    found = {}
    for variable in variables:
        if not all(isinstance(entry, Sized) for entry in columns[variable.name]):
            raise ValueError(f"'{variable.name}' is to be padded, but a sample's is no sequence")
        found[variable.name] = tuple(map(len, columns[variable.name]))
    for place, own in enumerate(zip(*found.values(), strict=True)):
        if len(set(own)) > 1:
            raise ValueError(
                f"{list(found)} share their lengths, but in sample {place} of a batch they have "
                f"{list(own)} steps"
            )
    return found[variables[0].name]


def _padded(variable: Variable, entries: Sequence[Any], lengths: Sequence[int]) -> tuple[Any, ...]:
    """With zeros at their ends: to the declared length, or else to the longest."""
    steps, longest = variable.shape[1], max(lengths)
    if 0 <= steps < longest:
        raise ValueError(f"'{variable.name}' has {steps} steps, but a sample's has {longest}")
    steps = max(longest, 1) if steps < 0 else steps
    declared = variable.shape[2:]
    padded = []
    for entry, length in zip(entries, lengths, strict=True):
        try:
            rows = np.asarray(entry)
            rows = rows.reshape(length, *declared) if -1 not in declared else rows
        except ValueError:
            raise ValueError(
                f"each step of '{variable.name}' must have the shape {list(declared)}, but a "
                "sample's do not"
            ) from None
        padded.append(np.zeros((steps, *rows.shape[1:]), rows.dtype))
        padded[-1][:length] = rows
    return tuple(padded)
