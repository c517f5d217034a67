"""Compiled kernels. They know arrays, and nothing of programs."""

import importlib.util
import sys
from pathlib import Path

from fluidc._kernels import openmp


def _installed_build() -> str:
    """The extensions that `pip install .` built from this clone, which now hides them."""
    here = Path(__file__).parent
    sources = [p.relative_to(here) for glob in ("*.pyx", "*.pxd", "c/*") for p in here.glob(glob)]
    for folder in (Path(entry, "fluidc", "_kernels") for entry in sys.path):
        if any(folder.glob("dispatch.*so")) and all(
            (folder / p).is_file() and (folder / p).read_bytes() == (here / p).read_bytes()
            for p in sources
        ):
            return str(folder)
    raise ImportError(
        f"fluidc's kernels in {here} are not compiled, and no installed fluidc has the same ones. "
        f"Run 'pip install -e .' in {here.parents[1]}, or start Python in another folder"
    )


if importlib.util.find_spec(f"{__name__}.dispatch") is None:
    __path__.append(_installed_build())
openmp.share_pytorchs()
