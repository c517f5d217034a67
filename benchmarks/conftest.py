import numpy as np
import pytest

import fluidc as fluid
from fluidc._kernels import backend


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_machine_info(config, machine_info):
    isa, product = backend.selected()
    machine_info["fluidc"] = {
        "version": fluid.__version__,
        "instruction_set": isa,
        "product": product,
        "threads": fluid.get_num_threads(),
        "numpy": np.__version__,
    }


@pytest.fixture(autouse=True)
def fresh_programs():
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    with programs, fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
        yield


@pytest.fixture
def measure(benchmark, record_property):
    """Benchmark a function that does `flops` operations; returns its result."""

    def run(function, flops=0):
        function()
        result = benchmark(function)
        if flops and benchmark.stats:
            benchmark.extra_info["GFLOP/s"] = rate = round(flops / benchmark.stats["median"] / 1e9)
            record_property("GFLOP/s", rate)
        return result

    return run


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.stats.get("passed", ()):
        for unit, rate in report.user_properties:
            terminalreporter.line(f"{report.head_line:64}{rate:>6} {unit}")
