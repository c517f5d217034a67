"""Synchronous data-parallel training over MPI. Without a launcher there is one rank."""

from fluidc.fluid_api.distributed.job import (
    all_sum,
    any_rank,
    barrier,
    broadcast,
    is_primary,
    lockstep,
    rank,
    shard,
    world_size,
)
from fluidc.fluid_api.distributed.optimizer import DistributedOptimizer

__all__ = [
    "DistributedOptimizer",
    "all_sum",
    "any_rank",
    "barrier",
    "broadcast",
    "is_primary",
    "lockstep",
    "rank",
    "shard",
    "world_size",
]
