import compileall
import os
import signal

# Test processes share the cores, so an idle thread must not spin. OpenMP reads this as it loads.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
from hypothesis import HealthCheck, settings
from support import fresh_state

import fluidc as fluid
from fluidc._kernels import backend, dispatch, threads
from fluidc.fluid_api.programs import quirks
from fluidc.graph_compiler import passes
from fluidc.graph_compiler.interpreter import native_nodes
from fluidc.runtime import linking
from fluidc.runtime.traced import TracedFunction

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
passes.verifies_each_pass = native_nodes.raises_faults = True
# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--without-arenas", action="store_true", help="allocate each value of a run on its own"
    )
    parser.addoption(
        "--real-threads", type=int, help="give `thread_count` only this many threads, all real"
    )


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        # Where Python writes no bytecode, each of the tests' many processes would compile it all.
        compileall.compile_dir(fluid.__path__[0], quiet=2)
    linking.uses_arenas = not config.getoption("--without-arenas")


def pytest_generate_tests(metafunc):
    real = metafunc.config.getoption("--real-threads")
    if "thread_count" in metafunc.fixturenames:
        counts = [real] if real else [1, 3]
        ids = [f"{count} thread{'s' if count > 1 else ''}" for count in counts]
        metafunc.parametrize("thread_count", counts, ids=ids, indirect=True)


@pytest.fixture(autouse=True)
def fresh_programs(monkeypatch):
    # The `paddle` alias, which a test may install, must not reach the next one.
    monkeypatch.setattr(quirks, "active", quirks.Quirks())
    with fresh_state():
        yield


@pytest.fixture
def paddles_quirks(fresh_programs):
    """The results of the `paddle` alias, without its modules."""
    quirks.follow_paddle()


@pytest.fixture
def thread_count(request):
    """One thread, and several that split even the smallest job."""
    previous = threads.set_smallest_part(1e-6)
    was_allowed = threads.set_oversubscribed(bool(request.config.getoption("--real-threads")))
    fluid.set_num_threads(request.param)
    yield request.param
    threads.set_oversubscribed(was_allowed)
    fluid.set_num_threads(None)
    threads.set_smallest_part(previous)


@pytest.fixture(params=[*dispatch.USABLE_ISAS, "blas"])
def kernel_variant(request, thread_count):
    """Each instruction set with the packed product, and SciPy's BLAS, on each thread count."""
    previous = backend.selected()
    backend.select(*((None, "blas") if request.param == "blas" else (request.param, "packed")))
    yield request.param
    backend.select(*previous)


@pytest.fixture
def oversubscribed():
    """A real thread for each that is asked for, and even the smallest job split among them."""
    smallest, allowed = threads.set_smallest_part(1), threads.set_oversubscribed(True)
    threads.take_most_threads_run()
    yield
    fluid.set_num_threads(None)
    threads.set_smallest_part(smallest)
    threads.set_oversubscribed(allowed)


@pytest.fixture
def compilations(monkeypatch):
    """Grows by one whenever a graph, or a region on its own, is traced."""
    made, trace = [], TracedFunction.trace
    monkeypatch.setattr(TracedFunction, "trace", lambda *given: made.append(1) or trace(*given))
    return made
