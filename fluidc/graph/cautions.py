"""Warnings about operators that compute something else here than in Paddle."""

from fluidc.errors import warn_once
from fluidc.graph.program import Operator


def check_projection(op: Operator) -> None:
    """Paddle's `lstmp` takes `proj_activation` only as a switch, and applies `cell_activation`."""
    cell, projection = (op.attrs.get(key, "tanh") for key in ("cell_activation", "proj_activation"))
    if projection not in (cell, "identity"):
        warn_once(
            f"dynamic_lstmp applies proj_activation={projection!r} to its projection, where Paddle "
            f"1.8 applies cell_activation={cell!r}. For weights that were trained in Paddle, build "
            f"the model with proj_activation={cell!r}",
            op.origin,
        )
