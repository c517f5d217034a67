"""Exporting inference models to ONNX. The `onnx` package is imported only when one is written."""

# Importing a module registers its converters.
from fluidc.onnx.exporting import (
    along_axes,
    arrays,
    cells,
    constants,
    decoding,
    dense,
    images,
    sequences,
    shaping,
)
from fluidc.onnx.exporting.export import onnx_bytes

__all__ = ["onnx_bytes"]
