"""How operators are printed, in programs and in graphs."""

from collections.abc import Mapping
from typing import Any


def format_call(kind: str, inputs: Mapping[str, Any], outputs: Any, attrs: Any) -> str:
    """`a, b = kind(X=c, axis=1)`, the form in which operators are printed."""
    parts = [
        f"{slot}={names[0] if len(names) == 1 else '[' + ', '.join(names) + ']'}"
        for slot, names in inputs.items()
        if names
    ]
    for key, value in attrs.items():
        text = getattr(value, "__name__", None) or repr(value)
        parts.append(f"{key}={text if len(text) <= 60 else text[:57] + '...'}")
    call = f"{kind}({', '.join(parts)})"
    return f"{', '.join(outputs)} = {call}" if outputs else call
