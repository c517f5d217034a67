"""What training shows: a progress bar, a line for each epoch, `metrics.json` and a plot."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from fluidc.fitting.display import epoch_line, progress_bar
from fluidc.fitting.display import say as say
from fluidc.recipes.folder import METRICS, PLOT, Record, write_json, write_whole

_CURVE_POINTS = 20


class Progress:
    """A bar over all steps of all epochs, on standard error."""

    def __init__(self, record: Record, steps_per_epoch: int, unit: str) -> None:
        self._record, self._unit = record, unit
        self._earlier_tokens, self._earlier_seconds = record.tokens, record.seconds
        self._bar = progress_bar(
            total=record.epochs * steps_per_epoch,
            initial=len(record.history) * steps_per_epoch + len(record.losses),
            bar_format="{percentage:3.0f}%|{bar}| {desc}, {remaining} left",
            desc="starting",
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
    return epoch_line(len(record.history), record.epochs, record.history[-1]["scores"])


def best_epoch(record: Record) -> int:
    """The first epoch of the highest quality, from 1; 0 if the run does not keep its best."""
    entries = enumerate(record.history, 1)
    qualities = {epoch: entry["quality"] for epoch, entry in entries if "quality" in entry}
    return max(qualities, key=qualities.__getitem__, default=0)


def write_metrics(folder: Path, record: Record, unit: str) -> None:
    epochs = [entry["scores"] for entry in record.history]
    best = best_epoch(record)
    # The scores on top are those of the model that the folder predicts with.
    kept = {"best_epoch": best, **epochs[best - 1]} if best else epochs[-1] if epochs else {}
    metrics = {
        "recipe": record.recipe,
        "finished": record.is_finished,
        "epochs": len(epochs),
        **kept,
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
