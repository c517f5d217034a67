"""`python -m fluidc` is the `fluidc` command."""

import sys

from fluidc.cli import main

if __name__ == "__main__":
    sys.exit(main())
