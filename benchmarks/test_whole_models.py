"""Whole models, as people write them."""

import numpy as np
import pytest
from whole_fluid import fluidc_step
from whole_sizes import CYCLE, WHOLE_MODELS, whole_flops

import fluidc as fluid


@pytest.mark.benchmark(group="whole models")
@pytest.mark.parametrize("name", WHOLE_MODELS)
def test_whole_model(measure, benchmark, name):
    sizes = WHOLE_MODELS[name]
    step = fluidc_step(sizes, fluid.get_num_threads())
    # Batches of other lengths take other times, so a round passes over them all.
    count = CYCLE if sizes.longest and benchmark.enabled else 1
    benchmark.extra_info["steps"] = count
    results = measure(lambda: [step() for _ in range(count)], count * (whole_flops(sizes) or 0))
    assert all(result.size and np.isfinite(result).all() for result in results[-1])
