"""Running ONNX models, under the names that onnxruntime uses. `exporting` writes them.

The `onnx` package is imported only when a model is read or written.
"""

from typing import TYPE_CHECKING, Any

from fluidc.onnx.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)

if TYPE_CHECKING:
    from fluidc.onnx.session import InferenceSession

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]


def __getattr__(name: str) -> Any:
    """`import fluidc` brings this package along, and need not wait for the importer."""
    if name != "InferenceSession":
        raise AttributeError(f"module 'fluidc.onnx' has no attribute '{name}'")
    from fluidc.onnx.session import InferenceSession

    return InferenceSession
