"""Imported as `paddle`, this module puts the alias in its own place."""

import sys

if __name__ == "paddle":
    del sys.modules["paddle"]

    from fluidc.fluid_api.compat.import_paths import install_as_paddle

    install_as_paddle()
