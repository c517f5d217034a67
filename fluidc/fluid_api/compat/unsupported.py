"""Stand-ins for the parts of Fluid that fluidc lacks.

Programs often mention these in branches that never run, so only calling one is an error.
"""

from typing import Any, NoReturn

from fluidc.errors import UnsupportedError

GPU = "fluidc runs on CPUs only"
SERVERS = "there are no parameter servers; fluidc.distributed trains over MPI"
DYGRAPH = "there is no dygraph mode, only static graphs"
IMAGES = "fluidc has no image models"
PADDLE_2 = "it belongs to Paddle 2, and fluidc follows Fluid 1.8"
TOOLS = "fluidc lacks this part of Paddle"
INT8 = "fluid.io.quantize_model writes an int8 model, which a predictor can load"
DOWNLOADS = "fluidc downloads nothing; read your own copy of the data"


def stand_in(name: str, reason: str) -> Any:
    """A class, so that `isinstance` and subclassing work, which cannot be called."""

    def refuse(*arguments: Any, **named: Any) -> NoReturn:
        raise UnsupportedError(f"{name} is unsupported: {reason}")

    members = {"__new__": refuse, "__doc__": f"Unsupported: {reason}.", "__module__": __name__}
    return type(name.rpartition(".")[2], (), members)
