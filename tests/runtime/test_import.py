"""What importing fluidc does to a process."""

import shutil
from pathlib import Path

import pytest
from serving import linux_only, run_python

import fluidc as fluid


@linux_only
def test_importing_leaves_the_process_alone():
    # NumPy comes first: its BLAS starts threads, and it adds warning filters.
    run_python(
        """
        import ctypes, gc, itertools, logging, os, random, signal, sys, warnings
        import numpy as np

        def c_environment():
            entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
            return list(itertools.takewhile(bool, entries))

        def state():
            with open("/proc/self/status") as status:
                kernel = [s for s in status if s.startswith(("Threads", "SigCgt", "SigIgn"))]
            return {
                "threads and signals": kernel,
                "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
                "logging": (logging.root.level, logging.root.handlers[:], logging.getLoggerClass()),
                "warnings": (warnings.filters[:], warnings.showwarning),
                "environment": (dict(os.environ), c_environment()),
                "interpreter": (sys.path[:], sys.meta_path[:], sys.excepthook, gc.get_threshold()),
                "recursion": sys.getrecursionlimit(),
                "numpy": (np.geterr(), np.get_printoptions(), np.random.get_state()[1].tolist()),
                "random": random.getstate(),
                "denormals": (np.float32(2e-38) / np.float32(4)).tobytes(),
            }

        before = state()
        import fluidc
        changed = [name for name, value in state().items() if value != before[name]]
        assert not changed, changed
    """,
        FLUIDC_GEMM="",
    )


def test_importing_prints_nothing_and_loads_no_heavy_package():
    printed = run_python("import fluidc, sys; print(*sys.modules)", FLUIDC_GEMM="")
    assert printed.startswith("sys ")
    heavy = (
        "scipy",
        "google.protobuf",
        "pydantic",
        "tqdm",
        "onnx",
        "mpi4py",
        "matplotlib",
        "paddle",
    )
    assert set(heavy).isdisjoint(printed.split())


@pytest.fixture
def unbuilt_clone(tmp_path):
    built = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(Path(fluid.__file__).parent, tmp_path / "fluidc", ignore=built)
    return tmp_path


def import_from(folder):
    installed = str(Path(fluid._kernels.dispatch.__file__).parents[2])
    return run_python(f"""
        import sys
        sys.path[:0] = [{str(folder)!r}, {installed!r}]
        # An editable install has a finder that would supply the extensions.
        sys.meta_path[:] = [f for f in sys.meta_path if "editable" not in repr(f).lower()]
        try:
            import fluidc
            print(fluidc.__file__)
        except ImportError as error:
            print(error)
    """)


def test_an_unbuilt_clone_uses_the_installed_build_of_itself(unbuilt_clone):
    assert import_from(unbuilt_clone).strip() == str(unbuilt_clone / "fluidc/__init__.py")


def test_an_unbuilt_clone_with_other_kernels_says_what_to_do(unbuilt_clone):
    (unbuilt_clone / "fluidc/_kernels/c/gemm.h").write_text("/* changed */")
    assert "pip install -e ." in import_from(unbuilt_clone)
