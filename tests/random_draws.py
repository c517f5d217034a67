"""Running and judging the draws of the random tests."""

import contextlib
import signal

import numpy as np

import fluidc as fluid
from fluidc._kernels import threads
from fluidc.graph_compiler import passes

# Of processor time, which a busy machine does not use up.
SECONDS_FOR_A_DRAW = 20


@contextlib.contextmanager
def time_limit():
    def give_up(*_):
        raise TimeoutError(f"a draw took more than {SECONDS_FOR_A_DRAW} seconds")

    previous = signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, SECONDS_FOR_A_DRAW)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def assert_agree(variable, got, expected, tolerance, is_gradient):
    """A gradient's terms may be grouped otherwise, which can turn an infinity into a NaN."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), variable.name
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected, variable.name)
        return
    if is_gradient:
        got, expected = (np.where(np.isfinite(a), a, np.nan) for a in (got, expected))
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(got, expected, 0, tolerance * scale, err_msg=variable.name)


@contextlib.contextmanager
def many_threads():
    previous = threads.set_smallest_part(1e-6)
    fluid.set_num_threads(3)
    try:
        yield
    finally:
        fluid.set_num_threads(None)
        threads.set_smallest_part(previous)


def check_seeds(check_draw, seeds):
    """For the command line: print each failure, and return whether there was one."""
    passes.verifies_each_pass, failed = True, 0
    for seed in seeds:
        try:
            with many_threads() if seed % 4 == 0 else contextlib.nullcontext():
                check_draw(seed)
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:400]}")
    print(f"{len(seeds) - failed} passed, {failed} failed")
    return bool(failed)
