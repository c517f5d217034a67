"""Which rank this is, what the ranks tell each other, and how they divide data."""

import threading
from collections.abc import Iterator
from typing import Any, TypeVar

from fluidc.fluid_api.data.readers import Reader
from fluidc.fluid_api.distributed.fingerprints import Fingerprint
from fluidc.runtime.mpi.ranks import world

Value = TypeVar("Value")


def rank() -> int:
    """This process's number, from 0."""
    return world().rank


def world_size() -> int:
    """The number of processes in the job."""
    return world().size


def is_primary() -> bool:
    """Whether this is rank 0, the one that saves and should print."""
    return world().rank == 0


def barrier() -> None:
    """Wait until every rank has called this."""
    world().add_numbers("barrier")


def any_rank(flag: object) -> bool:
    """Whether `flag` is true on any rank. Every rank must call this."""
    return world().add_numbers("any_rank", [bool(flag)])[0] > 0


def all_sum(value: Any) -> Any:
    """The sum over ranks of a number or an array. Every rank must call this."""
    if isinstance(value, list | tuple):
        raise TypeError(f"all_sum takes a number or an array, but got a {type(value).__name__}")
    return sum(world().gather("all_sum", value))


def broadcast(value: Value) -> Value:
    """Rank 0's value, which must be picklable. Every rank must call this."""
    return world().gather("broadcast", value if is_primary() else None)[0]


def ranks_agree(value: object) -> bool:
    """Whether all ranks have an equal `value`. Every rank must call this."""
    first, *others = world().gather("comparing data", value)
    return all(other == first for other in others)


def shard(reader: Reader) -> Reader:
    """From a reader of batches that is the same on all ranks, this rank's part of each batch.

    Rank r of n gets `batch[r::n]`, which may be empty, so all ranks take the same steps.
    """

    def parts() -> Iterator[Any]:
        for number, batch in enumerate(reader()):
            if isinstance(batch, tuple) or not hasattr(batch, "__len__"):
                raise TypeError(
                    f"shard needs batches that are lists of samples, but got a "
                    f"{type(batch).__name__}; use shard(fluid.io.batch(reader, batch_size))"
                )
            if number == 0 and _may_exchange() and not ranks_agree(Fingerprint().adding(batch)):
                raise ValueError(
                    "shard needs the same batches on every rank, but their first ones differ. "
                    "Call fluid.seed_everything before shuffling, or use lockstep for ranks that "
                    "have data of their own"
                )
            yield batch[rank() :: world_size()]

    return parts


def _may_exchange() -> bool:
    """A loader's thread or process reads ahead, at a moment of its own on each rank."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    return world_size() > 1 and is_main_thread and world().is_own_process()


def lockstep(reader: Reader) -> Reader:
    """From a reader of this rank's own batches, the same and then `[]` until all ranks are done."""

    def padded() -> Iterator[Any]:
        batches = iter(reader())
        while any_rank((batch := next(batches, None)) is not None):
            yield [] if batch is None else batch

    return padded
