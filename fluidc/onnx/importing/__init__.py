"""Importing ONNX models into the typed graph. `table.py` says how an operator is declared."""

# Importing a module registers its converters.
from fluidc.onnx.importing import (
    arithmetic,
    control_flow,
    indexing,
    products,
    quantized,
    recurrent,
    reductions,
    sequences,
    shapes,
    windows,
)
