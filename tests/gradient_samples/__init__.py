"""Small float64 programs whose gradients test_gradients.py checks by finite differences.

Each module has `SAMPLES`, which maps a name to `function(given) -> outputs`.
"""

import importlib
import pkgutil


def all_samples():
    return {
        f"{module.name}.{name}": build
        for module in pkgutil.iter_modules(__path__)
        for name, build in importlib.import_module(f"{__name__}.{module.name}").SAMPLES.items()
    }
