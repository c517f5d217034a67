"""What training leaves to be read: `metrics.json` and a plot."""

import io
import json
from pathlib import Path
from typing import Any

from fluidc.fluid_api.io.folders import write_files
from fluidc.recipes.folder import PLOT, Description
from fluidc.recipes.recipe import Corpus
from fluidc.trainer.folder import Record, storable_scores


def metrics(description: Description, record: Record, corpus: Corpus[Any]) -> bytes:
    epochs, seconds = [storable_scores(scores) for scores in record.history], description.seconds
    tokens = len(epochs) * corpus.tokens_per_epoch + sum(record.loss_weights)
    entries: dict[str, Any] = {
        "recipe": description.recipe,
        "finished": len(epochs) >= description.epochs,
        "epochs": len(epochs),
    }
    # The scores on top are those of the model that the folder predicts with.
    if record.best_epoch:
        entries |= {"best_epoch": record.best_epoch, **epochs[record.best_epoch - 1]}
    elif epochs:
        entries |= epochs[-1]
    entries |= {
        "train_seconds": round(seconds, 3),
        f"{corpus.unit}_per_second": round(tokens / seconds) if seconds else 0,
        "history": [{"epoch": number, **scores} for number, scores in enumerate(epochs, 1)],
    }
    return (json.dumps(entries, indent=1) + "\n").encode()


def write_plot(folder: Path, record: Record, loss_unit: str) -> None:
    """Plot the training loss beside the held-out scores, if matplotlib is installed."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    training, held_out = figure.subplots(1, 2, sharex=True)
    points = [
        (epoch + (place + 0.5) / len(curve), loss)
        for epoch, curve in enumerate(record.curves)
        for place, loss in enumerate(curve)
    ]
    training.plot(*zip(*points, strict=True))
    training.set(title="Training loss", xlabel="epoch", ylabel=loss_unit)
    for name in record.history[0]:
        if name != "train_loss":
            values = [scores[name] for scores in record.history]
            held_out.plot(range(1, len(values) + 1), values, marker="o", label=name)
    held_out.set(title="Held-out data", xlabel="epoch")
    held_out.legend()
    figure.savefig(image := io.BytesIO(), format="png")
    write_files(folder, {PLOT: lambda file: file.write(image.getvalue())})
