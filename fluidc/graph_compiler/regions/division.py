"""Dividing a loop's work among threads.

The sequences are dealt to parts, which never wait for each other. Each part has a group of sharers,
which split its products by columns and meet after each. With 64 threads:

    a GRU of width 128, 512 sequences    64 parts x 1    8 rows each
    a GRU of width 512, 16 sequences     16 parts x 4    1 row, and a quarter of the columns
    a GRU of width 1024, 1 sequence      1 part x 64     each thread keeps its weights in its cache
"""

import math
from typing import NamedTuple

from fluidc._kernels import dispatch, threads

# The weights that stay in one core's cache from step to step.
_CACHED_BYTES = 1 << 20
# Larger ones do not stay in the shared cache either.
_SHARED_CACHE_BYTES = 8 << 20
# Nanoseconds for two threads to hand over rows and to meet; more meet in a tree's time.
_MEETING = 1500


class Costs(NamedTuple):
    """Rough nanoseconds on one core."""

    per_token: float
    # Reading the weights of the time loop from the cache, which a step does for even one row.
    per_step: float
    chains_per_step: int
    weight_bytes: int


def costs_of(itemsize: int, multiply_adds: int, weights: int, elements: int, chains: int) -> Costs:
    """From the work for one token, and the weights and the chains of the time loop."""
    multiply_add, weight, element = dispatch.unit_times(itemsize)
    per_token = multiply_adds * multiply_add + elements * element
    return Costs(per_token, weights * weight / 2, chains, weights * itemsize)


def critical_path(costs: Costs, tokens: int, longest: int, parts: int, sharers: int) -> float:
    """Nanoseconds until the slowest part is done."""
    reading = costs.per_step
    if costs.weight_bytes >= _CACHED_BYTES * sharers:
        reading *= 2.6 if costs.weight_bytes <= _SHARED_CACHE_BYTES else 8
    work = costs.per_token * max(tokens / parts, longest) + reading * longest
    if sharers == 1:
        return work
    meetings = costs.chains_per_step * longest
    # Split calls hand their rows from core to core.
    return 1.15 * work / sharers + _MEETING * math.log2(sharers) * meetings


def can_halve_threads() -> bool:
    """Whether two loops side by side leave no thread idle, or too few to matter."""
    count = threads.get_count()
    return count % 2 == 0 or count > 8


def divide(
    costs: Costs, sequences: int, tokens: int, longest: int, loops: int = 1
) -> tuple[int, int]:
    """(parts, workers), for one of `loops` that run side by side."""
    total = critical_path(costs, tokens, longest, 1, 1)
    budget = threads.count_parts(loops * total / 2, threads.MOST_THREADS) // loops
    if budget < 2:
        return 1, 1
    calls = longest * max(costs.chains_per_step, 1)
    choices, parts = [], min(budget, sequences)
    while parts:
        # A call is split only into pieces that are worth handing over.
        per_call = critical_path(costs, tokens, longest, parts, 1) / calls
        sharers = threads.count_parts(4 * per_call, budget // parts)
        choices.append((critical_path(costs, tokens, longest, parts, sharers), parts, sharers))
        parts = min(parts - 1, budget // (budget // parts + 1))
    _, parts, sharers = min(choices)
    return parts, parts * sharers


class Divider:
    """Divides the rows of a region whose steps all have every row. It keeps its last answer."""

    def __init__(self, itemsize: int, work: list[int], steps: int) -> None:
        self._itemsize, self._work, self._steps = itemsize, work, steps
        self._last: tuple[object, tuple[tuple[int, int], float]] = None, ((1, 1), 0.0)

    def division(self, rows: int, sizes: list[int]) -> tuple[tuple[int, int], float]:
        """(parts, workers), and the nanoseconds that a step would take on one thread."""
        key, (known, answer) = (rows, sizes, threads.settings()), self._last
        if key != known:
            costs = costs_of(self._itemsize, *[sizes[position] for position in self._work])
            answer = (
                divide(costs, rows, rows * self._steps, self._steps),
                critical_path(costs, rows, 1, 1, 1),
            )
            self._last = key, answer
        return answer
