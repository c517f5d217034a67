"""What training shows on the terminal. Only the first rank shows anything."""

import sys
from collections.abc import Mapping
from typing import Any

from fluidc.fluid_api import distributed


def say(message: str) -> None:
    """Print above the progress bar."""
    from tqdm import tqdm

    if distributed.is_primary():
        tqdm.write(message)
        sys.stdout.flush()


def progress_bar(is_shown: bool = True, **appearance: Any) -> Any:
    """A tqdm bar on standard error, if that is a terminal."""
    from tqdm import tqdm

    return tqdm(
        miniters=1,
        smoothing=0.05,
        disable=not (is_shown and distributed.is_primary() and sys.stderr.isatty()),
        **appearance,
    )


def epoch_line(epoch: int, epochs: int, scores: Mapping[str, float]) -> str:
    listed = ", ".join(f"{name} {value:.4f}" for name, value in scores.items())
    return f"epoch {epoch}/{epochs}: {listed}"
