"""Builds the Cython extensions, and the C kernels once per instruction set."""

import os
import platform
import shlex
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

KERNELS = Path("fluidc/_kernels")
C_SOURCES = KERNELS / "c"
IS_MAC = sys.platform == "darwin"
OPENMP_COMPILE = ["-Xpreprocessor", "-fopenmp"] if IS_MAC else ["-fopenmp"]
OPENMP_LINK = ["-lomp"] if IS_MAC else ["-fopenmp", "-ldl"]
# CFLAGS is repeated at the end so that it overrides ours, as ours override Python's.
COMMON_FLAGS = ["-O2", "-g0", "-fno-math-errno", "-fvisibility=hidden"]
COMMON_FLAGS += shlex.split(os.environ.get("CFLAGS", ""))
NO_OPENMP = """
fluidc needs a C compiler with OpenMP, and could not build a small test program. Install one:
  Debian, Ubuntu:  apt install gcc libc6-dev python3-dev   (for clang: apt install libomp-dev)
  Fedora, RHEL:    dnf install gcc libgomp python3-devel
  macOS:           brew install libomp, and then
                   export CPPFLAGS="-I$(brew --prefix libomp)/include"
                   export LDFLAGS="-L$(brew --prefix libomp)/lib"
"""


def instruction_sets():
    """The variants that c/variants.c chooses among, with their compiler flags."""
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        avx2 = ["-mavx2", "-mfma"]
        return {"avx512": [*avx2, "-mavx512f", "-mavx512dq"], "avx2": avx2, "baseline": []}
    return {"neon" if machine in ("aarch64", "arm64") else "baseline": []}


class BuildKernels(build_ext):
    def build_extensions(self):
        self.check_openmp()
        self.parallel = self.parallel or os.cpu_count()
        dispatch = next(e for e in self.extensions if e.name.endswith(".dispatch"))
        variants = [(isa, bits) for isa in instruction_sets() for bits in (32, 64)]
        with ThreadPoolExecutor(self.parallel) as pool:
            dispatch.extra_objects = list(
                pool.map(self.compile_variant, *zip(*variants, strict=True))
            )
        super().build_extensions()

    def check_openmp(self):
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text("#include <omp.h>\nint main(void) { return !omp_get_max_threads(); }")
            try:
                objects = self.compiler.compile(
                    [str(source)], folder, extra_postargs=OPENMP_COMPILE
                )
                self.compiler.link_shared_object(
                    objects, "probe.so", folder, extra_postargs=OPENMP_LINK
                )
            except (CompileError, LinkError):
                sys.exit(NO_OPENMP)

    def compile_variant(self, isa, bits):
        source, folder = str(C_SOURCES / "kernels.c"), os.path.join(self.build_temp, f"{isa}{bits}")
        built = Path(self.compiler.object_filenames([source], output_dir=folder)[0])
        newest = max(path.stat().st_mtime for path in C_SOURCES.iterdir())
        if self.force or not built.exists() or built.stat().st_mtime < newest:
            macros = [("ISA", isa), ("REAL_BITS", str(bits))]
            flags = [*COMMON_FLAGS, "-ffp-contract=fast", "-Wno-psabi", *instruction_sets()[isa]]
            self.compiler.compile([source], folder, macros, extra_postargs=flags)
        return str(built)


def headers_of(source):
    """The C headers that a Cython module declares, itself, through a .pxd file or in a header."""
    text = "".join(path.read_text("utf-8") for path in [source, *KERNELS.glob("*.pxd")])
    headers = [header for header in C_SOURCES.glob("*.h") if f'"{header.name}"' in text]
    text += "".join(header.read_text("utf-8") for header in headers)
    return [header for header in C_SOURCES.glob("*.h") if f'"{header.name}"' in text]


def extension(source):
    uses_openmp, has_kernels = source.stem == "threads", source.stem == "dispatch"
    return Extension(
        f"fluidc._kernels.{source.stem}",
        [str(source), *([str(C_SOURCES / "variants.c")] if has_kernels else [])],
        include_dirs=[str(C_SOURCES), numpy.get_include()],
        depends=sorted(map(str, C_SOURCES.iterdir() if has_kernels else headers_of(source))),
        define_macros=[
            ("Py_LIMITED_API", "0x030B0000"),
            ("NPY_NO_DEPRECATED_API", "NPY_1_22_API_VERSION"),
            ("NPY_TARGET_VERSION", "NPY_1_22_API_VERSION"),
        ],
        extra_compile_args=COMMON_FLAGS + (OPENMP_COMPILE if uses_openmp else []),
        extra_link_args=OPENMP_LINK if uses_openmp else [],
        py_limited_api=True,
    )


setup(
    ext_modules=cythonize(
        [extension(source) for source in sorted(KERNELS.glob("*.pyx"))],
        build_dir="build/cython",
        include_path=[".", str(C_SOURCES)],
        compiler_directives={
            "language_level": 3,
            "boundscheck": False,
            "wraparound": False,
            "cdivision": True,
            "initializedcheck": False,
        },
    ),
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
