"""One declaration per operator: its slots, shape inference, computation and gradient."""

import importlib
import pkgutil

from fluidc.ops.registry import OPERATORS

__all__ = ["OPERATORS"]

# Importing a module registers its operators.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
