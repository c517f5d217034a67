"""Dividing a loop's work among threads."""

from typing import NamedTuple

from fluidc._kernels import dispatch, threads
from fluidc.rows.layout import AFTER, BEFORE, IN_LOOP, Layout


class Costs(NamedTuple):
    """Rough nanoseconds on one core."""

    per_token: float
    # Reading the weights of the time loop, which a step does however few rows it has.
    per_step: float
    chains_per_step: int


def costs_of(layout: Layout) -> Costs:
    in_loop = layout.multiply_adds(IN_LOOP)
    multiply_add, weight, element = dispatch.unit_times(layout.itemsize)
    per_token = layout.multiply_adds(BEFORE, IN_LOOP, AFTER) * multiply_add
    per_token += layout.elements() * element
    is_cached = in_loop * layout.itemsize < 1 << 20
    chains = sum(phase == IN_LOOP for phase, _, _ in layout.chains)
    return Costs(per_token, in_loop * weight * (0.5 if is_cached else 1.3), chains)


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
