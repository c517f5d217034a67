"""What training shows: a progress bar, a line for each epoch, `metrics.json` and a plot."""

import io
import sys
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from fluidc import distributed
from fluidc.recipes.folder import METRICS, PLOT, Record, write_json, write_whole

_CURVE_POINTS = 20


def say(message: str) -> None:
    """Print above the progress bar, on the first rank only."""
    if distributed.is_primary():
        tqdm.write(message)
        sys.stdout.flush()


class Progress:
    """A bar over all steps of all epochs, on standard error."""

    def __init__(self, record: Record, steps_per_epoch: int, unit: str) -> None:
        self._record, self._unit = record, unit
        self._earlier_tokens, self._earlier_seconds = record.tokens, record.seconds
        self._bar = tqdm(
            total=record.epochs * steps_per_epoch,
            initial=len(record.history) * steps_per_epoch + len(record.losses),
            bar_format="{percentage:3.0f}%|{bar}| {desc}, {remaining} left",
            desc="starting",
            # A log gets every redrawing, so it gets fewer.
            mininterval=0.1 if sys.stderr.isatty() else 2,
            miniters=1,
            smoothing=0.05,
            disable=not distributed.is_primary(),
        )

    def advance(self) -> None:
        record = self._record
        recent = record.losses[-20:]
        speed = (record.tokens - self._earlier_tokens) / (record.seconds - self._earlier_seconds)
        self._bar.set_description_str(
            f"epoch {len(record.history) + 1}/{record.epochs}, "
            f"loss {sum(recent) / len(recent):.3f}, {speed:,.0f} {self._unit}/s",
            refresh=False,
        )
        self._bar.update()

    def close(self) -> None:
        self._bar.close()


def epoch_entry(losses: list[float], scores: dict[str, float]) -> dict[str, Any]:
    """What the history keeps of an epoch."""
    parts = np.array_split(losses, min(len(losses), _CURVE_POINTS))
    return {
        "scores": {"train_loss": float(np.mean(losses)), **scores},
        "curve": [round(float(part.mean()), 4) for part in parts],
    }


def last_epoch_line(record: Record) -> str:
    scores = (f"{name} {value:.4f}" for name, value in record.history[-1]["scores"].items())
    return f"epoch {len(record.history)}/{record.epochs}: {', '.join(scores)}"


def write_metrics(folder: Path, record: Record, unit: str) -> None:
    epochs = [entry["scores"] for entry in record.history]
    metrics = {
        "recipe": record.recipe,
        "finished": record.is_finished,
        "epochs": len(epochs),
        **(epochs[-1] if epochs else {}),
        "train_seconds": round(record.seconds, 3),
        f"{unit}_per_second": round(record.tokens / record.seconds) if record.seconds else 0,
        "history": [{"epoch": number, **scores} for number, scores in enumerate(epochs, 1)],
    }
    write_json(folder / METRICS, metrics)


def write_plot(folder: Path, record: Record) -> None:
    """Plot the training loss beside the held-out scores, if matplotlib is installed."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    training, held_out = figure.subplots(1, 2, sharex=True)
    points = [
        (epoch + (place + 0.5) / len(entry["curve"]), loss)
        for epoch, entry in enumerate(record.history)
        for place, loss in enumerate(entry["curve"])
    ]
    training.plot(*zip(*points, strict=True))
    training.set(title="Training loss", xlabel="epoch", ylabel="nats per token")
    for name in record.history[0]["scores"]:
        if name != "train_loss":
            values = [entry["scores"][name] for entry in record.history]
            held_out.plot(range(1, len(values) + 1), values, marker="o", label=name)
    held_out.set(title="Held-out data", xlabel="epoch")
    held_out.legend()
    figure.savefig(image := io.BytesIO(), format="png")
    write_whole(folder / PLOT, image.getvalue())
