"""`incubate.data_generator`: the base of the scripts that serve as a dataset's pipe command."""

import numbers
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fluidc.fluid_api.data.readers import check_count, chunks

__all__ = ["DataGenerator", "MultiSlotDataGenerator", "MultiSlotStringDataGenerator"]

Sample = Sequence[tuple[str, Sequence[Any]]]
Samples = Callable[[], Iterable[Sample | None]]


class DataGenerator:
    """Writes samples to standard output as records. A sample is `[(slot name, values), ...]`."""

    # Defaults on the class, since subclasses often skip `__init__`.
    batch_size_ = 32

    def generate_sample(self, line: str | None) -> Samples:
        """Override this: a reader of the samples in one line of input. None is skipped."""
        raise NotImplementedError(f"{type(self).__name__} must define generate_sample(line)")

    def generate_batch(self, samples: list[Sample]) -> Callable[[], Iterable[Sample]]:
        """A reader of what to write for a batch of samples. Override it to pad, for example."""
        return lambda: samples

    def set_batch(self, batch_size: int) -> None:
        """How many samples `generate_batch` gets at a time."""
        self.batch_size_ = check_count(batch_size, "batch_size")

    def run_from_stdin(self) -> None:
        """Write the samples of each line of standard input."""
        self._write_samples_of(sys.stdin)

    def run_from_memory(self) -> None:
        """Write the samples of `generate_sample(None)`."""
        self._write_samples_of([None])

    def _write_samples_of(self, lines: Iterable[str | None]) -> None:
        samples = (sample for line in lines for sample in self.generate_sample(line)())
        for batch in chunks((sample for sample in samples if sample is not None), self.batch_size_):
            sys.stdout.writelines(map(self._gen_str, self.generate_batch(batch)()))

    def _gen_str(self, line: Sample) -> str:
        """One sample's record. Subclasses call and override it under Fluid's name."""
        raise NotImplementedError("derive from MultiSlotDataGenerator, not from DataGenerator")


class MultiSlotStringDataGenerator(DataGenerator):
    """For values that are text already. One character may stand in place of a list of it."""

    def _gen_str(self, line: Sample) -> str:
        return _record([(name, _words(name, values)) for name, values in _slots_of(line)])


class MultiSlotDataGenerator(DataGenerator):
    """For values that are numbers. Every sample has the slots of the first."""

    _slot_names: list[str] | None = None

    def _gen_str(self, line: Sample) -> str:
        slots = _slots_of(line)
        names = [name for name, _ in slots]
        if self._slot_names is None:
            self._slot_names = names
        if names != self._slot_names:
            raise ValueError(
                f"a sample has the slots {names}, but the first had {self._slot_names}"
            )
        return _record([(name, [_number(name, v) for v in values]) for name, values in slots])


def _slots_of(sample: Any) -> Sample:
    try:
        slots = [(name, values) for name, values in sample]
        empty = [name for name, values in slots if not len(values)]
    except (TypeError, ValueError):
        raise ValueError(
            f"a sample must be like [('words', [4, 7]), ('label', [1])], but is {sample!r:.80}"
        ) from None
    if empty:
        raise ValueError(f"slot '{empty[0]}' needs a list of at least one value; pad an empty one")
    return slots


def _words(slot: str, values: Sequence[Any]) -> list[str]:
    if isinstance(values, str) and len(values) > 1:
        raise ValueError(
            f"slot '{slot}' has the text {values!r:.80}, which Fluid takes for a value in each "
            "character. Give [text], text.split() or list(text)"
        )
    words = " ".join(map(str, values)).split()
    if len(words) != len(values):
        raise ValueError(
            f"each value of slot '{slot}' must be one word, but they are {values!r:.80}"
        )
    return words


def _number(slot: str, value: Any) -> Any:
    if type(value) is int or type(value) is float:
        return value
    if not isinstance(value, numbers.Real):
        raise ValueError(f"slot '{slot}' takes numbers, but has {value!r:.80}")
    return int(value) if isinstance(value, numbers.Integral) else value


def _record(slots: Sample) -> str:
    return " ".join(f"{len(values)} {' '.join(map(str, values))}" for _, values in slots) + "\n"
