"""Importing ONNX models into the typed graph. `table.py` says how an operator is declared."""

# Importing a module registers its converters.
from fluidc.onnx.importing import (
    arithmetic,
    attention,
    control_flow,
    fused,
    indexing,
    loops,
    products,
    quantized,
    recurrent,
    reductions,
    resizing,
    sequences,
    shapes,
    signals,
    windows,
)
