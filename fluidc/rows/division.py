"""Dividing a loop's work among threads."""

from typing import NamedTuple

from fluidc._kernels import dispatch, threads


class Costs(NamedTuple):
    """Rough nanoseconds on one core."""

    per_token: float
    # Reading the weights of the time loop, which a step does however few rows it has.
    per_step: float
    chains_per_step: int


def costs_of(
    itemsize: int, multiply_adds: int, of_them_in_loop: int, elements: int, chains: int
) -> Costs:
    """From the work for one token, and the number of chains in the time loop."""
    multiply_add, weight, element = dispatch.unit_times(itemsize)
    is_cached = of_them_in_loop * itemsize < 1 << 20
    per_step = of_them_in_loop * weight * (0.5 if is_cached else 1.3)
    return Costs(multiply_adds * multiply_add + elements * element, per_step, chains)


def divide(costs: Costs, sequences: int, tokens: int, longest: int) -> tuple[int, int]:
    """(parts, workers): a part for each thread, or one part whose every call the workers split."""
    total = costs.per_token * tokens + costs.per_step * longest
    workers = threads.count_parts(total / 2, threads.MOST_THREADS)
    if workers == 1:
        return 1, 1
    parts = min(workers, sequences)
    by_sequence = costs.per_token * max(tokens / parts, longest) + costs.per_step * longest
    # Split calls hand their rows from core to core, and meet after each one.
    sharers = threads.count_parts(total / longest / max(costs.chains_per_step, 1) * 4, workers)
    by_call = 1.15 * total / sharers + 1500 * costs.chains_per_step * longest
    if parts > 1 and by_sequence <= by_call:
        return parts, parts
    return 1, workers if sharers > 1 else 1
