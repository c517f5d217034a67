"""A layer is named by what its variables' names start with: `fc_0` has `fc_0.w_0`."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any


def is_of_layer(name: str, layers: Iterable[str]) -> bool:
    """One of `layers` may also be the whole name."""
    return any(name == layer or name.startswith((f"{layer}.", f"{layer}/")) for layer in layers)


def checked_layers(given: Any, names: Collection[str], argument: str) -> frozenset[str]:
    """One name or several, each of which must be the layer of one of `names`."""
    is_several = isinstance(given, Collection | Iterator) and not isinstance(given, str)
    layers = list(given) if is_several else [given]
    if not all(isinstance(layer, str) for layer in layers):
        raise TypeError(f"{argument} must be names of layers or parameters, but is {given!r}")
    for layer in layers:
        if not any(is_of_layer(name, [layer]) for name in names):
            known = dict.fromkeys(name.rpartition(".")[0] or name for name in names)
            shown = ", ".join(list(known)[:20])
            raise ValueError(f"there is no layer or parameter {layer!r} to exclude, only {shown}")
    return frozenset(layers)
