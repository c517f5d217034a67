"""Checking that a saved run is the one that this call of `fit` would have made."""

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from fluidc.fluid_api.distributed.fingerprints import Fingerprint
from fluidc.trainer.folder import Record, Settings
from fluidc.trainer.padding import PaddingFeeder
from fluidc.trainer.steps import Batch

_WAYS_ON = (
    "Choose another folder; to begin there from these weights, first call "
    "trainer.load(folder, 'last')"
)


def refusal(folder: Path, reason: str) -> ValueError:
    return ValueError(f"cannot resume '{folder}': {reason}")


def check_arguments(
    folder: Path, record: Record, settings: Settings, seed: int, epochs: int
) -> None:
    for name, value in vars(settings).items():
        if value != (earlier := getattr(record.settings, name)):
            raise refusal(folder, f"its {name} was {earlier!r}, not {value!r}")
    if seed not in (0, record.seed):
        raise refusal(folder, "it was trained with another seed")
    if epochs < record.epochs_begun:
        raise refusal(folder, f"it has reached epoch {record.epochs_begun}, past epochs={epochs}")


def fingerprint_of(batches: Iterable[Batch], most_samples: int | None = None) -> Fingerprint:
    samples = itertools.chain.from_iterable(batches)
    return Fingerprint().adding(itertools.islice(samples, most_samples))


def check_data(folder: Path, purpose: str, saved: Fingerprint | None, found: Fingerprint) -> None:
    if saved in (None, found):
        return
    reason = f"its {purpose} data has changed"
    if saved is not None and saved.samples != found.samples:
        reason += f" from {saved.samples:,} to {found.samples:,} samples"
    else:
        reason += ", or the reader draws from other generators than `random` and `numpy.random`"
    raise refusal(folder, f"{reason}. {_WAYS_ON}")


def check_data_of_version_1(
    folder: Path, checksum: int, first_step: Iterable[Batch], feeder: PaddingFeeder
) -> None:
    found = 0
    for batch in first_step:
        for tensor in feeder.feed(batch).values():
            found = zlib.crc32(np.array(tensor).tobytes(), found)
    if found != checksum:
        raise refusal(folder, f"its training data or its batch size has changed. {_WAYS_ON}")


def check_model(folder: Path, saved: Mapping[str, float], found: Mapping[str, float]) -> None:
    """The scores are those of the same weights on the same data, so only rounding may differ."""
    before, now = saved.get("valid_loss", math.nan), found["valid_loss"]
    if math.isfinite(before) and not math.isclose(before, now, rel_tol=1e-3, abs_tol=1e-6):
        raise refusal(
            folder,
            f"the model or its loss has changed: the best epoch had a valid_loss of {before:.6g}, "
            f"and now has {now:.6g}. {_WAYS_ON}",
        )


def after_samples(batches: Iterable[Batch], count: int) -> Iterator[Batch]:
    """The position is kept in samples, so that it holds for another batch size too."""
    for batch in batches:
        if count < len(batch):
            yield batch[count:] if count else batch
        count = max(count - len(batch), 0)
